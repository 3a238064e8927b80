//! Committing a group's offsets, reading them back, and deleting them.

use std::collections::{BTreeMap, BTreeSet};

use mortarmq_shards::catalog::{AdminRequest, CatalogSnapshot};
use mortarmq_shards::groups::messages::{Claim, GroupAnswer, GroupRequest, GroupView};
use mortarmq_shards::model::{GroupId, RequestError, TopicId};
use mortarmq_shards::partition::deliver::CommittedOffset;
use mortarmq_shards::partition::query::{Committer, Query, QueryAnswer};

use super::coordinator::{check_group, claim_group, committed_topics, coordinate};
use super::group_admin::view;
use super::members::{claim, subscription};
use crate::auth::Grant;
use crate::listener::kafka::codec::{ByTopic, Parsed, Reader, Writer, map_partitions};
use crate::listener::kafka::fault::{Code, Fault, Outcome};
use crate::listener::kafka::partitions::{Located, confirm, locate, located};
use crate::listener::session::Port;

const METADATA_MAX_BYTES: usize = 4096;
/// The memory that a partition takes in an answer, besides its metadata.
const OFFSET_BYTES: usize = 200;

pub async fn commit(port: &Port, client: u64, r: &mut Reader<'_>, w: &mut Writer) -> Parsed {
    let (claim, _retention_ms) = (claim(r, 7), (r.version <= 4).then(|| r.i64()));
    let topics = r.topics(|r| CommittedOffset {
        offset: r.i64(),
        epoch: r.since(6, Reader::i32).unwrap_or(-1),
        metadata: r.string().to_owned(),
    });
    r.finish()?;
    let topics = locate(port, topics, Grant::Consume).await;
    let topics = map_partitions(topics, |_, _, partition| match partition {
        Ok((_, offset)) if offset.metadata.len() > METADATA_MAX_BYTES => {
            Err(Code::OffsetMetadataTooLarge.into())
        }
        other => other,
    });
    let outcome = store(port, &claim, client, &topics).await;
    if let Ok(answers) = &outcome {
        begin_elsewhere(port, client, answers).await;
    }
    let refused = BTreeSet::from_iter(outcome.iter().flatten().filter_map(|answer| match answer {
        QueryAnswer::NoRoom(id) => Some(*id),
        _ => None,
    }));
    let outcome = outcome.map(drop);
    w.throttle(3).topics(topics, |w, partition| {
        w.code(&partition.and_then(|((_, id), _)| match refused.contains(&id) {
            true => Err(Code::OffsetMetadataTooLarge.into()),
            false => outcome.clone(),
        }))
    });
    Ok(())
}

/// After a group's first commit in a partition that it did not read from the start, records where
/// it began in the topic's other partitions. It may never commit in a quiet partition, and would
/// otherwise retain all of that partition's messages.
async fn begin_elsewhere(port: &Port, client: u64, answers: &[QueryAnswer]) {
    let (mut groups, mut begun) = (BTreeMap::new(), BTreeSet::new());
    for answer in answers {
        if let QueryAnswer::BeganLate(id, group) = answer {
            groups.insert(id.topic(), *group);
            begun.insert(*id);
        }
    }
    let mut queries = Vec::new();
    for (topic, group) in groups {
        let catalog = port.catalog().await;
        let count = catalog.topics.get(&topic).map_or(0, |known| known.route.shards.len() as u16);
        let others =
            (0..count).map(|number| topic.partition(number)).filter(|id| !begun.contains(id));
        queries.extend(others.map(|id| (id, Query::Begin(group, client))));
    }
    if !queries.is_empty() {
        // If this fails the commit still stands, and the group only retains more than it needs.
        _ = port.query(queries).await;
    }
}

/// Checks that the token may use a group in the topics that were found.
async fn check_in<T>(port: &Port, group: &str, topics: &Located<'_, T>) -> Outcome {
    let found = topics.iter().filter(|(_, all)| all.iter().any(|(_, found)| found.is_ok()));
    check_group(port, group, found.map(|(name, _)| *name)).await
}

/// The id that a group has in each of these topics that it has committed in.
fn group_ids<T>(
    catalog: &CatalogSnapshot,
    group: &str,
    topics: &Located<'_, T>,
) -> Outcome<BTreeMap<TopicId, GroupId>> {
    let mut ids = BTreeMap::new();
    for id in topic_ids(topics) {
        match catalog.topics.get(&id).and_then(|topic| topic.groups.get(group)) {
            Some(known) if known.rules.is_kafka() => _ = ids.insert(id, known.id),
            Some(_) => return Err(Fault::of_group(RequestError::OtherProtocol)),
            None => {}
        }
    }
    Ok(ids)
}

fn topic_ids<T>(topics: &Located<'_, T>) -> BTreeSet<TopicId> {
    located(topics).map(|((_, id), _)| id.topic()).collect()
}

/// Puts a query to each partition whose topic has the group.
async fn query_each<T>(
    port: &Port,
    ids: &BTreeMap<TopicId, GroupId>,
    topics: &Located<'_, T>,
    query: impl Fn(GroupId, &T) -> Query,
) -> Result<Vec<QueryAnswer>, RequestError> {
    // Of a partition that is named twice, the last counts.
    let all = BTreeMap::from_iter(located(topics).map(|((_, id), fields)| (*id, fields)));
    let queries = all
        .into_iter()
        .filter_map(|(id, fields)| Some((id, query(*ids.get(&id.topic())?, fields))));
    port.query(queries).await
}

/// Has the coordinator admit a commit, and the partitions' shards store it. A group's first commit
/// to a topic adds the group to that topic.
async fn store(
    port: &Port,
    claim: &Claim,
    client: u64,
    topics: &Located<'_, CommittedOffset>,
) -> Outcome<Vec<QueryAnswer>> {
    check_in(port, &claim.group, topics).await?;
    let wanted = topic_ids(topics);
    if wanted.is_empty() {
        return Ok(Vec::new());
    }
    claim_group(port, &claim.group).await?;
    let mut is_enrolled = false;
    loop {
        let ids = group_ids(&*port.catalog().await, &claim.group, topics)?;
        let request = GroupRequest::Commit(claim.clone(), ids.values().copied().collect());
        let generation = match coordinate(port, &claim.group, request).await? {
            GroupAnswer::Admitted(generation) => generation,
            other => unreachable!("{other:?} admits no commit"),
        };
        let committer = Committer { client, is_member: claim.generation >= 0, generation };
        let commit = |id, offset: &CommittedOffset| Query::Commit(id, offset.clone(), committer);
        let stored = match ids.len() == wanted.len() {
            true => query_each(port, &ids, topics, commit).await,
            false => Err(RequestError::UnknownGroup),
        };
        if is_enrolled || !matches!(stored, Err(RequestError::UnknownGroup)) {
            return stored.map_err(Fault::of_group);
        }
        for topic in &wanted {
            let enrol = AdminRequest::Enrol(*topic, claim.group.clone());
            port.ask(enrol).await.map_err(Fault::of_group)?;
        }
        is_enrolled = true;
    }
}

type NamedPartitions<'a> = Option<ByTopic<'a, ()>>;
type Committed<'a> = ByTopic<'a, Outcome<Option<CommittedOffset>>>;

fn asked<'a>(r: &mut Reader<'a>) -> NamedPartitions<'a> {
    r.nullable_structs(|r| (r.string(), r.array(|r| (r.i32(), ()))))
}

pub async fn fetch(port: &Port, r: &mut Reader<'_>, w: &mut Writer) -> Parsed {
    let groups = match r.version {
        ..8 => vec![(r.string(), asked(r))],
        _ => r.structs(|r| (r.string(), (r.since(9, |r| (r.string(), r.i32())), asked(r)).1)),
    };
    let _stable = r.since(7, Reader::bool);
    r.finish()?;
    let (catalog, mut answers) = (port.catalog().await, Vec::new());
    for (group, asked) in BTreeMap::from_iter(groups) {
        let answer = match committed(port, &catalog, group, asked.clone()).await {
            Ok(topics) => (topics, Ok(())),
            // The oldest version has no top-level error, so each partition carries it.
            Err(fault) => {
                let topics = asked.filter(|_| r.version < 2).unwrap_or_default();
                (map_partitions(topics, |_, _, ()| Err(fault.clone())), Err(fault))
            }
        };
        answers.push((group, answer));
        if answers.len() % 256 == 0 {
            futures_lite::future::yield_now().await;
        }
    }
    w.throttle(3);
    match w.version {
        ..8 => answers.into_iter().fold(w, |w, (_, answer)| write_committed(w, answer)),
        _ => w.structs(answers, |w, (group, answer)| write_committed(w.string(group), answer)),
    };
    Ok(())
}

fn write_committed<'w>(w: &'w mut Writer, answer: (Committed<'_>, Outcome)) -> &'w mut Writer {
    let (topics, outcome) = answer;
    w.topics(topics, |w, partition| {
        let committed_offset = partition.as_ref().ok().and_then(Option::as_ref);
        let (offset, epoch, text) = committed_offset
            .map_or((-1, -1, ""), |stored| (stored.offset, stored.epoch, &stored.metadata));
        w.i64(offset).since(5, |w| w.i32(epoch)).string(text).code(&partition)
    })
    .since(2, |w| w.code(&outcome))
}

async fn committed<'a>(
    port: &Port,
    catalog: &'a CatalogSnapshot,
    group: &'a str,
    asked: NamedPartitions<'a>,
) -> Outcome<Committed<'a>> {
    let is_all = asked.is_none();
    let all = committed_topics(catalog, group).map(|route| {
        (&*route.name, (0..route.shards.len() as i32).map(|number| (number, ())).collect())
    });
    let topics = locate(port, asked.unwrap_or_else(|| all.collect()), Grant::See).await;
    check_in(port, group, &topics).await?;
    let ids = group_ids(catalog, group, &topics)?;
    let locations = located(&topics).map(|(location, ())| *location).collect();
    confirm(port, locations).await.map_err(Fault::of_group)?;
    let (held_bytes, count) = (port.held_bytes.get(), located(&topics).count());
    let all_metadata_bytes = port.shared.policy.memory_max_bytes as usize / 8;
    port.make_room(count * OFFSET_BYTES + all_metadata_bytes.min(count * METADATA_MAX_BYTES)).await;
    let answers = query_each(port, &ids, &topics, |id, ()| Query::Committed(id)).await;
    port.held_bytes.set(held_bytes + count * OFFSET_BYTES);
    let mut committed_offsets = BTreeMap::new();
    for answer in answers.map_err(Fault::of_group)? {
        if let QueryAnswer::CommittedOffset(id, Some(committed_offset)) = answer {
            port.held_bytes.update(|bytes| bytes + 2 * committed_offset.metadata.len());
            committed_offsets.insert(id, committed_offset);
        }
    }
    let mut found = map_partitions(topics, |_, _, partition| match partition {
        Ok(((_, id), ())) => Ok(committed_offsets.remove(&id)),
        Err(fault) if fault.code == Code::UnknownTopicOrPartition => Ok(None),
        Err(fault) => Err(fault),
    });
    if is_all {
        for (_, partitions) in &mut found {
            partitions.retain(|(_, offset)| matches!(offset, Ok(Some(_))));
        }
        found.retain(|(_, partitions)| !partitions.is_empty());
    }
    Ok(found)
}

pub async fn delete(port: &Port, r: &mut Reader<'_>, w: &mut Writer) -> Parsed {
    let (group, topics) = (r.string(), r.topics(|_| ()));
    r.finish()?;
    let deleted = async {
        let known = view(port, group).await?.ok_or(Code::GroupIdNotFound)?;
        let subscribed = subscribed(&known).ok_or(Code::NonEmptyGroup)?;
        let topics = locate(port, topics, Grant::Admin).await;
        let topics = map_partitions(topics, |name, _, found| match subscribed.contains(name) {
            true => Err(Code::GroupSubscribedToTopic.into()),
            false => found,
        });
        check_in(port, group, &topics).await?;
        let ids = group_ids(&*port.catalog().await, group, &topics)?;
        let deleted = query_each(port, &ids, &topics, |id, ()| Query::DeleteOffset(id)).await;
        deleted.map_err(Fault::of_group)?;
        Ok(topics)
    };
    let deleted: Outcome<_> = deleted.await;
    w.code(&deleted)
        .throttle(0)
        .topics(deleted.unwrap_or_default(), |w, partition| w.code(&partition));
    Ok(())
}

/// The topics that a group's members have subscribed to, if they are consumers.
fn subscribed(group: &GroupView) -> Option<BTreeSet<&str>> {
    let mut topics = BTreeSet::new();
    for member in &group.members {
        topics.extend(subscription(&group.summary.protocol_type, &member.metadata)?);
    }
    Some(topics)
}

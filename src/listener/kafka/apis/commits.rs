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
use crate::listener::kafka::codec::{ByName, ByTopic, Parsed, Reader, Writer};
use crate::listener::kafka::fault::{Code, Fault, Outcome};
use crate::listener::kafka::port::{Location, Port, located};

const METADATA_MAX_BYTES: usize = 4096;

pub async fn commit(port: &Port, client: u64, r: &mut Reader<'_>, w: &mut Writer) -> Parsed {
    let (claim, _retention_ms) = (claim(r, 7), (r.version <= 4).then(|| r.i64()));
    let topics = r.topics(|r| CommittedOffset {
        offset: r.i64(),
        epoch: r.since(6, Reader::i32).unwrap_or(-1),
        metadata: r.string().to_owned(),
    });
    r.finish()?;
    let mut topics = port.locate(topics, Grant::Consume).await;
    for (_, partition) in topics.iter_mut().flat_map(|(_, all)| all) {
        if partition
            .as_ref()
            .is_ok_and(|(_, committed_offset)| committed_offset.metadata.len() > METADATA_MAX_BYTES)
        {
            *partition = Err(Code::OffsetMetadataTooLarge.into());
        }
    }
    let outcome = store(port, &claim, client, &topics).await;
    if let Ok(answers) = &outcome {
        begin_elsewhere(port, client, &topics, answers).await;
    }
    let outcome = outcome.map(drop);
    w.throttle(3).topics(topics, |w, partition| w.code(&partition.and(outcome.clone())));
    Ok(())
}

/// After a group's first commit in a partition that it did not read from the start, records where
/// it began in the topic's other partitions. It may never commit in a quiet partition, and would
/// otherwise retain all of that partition's messages.
async fn begin_elsewhere<T>(
    port: &Port,
    client: u64,
    topics: &ByTopic<'_, T>,
    answers: &[QueryAnswer],
) {
    let (mut groups, mut begun) = (BTreeMap::new(), BTreeSet::new());
    for answer in answers {
        if let QueryAnswer::BeganLate(id, group) = answer {
            groups.insert(id.topic(), *group);
            begun.insert(*id);
        }
    }
    if groups.is_empty() {
        return;
    }
    let (found, mut queries) = (port.find().await, Vec::new());
    for topic in topics.iter().flat_map(|(name, _)| found.topic(name, Grant::Consume)) {
        let route = &topic.route;
        let Some(group) = groups.remove(&route.topic) else { continue };
        let all = (0..route.shards.len() as u16).map(|number| route.topic.partition(number));
        let others = all.filter(|id| !begun.contains(id));
        queries.extend(others.map(|id| (id, Query::Begin(group, client))));
    }
    if !queries.is_empty() {
        // If this fails the commit still stands, and the group only retains more than it needs.
        _ = port.query(queries).await;
    }
}

type Located<'a, T> = ByTopic<'a, Outcome<(Location, T)>>;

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
    let queries = located(topics)
        .filter_map(|((_, id), fields)| Some((*id, query(*ids.get(&id.topic())?, fields))));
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

type Asked<'a> = Option<ByTopic<'a, ()>>;
type Committed = ByName<Outcome<Option<CommittedOffset>>>;

fn asked<'a>(r: &mut Reader<'a>) -> Asked<'a> {
    r.nullable_structs(|r| (r.string(), r.array(|r| (r.i32(), ()))))
}

pub async fn fetch(port: &Port, r: &mut Reader<'_>, w: &mut Writer) -> Parsed {
    let groups = match r.version {
        ..8 => vec![(r.string(), asked(r))],
        _ => r.structs(|r| (r.string(), (r.since(9, |r| (r.string(), r.i32())), asked(r)).1)),
    };
    let _stable = r.since(7, Reader::bool);
    r.finish()?;
    let mut answers = Vec::new();
    for (group, asked) in BTreeMap::from_iter(groups) {
        answers.push((
            group,
            match committed(port, group, asked.clone()).await {
                Ok(topics) => (topics, Ok(())),
                // The oldest version has no top-level error, so each partition carries it.
                Err(fault) => {
                    let failed = |all: Vec<(i32, ())>| {
                        all.into_iter().map(|(number, ())| (number, Err(fault.clone()))).collect()
                    };
                    let topics = asked.into_iter().flatten().filter(|_| r.version < 2);
                    (topics.map(|(name, all)| (name.to_owned(), failed(all))).collect(), Err(fault))
                }
            },
        ));
    }
    w.throttle(3);
    match w.version {
        ..8 => answers.into_iter().fold(w, |w, (_, answer)| write_committed(w, answer)),
        _ => w.structs(answers, |w, (group, answer)| write_committed(w.string(group), answer)),
    };
    Ok(())
}

fn write_committed(w: &mut Writer, (topics, outcome): (Committed, Outcome)) -> &mut Writer {
    w.topics(topics, |w, partition| {
        let committed_offset = partition.as_ref().ok().and_then(Option::as_ref);
        let (offset, epoch, text) = committed_offset
            .map_or((-1, -1, ""), |stored| (stored.offset, stored.epoch, &stored.metadata));
        w.i64(offset).since(5, |w| w.i32(epoch)).string(text).code(&partition)
    })
    .since(2, |w| w.code(&outcome))
}

async fn committed(port: &Port, group: &str, asked: Asked<'_>) -> Outcome<Committed> {
    let (catalog, is_all) = (port.catalog().await, asked.is_none());
    let all = committed_topics(&catalog, group).map(|route| {
        (&*route.name, (0..route.shards.len() as i32).map(|number| (number, ())).collect())
    });
    let topics = port.locate(asked.unwrap_or_else(|| all.collect()), Grant::See).await;
    check_in(port, group, &topics).await?;
    let ids = group_ids(&catalog, group, &topics)?;
    port.confirm(located(&topics).map(|(location, ())| *location))
        .await
        .map_err(Fault::of_group)?;
    let answers = query_each(port, &ids, &topics, |id, ()| Query::Committed(id)).await;
    let mut committed_offsets = BTreeMap::new();
    for answer in answers.map_err(Fault::of_group)? {
        if let QueryAnswer::CommittedOffset(id, Some(committed_offset)) = answer {
            committed_offsets.insert(id, committed_offset);
        }
    }
    let mut found = Vec::new();
    for (name, partitions) in topics {
        let partitions = partitions.into_iter().map(|(number, partition)| match partition {
            Ok(((_, id), ())) => (number, Ok(committed_offsets.remove(&id))),
            Err(fault) if fault.code == Code::UnknownTopicOrPartition => (number, Ok(None)),
            Err(fault) => (number, Err(fault)),
        });
        let partitions: Vec<_> =
            partitions.filter(|(_, offset)| !is_all || matches!(offset, Ok(Some(_)))).collect();
        found.extend((!is_all || !partitions.is_empty()).then(|| (name.to_owned(), partitions)));
    }
    Ok(found)
}

pub async fn delete(port: &Port, r: &mut Reader<'_>, w: &mut Writer) -> Parsed {
    let (group, topics) = (r.string(), r.topics(|_| ()));
    r.finish()?;
    let deleted = async {
        let known = view(port, group).await?.ok_or(Code::GroupIdNotFound)?;
        let subscribed = subscribed(&known).ok_or(Code::NonEmptyGroup)?;
        let mut topics = port.locate(topics, Grant::Admin).await;
        let in_use = topics.iter_mut().filter(|(name, _)| subscribed.contains(name));
        in_use
            .flat_map(|(_, all)| all)
            .for_each(|(_, partition)| *partition = Err(Code::GroupSubscribedToTopic.into()));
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

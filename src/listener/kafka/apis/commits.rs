//! Committing a group's offsets, reading them back, and deleting them.

use std::collections::{BTreeMap, BTreeSet};

use mortarmq_shards::messages::{
    AdminAnswer, AdminRequest, Claim, GroupAnswer, GroupView, Query, QueryAnswer,
};
use mortarmq_shards::model::{CommittedOffset, PartitionId, RequestError};

use super::group_admin::view;
use super::members::{check_name, claim, subscription};
use crate::auth::Grant;
use crate::listener::kafka::codec::{ByName, ByTopic, Parsed, Reader, Writer};
use crate::listener::kafka::fault::{Code, Fault, Outcome};
use crate::listener::kafka::port::{Port, located};

const METADATA_MAX_BYTES: usize = 4096;

pub async fn commit(port: &Port, client: u64, r: &mut Reader<'_>, w: &mut Writer) -> Parsed {
    let (claim, _retention_ms) =
        (Claim { client, ..claim(r, 7) }, (r.version <= 4).then(|| r.i64()));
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
    let offsets = located(&topics)
        .map(|((_, id), committed_offset)| (*id, Some(committed_offset.clone())))
        .collect();
    let outcome = store(port, claim, offsets).await;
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
    let (found, mut queries) = (port.find(topics).await, Vec::new());
    for topic in topics.iter().flat_map(|(name, _)| found.topic(name, Grant::Consume)) {
        let route = &topic.route;
        let Some(group) = groups.remove(&route.topic) else { continue };
        let all = (0..route.shards.len() as u16).map(|number| route.topic.partition(number));
        let others = all.filter(|id| !begun.contains(id));
        queries.extend(others.map(|id| (id, Query::Begin(group, client))));
    }
    if !queries.is_empty() {
        // If this fails the commit still stands, and the group only retains more than it needs.
        _ = port.query(AdminRequest::Query(queries)).await;
    }
}

/// Stores offsets, or deletes those that are `None`. A group's first commit to a topic adds the
/// group to that topic.
async fn store(
    port: &Port,
    claim: Claim,
    offsets: Vec<(PartitionId, Option<CommittedOffset>)>,
) -> Outcome<Vec<QueryAnswer>> {
    check_name(&claim.group)?;
    let mut answer = port.ask(AdminRequest::Commit(claim.clone(), offsets.clone())).await;
    if matches!(answer, Err(RequestError::UnknownGroup)) {
        for topic in offsets.iter().map(|(id, _)| id.topic()).collect::<BTreeSet<_>>() {
            port.ask(AdminRequest::Enrol(topic, claim.group.clone()))
                .await
                .map_err(Fault::of_group)?;
        }
        answer = port.ask(AdminRequest::Commit(claim, offsets)).await;
    }
    match answer.map_err(Fault::of_group)? {
        AdminAnswer::Coordinator(GroupAnswer::Failed(error)) => Err(error.into()),
        AdminAnswer::QueryAnswers(answers) => Ok(answers),
        _ => Ok(Vec::new()),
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
    let (known, is_all) = (view(port, group).await?.unwrap_or_default(), asked.is_none());
    let all = known.topics.iter().map(|route| {
        (&*route.name, (0..route.shards.len() as i32).map(|number| (number, ())).collect())
    });
    let topics = port.locate(asked.unwrap_or_else(|| all.collect()), Grant::See).await;
    port.confirm(located(&topics).map(|(location, ())| *location))
        .await
        .map_err(Fault::of_group)?;
    let request = AdminRequest::Committed(
        group.to_owned(),
        located(&topics).map(|((_, id), ())| *id).collect(),
    );
    let mut committed_offsets = BTreeMap::new();
    for answer in port.query(request).await.map_err(Fault::of_group)? {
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
        let claim = Claim { group: group.to_owned(), ..Claim::default() };
        store(port, claim, located(&topics).map(|((_, id), ())| (*id, None)).collect()).await?;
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
        topics.extend(subscription(&group.protocol_type, &member.metadata)?);
    }
    Some(topics)
}

//! Stands in for the shards and the controller, in the tests and the fuzzers. It answers every
//! request, so that the code which writes the responses runs too.

use mortarmq_shards::catalog::Group;
use mortarmq_shards::content::message::{Content, Position};
use mortarmq_shards::groups::messages::{
    Generation, GroupAnswer, GroupRequest, GroupView, MemberView,
};
use mortarmq_shards::groups::slots::CoordinatorSlots;
use mortarmq_shards::messages::{ShardAnswer, ShardRequest, ToConnection, ToController, ToShard};
use mortarmq_shards::model::{GroupId, Origin, PartitionId, RequestError};
use mortarmq_shards::partition::deliver::{CommittedOffset, GroupKind, GroupRules, Next, Run};
use mortarmq_shards::partition::fetch::Slice;
use mortarmq_shards::partition::publish::Outcome;
use mortarmq_shards::partition::query::{Query, QueryAnswer};
use mortarmq_shards::queues::{Census, Take, Taken};
use mortarmq_storage::record::{Batch, BatchHeader, PayloadWriter, batches};

use super::native::fixtures::{self, catalog, route, snapshot, stored};
use super::session::{Context, Outbound, Session};

/// The clock runs up to this time, which is enough for a handler to give up on an election.
const WAIT_MS: u64 = 400;

/// The context of a node whose topic is called both `t` and `q`. It has the queue `/g/q` and the
/// Kafka group `k`, and one message in each partition.
pub fn context() -> Context {
    let (context, mut catalog, topic) = (fixtures::context(), catalog(), route().topic);
    catalog.names.insert_mut("q".into(), topic);
    catalog.slots = CoordinatorSlots::over(2);
    for (name, id, kind) in [("g", 1, GroupKind::Shared), ("k", 2, GroupKind::Kafka)] {
        catalog.put_group(topic, name, Group { id: GroupId(id), rules: GroupRules::of(kind) });
    }
    let properties = &mut catalog.topics.get_mut(&topic).expect("it has it").group_properties;
    properties.insert_mut(GroupId(1), [("secret".to_owned(), "s".to_owned())].into());
    context.catalog.install(snapshot(catalog, 2), 0);
    context
}

/// Lets a session run until it sends nothing more. Returns how many ops it sent.
pub fn settle(session: &mut impl Session, context: &mut Context) -> usize {
    let mut count = 0;
    loop {
        session.advance(context);
        let sent = Vec::from_iter(context.outbox.drain());
        if sent.is_empty() {
            let due_ms = session.due_ms(context.now_ms);
            if due_ms > context.now_ms.max(WAIT_MS) || session.is_over(context.now_ms) {
                return count;
            }
            context.now_ms = context.now_ms.max(due_ms);
        }
        for answer in sent.into_iter().filter_map(answer) {
            if let ToConnection::Answers { outcomes, .. } = &answer {
                count += outcomes.len();
            }
            session.handle_message(answer, context);
        }
    }
}

fn answer(message: Outbound) -> Option<ToConnection> {
    let (shard, message) = match message {
        Outbound::Shard(shard, message) => (shard, message),
        Outbound::Controller(ToController::Ask(..)) => {
            return Some(ToConnection::Answer(Err(RequestError::Busy)));
        }
        _ => return None,
    };
    Some(match message {
        ToShard::Requests(requests) => {
            let ops = requests.ops.iter();
            let outcomes = ops.map(|op| op.publish().map_or(Outcome::Recorded, |_| stored(1)));
            ToConnection::Answers { shard, outcomes: outcomes.collect() }
        }
        ToShard::Fetch(fetch) => {
            let slice = |(id, from, bytes)| {
                let batches = Vec::from_iter((from <= 1 && bytes > 0).then(|| batch(id)));
                (id, Ok(Slice { last: 1, batches, ..Slice::default() }))
            };
            ToConnection::Fetched(fetch.partitions.into_iter().map(slice).collect())
        }
        ToShard::Take(take) => ToConnection::Taken(Ok(taken(take, shard.0))),
        ToShard::Ask(reply_to, request) => {
            let answer = match request {
                ShardRequest::Group(request) => ShardAnswer::Group(coordinate(request)),
                ShardRequest::Query(id, question) => ShardAnswer::Query(query(id, &question)),
            };
            ToConnection::ShardAnswer(reply_to.correlation_id, Ok(answer))
        }
        _ => return None,
    })
}

fn batch(partition: PartitionId) -> Batch {
    let (mut payload, stream) = (PayloadWriter::default(), partition.stream());
    payload.batch(BatchHeader { stream, first: 1, count: 1, appended_us: 0 }, |out| {
        Origin::default().encode(Origin::default(), out);
        Content::new(b"k", &[], b"v").encode(out);
    });
    batches(&payload.finish()).next().expect("it has one").1
}

fn taken(take: Take, number: u16) -> Taken {
    let partition = take.topic.partition(number);
    let run = Run {
        partition,
        ownership_epoch: 1,
        first_delivery_id: 1,
        attempt: 1,
        count: 1,
        value_bytes: 1,
        batch: batch(partition),
        position: Position::default(),
    };
    let runs = Vec::from_iter((take.count > 0).then_some(run));
    Taken { firsts_ms: vec![0; runs.len()], runs, next: Next::Idle }
}

fn query(partition: PartitionId, query: &Query) -> QueryAnswer {
    match query {
        Query::Locate(_) => QueryAnswer::Next(1),
        Query::Census(_) => QueryAnswer::Census(Census::default()),
        Query::Committed(_) => {
            let offset = CommittedOffset { offset: 1, epoch: -1, metadata: "m".to_owned() };
            QueryAnswer::CommittedOffset(partition, Some(offset))
        }
        _ => QueryAnswer::Done,
    }
}

fn coordinate(request: GroupRequest) -> GroupAnswer {
    let member = |metadata| MemberView {
        id: "m".to_owned(),
        instance: None,
        client_id: "c".to_owned(),
        address: "host:1".to_owned(),
        metadata,
        assignment: "a".into(),
    };
    match request {
        GroupRequest::Join(_, profile) => {
            let members = profile.protocols.into_iter().map(|(_, bytes)| member(bytes)).collect();
            GroupAnswer::Joined(Generation { members, ..Generation::default() })
        }
        GroupRequest::Sync(_, mut assignments) => {
            let (protocol, assignment) = assignments.pop().unwrap_or_default();
            GroupAnswer::Assigned("consumer".to_owned(), protocol, assignment)
        }
        GroupRequest::Commit(..) => GroupAnswer::Admitted(None),
        GroupRequest::Describe(name) => {
            let members = vec![member(name.into())];
            GroupAnswer::Described(Some(GroupView { members, ..GroupView::default() }))
        }
        GroupRequest::Summarize(_) => GroupAnswer::Summaries(Default::default()),
        GroupRequest::Heartbeat(_) | GroupRequest::Leave(_) | GroupRequest::Forget(_) => {
            GroupAnswer::Done
        }
    }
}

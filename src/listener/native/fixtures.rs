//! Sample values for this folder's tests: one topic with a partition on each of two shards.

use std::sync::Arc;

use mortarmq::protocol::{ANY_PARTITION, Frame, Publish, PublishOptions, Reply, Response};
use mortarmq_shards::catalog::{
    AdminAnswer, AdminRequest, Catalog, CatalogSnapshot, Joined, Topic,
};
use mortarmq_shards::cluster::{Health, Role, Tier};
use mortarmq_shards::memory::Pool;
use mortarmq_shards::messages::{ToConnection, ToController};
use mortarmq_shards::model::{ConnectionId, GroupId, MemberId, Route, ShardId, TopicId};
use mortarmq_shards::partition::deliver::{Notice, NoticeKind};
use mortarmq_shards::partition::publish::{Keys, Outcome};

use crate::auth::Token;
use crate::listener::session::{Account, ConnectionTable, Context, Outbound, Port, Shared};

pub const ID: ConnectionId = ConnectionId::new(0, 1);
pub const MEMBER: MemberId = MemberId(9);
pub const LEADER: Health = Health {
    tier: Tier::Healthy,
    role: Role::Leader,
    leader_id: Some(1),
    leader_epoch: 1,
    ..Health::STARTING
};

pub fn shared() -> Shared {
    Shared {
        node_id: 1,
        addresses: Arc::default(),
        tokens: None,
        tls: None,
        credit_initial_count: 256,
        poll_max_wait_ms: 5000,
        kafka_auto_create: true,
        policy: Default::default(),
        connections: ConnectionTable::new(1, 1),
    }
}

/// The context of a leader at time 0, whose catalog has [`route`].
pub fn context() -> Context {
    let context = Context::new(Arc::new(shared()), LEADER, &Pool::new(256 << 20, 1), [0; 32]);
    context.catalog.install(snapshot(catalog(), 1), 0);
    context
}

/// Runs a handler to its end, with `controller` answering its requests.
pub fn run_handler<T>(
    handler: impl AsyncFnOnce(&Port) -> T,
    mut controller: impl FnMut(AdminRequest) -> AdminAnswer,
) -> T {
    let (mut context, mut account) = (context(), Account::new(ID));
    let port = Port::new(ID, String::new(), &context);
    port.token.replace(Token::anonymous());
    let mut work = std::pin::pin!(handler(&port));
    loop {
        if let Some(done) = port.run(work.as_mut(), &mut account, &mut context) {
            return done;
        }
        let answer = match context.outbox.drain().next() {
            Some(Outbound::Controller(ToController::Ask(_, request))) => controller(request),
            Some(Outbound::Listing(filter, listing)) => {
                let AdminAnswer::Report(report) = controller(AdminRequest::Report(filter)) else {
                    panic!("a listing needs a report");
                };
                futures_lite::future::block_on((listing.write)(report));
                AdminAnswer::Done
            }
            _ => panic!("the handler waits for something other than the controller"),
        };
        port.receive(ToConnection::Answer(Ok(answer)));
    }
}

pub fn catalog() -> Catalog {
    let (mut catalog, route) = (Catalog::default(), route());
    catalog.names.insert_mut(route.name.clone(), route.topic);
    catalog.wire_ids.insert_mut(route.wire_id, route.topic);
    catalog.topics.insert_mut(route.topic, Topic { keys: Keys::default(), ..Topic::new(route, 1) });
    catalog
}

/// A snapshot that holds for ever.
pub fn snapshot(mut catalog: Catalog, index: u64) -> CatalogSnapshot {
    let mut snapshot = CatalogSnapshot::default();
    snapshot.set_catalog(&mut catalog, index);
    (snapshot.confirmed_until_ms, snapshot.usable_until_ms) = (u64::MAX, u64::MAX);
    snapshot.is_recovered = true;
    snapshot
}

pub fn route() -> Route {
    Route { topic: TopicId(1), wire_id: 1, name: "t".into(), shards: [0, 1].map(ShardId).into() }
}

pub fn joined() -> Joined {
    Joined {
        member: MEMBER,
        group: GroupId(1),
        group_wire_id: 1,
        route: route(),
        membership_epoch: 1,
        assignment_epoch: 1,
    }
}

pub fn revoke() -> Notice {
    Notice {
        member: MEMBER,
        kind: NoticeKind::Revoke,
        partition: route().topic.partition(0),
        ownership_epoch: 1,
        membership_epoch: 1,
        assignment_epoch: 1,
    }
}

/// A publish that goes to partition `seq % 2`.
pub fn publish(seq: u64) -> Publish<'static> {
    Publish {
        topic_id: 1,
        partition: ANY_PARTITION,
        producer_id: 7,
        producer_seq: seq,
        key: b"",
        value: b"v",
        options: PublishOptions::NONE,
    }
}

pub fn stored(sequence: u64) -> Outcome {
    Outcome::Stored { sequence, commit_sequence: sequence, deduplicated: false }
}

/// A few words for each frame: the op of an OK, or the name of an ERR's code.
pub fn describe(mut frames: &[u8]) -> Vec<String> {
    let mut all = Vec::new();
    while let Some(frame) = Frame::split(frames, usize::MAX).unwrap() {
        all.push(match Response::decode(frame.op, frame.payload).unwrap() {
            Response::Ok(Reply::Published(published)) => format!("stored {}", published.sequence),
            Response::Ok(reply) => format!("{:?}", reply.request_op()),
            Response::Err(error) => error.code.name().unwrap().to_owned(),
            _ => format!("{:?}", frame.op),
        });
        frames = &frames[frame.wire_bytes()..];
    }
    all
}

#[cfg(test)]
impl crate::commands::Rejected {
    pub fn code(&self) -> mortarmq::protocol::ErrorCode {
        match self {
            Self::Refused(error) => crate::observe::error_code(*error),
            Self::Invalid { code, .. } => *code,
        }
    }
}

//! Runs bytes through a session, for the tests and the fuzzer.

use mortarmq_shards::catalog::Group;
use mortarmq_shards::messages::{ToConnection, ToController, ToShard};
use mortarmq_shards::model::{GroupId, RequestError};
use mortarmq_shards::partition::deliver::{GroupKind, GroupRules, Next};
use mortarmq_shards::partition::publish::Outcome;
use mortarmq_shards::queues::Taken;

use super::session::SqsSession;
use crate::listener::native::fixtures::{self, ID, catalog, route, snapshot, stored};
use crate::listener::session::{Context, Outbound, Session};

/// The context of a node that has the queue `/g/q`.
pub(super) fn context() -> Context {
    let (context, mut catalog, id) = (fixtures::context(), catalog(), GroupId(1));
    catalog.names.insert_mut("q".into(), route().topic);
    let topic = catalog.topics.get_mut(&route().topic).expect("the catalog has it");
    topic.groups.insert("g".to_owned(), Group { id, rules: GroupRules::of(GroupKind::Shared) });
    topic.group_properties.insert(id, [("secret".to_owned(), "s".to_owned())].into());
    context.catalog.install(snapshot(catalog, 2), 0);
    context
}

/// Lets a session run, on a node whose queues are empty. Returns how many ops it
/// sent.
pub(super) fn settle(session: &mut SqsSession, context: &mut Context) -> usize {
    let mut count = 0;
    loop {
        session.advance(context);
        let sent: Vec<_> = context.outbox.drain().collect();
        if sent.is_empty() {
            return count;
        }
        for message in sent {
            let answer = match message {
                Outbound::Controller(ToController::Ask(..)) => {
                    ToConnection::Answer(Err(RequestError::Busy))
                }
                Outbound::Shard(_, ToShard::Take(_)) => ToConnection::Taken(Ok(Taken {
                    runs: Vec::new(),
                    firsts_ms: Vec::new(),
                    next: Next::Idle,
                })),
                Outbound::Shard(shard, ToShard::Requests(requests)) => {
                    count += requests.ops.len();
                    let outcomes = requests
                        .ops
                        .iter()
                        .map(|op| op.publish().map_or(Outcome::Recorded, |_| stored(1)));
                    ToConnection::Answers { shard, outcomes: outcomes.collect() }
                }
                _ => continue,
            };
            session.handle_message(answer, context);
        }
    }
}

/// What a session says to some bytes, and how many ops they made it send to the shards.
pub fn exchange(bytes: &[u8]) -> (Vec<u8>, usize) {
    let context = &mut context();
    let mut session = SqsSession::new(ID, String::new(), context);
    session.handle_bytes(bytes, 0, context);
    let count = settle(&mut session, context);
    (session.unsent().to_vec(), count)
}

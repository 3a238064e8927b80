//! Runs bytes through a session, for the tests and the fuzzer.

use mortarmq_shards::messages::{
    AdminAnswer, AdminRequest, Directory, Next, Outcome, Queue, QueueRequest, Taken, ToConnection,
    ToController, ToShard,
};
use mortarmq_shards::model::{GroupId, RequestError};

use super::session::SqsSession;
use crate::listener::native::fixtures::{ID, context, route, stored};
use crate::listener::session::context::Context;
use crate::listener::session::outbox::Outgoing;
use crate::listener::session::traits::Session;

/// Lets a session run, on a node where every queue exists and is empty. Returns how many ops it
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
                Outgoing::Controller(ToController::Ask(_, request)) => {
                    ToConnection::Answer(answer(request))
                }
                Outgoing::Shard(_, ToShard::Take(_)) => ToConnection::Taken(Ok(Taken {
                    runs: Vec::new(),
                    firsts_ms: Vec::new(),
                    next: Next::Idle,
                })),
                Outgoing::Shard(shard, ToShard::Requests(requests)) => {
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

fn answer(request: AdminRequest) -> Result<AdminAnswer, RequestError> {
    match request {
        AdminRequest::Directory(_) => Ok(AdminAnswer::Directory(Directory::default())),
        AdminRequest::Queue(QueueRequest::List(_)) => Ok(AdminAnswer::Queues(Vec::new())),
        AdminRequest::Queue(QueueRequest::Find(_)) => {
            let properties = [("secret".to_owned(), "s".to_owned())].into();
            let sources = vec![(route(), GroupId(1)), (route(), GroupId(2))];
            Ok(AdminAnswer::Queue(
                Queue { owner: None, sources, rules: Default::default(), target: None, properties }
                    .into(),
            ))
        }
        _ => Err(RequestError::Busy),
    }
}

/// What a session says to some bytes, and how many ops they made it send to the shards.
pub fn exchange(bytes: &[u8]) -> (Vec<u8>, usize) {
    let (context, mut session) = (&mut context(), SqsSession::new(ID, String::new(), 0));
    session.handle_bytes(bytes, 0, context);
    let count = settle(&mut session, context);
    (session.unsent().to_vec(), count)
}

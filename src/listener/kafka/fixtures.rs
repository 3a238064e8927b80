//! Runs one request through a session, for the tests and the fuzzer.

use mortarmq_shards::messages::{ToConnection, ToController};
use mortarmq_shards::model::{ConnectionId, RequestError};

use super::session::KafkaSession;
use crate::listener::native::fixtures::context;
use crate::listener::session::{Outbound, Session};

/// What a session says to one request, and whether it then closes. The node has one topic, `t`,
/// whose shards never answer.
pub fn exchange(key: i16, version: i16, body: &[u8]) -> (Vec<u8>, bool) {
    let (context, id) = (&mut context(), ConnectionId::new(0, 1));
    let request =
        [&key.to_be_bytes()[..], &version.to_be_bytes(), &[0, 0, 0, 7, 0, 0], body].concat();
    let mut session = KafkaSession::new(id, String::new(), context);
    session.handle_bytes(
        &[&(request.len() as u32).to_be_bytes(), &request[..]].concat(),
        0,
        context,
    );
    loop {
        session.advance(context);
        let is_ask = |message: &_| matches!(message, Outbound::Controller(ToController::Ask(..)));
        if context.outbox.drain().filter(is_ask).count() == 0 {
            return (session.unsent().to_vec(), session.is_over(0));
        }
        session.handle_message(ToConnection::Answer(Err(RequestError::MetadataReadOnly)), context);
    }
}

//! Runs one request through a session, for the tests and the fuzzer.

use mortarmq_shards::model::ConnectionId;

use super::session::KafkaSession;
use crate::listener::mock_node::{context, settle};
use crate::listener::session::Session;

/// What a session says to one request, and whether it then closes.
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
    settle(&mut session, context);
    (session.unsent().to_vec(), session.is_over(0))
}

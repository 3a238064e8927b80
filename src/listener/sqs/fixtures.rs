//! Runs bytes through a session, for the tests and the fuzzer.

use super::session::SqsSession;
use crate::listener::mock_node::{context, settle};
use crate::listener::native::fixtures::ID;
use crate::listener::session::Session;

/// What a session says to some bytes, and how many ops they made it send to the shards.
pub fn exchange(bytes: &[u8]) -> (Vec<u8>, usize) {
    let context = &mut context();
    let mut session = SqsSession::new(ID, String::new(), context);
    session.handle_bytes(bytes, 0, context);
    let count = settle(&mut session, context);
    (session.unsent().to_vec(), count)
}

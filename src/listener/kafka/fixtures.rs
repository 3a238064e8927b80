//! Runs one request through a session, for the tests and the fuzzer.

use mortarmq_shards::messages::{
    AdminAnswer, AdminRequest, Directory, Listed, ToConnection, ToController,
};
use mortarmq_shards::model::{ConnectionId, RequestError};

use super::session::KafkaSession;
use crate::listener::native::fixtures::{context, route};
use crate::listener::session::outbox::Outgoing;
use crate::listener::session::traits::Session;

/// What a session says to one request, and whether it then closes. The node has one topic, `t`,
/// whose shards never answer.
pub fn exchange(key: i16, version: i16, body: &[u8]) -> (Vec<u8>, bool) {
    let (context, id) = (&mut context(), ConnectionId::new(0, 1));
    let request =
        [&key.to_be_bytes()[..], &version.to_be_bytes(), &[0, 0, 0, 7, 0, 0], body].concat();
    let mut session = KafkaSession::new(id, String::new(), 0);
    session.handle_bytes(
        &[&(request.len() as u32).to_be_bytes(), &request[..]].concat(),
        0,
        context,
    );
    loop {
        session.advance(context);
        let asked = context.outbox.drain().find_map(|message| match message {
            Outgoing::Controller(ToController::Ask(_, request)) => Some(request),
            _ => None,
        });
        let answer = match asked {
            Some(AdminRequest::Directory(_)) => {
                let topics = vec![Listed {
                    keys: Default::default(),
                    stands_alone: true,
                    has_ordered_group: false,
                    route: route(),
                    limits: Default::default(),
                    properties: Default::default(),
                }];
                Ok(AdminAnswer::Directory(Directory { topics, ..Directory::default() }))
            }
            Some(_) => Err(RequestError::MetadataReadOnly),
            None => return (session.unsent().to_vec(), session.is_over(0)),
        };
        session.handle_message(ToConnection::Answer(answer), context);
    }
}

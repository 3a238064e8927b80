//! Looks a topic up at a broker.

use std::sync::Arc;

use super::connection::Connection;
use super::dialer::Dialer;
use super::error::Error;
use super::watchdog::watched_call;
use crate::protocol::{Declare, DeclareOptions, Declared, ErrorCode, Reply, Request};

/// A topic, or the dead-letter topic of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Topic {
    /// The broker's number for it.
    pub id: u16,
    /// How many partitions it has.
    pub partitions: u16,
    /// Whether it was there before the call.
    pub existed: bool,
}

/// Connects to a node that serves a topic, and checks that the topic still has the `known` id.
pub(super) async fn reach(
    dialer: &Arc<Dialer>,
    name: &str,
    known: Option<u16>,
) -> Result<(Connection, Topic), Error> {
    let mut connection = dialer.dial().await?;
    let topic = watched_call(dialer, &mut connection, lookup(name), true, declared).await?;
    if known.is_some_and(|id| id != topic.id) {
        let message = "the topic was deleted and made again; start afresh with the new one";
        let error = Error::refused(ErrorCode::UNKNOWN_TOPIC, message);
        return Err(error.unless_stale(connection.epoch));
    }
    Ok((connection, topic))
}

pub(super) fn lookup(topic: &str) -> Request<'_> {
    let options = DeclareOptions::NONE.lookup(true);
    Request::Declare(Declare { topic: topic.as_bytes(), partitions: 0, options })
}

pub(super) fn declared(reply: Reply<'_>) -> Option<Topic> {
    let Reply::Declared(Declared { topic_id, partitions, existed }) = reply else { return None };
    Some(Topic { id: topic_id, partitions, existed })
}

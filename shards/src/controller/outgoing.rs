//! The messages that the controller has yet to send, and the correlation ids that tie answers to
//! them.

use crate::messages::internal::{Envelope, ShardMessage};
use crate::messages::{AdminAnswer, ToConnection};
use crate::model::{ConnectionId, RequestError, ShardId};

#[derive(Debug, Default)]
pub struct Outgoing {
    envelopes: Vec<Envelope>,
    last_correlation_id: u64,
    audience: Audience,
}

/// Which replica of a shard gets the controller's commands and questions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Audience {
    /// The one on this node, since the cluster is not spread.
    #[default]
    Local,
    /// The one that leads, since this node leads the catalog in this term.
    Leader(u64),
    Nobody,
}

impl Outgoing {
    /// Reserves `count` correlation ids, and returns the first. An id is never 0.
    pub fn correlation_ids(&mut self, count: u64) -> u64 {
        self.last_correlation_id += count;
        self.last_correlation_id - count + 1
    }

    pub fn push(&mut self, envelope: Envelope) {
        self.envelopes.push(envelope);
    }

    pub fn tell_shard(&mut self, shard: ShardId, message: ShardMessage) {
        match self.audience {
            Audience::Local => self.push(Envelope::Shard(shard, message)),
            Audience::Leader(term) => self.push(Envelope::Order(shard, term, message)),
            Audience::Nobody => {}
        }
    }

    pub fn audience(&self) -> Audience {
        self.audience
    }

    pub fn set_audience(&mut self, audience: Audience) {
        self.audience = audience;
        // Ids include the term, since a shard's answer to one catalog leader can reach the next.
        if let Audience::Leader(term) = audience {
            self.last_correlation_id = self.last_correlation_id.max(term << 32);
        }
    }

    pub fn send(&mut self, connection: ConnectionId, message: ToConnection) {
        self.push(Envelope::for_connection(connection, message));
    }

    pub fn answer(&mut self, connection: ConnectionId, answer: Result<AdminAnswer, RequestError>) {
        self.send(connection, ToConnection::Answer(answer));
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Envelope> {
        self.envelopes.drain(..)
    }
}

//! The messages that the controller has yet to send, and the correlation ids that tie answers to
//! them.

use crate::messages::internal::{Envelope, ShardMessage};
use crate::messages::{AdminAnswer, ReplyTo, ToConnection};
use crate::model::{ConnectionId, Lead, RequestError, ShardId};

#[derive(Debug, Default)]
pub struct Outgoing {
    envelopes: Vec<Envelope>,
    last_correlation_id: u64,
    audience: Audience,
}

/// Which replica of a shard gets the controller's commands and questions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Audience {
    /// The one that leads, since this node leads the catalog in this term.
    Leader(u64),
    /// The same, since this node stands in for the catalog's leader.
    StandIn,
    #[default]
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
            Audience::StandIn => self.push(Envelope::Order(shard, Lead::STAND_IN_EPOCH, message)),
            Audience::Leader(term) => self.push(Envelope::Order(shard, term, message)),
            Audience::Nobody => {}
        }
    }

    pub fn audience(&self) -> Audience {
        self.audience
    }

    /// Its ids go on from `first_id`, since a shard's answer to one catalog leader can reach the next.
    pub fn set_audience(&mut self, audience: Audience, first_id: u64) {
        self.audience = audience;
        self.last_correlation_id = self.last_correlation_id.max(first_id);
    }

    pub fn send(&mut self, connection: ConnectionId, message: ToConnection) {
        self.push(Envelope::for_connection(connection, message));
    }

    pub fn answer(&mut self, connection: ConnectionId, answer: Result<AdminAnswer, RequestError>) {
        let to = ReplyTo::new(connection, ReplyTo::ADMIN_ID);
        self.push(Envelope::for_asker(to, ToConnection::Answer(answer)));
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Envelope> {
        self.envelopes.drain(..)
    }
}

#[cfg(test)]
impl Outgoing {
    pub fn leading() -> Self {
        Self { audience: Audience::Leader(1), ..Self::default() }
    }
}

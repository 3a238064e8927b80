//! The messages that the controller has yet to send, and the correlation ids that tie answers to
//! them.

use crate::catalog::AdminAnswer;
use crate::messages::internal::Envelope;
use crate::messages::{ReplyTo, ShardMessage, ToConnection};
use crate::model::{ConnectionId, RequestError, ShardId};

#[derive(Debug, Default)]
pub struct Envelopes {
    envelopes: Vec<Envelope>,
    last_correlation_id: u64,
    /// That of the catalog's leader, which the shards need to know whom to obey.
    epoch: u64,
}

impl Envelopes {
    /// For the catalog's leader. Its ids are above `first_id`, since a shard's answer to one leader
    /// can reach the next.
    pub fn new(epoch: u64, first_id: u64) -> Self {
        Self { envelopes: Vec::new(), last_correlation_id: first_id, epoch }
    }

    /// A new one, which is never 0.
    pub fn correlation_id(&mut self) -> u64 {
        self.last_correlation_id += 1;
        self.last_correlation_id
    }

    pub fn push(&mut self, envelope: Envelope) {
        self.envelopes.push(envelope);
    }

    /// Sends to the shard's leader.
    pub fn tell_shard(&mut self, shard: ShardId, message: ShardMessage) {
        self.push(Envelope::Order(shard, self.epoch, message));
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

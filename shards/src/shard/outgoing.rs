//! The mail that a shard has yet to send, in order.

use crate::mail::internal::{ControllerMail, Envelope, FromShard};
use crate::mail::{Event, ToConnection};
use crate::model::{ConnectionId, ShardId};

#[derive(Debug)]
pub struct Outgoing {
    shard: ShardId,
    mail: Vec<Envelope>,
}

impl Outgoing {
    pub fn new(shard: ShardId) -> Self {
        Self { shard, mail: Vec::new() }
    }

    /// The sender.
    pub fn shard(&self) -> ShardId {
        self.shard
    }

    pub fn send(&mut self, connection: ConnectionId, mail: ToConnection) {
        self.mail.push(Envelope::Core(connection.core, Event::Mail(connection, mail)));
    }

    pub fn tell_controller(&mut self, mail: FromShard) {
        self.mail.push(Envelope::Controller(ControllerMail::Shard(self.shard, mail)));
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Envelope> {
        self.mail.drain(..)
    }
}

//! The mail that the controller has yet to send, and the tickets that tie answers to it.

use crate::mail::internal::{Envelope, ShardMail};
use crate::mail::{AdminAnswer, Event, ToConnection};
use crate::model::{ConnectionId, Refusal, ShardId};

#[derive(Debug, Default)]
pub struct Outgoing {
    mail: Vec<Envelope>,
    last_ticket: u64,
}

impl Outgoing {
    /// The first of `count` new tickets. None is 0.
    pub fn tickets(&mut self, count: u64) -> u64 {
        self.last_ticket += count;
        self.last_ticket - count + 1
    }

    pub fn push(&mut self, envelope: Envelope) {
        self.mail.push(envelope);
    }

    pub fn tell_shard(&mut self, shard: ShardId, mail: ShardMail) {
        self.push(Envelope::Shard(shard, mail));
    }

    pub fn send(&mut self, connection: ConnectionId, mail: ToConnection) {
        self.push(Envelope::Core(connection.core, Event::Mail(connection, mail)));
    }

    pub fn answer(&mut self, connection: ConnectionId, answer: Result<AdminAnswer, Refusal>) {
        self.send(connection, ToConnection::Answer(answer));
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Envelope> {
        self.mail.drain(..)
    }
}

//! The mail that the controller has yet to send, and the tickets that tie answers to it.

use crate::mail::internal::{Envelope, ShardMail};
use crate::mail::{AdminAnswer, ToConnection};
use crate::model::{ConnectionId, Refusal, ShardId};

#[derive(Debug, Default)]
pub struct Outgoing {
    mail: Vec<Envelope>,
    last_ticket: u64,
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
    /// The first of `count` new tickets. None is 0.
    pub fn tickets(&mut self, count: u64) -> u64 {
        self.last_ticket += count;
        self.last_ticket - count + 1
    }

    pub fn push(&mut self, envelope: Envelope) {
        self.mail.push(envelope);
    }

    pub fn tell_shard(&mut self, shard: ShardId, mail: ShardMail) {
        match self.audience {
            Audience::Local => self.push(Envelope::Shard(shard, mail)),
            Audience::Leader(term) => self.push(Envelope::Order(shard, term, mail)),
            Audience::Nobody => {}
        }
    }

    pub fn audience(&self) -> Audience {
        self.audience
    }

    pub fn set_audience(&mut self, audience: Audience) {
        self.audience = audience;
        // A shard's answer to one overseer can reach the next.
        if let Audience::Leader(term) = audience {
            self.last_ticket = self.last_ticket.max(term << 32);
        }
    }

    pub fn send(&mut self, connection: ConnectionId, mail: ToConnection) {
        self.push(Envelope::for_connection(connection, mail));
    }

    pub fn answer(&mut self, connection: ConnectionId, answer: Result<AdminAnswer, Refusal>) {
        self.send(connection, ToConnection::Answer(answer));
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Envelope> {
        self.mail.drain(..)
    }
}

//! The mail that a shard has yet to send, in order.

use crate::mail::ToConnection;
use crate::mail::internal::{ControllerMail, Envelope, FromShard};
use crate::mail::relayed::Reply;
use crate::model::{ConnectionId, ShardId};

#[derive(Debug)]
pub struct Outgoing {
    shard: ShardId,
    mail: Vec<Envelope>,
    /// The controller that it answers to, if that is not simply its own node's.
    pub overseer: Option<ConnectionId>,
}

impl Outgoing {
    pub fn new(shard: ShardId) -> Self {
        Self { shard, mail: Vec::new(), overseer: None }
    }

    /// The sender.
    pub fn shard(&self) -> ShardId {
        self.shard
    }

    pub fn send(&mut self, connection: ConnectionId, mail: ToConnection) {
        self.mail.push(Envelope::for_connection(connection, mail));
    }

    pub fn tell_controller(&mut self, mail: FromShard) {
        self.mail.push(self.for_controller(mail));
    }

    pub fn for_controller(&self, mail: FromShard) -> Envelope {
        match self.overseer {
            Some(overseer) => Envelope::Reply(overseer, Reply::Overseer(mail)),
            None => Envelope::Controller(ControllerMail::Shard(self.shard, mail)),
        }
    }

    /// Tells its own node's controller, whoever oversees it.
    pub fn tell_node(&mut self, mail: FromShard) {
        self.mail.push(Envelope::Controller(ControllerMail::Shard(self.shard, mail)));
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Envelope> {
        self.mail.drain(..)
    }
}

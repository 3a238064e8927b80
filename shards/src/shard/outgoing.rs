//! The messages that a shard has yet to send, in order.

use crate::messages::ToConnection;
use crate::messages::internal::{ControllerMessage, Envelope, FromShard};
use crate::messages::remote::Reply;
use crate::model::{ConnectionId, ShardId};

#[derive(Debug)]
pub struct Outgoing {
    shard: ShardId,
    messages: Vec<Envelope>,
    /// The catalog leader that it reports to. `None` stands for its own node's controller.
    pub catalog_leader: Option<ConnectionId>,
}

impl Outgoing {
    pub fn new(shard: ShardId) -> Self {
        Self { shard, messages: Vec::new(), catalog_leader: None }
    }

    /// The sender.
    pub fn shard(&self) -> ShardId {
        self.shard
    }

    pub fn send(&mut self, connection: ConnectionId, message: ToConnection) {
        self.messages.push(Envelope::for_connection(connection, message));
    }

    pub fn tell_controller(&mut self, message: FromShard) {
        self.messages.push(self.for_controller(message));
    }

    pub fn for_controller(&self, message: FromShard) -> Envelope {
        match self.catalog_leader {
            Some(catalog_leader) => Envelope::Reply(catalog_leader, Reply::CatalogLeader(message)),
            None => Envelope::Controller(ControllerMessage::Shard(self.shard, message)),
        }
    }

    /// Tells its own node's controller, even if the shard reports to a catalog leader.
    pub fn tell_node(&mut self, message: FromShard) {
        self.messages.push(Envelope::Controller(ControllerMessage::Shard(self.shard, message)));
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Envelope> {
        self.messages.drain(..)
    }
}

//! The messages that a shard has yet to send, in order.

use crate::messages::internal::{ControllerMessage, Envelope, FromShard};
use crate::messages::remote::Reply;
use crate::messages::{ReplyTo, ShardAnswer, ToConnection};
use crate::model::{ConnectionId, RequestError, ShardId};

/// Stands for the controller as the sender of a query.
pub const CONTROLLER: ConnectionId = ConnectionId::new(0, usize::MAX);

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

    /// Sends news, which answers no request.
    pub fn send(&mut self, connection: ConnectionId, message: ToConnection) {
        self.messages.push(Envelope::for_connection(connection, message));
    }

    /// Answers a request that has a kind of answer to itself.
    pub fn reply(&mut self, to: ReplyTo, message: ToConnection) {
        self.messages.push(Envelope::for_asker(to, message));
    }

    /// Answers a general request.
    pub fn answer(&mut self, to: ReplyTo, answer: Result<ShardAnswer, RequestError>) {
        let id = to.correlation_id;
        match (to.connection, answer) {
            (CONTROLLER, Ok(ShardAnswer::Query(answer))) => {
                self.tell_controller(FromShard::QueryResult(id, Ok(answer)))
            }
            (CONTROLLER, Err(error)) => {
                self.tell_controller(FromShard::QueryResult(id, Err(error)))
            }
            (_, answer) => self.reply(to, ToConnection::ShardAnswer(id, answer)),
        }
    }

    pub fn tell_controller(&mut self, message: FromShard) {
        self.messages.push(self.for_controller(message));
    }

    pub fn for_controller(&self, message: FromShard) -> Envelope {
        match self.catalog_leader {
            Some(catalog_leader) => Envelope::Reply(
                ReplyTo::new(catalog_leader, message.correlation_id()),
                Reply::CatalogLeader(message),
            ),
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

//! The messages that a shard has yet to send, in order.

use crate::messages::internal::Envelope;
use crate::messages::remote::Reply;
use crate::messages::{
    ControllerMessage, FromReplica, FromShard, ReplyTo, ShardAnswer, ToConnection,
};
use crate::model::{ConnectionId, RequestError, ShardId};

#[derive(Debug, Default)]
pub struct Outgoing {
    shard: ShardId,
    messages: Vec<Envelope>,
    /// The catalog leader that it reports to.
    pub catalog_leader: Option<ConnectionId>,
}

impl Outgoing {
    pub fn new(shard: ShardId) -> Self {
        Self { shard, messages: Vec::new(), catalog_leader: None }
    }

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
        self.reply(to, ToConnection::ShardAnswer(to.correlation_id, answer));
    }

    /// Drops the message if it has no catalog leader. The next one asks for what it needs.
    pub fn tell_controller(&mut self, message: FromShard) {
        self.messages.extend(self.for_controller(message));
    }

    pub fn for_controller(&self, message: FromShard) -> Option<Envelope> {
        let to = ReplyTo::new(self.catalog_leader?, message.correlation_id());
        Some(Envelope::Reply(to, Reply::CatalogLeader(message)))
    }

    pub fn tell_node(&mut self, message: FromReplica) {
        self.messages.push(Envelope::Controller(ControllerMessage::Shard(self.shard, message)));
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Envelope> {
        self.messages.drain(..)
    }
}

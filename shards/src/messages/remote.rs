//! Messages on their way between a connection or the controller, and a leader on any node.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::internal::{ControllerMessage, Envelope, FromShard, ShardMessage};
use super::{AdminRequest, Event, ReplyTo, ToConnection, ToController, ToShard};
use crate::model::{ConnectionId, GroupName, Map, ShardId};

/// Anything that an executor's RPC client gets from its own node.
#[derive(Debug)]
pub enum RpcClientMessage {
    /// From a connection, for a shard's leader.
    Shard(ConnectionId, ShardId, ToShard),
    /// From a connection, for the catalog's leader.
    Controller(ConnectionId, ToController),
    /// From the controller, which leads the catalog in this term, for a shard's leader.
    Order(ShardId, u64, ShardMessage),
    /// From a leader on this node.
    Reply(ReplyTo, Reply),
    /// The leaders, whenever they change.
    Map(Arc<Map>),
}

/// From an RPC client to a leader.
#[derive(Debug, Serialize, Deserialize)]
pub enum RpcRequest {
    Shard(ShardId, ToShard),
    Controller(ToController),
    /// From the controller, which leads the catalog in this term.
    Order(ShardId, u64, ShardMessage),
    Disconnected(GroupName, Disconnect),
}

impl RpcRequest {
    /// The Raft group whose leader it is for.
    pub(crate) fn group(&self) -> GroupName {
        match *self {
            Self::Shard(shard, _) | Self::Order(shard, ..) => GroupName::Shard(shard),
            Self::Controller(_) => GroupName::Catalog,
            Self::Disconnected(group, _) => group,
        }
    }
}

/// From a leader to an RPC client.
#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Client(ToConnection),
    CatalogLeader(FromShard),
    /// One end runs a release that does not know the other's message.
    Unknown,
}

/// The end of one of an RPC client's sessions, or of all that it had to this node.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Disconnect {
    pub(crate) node_id: u64,
    pub(crate) core: u16,
    pub(crate) session: Option<u32>,
}

impl Disconnect {
    pub(crate) fn covers(&self, connection: ConnectionId) -> bool {
        (self.node_id, self.core) == (connection.node_id, connection.core)
            && self.session.is_none_or(|session| session == connection.session)
    }
}

impl Envelope {
    /// For a leader on this node. The message gets the address at which its sender is reached.
    pub(crate) fn for_leader(from: ReplyTo, request: RpcRequest) -> Self {
        match request {
            RpcRequest::Shard(shard, mut message) => {
                if let Some(connection) = message.connection_mut() {
                    *connection = from.connection;
                }
                Self::Shard(shard, ShardMessage::Client(from.correlation_id, message))
            }
            RpcRequest::Controller(mut message) => {
                if let ToController::Ask(connection, _) | ToController::Closed(connection) =
                    &mut message
                {
                    *connection = from.connection;
                }
                Self::Controller(ControllerMessage::Client(message))
            }
            RpcRequest::Order(shard, term, message) => Self::Shard(
                shard,
                ShardMessage::FromCatalogLeader(from.connection, term, Box::new(message)),
            ),
            RpcRequest::Disconnected(group, disconnect) => Self::for_disconnect(group, disconnect),
        }
    }

    pub(crate) fn for_disconnect(group: GroupName, disconnect: Disconnect) -> Self {
        match group {
            GroupName::Shard(shard) => Self::Shard(shard, ShardMessage::Disconnected(disconnect)),
            GroupName::Catalog => {
                Self::Controller(ControllerMessage::Client(ToController::Disconnected(disconnect)))
            }
        }
    }

    /// The answer to a connection's request, wherever that is.
    pub fn for_asker(to: ReplyTo, message: ToConnection) -> Self {
        match to.connection.is_remote() {
            true => Self::Reply(to, Reply::Client(message)),
            false => Self::Core(to.connection.core, Event::Message(to.connection, message)),
        }
    }

    /// News for a connection, which answers no request.
    pub fn for_connection(to: ConnectionId, message: ToConnection) -> Self {
        Self::for_asker(ReplyTo::new(to, ReplyTo::NO_ID), message)
    }

    /// From a connection to a shard's leader.
    pub fn for_shard(from: ConnectionId, shard: ShardId, message: ToShard) -> Self {
        Self::RpcClient(from.core, RpcClientMessage::Shard(from, shard, message))
    }

    /// Likewise, to the controller. Only a report on this node is asked of its own.
    pub fn for_controller(from: ConnectionId, message: ToController) -> Self {
        match matches!(message, ToController::Ask(_, AdminRequest::Localize(..))) {
            false => Self::RpcClient(from.core, RpcClientMessage::Controller(from, message)),
            true => Self::Controller(ControllerMessage::Client(message)),
        }
    }
}

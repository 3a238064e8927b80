//! Messages on their way between a connection or the controller, and a leader on any node.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::internal::{ControllerMessage, Envelope, FromShard, ShardMessage};
use super::{AdminRequest, Event, ToConnection, ToController, ToShard};
use crate::model::{ConnectionId, Map, ShardId};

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
    Reply(ConnectionId, Reply),
    /// The leaders, whenever they change.
    Map(Arc<Map>),
}

/// From an RPC client to a leader.
#[derive(Debug, Serialize, Deserialize)]
pub enum RpcRequest {
    Shard(ShardId, ShardMessage),
    Controller(ToController),
}

/// From a leader to an RPC client.
#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Client(ToConnection),
    CatalogLeader(FromShard),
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

impl From<RpcRequest> for Envelope {
    fn from(request: RpcRequest) -> Self {
        match request {
            RpcRequest::Shard(shard, message) => Self::Shard(shard, message),
            RpcRequest::Controller(message) => Self::Controller(ControllerMessage::Client(message)),
        }
    }
}

impl Envelope {
    /// For a connection, wherever that is.
    pub fn for_connection(to: ConnectionId, message: ToConnection) -> Self {
        match to.is_remote() {
            true => Self::Reply(to, Reply::Client(message)),
            false => Self::Core(to.core, Event::Message(to, message)),
        }
    }

    /// From a connection to a shard's leader.
    pub fn for_shard(from: ConnectionId, shard: ShardId, message: ToShard) -> Self {
        Self::RpcClient(from.core, RpcClientMessage::Shard(from, shard, message))
    }

    /// Likewise, to the controller. What a publish needs is asked of the node's own, so that writes
    /// go on while the catalog has no leader.
    pub fn for_controller(from: ConnectionId, message: ToController) -> Self {
        use AdminRequest::{Directory, Localize, Resolve};
        let is_local =
            matches!(message, ToController::Ask(_, Resolve(_) | Directory(_) | Localize(..)));
        match is_local {
            false => Self::RpcClient(from.core, RpcClientMessage::Controller(from, message)),
            true => RpcRequest::Controller(message).into(),
        }
    }
}

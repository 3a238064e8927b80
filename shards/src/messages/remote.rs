//! Messages on their way between a connection or the controller, and a leader on any node.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::ask::ReplyTo;
use super::connection::{Disconnect, ToConnection, ToController, ToShard};
use super::control::{FromShard, ShardMessage};
use crate::cluster::Map;
use crate::model::{ConnectionId, GroupName, ShardId};

/// Anything that an executor's RPC client gets from its own node.
#[derive(Debug)]
pub enum RpcClientMessage {
    /// From a connection, for a leader.
    Request(ConnectionId, RpcRequest),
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
    /// The last request of a session whose leader has handed over. Answered with [`Reply::Flushed`].
    Flush(GroupName),
}

impl RpcRequest {
    /// The Raft group whose leader it is for.
    pub(crate) fn group(&self) -> GroupName {
        match *self {
            Self::Shard(shard, _) | Self::Order(shard, ..) => GroupName::Shard(shard),
            Self::Controller(_) => GroupName::Catalog,
            Self::Disconnected(group, _) | Self::Flush(group) => group,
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
    /// The leader has handed over. It has done nothing about this request, and will bounce every
    /// later one of the session.
    Bounced(Box<RpcRequest>),
    /// Each earlier request of the session has been carried out or bounced.
    Flushed,
}

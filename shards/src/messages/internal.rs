//! How the messages within a node are addressed.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::ask::ReplyTo;
use super::connection::{Disconnect, Event, ToConnection, ToController, ToShard};
use super::control::{ControllerMessage, ShardMessage};
use super::remote::{Reply, RpcClientMessage, RpcRequest};
use crate::catalog::{AdminRequest, CatalogSnapshot};
use crate::cluster::{Health, Map, Members};
use crate::model::{ConnectionId, GroupName, ShardId};

/// A message with its address.
#[derive(Debug)]
pub enum Envelope {
    /// For the connections of one executor.
    Core(u16, Event),
    /// For the connections of every executor.
    Health(Health),
    /// Likewise, and for their RPC clients.
    Map(Arc<Map>),
    /// For every executor. Answered with [`ControllerMessage::Installed`].
    Catalog(Arc<CatalogSnapshot>),
    Shard(ShardId, ShardMessage),
    Controller(ControllerMessage),
    /// For whatever keeps the node's superblock: record a newer list. Answered with
    /// [`ControllerMessage::Members`].
    Members(Members),
    /// For whatever calls peers: see who answers at this node's address. Answered with
    /// [`ControllerMessage::Probed`].
    Probe(u64, u64, String),
    /// For an executor's RPC client.
    RpcClient(u16, RpcClientMessage),
    /// For a shard's leader, from the controller that leads the catalog in this term.
    Order(ShardId, u64, ShardMessage),
    /// For the RPC client that a connection's messages came through, on this node or another.
    Reply(ReplyTo, Reply),
    /// For whatever runs the node's replicas.
    LifecycleCommand(ShardId, LifecycleCommand),
    /// For every RPC server: end the links from this node, which has fallen silent while its
    /// clients hold leases.
    HangUp(u64),
}

impl Envelope {
    /// For a leader on this node. The message gets the address at which its sender is reached.
    pub(crate) fn for_leader(from: ReplyTo, request: RpcRequest) -> Self {
        match request {
            RpcRequest::Shard(shard, mut message) => {
                if let Some(connection) = message.connection_mut() {
                    *connection = from.connection;
                }
                Self::Shard(shard, ShardMessage::Client(from, message))
            }
            RpcRequest::Controller(mut message) => {
                if let Some(connection) = message.connection_mut() {
                    *connection = from.connection;
                }
                Self::Controller(ControllerMessage::Routed(from, message))
            }
            RpcRequest::Order(shard, term, message) => {
                let order = ShardMessage::FromCatalogLeader(from.connection, term, message.into());
                Self::Shard(shard, order)
            }
            RpcRequest::Disconnected(group, disconnect) => Self::for_disconnect(group, disconnect),
            RpcRequest::Flush(GroupName::Shard(shard)) => {
                Self::Shard(shard, ShardMessage::Flush(from))
            }
            RpcRequest::Flush(GroupName::Catalog) => {
                Self::Controller(ControllerMessage::Flush(from))
            }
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
        let request = RpcRequest::Shard(shard, message);
        Self::RpcClient(from.core, RpcClientMessage::Request(from, request))
    }

    /// Likewise, to the catalog's leader. Only a report on this node goes to its own controller.
    pub fn for_controller(from: ConnectionId, message: ToController) -> Self {
        if let ToController::Ask(_, AdminRequest::Localize(..)) = message {
            return Self::Controller(ControllerMessage::Client(message));
        }
        Self::RpcClient(from.core, RpcClientMessage::Request(from, RpcRequest::Controller(message)))
    }
}

/// What is to become of the node's replica of a shard. Each command waits for the one before.
#[derive(Debug)]
pub enum LifecycleCommand {
    /// Run it, among these members, until [`ShardMessage::Stop`].
    Open(Arc<Members>),
    /// Make a new log with these voters. Answered with [`ControllerMessage::Bootstrapped`].
    Found(BTreeSet<u64>),
    /// Keep any files, and drop the messages sent to it.
    Rest,
    /// The same, but delete the files.
    Delete,
}

//! The far end of the links from one executor of each other node.

use std::collections::{BTreeMap, BTreeSet};
use std::task::Context;

use mortarmq_storage::Result;

use super::NEVER_MS;
use super::queued::SendBuffer;
use crate::messages::driver::{Driver, Outbox};
use crate::messages::internal::ShardMessage;
use crate::messages::remote::{Reply, RpcRequest};
use crate::messages::{Disconnect, ToController};
use crate::model::{ConnectionId, Now, ShardId};
use crate::stored::hello::Release;
use crate::stored::peer::Packet;

pub struct RpcServer {
    /// The number that those executors have on their nodes.
    core: u16,
    /// The nodes that are linked, each with the shards that it has sent messages to.
    callers: BTreeMap<u64, BTreeSet<ShardId>>,
    send_buffer: SendBuffer,
}

impl RpcServer {
    pub fn new(node_id: u64, core: u16) -> Self {
        Self { core, callers: BTreeMap::new(), send_buffer: SendBuffer::new(node_id) }
    }
}

impl Driver for RpcServer {
    type Message = (ConnectionId, Reply);

    fn handle(&mut self, message: Self::Message, _: Now) {
        if self.callers.contains_key(&message.0.node_id) {
            self.send_buffer.pack(message.0.node_id, &message);
        }
    }

    fn receive(&mut self, from: u64, packet: Packet, _: Now) {
        let Some(shards) = self.callers.get_mut(&from) else { return };
        for request in self.send_buffer.unpack::<RpcRequest>(from, packet) {
            if let RpcRequest::Shard(shard, _) = request {
                shards.insert(shard);
            }
            self.send_buffer.push(request.into());
        }
    }

    /// A new link ends the one before.
    fn linked(&mut self, peer: u64, release: Option<Release>, _: Now) {
        if let Some(shards) = self.callers.remove(&peer) {
            let disconnect = Disconnect { node_id: peer, core: self.core, session: None };
            let requests = shards
                .into_iter()
                .map(|shard| RpcRequest::Shard(shard, ShardMessage::Disconnected(disconnect)));
            let last = RpcRequest::Controller(ToController::Disconnected(disconnect));
            requests.chain([last]).for_each(|request| self.send_buffer.push(request.into()));
            self.send_buffer.discard(peer);
        }
        self.callers.extend(release.map(|_| (peer, BTreeSet::new())));
    }

    fn poll(&mut self, _: &mut Context<'_>, _: Now, outbox: &mut Outbox) -> Result<()> {
        self.send_buffer.empty_into(outbox)
    }

    fn due_ms(&self) -> u64 {
        NEVER_MS
    }
}

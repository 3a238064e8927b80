//! Carries messages to the leaders, on whichever node they are.
//!
//! Each executor has an [`RpcClient`], with a link of its own to an [`RpcServer`] on each other
//! node. So these messages never share a link with Raft's heartbeats. An RPC client keeps one
//! *session* to each Raft group's leader, which ends when that leader or its link does. It then
//! answers every in-flight request itself, so that nobody waits for ever, and tells the old leader
//! to forget its connections.
//!
//! Neither end ever waits for the other before it reads, so two nodes cannot deadlock.

mod in_flight;
mod queued;
mod rpc_server;
mod session;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::task::Context;

use fnv::FnvHashMap;
use mortarmq_storage::Result;

use self::queued::{Queued, SendBuffer};
pub use self::rpc_server::RpcServer;
use self::session::{Link, Session};
use crate::messages::driver::{Driver, Outbox};
use crate::messages::internal::{ControllerMessage, Envelope};
use crate::messages::remote::{Reply, RpcClientMessage, RpcRequest};
use crate::messages::{AdminRequest, ToConnection, ToController};
use crate::model::{ConnectionId, GroupName, Map, Now};
use crate::stored::decode;
use crate::stored::hello::Release;
use crate::stored::peer::Packet;

/// The key under which the controller's own messages travel. No connection has it.
const CATALOG_LEADER: usize = usize::MAX - 2;
/// The due time of a driver that has nothing to do.
const NEVER_MS: u64 = u64::MAX / 1000;

pub struct RpcClient {
    node_id: u64,
    core: u16,
    map: Arc<Map>,
    /// The nodes that it has a link to.
    linked: BTreeSet<u64>,
    sessions: BTreeMap<GroupName, Session>,
    /// The sessions that are open, by their numbers.
    numbers: FnvHashMap<u32, GroupName>,
    last_number: u32,
    /// The sessions that hold messages back.
    holding: BTreeSet<GroupName>,
    /// The connections that have asked to join a group.
    subscribers: BTreeSet<ConnectionId>,
    /// Whether the controller sends its messages through this RPC client.
    is_admin: bool,
    send_buffer: SendBuffer,
    now_ms: u64,
}

impl RpcClient {
    /// Sessions are numbered from `seed`, so that an answer from before a restart matches none.
    pub fn new(node_id: u64, (core, is_admin): (u16, bool), seed: u64) -> Self {
        let (map, linked, sessions, numbers, holding, subscribers) = Default::default();
        let (last_number, send_buffer) = (seed as u32, SendBuffer::new(node_id));
        Self {
            node_id,
            core,
            map,
            linked,
            sessions,
            numbers,
            last_number,
            holding,
            subscribers,
            is_admin,
            send_buffer,
            now_ms: 0,
        }
    }

    fn send(&mut self, group: GroupName, from: ConnectionId, queued: Queued) {
        let session =
            self.sessions.entry(group).or_insert_with(|| Session::new(group, self.now_ms));
        if session.send(from, queued, self.now_ms, &mut self.send_buffer) {
            self.holding.insert(group);
        }
    }

    fn on_reply(&mut self, to: ConnectionId, reply: Reply) {
        match (self.numbers.get(&to.session), reply) {
            // These answer nothing, and are addressed as the controller knows the member.
            (
                _,
                Reply::Client(
                    message @ (ToConnection::Ready { .. }
                    | ToConnection::Called { .. }
                    | ToConnection::Notice(_)
                    | ToConnection::Expelled(_)),
                ),
            ) => self.send_buffer.deliver(to.at_home(), message),
            (Some(group), reply) => {
                let session = self.sessions.get_mut(group).expect("an open session is listed");
                session.on_reply(to.at_home(), reply, &mut self.send_buffer);
            }
            (None, _) => {}
        }
    }

    /// Ends the sessions whose leader or link is gone, and opens those that can be.
    fn reroute(&mut self) {
        for group in self.map.groups() {
            self.sessions.entry(group).or_insert_with(|| Session::new(group, self.now_ms));
        }
        for (&group, session) in &mut self.sessions {
            let is_reached = |node_id| node_id == self.node_id || self.linked.contains(&node_id);
            let lead = self.map.server(group).filter(|lead| is_reached(lead.node_id));
            if session.link().map(|link| (link.node_id, link.leader_epoch))
                == lead.map(|lead| (lead.node_id, lead.leader_epoch))
            {
                continue;
            }
            let shard = if let GroupName::Shard(shard) = group { Some(shard) } else { None };
            let tell = |send_buffer: &mut SendBuffer, news: &dyn Fn() -> ToConnection| {
                self.subscribers
                    .iter()
                    .for_each(|subscriber| send_buffer.deliver(*subscriber, news()));
            };
            if let Some(link) =
                session.close(self.core, is_reached, self.now_ms, &mut self.send_buffer)
            {
                self.numbers.remove(&link.number);
                self.holding.insert(group);
                tell(&mut self.send_buffer, &|| {
                    shard.map_or(ToConnection::Forgotten(None), |shard| {
                        ToConnection::Lost(shard, link.leader_epoch)
                    })
                });
            }
            if let Some(lead) = lead {
                self.last_number = self.last_number.wrapping_add(1);
                self.numbers.insert(self.last_number, group);
                let link = Link {
                    node_id: lead.node_id,
                    leader_epoch: lead.leader_epoch,
                    number: self.last_number,
                };
                // A new leader is told of every member. The same one has dropped those that it
                // served.
                match (shard, session.open(link, &mut self.send_buffer) == Some(lead.node_id)) {
                    (Some(_), true) => {
                        tell(&mut self.send_buffer, &|| ToConnection::Forgotten(shard))
                    }
                    (Some(shard), false) => {
                        tell(&mut self.send_buffer, &|| ToConnection::Reached(shard))
                    }
                    (None, _) => {}
                }
            }
            if let Some(shard) = shard.filter(|_| self.is_admin) {
                self.send_buffer.push(Envelope::Controller(ControllerMessage::Rerouted(shard)));
            }
        }
    }
}

impl Driver for RpcClient {
    type Message = RpcClientMessage;

    fn handle(&mut self, message: RpcClientMessage, now: Now) {
        self.now_ms = now.ms();
        match message {
            RpcClientMessage::Shard(from, shard, message) => {
                self.send(GroupName::Shard(shard), from, Queued::Shard(message))
            }
            RpcClientMessage::Controller(from, message) => {
                match message {
                    ToController::Ask(_, ref request)
                        if matches!(request.bare(), AdminRequest::Join { .. }) =>
                    {
                        _ = self.subscribers.insert(from)
                    }
                    ToController::Closed(_) => _ = self.subscribers.remove(&from),
                    _ => {}
                }
                self.send(GroupName::Catalog, from, Queued::Controller(message));
            }
            RpcClientMessage::Order(shard, term, message) => {
                let from = ConnectionId::new(self.core, CATALOG_LEADER);
                self.send(GroupName::Shard(shard), from, Queued::Order(term, message));
            }
            RpcClientMessage::Reply(to, reply) => self.on_reply(to, reply),
            RpcClientMessage::Map(map) => {
                if std::mem::replace(&mut self.map, map).shards.is_empty() {
                    self.sessions
                        .values_mut()
                        .for_each(|session| session.expect_leader(self.now_ms));
                }
                self.reroute();
            }
        }
    }

    fn receive(&mut self, from: u64, packet: Packet, _: Now) {
        for (to, reply) in self.send_buffer.unpack(from, packet) {
            self.on_reply(to, reply);
        }
    }

    fn linked(&mut self, peer: u64, release: Option<Release>, now: Now) {
        self.now_ms = now.ms();
        self.send_buffer.discard(peer);
        self.linked.remove(&peer);
        self.reroute();
        self.linked.extend(release.map(|_| peer));
        self.reroute();
    }

    fn poll(&mut self, _: &mut Context<'_>, now: Now, outbox: &mut Outbox) -> Result<()> {
        self.holding.retain(|group| {
            self.sessions
                .get_mut(group)
                .is_some_and(|session| session.release(now.ms(), &mut self.send_buffer))
        });
        self.send_buffer.empty_into(outbox)
    }

    fn due_ms(&self) -> u64 {
        self.holding
            .iter()
            .filter_map(|group| self.sessions[group].due_ms())
            .fold(NEVER_MS, u64::min)
    }
}

/// Reads a blob as either end would. For fuzzing.
pub fn parse_untrusted(blob: &[u8]) {
    _ = (decode::<RpcRequest>(blob), decode::<(ConnectionId, Reply)>(blob));
}

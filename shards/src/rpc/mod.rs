//! The router, which carries every request to its leader: on this core, another, or another node.
//!
//! Each executor has an [`RpcClient`], with a link of its own to an [`RpcServer`] on each other
//! node. So these messages never share a link with Raft's heartbeats. The client keeps one
//! *session* to each Raft group's leader, which ends when that leader or its link does. It then
//! refuses every in-flight request itself, so that nobody waits for ever, and tells the old leader
//! to forget its connections.
//!
//! Neither end ever waits for the other before it reads, so two nodes cannot deadlock.

#[cfg(test)]
mod golden;
mod in_flight;
mod rpc_server;
mod send_buffer;
mod session;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::task::Context;

use fnv::FnvHashMap;
use mortarmq_storage::Result;

pub use self::rpc_server::RpcServer;
use self::send_buffer::{SendBuffer, unpack};
use self::session::{Link, RpcSession};
use crate::catalog::AdminRequest;
use crate::cluster::Map;
use crate::messages::driver::{Arrival, Driver, NEVER_MS, Outbox};
use crate::messages::internal::Envelope;
use crate::messages::remote::{Reply, RpcClientMessage, RpcRequest};
use crate::messages::{ControllerMessage, ReplyTo, ToConnection, ToController};
use crate::model::{ConnectionId, GroupName, Now};
use crate::replication::BadFrame;

/// The key under which the controller's own messages travel. No connection has it.
const CATALOG_LEADER: usize = usize::MAX - 2;

#[derive(Default)]
pub struct RpcClient {
    core: u16,
    map: Arc<Map>,
    /// The nodes that it has a link to.
    linked: BTreeSet<u64>,
    /// Those that an unknown message has been logged for.
    warned_of: BTreeSet<u64>,
    sessions: BTreeMap<GroupName, RpcSession>,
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
        let (last_number, send_buffer) = (seed as u32, SendBuffer::new(node_id));
        Self { core, last_number, is_admin, send_buffer, ..Self::default() }
    }

    /// Takes a message from its own node. It needs no clock, so that the runtime can call it from
    /// the sender's task and pass the message on at once, with [`RpcClient::poll_local`].
    pub fn accept(&mut self, message: RpcClientMessage) {
        match message {
            RpcClientMessage::Request(from, request) => {
                match &request {
                    RpcRequest::Controller(ToController::Ask(_, asked))
                        if matches!(asked.bare(), AdminRequest::Join { .. }) =>
                    {
                        _ = self.subscribers.insert(from)
                    }
                    RpcRequest::Controller(ToController::Closed(_)) => {
                        _ = self.subscribers.remove(&from)
                    }
                    _ => {}
                }
                self.send(from, request);
            }
            RpcClientMessage::Order(shard, term, message) => {
                let from = ConnectionId::new(self.core, CATALOG_LEADER);
                self.send(from, RpcRequest::Order(shard, term, message));
            }
            RpcClientMessage::Reply(to, reply) => self.on_reply(to, reply),
            RpcClientMessage::Map(map) => {
                if std::mem::replace(&mut self.map, map).shards.is_empty() {
                    for session in self.sessions.values_mut() {
                        session.expect_leader(self.now_ms);
                    }
                }
                self.reroute();
            }
        }
    }

    /// Takes the next message for this node, if it `is_wanted`.
    pub fn poll_local(&mut self, is_wanted: impl Fn(&Envelope) -> bool) -> Option<Envelope> {
        self.send_buffer.pop_if(is_wanted)
    }

    /// Whether it has to be polled, for what [`RpcClient::poll_local`] has left.
    pub fn has_work(&self) -> bool {
        !(self.send_buffer.is_empty() && self.holding.is_empty())
    }

    fn send(&mut self, from: ConnectionId, request: RpcRequest) {
        let group = request.group();
        let session =
            self.sessions.entry(group).or_insert_with(|| RpcSession::new(group, self.now_ms));
        if session.send(from, request, &mut self.send_buffer) {
            self.holding.insert(group);
        }
    }

    fn on_reply(&mut self, to: ReplyTo, reply: Reply) {
        let connection = to.connection.at_home();
        match reply {
            // These answer nothing, and are addressed as the controller knows the member.
            Reply::Client(
                message @ (ToConnection::Ready { .. }
                | ToConnection::Called { .. }
                | ToConnection::Notice(_)
                | ToConnection::Expelled(_)),
            ) => self.send_buffer.deliver(connection, message),
            reply => {
                // A session that has ended has refused what was in flight.
                let Some(group) = self.numbers.get(&to.connection.session) else { return };
                let session = self.sessions.get_mut(group).expect("an open session is listed");
                session.on_reply(ReplyTo { connection, ..to }, reply, &mut self.send_buffer);
            }
        }
    }

    /// One end did not know a message. A request gets an error, and anything else is dropped.
    fn on_unknown(&mut self, peer: u64, to: ReplyTo) {
        if self.warned_of.insert(peer) {
            tracing::warn!(peer, "{}", BadFrame::Unknown);
        }
        self.on_reply(to, Reply::Unknown);
        self.reroute();
    }

    /// Ends the sessions whose leader or link is gone, and opens those that can be.
    fn reroute(&mut self) {
        for group in self.map.groups() {
            self.sessions.entry(group).or_insert_with(|| RpcSession::new(group, self.now_ms));
        }
        let Self { sessions, subscribers, send_buffer: out, .. } = self;
        let own_id = out.node_id;
        let is_reached = |node_id| node_id == own_id || self.linked.contains(&node_id);
        for (&group, session) in sessions {
            let lead = self.map.server(group).filter(|lead| is_reached(lead.node_id));
            let (lead, shard) = (lead.map(|lead| (lead.node_id, lead.leader_epoch)), session.shard);
            if session.suits(lead) {
                continue;
            }
            if let Some(link) = session.close(self.core, is_reached, self.now_ms, out) {
                self.numbers.remove(&link.number);
                self.holding.insert(group);
                out.deliver_to_all(subscribers, || match shard {
                    Some(shard) => ToConnection::Lost(shard, link.leader_epoch),
                    None => ToConnection::Forgotten(None),
                });
            }
            if let Some((node_id, leader_epoch)) = lead {
                self.last_number = self.last_number.wrapping_add(1);
                self.numbers.insert(self.last_number, group);
                let link = Link { node_id, leader_epoch, number: self.last_number };
                // A new leader is told of every member. The same one has dropped those that it
                // served.
                let is_same = session.open(link, out) == Some(node_id);
                if let Some(shard) = shard {
                    out.deliver_to_all(subscribers, || match is_same {
                        true => ToConnection::Forgotten(Some(shard)),
                        false => ToConnection::Reached(shard),
                    });
                }
            }
            if let Some(shard) = shard.filter(|_| self.is_admin) {
                out.push(Envelope::Controller(ControllerMessage::Rerouted(shard)));
            }
        }
    }
}

impl Driver for RpcClient {
    type Message = RpcClientMessage;

    fn handle(&mut self, message: RpcClientMessage, now: Now) {
        self.now_ms = now.ms();
        self.accept(message);
    }

    fn arrive(&mut self, peer: u64, arrival: Arrival, now: Now) {
        self.now_ms = now.ms();
        match arrival {
            Arrival::Packet(packet) => {
                for (to, reply) in packet.blobs.iter().filter_map(|blob| unpack(blob)) {
                    match reply.unwrap_or(Reply::Unknown) {
                        Reply::Unknown => self.on_unknown(peer, to),
                        reply => self.on_reply(to, reply),
                    }
                }
            }
            Arrival::Linked(release) => {
                self.send_buffer.discard(peer);
                self.linked.remove(&peer);
                self.warned_of.remove(&peer);
                self.reroute();
                self.linked.extend(release.map(|_| peer));
                self.reroute();
            }
            Arrival::Part | Arrival::Lost => {}
        }
    }

    fn poll(&mut self, _: &mut Context<'_>, now: Now, outbox: &mut Outbox) -> Result<()> {
        self.now_ms = now.ms();
        self.holding.retain(|group| {
            let session = self.sessions.get_mut(group);
            session.is_some_and(|session| session.release(now.ms(), &mut self.send_buffer))
        });
        self.send_buffer.empty_into(outbox);
        Ok(())
    }

    fn due_ms(&self) -> u64 {
        let holding = self.holding.iter().map(|group| &self.sessions[group]);
        holding.filter_map(RpcSession::due_ms).fold(NEVER_MS, u64::min)
    }
}

/// Reads a blob as either end would. For fuzzing.
pub fn parse_untrusted(blob: &[u8]) {
    _ = (unpack::<RpcRequest>(blob), unpack::<Reply>(blob));
}

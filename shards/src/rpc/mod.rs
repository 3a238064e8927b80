//! The router, which carries every request to its leader: on this core, another, or another node.
//!
//! Each executor has an [`RpcClient`], with a link of its own to an [`RpcServer`] on each other
//! node. So these messages never share a link with Raft's heartbeats. The client keeps one
//! *session* to each Raft group's leader, which ends when that leader or its link does. It then
//! refuses every in-flight request itself, so that nobody waits for ever, and tells the old leader
//! to forget its connections. After a [`Handover`] there is nothing to refuse: the old leader gives
//! back what it has not begun, and the client sends that to the new one.
//!
//! Neither end ever waits for the other before it reads, so two nodes cannot deadlock.

#[cfg(test)]
mod golden;
mod handover;
mod in_flight;
mod rpc_server;
mod send_buffer;
mod session;
mod subscribers;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::task::Context;

use fnv::FnvHashMap;
use mortarmq_storage::Result;

pub use self::handover::Handover;
pub use self::rpc_server::RpcServer;
use self::send_buffer::{SendBuffer, unpack};
use self::session::{Link, RpcSession};
use self::subscribers::Subscribers;
use crate::cluster::{Lead, Map};
use crate::messages::driver::{Arrival, Driver, NEVER_MS, Outbox};
use crate::messages::internal::Envelope;
use crate::messages::remote::{Reply, RpcClientMessage, RpcRequest};
use crate::messages::{ControllerMessage, ReplyTo, ToConnection, ToController};
use crate::model::{ConnectionId, GroupName, Now, ShardId};
use crate::partition::publish::Requests;
use crate::replication::BadFrame;

/// The key under which the controller's own messages travel. No connection has it.
const CATALOG_LEADER: usize = usize::MAX - 2;

#[derive(Default)]
pub struct RpcClient {
    /// How many RPC clients its node has.
    executors: u16,
    map: Arc<Map>,
    /// The nodes that it has a link to.
    linked: BTreeSet<u64>,
    /// Those that an unknown message has been logged for.
    warned_of: BTreeSet<u64>,
    sessions: BTreeMap<GroupName, RpcSession>,
    /// The sessions that are open, by their numbers.
    numbers: FnvHashMap<u32, GroupName>,
    last_number: u32,
    /// The sessions that wait for something.
    holding: BTreeSet<GroupName>,
    subscribers: Subscribers,
    /// Whether the controller sends its messages through this RPC client.
    is_admin: bool,
    send_buffer: SendBuffer,
    now_ms: u64,
}

impl RpcClient {
    /// Sessions are numbered from `seed`, so that an answer from before a restart matches none.
    pub fn new(node_id: u64, (core, is_admin): (u16, bool), executors: u16, seed: u64) -> Self {
        let (last_number, send_buffer) = (seed as u32, SendBuffer::new(node_id, core));
        Self { executors, last_number, is_admin, send_buffer, ..Self::default() }
    }

    /// Takes a message from its own node. It needs no clock, so that the runtime can call it from
    /// the sender's task and pass the message on at once, with [`RpcClient::poll_local`].
    pub fn accept(&mut self, message: RpcClientMessage) {
        match message {
            RpcClientMessage::Request(from, request) => {
                if let RpcRequest::Controller(message) = &request {
                    self.subscribers.sent(from, message);
                }
                self.send(from, request);
            }
            RpcClientMessage::Order(shard, term, message) => {
                let from = ConnectionId::new(self.send_buffer.core, CATALOG_LEADER);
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

    /// Tracks a batch that the caller is to hand to a leader on this node, if nothing is ahead of it.
    /// Returns its address. This saves most of the copies that a small batch would cost.
    pub fn shortcut(&mut self, shard: ShardId, requests: &Requests) -> Option<ReplyTo> {
        let session = self.sessions.get_mut(&GroupName::Shard(shard))?;
        self.send_buffer.is_empty().then(|| session.shortcut(requests, &self.send_buffer))?
    }

    /// The same for a batch's answers. Returns the connection to hand them to.
    pub fn shortcut_back(&mut self, to: ReplyTo, answers: &ToConnection) -> Option<ConnectionId> {
        let group = self.numbers.get(&to.connection.session).filter(|_| !self.has_work())?;
        let connection = to.connection.at_home();
        self.sessions.get_mut(group)?.in_flight.answered(ReplyTo { connection, ..to }, answers);
        Some(connection)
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
            ) => {
                self.subscribers.told(connection, &message);
                self.send_buffer.deliver(connection, message)
            }
            reply => {
                // A session that has ended has refused what was in flight.
                let Some(group) = self.numbers.get(&to.connection.session) else { return };
                let session = self.sessions.get_mut(group).expect("an open session is listed");
                match &reply {
                    Reply::Client(message) => self.subscribers.told(connection, message),
                    Reply::Bounced(_) => _ = self.holding.insert(*group),
                    _ => {}
                }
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
            let lead = lead.map(|lead| (lead.node_id, lead.leader_epoch));
            let (lead, shard) = (lead.filter(|lead| !session.is_spent(*lead)), session.shard);
            if session.suits(lead) {
                continue;
            }
            let is_handed_over = self.map.handed_over.contains(&group);
            self.holding.insert(group);
            if session.lingers(is_handed_over, is_reached, self.now_ms, out) {
                continue;
            }
            if let Some((link, in_doubt)) = session.close(is_reached, self.now_ms, out) {
                self.numbers.remove(&link.number);
                for connection in in_doubt.into_iter().filter(|id| subscribers.contains(*id)) {
                    out.deliver(connection, loss(shard, link.leader_epoch));
                }
            }
            if let Some((node_id, leader_epoch)) = lead {
                self.last_number = self.last_number.wrapping_add(1);
                self.numbers.insert(self.last_number, group);
                let link = Link { node_id, leader_epoch, number: self.last_number };
                let (before, last_node) = (session.suspended.take(), session.open(link, out));
                match shard {
                    None => report_members(link, subscribers, self.executors, out),
                    // A new leader is told of every member. The same one has dropped those that it
                    // served, unless another has led in between.
                    Some(shard)
                        if last_node == Some(node_id)
                            && !(is_handed_over
                                && before.is_some_and(|old| old < leader_epoch)) =>
                    {
                        subscribers.tell_all(out, || ToConnection::Forgotten(Some(shard)))
                    }
                    Some(shard) => {
                        // A stand-in neither takes leases over nor passes any on.
                        let stands_in = |old: &u64| leader_epoch.min(*old) == Lead::STAND_IN_EPOCH;
                        if let Some(old) = before.filter(stands_in) {
                            subscribers.tell_all(out, || ToConnection::Lost(shard, old));
                        }
                        subscribers.tell_all(out, || ToConnection::Reached(shard, leader_epoch));
                    }
                }
            }
            if let Some(shard) = shard.filter(|_| self.is_admin) {
                out.push(Envelope::Controller(ControllerMessage::Rerouted(shard)));
            }
        }
    }
}

/// Tells a subscriber that nothing is left of what it had from a shard's leader, or the catalog's.
fn loss(shard: Option<ShardId>, leader_epoch: u64) -> ToConnection {
    shard.map_or(ToConnection::Forgotten(None), |shard| ToConnection::Lost(shard, leader_epoch))
}

/// Begins a session with the catalog's leader.
fn report_members(link: Link, subscribers: &Subscribers, executors: u16, out: &mut SendBuffer) {
    let router = ConnectionId::new(out.core, 0);
    let reports =
        subscribers.registrations().map(|(from, all)| (from, ToController::Rejoin(from, all)));
    for (from, report) in reports.chain([(router, ToController::Rejoined(router, executors))]) {
        link.send(ReplyTo::new(from, ReplyTo::NO_ID), RpcRequest::Controller(report), out);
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
        let mut has_flushed = false;
        for group in &self.holding {
            has_flushed |=
                self.sessions.get_mut(group).is_some_and(|session| session.has_flushed(now.ms()));
        }
        if has_flushed {
            self.reroute();
        }
        let Self { sessions, subscribers, send_buffer: out, .. } = self;
        self.holding.retain(|group| {
            let session = sessions.get_mut(group).expect("a session is never removed");
            if session.has_given_up(now.ms())
                && let Some(leader_epoch) = session.suspended.take()
            {
                subscribers.tell_all(out, || loss(session.shard, leader_epoch));
            }
            session.release(now.ms(), out);
            session.is_waiting()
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

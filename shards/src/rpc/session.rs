//! One RPC client's session with one Raft group's leader, and the messages that wait for it.

use std::collections::{BTreeSet, VecDeque};

use fnv::FnvHashMap;

use super::in_flight::InFlight;
use super::send_buffer::SendBuffer;
use crate::catalog::AdminRequest;
use crate::cluster::Lead;
use crate::messages::internal::Envelope;
use crate::messages::remote::{Reply, RpcRequest};
use crate::messages::{ControllerMessage, Disconnect, ReplyTo, ToController, ToShard};
use crate::model::{ConnectionId, GroupName, RequestError, ShardId};
use crate::partition::publish::Requests;

/// A message waits this long for a new leader, which is enough for an election. After that it is
/// refused.
const HOLD_MS: u64 = 1500;
/// Publishes for another node wait while this much of them is unanswered, which bounds what that
/// node holds.
pub(super) const WINDOW_BYTES: usize = 4 << 20;
/// How long a leader that has handed over is given to account for every request.
const FLUSH_MS: u64 = 1000;

/// A session while it is open.
#[derive(Clone, Copy)]
pub struct Link {
    pub node_id: u64,
    pub leader_epoch: u64,
    /// Goes into every connection's address, and so tells which session an answer is for.
    pub number: u32,
}

/// The end of a session whose leader has handed over. Nothing new is sent meanwhile.
#[derive(Default)]
struct Flushing {
    /// Still in flight, until it is known that no later request was lost.
    bounced: Vec<(ReplyTo, RpcRequest)>,
    is_flushed: bool,
    until_ms: Option<u64>,
}

#[derive(Default)]
pub struct RpcSession {
    /// `None` for the catalog.
    pub shard: Option<ShardId>,
    link: Option<Link>,
    /// Whether the link has to end, though its leader is still there.
    is_broken: bool,
    flushing: Option<Flushing>,
    /// The node and the leader epoch that have handed over, which the map may not know yet.
    spent: Option<(u64, u64)>,
    /// The leader epoch of the last link, while the next leader may yet take over what it gave out.
    pub suspended: Option<u64>,
    /// The node that the last link went to.
    last_node: Option<u64>,
    closed_ms: u64,
    /// The messages that wait. They are bounded by what each connection may have unanswered.
    held: VecDeque<(ConnectionId, RpcRequest)>,
    /// How many of those are from each connection, whose later messages must not overtake them.
    holders: FnvHashMap<ConnectionId, usize>,
    pub in_flight: InFlight,
}

fn publishes(request: &RpcRequest) -> bool {
    matches!(request, RpcRequest::Shard(_, ToShard::Requests(requests)) if requests.ops.iter().any(|op| op.publish().is_some()))
}

impl Link {
    fn leader(self) -> (u64, u64) {
        (self.node_id, self.leader_epoch)
    }

    /// The address at which the leader reaches a sender.
    fn address(self, mut from: ReplyTo, out: &SendBuffer) -> ReplyTo {
        (from.connection.node_id, from.connection.session) = (out.node_id, self.number);
        from
    }

    pub fn send(self, from: ReplyTo, request: RpcRequest, out: &mut SendBuffer) {
        let from = self.address(from, out);
        if self.node_id == out.node_id {
            out.push(Envelope::for_leader(from, request))
        } else {
            out.pack(self.node_id, from, &request)
        }
    }
}

impl RpcSession {
    pub fn new(group: GroupName, now_ms: u64) -> Self {
        let shard = if let GroupName::Shard(shard) = group { Some(shard) } else { None };
        let in_flight = InFlight::new(shard.unwrap_or_default());
        Self { shard, closed_ms: now_ms, in_flight, ..Self::default() }
    }

    fn group(&self) -> GroupName {
        self.shard.map_or(GroupName::Catalog, GroupName::Shard)
    }

    /// Whether it can go on as it is, with this node and leader epoch in the lead.
    pub fn suits(&self, leader: Option<(u64, u64)>) -> bool {
        !self.is_broken && self.flushing.is_none() && self.link.map(Link::leader) == leader
    }

    pub fn is_spent(&self, leader: (u64, u64)) -> bool {
        self.spent == Some(leader)
    }

    /// Says whether the link is to stay open for a moment, because its leader `has_handed_over` and
    /// has yet to account for every request.
    pub fn lingers(
        &mut self,
        has_handed_over: bool,
        is_reached: impl Fn(u64) -> bool,
        now_ms: u64,
        out: &mut SendBuffer,
    ) -> bool {
        let Some(link) = self.link.filter(|link| is_reached(link.node_id) && !self.is_broken)
        else {
            return false;
        };
        if has_handed_over && link.leader_epoch != Lead::STAND_IN_EPOCH {
            self.flush(link, out);
        }
        self.flushing.is_some() && !self.has_flushed(now_ms)
    }

    fn flush(&mut self, link: Link, out: &mut SendBuffer) -> &mut Flushing {
        let request = RpcRequest::Flush(self.group());
        self.flushing.get_or_insert_with(|| {
            link.send(ReplyTo::new(ConnectionId::new(out.core, 0), ReplyTo::NO_ID), request, out);
            Flushing::default()
        })
    }

    /// Whether a link that lingered can be closed now.
    pub fn has_flushed(&mut self, now_ms: u64) -> bool {
        let Some(flushing) = &mut self.flushing else { return false };
        now_ms >= *flushing.until_ms.get_or_insert(now_ms + FLUSH_MS)
            || (flushing.is_flushed && !self.in_flight.awaits_shard())
    }

    /// Whether it waits for something, and so has to be polled.
    pub fn is_waiting(&self) -> bool {
        !self.held.is_empty() || self.flushing.is_some() || self.suspended.is_some()
    }

    /// Whether it has been without a leader for longer than an election takes.
    pub fn has_given_up(&self, now_ms: u64) -> bool {
        self.link.is_none() && now_ms >= self.closed_ms + HOLD_MS
    }

    /// Makes messages wait for a leader, as they do during an election.
    pub fn expect_leader(&mut self, now_ms: u64) {
        (self.closed_ms, self.last_node) = (now_ms, None);
    }

    /// Returns the node that it last went to.
    pub fn open(&mut self, link: Link, out: &mut SendBuffer) -> Option<u64> {
        self.link = Some(link);
        if let Some(shard) = self.shard {
            for (from, fence) in self.in_flight.fences.hand_over() {
                link.send(ReplyTo::new(from, ReplyTo::NO_ID), RpcRequest::Shard(shard, fence), out);
            }
        }
        self.last_node.replace(link.node_id)
    }

    /// Ends the session, if it was open. In-flight requests are refused, except for leadership
    /// transfers, which wait for the next leader. Returns the link, and the connections whose leases
    /// are in doubt.
    pub fn close(
        &mut self,
        is_reached: impl Fn(u64) -> bool,
        now_ms: u64,
        out: &mut SendBuffer,
    ) -> Option<(Link, BTreeSet<ConnectionId>)> {
        let (link, core) = (self.link.take()?, out.core);
        if is_reached(link.node_id) {
            let disconnect = Disconnect { node_id: out.node_id, core, session: Some(link.number) };
            let from = ReplyTo::new(ConnectionId::new(core, 0), ReplyTo::NO_ID);
            link.send(from, RpcRequest::Disconnected(self.group(), disconnect), out);
        }
        (self.closed_ms, self.is_broken, self.flushing) = (now_ms, false, None);
        self.suspended = Some(link.leader_epoch);
        for (from, transfer) in self.in_flight.take_transfers() {
            self.send(from, transfer, out);
        }
        let in_doubt = self.in_flight.take_in_doubt();
        self.in_flight.refuse_all(out);
        Some((link, in_doubt))
    }

    /// Says whether the message has to wait for [`RpcSession::release`].
    pub fn send(&mut self, from: ConnectionId, request: RpcRequest, out: &mut SendBuffer) -> bool {
        let waits = match (&request, self.link.filter(|_| self.flushing.is_none())) {
            // A member has one credit grant out at a time, which its other shards are waiting for.
            (RpcRequest::Shard(_, ToShard::GrantCredit(_)), None) => false,
            (_, None) => true,
            (_, Some(link)) => {
                let is_queued = !self.held.is_empty() || self.is_full(link, out);
                is_queued && (self.holders.contains_key(&from) || publishes(&request))
            }
        };
        if waits {
            *self.holders.entry(from).or_default() += 1;
            self.held.push_back((from, request));
        } else {
            self.pass_on(from, request, out);
        }
        waits
    }

    /// See [`super::RpcClient::shortcut`].
    pub fn shortcut(&mut self, requests: &Requests, out: &SendBuffer) -> Option<ReplyTo> {
        let is_clear = self.flushing.is_none() && self.held.is_empty();
        let link = self.link.filter(|link| is_clear && link.node_id == out.node_id)?;
        Some(link.address(self.in_flight.track_requests(requests), out))
    }

    /// Passes on what need wait no longer.
    pub fn release(&mut self, now_ms: u64, out: &mut SendBuffer) {
        while self.held.front().is_some_and(|(_, request)| match self.link {
            Some(_) if self.flushing.is_some() => false,
            Some(link) => !(self.is_full(link, out) && publishes(request)),
            None => self.has_given_up(now_ms),
        }) && let Some((from, request)) = self.held.pop_front()
        {
            if *self.holders.entry(from).and_modify(|count| *count -= 1).or_default() == 0 {
                self.holders.remove(&from);
            }
            self.pass_on(from, request, out);
        }
    }

    pub fn due_ms(&self) -> Option<u64> {
        match &self.flushing {
            Some(flushing) => flushing.until_ms,
            None => self.link.is_none().then_some(self.closed_ms + HOLD_MS),
        }
    }

    pub fn on_reply(&mut self, to: ReplyTo, reply: Reply, out: &mut SendBuffer) {
        match reply {
            // Its refusal would be taken for the answer to an earlier batch, so all are refused.
            Reply::Unknown if self.in_flight.is_batch(to) => self.is_broken = true,
            Reply::Unknown => self.in_flight.refuse(to, RequestError::UnknownRequest, out),
            Reply::Bounced(request) if let Some(link) = self.link => {
                self.spent =
                    Some(link.leader()).filter(|_| link.leader_epoch != Lead::STAND_IN_EPOCH);
                self.flush(link, out).bounced.push((to, *request));
            }
            Reply::Flushed => self.take_back_bounced(out),
            reply => self.in_flight.complete(to, reply, out),
        }
    }

    /// Puts the bounced requests back at the head of the line, in their order.
    fn take_back_bounced(&mut self, out: &mut SendBuffer) {
        let Some(flushing) = &mut self.flushing else { return };
        flushing.is_flushed = true;
        for (from, request) in std::mem::take(&mut flushing.bounced).into_iter().rev() {
            match request {
                RpcRequest::Shard(_, ToShard::GrantCredit(_)) => {
                    self.in_flight.refuse(from, RequestError::ReadOnly, out)
                }
                // Its connection has closed, and with it the fence behind any earlier batch.
                RpcRequest::Shard(_, ToShard::Requests(_)) if !self.in_flight.is_batch(from) => {}
                // The next session begins with a report of its own.
                RpcRequest::Controller(ToController::Rejoin(..) | ToController::Rejoined(..)) => {}
                request => {
                    self.in_flight.withdraw(from);
                    *self.holders.entry(from.connection).or_default() += 1;
                    self.held.push_front((from.connection, request));
                }
            }
        }
    }

    /// What a connection sends to its own node is already within that node's memory budget.
    fn is_full(&self, link: Link, out: &SendBuffer) -> bool {
        link.node_id != out.node_id && self.in_flight.bytes >= WINDOW_BYTES
    }

    fn pass_on(&mut self, from: ConnectionId, request: RpcRequest, out: &mut SendBuffer) {
        if let Some(link) = self.link {
            let correlation_id = self.in_flight.track(from, &request);
            let from = ReplyTo::new(from, correlation_id);
            match self.flushing {
                None => link.send(from, request, out),
                Some(_) => self.in_flight.refuse(from, RequestError::ReadOnly, out),
            }
        } else if let RpcRequest::Controller(
            asked @ ToController::Ask(_, AdminRequest::ClusterStatus),
        ) = request
        {
            // The node's own controller can say what it last knew.
            out.push(Envelope::Controller(ControllerMessage::Client(asked)));
        } else {
            self.in_flight.track(from, &request);
            self.in_flight.refuse_all(out);
        }
    }
}

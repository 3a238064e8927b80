//! One RPC client's session with one Raft group's leader, and the messages that wait for it.

use std::collections::VecDeque;

use fnv::FnvHashMap;

use super::in_flight::InFlight;
use super::send_buffer::SendBuffer;
use crate::catalog::AdminRequest;
use crate::messages::internal::Envelope;
use crate::messages::remote::{Reply, RpcRequest};
use crate::messages::{ControllerMessage, Disconnect, ReplyTo, ToController, ToShard};
use crate::model::{ConnectionId, GroupName, RequestError, ShardId};

/// A message waits this long for a new leader, which is enough for an election. After that it is
/// refused.
const HOLD_MS: u64 = 1500;
/// Publishes for another node wait while this much of them is unanswered, which bounds what that
/// node holds.
pub(super) const WINDOW_BYTES: usize = 4 << 20;

/// A session while it is open.
#[derive(Clone, Copy)]
pub struct Link {
    pub node_id: u64,
    pub leader_epoch: u64,
    /// Goes into every connection's address, and so tells which session an answer is for.
    pub number: u32,
}

#[derive(Default)]
pub struct RpcSession {
    /// `None` for the catalog.
    pub shard: Option<ShardId>,
    link: Option<Link>,
    /// Whether the link has to end, though its leader is still there.
    is_broken: bool,
    /// The node that the last link went to.
    last_node: Option<u64>,
    closed_ms: u64,
    /// The messages that wait. They are bounded by what each connection may have unanswered.
    held: VecDeque<(ConnectionId, RpcRequest)>,
    /// How many of those are from each connection, whose later messages must not overtake them.
    holders: FnvHashMap<ConnectionId, usize>,
    in_flight: InFlight,
}

fn publishes(request: &RpcRequest) -> bool {
    matches!(request, RpcRequest::Shard(_, ToShard::Requests(requests)) if requests.ops.iter().any(|op| op.publish().is_some()))
}

impl Link {
    fn send(self, mut from: ReplyTo, request: RpcRequest, out: &mut SendBuffer) {
        (from.connection.node_id, from.connection.session) = (out.node_id, self.number);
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

    /// Whether it can go on as it is, with this node and leader epoch in the lead.
    pub fn suits(&self, leader: Option<(u64, u64)>) -> bool {
        !self.is_broken && self.link.map(|link| (link.node_id, link.leader_epoch)) == leader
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
    /// transfers, which wait for the next leader.
    pub fn close(
        &mut self,
        core: u16,
        is_reached: impl Fn(u64) -> bool,
        now_ms: u64,
        out: &mut SendBuffer,
    ) -> Option<Link> {
        let link = self.link.take()?;
        if is_reached(link.node_id) {
            let disconnect = Disconnect { node_id: out.node_id, core, session: Some(link.number) };
            let from = ReplyTo::new(ConnectionId::new(core, 0), ReplyTo::NO_ID);
            let group = self.shard.map_or(GroupName::Catalog, GroupName::Shard);
            link.send(from, RpcRequest::Disconnected(group, disconnect), out);
        }
        (self.closed_ms, self.is_broken) = (now_ms, false);
        for (from, transfer) in self.in_flight.take_transfers() {
            self.send(from, transfer, out);
        }
        self.in_flight.refuse_all(out);
        Some(link)
    }

    /// Says whether the message has to wait for [`RpcSession::release`].
    pub fn send(&mut self, from: ConnectionId, request: RpcRequest, out: &mut SendBuffer) -> bool {
        let waits = match (&request, self.link) {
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

    /// Passes on what need wait no longer, and says whether anything is left.
    pub fn release(&mut self, now_ms: u64, out: &mut SendBuffer) -> bool {
        while self.held.front().is_some_and(|(_, request)| match self.link {
            Some(link) => !(self.is_full(link, out) && publishes(request)),
            None => now_ms >= self.closed_ms + HOLD_MS,
        }) && let Some((from, request)) = self.held.pop_front()
        {
            if *self.holders.entry(from).and_modify(|count| *count -= 1).or_default() == 0 {
                self.holders.remove(&from);
            }
            self.pass_on(from, request, out);
        }
        !self.held.is_empty()
    }

    pub fn due_ms(&self) -> Option<u64> {
        self.link.is_none().then_some(self.closed_ms + HOLD_MS)
    }

    pub fn on_reply(&mut self, to: ReplyTo, reply: Reply, out: &mut SendBuffer) {
        match reply {
            // Its refusal would be taken for the answer to an earlier batch, so all are refused.
            Reply::Unknown if self.in_flight.is_batch(to) => self.is_broken = true,
            Reply::Unknown => self.in_flight.refuse(to, RequestError::UnknownRequest, out),
            reply => self.in_flight.complete(to, reply, out),
        }
    }

    /// What a connection sends to its own node is already within that node's memory budget.
    fn is_full(&self, link: Link, out: &SendBuffer) -> bool {
        link.node_id != out.node_id && self.in_flight.bytes >= WINDOW_BYTES
    }

    fn pass_on(&mut self, from: ConnectionId, request: RpcRequest, out: &mut SendBuffer) {
        if let Some(link) = self.link {
            let correlation_id = self.in_flight.track(from, &request);
            link.send(ReplyTo::new(from, correlation_id), request, out);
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

//! One RPC client's session with one Raft group's leader, and the messages that wait for it.

use std::collections::VecDeque;

use fnv::FnvHashMap;

use super::in_flight::InFlight;
use super::queued::{Queued, SendBuffer};
use crate::messages::internal::ShardMessage;
use crate::messages::remote::{Reply, RpcRequest};
use crate::messages::{AdminRequest, Disconnect, ToController, ToShard};
use crate::model::{ConnectionId, GroupName};

/// A message waits this long for a new leader, which is enough for an election. After that it is
/// refused.
const HOLD_MS: u64 = 1500;
/// Publishes wait while this much of them is unanswered, which bounds what the leader's node holds.
pub(super) const WINDOW_BYTES: usize = 4 << 20;

/// A session while it is open.
#[derive(Clone, Copy)]
pub struct Link {
    pub node_id: u64,
    pub leader_epoch: u64,
    /// Goes into every connection's address, and so tells which session an answer is for.
    pub number: u32,
}

pub struct Session {
    group: GroupName,
    link: Option<Link>,
    /// The node that the last link went to.
    last_node: Option<u64>,
    closed_ms: u64,
    /// The messages that wait. They are bounded by what each connection may have unanswered.
    held: VecDeque<(ConnectionId, Queued)>,
    /// How many of those are from each connection, whose later messages must not overtake them.
    holders: FnvHashMap<ConnectionId, usize>,
    in_flight: InFlight,
}

fn publishes(queued: &Queued) -> bool {
    matches!(queued, Queued::Shard(ToShard::Requests(requests)) if requests.ops.iter().any(|op| op.publish().is_some()))
}

impl Session {
    pub fn new(group: GroupName, now_ms: u64) -> Self {
        let (held, holders) = Default::default();
        Self {
            group,
            link: None,
            last_node: None,
            closed_ms: now_ms,
            held,
            holders,
            in_flight: InFlight::new(group),
        }
    }

    pub fn link(&self) -> Option<Link> {
        self.link
    }

    /// Makes messages wait for a leader, as they do during an election.
    pub fn expect_leader(&mut self, now_ms: u64) {
        (self.closed_ms, self.last_node) = (now_ms, None);
    }

    /// Returns the node that it last went to.
    pub fn open(&mut self, link: Link, send_buffer: &mut SendBuffer) -> Option<u64> {
        self.link = Some(link);
        for (from, fence) in self.in_flight.fences().hand_over() {
            send_buffer.send(
                link.node_id,
                self.request(link, from, Queued::Shard(fence), send_buffer.node_id),
            );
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
        send_buffer: &mut SendBuffer,
    ) -> Option<Link> {
        let link = self.link.take()?;
        let disconnect =
            Disconnect { node_id: send_buffer.node_id, core, session: Some(link.number) };
        if is_reached(link.node_id) {
            send_buffer.send(
                link.node_id,
                match self.group {
                    GroupName::Catalog => {
                        RpcRequest::Controller(ToController::Disconnected(disconnect))
                    }
                    GroupName::Shard(shard) => {
                        RpcRequest::Shard(shard, ShardMessage::Disconnected(disconnect))
                    }
                },
            );
        }
        self.closed_ms = now_ms;
        for (from, queued) in self.in_flight.take_transfers() {
            self.send(from, queued, now_ms, send_buffer);
        }
        self.in_flight.refuse_all(send_buffer);
        Some(link)
    }

    /// Says whether the message has to wait.
    pub fn send(
        &mut self,
        from: ConnectionId,
        queued: Queued,
        now_ms: u64,
        send_buffer: &mut SendBuffer,
    ) -> bool {
        let waits = match (&queued, self.link) {
            // A member has one credit grant out at a time, which its other shards are waiting for.
            (Queued::Shard(ToShard::GrantCredit(_)), None) => false,
            _ if self.holders.contains_key(&from) => true,
            _ => self.must_wait(&queued, now_ms) || (!self.held.is_empty() && publishes(&queued)),
        };
        if waits {
            *self.holders.entry(from).or_default() += 1;
            self.held.push_back((from, queued));
        } else {
            self.pass_on(from, queued, send_buffer);
        }
        waits
    }

    /// Passes on what need wait no longer, and says whether anything is left.
    pub fn release(&mut self, now_ms: u64, send_buffer: &mut SendBuffer) -> bool {
        while self.held.front().is_some_and(|(_, queued)| !self.must_wait(queued, now_ms))
            && let Some((from, queued)) = self.held.pop_front()
        {
            if *self.holders.entry(from).and_modify(|count| *count -= 1).or_default() == 0 {
                self.holders.remove(&from);
            }
            self.pass_on(from, queued, send_buffer);
        }
        !self.held.is_empty()
    }

    pub fn due_ms(&self) -> Option<u64> {
        self.link.is_none().then_some(self.closed_ms + HOLD_MS)
    }

    pub fn on_reply(&mut self, to: ConnectionId, reply: Reply, send_buffer: &mut SendBuffer) {
        self.in_flight.complete(to, reply, send_buffer);
    }

    fn must_wait(&self, queued: &Queued, now_ms: u64) -> bool {
        match self.due_ms() {
            Some(due_ms) => now_ms < due_ms,
            None => self.in_flight.bytes() >= WINDOW_BYTES && publishes(queued),
        }
    }

    fn pass_on(&mut self, from: ConnectionId, queued: Queued, send_buffer: &mut SendBuffer) {
        use AdminRequest::{ClusterStatus, Lookup};
        match (self.link, queued) {
            (Some(link), queued) => {
                self.in_flight.track(from, &queued);
                send_buffer
                    .send(link.node_id, self.request(link, from, queued, send_buffer.node_id));
            }
            // The node's own controller can say what it last knew.
            (
                None,
                Queued::Controller(message @ ToController::Ask(_, Lookup { .. } | ClusterStatus)),
            ) => {
                send_buffer.push(RpcRequest::Controller(message).into());
            }
            (None, queued) => {
                self.in_flight.track(from, &queued);
                self.in_flight.refuse_all(send_buffer);
            }
        }
    }

    fn request(&self, link: Link, from: ConnectionId, queued: Queued, node_id: u64) -> RpcRequest {
        let from = ConnectionId { node_id, session: link.number, ..from };
        match (self.group, queued) {
            (GroupName::Shard(shard), Queued::Shard(mut message)) => {
                if let Some(connection) = message.connection_mut() {
                    *connection = from;
                }
                RpcRequest::Shard(shard, ShardMessage::Client(message))
            }
            (GroupName::Shard(shard), Queued::Order(term, message)) => RpcRequest::Shard(
                shard,
                ShardMessage::FromCatalogLeader(from, term, Box::new(message)),
            ),
            (_, Queued::Controller(mut message)) => {
                if let ToController::Ask(connection, _) | ToController::Closed(connection) =
                    &mut message
                {
                    *connection = from;
                }
                RpcRequest::Controller(message)
            }
            (GroupName::Catalog, queued) => unreachable!("{queued:?} is for a shard"),
        }
    }
}

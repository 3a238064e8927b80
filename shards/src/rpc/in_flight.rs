//! The requests that a leader has yet to answer over one session, by correlation id.
//!
//! There is one rule for a lost leader: each of them is answered with an error, and each connection
//! that waits for news is woken, so that it asks again.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use foldhash::fast::FixedState;

use super::send_buffer::SendBuffer;
use crate::catalog::AdminRequest;
use crate::messages::internal::Envelope;
use crate::messages::remote::{Reply, RpcRequest};
use crate::messages::{
    ControllerMessage, FromShard, ReplyTo, ShardMessage, ToConnection, ToController, ToShard,
};
use crate::model::{ConnectionId, GroupId, MemberId, Origin, PartitionId, RequestError, ShardId};
use crate::partition::deliver::Next;
use crate::partition::publish::{AckKind, FenceTable, Op, Outcome, Requests};

/// The correlation ids that the router gives begin here, above those that a connection chooses.
const FIRST_ID: u64 = 1 << 48;
/// So many lists, of so many parts at most, are kept for reuse. Otherwise a client that publishes one
/// message at a time would pay for an allocation with each.
const SPARE_LISTS: usize = 64;
const SPARE_PARTS: usize = 64;

/// The partition of each op of a batch, or of each part of a fetch. A publish has its origin too,
/// which is what a fence knows it by.
type Parts = Vec<(PartitionId, Origin)>;

/// What it takes to refuse a request.
enum Unanswered {
    Ask,
    /// With the size of the batch, and whether it ends a lease.
    Requests(Parts, usize, bool),
    GrantCredit(MemberId),
    Fetch(Parts),
    Take(GroupId),
    Admin,
    /// A hand-over of the catalog, which ends its own session.
    Transfer(Option<u64>),
    /// The controller's, with its refusal.
    Order(Box<FromShard>),
}

#[derive(Default)]
pub struct InFlight {
    /// It means nothing on the catalog's session.
    shard: ShardId,
    pending: HashMap<ReplyTo, Unanswered, FixedState>,
    last_id: u64,
    /// The size of the unanswered batches.
    pub bytes: usize,
    /// The connections that have watched partitions, and those that wait to take from groups.
    watchers: BTreeSet<ConnectionId>,
    pollers: BTreeMap<ConnectionId, BTreeSet<GroupId>>,
    /// The leader's fences, as far as its answers have shown them. They outlive the session.
    pub fences: FenceTable,
    /// The connections that cannot know what the leader has made of one of their ACKs or grants.
    in_doubt: BTreeSet<ConnectionId>,
    spare_lists: Vec<Parts>,
}

impl InFlight {
    pub fn new(shard: ShardId) -> Self {
        Self { shard, last_id: FIRST_ID, ..Self::default() }
    }

    /// Records a message that is being sent, and returns its correlation id.
    pub fn track(&mut self, from: ConnectionId, request: &RpcRequest) -> u64 {
        let awaited = match request {
            RpcRequest::Shard(_, message) => self.track_for_shard(from, message),
            RpcRequest::Controller(ToController::Ask(_, AdminRequest::Transfer(to))) => {
                Some((ReplyTo::ADMIN_ID, Unanswered::Transfer(*to)))
            }
            RpcRequest::Controller(ToController::Ask(..)) => {
                Some((ReplyTo::ADMIN_ID, Unanswered::Admin))
            }
            RpcRequest::Controller(ToController::Closed(_)) => {
                self.forget(from);
                None
            }
            RpcRequest::Order(_, _, message) => ShardMessage::refusal(message)
                .map(|refusal| (refusal.correlation_id(), Unanswered::Order(refusal.into()))),
            RpcRequest::Controller(
                ToController::Resized(..)
                | ToController::Leave(_)
                | ToController::Disconnected(_)
                | ToController::Rejoin(..)
                | ToController::Rejoined(..),
            )
            | RpcRequest::Disconnected(..)
            | RpcRequest::Flush(_) => None,
        };
        let Some((correlation_id, pending)) = awaited else { return ReplyTo::NO_ID };
        self.pending.insert(ReplyTo::new(from, correlation_id), pending);
        correlation_id
    }

    /// With no wildcard, a new request cannot be forgotten here and then hang at a failover.
    fn track_for_shard(
        &mut self,
        from: ConnectionId,
        message: &ToShard,
    ) -> Option<(u64, Unanswered)> {
        let pending = match message {
            ToShard::Ask(reply_to, _) => return Some((reply_to.correlation_id, Unanswered::Ask)),
            ToShard::Requests(requests) => Some(self.track_batch(requests)),
            ToShard::GrantCredit(credit_grant) => {
                Some(Unanswered::GrantCredit(credit_grant.member))
            }
            ToShard::Fetch(fetch) => {
                let parts = fetch.partitions.iter().map(|(id, ..)| (*id, Origin::default()));
                Some(Unanswered::Fetch(self.list(parts)))
            }
            ToShard::Take(take) => Some(Unanswered::Take(take.group)),
            ToShard::Watch(..) => {
                self.watchers.insert(from);
                None
            }
            ToShard::StopWaiting(_) => {
                self.pollers.remove(&from);
                None
            }
            ToShard::Closed(_) => {
                self.forget(from);
                None
            }
            ToShard::Pass(_)
            | ToShard::Yield { .. }
            | ToShard::Unread { .. }
            | ToShard::Detach { .. }
            | ToShard::Fenced(..)
            | ToShard::Resume(_) => None,
        }?;
        self.last_id += 1;
        Some((self.last_id, pending))
    }

    /// The same as [`InFlight::track`], for a batch.
    pub fn track_requests(&mut self, requests: &Requests) -> ReplyTo {
        self.last_id += 1;
        let (from, pending) =
            (ReplyTo::new(requests.connection, self.last_id), self.track_batch(requests));
        self.pending.insert(from, pending);
        from
    }

    fn track_batch(&mut self, Requests { ops, contents, .. }: &Requests) -> Unanswered {
        let mut ends_lease = false;
        let parts = self.list(ops.iter().map(|op| match op.publish() {
            Some(publish) => publish.name(),
            None => {
                ends_lease |= !matches!(op, Op::Disposition(it) if matches!(it.ack_kind, AckKind::Progress { .. }));
                (op.partition(), Origin::default())
            }
        }));
        let bytes = contents.len() + size_of_val(&ops[..]);
        self.bytes += bytes;
        Unanswered::Requests(parts, bytes, ends_lease)
    }

    fn list(&mut self, parts: impl Iterator<Item = (PartitionId, Origin)>) -> Parts {
        let mut list = self.spare_lists.pop().unwrap_or_default();
        list.extend(parts);
        list
    }

    fn reuse(&mut self, mut list: Parts) {
        if self.spare_lists.len() < SPARE_LISTS && list.capacity() <= SPARE_PARTS {
            list.clear();
            self.spare_lists.push(list);
        }
    }

    /// A leader answers nothing more to a connection that has closed.
    fn forget(&mut self, connection: ConnectionId) {
        for (_, pending) in self.pending.extract_if(|request, _| request.connection == connection) {
            if let Unanswered::Requests(_, bytes, _) = pending {
                self.bytes -= bytes;
            }
        }
        self.watchers.remove(&connection);
        self.pollers.remove(&connection);
        self.fences.close(connection);
        self.in_doubt.remove(&connection);
    }

    /// Takes back a request that the leader has bounced.
    pub fn withdraw(&mut self, request: ReplyTo) {
        if let Some(Unanswered::Requests(_, bytes, _)) = self.pending.remove(&request) {
            self.bytes -= bytes;
        }
    }

    /// Whether a shard that has handed over still owes an answer, as it does for a read from disk.
    /// The catalog's leader forgets its requests.
    pub fn awaits_shard(&self) -> bool {
        self.pending.values().any(|pending| {
            !matches!(pending, Unanswered::Admin | Unanswered::Transfer(_) | Unanswered::Order(_))
        })
    }

    /// The session is ending. Returns the connections whose leases are in doubt.
    pub fn take_in_doubt(&mut self) -> BTreeSet<ConnectionId> {
        let unanswered = self.pending.iter().filter(|(_, pending)| {
            matches!(pending, Unanswered::Requests(.., true) | Unanswered::GrantCredit(_))
        });
        self.in_doubt.extend(unanswered.map(|(request, _)| request.connection));
        std::mem::take(&mut self.in_doubt)
    }

    /// Passes a leader's message on, and completes the request that it answers, if any.
    pub fn complete(&mut self, to: ReplyTo, reply: Reply, out: &mut SendBuffer) {
        match &reply {
            Reply::Client(message) => self.answered(to, message),
            _ => _ = self.pending.remove(&to),
        }
        match reply {
            Reply::Client(message) => out.deliver(to.connection, message),
            Reply::CatalogLeader(message) => out.push(Envelope::Controller(
                ControllerMessage::FromCatalogLeader(self.shard, message),
            )),
            Reply::Unknown | Reply::Bounced(_) | Reply::Flushed => {}
        }
    }

    pub fn answered(&mut self, to: ReplyTo, message: &ToConnection) {
        match (self.pending.remove(&to), message) {
            (
                Some(Unanswered::Requests(parts, bytes, ends_lease)),
                ToConnection::Answers { outcomes, .. },
            ) => {
                if ends_lease && outcomes.contains(&Outcome::Refused(RequestError::ReadOnly)) {
                    self.in_doubt.insert(to.connection);
                }
                self.bytes -= bytes;
                self.follow_fences(to.connection, &parts, outcomes);
                self.reuse(parts);
            }
            (Some(Unanswered::Fetch(parts)), _) => self.reuse(parts),
            (Some(Unanswered::Take(group)), ToConnection::Taken(Ok(taken)))
                if taken.next == Next::Loading || taken.runs.is_empty() =>
            {
                self.pollers.entry(to.connection).or_default().insert(group);
            }
            _ => {}
        }
    }

    /// Raises and lifts the fences as the leader did, so that the next leader can be given them.
    fn follow_fences(&mut self, connection: ConnectionId, parts: &Parts, outcomes: &[Outcome]) {
        let mut is_fenced = self.fences.has(connection);
        for (part, outcome) in parts.iter().zip(outcomes) {
            if matches!(outcome, Outcome::Refused(error) if error.is_fencing()) {
                self.fences.raise(connection, *part);
                is_fenced = true;
            } else if is_fenced {
                _ = self.fences.pass(connection, *part);
            }
        }
    }

    /// Whether it is a batch. A connection takes the answers to those in the order sent.
    pub fn is_batch(&self, request: ReplyTo) -> bool {
        matches!(self.pending.get(&request), Some(Unanswered::Requests(..)))
    }

    /// Answers a request in its leader's place.
    pub fn refuse(&mut self, to: ReplyTo, error: RequestError, out: &mut SendBuffer) {
        let shard = self.shard;
        let refusal = match self.pending.get(&to) {
            None => return,
            Some(Unanswered::Ask) => ToConnection::ShardAnswer(to.correlation_id, Err(error)),
            Some(Unanswered::Requests(parts, ..)) => ToConnection::Answers {
                shard,
                outcomes: vec![Outcome::Refused(error); parts.len()],
            },
            Some(&Unanswered::GrantCredit(member)) => {
                let (runs, next) = (Vec::new(), Next::Idle);
                ToConnection::Delivered { member, shard, runs, alone: false, next }
            }
            Some(Unanswered::Fetch(partitions)) => {
                ToConnection::Fetched(partitions.iter().map(|(id, _)| (*id, Err(error))).collect())
            }
            Some(Unanswered::Take(_)) => ToConnection::Taken(Err(error)),
            Some(Unanswered::Admin | Unanswered::Transfer(_)) => {
                ToConnection::Answer(Err(match error {
                    RequestError::ReadOnly => RequestError::MetadataReadOnly,
                    other => other,
                }))
            }
            Some(Unanswered::Order(_)) => {
                if let Some(Unanswered::Order(refusal)) = self.pending.remove(&to) {
                    self.complete(to, Reply::CatalogLeader(*refusal), out);
                }
                return;
            }
        };
        self.complete(to, Reply::Client(refusal), out);
    }

    /// The leader is lost.
    pub fn refuse_all(&mut self, out: &mut SendBuffer) {
        // In the order sent, as the leader would have answered each connection's batches.
        for to in self.pending.keys().copied().collect::<BTreeSet<_>>() {
            self.refuse(to, RequestError::ReadOnly, out);
        }
        self.in_doubt.clear();
        for connection in std::mem::take(&mut self.watchers) {
            out.deliver(connection, ToConnection::Appended);
        }
        for (connection, groups) in std::mem::take(&mut self.pollers) {
            for group in groups {
                out.deliver(connection, ToConnection::Available(self.shard, group));
            }
        }
    }

    /// Takes out the hand-overs, as requests that the next leader can answer. To lose the leader is
    /// what they asked for.
    pub fn take_transfers(&mut self) -> Vec<(ConnectionId, RpcRequest)> {
        let mut transfers = Vec::new();
        self.pending.retain(|&ReplyTo { connection, .. }, pending| {
            let Unanswered::Transfer(to) = pending else { return true };
            let request = AdminRequest::Transfer(to.or(Some(AdminRequest::WHOEVER_LEADS)));
            transfers
                .push((connection, RpcRequest::Controller(ToController::Ask(connection, request))));
            false
        });
        transfers
    }
}

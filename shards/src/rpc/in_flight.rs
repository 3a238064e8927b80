//! The requests that a leader has yet to answer over one session, and the replies to give instead
//! if the session ends.

use std::collections::VecDeque;

use fnv::FnvHashMap;

use super::queued::{Queued, SendBuffer};
use crate::messages::fence_table::FenceTable;
use crate::messages::internal::{
    Broadcast, ControllerMessage, Envelope, FromShard, ShardMessage, SnapshotMessage,
};
use crate::messages::remote::Reply;
use crate::messages::{
    AdminRequest, Next, Outcome, QueueRequest, ToConnection, ToController, ToShard,
};
use crate::model::{
    ConnectionId, GroupId, GroupName, MemberId, Origin, PartitionId, RequestError, ShardId,
};

/// A reply that is awaited. Each variant is named after the message that completes it.
#[derive(PartialEq)]
enum PendingReply {
    /// For ops, of which some are publishes, and their size.
    Answers(Vec<Option<(PartitionId, Origin)>>, usize),
    Delivered(MemberId),
    Fetched(Vec<PartitionId>),
    Appended,
    Taken(GroupId),
    Available(GroupId),
    /// With whether the request changes a queue.
    Answer(bool),
    /// The answer to a hand-over of the catalog, which ends its own session.
    Leader(Option<u64>),
    QueryResult(u64),
    Assigned(u64),
    Batches(u64),
}

pub struct InFlight {
    /// It means nothing on the catalog's session.
    shard: ShardId,
    /// The oldest first.
    pending: FnvHashMap<ConnectionId, VecDeque<PendingReply>>,
    bytes: usize,
    /// The leader's fences, as far as its answers have shown them. They outlive the session.
    fences: FenceTable,
}

impl PendingReply {
    fn of(queued: &Queued) -> Option<Self> {
        Some(match queued {
            Queued::Shard(ToShard::Requests(requests)) => {
                let publishes =
                    requests.ops.iter().map(|op| op.publish().map(|publish| publish.name()));
                Self::Answers(
                    publishes.collect(),
                    requests.contents.len() + size_of_val(&requests.ops[..]),
                )
            }
            Queued::Shard(ToShard::GrantCredit(credit_grant)) => {
                Self::Delivered(credit_grant.member)
            }
            Queued::Shard(ToShard::Fetch(fetch)) => {
                Self::Fetched(fetch.partitions.iter().map(|partition| partition.0).collect())
            }
            Queued::Shard(ToShard::Watch(..)) => Self::Appended,
            Queued::Shard(ToShard::Take(take)) => Self::Taken(take.group),
            Queued::Controller(ToController::Ask(_, AdminRequest::Queue(request))) => {
                Self::Answer(!matches!(request, QueueRequest::Find(_) | QueueRequest::List(_)))
            }
            Queued::Controller(ToController::Ask(_, AdminRequest::Transfer(to))) => {
                Self::Leader(*to)
            }
            Queued::Controller(ToController::Ask(..)) => Self::Answer(false),
            Queued::Order(_, ShardMessage::Query(correlation_id, ..)) => {
                Self::QueryResult(*correlation_id)
            }
            Queued::Order(_, ShardMessage::Assign(assignment))
                if assignment.correlation_id != 0 =>
            {
                Self::Assigned(assignment.correlation_id)
            }
            Queued::Order(
                _,
                ShardMessage::PinnedSnapshot(_, SnapshotMessage::Read(correlation_id, ..)),
            ) => Self::Batches(*correlation_id),
            // With no wildcard, a new request cannot be forgotten here and then hang at a failover.
            Queued::Shard(
                ToShard::Pass(_)
                | ToShard::Yield { .. }
                | ToShard::Unread { .. }
                | ToShard::Detach { .. }
                | ToShard::StopWaiting(_)
                | ToShard::Closed(_)
                | ToShard::Fenced(..),
            )
            | Queued::Controller(
                ToController::Resized(..)
                | ToController::Leave(_)
                | ToController::Closed(_)
                | ToController::Disconnected(_),
            )
            | Queued::Order(
                _,
                ShardMessage::Client(_)
                | ShardMessage::NodeStatus(_)
                | ShardMessage::UsageElsewhere(_)
                | ShardMessage::Commands(..)
                | ShardMessage::Assign(_)
                | ShardMessage::Collect(..)
                | ShardMessage::Inventory(_)
                | ShardMessage::Stop
                | ShardMessage::Members(_)
                | ShardMessage::PinnedSnapshot(
                    _,
                    SnapshotMessage::Freeze | SnapshotMessage::Thaw | SnapshotMessage::Release,
                )
                | ShardMessage::Describe(_)
                | ShardMessage::FromCatalogLeader(..)
                | ShardMessage::ResendStatus
                | ShardMessage::AllMembers(_)
                | ShardMessage::Disconnected(_),
            ) => return None,
        })
    }

    fn is_completed_by(&self, reply: &Reply) -> bool {
        use FromShard as F;
        use ToConnection as C;
        match (self, reply) {
            (Self::Delivered(expected), Reply::Client(C::Delivered { member, .. })) => {
                expected == member
            }
            (Self::Available(expected), Reply::Client(C::Available(_, group))) => expected == group,
            (
                Self::QueryResult(expected),
                Reply::CatalogLeader(F::QueryResult(correlation_id, _)),
            )
            | (Self::Assigned(expected), Reply::CatalogLeader(F::Assigned(correlation_id)))
            | (Self::Batches(expected), Reply::CatalogLeader(F::Batches(correlation_id, _))) => {
                expected == correlation_id
            }
            (Self::Answers(..), Reply::Client(C::Answers { .. }))
            | (Self::Fetched(_), Reply::Client(C::Fetched(_)))
            | (Self::Appended, Reply::Client(C::Appended))
            | (Self::Taken(_), Reply::Client(C::Taken(_)))
            | (Self::Answer(_) | Self::Leader(_), Reply::Client(C::Answer(_))) => true,
            _ => false,
        }
    }

    /// The reply to give if the session ends, which is what a failover would have led to.
    fn failure_reply(&self, shard: ShardId) -> Reply {
        let error = RequestError::ReadOnly;
        Reply::Client(match *self {
            Self::Answers(ref ops, _) => {
                ToConnection::Answers { shard, outcomes: vec![Outcome::Refused(error); ops.len()] }
            }
            Self::Delivered(member) => ToConnection::Delivered {
                member,
                shard,
                runs: Vec::new(),
                alone: false,
                next: Next::Idle,
            },
            Self::Fetched(ref all) => {
                ToConnection::Fetched(all.iter().map(|id| (*id, Err(error))).collect())
            }
            Self::Appended => ToConnection::Appended,
            Self::Taken(_) => ToConnection::Taken(Err(error)),
            Self::Available(group) => ToConnection::Available(shard, group),
            Self::Answer(_) | Self::Leader(_) => {
                ToConnection::Answer(Err(RequestError::MetadataReadOnly))
            }
            Self::QueryResult(correlation_id) => {
                return Reply::CatalogLeader(FromShard::QueryResult(correlation_id, Err(error)));
            }
            // The next leader is told of every member.
            Self::Assigned(correlation_id) => {
                return Reply::CatalogLeader(FromShard::Assigned(correlation_id));
            }
            Self::Batches(correlation_id) => {
                return Reply::CatalogLeader(FromShard::Batches(
                    correlation_id,
                    Err(RequestError::SnapshotEnded),
                ));
            }
        })
    }
}

impl InFlight {
    pub fn new(group: GroupName) -> Self {
        let shard = if let GroupName::Shard(shard) = group { shard } else { ShardId::default() };
        Self { shard, pending: FnvHashMap::default(), bytes: 0, fences: FenceTable::default() }
    }

    /// The size of the unanswered requests.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn fences(&self) -> &FenceTable {
        &self.fences
    }

    /// Records a message that is being sent, and the reply that it awaits.
    pub fn track(&mut self, from: ConnectionId, queued: &Queued) {
        match queued {
            Queued::Shard(ToShard::Closed(_)) | Queued::Controller(ToController::Closed(_)) => {
                self.fences.close(from);
                while self.take(from, |_| true).is_some() {}
            }
            Queued::Shard(ToShard::StopWaiting(_)) => {
                while self
                    .take(from, |pending| matches!(pending, PendingReply::Available(_)))
                    .is_some()
                {}
            }
            Queued::Shard(ToShard::Watch(..)) => {
                _ = self.take(from, |pending| *pending == PendingReply::Appended)
            }
            Queued::Shard(ToShard::Take(take)) => {
                _ = self.take(from, |pending| *pending == PendingReply::Available(take.group))
            }
            _ => {}
        }
        if let Some(pending) = PendingReply::of(queued) {
            self.add(from, pending);
        }
    }

    /// Completes the request that a reply answers, and passes the reply on.
    pub fn complete(&mut self, to: ConnectionId, mut reply: Reply, send_buffer: &mut SendBuffer) {
        match (self.take(to, |pending| pending.is_completed_by(&reply)), &mut reply) {
            (
                Some(PendingReply::Answers(ops, _)),
                Reply::Client(ToConnection::Answers { outcomes, .. }),
            ) => {
                let mut is_fenced = self.fences.has(to);
                for (publish, outcome) in ops.into_iter().zip(outcomes) {
                    match outcome {
                        Outcome::Refused(error) if error.is_fencing() => {
                            if let Some(publish) = publish {
                                self.fences.raise(to, publish);
                            }
                            is_fenced = true;
                        }
                        _ if is_fenced => {
                            if let Some(publish) = publish {
                                _ = self.fences.pass(to, publish);
                            }
                        }
                        _ => {}
                    }
                }
            }
            (Some(PendingReply::Taken(group)), Reply::Client(ToConnection::Taken(Ok(taken))))
                if taken.next == Next::Loading || taken.runs.is_empty() =>
            {
                self.add(to, PendingReply::Available(group))
            }
            (Some(PendingReply::Answer(changes_queue)), Reply::Client(ToConnection::Answer(_))) => {
                // This node's own catalog may hear of the change only after the client's next
                // request.
                if changes_queue {
                    send_buffer.push(Envelope::Cores(Broadcast::CatalogChanged));
                }
            }
            _ => {}
        }
        match reply {
            Reply::Client(message) => send_buffer.deliver(to, message),
            Reply::CatalogLeader(message) => send_buffer.push(Envelope::Controller(
                ControllerMessage::FromCatalogLeader(self.shard, message),
            )),
        }
    }

    /// Takes out the hand-overs, as requests that the next leader can answer.
    pub fn take_transfers(&mut self) -> Vec<(ConnectionId, Queued)> {
        let askers: Vec<_> = self.pending.keys().copied().collect();
        let again = |from| {
            let PendingReply::Leader(to) =
                self.take(from, |pending| matches!(pending, PendingReply::Leader(_)))?
            else {
                return None;
            };
            let request = AdminRequest::Transfer(to.or(Some(AdminRequest::WHOEVER_LEADS)));
            Some((from, Queued::Controller(ToController::Ask(from, request))))
        };
        askers.into_iter().filter_map(again).collect()
    }

    pub fn refuse_all(&mut self, send_buffer: &mut SendBuffer) {
        for to in self.pending.keys().copied().collect::<Vec<_>>() {
            while let Some(reply) =
                self.pending.get(&to).and_then(|all| Some(all.front()?.failure_reply(self.shard)))
            {
                self.complete(to, reply, send_buffer);
            }
        }
    }

    fn add(&mut self, to: ConnectionId, pending: PendingReply) {
        self.bytes += if let PendingReply::Answers(_, bytes) = pending { bytes } else { 0 };
        self.pending.entry(to).or_default().push_back(pending);
    }

    /// Removes the oldest of a kind.
    fn take(
        &mut self,
        to: ConnectionId,
        is_kind: impl Fn(&PendingReply) -> bool,
    ) -> Option<PendingReply> {
        let all = self.pending.get_mut(&to)?;
        let pending = all.remove(all.iter().position(is_kind)?)?;
        if all.is_empty() {
            self.pending.remove(&to);
        }
        self.bytes -= if let PendingReply::Answers(_, bytes) = pending { bytes } else { 0 };
        Some(pending)
    }
}

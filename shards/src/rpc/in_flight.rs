//! The answers that a leader owes over one session, and what to say instead if that ends.

use std::collections::VecDeque;

use fnv::FnvHashMap;

use super::queued::{Queued, SendBuffer};
use crate::messages::fence_table::FenceTable;
use crate::messages::internal::{Broadcast, ControllerMessage, SnapshotMessage, Envelope, FromShard, ShardMessage};
use crate::messages::remote::Reply;
use crate::messages::{AdminRequest, Next, Outcome, QueueRequest, ToConnection, ToController, ToShard};
use crate::model::{
    ConnectionId, GroupId, GroupName, MemberId, Origin, PartitionId, RequestError, ShardId,
};

/// Each is named after the mail that pays it.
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
    fn by(queued: &Queued) -> Option<Self> {
        Some(match queued {
            Queued::Shard(ToShard::Requests(own)) => {
                let publishes = own.ops.iter().map(|op| op.publish().map(|own| own.name()));
                Self::Answers(publishes.collect(), own.contents.len() + size_of_val(&own.ops[..]))
            }
            Queued::Shard(ToShard::GrantCredit(credit_grant)) => Self::Delivered(credit_grant.member),
            Queued::Shard(ToShard::Fetch(own)) => {
                Self::Fetched(own.partitions.iter().map(|own| own.0).collect())
            }
            Queued::Shard(ToShard::Watch(..)) => Self::Appended,
            Queued::Shard(ToShard::Take(take)) => Self::Taken(take.group),
            Queued::Controller(ToController::Ask(_, AdminRequest::Queue(request))) => {
                Self::Answer(!matches!(request, QueueRequest::Find(_) | QueueRequest::List(_)))
            }
            Queued::Controller(ToController::Ask(_, AdminRequest::Transfer(to))) => Self::Leader(*to),
            Queued::Controller(ToController::Ask(..)) => Self::Answer(false),
            Queued::Order(_, ShardMessage::Query(correlation_id, ..)) => Self::QueryResult(*correlation_id),
            Queued::Order(_, ShardMessage::Assign(own)) if own.correlation_id != 0 => Self::Assigned(own.correlation_id),
            Queued::Order(_, ShardMessage::PinnedSnapshot(_, SnapshotMessage::Read(correlation_id, ..))) => Self::Batches(*correlation_id),
            _ => return None,
        })
    }

    fn is_paid_by(&self, reply: &Reply) -> bool {
        use FromShard as F;
        use ToConnection as C;
        match (self, reply) {
            (Self::Delivered(own), Reply::Client(C::Delivered { member, .. })) => own == member,
            (Self::Available(own), Reply::Client(C::Available(_, group))) => own == group,
            (Self::QueryResult(own), Reply::CatalogLeader(F::QueryResult(correlation_id, _)))
            | (Self::Assigned(own), Reply::CatalogLeader(F::Assigned(correlation_id)))
            | (Self::Batches(own), Reply::CatalogLeader(F::Batches(correlation_id, _))) => own == correlation_id,
            (Self::Answers(..), Reply::Client(C::Answers { .. }))
            | (Self::Fetched(_), Reply::Client(C::Fetched(_)))
            | (Self::Appended, Reply::Client(C::Appended))
            | (Self::Taken(_), Reply::Client(C::Taken(_)))
            | (Self::Answer(_) | Self::Leader(_), Reply::Client(C::Answer(_))) => true,
            _ => false,
        }
    }

    /// What a failover would have led to.
    fn error(&self, shard: ShardId) -> Reply {
        let error = RequestError::ReadOnly;
        Reply::Client(match *self {
            Self::Answers(ref ops, _) => ToConnection::Answers {
                shard,
                outcomes: vec![Outcome::Refused(error); ops.len()],
            },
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
            Self::Assigned(correlation_id) => return Reply::CatalogLeader(FromShard::Assigned(correlation_id)),
            Self::Batches(correlation_id) => {
                return Reply::CatalogLeader(FromShard::Batches(correlation_id, Err(RequestError::SnapshotEnded)));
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

    /// Takes note of mail that is being sent.
    pub fn note(&mut self, from: ConnectionId, queued: &Queued) {
        match queued {
            Queued::Shard(ToShard::Closed(_)) | Queued::Controller(ToController::Closed(_)) => {
                self.fences.close(from);
                while self.take(from, |_| true).is_some() {}
            }
            Queued::Shard(ToShard::StopWaiting(_)) => {
                while self.take(from, |own| matches!(own, PendingReply::Available(_))).is_some() {}
            }
            Queued::Shard(ToShard::Watch(..)) => _ = self.take(from, |own| *own == PendingReply::Appended),
            Queued::Shard(ToShard::Take(take)) => {
                _ = self.take(from, |own| *own == PendingReply::Available(take.group))
            }
            _ => {}
        }
        PendingReply::by(queued).into_iter().for_each(|pending| self.add(from, pending));
    }

    /// Passes a reply on.
    pub fn pay(&mut self, to: ConnectionId, mut reply: Reply, send_buffer: &mut SendBuffer) {
        // Nobody is redirected in a spread cluster, though a node may not know yet that it is in one.
        let hide = |error: &mut RequestError, instead| {
            if matches!(error, RequestError::NotLeader(_)) {
                *error = instead
            }
        };
        match (self.take(to, |own| own.is_paid_by(&reply)), &mut reply) {
            (
                Some(PendingReply::Answers(ops, _)),
                Reply::Client(ToConnection::Answers { outcomes, .. }),
            ) => {
                let mut is_fenced = self.fences.has(to);
                for (publish, outcome) in ops.into_iter().zip(outcomes) {
                    match outcome {
                        Outcome::Refused(error) if error.is_fencing() => {
                            hide(error, RequestError::ReadOnly);
                            publish.into_iter().for_each(|own| self.fences.raise(to, own));
                            is_fenced = true;
                        }
                        _ if is_fenced => {
                            publish.into_iter().for_each(|own| _ = self.fences.pass(to, own))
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
            (Some(PendingReply::Answer(changes_queue)), Reply::Client(ToConnection::Answer(answer))) => {
                answer
                    .as_mut()
                    .err()
                    .into_iter()
                    .for_each(|own| hide(own, RequestError::MetadataReadOnly));
                // This node's own catalog may hear of the change only after the client's next request.
                if changes_queue {
                    send_buffer.push(Envelope::Cores(Broadcast::CatalogChanged));
                }
            }
            _ => {}
        }
        match reply {
            Reply::Client(message) => send_buffer.deliver(to, message),
            Reply::CatalogLeader(message) => {
                send_buffer.push(Envelope::Controller(ControllerMessage::FromCatalogLeader(self.shard, message)))
            }
        }
    }

    /// Takes out the hand-overs, as requests that the next leader can answer.
    pub fn take_transfers(&mut self) -> Vec<(ConnectionId, Queued)> {
        let askers: Vec<_> = self.pending.keys().copied().collect();
        let again = |from| {
            let PendingReply::Leader(to) = self.take(from, |own| matches!(own, PendingReply::Leader(_)))? else {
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
                self.pending.get(&to).and_then(|all| Some(all.front()?.error(self.shard)))
            {
                self.pay(to, reply, send_buffer);
            }
        }
    }

    fn add(&mut self, to: ConnectionId, pending: PendingReply) {
        self.bytes += if let PendingReply::Answers(_, bytes) = pending { bytes } else { 0 };
        self.pending.entry(to).or_default().push_back(pending);
    }

    /// Removes the oldest of a kind.
    fn take(&mut self, to: ConnectionId, is_kind: impl Fn(&PendingReply) -> bool) -> Option<PendingReply> {
        let all = self.pending.get_mut(&to)?;
        let pending = all.remove(all.iter().position(is_kind)?)?;
        if all.is_empty() {
            self.pending.remove(&to);
        }
        self.bytes -= if let PendingReply::Answers(_, bytes) = pending { bytes } else { 0 };
        Some(pending)
    }
}

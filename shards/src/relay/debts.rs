//! The answers that a leader owes over one circuit, and what to say instead if that ends.

use std::collections::VecDeque;

use fnv::FnvHashMap;

use super::post::{Post, Postbag};
use crate::mail::fence_table::FenceTable;
use crate::mail::internal::{Broadcast, ControllerMail, CutMail, Envelope, FromShard, ShardMail};
use crate::mail::relayed::Reply;
use crate::mail::{AdminRequest, Next, Outcome, QueueRequest, ToConnection, ToController, ToShard};
use crate::model::{
    ConnectionId, GroupId, GroupName, MemberId, Origin, PartitionId, Refusal, ShardId,
};

/// Each is named after the mail that pays it.
#[derive(PartialEq)]
enum Owed {
    /// For ops, of which some are publishes, and their size.
    Answers(Vec<Option<(PartitionId, Origin)>>, usize),
    Delivered(MemberId),
    Fetched(Vec<PartitionId>),
    Appended,
    Taken(GroupId),
    Available(GroupId),
    /// With whether the request changes a queue.
    Answer(bool),
    /// The answer to a hand-over of the catalog, which ends its own circuit.
    Leader(Option<u64>),
    QueryResult(u64),
    Assigned(u64),
    Batches(u64),
}

pub struct Debts {
    /// It means nothing on the catalog's circuit.
    shard: ShardId,
    /// The oldest first.
    owed: FnvHashMap<ConnectionId, VecDeque<Owed>>,
    bytes: usize,
    /// The leader's fences, as far as its answers have shown them. They outlive the circuit.
    fences: FenceTable,
}

impl Owed {
    fn by(post: &Post) -> Option<Self> {
        Some(match post {
            Post::Shard(ToShard::Requests(own)) => {
                let publishes = own.ops.iter().map(|op| op.publish().map(|own| own.name()));
                Self::Answers(publishes.collect(), own.contents.len() + size_of_val(&own.ops[..]))
            }
            Post::Shard(ToShard::Lend(loan)) => Self::Delivered(loan.member),
            Post::Shard(ToShard::Fetch(own)) => {
                Self::Fetched(own.partitions.iter().map(|own| own.0).collect())
            }
            Post::Shard(ToShard::Watch(..)) => Self::Appended,
            Post::Shard(ToShard::Take(take)) => Self::Taken(take.group),
            Post::Controller(ToController::Ask(_, AdminRequest::Queue(request))) => {
                Self::Answer(!matches!(request, QueueRequest::Find(_) | QueueRequest::List(_)))
            }
            Post::Controller(ToController::Ask(_, AdminRequest::Transfer(to))) => Self::Leader(*to),
            Post::Controller(ToController::Ask(..)) => Self::Answer(false),
            Post::Order(_, ShardMail::Query(ticket, ..)) => Self::QueryResult(*ticket),
            Post::Order(_, ShardMail::Assign(own)) if own.ticket != 0 => Self::Assigned(own.ticket),
            Post::Order(_, ShardMail::Cut(_, CutMail::Read(ticket, ..))) => Self::Batches(*ticket),
            _ => return None,
        })
    }

    fn is_paid_by(&self, reply: &Reply) -> bool {
        use FromShard as F;
        use ToConnection as C;
        match (self, reply) {
            (Self::Delivered(own), Reply::Client(C::Delivered { member, .. })) => own == member,
            (Self::Available(own), Reply::Client(C::Available(_, group))) => own == group,
            (Self::QueryResult(own), Reply::Overseer(F::QueryResult(ticket, _)))
            | (Self::Assigned(own), Reply::Overseer(F::Assigned(ticket)))
            | (Self::Batches(own), Reply::Overseer(F::Batches(ticket, _))) => own == ticket,
            (Self::Answers(..), Reply::Client(C::Answers { .. }))
            | (Self::Fetched(_), Reply::Client(C::Fetched(_)))
            | (Self::Appended, Reply::Client(C::Appended))
            | (Self::Taken(_), Reply::Client(C::Taken(_)))
            | (Self::Answer(_) | Self::Leader(_), Reply::Client(C::Answer(_))) => true,
            _ => false,
        }
    }

    /// What a failover would have led to.
    fn refusal(&self, shard: ShardId) -> Reply {
        let refusal = Refusal::ReadOnly;
        Reply::Client(match *self {
            Self::Answers(ref ops, _) => ToConnection::Answers {
                shard,
                outcomes: vec![Outcome::Refused(refusal); ops.len()],
            },
            Self::Delivered(member) => ToConnection::Delivered {
                member,
                shard,
                runs: Vec::new(),
                alone: false,
                next: Next::Idle,
            },
            Self::Fetched(ref all) => {
                ToConnection::Fetched(all.iter().map(|id| (*id, Err(refusal))).collect())
            }
            Self::Appended => ToConnection::Appended,
            Self::Taken(_) => ToConnection::Taken(Err(refusal)),
            Self::Available(group) => ToConnection::Available(shard, group),
            Self::Answer(_) | Self::Leader(_) => {
                ToConnection::Answer(Err(Refusal::MetadataReadOnly))
            }
            Self::QueryResult(ticket) => {
                return Reply::Overseer(FromShard::QueryResult(ticket, Err(refusal)));
            }
            // The next leader is told of every member.
            Self::Assigned(ticket) => return Reply::Overseer(FromShard::Assigned(ticket)),
            Self::Batches(ticket) => {
                return Reply::Overseer(FromShard::Batches(ticket, Err(Refusal::CutEnded)));
            }
        })
    }
}

impl Debts {
    pub fn new(group: GroupName) -> Self {
        let shard = if let GroupName::Shard(shard) = group { shard } else { ShardId::default() };
        Self { shard, owed: FnvHashMap::default(), bytes: 0, fences: FenceTable::default() }
    }

    /// The size of the unanswered requests.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn fences(&self) -> &FenceTable {
        &self.fences
    }

    /// Takes note of mail that is being sent.
    pub fn note(&mut self, from: ConnectionId, post: &Post) {
        match post {
            Post::Shard(ToShard::Closed(_)) | Post::Controller(ToController::Closed(_)) => {
                self.fences.close(from);
                while self.take(from, |_| true).is_some() {}
            }
            Post::Shard(ToShard::StopWaiting(_)) => {
                while self.take(from, |own| matches!(own, Owed::Available(_))).is_some() {}
            }
            Post::Shard(ToShard::Watch(..)) => _ = self.take(from, |own| *own == Owed::Appended),
            Post::Shard(ToShard::Take(take)) => {
                _ = self.take(from, |own| *own == Owed::Available(take.group))
            }
            _ => {}
        }
        Owed::by(post).into_iter().for_each(|owed| self.add(from, owed));
    }

    /// Passes a reply on.
    pub fn pay(&mut self, to: ConnectionId, mut reply: Reply, bag: &mut Postbag) {
        // Nobody is redirected in a spread cluster, though a node may not know yet that it is in one.
        let hide = |refusal: &mut Refusal, instead| {
            if matches!(refusal, Refusal::NotLeader(_)) {
                *refusal = instead
            }
        };
        match (self.take(to, |own| own.is_paid_by(&reply)), &mut reply) {
            (
                Some(Owed::Answers(ops, _)),
                Reply::Client(ToConnection::Answers { outcomes, .. }),
            ) => {
                let mut is_fenced = self.fences.has(to);
                for (publish, outcome) in ops.into_iter().zip(outcomes) {
                    match outcome {
                        Outcome::Refused(refusal) if refusal.is_fencing() => {
                            hide(refusal, Refusal::ReadOnly);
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
            (Some(Owed::Taken(group)), Reply::Client(ToConnection::Taken(Ok(taken))))
                if taken.next == Next::Loading || taken.runs.is_empty() =>
            {
                self.add(to, Owed::Available(group))
            }
            (Some(Owed::Answer(changes_queue)), Reply::Client(ToConnection::Answer(answer))) => {
                answer
                    .as_mut()
                    .err()
                    .into_iter()
                    .for_each(|own| hide(own, Refusal::MetadataReadOnly));
                // This node's own catalog may hear of the change only after the client's next request.
                if changes_queue {
                    bag.push(Envelope::Cores(Broadcast::CatalogChanged));
                }
            }
            _ => {}
        }
        match reply {
            Reply::Client(mail) => bag.deliver(to, mail),
            Reply::Overseer(mail) => {
                bag.push(Envelope::Controller(ControllerMail::Overseen(self.shard, mail)))
            }
        }
    }

    /// Takes out the hand-overs, as requests that the next leader can answer.
    pub fn take_transfers(&mut self) -> Vec<(ConnectionId, Post)> {
        let askers: Vec<_> = self.owed.keys().copied().collect();
        let again = |from| {
            let Owed::Leader(to) = self.take(from, |own| matches!(own, Owed::Leader(_)))? else {
                return None;
            };
            let request = AdminRequest::Transfer(to.or(Some(AdminRequest::WHOEVER_LEADS)));
            Some((from, Post::Controller(ToController::Ask(from, request))))
        };
        askers.into_iter().filter_map(again).collect()
    }

    pub fn refuse_all(&mut self, bag: &mut Postbag) {
        for to in self.owed.keys().copied().collect::<Vec<_>>() {
            while let Some(reply) =
                self.owed.get(&to).and_then(|all| Some(all.front()?.refusal(self.shard)))
            {
                self.pay(to, reply, bag);
            }
        }
    }

    fn add(&mut self, to: ConnectionId, owed: Owed) {
        self.bytes += if let Owed::Answers(_, bytes) = owed { bytes } else { 0 };
        self.owed.entry(to).or_default().push_back(owed);
    }

    /// Removes the oldest of a kind.
    fn take(&mut self, to: ConnectionId, is_kind: impl Fn(&Owed) -> bool) -> Option<Owed> {
        let all = self.owed.get_mut(&to)?;
        let owed = all.remove(all.iter().position(is_kind)?)?;
        if all.is_empty() {
            self.owed.remove(&to);
        }
        self.bytes -= if let Owed::Answers(_, bytes) = owed { bytes } else { 0 };
        Some(owed)
    }
}

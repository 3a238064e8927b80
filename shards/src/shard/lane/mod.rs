//! One group's way through one partition, on the node that delivers.
//!
//! A lane runs ahead of the log: it acts on a verdict at once, and leaves a control record of it to commit.
//! Only the next message of an ordered key waits for that commit.
//! It is rebuilt from the replicated ledger whenever the shard starts to lead.

mod deliver;
mod kept;
mod keys;
mod leases;
mod order;
mod read_ahead;
mod verdicts;

use std::collections::BTreeSet;

pub use self::deliver::{Round, Stop};
use self::keys::Keys;
use self::leases::Leases;
use self::read_ahead::ReadAhead;
use crate::mail::internal::Subscriber;
use crate::mail::{Stage, Standing};
use crate::model::{Estimator, GroupRules, Now};
use crate::state::{ControlRecord, LaneKey, Ledger};
use crate::stored::message::Position;

/// First deliveries pause while this many tried messages of a lane are unsettled and not in flight.
pub const UNSETTLED_MAX: usize = 100_000;

/// What a lane needs from its shard.
pub struct LaneContext {
    pub now: Now,
    /// Whether control records can be committed. If not, no attempt is spent.
    pub durable: bool,
    pub records: Vec<ControlRecord>,
    /// The last delivery id or ownership epoch that was given out.
    pub last_id: u64,
    pub rng: fastrand::Rng,
    pub e2e: Option<Estimator>,
}

impl LaneContext {
    pub fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }
}

/// The member that a lane delivers to.
#[derive(Clone, Copy, Debug)]
pub struct Owner {
    pub subscriber: Subscriber,
    pub epoch: u64,
    /// It has been told to give the partition up, and gets nothing more from it.
    pub revoked: bool,
}

#[derive(Debug)]
pub struct Lane {
    pub key: LaneKey,
    pub ledger: Ledger,
    /// With none left unset.
    pub rules: GroupRules,
    /// Every unsettled message before this one is in flight, ready, waiting, failed for good or held.
    next: u64,
    /// Where `next` lies in its batch, with that batch's first sequence.
    cursor: (u64, Position),
    pub leases: Leases,
    /// To be delivered as soon as there is credit.
    ready: BTreeSet<u64>,
    /// Those of `ready` that have not been delivered yet, because their key was busy.
    untried: BTreeSet<u64>,
    /// By the time at which they become ready.
    waiting: BTreeSet<(u64, u64)>,
    pub dead_letters: BTreeSet<u64>,
    keys: Option<Box<Keys>>,
    /// Acknowledged since the last control record, each range as its first and how many more follow.
    acked: Vec<(u64, u64)>,
    pub read_ahead: ReadAhead,
    pub owner: Option<Owner>,
    /// Who the controller wants to own it, and the group's epochs when it said so.
    pub target: (Option<Subscriber>, (u32, u32)),
    pub retries: u64,
    /// Whether its last read met damage.
    pub damaged: bool,
    pub status: Status,
}

/// Where a lane stands in its shard's queues.
#[derive(Clone, Copy, Debug, Default)]
pub struct Status {
    pub touched: bool,
    pub queued: bool,
    pub has_acks: bool,
    pub loading: bool,
    pub loaded: bool,
    /// A read failed, and is not tried again before this.
    pub blocked_until_ms: Option<u64>,
    pub armed_ms: Option<u64>,
    pub used_ms: u64,
    pub counted_bytes: u64,
    pub claim: Claim,
}

/// An ordered lane's part in its shard's memory for held messages, as it was last counted.
#[derive(Clone, Copy, Debug, Default)]
pub struct Claim {
    pub bytes: u64,
    /// Whether it had a member.
    pub seated: bool,
    pub wanted_bytes: Option<u64>,
}

impl Lane {
    pub fn new(key: LaneKey, ledger: Ledger, rules: GroupRules) -> Self {
        let dead_letter = ledger.tries.iter().filter(|(_, tries)| tries.dead_letter.is_some());
        Self {
            key,
            rules,
            next: ledger.floor + 1,
            cursor: Default::default(),
            leases: Leases::default(),
            ready: BTreeSet::new(),
            untried: BTreeSet::new(),
            waiting: BTreeSet::new(),
            dead_letters: dead_letter.map(|(sequence, _)| *sequence).collect(),
            keys: rules.ordered.then(Box::default),
            acked: Vec::new(),
            read_ahead: ReadAhead::default(),
            owner: None,
            target: (None, (0, 0)),
            retries: 0,
            damaged: false,
            status: Status::default(),
            ledger,
        }
    }

    /// Puts it on the list of lanes to review, once.
    #[inline]
    pub fn touch(&mut self, touched: &mut Vec<LaneKey>) {
        if !std::mem::replace(&mut self.status.touched, true) {
            touched.push(self.key);
        }
    }

    /// Whether a loan might yield a delivery, given the partition's last sequence.
    pub fn has_work(&self, last: u64) -> bool {
        let open = self.owner.is_some_and(|owner| !owner.revoked) && !self.rules.paused;
        open && (!self.ready.is_empty() || (self.next <= last && !self.is_capped()))
    }

    /// Whether first deliveries are paused.
    pub fn is_capped(&self) -> bool {
        self.waiting_retries() + self.dead_letters.len() + self.held() >= UNSETTLED_MAX
            || self.wanted_bytes().is_some()
    }

    pub fn waiting_retries(&self) -> usize {
        self.ready.len() + self.waiting.len()
    }

    pub fn held(&self) -> usize {
        self.keys.as_ref().map_or(0, |keys| keys.held())
    }

    /// When a lease may end or a retry fall due.
    pub fn due_ms(&self) -> Option<u64> {
        let lease = (!self.leases.is_empty()).then_some(self.leases.earliest_ms);
        let retry = self.waiting.first().map(|(due_ms, _)| *due_ms);
        [lease, retry, self.status.blocked_until_ms].into_iter().flatten().min()
    }

    /// The last message before the batch that it needs next.
    pub fn passed(&self) -> u64 {
        let needs_batch =
            |at: &&u64| self.keys.as_ref().is_none_or(|keys| keys.copy(**at).is_none());
        let behind =
            self.ready.first().filter(needs_batch).into_iter().chain(self.dead_letters.first());
        behind.fold(self.next, |lowest, sequence| lowest.min(*sequence)) - 1
    }

    /// The control record for the ACKs since the last one.
    pub fn take_acks(&mut self) -> Option<ControlRecord> {
        (!self.acked.is_empty())
            .then(|| ControlRecord::Acked(self.key, std::mem::take(&mut self.acked)))
    }

    /// The count and value bytes of the deliveries that ended since their member was last told.
    pub fn take_ended(&mut self) -> Option<(Subscriber, u32, u64)> {
        let (count, value_bytes) = std::mem::take(&mut self.leases.ended);
        self.owner.filter(|_| count > 0).map(|owner| (owner.subscriber, count, value_bytes))
    }

    pub fn has_acks(&self) -> bool {
        !self.acked.is_empty()
    }

    /// Where an unsettled message stands.
    pub fn standing(&self, sequence: u64, now: Now) -> Standing {
        let tries = self.ledger.tries(sequence);
        let lease = self.leases.iter().find(|lease| lease.sequence == sequence);
        let blocker = self.keys.as_ref().and_then(|keys| keys.blocker(sequence));
        let stage = match (lease.zip(self.owner), blocker) {
            _ if self.ledger.is_settled(sequence) => Stage::Settling,
            _ if tries.dead_letter.is_some() => Stage::DeadLettering,
            (Some((lease, owner)), _) => {
                let until_ms = now.unix_ms() + lease.deadline_ms.saturating_sub(now.ms());
                Stage::Leased(owner.subscriber.member, until_ms)
            }
            (None, Some(blocker)) => Stage::Held(blocker),
            _ if tries.attempts > 0 => {
                Stage::Retrying(if tries.at_ms == 0 { now.unix_ms() } else { tries.at_ms })
            }
            _ => Stage::Waiting,
        };
        Standing { stage, attempts: tries.attempts }
    }

    fn lease_end_ms(&self, now: Now) -> u64 {
        now.ms().saturating_add(self.rules.lease_ms.unwrap_or(u64::MAX))
    }
}

//! A cursor: one group's progress through one partition, on the node that delivers.
//!
//! A cursor runs ahead of the log. It acts on an ACK or a NACK at once, and leaves a control record
//! to be committed; only the next message of an ordered key waits for that commit. It is rebuilt
//! from the replicated ack state whenever the shard starts to lead.

mod acks;
mod context;
mod deliver;
mod held_copy;
mod holders;
mod keys;
mod leases;
mod order;
mod read_ahead;
mod visibility;

use std::collections::{BTreeMap, BTreeSet};

pub use self::context::CursorContext;
pub use self::deliver::{Round, Stop};
pub use self::holders::Ended;
use self::holders::Holders;
use self::keys::Keys;
use self::read_ahead::ReadAhead;
use crate::content::message::Position;
use crate::messages::internal::Subscriber;
use crate::messages::{Stage, Standing};
use crate::model::report::ProgressReport;
use crate::model::{GroupRules, Now};
use crate::state::{AckState, ControlRecord, CursorKey};

/// First deliveries pause while this many tried messages of a cursor are unsettled and not in
/// flight.
pub const UNSETTLED_MAX: usize = 100_000;
/// They also pause while this many that were taken from a queue are unsettled.
const TAKEN_MAX: usize = 120_000;

/// The member that a cursor delivers to.
#[derive(Clone, Copy, Debug)]
pub struct Owner {
    pub subscriber: Subscriber,
    pub epoch: u64,
    /// It has been told to give the partition up, and gets nothing more from it.
    pub revoked: bool,
}

/// The owner that the controller wants a cursor to have.
#[derive(Clone, Copy, Debug, Default)]
pub struct Target {
    pub subscriber: Option<Subscriber>,
    /// The group's membership epoch and assignment epoch when it said so.
    pub epochs: (u32, u32),
}

#[derive(Debug)]
pub struct Cursor {
    pub key: CursorKey,
    pub ack_state: AckState,
    /// The group's rules, with the defaults filled in.
    pub rules: GroupRules,
    /// Every unsettled message before this one is leased, held behind its key, or in a set below.
    next: u64,
    /// Where `next` lies in its batch, with that batch's first sequence.
    next_position: (u64, Position),
    pub leases: Holders,
    /// To be delivered as soon as there is credit.
    ready: BTreeSet<u64>,
    /// Those of `ready` that have not been delivered yet, because their key was busy.
    untried: BTreeSet<u64>,
    /// Those of `ready` that were given back untried, and so are no retries.
    given_back: BTreeSet<u64>,
    /// By the time at which they become ready.
    waiting: BTreeSet<(u64, u64)>,
    /// Out of attempts, and not copied to the dead-letter topic yet.
    dead_letters: BTreeSet<u64>,
    /// When each unsettled message was first taken from a queue, by the wall clock.
    first_taken_ms: BTreeMap<u64, u64>,
    /// Only a cursor of an ordered group has these.
    keys: Option<Box<Keys>>,
    /// Acknowledged since the last control record: each range's first, and how many more follow.
    acked: Vec<(u64, u64)>,
    pub read_ahead: ReadAhead,
    pub owner: Option<Owner>,
    /// In a shared group that has members, the epoch that they all deliver under.
    pub shared_epoch: Option<u64>,
    pub target: Target,
    /// Redeliveries since the node started.
    pub retries: u64,
    /// Whether its last read met damage.
    pub damaged: bool,
    pub status: Status,
}

/// A cursor's state in its shard's work lists, timers and memory budgets.
#[derive(Clone, Copy, Debug, Default)]
pub struct Status {
    /// It is on the list of cursors to review.
    pub touched: bool,
    /// It has a turn with its member.
    pub queued: bool,
    /// It is on the list of cursors with ACKs.
    pub has_acks: bool,
    /// It waits for a read.
    pub loading: bool,
    /// A read has ended since its last turn was queued.
    pub loaded: bool,
    /// A read failed, and is not tried again before this.
    pub blocked_until_ms: Option<u64>,
    /// When its timer is set for.
    pub armed_ms: Option<u64>,
    /// When it last used its read-ahead.
    pub used_ms: u64,
    /// The size of its read-ahead, as the cache last counted it.
    pub counted_bytes: u64,
    pub claim: Claim,
}

/// An ordered cursor's part in its shard's memory for held messages, as it was last counted.
#[derive(Clone, Copy, Debug, Default)]
pub struct Claim {
    pub bytes: u64,
    /// Whether it had a member.
    pub owned: bool,
    pub wanted_bytes: Option<u64>,
}

impl Cursor {
    pub fn new(key: CursorKey, ack_state: AckState, rules: GroupRules) -> Self {
        let dead_letter = ack_state.tries.iter().filter(|(_, tries)| tries.dead_letter.is_some());
        Self {
            key,
            rules,
            next: ack_state.floor + 1,
            next_position: Default::default(),
            leases: Holders::default(),
            ready: BTreeSet::new(),
            untried: BTreeSet::new(),
            given_back: BTreeSet::new(),
            waiting: BTreeSet::new(),
            dead_letters: dead_letter.map(|(sequence, _)| *sequence).collect(),
            first_taken_ms: BTreeMap::new(),
            keys: rules.ordered.then(Box::default),
            acked: Vec::new(),
            read_ahead: ReadAhead::default(),
            owner: None,
            shared_epoch: None,
            target: Target::default(),
            retries: 0,
            damaged: false,
            status: Status::default(),
            ack_state,
        }
    }

    /// Whether some member consumes it.
    #[inline]
    pub fn is_attended(&self) -> bool {
        self.owner.is_some() || self.shared_epoch.is_some()
    }

    /// The ownership epoch of its deliveries.
    pub fn epoch(&self) -> u64 {
        self.owner.map(|owner| owner.epoch).or(self.shared_epoch).unwrap_or(0)
    }

    /// The most messages that it could deliver now.
    pub fn offered(&self, last: u64) -> u64 {
        self.ready.len() as u64
            + if self.holds_back() { 0 } else { (last + 1).saturating_sub(self.next) }
    }

    /// Whether a credit grant might yield a delivery, given the partition's last sequence.
    pub fn has_work(&self, last: u64) -> bool {
        let open = self.is_attended()
            && !self.owner.is_some_and(|owner| owner.revoked)
            && !self.rules.paused;
        open && (!self.ready.is_empty() || (self.next <= last && !self.holds_back()))
    }

    /// Whether first deliveries wait, for room or for a commit.
    fn holds_back(&self) -> bool {
        self.is_capped() || self.keys.as_ref().is_some_and(|keys| keys.awaits_commit())
    }

    /// Whether first deliveries are paused.
    pub fn is_capped(&self) -> bool {
        self.waiting_retries() + self.dead_letters.len() + self.held() >= UNSETTLED_MAX
            || self.first_taken_ms.len() >= TAKEN_MAX
            || self.wanted_bytes().is_some()
    }

    pub fn next_dead_letter(&self) -> Option<u64> {
        self.dead_letters.first().copied()
    }

    fn waiting_retries(&self) -> usize {
        self.ready.len() + self.waiting.len()
    }

    /// How many messages wait for an earlier one of their key.
    fn held(&self) -> usize {
        self.keys.as_ref().map_or(0, |keys| keys.held())
    }

    /// When a lease may end or a retry fall due.
    pub fn due_ms(&self) -> Option<u64> {
        let lease = self.leases.earliest_ms();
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

    pub fn has_acks(&self) -> bool {
        !self.acked.is_empty()
    }

    /// The delivery status of an unsettled message.
    pub fn standing(&self, sequence: u64, now: Now) -> Standing {
        let tries = self.ack_state.tries(sequence);
        let lease = self.leases.iter().find_map(|(holder, leases)| {
            Some((leases.iter().find(|lease| lease.sequence == sequence)?, holder))
        });
        let blocker = self.keys.as_ref().and_then(|keys| keys.blocker(sequence));
        let stage = match (lease, blocker) {
            _ if self.ack_state.is_settled(sequence) => Stage::Settling,
            _ if tries.dead_letter.is_some() => Stage::DeadLettering,
            (Some((lease, holder)), _) => {
                let until_ms = now.unix_ms() + lease.deadline_ms.saturating_sub(now.ms());
                Stage::Leased(holder, until_ms)
            }
            (None, Some(blocker)) => Stage::Held(blocker),
            _ if tries.attempts > 0 => {
                Stage::Retrying(if tries.at_ms == 0 { now.unix_ms() } else { tries.at_ms })
            }
            _ => Stage::Waiting,
        };
        Standing {
            stage,
            attempts: tries.attempts,
            detail: self.ack_state.details.get(&sequence).cloned(),
        }
    }

    /// Adds what only the cursor knows to a report from the replicated ack state.
    pub fn complete(&self, report: ProgressReport) -> ProgressReport {
        let held = self
            .leases
            .iter()
            .map(|(holder, leases)| (holder, leases.len() as u64, leases.value_bytes()));
        let holders: Vec<_> = held.collect();
        ProgressReport {
            owner: self.owner.map(|owner| owner.subscriber.member),
            ownership_epoch: self.epoch(),
            moving: self.owner.is_some_and(|owner| owner.revoked),
            in_flight: holders.iter().map(|(_, count, _)| count).sum(),
            holders,
            waiting_retries: self.waiting_retries() as u64,
            retries: self.retries,
            held: self.held() as u64,
            capped: self.is_capped(),
            damaged: self.damaged,
            ..report
        }
    }

    fn lease_end_ms(&self, now: Now) -> u64 {
        now.ms().saturating_add(self.rules.lease_ms.unwrap_or(u64::MAX))
    }
}

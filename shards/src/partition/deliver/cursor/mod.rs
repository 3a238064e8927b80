//! A cursor: one group's progress through one partition, on the node that delivers.
//!
//! A cursor runs ahead of the log. It acts on an ACK or a NACK at once, and leaves a control record
//! to be committed; only the next message of an ordered key waits for that commit. It is rebuilt
//! from the replicated ack state whenever the shard starts to lead.
//!
//! This file has what a cursor knows, `deliver` begins its deliveries, and `acks` ends them.

mod acks;
mod context;
mod deliver;
mod held_copy;
mod holders;
mod keys;
mod lease_log;
mod lease_records;
mod leases;
mod ownership;
mod read_ahead;
mod redeliveries;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

pub use self::context::CursorContext;
pub use self::deliver::Round;
use self::holders::Holders;
use self::keys::BusyKeys;
use self::lease_log::LeaseLog;
pub use self::leases::Ended;
use self::ownership::CursorOwnership;
pub use self::ownership::Target;
use self::read_ahead::ReadAhead;
pub use self::read_ahead::ReadResult;
use self::redeliveries::Redeliveries;
use super::ack_state::AckState;
use super::rules::GroupRules;
use crate::content::message::Position;
use crate::model::{MemberId, Now};
use crate::partition::query::{Stage, Standing};
use crate::reports::ProgressReport;
use crate::shard::{ControlRecord, CursorKey};

/// First deliveries pause while this many tried messages of a cursor are unsettled and not in
/// flight.
const UNSETTLED_MAX: usize = 100_000;
/// They also pause while this many that were taken from a queue are unsettled.
const TAKEN_MAX: usize = 120_000;
/// And while this many wait behind their keys, which is as far as SQS looks into a FIFO queue.
const HELD_MAX: usize = 120_000;

#[derive(Debug, Default)]
pub struct Cursor {
    pub key: CursorKey,
    ack_state: AckState,
    /// The group's rules, with the defaults filled in.
    rules: GroupRules,
    /// Every unsettled message before this one is leased, held behind its key, a redelivery or
    /// a dead letter.
    next: u64,
    /// Where `next` lies in its batch, with that batch's first sequence.
    next_position: (u64, Position),
    leases: Holders,
    lease_log: LeaseLog,
    redeliveries: Redeliveries,
    /// Out of attempts, and not copied to the dead-letter topic yet.
    dead_letters: BTreeSet<u64>,
    /// Only a cursor of an ordered group has these.
    pub keys: Option<Box<BusyKeys>>,
    /// Acknowledged since the last control record: each range's first, and how many more follow.
    acked: Vec<(u64, u64)>,
    pub read_ahead: ReadAhead,
    pub ownership: CursorOwnership,
    /// Whether it is in line for a credit grant.
    has_turn: bool,
    /// Redeliveries since the node started.
    pub retries: u64,
}

impl Cursor {
    pub fn new(key: CursorKey, ack_state: AckState, rules: GroupRules) -> Self {
        let dead_letter = ack_state.tries.iter().filter(|(_, tries)| tries.dead_letter.is_some());
        Self {
            key,
            rules,
            next: ack_state.floor + 1,
            dead_letters: dead_letter.map(|(sequence, _)| *sequence).collect(),
            keys: rules.ordered.then(Box::default),
            ack_state,
            ..Self::default()
        }
    }

    pub fn ack_state(&self) -> &AckState {
        &self.ack_state
    }

    pub fn rules(&self) -> GroupRules {
        self.rules
    }

    /// Takes new rules, unless they differ so much that it has to be rebuilt.
    pub fn set_rules(&mut self, rules: GroupRules) -> bool {
        let fits =
            (rules.ordered, rules.is_shared()) == (self.rules.ordered, self.rules.is_shared());
        self.rules = if fits { rules } else { self.rules };
        fits
    }

    pub fn has_leases(&self) -> bool {
        !self.leases.is_empty()
    }

    /// How many leases a member has, and the bytes of their values.
    pub fn totals_of(&mut self, member: MemberId) -> (u64, u64) {
        self.leases.select(member).totals()
    }

    /// The deliveries that have ended since the last call. If it `closes`, all of them end.
    pub fn drain_ended(&mut self, closes: bool) -> impl Iterator<Item = Ended> {
        if closes {
            self.leases.end_if(|_| true);
        }
        self.leases.drain_ended()
    }

    pub fn has_turn(&self) -> bool {
        self.has_turn
    }

    /// Gets in line if it has new work, and returns whether it did.
    pub fn start_turn(&mut self, last: u64) -> bool {
        let starts = !self.has_turn && !self.read_ahead.is_waiting() && self.has_work(last);
        self.has_turn |= starts;
        starts
    }

    /// Returns whether it was in line.
    pub fn end_turn(&mut self) -> bool {
        std::mem::take(&mut self.has_turn)
    }

    /// The most messages that it could deliver now.
    pub fn offered(&self, last: u64) -> u64 {
        self.redeliveries.counts().0 as u64
            + if self.holds_back() { 0 } else { (last + 1).saturating_sub(self.next) }
    }

    /// Whether a credit grant might yield a delivery, given the partition's last sequence.
    fn has_work(&self, last: u64) -> bool {
        let open =
            self.ownership.is_attended() && !self.ownership.is_revoked() && !self.rules.paused;
        open && (self.redeliveries.next().is_some() || (self.next <= last && !self.holds_back()))
    }

    /// Whether first deliveries wait, for room or for a commit.
    fn holds_back(&self) -> bool {
        self.is_capped() || self.keys.as_ref().is_some_and(|keys| keys.awaits_commit())
    }

    /// Whether first deliveries are paused.
    fn is_capped(&self) -> bool {
        let (ready, waiting) = self.redeliveries.counts();
        ready + waiting + self.dead_letters.len() >= UNSETTLED_MAX
            || self.held() >= HELD_MAX
            || self.ack_state.first_taken_ms.len() >= TAKEN_MAX
            || self.lacks_room()
    }

    pub fn next_dead_letter(&self) -> Option<u64> {
        self.dead_letters.first().copied()
    }

    /// How many messages wait for an earlier one of their key.
    fn held(&self) -> usize {
        self.keys.as_ref().map_or(0, |keys| keys.held())
    }

    /// Whether it has no room to hold another message behind its key.
    fn lacks_room(&self) -> bool {
        self.keys.as_ref().is_some_and(|keys| keys.wanted_bytes().is_some())
    }

    /// Whether some key waits for a commit.
    pub fn is_settling(&self) -> bool {
        self.keys.as_ref().is_some_and(|keys| keys.is_settling())
    }

    /// When a lease may end or a retry fall due.
    pub fn due_ms(&self) -> Option<u64> {
        let (lease, retry) = (self.leases.earliest_ms(), self.redeliveries.due_ms());
        [lease, retry, self.read_ahead.blocked_until_ms()].into_iter().flatten().min()
    }

    pub fn next_sequence(&self) -> u64 {
        self.redeliveries.next().unwrap_or(self.next)
    }

    /// The last message before the batch that it needs next.
    pub fn passed(&self) -> u64 {
        let needs_batch = |at: &u64| self.keys.as_ref().is_none_or(|keys| keys.copy(*at).is_none());
        let behind =
            self.redeliveries.next().filter(needs_batch).into_iter().chain(self.next_dead_letter());
        behind.fold(self.next, u64::min) - 1
    }

    /// The control record for the ACKs since the last one.
    pub fn take_acks(&mut self) -> Option<ControlRecord> {
        (!self.acked.is_empty())
            .then(|| ControlRecord::Acked(self.key, std::mem::take(&mut self.acked)))
    }

    pub fn has_acks(&self) -> bool {
        !self.acked.is_empty()
    }

    /// Whether a message is unsettled, and nobody has had it.
    pub fn is_untried(&self, sequence: u64) -> bool {
        !self.ack_state.is_settled(sequence)
            && self.ack_state.tries(sequence).attempts == 0
            && self.leases.carrying(sequence).is_none()
    }

    /// How many unsettled messages nobody can be given now.
    pub fn hidden(&self) -> u64 {
        let leased: u64 = self.leases.totals().map(|(_, count, _)| count).sum();
        leased + (self.redeliveries.counts().1 + self.dead_letters.len()) as u64
    }

    /// The delivery status of an unsettled message.
    pub fn standing(&self, sequence: u64, now: Now) -> Standing {
        let tries = self.ack_state.tries(sequence);
        let lease = self.leases.carrying(sequence);
        let blocker = self.keys.as_ref().and_then(|keys| keys.blocker(sequence));
        let stage = match (lease, blocker) {
            _ if self.ack_state.is_settled(sequence) => Stage::Settling,
            _ if tries.dead_letter.is_some() => Stage::DeadLettering,
            (Some((holder, _, lease)), _) => {
                let until_ms = now.unix_ms() + lease.deadline_ms.saturating_sub(now.ms());
                Stage::Leased(holder, until_ms)
            }
            (None, Some(blocker)) => Stage::Held(blocker),
            _ if tries.attempts > 0 => {
                Stage::Retrying(if tries.at_ms == 0 { now.unix_ms() } else { tries.at_ms })
            }
            _ => Stage::Waiting,
        };
        let detail = self.ack_state.details.get(&sequence).cloned();
        Standing { stage, attempts: tries.attempts, detail }
    }

    /// Adds what only the cursor knows to a report from the replicated ack state.
    pub fn complete(&self, report: ProgressReport) -> ProgressReport {
        let holders: Vec<_> = self.leases.totals().collect();
        let (ready, waiting) = self.redeliveries.counts();
        ProgressReport {
            owner: self.ownership.owner().map(|owner| owner.subscriber.member),
            ownership_epoch: self.ownership.epoch(),
            moving: self.ownership.is_revoked(),
            in_flight: holders.iter().map(|(_, count, _)| count).sum(),
            holders,
            waiting_retries: (ready + waiting) as u64,
            retries: self.retries,
            held: self.held() as u64,
            capped: self.is_capped(),
            damaged: self.read_ahead.is_damaged,
            ..report
        }
    }

    fn lease_end_ms(&self, now: Now) -> u64 {
        now.ms().saturating_add(self.rules.lease_ms.unwrap_or(u64::MAX))
    }
}

//! Puts scheduled messages in their buckets, and moves them on in time. Only a leader has any.
//!
//! Like a cursor, it runs ahead of the log. A message's next copy and the record that drains its
//! bucket are in one entry, so that a crash can neither lose nor repeat it.

mod fingerprints;
mod search;
mod searching;
#[cfg(test)]
mod tests;
mod wheel;

use std::collections::{BTreeMap, BTreeSet};

use fnv::FnvHashMap;

use self::fingerprints::Fingerprints;
use self::search::Search;
use self::wheel::Wheel;
use super::envelope::Delayed;
use super::state::{Bucket, Slot};
use crate::content::message::Messages;
use crate::messages::ReplyTo;
use crate::model::{BucketId, Now, Origin, RequestError, TopicId};
use crate::partition::cache::{Purpose, Read};
use crate::partition::deliver::ReadResult;
use crate::partition::publish::Proposal;
use crate::partition::query::QueryAnswer;
use crate::shard::{ControlRecord, CursorKey, ShardState};

const READ_BYTES: usize = 256 << 10;
/// How many topics move messages at once. They leave a read to the cursors.
const DRAINS_MAX: usize = 3;
/// After a read that failed, the next waits this long.
const RETRY_MS: u64 = 250;

#[derive(Debug, Default)]
pub struct Scheduler {
    wheels: FnvHashMap<TopicId, Wheel>,
    /// When each wheel has something to move, by the shard's clock.
    agenda: BTreeSet<(u64, TopicId)>,
    /// The number of the last bucket, which has the leader epoch in its high bits.
    last_bucket: u64,
    drains: usize,
    step_downs: u64,
    searches: BTreeMap<ReplyTo, Search>,
    /// The results of the searches that have ended, each with who asked.
    ended: Vec<(ReplyTo, Result<QueryAnswer, RequestError>)>,
    fingerprints: Fingerprints,
    /// Empty between calls. It is kept for its memory.
    scratch: Vec<u8>,
}

impl Scheduler {
    pub fn new(seed: u64) -> Self {
        Self { fingerprints: Fingerprints::new(seed), ..Self::default() }
    }

    /// The memory of what it knows of scheduled messages' keys.
    pub fn key_bytes(&self) -> u64 {
        self.fingerprints.bytes()
    }

    pub fn set_budget(&mut self, bytes: u64) {
        self.fingerprints.set_budget(bytes);
    }

    /// The shard can commit from now on.
    pub fn start_serving(&mut self, state: &ShardState) {
        self.last_bucket = self.last_bucket.max(state.leader_epoch << 32);
        for (&id, bucket) in state.schedule.buckets() {
            self.last_bucket = self.last_bucket.max(id.number());
            let wheel = self.wheels.entry(bucket.topic).or_default();
            wheel.buckets.insert(bucket.slot, (id, bucket.clone()));
            self.list(bucket.topic, 0);
        }
    }

    pub fn step_down(&mut self, error: RequestError) {
        (self.wheels, self.agenda) = Default::default();
        self.step_downs += 1;
        self.fingerprints.clear();
        let searches = std::mem::take(&mut self.searches);
        self.ended.extend(searches.into_keys().map(|reply_to| (reply_to, Err(error))));
    }

    /// Adds a message to the next entry, in the bucket of its slot.
    #[inline]
    pub fn schedule(
        &mut self,
        topic: TopicId,
        slot: Slot,
        origin: Origin,
        envelope: &Delayed<'_>,
        proposal: &mut Proposal,
    ) {
        let (id, bucket) =
            self.wheels.entry(topic).or_default().buckets.entry(slot).or_insert_with(|| {
                self.last_bucket += 1;
                let id = BucketId::new(self.last_bucket);
                proposal.record_first(ControlRecord::OpenBucket(id, topic, slot));
                (id, Bucket::new(topic, slot))
            });
        envelope.encode(&mut self.scratch);
        bucket.last = proposal.bucket_appender(*id, bucket.last).push(origin, &self.scratch);
        self.scratch.clear();
        self.scratch.shrink_to(READ_BYTES);
        if bucket.last == 1 {
            self.list(topic, 0);
        }
    }

    /// Whether nobody waits for a search.
    pub fn is_idle(&self) -> bool {
        self.searches.is_empty() && self.ended.is_empty()
    }

    /// Puts a wheel on the agenda at the time when it is due, but not before `not_before_ms`.
    fn list(&mut self, topic: TopicId, not_before_ms: u64) {
        let Some(wheel) = self.wheels.get_mut(&topic) else { return };
        let due_ms =
            wheel.ready_ms().filter(|_| !wheel.is_draining).map(|ms| ms.max(not_before_ms));
        if let Some(before_ms) = std::mem::replace(&mut wheel.listed_ms, due_ms) {
            self.agenda.remove(&(before_ms, topic));
        }
        self.agenda.extend(due_ms.map(|due_ms| (due_ms, topic)));
        if wheel.buckets.is_empty() && !wheel.is_draining {
            self.wheels.remove(&topic);
        }
    }

    /// When [`Scheduler::poll_read`] next has something, in the node's uptime.
    pub fn due_ms(&self, now: Now) -> Option<u64> {
        let (due_ms, _) = self.agenda.first().filter(|_| self.drains < DRAINS_MAX)?;
        Some(now.ms() + due_ms.saturating_sub(now.unix_ms()).max(1))
    }

    /// The next read that it needs. The result goes to [`Scheduler::drain`] or
    /// [`Scheduler::searched`].
    pub fn poll_read(&mut self, state: &ShardState, now: Now) -> Option<Read> {
        let now_ms = now.unix_ms();
        while let Some(&(_, topic)) =
            self.agenda.first().filter(|(ms, _)| *ms <= now_ms && self.drains < DRAINS_MAX)
        {
            let wheel = self.wheels.get_mut(&topic).expect("the agenda lists wheels");
            let next = wheel.next(now_ms).map(|slot| &wheel.buckets[&slot]);
            let next = next.and_then(|(id, bucket)| Some((*id, bucket.next_from(0)?)));
            // Only what is committed can be read.
            let next = next.filter(|(id, from)| state.last_in(id.stream()) >= Some(*from));
            wheel.is_draining = next.is_some();
            self.list(topic, now_ms + 1);
            if let Some((id, from)) = next {
                self.drains += 1;
                let purpose = Purpose::Drain(topic, id, self.step_downs);
                return Some(Read { stream: id.stream(), from, max_bytes: READ_BYTES, purpose });
            }
        }
        self.poll_search(state)
    }

    /// Moves on the messages that were read, unless nothing may be proposed for their topic now.
    pub fn drain(
        &mut self,
        (topic, id, step_downs): (TopicId, BucketId, u64),
        result: ReadResult,
        state: &ShardState,
        proposal: Option<&mut Proposal>,
        now: Now,
    ) {
        self.drains -= 1;
        // The read began after messages whose move may never have committed, and would skip them.
        if step_downs != self.step_downs {
            return;
        }
        let Some(wheel) = self.wheels.get_mut(&topic) else { return };
        wheel.is_draining = false;
        let bucket = state.schedule.get(id).and_then(|known| wheel.bucket(id, known.slot)).cloned();
        let (Ok(batches), Some(proposal), Some(bucket)) = (&result, proposal, bucket) else {
            return self.list(topic, now.unix_ms() + if result.is_err() { RETRY_MS } else { 1 });
        };
        let mut through = bucket.drained;
        for message in batches.iter().flat_map(Messages::of) {
            through = through.max(message.sequence);
            let Some(envelope) = Delayed::of(&message).filter(|_| bucket.has(message.sequence))
            else {
                continue;
            };
            let mut searches = self.searches.values_mut().filter(|search| search.topic == topic);
            if searches.any(|search| search.meet((id, bucket.slot), message.sequence, &envelope)) {
                continue;
            }
            let partition = topic.partition(envelope.partition);
            if let Some(depth) = bucket.slot.depth.checked_sub(1) {
                let slot = Slot::at(depth, envelope.due_ms);
                self.schedule(topic, slot, Origin::default(), &envelope, proposal);
            } else if let Some(mut appender) = proposal.appender(partition, state) {
                let origin =
                    if envelope.is_idempotent { Origin::SCHEDULED } else { Origin::default() };
                let sequence = appender.push(origin, envelope.content);
                let unwanted =
                    |group| ControlRecord::Unwanted(CursorKey { partition, group }, sequence);
                proposal.record(state.schedule.purged_since(topic, envelope.serial).map(unwanted));
            }
        }
        proposal.record([ControlRecord::Drained(id, through)]);
        self.change(topic, bucket.slot, |bucket| bucket.drain(through));
    }

    fn change(&mut self, topic: TopicId, slot: Slot, change: impl FnOnce(&mut Bucket)) {
        if let Some(wheel) = self.wheels.get_mut(&topic)
            && let Some((_, bucket)) = wheel.buckets.get_mut(&slot)
        {
            change(bucket);
            if bucket.count() == 0 {
                wheel.buckets.remove(&slot);
            }
        }
        self.list(topic, 0);
    }

    /// A salvage has given up some messages of a bucket.
    pub fn abandon(&mut self, id: BucketId, first: u64, last: u64) {
        let mut buckets = self.wheels.values().flat_map(|wheel| wheel.buckets.values());
        if let Some(&(_, Bucket { topic, slot, .. })) = buckets.find(|(other, _)| *other == id) {
            self.change(topic, slot, |bucket| bucket.cancel(first..=last));
        }
    }

    /// A command has removed all of a topic's buckets.
    pub fn clear(&mut self, topic: TopicId) {
        if let Some(wheel) = self.wheels.get_mut(&topic) {
            wheel.buckets.clear();
        }
        self.list(topic, 0);
    }

    pub fn forget_bucket(&mut self, id: BucketId) {
        self.fingerprints.forget(id);
    }
}

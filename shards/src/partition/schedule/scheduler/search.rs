//! Lists or cancels scheduled messages.
//!
//! A search covers what a topic's buckets held when it began. It meets each of those messages once:
//! where it lies, or as it is being moved on.

use std::collections::{BTreeMap, BinaryHeap};

use super::wheel::Wheel;
use crate::model::{BucketId, ShardId, TopicId};
use crate::partition::query::{Query, QueryAnswer, Rank, Scheduled};
use crate::partition::schedule::envelope::Delayed;
use crate::partition::schedule::state::Slot;

/// A listing shows no more of a value than this.
const VALUE_BYTES: usize = 2 << 10;

/// The part of a bucket that a search has yet to look at.
#[derive(Clone, Copy, Debug)]
pub struct Unsearched {
    pub slot: Slot,
    pub next: u64,
    pub last: u64,
}

#[derive(Debug)]
enum Goal {
    /// The lowest ranks so far.
    List { after: Rank, limit: usize, found: BinaryHeap<Scheduled> },
    /// How many it has cancelled so far.
    Cancel { count: u64 },
}

#[derive(Debug)]
pub struct Search {
    pub topic: TopicId,
    pub key: Option<Vec<u8>>,
    /// By the start of their slots.
    pub rests: BTreeMap<(u64, BucketId), Unsearched>,
    pub is_reading: bool,
    goal: Goal,
    shard: ShardId,
    /// How far the shard's clock is past the wall clock.
    ahead_ms: i64,
}

impl Search {
    pub fn new(
        topic: TopicId,
        query: Query,
        wheel: Option<&Wheel>,
        shard: ShardId,
        ahead_ms: i64,
    ) -> Self {
        let (key, goal) = match query {
            Query::Scheduled { key, after, limit } => {
                (key, Goal::List { after, limit, found: BinaryHeap::new() })
            }
            Query::Cancel(key) => (Some(key), Goal::Cancel { count: 0 }),
            other => unreachable!("{other:?} is no search"),
        };
        let buckets = wheel.into_iter().flat_map(|wheel| &wheel.buckets);
        let rests = buckets.map(|(&slot, (id, bucket))| {
            let rest = Unsearched { slot, next: bucket.drained + 1, last: bucket.last };
            ((slot.start_ms(), *id), rest)
        });
        Self { topic, key, rests: rests.collect(), is_reading: false, goal, shard, ahead_ms }
    }

    pub fn cancels(&self) -> bool {
        matches!(self.goal, Goal::Cancel { .. })
    }

    /// Whether a slot can hold anything that it wants.
    pub fn needs(&self, slot: Slot) -> bool {
        let Goal::List { after, limit, found } = &self.goal else { return true };
        let wall_ms = |slot: Slot| slot.start_ms().saturating_add_signed(-self.ahead_ms);
        let worst = found.peek().filter(|_| found.len() >= *limit);
        wall_ms(Slot { number: slot.number + 1, ..slot }) > after[0]
            && worst.is_none_or(|worst| worst.rank[0] >= wall_ms(slot))
    }

    /// Looks at a message that waits, unless it has already. Returns whether it cancels that.
    #[inline]
    pub fn meet(
        &mut self,
        (id, slot): (BucketId, Slot),
        sequence: u64,
        envelope: &Delayed<'_>,
    ) -> bool {
        let rest = self.rests.get(&(slot.start_ms(), id));
        let content = envelope.open();
        if !rest.is_some_and(|rest| (rest.next..=rest.last).contains(&sequence))
            || self.key.as_ref().is_some_and(|key| key != content.key)
        {
            return false;
        }
        match &mut self.goal {
            Goal::Cancel { count } => *count += 1,
            Goal::List { after, limit, found } => {
                let due_ms = envelope.due_ms.saturating_add_signed(-self.ahead_ms);
                let rank = [due_ms, self.shard.0.into(), id.number(), sequence];
                if rank > *after
                    && (found.len() < *limit || found.peek().is_some_and(|worst| rank < worst.rank))
                {
                    found.push(Scheduled {
                        rank,
                        partition: envelope.partition,
                        key: content.key.to_vec(),
                        value: content.value[..content.value.len().min(VALUE_BYTES)].to_vec(),
                        value_bytes: content.value.len(),
                    });
                    if found.len() > *limit {
                        found.pop();
                    }
                }
            }
        }
        self.cancels()
    }

    pub fn answer(self) -> QueryAnswer {
        match self.goal {
            Goal::List { found, .. } => QueryAnswer::Scheduled(found.into_sorted_vec()),
            Goal::Cancel { count } => QueryAnswer::Cancelled(count),
        }
    }
}

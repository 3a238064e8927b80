//! Puts a connection's answers back into the order of its requests.

use std::collections::VecDeque;

use mortarmq::protocol::{DURABILITY_QUORUM, Op, Published, PublishedOptions, Reply};
use mortarmq_shards::mail::Outcome;
use mortarmq_shards::model::{ShardId, Tier};

use super::desk::Desk;

/// Consecutive requests that are answered alike.
#[derive(Clone, Copy, Debug)]
enum Slot {
    Shard {
        shard: ShardId,
        op: Op,
        count: u32,
    },
    /// Already answered, by this many bytes of `local`.
    Local(usize),
}

#[derive(Debug, Default)]
struct FromShard {
    /// The memory that each unanswered batch takes.
    weights: VecDeque<usize>,
    outcomes: VecDeque<std::vec::IntoIter<Outcome>>,
}

#[derive(Debug, Default)]
pub struct Answers {
    order: VecDeque<Slot>,
    local: VecDeque<u8>,
    shards: Vec<Option<Box<FromShard>>>,
    weight: usize,
    /// The shards that may hold retry fences for this connection.
    pub refusers: Vec<ShardId>,
}

impl Answers {
    pub fn is_empty(&self) -> bool {
        self.order.is_empty()
    }

    /// The memory that the unanswered requests take, here and in the shards.
    pub fn weight(&self) -> usize {
        self.weight
            + self.local.len()
            + self.order.len() * (size_of::<Slot>() + size_of::<Outcome>())
    }

    #[inline]
    pub fn expect(&mut self, shard: ShardId, op: Op) {
        match self.order.back_mut() {
            Some(Slot::Shard { shard: last, op: last_op, count })
                if (*last, *last_op) == (shard, op) =>
            {
                *count += 1
            }
            _ => self.order.push_back(Slot::Shard { shard, op, count: 1 }),
        }
    }

    /// Adds an answer that is known already.
    pub fn local(&mut self, output: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
        let start = output.len();
        write(output);
        if !self.order.is_empty() {
            self.order.push_back(Slot::Local(output.len() - start));
            self.local.extend(output.drain(start..));
        }
    }

    pub fn sent(&mut self, shard: ShardId, weight: usize) {
        self.weight += weight;
        self.of(shard).weights.push_back(weight);
    }

    pub fn arrived(&mut self, shard: ShardId, outcomes: Vec<Outcome>) {
        let from = self.of(shard);
        from.outcomes.push_back(outcomes.into_iter());
        self.weight -= from.weights.pop_front().unwrap_or(0);
    }

    /// The shards that have yet to answer, and so may still raise a fence.
    pub fn awaited(&self) -> impl Iterator<Item = ShardId> {
        let busy = |from: &FromShard| !from.weights.is_empty() || !from.outcomes.is_empty();
        (0..)
            .zip(&self.shards)
            .filter(move |(_, from)| from.as_deref().is_some_and(busy))
            .map(|(shard, _)| ShardId(shard))
    }

    fn of(&mut self, shard: ShardId) -> &mut FromShard {
        let at = usize::from(shard.0);
        self.shards.resize_with(self.shards.len().max(at + 1), || None);
        self.shards[at].get_or_insert_default()
    }

    /// Writes out every answer whose turn has come.
    pub fn emit(&mut self, output: &mut Vec<u8>, desk: &Desk) {
        let (leader_epoch, follower_lag) =
            (desk.health.leader_epoch, desk.health.tier == Tier::Soft);
        while let Some(slot) = self.order.front_mut() {
            let (shard, op, count) = match slot {
                Slot::Shard { shard, op, count } => (*shard, *op, count),
                Slot::Local(bytes) => {
                    output.extend(self.local.drain(..*bytes));
                    self.order.pop_front();
                    continue;
                }
            };
            let Some(Some(from)) = self.shards.get_mut(usize::from(shard.0)) else { return };
            let Some(outcomes) = from.outcomes.front_mut() else { return };
            let taken = outcomes.len().min(*count as usize);
            output.reserve(36 * taken);
            for outcome in outcomes.by_ref().take(taken) {
                match outcome {
                    Outcome::Stored { sequence, commit_sequence: commit_seq, deduplicated } => {
                        let options = PublishedOptions::NONE
                            .deduplicated(deduplicated)
                            .follower_lag(follower_lag);
                        Published {
                            sequence,
                            durability: DURABILITY_QUORUM,
                            leader_epoch,
                            commit_seq,
                            options,
                        }
                        .encode(output);
                    }
                    Outcome::Recorded => Reply::Empty(op).encode(output),
                    Outcome::Refused(refusal) => {
                        desk.refuse(output, op, refusal);
                        if refusal.is_fencing() && !self.refusers.contains(&shard) {
                            self.refusers.push(shard);
                        }
                    }
                }
            }
            *count -= taken as u32;
            from.outcomes.pop_front_if(|outcomes| outcomes.len() == 0);
            self.order.pop_front_if(|slot| matches!(slot, Slot::Shard { count: 0, .. }));
        }
        self.order.shrink_to(1024);
        self.local.shrink_to(1024);
    }
}

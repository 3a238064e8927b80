//! Keeps a shard's dedup windows within their budget, and says so when that costs something.

use std::cmp::Reverse;

use crate::model::{Now, Policy};
use crate::partition::state::Partition;
use crate::shard::{ControlRecord, ShardState};

/// About how many bytes a run takes.
const RUN_BYTES: u64 = 3;
/// The newest runs always stay in memory, since most retries are of those.
const RUNS_MIN: u64 = 2;
/// The most windows and bytes that one tick shortens, so that no entry takes long to apply.
const WINDOWS_MAX: u64 = 32 << 10;
const BYTES_MAX: u64 = 4 << 20;
const WARNING_MS: u64 = 600_000;
/// Kafka remembers a producer for a day, and its clients' retries rely on that.
const PRODUCER_STATE_RETENTION_MS: u64 = 86_400_000;

#[derive(Clone, Copy)]
enum Warning {
    Shortening,
    Refusing,
    ForgettingEarly,
}

#[derive(Default)]
pub struct WindowKeeper {
    /// The limit on the number of producers, as the memory that their shortened windows take.
    pub budget_bytes: u64,
    /// Windows are shortened beyond this, which is the memory that they may take whole.
    pub share_bytes: u64,
    /// When it may next give each [`Warning`].
    quiet_until_ms: [u64; 3],
}

impl WindowKeeper {
    /// Shortens the windows of the partitions where they take most, if that is due.
    pub fn tick(&mut self, state: &ShardState, now: Now) -> Vec<ControlRecord> {
        let (all, limit_bytes) = (state.producers, self.share_bytes);
        if all.is_over(self.budget_bytes) && self.may_warn(Warning::Refusing, now) {
            tracing::warn!(
                windows = all.windows,
                "a shard remembers too many producers, and refuses new ones; reuse producer ids, or raise memory_max_bytes"
            );
        }
        if all.bytes() <= limit_bytes {
            return Vec::new();
        }
        let room_bytes = (limit_bytes + all.heap_bytes).saturating_sub(all.bytes());
        let kept_runs = (room_bytes / all.windows / 2 / RUN_BYTES).max(RUNS_MIN);
        let footprints =
            state.partitions.iter().map(|(id, partition)| (*id, partition.producers.footprint()));
        // A window that is short already may have twice as much room as it uses.
        let worth_bytes = (2 * kept_runs * RUN_BYTES).max(24);
        let mut heavy: Vec<_> = footprints
            .filter(|(_, footprint)| footprint.heap_bytes > footprint.windows * worth_bytes)
            .collect();
        heavy.sort_unstable_by_key(|(id, footprint)| (Reverse(footprint.heap_bytes), *id));
        let (mut windows, mut bytes, mut records) = (0, 0, Vec::new());
        for (id, footprint) in heavy {
            records.push(ControlRecord::ShortenWindows(id, kept_runs.min(u32::MAX.into()) as u32));
            (windows, bytes) = (windows + footprint.windows, bytes + footprint.heap_bytes);
            if windows >= WINDOWS_MAX || bytes >= BYTES_MAX {
                break;
            }
        }
        if !records.is_empty() && self.may_warn(Warning::Shortening, now) {
            tracing::warn!(
                windows = all.windows,
                "a shard's dedup windows outgrow their memory, so older retries are answered from \
                 disk; raise memory_max_bytes to avoid that"
            );
        }
        records
    }

    /// Forgets the producers that have been silent for long enough, if there are any.
    pub fn forget_silent(
        &mut self,
        state: &ShardState,
        policy: &Policy,
        now: Now,
    ) -> Vec<ControlRecord> {
        let before_ms = now.unix_ms().saturating_sub(policy.dedup_retention_ms);
        let has_silent =
            state.partitions.values().any(|Partition { producers, scheduling, .. }| {
                producers.has_silent(before_ms, scheduling)
                    || scheduling.has_silent(before_ms, producers)
            });
        let native = has_silent.then_some(ControlRecord::ForgetProducers(before_ms));
        let kafka = self.producer_state_cutoff(state, before_ms, now);
        native.into_iter().chain(kafka.map(ControlRecord::ForgetProducerStates)).collect()
    }

    /// The time before which Kafka's producers are to be forgotten, if any are. Those that are
    /// silent since `silent_ms` make way for new ones, oldest first, before the budget is spent.
    fn producer_state_cutoff(
        &mut self,
        state: &ShardState,
        silent_ms: u64,
        now: Now,
    ) -> Option<u64> {
        let written = || {
            let all =
                state.partitions.values().flat_map(|partition| partition.producer_states.values());
            all.map(|producer| producer.written_ms).filter(|ms| *ms < silent_ms)
        };
        let expired_ms = silent_ms.min(now.unix_ms().saturating_sub(PRODUCER_STATE_RETENTION_MS));
        let expired = written().filter(|ms| *ms < expired_ms).count();
        let excess = state.producers.excess(self.budget_bytes / 4 * 3) as usize;
        let mut silent: Vec<_> = if excess > expired { written().collect() } else { Vec::new() };
        if silent.len() <= expired {
            return (expired > 0).then_some(expired_ms);
        }
        let last = excess.min(silent.len()) - 1;
        let last_ms = *silent.select_nth_unstable(last).1;
        if self.may_warn(Warning::ForgettingEarly, now) {
            tracing::warn!(
                silent_s = (now.unix_ms() - last_ms) / 1000,
                "a shard remembers too many producers, and forgets Kafka's before they have been \
                 silent for a day; reuse producers, or raise memory_max_bytes"
            );
        }
        Some(last_ms + 1)
    }

    fn may_warn(&mut self, warning: Warning, now: Now) -> bool {
        let quiet_until_ms = &mut self.quiet_until_ms[warning as usize];
        let is_due = now.ms() >= *quiet_until_ms;
        if is_due {
            *quiet_until_ms = now.ms() + WARNING_MS;
        }
        is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::partition::dedup::producer_states::ProducerState;
    use crate::replication::fixtures::at;
    use crate::shard::fixtures::{PARTITION, log_of, state};

    const MINUTE_MS: u64 = 60_000;

    /// How many of Kafka's producers are left at a time, of 100 that wrote a minute apart.
    fn producer_states_left(room: u64, now_ms: u64) -> usize {
        let mut state = state();
        let partition = state.partitions.get_mut(&PARTITION).unwrap();
        for id in 0..100 {
            let written_ms = at(id * MINUTE_MS).unix_ms();
            partition
                .producer_states
                .insert(id as i64, ProducerState { written_ms, ..ProducerState::default() });
        }
        state.producers = partition.footprint();
        let mut keeper = WindowKeeper { budget_bytes: room * 184, ..WindowKeeper::default() };
        for record in keeper.forget_silent(&state, &Policy::default(), at(now_ms)) {
            state.apply(record, &mut Vec::new());
        }
        let left = &state.partitions[&PARTITION].producer_states;
        assert!(left.keys().copied().eq(100 - left.len() as i64..100), "the oldest go first");
        left.len()
    }

    #[test]
    fn a_producer_is_remembered_from_its_last_write() {
        let (mut state, policy) = (state(), Policy::default());
        log_of(&mut state, &[0, 200_000]);
        let forgets = |silent_ms: u64| {
            let now = at(200_000 + silent_ms);
            let mut keeper = WindowKeeper { budget_bytes: 1 << 20, ..WindowKeeper::default() };
            !keeper.forget_silent(&state, &policy, now).is_empty()
        };
        assert!(!forgets(policy.dedup_retention_ms) && forgets(policy.dedup_retention_ms + 1));
    }

    #[test]
    fn kafkas_producers_are_remembered_for_a_day() {
        assert_eq!(producer_states_left(1000, PRODUCER_STATE_RETENTION_MS), 100);
        assert_eq!(producer_states_left(1000, PRODUCER_STATE_RETENTION_MS + 10 * MINUTE_MS), 90);
    }

    #[test]
    fn they_make_way_when_memory_is_short_but_not_within_the_dedup_retention() {
        assert_eq!(producer_states_left(100, 100 * MINUTE_MS), 75);
        assert_eq!(producer_states_left(4, 100 * MINUTE_MS), 15);
    }
}

//! The leader's decisions on what to let go: messages past their time or limits, and dedup ids.

use std::cell::LazyCell;

use mortarmq_storage::{Log, Result};

use super::default_limits;
use crate::model::{Now, Policy};
use crate::partition::pieces::Pieces;
use crate::shard::{ControlRecord, CursorKey, ShardState};

/// Trims the settled messages that are past their retention.
pub fn trims(state: &ShardState, log: &Log, policy: &Policy, now: Now) -> Vec<ControlRecord> {
    let mut records = Vec::new();
    for (&id, partition) in &state.partitions {
        let limit = partition.trim_limit();
        if limit > partition.trimmed && !state.is_compacted(id.topic()) {
            let firm_ms = state
                .topics
                .get(&id.topic())
                .and_then(|topic| topic.limits.guaranteed_retention_ms());
            // A shortened window needs the messages for as long as a retry may come.
            let for_retries =
                partition.producers.is_shortened().then_some(policy.dedup_retention_ms);
            let cutoff_us =
                before(now, firm_ms.unwrap_or(policy.retention_ms).max(for_retries.unwrap_or(0)));
            let through = limit.min(Pieces::of(id, state, log).surely_before(cutoff_us));
            if through > partition.trimmed {
                records.push(ControlRecord::Trim(id, through));
            }
        }
    }
    records
}

/// Trims settled messages before the node's `retention_ms`, oldest first, to free `bytes` of a disk
/// that is short. A topic that has a retention of its own loses none.
pub fn early_trims(state: &ShardState, log: &Log, bytes: u64) -> Vec<ControlRecord> {
    let limit = |stream| {
        let Some(id) = state.partition_of(stream) else { return 0 };
        let is_firm = state.topics.get(&id.topic()).is_some_and(|topic| {
            topic.limits.guaranteed_retention_ms().is_some() || topic.limits.cleanup.compacts()
        });
        state.partitions.get(&id).filter(|_| !is_firm).map_or(0, |partition| partition.trim_limit())
    };
    let trim = |(stream, through)| Some(ControlRecord::Trim(state.partition_of(stream)?, through));
    log.oldest(bytes.saturating_sub(log.dead_bytes()), limit).into_iter().filter_map(trim).collect()
}

/// The work of finding what is past the limits of its topic or of a group, if any has some.
pub fn expiries(
    state: &ShardState,
    log: &Log,
    now: Now,
) -> Option<impl Future<Output = Result<Vec<ControlRecord>>> + use<>> {
    let (mut limited, ending) = (Vec::new(), LazyCell::new(|| default_limits::ending(state)));
    for (&topic, known) in state.topics.iter().filter(|(_, topic)| topic.limits.cleanup.deletes()) {
        let is_ending = known.limits.has_default_limit() && ending.contains(&topic);
        let age_ms = known.limits.age_limit_ms().filter(|_| !is_ending);
        let cutoff_us = age_ms.map(|age_ms| before(now, age_ms));
        let share = known.share_bytes();
        if cutoff_us.is_some() || share.is_some() {
            for id in state.partitions_of(topic) {
                let pieces = Pieces::of(id, state, log);
                let old = cutoff_us.map(|cutoff_us| pieces.before(cutoff_us, now.unix_us));
                let excess =
                    share.map(|bytes| pieces.last_beyond(bytes, known.limits.keeps_max_bytes));
                limited.push((id, state.partitions[&id].trimmed, old, excess));
            }
        }
    }
    let mut aging = Vec::new();
    for (&group, known) in &state.groups {
        let Some(age_ms) = known.rules.max_age_ms else { continue };
        for partition in state.partitions_of(known.topic) {
            let stored = &state.partitions[&partition];
            let floor = stored.groups.get(&group).map(|ack_state| ack_state.floor);
            if let Some(floor) = floor.filter(|floor| *floor < stored.last) {
                let old =
                    Pieces::of(partition, state, log).before(before(now, age_ms), now.unix_us);
                aging.push((CursorKey { partition, group }, floor, old));
            }
        }
    }
    (!limited.is_empty() || !aging.is_empty()).then_some(async move {
        let mut records = Vec::new();
        for (id, trimmed, old, excess) in limited {
            let mut through = 0;
            if let Some(old) = old {
                through = old.await?.last;
            }
            if let Some(excess) = excess {
                through = through.max(excess.await?);
            }
            records.extend((through > trimmed).then_some(ControlRecord::Expire(id, through)));
        }
        for (cursor, floor, old) in aging {
            let through = old.await?.last;
            records.extend((through > floor).then_some(ControlRecord::Outlived(cursor, through)));
        }
        Ok(records)
    })
}

/// Forgets the dedup ids that are older than their topic's window.
pub fn old_ids(state: &ShardState, now: Now) -> Vec<ControlRecord> {
    let old = state.ids.oldest().filter_map(|(partition, oldest_ms)| {
        let limits = state.topics.get(&partition.topic()).map(|topic| topic.limits);
        let before_ms = now.unix_ms().saturating_sub(limits.unwrap_or_default().dedup_ms());
        (oldest_ms < before_ms).then_some(ControlRecord::ForgetIds(partition.topic(), before_ms))
    });
    let mut records: Vec<_> = old.collect();
    records.dedup();
    records
}

/// The time, in microseconds, that lies `age_ms` back.
pub fn before(now: Now, age_ms: u64) -> u64 {
    now.unix_us.saturating_sub(age_ms.saturating_mul(1000))
}

#[cfg(test)]
mod tests {
    use futures_lite::future::block_on;

    use super::*;
    use crate::replication::fixtures::at;
    use crate::shard::fixtures::{CURSOR, PARTITION, TOPIC, log_of, state};

    const POLICY_MS: u64 = 60_000;

    /// Three messages, appended at 0 s, 100 s and 200 s, of which the first two are acknowledged.
    fn stored() -> (ShardState, Log, Policy) {
        let mut state = state();
        let log = log_of(&mut state, &[0, 100_000, 200_000]);
        state.apply(ControlRecord::Acked(CURSOR, vec![(1, 1)]), &mut Vec::new());
        let (retention_ms, dedup_retention_ms) = (POLICY_MS, POLICY_MS);
        (state, log, Policy { retention_ms, dedup_retention_ms, ..Policy::default() })
    }

    #[test]
    fn only_settled_messages_are_trimmed_however_old_or_short_of_room() {
        let (state, log, policy) = stored();
        assert_eq!(trims(&state, &log, &policy, at(POLICY_MS - 1)), []);
        let settled = [ControlRecord::Trim(PARTITION, 2)];
        assert_eq!(trims(&state, &log, &policy, at(9_000_000)), settled);
        assert_eq!(early_trims(&state, &log, 1 << 30), settled);
    }

    #[test]
    fn a_topics_own_age_limit_takes_unsettled_messages_too() {
        let (mut state, log, _) = stored();
        assert!(expiries(&state, &log, at(0)).is_none());
        state.topics.get_mut(&TOPIC).unwrap().limits.max_age_ms = Some(1000);
        for (now_ms, through) in [(150_000, 2), (202_000, 3)] {
            let records = block_on(expiries(&state, &log, at(now_ms)).unwrap()).unwrap();
            assert_eq!(records, [ControlRecord::Expire(PARTITION, through)]);
        }
    }
}

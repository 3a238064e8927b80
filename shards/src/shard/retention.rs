//! The leader's decisions on what to let go: messages past their time or limits, and producers.

use mortarmq_storage::record::StreamId;
use mortarmq_storage::{Log, Result};

use super::Shard;
use crate::model::{Now, PartitionId};
use crate::state::ControlRecord;

/// Trims the settled messages that are past their retention.
pub fn retain(shard: &mut Shard, log: &Log, now: Now) {
    let mut records = Vec::new();
    for (&id, partition) in shard.state.partitions.iter().filter(|_| shard.serving().is_some()) {
        let limit = partition.trim_limit();
        if limit > partition.trimmed {
            let own =
                shard.state.topics.get(&id.topic()).and_then(|topic| topic.limits.retention_ms);
            let retention_us = own.unwrap_or(shard.policy.retention_ms).saturating_mul(1000);
            let cutoff_us = now.unix_us.saturating_sub(retention_us);
            let through = limit.min(log.surely_before(id.stream(), cutoff_us));
            records
                .extend((through > partition.trimmed).then_some(ControlRecord::Trim(id, through)));
        }
    }
    records.into_iter().for_each(|record| shard.decide(record));
}

/// Trims settled messages before their time, oldest first. Says whether there are any.
pub fn shed(shard: &mut Shard, log: &Log, bytes: u64) -> bool {
    if shard.serving().is_none() {
        return false;
    }
    let partitions = &shard.state.partitions;
    let limit =
        |stream: StreamId| partitions.get(&PartitionId(stream.0)).map_or(0, |p| p.trim_limit());
    let trims = log.oldest(bytes.saturating_sub(log.dead_bytes()), limit);
    trims.iter().for_each(|&(stream, through)| {
        shard.decide(ControlRecord::Trim(PartitionId(stream.0), through))
    });
    !trims.is_empty()
}

/// The work of finding what is past its topic's own limits, if any topic has some.
pub fn expiries(
    shard: &Shard,
    log: &Log,
    now: Now,
) -> Option<impl Future<Output = Result<Vec<ControlRecord>>> + use<>> {
    let mut limited = Vec::new();
    for (&topic, known) in shard.state.topics.iter().filter(|_| shard.serving().is_some()) {
        let cutoff = |age_ms: u64| now.unix_us.saturating_sub(age_ms.saturating_mul(1000));
        let cutoff_us = known.limits.max_age_ms.map(cutoff);
        let share = known.limits.max_bytes.map(|bytes| bytes / u64::from(known.total));
        if cutoff_us.is_some() || share.is_some() {
            let ids = shard.state.partitions_of(topic).into_iter();
            limited
                .extend(ids.map(|id| (id, shard.state.partitions[&id].trimmed, cutoff_us, share)));
        }
    }
    let log = log.clone();
    (!limited.is_empty()).then_some(async move {
        let mut records = Vec::new();
        for (id, trimmed, cutoff_us, share) in limited {
            let mut through = 0;
            if let Some(cutoff_us) = cutoff_us {
                through = log.before(id.stream(), cutoff_us, now.unix_us).await?.last;
            }
            if let Some(share) = share {
                through = through.max(log.last_beyond(id.stream(), share).await?);
            }
            records.extend((through > trimmed).then_some(ControlRecord::Expire(id, through)));
        }
        Ok(records)
    })
}

/// Has the producers forgotten that have been silent for long enough.
pub fn forget_producers(shard: &mut Shard, now: Now) {
    let before_ms = now.unix_ms().saturating_sub(shard.policy.dedup_retention_ms);
    let partitions = shard.state.partitions.values();
    if partitions.flat_map(|p| p.producers.values()).any(|window| window.written_ms < before_ms) {
        shard.decide(ControlRecord::ForgetProducers(before_ms));
    }
}

//! Shows a partition's timelines as leader epochs, by which consumers detect truncation (KIP-320).
//!
//! An election takes back nothing that was committed, so a record's epoch is its timeline. A
//! consumer that sees a new epoch in the metadata asks where that of its last record ends, and goes
//! back if need be.

use mortarmq_shards::content::kafka::set_leader_epoch;
use mortarmq_shards::partition::Forks;
use mortarmq_shards::partition::fetch::Slice;

use super::fault::{Code, Outcome};
use crate::listener::session::Port;

/// A partition's epoch in the metadata. Until it leaves its first timeline, it rises with each
/// election.
pub fn leader_epoch(port: &Port, timeline: u32) -> i32 {
    port.health.get().leader_epoch.max(timeline.into()).try_into().unwrap_or(i32::MAX)
}

/// Checks the epoch that a client has from the metadata, or -1. One that has not heard of the
/// current timeline is fenced, or it would read on from an offset that means another record now.
pub fn check(port: &Port, known_epoch: i32, forks: &Forks) -> Outcome {
    if known_epoch > leader_epoch(port, forks.current()) {
        Err(Code::UnknownLeaderEpoch.into())
    } else if (0..forks.current() as i32).contains(&known_epoch) {
        Err(Code::FencedLeaderEpoch.into())
    } else {
        Ok(())
    }
}

/// Sets the leader epoch in the Kafka batches made from one stored batch to the epoch of its `last`
/// sequence. A compacted batch can span a fork, and a consumer that has read it is past the fork.
#[inline]
pub fn set_batch_epochs(batches: &mut [u8], last: u64, forks: &Forks) {
    set_leader_epoch(batches, forks.timeline_of(last));
}

/// The epoch of the record at an offset, or of the one that will be written there.
pub fn at_offset(forks: &Forks, offset: i64) -> i32 {
    forks.timeline_of(offset as u64 + 1) as i32
}

/// The latest epoch that is not after this one, and the offset at which it ends. `None` for -1.
pub fn end_of(epoch: i32, slice: &Slice) -> Option<(i32, i64)> {
    let timeline = u32::try_from(epoch).ok()?;
    let (timeline, end) = slice.forks.end_of(timeline).unwrap_or((timeline, slice.last));
    Some((timeline as i32, end as i64))
}

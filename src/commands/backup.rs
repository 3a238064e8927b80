//! The steps of `backup create`. Those that carry its contents answer with bare bytes.

use mortarmq_shards::messages::{AdminAnswer, AdminRequest, BackupRequest};
use mortarmq_shards::model::ShardId;
use mortarmq_shards::runtime::backup::{Range, StreamId};
use serde_json::json;

use super::replies::reply;
use super::step::{Outcome, Pending, Step, mismatch};

pub fn read(snapshot_id: u64, shard: u16, ranges: Vec<[u64; 3]>, bytes: usize) -> Outcome {
    let range = |[stream, first, last]: [u64; 3]| Range { stream: StreamId(stream), first, last };
    step(BackupRequest::Read(
        snapshot_id,
        ShardId(shard),
        ranges.into_iter().map(range).collect(),
        bytes,
    ))
}

pub fn step(request: BackupRequest) -> Outcome {
    let then = Pending::new(|answer| match answer {
        AdminAnswer::PinnedSnapshot(snapshot_id, snapshot_bytes) => {
            reply(&json!({ "cut": snapshot_id, "image_bytes": snapshot_bytes }))
        }
        AdminAnswer::Bytes(pieces) => Ok(Step::Reply(pieces.concat())),
        AdminAnswer::Done => reply(&json!({})),
        _ => Err(mismatch()),
    });
    Ok(Step::Ask(AdminRequest::Backup(request), then))
}

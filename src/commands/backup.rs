//! The steps of `backup create`. Those that carry its contents answer with bare bytes.

use mortarmq_shards::backup::{Range, StreamId};
use mortarmq_shards::catalog::{AdminAnswer, AdminRequest};
use mortarmq_shards::cluster::BackupRequest;
use mortarmq_shards::model::ShardId;
use serde_json::json;

use super::query::mismatch;
use super::rejected::Outcome;
use super::replies::reply;
use crate::listener::Port;

pub fn read(snapshot_id: u64, shard: u16, ranges: Vec<[u64; 3]>, bytes: usize) -> BackupRequest {
    let range = |[stream, first, last]: [u64; 3]| Range { stream: StreamId(stream), first, last };
    BackupRequest::Read(snapshot_id, ShardId(shard), ranges.into_iter().map(range).collect(), bytes)
}

pub async fn step(port: &Port, request: BackupRequest) -> Outcome {
    match port.ask(AdminRequest::Backup(request)).await? {
        AdminAnswer::PinnedSnapshot(snapshot_id, snapshot_bytes) => {
            reply(&json!({ "cut": snapshot_id, "image_bytes": snapshot_bytes }))
        }
        AdminAnswer::Bytes(pieces) => Ok(pieces.concat()),
        AdminAnswer::Done => reply(&json!({})),
        _ => Err(mismatch()),
    }
}

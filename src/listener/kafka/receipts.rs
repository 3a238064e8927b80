//! The Produce requests that wait for their shards, which are answered in the order they came.

use std::collections::VecDeque;

use mortarmq_shards::messages::ToShard;
use mortarmq_shards::model::ShardId;
use mortarmq_shards::partition::publish::Outcome;

use super::codec::{Writer, partitions};
use super::fault::{self, Fault};
use super::produce::{BatchReceipt, Checked};
use crate::listener::session::Port;

/// No more is read from a connection that has this much in flight.
const REQUESTS_MAX: usize = 1024;
const BYTES_MAX: usize = 8 << 20;

struct PendingProduce {
    request: Checked,
    /// The shards that have not answered yet.
    shards: Vec<ShardId>,
    bytes: usize,
}

#[derive(Default)]
pub struct Receipts {
    pending: VecDeque<PendingProduce>,
    /// The memory that they take, here and in the shards.
    pub bytes: usize,
}

impl Receipts {
    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.pending.len() >= REQUESTS_MAX || self.bytes >= BYTES_MAX
    }

    pub fn send(&mut self, mut request: Checked, port: &Port) {
        let topics = request.topics.iter();
        let mut bytes = topics.map(|(name, all)| 256 + name.len() + 160 * all.len()).sum();
        let shards = request.by_shard.iter().map(|(shard, _)| *shard).collect();
        for (shard, requests) in std::mem::take(&mut request.by_shard) {
            bytes += requests.contents.capacity();
            port.tell_shard(shard, ToShard::Requests(requests));
        }
        self.bytes += bytes;
        self.pending.push_back(PendingProduce { request, shards, bytes });
    }

    pub fn receive(&mut self, shard: ShardId, outcomes: Vec<Outcome>) {
        let pending = self.pending.iter_mut().find(|pending| pending.shards.contains(&shard));
        let pending = pending.expect("a shard answers each request once");
        pending.shards.retain(|other| *other != shard);
        let all = pending.request.topics.iter_mut().flat_map(|(_, partitions)| partitions);
        let awaited = all.filter(
            |(_, receipt)| matches!(receipt, Ok(BatchReceipt::Awaited(by)) if *by == shard),
        );
        for ((_, receipt), outcome) in awaited.zip(outcomes) {
            *receipt = match outcome {
                Outcome::Appended { first, trimmed } => {
                    Ok(BatchReceipt::Stored(first as i64 - 1, trimmed as i64))
                }
                Outcome::Refused(error) => Err(Fault::of_partition(error)),
                other => unreachable!("{other:?} does not answer a batch"),
            };
        }
    }

    /// Ends every request whose turn has come. Returns whether one with `acks=0` has failed, which
    /// only closing the connection can tell the client.
    pub fn write_ready(&mut self, out: &mut Vec<u8>) -> bool {
        let mut has_unreported = false;
        while let Some(ready) = self.pending.pop_front_if(|pending| pending.shards.is_empty()) {
            self.bytes -= ready.bytes;
            if ready.request.is_answered {
                let mut w = ready.request.header.respond(std::mem::take(out));
                w.topics(ready.request.topics, write_receipt).throttle(1);
                *out = w.finish();
            } else {
                has_unreported |= partitions(&ready.request.topics).any(Result::is_err);
            }
        }
        has_unreported
    }
}

fn write_receipt(w: &mut Writer, receipt: fault::Outcome<BatchReceipt>) -> &mut Writer {
    let (offset, start, records) = match &receipt {
        Ok(BatchReceipt::Stored(offset, start)) => (*offset, *start, &[][..]),
        Ok(BatchReceipt::Awaited(_)) => unreachable!("every shard has answered"),
        Err(fault) => (-1, -1, &fault.records[..]),
    };
    w.code(&receipt).i64(offset).since(2, |w| w.i64(-1)).since(5, |w| w.i64(start));
    w.since(8, |w| w.structs(records, |w, at| w.i32(*at).nullable_string(None)).reason(&receipt))
}

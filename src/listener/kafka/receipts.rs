//! The Produce requests that wait for their shards, which are answered in the order they came.

use std::collections::VecDeque;

use mortarmq_shards::messages::ToShard;
use mortarmq_shards::model::ShardId;

use super::codec::ByName;
use super::fault::{Fault, Outcome};
use super::port::Port;
use super::produce::Checked;
use super::request::Header;

/// No more is read from a connection that has this much in flight.
const REQUESTS_MAX: usize = 1024;
const BYTES_MAX: usize = 8 << 20;

enum BatchReceipt {
    Awaited(ShardId),
    /// The first offset, and the partition's start.
    Stored(i64, i64),
}

struct PendingProduce {
    header: Header,
    is_answered: bool,
    topics: ByName<Outcome<BatchReceipt>>,
    /// The shards that have not answered yet.
    shards: Vec<ShardId>,
    bytes: usize,
}

#[derive(Default)]
pub struct Receipts {
    pending: VecDeque<PendingProduce>,
    bytes: usize,
}

/// A request with `acks=0` failed. Only closing the connection can tell the client.
pub struct Unreported;

impl Receipts {
    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.pending.len() >= REQUESTS_MAX || self.bytes >= BYTES_MAX
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn send(
        &mut self,
        header: Header,
        Checked { is_answered, topics, by_shard, .. }: Checked,
        port: &Port,
    ) {
        let awaited = |all: Vec<(i32, Outcome<ShardId>)>| {
            all.into_iter()
                .map(|(number, shard)| (number, shard.map(BatchReceipt::Awaited)))
                .collect()
        };
        let mut bytes = topics.iter().map(|(name, all)| 256 + name.len() + 160 * all.len()).sum();
        let topics = topics.into_iter().map(|(name, all)| (name, awaited(all))).collect();
        let shards = by_shard.iter().map(|(shard, _)| *shard).collect();
        for (shard, requests) in by_shard {
            bytes += requests.contents.len();
            port.tell_shard(shard, ToShard::Requests(requests));
        }
        self.bytes += bytes;
        self.pending.push_back(PendingProduce { header, is_answered, topics, shards, bytes });
    }

    pub fn receive(
        &mut self,
        shard: ShardId,
        outcomes: Vec<mortarmq_shards::partition::publish::Outcome>,
    ) {
        let pending = self.pending.iter_mut().find(|request| request.shards.contains(&shard));
        let pending = pending.expect("a shard answers each request once");
        pending.shards.retain(|other| *other != shard);
        let all = pending.topics.iter_mut().flat_map(|(_, partitions)| partitions);
        let awaited = all.filter(
            |(_, receipt)| matches!(receipt, Ok(BatchReceipt::Awaited(from)) if *from == shard),
        );
        for ((_, receipt), outcome) in awaited.zip(outcomes) {
            *receipt = match outcome {
                mortarmq_shards::partition::publish::Outcome::Appended { first, trimmed } => {
                    Ok(BatchReceipt::Stored(first as i64 - 1, trimmed as i64))
                }
                mortarmq_shards::partition::publish::Outcome::Refused(error) => {
                    Err(Fault::of_partition(error))
                }
                other => unreachable!("{other:?} does not answer a batch"),
            };
        }
    }

    pub fn write_ready(&mut self, out: &mut Vec<u8>) -> Result<(), Unreported> {
        while let Some(pending) = self.pending.pop_front_if(|request| request.shards.is_empty()) {
            self.bytes -= pending.bytes;
            if pending.is_answered {
                let mut w = pending.header.respond(std::mem::take(out));
                w.topics(pending.topics, |w, receipt| {
                    let (offset, start) = match receipt {
                        Ok(BatchReceipt::Stored(offset, start)) => (offset, start),
                        _ => (-1, -1),
                    };
                    let records = receipt.as_ref().err().map_or(&[][..], |fault| &fault.records);
                    w.code(&receipt)
                        .i64(offset)
                        .since(2, |w| w.i64(-1))
                        .since(5, |w| w.i64(start))
                        .since(8, |w| {
                            w.structs(records, |w, at| w.i32(*at).nullable_string(None))
                                .reason(&receipt)
                        })
                })
                .throttle(1);
                *out = w.finish();
            } else if pending
                .topics
                .iter()
                .flat_map(|(_, all)| all)
                .any(|(_, receipt)| receipt.is_err())
            {
                return Err(Unreported);
            }
        }
        Ok(())
    }
}

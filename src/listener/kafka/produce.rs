//! Checks a Produce request's batches, and groups them into one request for each shard.

use std::hash::{DefaultHasher, Hash, Hasher};

use futures_util::FutureExt;
use mortarmq_shards::catalog::{AdminRequest, Topic};
use mortarmq_shards::content::kafka::{MARKER, Producer, RecordBatch};
use mortarmq_shards::model::{Origin, RequestError, ShardId};
use mortarmq_shards::partition::publish::{Op, Publish, Requests};

use super::apis::message_max_bytes;
use super::codec::{ByName, ByTopic, Parsed, Reader, partitions};
use super::decompress::decompress;
use super::fault::{Code, Fault, Outcome};
use super::partitions::{check_leader, granted_topic, location};
use super::request::Header;
use crate::auth::Grant;
use crate::listener::session::Port;
use crate::listener::session::keys::{self, Sample};

/// An error names at most this many of a batch's records.
const NAMED_RECORDS_MAX: usize = 100;

pub struct Produce<'a> {
    header: Header,
    acks: i16,
    /// An error here applies to every partition of the request.
    validity: Outcome,
    topics: ByTopic<'a, &'a [u8]>,
}

/// A request whose batches are ready for their shards.
pub struct Checked {
    pub header: Header,
    pub is_answered: bool,
    /// An idempotent batch was refused that its producer will send again, and no shard knows of it.
    pub leaves_gap: bool,
    pub topics: ByName<Outcome<BatchReceipt>>,
    pub by_shard: Vec<(ShardId, Requests)>,
}

/// What has become of a partition's batch.
pub enum BatchReceipt {
    Awaited(ShardId),
    /// The first offset, and the partition's start.
    Stored(i64, i64),
}

impl<'a> Produce<'a> {
    pub fn read(header: Header, r: &mut Reader<'a>) -> Parsed<Self> {
        let is_transactional = r.since(3, Reader::nullable_string).flatten().is_some();
        let (acks, _timeout_ms, topics) = (r.i16(), r.i32(), r.topics(Reader::bytes));
        r.finish()?;
        let validity = match acks {
            _ if r.version < 3 => Err(Code::UnsupportedVersion.into()),
            _ if is_transactional => Err(Fault::transactional()),
            -1..=1 => Ok(()),
            _ => Err(Code::InvalidRequiredAcks.into()),
        };
        Ok(Self { header, acks, validity, topics })
    }

    /// As [`Produce::check`], unless that would have to wait.
    pub fn check_at_once(self, port: &Port) -> Option<Checked> {
        let is_quick = !partitions(&self.topics).any(|bytes| RecordBatch::is_compressed(bytes));
        is_quick.then(|| self.check(port, false).now_or_never())?
    }

    /// Without `may_ask`, the future stays pending for ever if a batch needs the controller.
    pub async fn check(self, port: &Port, may_ask: bool) -> Checked {
        let catalog = port.catalog().await;
        let mut checked = Checked {
            header: self.header,
            is_answered: self.acks != 0,
            leaves_gap: false,
            topics: Vec::new(),
            by_shard: Vec::new(),
        };
        let all_bytes = partitions(&self.topics).map(|bytes| bytes.len() + MARKER.len()).sum();
        for (name, partitions) in self.topics {
            let topic = granted_topic(port, &catalog, name, Grant::Publish);
            let topic = self.validity.clone().and(topic);
            let mut receipts = Vec::with_capacity(partitions.len());
            for (number, bytes) in partitions {
                let added = match &topic {
                    Ok(topic) => {
                        checked.add((topic, number), (bytes, all_bytes), port, may_ask).await
                    }
                    Err(fault) => Err(fault.clone()),
                };
                // A stopping node refuses every later batch too.
                checked.leaves_gap |= added.as_ref().is_err_and(|fault| {
                    fault.code.is_retried()
                        && !(fault.code == Code::NotLeaderOrFollower
                            && port.health.get().is_stopping)
                }) && RecordBatch::parse(bytes)
                    .is_ok_and(|batch| batch.producer().is_some());
                receipts.push((number, added));
            }
            checked.topics.push((name.to_owned(), receipts));
        }
        checked
    }
}

impl Checked {
    /// A batch's `bytes` come with the size of all in its request.
    async fn add(
        &mut self,
        (topic, number): (&Topic, i32),
        (bytes, all_bytes): (&[u8], usize),
        port: &Port,
        may_ask: bool,
    ) -> Outcome<BatchReceipt> {
        let (shard, partition) = location(&topic.route, number)?;
        // With acks=0 the producer would not hear of it, and the batch would be lost.
        if self.is_answered {
            check_leader(port, shard)?;
        }
        let (max_bytes, is_compacted) = (message_max_bytes(topic), topic.limits.cleanup.compacts());
        if bytes.len() > max_bytes {
            let reason = format!("the batch is over the topic's max.message.bytes of {max_bytes}");
            return Err(Code::MessageTooLarge.because(reason));
        }
        let batch = RecordBatch::parse(bytes)?;
        let (plain, permit) = decompress(port, batch).await?;
        let mut sample = Sample::default();
        let max_time_ms = batch.check_records(&plain, |key| sample.add(key))?;
        if is_compacted {
            let keyless =
                (0..).zip(batch.records(&plain)).filter(|(_, record)| record.key.is_none());
            let records: Vec<_> = keyless.map(|(at, _)| at).take(NAMED_RECORDS_MAX).collect();
            if !records.is_empty() {
                let fault = Code::InvalidRecord.because(RequestError::KeyMissing);
                return Err(Fault { records, ..fault });
            }
        }
        let keys = || batch.records(&plain).filter_map(|record| record.key);
        let mut checked = keys::check(topic, partition.number(), &sample, keys);
        if !may_ask && (checked.is_err() || !topic.stands_alone) {
            return std::future::pending().await;
        }
        let misplaced = loop {
            let decided = match checked {
                Ok(misplaced) => break misplaced,
                Err(event) => keys::decide_for_snapshot(port, &topic.route, event).await,
            };
            decided.map_err(Fault::of_partition)?;
            let catalog = port.catalog().await;
            let topic = granted_topic(port, &catalog, &topic.route.name, Grant::Publish)?;
            checked = keys::check(topic, partition.number(), &sample, keys);
        };
        drop((plain, permit));
        port.held_bytes.set(0);
        // From its first write, a dead-letter topic stands alone, and so outlives its source.
        if !topic.stands_alone {
            let keep = AdminRequest::KeepDlq(partition.topic());
            port.ask(keep).await.map_err(Fault::of_partition)?;
        }
        if batch.plain().is_none() {
            futures_lite::future::yield_now().await;
        }

        let at = self.by_shard.iter().position(|(other, _)| *other == shard).unwrap_or_else(|| {
            // Only the first shard is given room for all. It is often the only one.
            let contents = Vec::with_capacity(if self.by_shard.is_empty() { all_bytes } else { 0 });
            let empty = Requests { connection: port.id, ops: Vec::new(), contents };
            self.by_shard.push((shard, empty));
            self.by_shard.len() - 1
        });
        let Requests { ops, contents, .. } = &mut self.by_shard[at].1;
        let start = contents.len();
        batch.store(max_time_ms, contents);
        let (origin, content_bytes) =
            (batch.producer().map(origin).unwrap_or_default(), (contents.len() - start) as u32);
        ops.push(Op::Records(Publish { partition, origin, content_bytes }, misplaced));
        Ok(BatchReceipt::Awaited(shard))
    }
}

/// Maps a Kafka producer to an origin. The epoch is part of the id, since sequences restart with
/// each epoch. A producer that the shard does not know may start at any sequence, so only the retry
/// fence keeps a later batch from overtaking a refused first one.
fn origin(Producer { id, epoch, sequence }: Producer) -> Origin {
    let mut hasher = DefaultHasher::new();
    (id, epoch).hash(&mut hasher);
    Origin { producer: hasher.finish() | 1, seq: sequence as u64 }
}

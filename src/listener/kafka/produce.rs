//! Checks a Produce request's batches, and makes mail of them for their shards.

use std::hash::{DefaultHasher, Hash, Hasher};

use mortarmq_shards::content::kafka::{Producer, RecordBatch};
use mortarmq_shards::mail::{Op, Publish, Requests};
use mortarmq_shards::model::{Origin, Refusal, ShardId};

use super::apis::message_max_bytes;
use super::codec::{ByName, ByTopic, Parsed, Reader};
use super::fault::{Code, Fault, Outcome};
use super::port::{Found, Port};
use crate::auth::Grant;

/// A refusal names at most so many of a batch's records.
const NAMED_RECORDS_MAX: usize = 100;

pub struct Produce<'a> {
    acks: i16,
    /// Why every partition is refused, if so.
    verdict: Outcome,
    topics: ByTopic<'a, &'a [u8]>,
}

/// A request whose batches are ready for their shards.
pub struct Checked {
    pub is_answered: bool,
    /// An idempotent batch was refused that its producer will send again, and no shard knows of it.
    pub leaves_gap: bool,
    /// The shard that each partition's batch goes to.
    pub topics: ByName<Outcome<ShardId>>,
    pub mail: Vec<(ShardId, Requests)>,
}

impl<'a> Produce<'a> {
    pub fn read(r: &mut Reader<'a>) -> Parsed<Self> {
        let is_transactional = r.since(3, Reader::nullable_string).flatten().is_some();
        let (acks, _timeout_ms, topics) = (r.i16(), r.i32(), r.topics(Reader::bytes));
        r.finish()?;
        let verdict = match acks {
            _ if r.version < 3 => Err(Code::UnsupportedVersion.into()),
            _ if is_transactional => Err(Fault::transactional()),
            -1..=1 => Ok(()),
            _ => Err(Code::InvalidRequiredAcks.into()),
        };
        Ok(Self { acks, verdict, topics })
    }

    /// Whether [`Produce::check`] will end without waiting.
    pub fn is_quick(&self, port: &Port) -> bool {
        self.topics.iter().all(|(name, partitions)| {
            port.topics.get(name, port.now_ms.get()).is_some()
                && partitions.iter().all(|(_, bytes)| !RecordBatch::is_compressed(bytes))
        })
    }

    pub async fn check(self, port: &Port) -> Checked {
        let found = port.find(&self.topics).await;
        let mut checked = Checked {
            is_answered: self.acks != 0,
            leaves_gap: false,
            topics: Vec::new(),
            mail: Vec::new(),
        };
        for (name, partitions) in self.topics {
            let mut shards = Vec::with_capacity(partitions.len());
            for (number, bytes) in partitions {
                let added = match &self.verdict {
                    Ok(()) => checked.add((name, number), bytes, &found, port).await,
                    Err(fault) => Err(fault.clone()),
                };
                checked.leaves_gap |= added.as_ref().is_err_and(|fault| fault.code.is_retried())
                    && RecordBatch::parse(bytes).is_ok_and(|batch| batch.producer().is_some());
                shards.push((number, added));
            }
            checked.topics.push((name.to_owned(), shards));
        }
        checked
    }
}

impl Checked {
    async fn add(
        &mut self,
        (name, number): (&str, i32),
        bytes: &[u8],
        found: &Found<'_>,
        port: &Port,
    ) -> Outcome<ShardId> {
        let (shard, partition) = found.place(name, number, Grant::Publish)?;
        let topic = found.topic(name, Grant::Publish)?;
        let (max_bytes, is_compacted) = (message_max_bytes(topic), topic.limits.cleanup.compacts());
        if partition.topic().is_dlq() {
            return Err(Code::InvalidTopic.because("only the broker writes to a dead-letter topic"));
        } else if bytes.len() > max_bytes {
            let reason = format!("the batch is over the topic's max.message.bytes of {max_bytes}");
            return Err(Code::MessageTooLarge.because(reason));
        }
        let batch = RecordBatch::parse(bytes)?;
        let plain = batch.decompress().await?;
        let max_time_ms = batch.check_records(&plain)?;
        if is_compacted {
            let keyless = (0..).zip(batch.records(&plain)).filter(|(_, own)| own.key.is_none());
            let records: Vec<_> = keyless.map(|(at, _)| at).take(NAMED_RECORDS_MAX).collect();
            if !records.is_empty() {
                return Err(Fault { records, ..Code::InvalidRecord.because(Refusal::KeyMissing) });
            }
        }
        drop(plain);
        if batch.plain().is_none() {
            futures_lite::future::yield_now().await;
        }

        let at = self.mail.iter().position(|(own, _)| *own == shard).unwrap_or_else(|| {
            self.mail.push((
                shard,
                Requests { connection: port.id, ops: Vec::new(), contents: Vec::new() },
            ));
            self.mail.len() - 1
        });
        let Requests { ops, contents, .. } = &mut self.mail[at].1;
        let start = contents.len();
        batch.store(max_time_ms, contents);
        let (origin, content_bytes) =
            (batch.producer().map(origin).unwrap_or_default(), (contents.len() - start) as u32);
        ops.push(Op::Records(Publish { partition, origin, content_bytes }));
        Ok(shard)
    }
}

/// A producer that the shard does not know may start anywhere, so only its fence keeps a later batch
/// from overtaking a refused first one. Sequences start again with each epoch.
fn origin(Producer { id, epoch, sequence }: Producer) -> Origin {
    let mut hasher = DefaultHasher::new();
    (id, epoch).hash(&mut hasher);
    Origin { producer: hasher.finish() | 1, seq: sequence as u64 }
}

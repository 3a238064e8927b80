//! The values whose bytes on the wire are not simply those of their fields.

use bytes::Bytes;
use mortarmq_storage::layout;
use mortarmq_storage::record::{Batch, BatchHeader, PayloadWriter, batches};
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::content::message::Position;
use crate::messages::Run;
use crate::model::{Origin, PartitionId};

/// Each record goes with its time, which may have been turned into the wall clock's.
pub struct Batches(Vec<Batch>);

impl From<Vec<Batch>> for Batches {
    fn from(all: Vec<Batch>) -> Self {
        Self(all)
    }
}

impl From<Batches> for Vec<Batch> {
    fn from(all: Batches) -> Self {
        all.0
    }
}

impl Serialize for Batches {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(self.0.iter().map(|batch| (batch.record(), batch.header.appended_us)))
    }
}

fn batch<E: Error>(record: &Bytes) -> Result<Batch, E> {
    Ok(batches(record).next().ok_or_else(|| E::custom("no batch"))?.1)
}

impl<'de> Deserialize<'de> for Batches {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let timed = |(record, appended_us): (Bytes, u64)| {
            let mut decoded = batch::<D::Error>(&record)?;
            decoded.header.appended_us = appended_us;
            Ok(decoded)
        };
        Vec::deserialize(input)?.into_iter().map(timed).collect::<Result<_, _>>().map(Self)
    }
}

/// A run, with a batch of only its own messages. The one that it lies in can be far larger.
struct Excerpt {
    ownership_epoch: u64,
    first_delivery_id: u64,
    attempt: u16,
    value_bytes: u64,
    record: Bytes,
}

layout! {
    struct Excerpt { ownership_epoch: u64, first_delivery_id: u64, attempt: u16, value_bytes: u64, record: Bytes }
}

impl Serialize for Run {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let &Self {
            partition,
            ownership_epoch,
            first_delivery_id,
            attempt,
            count,
            value_bytes,
            ref batch,
            position,
        } = self;
        let (stream, first, mut payload) =
            (partition.stream(), position.sequence(batch), PayloadWriter::default());
        payload.batch(BatchHeader { stream, first, count, ..batch.header }, |body| {
            self.messages().fold(Origin::default(), |previous, message| {
                message.origin.encode(previous, body);
                message.content.encode(body);
                message.origin
            });
        });
        Excerpt {
            ownership_epoch,
            first_delivery_id,
            attempt,
            value_bytes,
            record: payload.finish(),
        }
        .serialize(out)
    }
}

impl<'de> Deserialize<'de> for Run {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let Excerpt { ownership_epoch, first_delivery_id, attempt, value_bytes, record } =
            Excerpt::deserialize(input)?;
        let (batch, position) = (batch::<D::Error>(&record)?, Position::default());
        let (partition, count) = (PartitionId(batch.header.stream.0), batch.header.count);
        Ok(Self {
            partition,
            ownership_epoch,
            first_delivery_id,
            attempt,
            count,
            value_bytes,
            batch,
            position,
        })
    }
}

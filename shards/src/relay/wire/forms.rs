//! The values whose bytes in mail are not simply those of their fields.

use std::collections::BTreeMap;

use bytes::Bytes;
use mortarmq_storage::layout;
use mortarmq_storage::record::{Batch, BatchHeader, PayloadWriter, batches};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::content::message::Position;
use crate::mail::Run;
use crate::model::{GroupId, GroupRules, Origin, PartitionId, TopicId, TopicLimits};
use crate::state::{Group, LaterLimits, LaterRules, Topic};

/// A value together with the part that its stored layout leaves for later.
pub struct Whole<T, Later>(T, Later);

impl<T: Serialize, Later: Serialize> Serialize for Whole<T, Later> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        (&self.0, &self.1).serialize(out)
    }
}

impl<'de, T: DeserializeOwned, Later: DeserializeOwned> Deserialize<'de> for Whole<T, Later> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Deserialize::deserialize(input).map(|(first, later)| Self(first, later))
    }
}

/// Names the whole form of a type, and of a map whose values have it as a field.
macro_rules! whole {
    ($one:ident, $map:ident, $type:ty, $later:ty, $key:ty, $holder:ident.$field:ident) => {
        pub type $one = Whole<$type, $later>;
        pub type $map = Whole<BTreeMap<$key, $holder>, Vec<$later>>;

        impl From<$type> for $one {
            fn from(first: $type) -> Self {
                Self(first, <$later>::of(&first))
            }
        }

        impl From<$one> for $type {
            fn from(Whole(first, later): $one) -> Self {
                later.with(first)
            }
        }

        impl From<BTreeMap<$key, $holder>> for $map {
            fn from(all: BTreeMap<$key, $holder>) -> Self {
                let later = all.values().map(|own| <$later>::of(&own.$field)).collect();
                Self(all, later)
            }
        }

        impl From<$map> for BTreeMap<$key, $holder> {
            fn from(Whole(mut all, later): $map) -> Self {
                all.values_mut()
                    .zip(later)
                    .for_each(|(own, later)| own.$field = later.with(own.$field));
                all
            }
        }
    };
}

whole!(WholeLimits, WholeTopics, TopicLimits, LaterLimits, TopicId, Topic.limits);
whole!(WholeRules, WholeGroups, GroupRules, LaterRules, GroupId, Group.rules);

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
        out.collect_seq(self.0.iter().map(|own| (own.record(), own.header.appended_us)))
    }
}

fn batch<E: Error>(record: &Bytes) -> Result<Batch, E> {
    Ok(batches(record).next().ok_or_else(|| E::custom("no batch"))?.1)
}

impl<'de> Deserialize<'de> for Batches {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let timed = |(record, appended_us): (Bytes, u64)| {
            let mut own = batch::<D::Error>(&record)?;
            own.header.appended_us = appended_us;
            Ok(own)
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

//! The bytes between nodes of the values that hold bodies of messages, each of which is copied
//! whole. A derive would go byte by byte.

use bytes::Bytes;
use mortarmq_storage::record::{self, Batch};
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serializer};

/// Reads a batch and checks its framing.
pub fn parse_batch<E: Error>(record: &Bytes) -> Result<Batch, E> {
    Ok(record::batches(record).next().ok_or_else(|| E::custom("no batch"))?.1)
}

/// For a `Vec<u8>`.
pub mod bulk {
    use super::{Bytes, Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(bytes: &[u8], out: S) -> Result<S::Ok, S::Error> {
        out.serialize_bytes(bytes)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<u8>, D::Error> {
        Bytes::deserialize(input).map(Vec::from)
    }
}

/// For a `Vec<Batch>`. Each goes with its time, which may have been turned into the wall clock's.
pub mod batches {
    use super::{Batch, Deserialize, Deserializer, Serializer, parse_batch};

    pub fn serialize<S: Serializer>(batches: &[Batch], out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(batches.iter().map(|batch| (batch.record(), batch.header.appended_us)))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Batch>, D::Error> {
        let timed = |(record, appended_us)| {
            let mut batch = parse_batch(&record)?;
            batch.header.appended_us = appended_us;
            Ok(batch)
        };
        Vec::deserialize(input)?.into_iter().map(timed).collect()
    }
}

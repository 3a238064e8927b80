//! The bytes of the parts of a shard's state that keep indexes. Those are built again on reading.

use std::collections::BTreeMap;

use mortarmq_storage::layout;
use roaring::RoaringTreemap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::model::{PartitionId, TopicId};
use crate::state::{Bucket, DedupIds, Layer, Layers, Purge, Receipt, Schedule, Slot, Stack};

layout! { struct Stack { new: Option<(Layer, u64)>, old: Option<Layer> } }
layout! { struct Purge { serial: u64, left: u64 } }
layout! {
    struct Bucket {
        topic: TopicId,
        slot: Slot,
        last: u64,
        drained: u64,
        cancelled: RoaringTreemap,
        bytes: u64,
    }
}

impl Serialize for Schedule {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        (self.buckets(), &self.purges).serialize(out)
    }
}

impl<'de> Deserialize<'de> for Schedule {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let (buckets, purges): (BTreeMap<_, _>, _) = Deserialize::deserialize(input)?;
        Ok(Self::new(buckets, purges))
    }
}

impl Serialize for DedupIds {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let lists = self.iter().map(|(partition, ids)| (partition, Vec::from_iter(ids)));
        Vec::from_iter(lists).serialize(out)
    }
}

impl<'de> Deserialize<'de> for DedupIds {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let mut all = Self::default();
        for (partition, ids) in Vec::<(PartitionId, Vec<(u64, Receipt)>)>::deserialize(input)? {
            for (at_ms, receipt) in ids {
                all.insert(partition, at_ms, receipt);
            }
        }
        Ok(all)
    }
}

impl Serialize for Layers {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        self.parts().serialize(out)
    }
}

impl<'de> Deserialize<'de> for Layers {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Deserialize::deserialize(input).map(|(stacks, last_id)| Self::new(stacks, last_id))
    }
}

//! What has been written to the compacted topic, to check it against a plain map.

use std::collections::BTreeMap;

use futures_lite::future::block_on;
use mortarmq_storage::Log;

use crate::content::kafka::as_native;
use crate::content::message::Messages;
use crate::model::PartitionId;
use crate::shard::ShardState;

/// A key and its value. An empty value deletes the key.
type Write = (u8, Vec<u8>);

/// The writes that have a receipt, by partition and sequence.
#[derive(Default)]
pub struct Writes(BTreeMap<(u16, u64), Write>);

fn fold<'a>(writes: impl Iterator<Item = &'a Write>) -> BTreeMap<u8, &'a [u8]> {
    let mut map: BTreeMap<_, _> = writes.map(|(key, value)| (*key, &value[..])).collect();
    map.retain(|_, value| !value.is_empty());
    map
}

impl Writes {
    pub fn stored(&mut self, partition: u16, sequence: u64, write: Write) {
        self.0.insert((partition, sequence), write);
    }

    /// Checks a replica that has no damage. Says whether nothing is left there to compact.
    pub fn check(&self, id: PartitionId, state: &ShardState, log: &Log) -> bool {
        let (mut found, mut next) = (BTreeMap::new(), 1);
        for piece in state.layers.pieces(id) {
            while let Some(from) = state.readable_from(piece.stream, next) {
                let batches =
                    block_on(log.read(piece.stream, from, 1 << 20)).expect("it was just read");
                next = batches.last().expect("it is retained").header.last() + 1;
                for message in
                    block_on(as_native(batches, from, usize::MAX)).iter().flat_map(Messages::of)
                {
                    let write = (message.content.key[0], message.content.value.to_vec());
                    found.extend((message.sequence >= from).then_some((message.sequence, write)));
                }
            }
        }
        let partition = &state.partitions[&id];
        let sent = self.0.range((id.number(), 0)..=(id.number(), partition.last));
        let mut sent: BTreeMap<_, _> =
            sent.map(|((_, sequence), write)| (*sequence, write)).collect();
        for (sequence, write) in &found {
            assert_eq!(
                *sent.entry(*sequence).or_insert(write),
                write,
                "another message is at {sequence}"
            );
        }
        assert_eq!(partition.trimmed, 0, "the start of a compacted partition moved");
        // The last write may have been stored and compacted away while its receipt was lost.
        if sent.len() as u64 == partition.last && partition.abandoned.is_empty() {
            assert_eq!(fold(found.values()), fold(sent.into_values()), "a key was lost or revived");
        }
        !state.is_compacted(id.topic()) || found.len() == fold(found.values()).len()
    }
}

//! What Kafka's clients have been told of their partition.

use std::collections::BTreeMap;

#[derive(Default)]
pub struct Streams {
    values: BTreeMap<u64, Vec<u8>>,
    sequences: BTreeMap<Vec<u8>, u64>,
    /// The highest offset whose commit was answered.
    pub committed: i64,
    /// The latest generation that a member was told of.
    pub generation: i32,
}

impl Streams {
    pub fn stored(&mut self, sequence: u64, value: &[u8]) {
        assert_eq!(
            self.values.entry(sequence).or_insert(value.to_vec()),
            value,
            "two records at {sequence}"
        );
        assert_eq!(
            *self.sequences.entry(value.to_vec()).or_insert(sequence),
            sequence,
            "a record is stored twice"
        );
    }
}

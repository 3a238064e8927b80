//! The bytes of dedup windows, which are stored as they lie in memory.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::producers::Producers;
use super::runs::RunStack;

impl Serialize for RunStack {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_bytes(&self.0)
    }
}

impl<'de> Deserialize<'de> for RunStack {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        bytes::Bytes::deserialize(input).map(|bytes| Self(bytes.into()))
    }
}

impl Serialize for Producers {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        self.windows().serialize(out)
    }
}

impl<'de> Deserialize<'de> for Producers {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Deserialize::deserialize(input).map(Self::new)
    }
}

#[cfg(test)]
mod tests {
    use crate::partition::dedup::window::DedupWindow;
    use crate::stored::{decode, encode};

    #[test]
    fn a_window_is_read_as_it_was_written() {
        for seed in 0..200 {
            let (mut rng, mut window) = (fastrand::Rng::with_seed(seed), DedupWindow::default());
            let (mut seq, mut sequence) = (0, 1);
            for _ in 0..rng.usize(1..80) {
                let steps = ([1, 3, 900, 1 << 40][rng.usize(..4)], [1, 2, 70_000][rng.usize(..3)]);
                for _ in 0..[1, 2, 300][rng.usize(..3)] {
                    window.push(seq, sequence);
                    (seq, sequence) = (seq + steps.0, sequence + steps.1);
                }
            }
            assert_eq!(decode(&encode(&window)).as_ref(), Some(&window), "seed {seed}");
            window.shorten(2);
            assert_eq!(decode(&encode(&window)), Some(window), "seed {seed}");
        }
    }
}

//! The bytes of a dedup window.
//!
//! Level 1 lists its messages as strides, of which there is at least one. From level 2, an empty list
//! is followed by the window as it lies in memory, which is several times smaller and quicker.

use std::num::NonZeroU64;

use bytes::Bytes;
use mortarmq_storage::layout;
use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::state::{DedupWindow, Producers, Run, RunStack};

/// Evenly spaced seqs that are stored at evenly spaced sequences.
struct Stride {
    seq: u64,
    sequence: u64,
    seq_step: u32,
    sequence_step: u16,
    count: u16,
}

struct Compact {
    newest: (u64, u64),
    open: Run,
    closed: Bytes,
    dropped: bool,
    rest_from: Option<NonZeroU64>,
    written_ms: u64,
}

layout! { struct Stride { seq: u64, sequence: u64, seq_step: u32, sequence_step: u16, count: u16 } }
layout! { struct Run { seq_step: u64, sequence_step: u64, count: u64 } }
layout! {
    struct Compact {
        newest: (u64, u64),
        open: Run,
        closed: Bytes,
        dropped: bool,
        rest_from: Option<NonZeroU64>,
        written_ms: u64,
    }
}

/// The strides of a window, and whether it has dropped a seq.
fn strides(window: &DedupWindow) -> (Vec<Stride>, bool) {
    let single =
        |(seq, sequence)| Stride { seq, sequence, seq_step: 1, sequence_step: 1, count: 1 };
    let contents = window.contents();
    let (mut at, mut strides) = (contents.oldest, vec![single(contents.oldest)]);
    for Run { seq_step, sequence_step, count: mut left } in contents.runs {
        let steps = u32::try_from(seq_step).ok().zip(u16::try_from(sequence_step).ok());
        while left > 0 {
            let last = strides.last_mut().expect("there is a first stride");
            let fits = |own: &_| last.count == 1 || *own == (last.seq_step, last.sequence_step);
            let steps = steps.filter(fits);
            let taken = if steps.is_some() { left } else { 1 };
            (at, left) = ((at.0 + taken * seq_step, at.1 + taken * sequence_step), left - taken);
            match steps {
                Some((seq_step, sequence_step)) => {
                    *last = Stride {
                        seq_step,
                        sequence_step,
                        count: last.count + taken as u16,
                        ..*last
                    };
                }
                None => strides.push(single(at)),
            }
        }
    }
    (strides, contents.dropped)
}

/// The memory that the first release counts for a window. It trusts the stored sum of these.
pub fn level_1_weight(window: &DedupWindow) -> u64 {
    192 + 36 * strides(window).0.len() as u64
}

impl Serialize for DedupWindow {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let &Self { newest, open, ref closed, dropped, rest_from, is_compact, written_ms } = self;
        if is_compact {
            let closed = Bytes::copy_from_slice(&closed.0);
            let compact = Compact { newest, open, closed, dropped, rest_from, written_ms };
            return (Vec::<Stride>::new(), compact).serialize(out);
        }
        let (strides, dropped) = strides(self);
        let count: u32 = strides.iter().map(|stride| u32::from(stride.count)).sum();
        (strides, (count, dropped, written_ms)).serialize(out)
    }
}

struct EitherForm;

impl<'de> Visitor<'de> for EitherForm {
    type Value = DedupWindow;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a dedup window")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut input: A) -> Result<DedupWindow, A::Error> {
        let short = || A::Error::custom("a dedup window is cut short");
        let strides: Vec<Stride> = input.next_element()?.ok_or_else(short)?;
        if strides.is_empty() {
            let Compact { newest, open, closed, dropped, rest_from, written_ms } =
                input.next_element()?.ok_or_else(short)?;
            let (closed, is_compact) = (RunStack(closed.into()), true);
            return Ok(DedupWindow {
                newest,
                open,
                closed,
                dropped,
                rest_from,
                is_compact,
                written_ms,
            });
        }
        let (_, dropped, written_ms): (u32, _, _) = input.next_element()?.ok_or_else(short)?;
        let mut window = DedupWindow { dropped, written_ms, ..DedupWindow::default() };
        for Stride { seq, sequence, seq_step, sequence_step, count } in strides {
            for at in 0..u64::from(count) {
                window
                    .push(seq + at * u64::from(seq_step), sequence + at * u64::from(sequence_step));
            }
        }
        Ok(window)
    }
}

impl<'de> Deserialize<'de> for DedupWindow {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_tuple(2, EitherForm)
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
    use super::*;
    use crate::stored::{decode, encode};

    #[test]
    fn a_window_survives_either_form() {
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

//! Dedup windows. Format 1 lists a window's messages as strides, of which there is at least one. In
//! format 2 an empty list is followed by the window as it lies in memory.

use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::partition::dedup::DedupWindow;

/// Evenly spaced seqs that are stored at evenly spaced sequences.
#[derive(Deserialize)]
struct Stride {
    seq: u64,
    sequence: u64,
    seq_step: u32,
    sequence_step: u16,
    count: u16,
}

struct Window(DedupWindow);

#[derive(Deserialize)]
pub struct Producers(Vec<(u64, Window)>);

impl From<Producers> for crate::partition::dedup::Producers {
    fn from(Producers(windows): Producers) -> Self {
        Self::new(windows.into_iter().map(|(producer, window)| (producer, window.0)).collect())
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
            return input.next_element()?.ok_or_else(short);
        }
        let (_count, dropped, written_ms): (u32, _, _) = input.next_element()?.ok_or_else(short)?;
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

impl<'de> Deserialize<'de> for Window {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_tuple(2, EitherForm).map(Self)
    }
}

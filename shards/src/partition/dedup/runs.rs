//! The steps between a producer's messages in a partition, packed into two or three bytes each.

use mortarmq_storage::layout;
use mortarmq_storage::record::varint_bytes;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A run of `count` equal steps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StepRun {
    pub seq_step: u64,
    pub sequence_step: u64,
    pub count: u64,
}

layout! { struct StepRun { seq_step: u64, sequence_step: u64, count: u64 } }

impl StepRun {
    /// What is stored of it, in the order in which that is read. A count of 1 is left out.
    #[inline]
    fn numbers(self) -> impl DoubleEndedIterator<Item = u64> {
        let many = self.count > 1;
        let first = self.sequence_step << 1 | u64::from(many);
        [first, self.seq_step, self.count].into_iter().take(2 + usize::from(many))
    }

    fn bytes(self) -> usize {
        self.numbers().map(varint_bytes).sum()
    }
}

/// Runs as LEB128 that is written backwards, so that it is read from the newest end.
#[derive(Clone, Debug, Default)]
pub struct RunStack(Vec<u8>);

impl RunStack {
    #[inline]
    pub fn capacity(&self) -> usize {
        self.0.capacity()
    }

    #[inline]
    pub fn has_room(&self, run: StepRun) -> bool {
        let room = self.0.capacity() - self.0.len();
        room >= 30 || room >= run.bytes()
    }

    #[inline]
    pub fn push(&mut self, run: StepRun) {
        if run.count == 1 && (run.seq_step | run.sequence_step << 1) < 0x80 {
            return self.0.extend([run.seq_step as u8, (run.sequence_step << 1) as u8]);
        }
        for number in run.numbers().rev() {
            let top = varint_bytes(number) - 1;
            self.0.push((number >> (7 * top)) as u8);
            (0..top).rev().for_each(|at| self.0.push((number >> (7 * at)) as u8 | 0x80));
        }
    }

    pub fn newest_first(&self) -> impl Iterator<Item = StepRun> {
        let mut rest = &self.0[..];
        std::iter::from_fn(move || pop(&mut rest))
    }

    /// Discards the newest run that `keep` rejects, and all older ones. Says whether there was one.
    pub fn keep_newest(&mut self, mut keep: impl FnMut(StepRun) -> bool) -> bool {
        let (mut rest, mut discarded) = (&self.0[..], self.0.len());
        while pop(&mut rest).is_some_and(&mut keep) {
            discarded = rest.len();
        }
        self.0.drain(..discarded);
        discarded > 0
    }

    /// Makes room for this run, and for as much again as it holds.
    pub fn leave_room(&mut self, next: StepRun) {
        self.0.reserve_exact((self.0.len() + next.bytes()).next_multiple_of(8));
    }

    pub fn shrink(&mut self) {
        self.0.shrink_to(self.0.len().next_multiple_of(8));
    }
}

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

#[inline]
fn pop(rest: &mut &[u8]) -> Option<StepRun> {
    let mut number = || {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let byte = *rest.split_off_last()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                break;
            }
        }
        Some(number)
    };
    let (first, seq_step) = (number()?, number()?);
    let count = if first & 1 == 1 { number()? } else { 1 };
    Some(StepRun { seq_step, sequence_step: first >> 1, count })
}

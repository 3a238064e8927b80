//! The input of one connection that has been received but not yet parsed.
//!
//! Reads go into the executor's scratch buffer and are parsed there. Only what is left over is kept
//! here, so an idle connection holds no memory.

use super::budget::{READ_BYTES, shrink};

/// The size of the scratch buffer: one read, after an unfinished frame that is cheaper to copy than
/// the read would be.
pub const SCRATCH_BYTES: usize = READ_BYTES + READ_BYTES / 3;

#[derive(Default)]
pub struct ReadBuffer {
    kept: Vec<u8>,
    /// Received by the transport, which has not passed them on yet.
    withheld_bytes: usize,
    ended: bool,
}

impl ReadBuffer {
    /// Copies the kept bytes to the start of `scratch` if they are few, and returns how many.
    pub fn prefill(&self, scratch: &mut [u8]) -> usize {
        let fits = self.kept.len() <= scratch.len() - READ_BYTES;
        let bytes = if fits { self.kept.len() } else { 0 };
        scratch[..bytes].copy_from_slice(&self.kept[..bytes]);
        bytes
    }

    /// Takes the `prefilled` bytes and what was read after them. `parse` is given all the unparsed
    /// input, and returns how much of it was used.
    #[inline]
    pub fn receive(&mut self, bytes: &[u8], prefilled: usize, parse: impl FnOnce(&[u8]) -> usize) {
        debug_assert!(prefilled == 0 || prefilled == self.kept.len());
        self.ended = bytes.len() == prefilled;
        if prefilled == self.kept.len() {
            let used = parse(bytes);
            self.kept.clear();
            self.kept.extend_from_slice(&bytes[used..]);
        } else {
            self.kept.extend_from_slice(bytes);
            self.resume(parse);
        }
    }

    /// Gives the kept bytes to `parse` again.
    pub fn resume(&mut self, parse: impl FnOnce(&[u8]) -> usize) {
        self.kept.drain(..parse(&self.kept));
    }

    /// Records how much the transport holds back, and returns whether that has changed.
    pub fn set_withheld(&mut self, bytes: usize) -> bool {
        std::mem::replace(&mut self.withheld_bytes, bytes) != bytes
    }

    /// Whether there is nothing to parse. Withheld bytes cannot be parsed yet.
    pub fn is_empty(&self) -> bool {
        self.kept.is_empty()
    }

    /// Whether the client has closed its side.
    pub fn has_ended(&self) -> bool {
        self.ended
    }

    pub fn unparsed_bytes(&self) -> usize {
        self.kept.len() + self.withheld_bytes
    }

    /// Frees spare capacity, and returns the memory that is still held.
    pub fn shrink(&mut self) -> usize {
        shrink(&mut self.kept) + self.withheld_bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_of_any_size_is_continued_by_the_next_read() {
        for start_bytes in [1, READ_BYTES / 3, READ_BYTES / 3 + 1, READ_BYTES] {
            let (mut buffer, mut scratch) = (ReadBuffer::default(), vec![2; SCRATCH_BYTES]);
            buffer.receive(&vec![1; start_bytes], 0, |_| 0);
            let prefilled = buffer.prefill(&mut scratch);
            buffer.receive(&scratch[..prefilled + 1], prefilled, |input| {
                assert_eq!(input, [vec![1; start_bytes], vec![2]].concat());
                input.len()
            });
            assert!(buffer.is_empty() && !buffer.has_ended() && buffer.shrink() <= 1024);
        }
    }

    #[test]
    fn a_read_that_adds_nothing_is_the_end() {
        let mut buffer = ReadBuffer::default();
        buffer.receive(b"ab", 0, |_| 0);
        buffer.receive(b"ab", 2, |_| 0);
        assert!(buffer.has_ended() && buffer.unparsed_bytes() == 2);
    }
}

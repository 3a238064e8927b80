//! One connection's bytes on their way in and out. An idle connection holds no memory here.

use super::budget::READ_BYTES;

/// The size of the scratch buffer: one read, after an unfinished frame that is cheaper to copy than
/// the read would be.
pub const SCRATCH_BYTES: usize = READ_BYTES + READ_BYTES / 3;
/// A buffer that is in use keeps its capacity, up to this much.
const SPARE_MAX_BYTES: usize = 4 * READ_BYTES;

/// The input that has been received but not yet parsed. Reads go into the executor's scratch buffer
/// and are parsed there, so only what is left over is kept here.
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
    pub fn receive(
        &mut self,
        mut bytes: &[u8],
        prefilled: usize,
        mut parse: impl FnMut(&[u8]) -> usize,
    ) {
        debug_assert!(prefilled == 0 || prefilled == self.kept.len());
        self.ended = bytes.len() == prefilled;
        if prefilled < self.kept.len() {
            // Only what completes the kept frame is copied, if that frame can then be used.
            let lacking = frame_bytes(&self.kept).saturating_sub(self.kept.len()).min(bytes.len());
            self.keep(bytes.split_off(..lacking).unwrap_or_default());
            self.resume(&mut parse);
            if bytes.is_empty() {
                return;
            } else if !self.kept.is_empty() {
                self.keep(bytes);
                return self.resume(parse);
            }
        }
        let used = parse(bytes);
        self.kept.clear();
        self.keep(&bytes[used..]);
    }

    /// Once a good part of a frame has come, it makes room for all, so that nothing moves again.
    #[inline]
    fn keep(&mut self, bytes: &[u8]) {
        let all = if self.kept.is_empty() { bytes } else { &self.kept };
        let frame_bytes = frame_bytes(all).min(SPARE_MAX_BYTES);
        if self.kept.len() + bytes.len() > SCRATCH_BYTES - READ_BYTES {
            self.kept.reserve_exact(frame_bytes.saturating_sub(self.kept.len()));
        }
        self.kept.extend_from_slice(bytes);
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

    /// The length that the next frame begins with.
    pub fn announced_bytes(&self) -> Option<usize> {
        announced_bytes(&self.kept)
    }

    pub fn unparsed_bytes(&self) -> usize {
        self.kept.len() + self.withheld_bytes
    }

    /// Frees spare capacity, and returns the memory that is still held.
    pub fn shrink(&mut self) -> usize {
        shrink(&mut self.kept) + self.withheld_bytes
    }
}

fn announced_bytes(input: &[u8]) -> Option<usize> {
    Some(u32::from_be_bytes(*input.first_chunk()?) as usize)
}

/// The size of the first frame with its length, or 0 if that is not known.
fn frame_bytes(input: &[u8]) -> usize {
    announced_bytes(input).map_or(0, |bytes| size_of::<u32>() + bytes)
}

/// The output that has not been written to the socket yet.
#[derive(Debug, Default)]
pub struct WriteBuffer {
    bytes: Vec<u8>,
    /// How many at the front have been written already.
    sent: usize,
}

impl WriteBuffer {
    /// The vector to encode onto. What it already holds must be left alone.
    #[inline]
    pub fn end(&mut self) -> &mut Vec<u8> {
        &mut self.bytes
    }

    /// Adds bytes that are encoded already, without a copy if they are the only ones.
    pub fn append(&mut self, bytes: Vec<u8>) {
        if self.bytes.is_empty() { self.bytes = bytes } else { self.bytes.extend(bytes) }
    }

    #[inline]
    pub fn unsent(&self) -> &[u8] {
        &self.bytes[self.sent..]
    }

    pub fn mark_sent(&mut self, bytes: usize) {
        assert!(bytes <= self.unsent().len(), "more was written than was offered");
        self.sent += bytes;
        // Moving the rest forward after every short write would take quadratic time.
        if self.sent >= self.bytes.len() / 2 {
            self.bytes.drain(..std::mem::take(&mut self.sent));
        }
    }

    /// Frees spare capacity, and returns the memory that is still held.
    pub fn shrink(&mut self) -> usize {
        shrink(&mut self.bytes)
    }
}

/// Frees a buffer's spare capacity, if it is empty or very large. Returns the capacity that is
/// left.
fn shrink(buffer: &mut Vec<u8>) -> usize {
    if buffer.capacity() > 2 * buffer.len() + 1024
        && (buffer.is_empty() || buffer.capacity() > SPARE_MAX_BYTES)
    {
        *buffer = buffer.to_vec();
    }
    buffer.capacity()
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
    fn frames_come_whole_and_in_order_however_they_are_cut_and_held_up() {
        for mut random in (0..20).map(fastrand::Rng::with_seed) {
            let frame = |number: u8| {
                let bytes = [1, 5000, READ_BYTES / 2, 3 * READ_BYTES][random.usize(..4)];
                [&(bytes as u32).to_be_bytes()[..], &vec![number; bytes]].concat()
            };
            let (sent, mut parsed) = ((0..20).flat_map(frame).collect::<Vec<_>>(), Vec::new());
            let mut parse = |input: &[u8], most: usize| {
                let (mut rest, before) = (input, parsed.len());
                let next = || rest.split_off(..frame_bytes(rest).max(1));
                std::iter::from_fn(next).take(most).for_each(|it| parsed.extend_from_slice(it));
                parsed.len() - before
            };
            let (mut buffer, mut scratch, mut rest) =
                (ReadBuffer::default(), vec![0; SCRATCH_BYTES], &sent[..]);
            while let Some(read) = rest
                .split_off(..rest.len().min(random.usize(1..READ_BYTES)))
                .filter(|read| !read.is_empty())
            {
                let (kept, most) = (buffer.prefill(&mut scratch), random.usize(..3));
                scratch[kept..kept + read.len()].copy_from_slice(read);
                buffer.receive(&scratch[..kept + read.len()], kept, |input| parse(input, most));
            }
            buffer.resume(|input| parse(input, usize::MAX));
            assert!(parsed == sent && buffer.is_empty());
        }
    }

    #[test]
    fn a_read_that_adds_nothing_is_the_end() {
        let mut buffer = ReadBuffer::default();
        buffer.receive(b"ab", 0, |_| 0);
        buffer.receive(b"ab", 2, |_| 0);
        assert!(buffer.has_ended() && buffer.unparsed_bytes() == 2);
    }

    #[test]
    fn short_writes_lose_nothing_and_leave_no_memory() {
        let (mut buffer, mut written) = (WriteBuffer::default(), Vec::<u8>::new());
        let all: Vec<u8> = (0..=255).cycle().take(7000).collect();
        buffer.end().extend(&all);
        while let Some(piece) = buffer.unsent().get(..7) {
            written.extend(piece);
            buffer.mark_sent(7);
        }
        assert_eq!((written, buffer.shrink()), (all, 0));
    }
}

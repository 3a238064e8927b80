//! The output of one connection that has not been written to its socket yet.

use super::budget::shrink;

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

#[cfg(test)]
mod tests {
    use super::*;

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

//! The responses that wait for a connection's socket.
//!
//! Stored batches are sent from where they lie, with no copy. But each keeps a whole log entry in
//! memory, which nobody is charged for. So what a slow reader has left is copied after a moment.

use std::collections::VecDeque;
use std::io::IoSlice;

use bytes::{Buf, Bytes};

use super::codec::Response;
use crate::listener::session::WriteBuffer;

const LENT_MS: u64 = 50;
/// The most that Linux takes in one call.
const PIECES_MAX: usize = 1024;

#[derive(Default)]
pub struct Output {
    /// These go before `buffer`.
    pieces: VecDeque<Bytes>,
    piece_bytes: usize,
    /// When those are copied.
    pub due_ms: Option<u64>,
    buffer: WriteBuffer,
}

impl Output {
    /// As [`WriteBuffer::end`].
    pub fn end(&mut self) -> &mut Vec<u8> {
        self.buffer.end()
    }

    pub fn append(&mut self, Response { bytes, lent }: Response, now_ms: u64) {
        if lent.is_empty() {
            return self.buffer.append(bytes);
        }
        let (before, bytes, mut from) = (std::mem::take(&mut self.buffer), Bytes::from(bytes), 0);
        self.push(Bytes::copy_from_slice(before.unsent()));
        for (at, batch) in lent {
            self.push(bytes.slice(std::mem::replace(&mut from, at)..at));
            self.push(batch);
        }
        self.push(bytes.slice(from..));
        self.due_ms.get_or_insert(now_ms + LENT_MS);
    }

    fn push(&mut self, piece: Bytes) {
        self.piece_bytes += piece.len();
        self.pieces.extend(Some(piece).filter(|piece| !piece.is_empty()));
    }

    pub fn len(&self) -> usize {
        self.piece_bytes + self.buffer.unsent().len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn first_piece(&self) -> &[u8] {
        self.pieces.front().map_or(self.buffer.unsent(), |piece| piece)
    }

    pub fn pieces(&self) -> Vec<IoSlice<'_>> {
        self.pieces.iter().take(PIECES_MAX).map(|piece| IoSlice::new(piece)).collect()
    }

    pub fn mark_sent(&mut self, mut bytes: usize) {
        self.piece_bytes = self.piece_bytes.saturating_sub(bytes);
        while let Some(sent) = self.pieces.pop_front_if(|piece| piece.len() <= bytes) {
            bytes -= sent.len();
        }
        match self.pieces.front_mut() {
            Some(piece) => piece.advance(bytes),
            None => {
                (self.pieces, self.due_ms) = Default::default();
                self.buffer.mark_sent(bytes);
            }
        }
    }

    /// Frees spare capacity, gives back what has been lent for too long, and returns the memory that
    /// is still held.
    pub fn shrink(&mut self, now_ms: u64) -> usize {
        if self.due_ms.is_some_and(|due_ms| due_ms <= now_ms) {
            let (all, mut bytes) = (std::mem::take(self), Vec::new());
            bytes.reserve_exact(all.len());
            all.pieces.iter().for_each(|piece| bytes.extend_from_slice(piece));
            bytes.extend_from_slice(all.buffer.unsent());
            self.buffer.append(bytes);
        }
        self.piece_bytes + self.buffer.shrink()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lent_bytes_keep_their_place_and_are_given_back_in_time() {
        let stored = Bytes::from(b"lent".to_vec());
        for (step, copied_at) in itertools::iproduct!(1..6, 0..20) {
            let (mut output, mut sent) = (Output::default(), Vec::new());
            output.end().extend(b"a ");
            let lent = vec![(1, stored.clone()), (3, stored.clone())];
            output.append(Response { bytes: b"<><>".to_vec(), lent }, 0);
            output.end().extend(b" z");
            for turn in 0..20 {
                output.shrink(if turn == copied_at { LENT_MS } else { 0 });
                assert!(turn < copied_at || stored.is_unique());
                let offered = match output.pieces() {
                    none if none.is_empty() => output.first_piece().to_vec(),
                    pieces => pieces.iter().flat_map(|piece| piece.to_vec()).collect(),
                };
                sent.extend_from_slice(&offered[..step.min(offered.len())]);
                output.mark_sent(step.min(offered.len()));
            }
            assert_eq!((&sent[..], output.len()), (&b"a <lent><lent> z"[..], 0));
        }
    }
}

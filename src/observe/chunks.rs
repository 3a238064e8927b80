//! Long answers, written in chunks so that no step copies all that came before it.

use std::io;

use bytes::Bytes;

const CHUNK_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct ChunkedText {
    full: Vec<Bytes>,
    full_bytes: usize,
    open: Vec<u8>,
}

impl ChunkedText {
    pub fn push(&mut self, bytes: &[u8]) {
        if self.open.len() + bytes.len() > CHUNK_BYTES && !self.open.is_empty() {
            self.full_bytes += self.open.len();
            let next = Vec::with_capacity(CHUNK_BYTES);
            self.full.push(std::mem::replace(&mut self.open, next).into());
        }
        self.open.extend_from_slice(bytes);
    }

    pub fn len(&self) -> usize {
        self.full_bytes + self.open.len()
    }

    pub fn into_chunks(mut self) -> Vec<Bytes> {
        self.full.extend((!self.open.is_empty()).then(|| self.open.into()));
        self.full
    }

    pub async fn into_vec(self) -> Vec<u8> {
        let mut whole = Vec::with_capacity(self.len());
        for chunk in self.into_chunks() {
            whole.extend_from_slice(&chunk);
            glommio::yield_if_needed().await;
        }
        whole
    }
}

impl io::Write for ChunkedText {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.push(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

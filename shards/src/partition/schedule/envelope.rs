//! How a scheduled message is stored in a bucket.
//!
//! It is a message with no key, whose value is the content that will join the partition, and whose
//! headers are `partition:u16 due_ms:u64 idempotent:u8 serial`, where `serial` is a `u64` less its
//! high bytes that are zero. It carries its producer's origin in its first bucket, and no origin in
//! later ones.

use crate::content::message::{Content, Message};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Delayed<'a> {
    pub partition: u16,
    /// When it is due, by the shard's clock.
    pub due_ms: u64,
    pub is_idempotent: bool,
    /// The serial of the shard's last command when the message was scheduled.
    pub serial: u64,
    /// From [`Content::encode`].
    pub content: &'a [u8],
}

impl<'a> Delayed<'a> {
    #[inline]
    pub fn encode(&self, out: &mut Vec<u8>) {
        let mut headers = [self.is_idempotent.into(); 19];
        headers[..2].copy_from_slice(&self.partition.to_le_bytes());
        headers[2..10].copy_from_slice(&self.due_ms.to_le_bytes());
        headers[11..].copy_from_slice(&self.serial.to_le_bytes());
        let length = headers.len() - self.serial.leading_zeros() as usize / 8;
        Content::new(&[], &headers[..length], self.content).encode(out);
    }

    #[inline]
    pub fn of(message: &Message<'a>) -> Option<Self> {
        let (partition, rest) = message.content.headers.split_first_chunk()?;
        let (due_ms, rest) = rest.split_first_chunk()?;
        let (idempotent, serial) = rest.split_first()?;
        Some(Self {
            partition: u16::from_le_bytes(*partition),
            due_ms: u64::from_le_bytes(*due_ms),
            is_idempotent: *idempotent == 1,
            serial: serial.iter().rfold(0, |high, byte| high << 8 | u64::from(*byte)),
            content: message.content.value,
        })
    }

    /// What was published.
    #[inline]
    pub fn open(&self) -> Content<'a> {
        Content::take(&mut &*self.content).unwrap_or_default()
    }
}

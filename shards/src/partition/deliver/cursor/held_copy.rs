//! A copy of a message that waits for its key, so that its batch is not read again for it.

use mortarmq_storage::record::{Batch, BatchHeader, PayloadWriter, StreamId, batches};

use crate::content::message::{Message, put_messages};

/// The most that the stored form adds to a message's key, headers and value.
const FRAMING_BYTES: usize = 32;

#[derive(Debug)]
pub struct HeldCopy {
    appended_us: u64,
    /// As the first message of a batch.
    stored: Box<[u8]>,
}

impl HeldCopy {
    pub fn new(message: &Message<'_>, appended_us: u64) -> Self {
        let mut stored = Vec::with_capacity(most_bytes(message));
        put_messages(&mut stored, std::iter::once(*message));
        Self { appended_us, stored: stored.into() }
    }

    /// No less than what [`HeldCopy::bytes`] would say of a copy of this message.
    pub fn bytes_for(message: &Message<'_>) -> u64 {
        allocated(most_bytes(message))
    }

    pub fn bytes(&self) -> u64 {
        allocated(self.stored.len())
    }

    /// A batch of this message alone.
    pub fn batch(&self, stream: StreamId, sequence: u64) -> Batch {
        let header =
            BatchHeader { stream, first: sequence, count: 1, appended_us: self.appended_us };
        let mut payload = PayloadWriter::default();
        payload.reserve(PayloadWriter::OVERHEAD_BYTES + self.stored.len());
        payload.batch(header, |out| out.extend_from_slice(&self.stored));
        batches(&payload.finish()).next().expect("a batch was just written").1
    }
}

fn most_bytes(Message { content, .. }: &Message<'_>) -> usize {
    FRAMING_BYTES
        + content.key.len()
        + content.headers.len()
        + content.value.len()
        + content.extension.len()
}

/// The allocator rounds a size up.
fn allocated(bytes: usize) -> u64 {
    (bytes + bytes / 8) as u64
}

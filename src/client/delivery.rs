//! One message in the application's hands.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::acks::AckAction;
use super::consumer_state::{ConsumerShared, Received};
use crate::protocol::{Headers, MAX_DETAIL_BYTES};

/// A message that is leased to this consumer until it is settled.
///
/// Dropping it gives it back at no cost in attempts, unless the thread is panicking.
#[derive(Debug)]
#[must_use = "a delivery that is dropped comes again"]
pub struct Delivery {
    received: Received,
    shared: Option<Arc<ConsumerShared>>,
    detail: Option<Box<str>>,
}

impl Delivery {
    pub(super) fn new(received: Received, shared: Arc<ConsumerShared>) -> Self {
        Self { received, shared: Some(shared), detail: None }
    }

    fn value_range(&self) -> std::ops::Range<usize> {
        let start = usize::from(self.received.key_bytes) + 4;
        start..start + self.received.value_bytes as usize
    }

    /// The message's value.
    pub fn value(&self) -> &[u8] {
        &self.received.bytes[self.value_range()]
    }

    /// Its key, which may be empty.
    pub fn key(&self) -> &[u8] {
        &self.received.bytes[..self.received.key_bytes.into()]
    }

    /// Its headers.
    pub fn headers(&self) -> Headers<'_> {
        let block = self.received.bytes.get(self.value_range().end + 2..).unwrap_or_default();
        Headers::parse(block).unwrap_or_default()
    }

    /// Its partition.
    pub fn partition(&self) -> u16 {
        self.received.reference.partition
    }

    /// Its position in the partition.
    pub fn sequence(&self) -> u64 {
        self.received.reference.sequence
    }

    /// The attempts spent on it, plus one.
    pub fn attempt(&self) -> u16 {
        self.received.attempt
    }

    /// When the broker appended it.
    pub fn appended(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_micros(self.received.appended_unix_us)
    }

    /// Says that it is handled. [`Consumer::flush`](super::Consumer::flush) waits until that is
    /// durable.
    pub fn ack(mut self) {
        self.settle(AckAction::Ack);
    }

    /// Says why it failed, for the `nack` or `reject` that follows. `explain` and the dead letter
    /// show the first KiB.
    pub fn detail(mut self, text: &str) -> Self {
        self.detail = Some(text[..text.floor_char_boundary(MAX_DETAIL_BYTES)].into());
        self
    }

    /// Spends an attempt. It comes again after the group's backoff, or is dead-lettered.
    pub fn nack(mut self) {
        self.settle(AckAction::Retry(None));
    }

    /// As [`Delivery::nack`], with a delay in place of the backoff.
    pub fn nack_after(mut self, delay: Duration) {
        self.settle(AckAction::Retry(Some(delay.as_millis().try_into().unwrap_or(u32::MAX))));
    }

    /// Dead-letters it now.
    pub fn reject(mut self) {
        self.settle(AckAction::Reject);
    }

    /// Renews its lease, for a handler that takes longer than one.
    pub fn progress(&self) {
        if let Some(shared) = &self.shared {
            shared.queue_ack(&self.received, AckAction::Progress, None);
        }
    }

    fn settle(&mut self, kind: AckAction) {
        if let Some(shared) = self.shared.take() {
            let fails = matches!(kind, AckAction::Retry(_) | AckAction::Reject);
            shared.queue_ack(&self.received, kind, self.detail.take().filter(|_| fails));
        }
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        if self.shared.is_some() {
            let has_failed = std::thread::panicking();
            self.settle(if has_failed { AckAction::Retry(None) } else { AckAction::Release });
        }
    }
}

//! What a consumer shares with its task: the messages received, and the ACKs, NACKs and lease
//! renewals to send.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::task::Waker;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::acks::AckAction;
use super::error::Error;
use crate::protocol::{DeliveryRef, Msg};

#[derive(Debug, Default)]
pub(super) struct State {
    /// Received, and not yet taken by the application.
    pub buffer: VecDeque<Received>,
    pub waker: Option<Waker>,
    /// Not yet taken by the receiver, each with the generation of its connection.
    pub acks: Vec<(DeliveryRef, u32, AckAction)>,
    /// Why some of those deliveries failed.
    pub details: HashMap<DeliveryRef, String>,
    /// The window that the application wants from now on, if it has changed that.
    pub window: Option<u16>,
    /// Whether the receiver has taken ACKs or NACKs that are not answered yet.
    pub busy: bool,
    /// How many ACKs and NACKs have failed or been lost since the last flush.
    pub unconfirmed: u64,
    /// The latest period during which the consumer is known to have been subscribed throughout.
    pub subscribed: Option<Range<Instant>>,
    /// Asks the receiver for a heartbeat now, to bring `subscribed` up to date.
    pub probe: bool,
    /// The application has closed or dropped the consumer.
    pub closing: bool,
    /// Why the receiver has ended.
    pub ended: Option<Error>,
}

#[derive(Debug, Default)]
pub(super) struct ConsumerShared {
    pub state: Mutex<State>,
    /// Wakes the receiver.
    pub wake_receiver: Notify,
    /// Wakes the calls that wait for the receiver.
    pub answered: Notify,
}

impl ConsumerShared {
    pub fn queue_ack(&self, received: &Received, kind: AckAction, detail: Option<Box<str>>) {
        let mut state = self.state.lock();
        if let Some(text) = detail {
            state.details.insert(received.reference, text.into());
        }
        state.acks.push((received.reference, received.generation, kind));
        if state.acks.len() == 1 {
            self.wake_receiver.notify_one();
        }
    }

    /// Waits until a broker confirms the subscription after `asked`, and returns when it began.
    pub async fn subscribed_since(&self, asked: Instant) -> Instant {
        self.state.lock().probe = true;
        self.wake_receiver.notify_one();
        loop {
            let answered = self.answered.notified();
            if let Some(known) =
                self.state.lock().subscribed.as_ref().filter(|known| known.end >= asked)
            {
                return known.start;
            }
            answered.await;
        }
    }
}

/// A MSG, sharing the buffer that it was read into.
#[derive(Debug)]
pub(super) struct Received {
    pub reference: DeliveryRef,
    /// Which connection brought it.
    pub generation: u32,
    pub attempt: u16,
    pub appended_unix_us: u64,
    /// From the start of the key to the end of the headers, with the lengths that lie between.
    pub bytes: Bytes,
    pub key_bytes: u8,
    pub value_bytes: u32,
}

impl Received {
    /// `msg` must have been decoded from `frames`.
    pub fn new(msg: &Msg<'_>, frames: &Bytes, generation: u32) -> Self {
        let start = msg.key.as_ptr().addr() - frames.as_ptr().addr();
        let headers = msg.options.headers.as_bytes();
        let headers_tail = if headers.is_empty() { 0 } else { 2 + headers.len() };
        let length = msg.key.len() + 4 + msg.value.len() + headers_tail;
        Self {
            reference: msg.delivery,
            generation,
            attempt: msg.attempt,
            appended_unix_us: msg.options.appended_unix_us.unwrap_or(0),
            bytes: frames.slice(start..start + length),
            key_bytes: msg.key.len() as u8,
            value_bytes: msg.value.len() as u32,
        }
    }
}

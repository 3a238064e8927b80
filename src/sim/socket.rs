//! A simulated client's end of a connection.

use std::cell::RefCell;
use std::rc::Rc;

use super::cluster::{Cluster, next_step};
use super::host::Wire;
use crate::listener::session::Session;

/// A client gives up a connection on which it has waited this long for an answer.
const PATIENCE_MS: u64 = 1500;

/// The connection has ended, or its client has given it up.
#[derive(Debug)]
pub struct Lost;

/// Does a client's work, and starts it again whenever it loses its connection.
pub async fn reconnecting(mut work: impl AsyncFnMut() -> Result<(), Lost>) {
    while work().await.is_err() {
        next_step().await;
    }
}

/// The length of the first message in some bytes, once that is known.
pub type LengthOf = fn(&[u8]) -> Option<usize>;

/// The framing of the native protocol and of Kafka's.
pub fn length_prefixed(bytes: &[u8]) -> Option<usize> {
    Some(4 + u32::from_be_bytes(*bytes.first_chunk()?) as usize)
}

pub struct ClientEnd<'a> {
    pub cluster: &'a Cluster,
    wire: Rc<RefCell<Wire>>,
    length_of: LengthOf,
    /// Its patience counts from here.
    active_ms: u64,
}

impl<'a> ClientEnd<'a> {
    pub fn connect<S: Session>(cluster: &'a Cluster, length_of: LengthOf) -> Result<Self, Lost> {
        let wire = cluster.dial::<S>().ok_or(Lost)?;
        Ok(Self { cluster, wire, length_of, active_ms: cluster.ms() })
    }

    pub fn is_open(&self) -> bool {
        Rc::strong_count(&self.wire) > 1
    }

    /// Sends a request, which the broker may hold for `wait_ms`.
    pub fn write(&mut self, bytes: &[u8], wait_ms: u64) {
        self.wire.borrow_mut().to_node.extend(bytes);
        self.active_ms = self.cluster.ms() + wait_ms;
    }

    /// The next message, if all of it is here.
    pub fn try_read(&mut self) -> Result<Option<Vec<u8>>, Lost> {
        let (world, input) = (self.cluster.world(), &mut self.wire.borrow_mut().to_client);
        if let Some(length) = (self.length_of)(input).filter(|length| *length <= input.len()) {
            self.active_ms = world.ms;
            return Ok(Some(input.drain(..length).collect()));
        }
        let patience_ms = PATIENCE_MS * if world.has_slow_links() { 10 } else { 1 };
        let waits = self.is_open() && world.ms <= self.active_ms + patience_ms;
        if waits { Ok(None) } else { Err(Lost) }
    }

    pub async fn read(&mut self) -> Result<Vec<u8>, Lost> {
        loop {
            match self.try_read()? {
                Some(message) => return Ok(message),
                None => next_step().await,
            }
        }
    }
}

//! The messages that an RPC client or server has yet to send, and their bytes on a link.
//!
//! Each blob of a packet is a [`ReplyTo`] and then a request or a reply. The address comes first so
//! that a node can name a message that it cannot read.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::messages::driver::Outbox;
use crate::messages::internal::Envelope;
use crate::messages::{ReplyTo, ToConnection};
use crate::model::ConnectionId;
use crate::replication::{Packet, PeerMessage};
use crate::stored::{decode, encode};

/// A packet takes no more messages once it is this large.
const PACKET_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct SendBuffer {
    pub node_id: u64,
    /// The executor whose connections it serves.
    pub core: u16,
    envelopes: VecDeque<Envelope>,
    blobs: BTreeMap<u64, Vec<Bytes>>,
}

/// Reads a blob. The message is `None` if this release does not know it.
pub fn unpack<T: DeserializeOwned>(blob: &[u8]) -> Option<(ReplyTo, Option<T>)> {
    let (address, message) = postcard::take_from_bytes(blob).ok()?;
    Some((address, decode(message)))
}

impl SendBuffer {
    pub fn new(node_id: u64, core: u16) -> Self {
        Self { node_id, core, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.envelopes.is_empty() && self.blobs.is_empty()
    }

    pub fn push(&mut self, envelope: Envelope) {
        self.envelopes.push_back(envelope);
    }

    pub fn deliver(&mut self, to: ConnectionId, message: ToConnection) {
        self.push(Envelope::for_connection(to, message));
    }

    pub fn pack(&mut self, node_id: u64, address: ReplyTo, message: &impl Serialize) {
        self.blobs.entry(node_id).or_default().push(encode(&(address, message)));
    }

    /// Drops what was meant for a link that has ended.
    pub fn discard(&mut self, node_id: u64) {
        self.blobs.remove(&node_id);
    }

    /// Takes the oldest message for this node, if it `is_wanted`.
    pub fn pop_if(&mut self, is_wanted: impl Fn(&Envelope) -> bool) -> Option<Envelope> {
        self.envelopes.pop_front_if(|envelope| is_wanted(envelope))
    }

    pub fn empty_into(&mut self, outbox: &mut Outbox) {
        outbox.envelopes.extend(self.envelopes.drain(..));
        for (node_id, all) in std::mem::take(&mut self.blobs) {
            let (mut all, mut bytes) = (all.into_iter().peekable(), 0);
            while all.peek().is_some() {
                let blobs = std::iter::from_fn(|| {
                    all.next_if(|_| bytes < PACKET_BYTES).inspect(|blob| bytes += blob.len())
                });
                let packet = Packet { message: PeerMessage::Message, blobs: blobs.collect() };
                outbox.packets.push((node_id, packet));
                bytes = 0;
            }
        }
    }
}

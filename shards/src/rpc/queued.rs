//! The messages that an RPC client or server has been given, and those that it has yet to send.

use std::collections::BTreeMap;

use bytes::Bytes;
use mortarmq_storage::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::messages::driver::Outbox;
use crate::messages::internal::{Envelope, ShardMessage};
use crate::messages::remote::RpcRequest;
use crate::messages::{ToConnection, ToController, ToShard};
use crate::model::ConnectionId;
use crate::stored::peer::{Packet, PeerMessage};
use crate::stored::{decode, encode};

/// A packet takes no more messages once it is this large.
const PACKET_BYTES: usize = 64 << 10;

/// A message for a leader, before it is known which node that is.
#[derive(Debug)]
pub enum Queued {
    Shard(ToShard),
    Controller(ToController),
    /// From the controller, with its term.
    Order(u64, ShardMessage),
}

pub struct SendBuffer {
    pub node_id: u64,
    envelopes: Vec<Envelope>,
    blobs: BTreeMap<u64, Vec<Bytes>>,
    /// A node that has sent what this release does not know.
    unreadable_from: Option<u64>,
}

impl SendBuffer {
    pub fn new(node_id: u64) -> Self {
        Self { node_id, envelopes: Vec::new(), blobs: BTreeMap::new(), unreadable_from: None }
    }

    pub fn push(&mut self, envelope: Envelope) {
        self.envelopes.push(envelope);
    }

    pub fn deliver(&mut self, to: ConnectionId, message: ToConnection) {
        self.push(Envelope::for_connection(to, message));
    }

    pub fn send(&mut self, node_id: u64, request: RpcRequest) {
        if node_id == self.node_id {
            self.push(request.into())
        } else {
            self.pack(node_id, &request)
        }
    }

    pub fn pack(&mut self, node_id: u64, message: &impl Serialize) {
        self.blobs.entry(node_id).or_default().push(encode(message));
    }

    /// Drops what was meant for a link that has ended.
    pub fn discard(&mut self, node_id: u64) {
        self.blobs.remove(&node_id);
    }

    pub fn unpack<T: DeserializeOwned>(&mut self, from: u64, packet: Packet) -> Vec<T> {
        let all = packet.blobs.iter().map(|blob| decode(blob)).collect::<Option<Vec<_>>>();
        let all = all.filter(|_| packet.message == PeerMessage::Message);
        self.unreadable_from = self.unreadable_from.or(all.is_none().then_some(from));
        all.unwrap_or_default()
    }

    /// Fails once any message could not be read, since skipping it would break the order of
    /// messages.
    pub fn empty_into(&mut self, outbox: &mut Outbox) -> Result<()> {
        if let Some(node_id) = self.unreadable_from {
            let path = format!("the link with node {node_id}");
            return Err(Error::Unknown { path, what: "a request".to_owned() });
        }
        outbox.envelopes.append(&mut self.envelopes);
        for (node_id, all) in std::mem::take(&mut self.blobs) {
            let (mut all, mut bytes) = (all.into_iter().peekable(), 0);
            while all.peek().is_some() {
                let blobs = std::iter::from_fn(|| {
                    all.next_if(|_| bytes < PACKET_BYTES).inspect(|blob| bytes += blob.len())
                });
                outbox.packets.push((
                    node_id,
                    Packet { message: PeerMessage::Message, blobs: blobs.collect() },
                ));
                bytes = 0;
            }
        }
        Ok(())
    }
}

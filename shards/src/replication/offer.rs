//! A snapshot, as each of its two ends has it. The sender gives its state and pins its messages.

use bytes::Bytes;
use mortarmq_storage::{Range, View};

use super::machine::Machine;
use super::node::RaftNode;
use super::packet::{Packet, PeerMessage};
use crate::model::Now;

/// An offer is repeated after this long without a fetch, and withdrawn after much longer.
const REPEAT_MS: u64 = 1000;
const ABANDON_MS: u64 = 20_000;

/// A snapshot, at the node that receives it.
#[derive(Default)]
pub(super) struct Offer {
    pub from: u64,
    /// The term in which `from` leads. `None` if this node wants it whoever leads.
    pub term: Option<u64>,
    pub index: u64,
    pub index_term: u64,
    pub ranges: Vec<Range>,
    pub state: Bytes,
}

/// A snapshot, at the node that sends it.
pub(super) struct Offered {
    pub index: u64,
    view: View,
    packet: Option<Packet>,
    fetched_ms: u64,
    sent_ms: Option<u64>,
}

impl Offered {
    /// Pins what is applied.
    pub fn new(node: &RaftNode) -> Self {
        let (index, view, fetched_ms) = (node.applied(), node.log().view(), node.now.ms());
        Self { index, view, packet: None, fetched_ms, sent_ms: None }
    }

    /// The same, for a follower that has not asked for it.
    pub fn by_leader(node: &RaftNode, machine: &impl Machine) -> Self {
        let (pinned, term, index_term) = (Self::new(node), node.term(), node.applied_term());
        let (index, ranges) = (pinned.index, pinned.view.ranges());
        let message = PeerMessage::Offer { term, index, index_term, ranges };
        Self { packet: Some(Packet { message, blobs: vec![machine.save()] }), ..pinned }
    }

    pub fn is_abandoned(&self, now: Now) -> bool {
        now.ms() - self.fetched_ms > ABANDON_MS
    }

    /// Its messages, which stay pinned for longer now.
    pub fn fetch(&mut self, now: Now) -> &View {
        self.fetched_ms = now.ms();
        &self.view
    }

    /// The offer, if it is time to send it.
    pub fn poll_packet(&mut self, now: Now) -> Option<Packet> {
        if self.sent_ms.is_some_and(|sent_ms| now.ms() - sent_ms.max(self.fetched_ms) < REPEAT_MS) {
            return None;
        }
        self.sent_ms = Some(now.ms());
        self.packet.clone()
    }
}

//! A snapshot, as each of its two ends has it. The sender keeps its state and pins its messages.

use bytes::Bytes;
use mortarmq_storage::View;

use super::machine::Machine;
use super::node::RaftNode;
use super::pace::FETCH_BYTES;
use super::packet::{Packet, PeerMessage, PinnedHead};
use crate::backup::manifest::LogSnapshot;
use crate::model::Now;

/// An offer is repeated after this long without a fetch, and withdrawn after much longer.
const REPEAT_MS: u64 = 1000;
const ABANDON_MS: u64 = 20_000;

/// A snapshot, at the node that receives it.
#[derive(Default, derive_more::Deref)]
pub(super) struct Offer {
    pub from: u64,
    /// The term in which `from` leads. `None` if this node wants it whoever leads.
    pub term: Option<u64>,
    #[deref]
    pub head: PinnedHead,
    /// It is empty until it has been fetched.
    pub state: Bytes,
}

/// A snapshot, at the node that sends it.
pub(super) struct Offered {
    pub head: PinnedHead,
    state: Bytes,
    view: View,
    fetched_ms: u64,
    sent_ms: Option<u64>,
}

impl Offered {
    /// Pins what is applied.
    pub fn new(node: &RaftNode, machine: &impl Machine) -> Self {
        let LogSnapshot { index, term: index_term, ranges, bytes, state } = node.snapshot(machine);
        let head = PinnedHead {
            index,
            index_term,
            ranges,
            message_bytes: bytes,
            state_bytes: state.len(),
        };
        Self { head, state, view: node.log().view(), fetched_ms: node.now.ms(), sent_ms: None }
    }

    pub fn is_abandoned(&self, now: Now) -> bool {
        now.ms() - self.fetched_ms > ABANDON_MS
    }

    /// Its messages, which stay pinned for longer now.
    pub fn fetch(&mut self, now: Now) -> &View {
        self.fetched_ms = now.ms();
        &self.view
    }

    pub fn state_page(&mut self, from: usize, now: Now) -> Bytes {
        self.fetched_ms = now.ms();
        page(&self.state, from, FETCH_BYTES)
    }

    /// The offer of the leader of `term`, if it is time to send it.
    pub fn poll_packet(&mut self, term: u64, now: Now) -> Option<Packet> {
        if self.sent_ms.is_some_and(|sent_ms| now.ms() - sent_ms.max(self.fetched_ms) < REPEAT_MS) {
            return None;
        }
        self.sent_ms = Some(now.ms());
        Some(PeerMessage::Offer { term, head: self.head.clone() }.into())
    }
}

/// Up to `most` bytes from an offset on. It is empty at the end, and beyond it.
pub fn page(bytes: &Bytes, from: usize, most: usize) -> Bytes {
    bytes.slice(from.min(bytes.len())..from.saturating_add(most).min(bytes.len()))
}

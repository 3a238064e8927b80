//! What the replicas of one Raft group say to each other, and its bytes.
//!
//! ```text
//! frame  length:u32 | crc:u32 | message | blob...
//! ```
//!
//! `message` is postcard, followed by the blobs' lengths. Blobs stay outside it, so that a payload
//! is never copied to be encoded or decoded. Integers are little-endian.

use bytes::{Buf, Bytes};
use mortarmq_storage::Range;
use mortarmq_storage::record::StreamId;
use raft::eraftpb::{Entry, Message, MessageType};
use serde::{Deserialize, Serialize};

use crate::health::Tier;

/// The cap on a frame. The largest is a snapshot's offer, which holds a shard's state.
pub const MAX_FRAME_BYTES: usize = 1 << 30;

/// A message, with the bulk that goes with it.
#[derive(Clone, Debug, PartialEq)]
pub struct Packet {
    /// The message.
    pub message: PeerMessage,
    /// Entries' payloads, a snapshot's state, or batches.
    pub blobs: Vec<Bytes>,
}

/// A message between two nodes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the variants' comments describe their fields")]
pub enum PeerMessage {
    /// Raft's own. Each entry has a blob.
    Raft(RaftMessage),
    /// The sender may have lost entries, and takes no part until it is admitted. `nonce` names its
    /// present life.
    Rejoin { nonce: u64 },
    /// The leader of `term` has committed entry `index` without the rejoining node.
    Admit { nonce: u64, term: u64, index: u64 },
    /// The leader of `term` no longer has the entries that the receiver needs, and offers the state
    /// after entry `index` instead, as a blob.
    Offer { term: u64, index: u64, index_term: u64, ranges: Vec<Range> },
    /// Asks for batches: of the snapshot at `offer`, or else of whatever the receiver has.
    Fetch { serial: u64, offer: Option<u64>, stream: StreamId, from: u64 },
    /// Answers a fetch, with a blob for each batch. If there is none, the sender has lost the items
    /// up to `lost`, or else cannot help.
    Fetched { serial: u64, lost: Option<u64> },
    /// The leader's tier, for its followers to report.
    Tier(Tier),
    /// How far a follower's disk is from its high watermark.
    Room(Room),
}

/// How much more a node may store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Room {
    /// Up to the high watermark; negative beyond it.
    pub headroom_bytes: i64,
    /// How many bytes of settled messages it would like to be rid of early.
    pub shed_bytes: u64,
    /// Whether it is freeing space.
    pub reclaiming: bool,
}

/// The kinds of Raft message that travel. Proposals and snapshots are not among them.
const KINDS: [MessageType; 9] = [
    MessageType::MsgAppend,
    MessageType::MsgAppendResponse,
    MessageType::MsgRequestVote,
    MessageType::MsgRequestVoteResponse,
    MessageType::MsgHeartbeat,
    MessageType::MsgHeartbeatResponse,
    MessageType::MsgTimeoutNow,
    MessageType::MsgRequestPreVote,
    MessageType::MsgRequestPreVoteResponse,
];

/// The fields of a Raft message that are in use. The link knows its sender and receiver.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RaftMessage {
    kind: u8,
    term: u64,
    log_term: u64,
    index: u64,
    commit: u64,
    commit_term: u64,
    reject: bool,
    reject_hint: u64,
    context: Vec<u8>,
    /// The terms of the entries that follow `index`.
    entries: Vec<u64>,
}

impl RaftMessage {
    pub(super) fn pack(message: Message) -> Option<Packet> {
        let packed = Self {
            kind: KINDS.iter().position(|kind| *kind == message.msg_type)? as u8,
            term: message.term,
            log_term: message.log_term,
            index: message.index,
            commit: message.commit,
            commit_term: message.commit_term,
            reject: message.reject,
            reject_hint: message.reject_hint,
            context: message.context.to_vec(),
            entries: message.entries.iter().map(|entry| entry.term).collect(),
        };
        let blobs = message.entries.into_iter().map(|entry| entry.data).collect();
        Some(Packet { message: PeerMessage::Raft(packed), blobs })
    }

    pub(super) fn unpack(self, blobs: Vec<Bytes>, from: u64, to: u64) -> Option<Message> {
        let last = self.index.checked_add(blobs.len() as u64)?;
        if self.entries.len() != blobs.len() || self.term == 0 || last == u64::MAX {
            return None;
        }
        let entries = self.entries.into_iter().zip(blobs).zip(self.index + 1..);
        let entries =
            entries.map(|((term, data), index)| Entry { term, index, data, ..Entry::new() });
        Some(Message {
            msg_type: *KINDS.get(usize::from(self.kind))?,
            from,
            to,
            term: self.term,
            log_term: self.log_term,
            index: self.index,
            commit: self.commit,
            commit_term: self.commit_term,
            reject: self.reject,
            reject_hint: self.reject_hint,
            context: self.context.into(),
            entries: entries.collect(),
            ..Message::new()
        })
    }
}

impl From<PeerMessage> for Packet {
    fn from(message: PeerMessage) -> Self {
        Self { message, blobs: Vec::new() }
    }
}

impl Packet {
    /// The size of its blobs.
    pub fn blob_bytes(&self) -> usize {
        self.blobs.iter().map(Bytes::len).sum()
    }

    /// The bytes of its frame that precede the blobs.
    pub fn head(&self) -> Vec<u8> {
        let lengths: Vec<_> = self.blobs.iter().map(Bytes::len).collect();
        let mut head = crate::codec::extend(&(&self.message, lengths), vec![0; 8]);
        let mut crc = crc32fast::Hasher::new();
        crc.update(&head[8..]);
        self.blobs.iter().for_each(|blob| crc.update(blob));
        let length = (head.len() - 4 + self.blob_bytes()) as u32;
        head[..4].copy_from_slice(&length.to_le_bytes());
        head[4..8].copy_from_slice(&crc.finalize().to_le_bytes());
        head
    }

    /// Reads the part of a frame that follows its length.
    pub fn decode(mut frame: Bytes) -> Option<Self> {
        let crc = frame.try_get_u32_le().ok()?;
        if crc != crc32fast::hash(&frame) {
            return None;
        }
        let ((message, lengths), rest) =
            postcard::take_from_bytes::<(PeerMessage, Vec<usize>)>(&frame).ok()?;
        let mut rest = frame.slice_ref(rest);
        let blob = |length| (length <= rest.len()).then(|| rest.split_to(length));
        let blobs = lengths.into_iter().map(blob).collect::<Option<_>>()?;
        rest.is_empty().then_some(Self { message, blobs })
    }
}

/// Takes a frame as far as Raft's door. For fuzzing.
#[doc(hidden)]
pub fn parse_untrusted(frame: &[u8]) {
    let Some(packet) = Packet::decode(Bytes::copy_from_slice(frame)) else { return };
    let again = [&packet.head()[4..], &packet.blobs.concat()].concat();
    assert_eq!(Packet::decode(again.into()).as_ref(), Some(&packet));
    if let PeerMessage::Raft(message) = packet.message {
        message.unpack(packet.blobs, 1, 2);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_append_survives_the_wire_and_a_flipped_bit_does_not() {
        let entry = Entry { term: 3, index: 8, data: "payload".into(), ..Entry::new() };
        let entries = vec![entry].into();
        let msg_type = MessageType::MsgAppend;
        let sent =
            Message { msg_type, from: 1, to: 2, term: 3, index: 7, entries, ..Message::new() };
        let packet = RaftMessage::pack(sent.clone()).unwrap();
        let mut frame = [&packet.head()[4..], &packet.blobs[0][..]].concat();
        let Some(Packet { message: PeerMessage::Raft(raft), blobs }) =
            Packet::decode(frame.clone().into())
        else {
            panic!("no Raft message");
        };
        assert_eq!(raft.unpack(blobs, 1, 2), Some(sent));
        *frame.last_mut().unwrap() ^= 1;
        assert_eq!(Packet::decode(frame.into()), None);
    }

    #[test]
    fn a_proposal_cannot_travel() {
        let proposal = Message { msg_type: MessageType::MsgPropose, ..Message::new() };
        assert_eq!(RaftMessage::pack(proposal), None);
    }
}

//! What the replicas of one Raft group say to each other, and its bytes.
//!
//! ```text
//! frame  length:u32 | crc:u32 | message | blob...
//! ```
//!
//! `message` is postcard, followed by the blobs' lengths. Blobs stay outside it, so that a payload
//! is never copied to be encoded or decoded. Integers are little-endian.

use std::collections::BTreeSet;

use bytes::{Buf, Bytes};
use mortarmq_storage::record::StreamId;
use mortarmq_storage::{Entry, Range, Run, layout};
use raft::eraftpb::{Message, MessageType};
use serde::{Deserialize, Serialize};

use super::store::{from_raft, to_raft};
use crate::cluster::Heartbeat;

/// The cap on a frame. The largest are reports on all topics and groups.
pub const MAX_FRAME_BYTES: usize = 1 << 30;

/// A message, with the bulk that goes with it.
#[derive(Clone, Debug, PartialEq)]
pub struct Packet {
    pub message: PeerMessage,
    /// Entries' payloads, a page of a snapshot's state, or batches.
    pub blobs: Vec<Bytes>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum PeerMessage {
    /// A Raft message, with the time by the group's clock if it is a heartbeat or a vote. Each
    /// entry has a blob.
    Raft(RaftMessage, Option<u64>),
    /// The sender may have lost entries, and takes no part until it is admitted. `nonce` identifies
    /// its current incarnation.
    Rejoin { nonce: u64 },
    /// The leader of `term` has committed entry `index` without the rejoining node.
    Admit { nonce: u64, term: u64, index: u64 },
    /// The leader of `term` no longer has the entries that the receiver needs, and offers a snapshot
    /// instead.
    Offer { term: u64, head: PinnedHead },
    /// Asks for something stored.
    Fetch { serial: u64, want: Want },
    /// Answers a fetch, with blobs. If there is none, the sender has lost the items up to `lost`,
    /// or else cannot help.
    Fetched { serial: u64, lost: Option<u64> },
    /// A long frame of this term's leader is still arriving, with its heartbeats behind it.
    Receiving { term: u64 },
    /// Where Kafka's clients reach the sender.
    Advertised(String),
    /// What the sender leads and holds, its disk's room, and how far it has come as a member.
    Heartbeat(Heartbeat, Room, NodeProgress),
    /// The fetch with this serial waits for its turn, under the rate for moves.
    Queued { serial: u64 },
    /// Messages between an RPC client and an RPC server, one in each blob.
    Message,
    /// How far the sender's executors have followed the catalog.
    Following(Following),
    /// The answer of the catalog's leader in `term`, at its own uptime `sent_ms`.
    Lease { term: u64, sent_ms: u64, lease: CatalogLease },
    /// Takes the place of the answer to a heartbeat of `term`. The sender is behind, and can hold no
    /// more messages than `fitting_bytes`.
    NoRoom { term: u64, fitting_bytes: u64 },
}

/// What each node tells every other of its catalog. To the catalog's leader, it asks for a lease.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Following {
    /// The last entry that all its executors have, or `u64::MAX` once it has stopped serving.
    pub installed: u64,
    /// Its uptime.
    pub asked_ms: u64,
    /// The term and `sent_ms` of the last answer, unless it has moved on to a later term.
    pub echo: Option<(u64, u64)>,
}

/// Whether a node may take its catalog for current.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CatalogLease {
    /// Once it has the entry at `index`, it may until its own uptime `until_ms`.
    Granted { index: u64, until_ms: u64 },
    /// Its executors still lack the entry of its last lease.
    Behind,
    /// The sender cannot show that it still leads.
    Unsure,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Want {
    /// Batches, a blob each: of the snapshot at `offer`, or else of whatever is applied.
    Batches { offer: Option<u64>, stream: StreamId, from: u64 },
    /// [`Holdings`], as a blob. A receiver that has no leader first moves on to `term`.
    Holdings { term: u64 },
    /// That entry's payload, as a blob, even if some of its batches are damaged.
    Entry { index: u64, term: u64 },
    /// A snapshot of what is applied: its [`PinnedHead`], as a blob.
    Snapshot,
    /// A page of the state of the snapshot at `offer`, from this byte on, as a blob.
    State { offer: u64, from: usize },
}

/// What a replica has, as it tells one that is repairing its log.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holdings {
    /// Its term on disk. It will take no entry from the leader of an earlier one.
    pub term: u64,
    /// Whether it leads, or hears a leader.
    pub has_leader: bool,
    /// Its last applied entry.
    pub applied: u64,
    /// The entries that it knows of. A log that is whole is one run.
    pub runs: Vec<Run>,
    /// The term and index of the last entry that it is sure to have written whole.
    pub written: (u64, u64),
    /// Whether it is repairing its own log.
    pub is_repairing: bool,
    /// Whether it may have had more than `runs`, and so cannot say that it never had something.
    pub forgetful: bool,
    /// The voters as of its last applied entry, and then those of each later entry that changes
    /// them.
    pub voters: Vec<BTreeSet<u64>>,
}

/// A snapshot that a replica keeps for a while, for one that is behind or is repairing its log.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PinnedHead {
    /// The last entry that it includes.
    pub index: u64,
    /// That entry's term.
    pub index_term: u64,
    /// What it retains.
    pub ranges: Vec<Range>,
    /// About how large that is.
    pub message_bytes: u64,
    pub state_bytes: usize,
}

/// What the leader needs to know of a node in order to change the members.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeProgress {
    /// Each of its replicas could vote, even after a restart.
    pub is_whole: bool,
    /// It knows of messages that it cannot read.
    pub is_repairing: bool,
    /// The size of the messages that it has.
    pub held_bytes: u64,
    /// With an empty disk, it would form a cluster of its own.
    pub lacks_join: bool,
    /// It has made its logs of the planned shards below this number.
    pub bootstrapped: u16,
}

/// How much more a node may store.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Room {
    /// Up to the high watermark; negative beyond it.
    pub headroom_bytes: i64,
    /// How many bytes of settled messages it would like to be rid of early.
    pub early_trim_bytes: u64,
    /// Whether it is freeing space.
    pub reclaiming: bool,
    /// Whether a replica waits for room to catch up. The node then keeps to its disk by itself.
    pub is_waiting: bool,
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
    pub(crate) fn pack(message: Message, time_us: Option<u64>) -> Option<Packet> {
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
        let blobs = message.entries.into_iter().map(|entry| from_raft(entry).payload).collect();
        Some(Packet { message: PeerMessage::Raft(packed, time_us), blobs })
    }

    pub(crate) fn unpack(self, blobs: Vec<Bytes>, from: u64, to: u64) -> Option<Message> {
        let last = self.index.checked_add(blobs.len() as u64)?;
        if self.entries.len() != blobs.len() || self.term == 0 || last == u64::MAX {
            return None;
        }
        let entries = self.entries.into_iter().zip(blobs).zip(self.index + 1..);
        let entries =
            entries.map(|((term, payload), index)| to_raft(Entry { index, term, payload }));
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
    pub fn blob_bytes(&self) -> usize {
        self.blobs.iter().map(Bytes::len).sum()
    }

    /// The bytes of its frame that precede the blobs.
    pub fn head(&self) -> Vec<u8> {
        let lengths: Vec<_> = self.blobs.iter().map(Bytes::len).collect();
        let mut head = layout::encode(&(&self.message, lengths), vec![0; 8]);
        let mut crc = crc32fast::Hasher::new();
        crc.update(&head[8..]);
        self.blobs.iter().for_each(|blob| crc.update(blob));
        let length = (head.len() - 4 + self.blob_bytes()) as u32;
        head[..4].copy_from_slice(&length.to_le_bytes());
        head[4..8].copy_from_slice(&crc.finalize().to_le_bytes());
        head
    }

    /// Reads the part of a frame that follows its length.
    pub fn decode(mut frame: Bytes) -> Result<Self, BadFrame> {
        if !frame.try_get_u32_le().is_ok_and(|crc| crc == crc32fast::hash(&frame)) {
            return Err(BadFrame::Damaged);
        }
        Self::parse(frame).ok_or(BadFrame::Unknown)
    }

    fn parse(frame: Bytes) -> Option<Self> {
        let ((message, lengths), rest) =
            postcard::take_from_bytes::<(PeerMessage, Vec<usize>)>(&frame).ok()?;
        let mut rest = frame.slice_ref(rest);
        let blob = |length| (length <= rest.len()).then(|| rest.split_to(length));
        let blobs = lengths.into_iter().map(blob).collect::<Option<_>>()?;
        let is_known = match &message {
            PeerMessage::Raft(raft, _) => usize::from(raft.kind) < KINDS.len(),
            _ => true,
        };
        (is_known && rest.is_empty()).then_some(Self { message, blobs })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadFrame {
    #[error("a frame is damaged")]
    Damaged,
    #[error("a peer's release and this one do not know the same messages; upgrade the older")]
    Unknown,
}

/// Decodes a frame up to the point where Raft would take it. For fuzzing.
#[doc(hidden)]
pub fn parse_untrusted(frame: &[u8]) {
    let Ok(packet) = Packet::decode(Bytes::copy_from_slice(frame)) else { return };
    let again = [&packet.head()[4..], &packet.blobs.concat()].concat();
    assert_eq!(Packet::decode(again.into()).as_ref(), Ok(&packet));
    if let PeerMessage::Raft(message, _) = packet.message {
        message.unpack(packet.blobs, 1, 2);
    }
}

#[cfg(test)]
mod tests {
    use raft::eraftpb::Entry;

    use super::*;

    #[test]
    fn an_append_survives_the_wire_and_a_flipped_bit_does_not() {
        let entry = Entry { term: 3, index: 8, data: "payload".into(), ..Entry::new() };
        let entries = vec![entry].into();
        let msg_type = MessageType::MsgAppend;
        let sent =
            Message { msg_type, from: 1, to: 2, term: 3, index: 7, entries, ..Message::new() };
        let packet = RaftMessage::pack(sent.clone(), None).unwrap();
        let mut frame = [&packet.head()[4..], &packet.blobs[0][..]].concat();
        let Ok(Packet { message: PeerMessage::Raft(raft, None), blobs }) =
            Packet::decode(frame.clone().into())
        else {
            panic!("no Raft message");
        };
        assert_eq!(raft.unpack(blobs, 1, 2), Some(sent));
        *frame.last_mut().unwrap() ^= 1;
        assert_eq!(Packet::decode(frame.into()), Err(BadFrame::Damaged));
    }

    #[test]
    fn a_proposal_cannot_travel() {
        let proposal = Message { msg_type: MessageType::MsgPropose, ..Message::new() };
        assert_eq!(RaftMessage::pack(proposal, None), None);
    }
}

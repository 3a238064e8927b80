//! The sizes and fixed values that both ends of a connection agree on.

/// The protocol version that CONNECT carries.
pub const VERSION: u8 = 1;
/// The bytes before a frame's payload: its length and its op.
pub(super) const FRAME_HEAD_BYTES: usize = 5;
/// The cap on a frame's `length`, which counts the op and the payload.
pub const MAX_FRAME_BYTES: usize = 16 * 1024 * 1024;
/// The cap on a frame's `length` until CONNECT has been accepted.
pub const MAX_FRAME_BYTES_BEFORE_CONNECT: usize = 4 * 1024;
/// The longest token that fits in a CONNECT frame.
pub const MAX_TOKEN_BYTES: usize = MAX_FRAME_BYTES_BEFORE_CONNECT - 10;
/// The cap on a published value and its headers together. The rest of a frame is kept for the
/// key, the fields of MSG and the headers that a dead letter gains.
pub const MAX_VALUE_BYTES: usize = MAX_FRAME_BYTES - 1024;
/// The cap on a message's key.
pub const MAX_KEY_BYTES: usize = 255;
/// The cap on the header block of a PUB.
pub const MAX_HEADERS_BYTES: usize = 32 * 1024;
/// The cap on a dedup id.
pub const MAX_DEDUP_ID_BYTES: usize = 128;
/// The cap on the detail of a NACK.
pub const MAX_DETAIL_BYTES: usize = 1024;
/// The cap on a topic or group name.
pub const MAX_NAME_BYTES: usize = 255;
/// Added to a topic's name, it names that topic's dead-letter topic.
pub(crate) const DLQ_SUFFIX: &str = ".dlq";
/// The cap on a name in a LOOKUP, which may end in `.dlq`.
pub(super) const MAX_LOOKUP_NAME_BYTES: usize = MAX_NAME_BYTES + DLQ_SUFFIX.len();
/// The cap on the text of an ERR.
pub(super) const MAX_ERROR_TEXT_BYTES: usize = 512;
/// The cap on a topic's partitions.
pub const MAX_PARTITIONS: u16 = 4096;
/// A producer keeps its unanswered seqs within this span, so that every retry is recognised.
pub const DEDUP_SPAN: u64 = 16_384;
/// In PUB, lets the broker choose the partition.
pub const ANY_PARTITION: u16 = 0xFFFF;
/// The `durability` of every PUB result: on stable storage at a majority of the nodes.
pub const DURABILITY_QUORUM: u8 = 1;

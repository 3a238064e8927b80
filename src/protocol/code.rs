//! The numbers that say why a request was refused, and the faults that decoding finds.

use std::fmt;

use super::op::Op;

/// The `code` of an ERR. Any number is valid, since a newer broker may know more of them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, derive_more::Debug)]
#[debug("{self}")]
pub struct ErrorCode(pub u16);

macro_rules! codes {
    ($($(#[$doc:meta])* $name:ident = $number:literal,)*) => {
        impl ErrorCode {
            $($(#[$doc])* pub const $name: Self = Self($number);)*

            /// The code's name in the manual, if this version knows it.
            pub const fn name(self) -> Option<&'static str> {
                match self.0 {
                    $($number => Some(stringify!($name)),)*
                    _ => None,
                }
            }
        }
    };
}

codes! {
    /// A frame's length is 0 or over the cap. Closes.
    BAD_LENGTH = 0x0001,
    /// A frame's op is not in the protocol. Closes.
    UNKNOWN_OP = 0x0002,
    /// A payload does not follow its op's layout, or CONNECT came twice. Closes.
    MALFORMED_PAYLOAD = 0x0003,
    /// CONNECT named another protocol version. Closes.
    UNSUPPORTED_VERSION = 0x0004,
    /// A request other than PING came before CONNECT. Closes.
    NOT_AUTHENTICATED = 0x0005,
    /// The token was not accepted. Closes.
    AUTH_FAILED = 0x0006,
    /// CONNECT did not come in time. Closes.
    AUTH_TIMEOUT = 0x0007,
    /// No topic has this name or id.
    UNKNOWN_TOPIC = 0x0008,
    /// The topic has no such partition.
    UNKNOWN_PARTITION = 0x0009,
    /// The broker failed in a way that the request did not cause.
    INTERNAL = 0x000A,
    /// A name breaks the naming rules, or a PUB was aimed at a dead-letter topic.
    INVALID_TOPIC = 0x000B,
    /// The token does not allow this request.
    NOT_PERMITTED = 0x000C,
    /// An ADMIN command is unknown or has a bad argument.
    INVALID_REQUEST = 0x000D,
    /// Only release 0.2 sends it, for a request that needs `cluster upgrade` first.
    LEVEL_TOO_LOW = 0x000E,
    /// The seq is below the producer's highest, and was never stored.
    SEQ_GAP = 0x0010,
    /// The seq is older than the dedup window remembers.
    SEQ_EXPIRED = 0x0011,
    /// A seq was given without a producer id.
    PRODUCER_SEQ_INVALID = 0x0013,
    /// CONTROL_ACK named no pending notice.
    STALE_GENERATION = 0x0020,
    /// The partition has changed owner since this delivery.
    STALE_OWNER = 0x0022,
    /// The delivery has ended, or never took place.
    UNKNOWN_DELIVERY = 0x0023,
    /// The group is full.
    GROUP_MEMBER_LIMIT = 0x0024,
    /// The connection has no such subscription.
    UNKNOWN_MEMBER = 0x0026,
    /// The topic exists with another partition count.
    TOPIC_EXISTS_MISMATCH = 0x2001,
    /// Topics and groups cannot change while the node has no majority.
    METADATA_READ_ONLY = 0x2003,
    /// The topic has no such group.
    UNKNOWN_GROUP = 0x2005,
    /// The broker cannot take this now; send it again later.
    BACKPRESSURE = 0x4001,
    /// A stated limit was reached.
    QUOTA_EXCEEDED = 0x4002,
    /// The disk is too full to take messages.
    STORAGE_HIGH_WATERMARK = 0x4004,
    /// A PULL found the credit window full.
    NO_CREDIT = 0x4006,
    /// The client stopped reading. Closes.
    SLOW_CONSUMER = 0x4007,
    /// The node has no majority, so it can make nothing durable.
    READ_ONLY_DEGRADED = 0x6002,
    /// A follower is behind. A warning, carried by a flag of the PUB result.
    FOLLOWER_LAG = 0x6004,
    /// From a broker before 0.3: this node does not lead. The text starts with `leader=HOST:PORT`.
    STALE_LEADER_EPOCH = 0x6005,
}

impl ErrorCode {
    /// Whether the broker always ends the connection after sending this code.
    pub const fn closes(self) -> bool {
        matches!(self.0, 0x0001..=0x0007) || matches!(self, Self::SLOW_CONSUMER)
    }
}

impl fmt::Display for ErrorCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#06X}", self.0)?;
        self.name().map_or(Ok(()), |name| write!(f, " {name}"))
    }
}

/// Bytes that are not a valid frame. The stream cannot be trusted after one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message} ({code})")]
#[non_exhaustive]
pub struct Fault {
    /// `BAD_LENGTH`, `UNKNOWN_OP` or `MALFORMED_PAYLOAD`.
    pub code: ErrorCode,
    /// The frame's op, or [`Op::Err`] if the fault came before a valid one.
    pub request_op: Op,
    /// What is wrong, and what the sender should do.
    pub message: &'static str,
}

impl Fault {
    #[cold]
    pub(super) fn layout(request_op: Op, message: &'static str) -> Self {
        Self { code: ErrorCode::MALFORMED_PAYLOAD, request_op, message }
    }
}

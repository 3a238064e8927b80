//! The wire protocol in both directions, with no I/O and no allocation.
//!
//! [`Frame::split`] cuts a frame from the front of a buffer. [`Request`] and [`Response`] decode
//! it into values that borrow from that buffer, and encode whole frames onto a `Vec<u8>`.
//!
//! ```
//! use mortarmq::protocol::{Frame, MAX_FRAME_BYTES, Request};
//!
//! let mut wire = Vec::new();
//! Request::Ping.encode(&mut wire);
//! assert_eq!(wire, [0, 0, 0, 1, 0x07]);
//!
//! let frame = Frame::split(&wire, MAX_FRAME_BYTES)?.expect("the frame is whole");
//! assert_eq!(Request::decode(frame.op, frame.payload)?, Request::Ping);
//! # Ok::<(), mortarmq::protocol::Fault>(())
//! ```
//!
//! # How these types grow
//!
//! The fixed fields of an op never change, so they are plain public fields. Everything that an
//! op's `flags` stand for is in its `options` field, whose type is `#[non_exhaustive]`: start from
//! `NONE` and chain setters, as in `AckOptions::NONE.cumulative(true)`. New ops are new variants of
//! `#[non_exhaustive]` enums, and [`ErrorCode`] holds any number.
//!
//! # Panics
//!
//! Decoding never panics. Encoding panics if a field does not fit its own length prefix, such as a
//! 70,000-byte key. It does not apply the protocol's lower caps: the receiver does.

mod code;
mod field;
mod fixed;
mod frame;
mod headers;
mod limits;
mod message;
mod name;
mod op;
mod options;
mod publish;
mod request;
mod response;
mod routing;
mod session;
mod settle;
mod subscription;

pub use code::{ErrorCode, Fault};
pub use frame::Frame;
pub use headers::{HeaderError, HeaderIter, Headers, HeadersBuf};
pub(crate) use limits::DLQ_SUFFIX;
pub use limits::{
    ANY_PARTITION, DEDUP_SPAN, DURABILITY_QUORUM, MAX_DEDUP_ID_BYTES, MAX_DETAIL_BYTES,
    MAX_FRAME_BYTES, MAX_FRAME_BYTES_BEFORE_CONNECT, MAX_HEADERS_BYTES, MAX_KEY_BYTES,
    MAX_NAME_BYTES, MAX_PARTITIONS, MAX_TOKEN_BYTES, MAX_VALUE_BYTES, VERSION,
};
pub use message::Msg;
pub use name::{
    NameError, is_kafka_name, validate_existing, validate_group, validate_lookup, validate_topic,
};
pub use op::Op;
pub use options::{
    AckOptions, ConnectOptions, DeclareOptions, MsgOptions, NackOptions, PublishOptions,
    PublishedOptions, SubscribeOptions,
};
pub use publish::{Publish, Published};
pub use request::Request;
pub use response::{Refusal, Reply, Response};
pub use routing::{KeyHash, fnv1a32, route};
pub use session::{Connect, Declare, Declared};
pub use settle::{Ack, DeliveryRef, Nack, NackReason};
pub use subscription::{
    ControlAck, ControlResult, Credit, CreditMode, CreditWindow, Heartbeat, MemberState, Notice,
    NoticeKind, Pull, Start, Subscribe, Subscribed,
};

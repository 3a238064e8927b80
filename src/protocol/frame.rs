//! Cuts a byte stream into frames: `length:u32 | op:u8 | payload`.

use super::field::byte_enum;
use super::{ErrorCode, FRAME_HEAD_BYTES, Fault, MAX_FRAME_BYTES_BEFORE_CONNECT};

byte_enum! {
    /// What a frame is.
    Op {
        /// Opens a session.
        Connect = 0x01,
        /// Creates, looks up or deletes a topic.
        Declare = 0x02,
        /// Publishes a message.
        Publish = 0x03,
        /// Joins a group.
        Subscribe = 0x04,
        /// Settles a delivery, or renews its lease.
        Ack = 0x05,
        /// Gives a delivery back.
        Nack = 0x06,
        /// Asks for a sign of life.
        Ping = 0x07,
        /// From the broker: a request failed.
        Err = 0x08,
        /// From the broker: a request succeeded.
        Ok = 0x09,
        /// From the broker: a delivery.
        Msg = 0x0A,
        /// Asks for deliveries.
        Pull = 0x0B,
        /// Stays in a group, or leaves it.
        Heartbeat = 0x0C,
        /// From the broker: a partition changes owner.
        Notice = 0x0D,
        /// Answers a NOTICE.
        ControlAck = 0x0E,
        /// Resizes a credit window.
        Credit = 0x0F,
        /// Runs an operator's command.
        Admin = 0x80,
    }
}

/// A whole frame with a valid length and op. Its layout is judged when it is decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame<'a> {
    /// What the frame is.
    pub op: Op,
    /// The bytes after the op.
    pub payload: &'a [u8],
}

impl<'a> Frame<'a> {
    /// Takes the frame at the front of `buffer`, or gives `None` if more bytes are needed.
    /// The next frame starts at [`wire_bytes`](Self::wire_bytes).
    ///
    /// # Errors
    ///
    /// Without waiting for the payload: a `length` of 0 or over `max_frame_bytes`, from the first
    /// four bytes; then an unknown op.
    #[inline]
    pub fn split(buffer: &'a [u8], max_frame_bytes: usize) -> Result<Option<Self>, Fault> {
        let Some((length, rest)) = buffer.split_first_chunk() else { return Ok(None) };
        let length = u32::from_be_bytes(*length) as usize;
        if length == 0 || length > max_frame_bytes {
            return Err(bad_length(length, max_frame_bytes));
        }
        let Some((&op, rest)) = rest.split_first() else { return Ok(None) };
        let op = Op::from_u8(op).ok_or(UNKNOWN_OP)?;
        Ok(rest.get(..length - 1).map(|payload| Self { op, payload }))
    }

    /// The size of the whole frame, length prefix included.
    #[inline]
    pub fn wire_bytes(&self) -> usize {
        FRAME_HEAD_BYTES + self.payload.len()
    }
}

const UNKNOWN_OP: Fault = Fault {
    code: ErrorCode::UNKNOWN_OP,
    request_op: Op::Err,
    message: "the op is unknown; check that both ends speak MortarMQ protocol version 1",
};

#[cold]
fn bad_length(length: usize, max_frame_bytes: usize) -> Fault {
    let message = if length == 0 {
        "a frame's length is 0; count the op byte and the payload"
    } else if max_frame_bytes == MAX_FRAME_BYTES_BEFORE_CONNECT {
        "a frame is over 4 KiB before CONNECT; send CONNECT first, in the MortarMQ protocol"
    } else {
        "a frame is over the cap of 16 MiB; send less, and check that its length is big-endian"
    };
    Fault { code: ErrorCode::BAD_LENGTH, request_op: Op::Err, message }
}

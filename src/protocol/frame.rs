//! Cuts a byte stream into frames: `length:u32 | op:u8 | payload`.

use super::code::{ErrorCode, Fault};
use super::field::len32;
use super::limits::{FRAME_HEAD_BYTES, MAX_FRAME_BYTES_BEFORE_CONNECT};
use super::op::Op;

/// A whole frame with a valid length and op. Its layout is checked when it is decoded.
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
    #[inline(always)]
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

/// Appends a frame whose payload `write` produces, and fills in its length afterwards.
pub(super) fn put_frame(out: &mut Vec<u8>, op: Op, write: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.extend_from_slice(&[0, 0, 0, 0, op as u8]);
    write(out);
    let length = len32(out.len() - start - 4);
    out[start..start + 4].copy_from_slice(&length.to_be_bytes());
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

//! Every frame that the broker sends.

use super::code::{ErrorCode, Fault};
use super::field::{FieldReader, Layout, len32, put_fixed, put_str16};
use super::fixed::Fixed;
use super::frame::put_frame;
use super::limits::MAX_ERROR_TEXT_BYTES;
use super::message::Msg;
use super::op::Op;
use super::publish::Published;
use super::session::Declared;
use super::subscription::{CreditWindow, Notice, Subscribed};

/// A frame from the broker: the answer to the oldest unanswered request, or a push.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Response<'a> {
    /// OK, an answer.
    Ok(Reply<'a>),
    /// ERR, an answer, or the reason why the broker closes the connection.
    Err(Refusal<'a>),
    /// MSG, a push.
    Msg(Msg<'a>),
    /// NOTICE, a push.
    Notice(Notice),
}

impl<'a> Response<'a> {
    /// Decodes a frame's payload.
    ///
    /// # Errors
    ///
    /// A layout fault.
    #[inline]
    pub fn decode(op: Op, payload: &'a [u8]) -> Result<Self, Fault> {
        FieldReader::whole(payload, |r| match op {
            Op::Ok => Reply::read(r).map(Self::Ok),
            Op::Msg => Msg::read(r).map(Self::Msg),
            Op::Err => Refusal::read(r).map(Self::Err),
            Op::Notice => Notice::read(r).map(Self::Notice),
            _ => Err("the peer sent a request; check that the address is a broker's client port"),
        })
        .map_err(|text| Fault::layout(op, text))
    }

    /// Appends the whole frame.
    #[inline]
    pub fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::Ok(reply) => reply.encode(out),
            Self::Err(refusal) => refusal.encode(out),
            Self::Msg(msg) => msg.encode(out),
            Self::Notice(notice) => put_frame(out, Op::Notice, |out| notice.write(out)),
        }
    }
}

/// What an OK carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reply<'a> {
    /// The answer to an op that has no result.
    Empty(Op),
    /// The answer to DECLARE.
    Declared(Declared),
    /// The answer to PUB.
    Published(Published),
    /// The answer to SUB.
    Subscribed(Subscribed),
    /// The answer to CREDIT.
    Credit(CreditWindow),
    /// The answer to ADMIN: the text of a JSON object.
    Admin(&'a [u8]),
}

impl<'a> Reply<'a> {
    #[inline(always)]
    fn read(r: &mut FieldReader<'a>) -> Layout<Self> {
        let op = Op::read(r)?;
        FieldReader::whole(r.bytes32()?, |r| match op {
            Op::Publish => Published::read(r).map(Self::Published),
            Op::Declare => Declared::read(r).map(Self::Declared),
            Op::Subscribe => Subscribed::read(r).map(Self::Subscribed),
            Op::Credit => CreditWindow::read(r).map(Self::Credit),
            Op::Admin => Ok(Self::Admin(r.rest())),
            _ => Ok(Self::Empty(op)),
        })
    }

    /// The op of the request that this answers.
    #[inline]
    pub fn request_op(&self) -> Op {
        match self {
            Self::Empty(op) => *op,
            Self::Declared(_) => Op::Declare,
            Self::Published(_) => Op::Publish,
            Self::Subscribed(_) => Op::Subscribe,
            Self::Credit(_) => Op::Credit,
            Self::Admin(_) => Op::Admin,
        }
    }

    /// Appends the whole OK frame.
    #[inline]
    pub fn encode(&self, out: &mut Vec<u8>) {
        let head = |out: &mut Vec<u8>, result_bytes: usize| {
            put_fixed!(out, 10;
                len32(6 + result_bytes), Op::Ok as u8, self.request_op() as u8, len32(result_bytes),
            );
        };
        match self {
            Self::Published(published) => published.encode(out),
            Self::Empty(_) => head(out, 0),
            Self::Declared(declared) => {
                head(out, 5);
                declared.write(out);
            }
            Self::Subscribed(subscribed) => {
                head(out, 18);
                subscribed.write(out);
            }
            Self::Credit(window) => {
                head(out, 20);
                window.write(out);
            }
            Self::Admin(json) => {
                head(out, json.len());
                out.extend_from_slice(json);
            }
        }
    }
}

/// What an ERR carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refusal<'a> {
    /// Why, for a program.
    pub code: ErrorCode,
    /// The op of the refused request, or [`Op::Err`] where there is none.
    pub request_op: Op,
    /// Why, and what to do next, for a person. Encoding cuts it to 512 bytes.
    pub message: &'a str,
}

impl<'a> Refusal<'a> {
    fn read(r: &mut FieldReader<'a>) -> Layout<Self> {
        let (code, request_op) = (ErrorCode(r.u16()?), Op::read(r)?);
        // The code matters more than the text, so bad UTF-8 only shortens the text.
        let message = r.str16()?.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        Ok(Self { code, request_op, message })
    }

    /// Appends the whole ERR frame.
    pub fn encode(&self, out: &mut Vec<u8>) {
        let message = &self.message[..self.message.floor_char_boundary(MAX_ERROR_TEXT_BYTES)];
        put_frame(out, Op::Err, |out| {
            put_fixed!(out, 3; self.code.0, self.request_op as u8);
            put_str16(out, message.as_bytes());
        });
    }

    /// The `HOST:PORT` that a `STALE_LEADER_EPOCH` error points to.
    pub fn leader(&self) -> Option<&'a str> {
        let rest = self.message.strip_prefix("leader=")?;
        let address = rest.split([' ', ';', ',']).next()?.trim_end_matches([':', '.']);
        (self.code == ErrorCode::STALE_LEADER_EPOCH && !address.is_empty()).then_some(address)
    }
}

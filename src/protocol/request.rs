//! Every frame that a client sends.

use bytes::BufMut;

use super::code::Fault;
use super::field::{FieldReader, len32};
use super::fixed::Fixed;
use super::frame::put_frame;
use super::op::Op;
use super::publish::Publish;
use super::session::{Connect, Declare};
use super::settle::{Ack, Nack};
use super::subscription::{ControlAck, Credit, Heartbeat, Pull, Subscribe};

/// A frame from a client. Each gets one OK or ERR, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Request<'a> {
    /// CONNECT.
    Connect(Connect<'a>),
    /// DECLARE.
    Declare(Declare<'a>),
    /// PUB.
    Publish(Publish<'a>),
    /// SUB.
    Subscribe(Subscribe<'a>),
    /// ACK.
    Ack(Ack),
    /// NACK.
    Nack(Nack),
    /// NACK, with a text of at most 1 KiB that says why the message failed.
    NackWithDetail(Nack, &'a [u8]),
    /// PING.
    Ping,
    /// PULL.
    Pull(Pull<'a>),
    /// HEARTBEAT.
    Heartbeat(Heartbeat),
    /// CONTROL_ACK.
    ControlAck(ControlAck),
    /// CREDIT.
    Credit(Credit),
    /// ADMIN, with its JSON text, which decoding does not parse.
    Admin(&'a [u8]),
}

impl<'a> Request<'a> {
    /// Decodes a frame's payload.
    ///
    /// # Errors
    ///
    /// A layout fault. The broker checks what the fields mean.
    #[inline]
    pub fn decode(op: Op, payload: &'a [u8]) -> Result<Self, Fault> {
        match op {
            Op::Publish => Publish::decode(payload).map(Self::Publish),
            Op::Ack => FieldReader::whole(payload, Ack::read)
                .map(Self::Ack)
                .map_err(|text| Fault::layout(op, text)),
            _ => Self::decode_rare(op, payload),
        }
    }

    // Out of line, so that `decode` stays small enough to inline into a connection's loop.
    fn decode_rare(op: Op, payload: &'a [u8]) -> Result<Self, Fault> {
        FieldReader::whole(payload, |r| match op {
            Op::Connect => Connect::read(r).map(Self::Connect),
            Op::Declare => Declare::read(r).map(Self::Declare),
            Op::Subscribe => Subscribe::read(r).map(Self::Subscribe),
            Op::Nack => Nack::read(r).map(|(nack, detail)| {
                detail.map_or(Self::Nack(nack), |text| Self::NackWithDetail(nack, text))
            }),
            Op::Ping => Ok(Self::Ping),
            Op::Pull => Pull::read(r).map(Self::Pull),
            Op::Heartbeat => Heartbeat::read(r).map(Self::Heartbeat),
            Op::ControlAck => ControlAck::read(r).map(Self::ControlAck),
            Op::Credit => {
                Credit::read(r).and_then(|credit| r.reserved().map(|()| Self::Credit(credit)))
            }
            Op::Admin => r.bytes32().map(Self::Admin),
            _ => Err("only the broker sends OK, ERR, MSG and NOTICE; send a request"),
        })
        .map_err(|text| Fault::layout(op, text))
    }

    /// The op that this request travels under.
    #[inline]
    pub fn op(&self) -> Op {
        match self {
            Self::Connect(_) => Op::Connect,
            Self::Declare(_) => Op::Declare,
            Self::Publish(_) => Op::Publish,
            Self::Subscribe(_) => Op::Subscribe,
            Self::Ack(_) => Op::Ack,
            Self::Nack(_) | Self::NackWithDetail(..) => Op::Nack,
            Self::Ping => Op::Ping,
            Self::Pull(_) => Op::Pull,
            Self::Heartbeat(_) => Op::Heartbeat,
            Self::ControlAck(_) => Op::ControlAck,
            Self::Credit(_) => Op::Credit,
            Self::Admin(_) => Op::Admin,
        }
    }

    /// Appends the whole frame.
    #[inline]
    pub fn encode(&self, out: &mut Vec<u8>) {
        let op = self.op();
        match self {
            Self::Publish(publish) => publish.encode(out),
            Self::Ack(ack) => ack.encode(out),
            Self::Connect(connect) => put_frame(out, op, |out| connect.write(out)),
            Self::Declare(declare) => put_frame(out, op, |out| declare.write(out)),
            Self::Subscribe(subscribe) => put_frame(out, op, |out| subscribe.write(out)),
            Self::Nack(nack) => put_frame(out, op, |out| nack.write(None, out)),
            Self::NackWithDetail(nack, text) => {
                put_frame(out, op, |out| nack.write(Some(text), out))
            }
            Self::Ping => put_frame(out, op, |_| ()),
            Self::Pull(pull) => put_frame(out, op, |out| pull.write(out)),
            Self::Heartbeat(heartbeat) => put_frame(out, op, |out| heartbeat.write(out)),
            Self::ControlAck(answer) => put_frame(out, op, |out| answer.write(out)),
            Self::Credit(credit) => put_frame(out, op, |out| {
                credit.write(out);
                out.put_u32(0);
            }),
            Self::Admin(json) => put_frame(out, op, |out| {
                out.put_u32(len32(json.len()));
                out.extend_from_slice(json);
            }),
        }
    }
}

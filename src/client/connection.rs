//! One connection to one node: buffered frames in both directions.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};

use super::error::Error;
use crate::protocol::{Frame, MAX_FRAME_BYTES, Reply, Request, Response};

const READ_BYTES: usize = 128 << 10;
/// A dead letter or a large message with its tails can be a little over the cap on requests.
const RESPONSE_MAX_BYTES: usize = MAX_FRAME_BYTES + (64 << 10);

pub(super) trait BrokerStream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> BrokerStream for T {}

pub(super) struct Connection {
    pub address: String,
    /// The leader's epoch, as the node last gave it; `None` if it knew of no leader.
    pub epoch: Option<u64>,
    /// The node's id, if it is in a cluster.
    pub node_id: Option<u64>,
    /// The members that it last said it does not hear.
    pub unheard: Vec<u64>,
    pub is_stopping: bool,
    stream: Box<dyn BrokerStream>,
    input: BytesMut,
    pub output: Vec<u8>,
    written: usize,
    /// Frames that are written after `output`, without being copied into it.
    pub bulk: std::collections::VecDeque<Bytes>,
}

impl Connection {
    pub fn new(address: String, stream: Box<dyn BrokerStream>) -> Self {
        let (epoch, node_id, unheard, is_stopping, input, output, bulk) = Default::default();
        Self {
            address,
            epoch,
            node_id,
            unheard,
            is_stopping,
            stream,
            input,
            output,
            written: 0,
            bulk,
        }
    }

    /// Takes the node's answer to `leader get`.
    pub fn learn(&mut self, answer: &serde_json::Value) {
        let unheard = answer["unheard"].as_array().into_iter().flatten();
        self.unheard = unheard.filter_map(serde_json::Value::as_u64).collect();
        self.epoch = answer["leader_id"].as_u64().and(answer["leader_epoch"].as_u64());
        (self.node_id, self.is_stopping) = (answer["node_id"].as_u64(), answer["stopping"] == true);
    }

    fn broken(&self, error: io::Error) -> Error {
        Error::Unreachable(format!("lost the connection to {}: {error}", self.address))
    }

    /// Writes what it can, until some bytes have been read. Dropping it loses nothing.
    pub async fn exchange(&mut self) -> Result<(), Error> {
        std::future::poll_fn(|context| {
            // If the write fails, still read the answers that arrived before the connection broke.
            let written = self.write(context);
            self.input.reserve(READ_BYTES / 8);
            let read = std::pin::pin!(self.stream.read_buf(&mut self.input)).poll(context);
            Poll::Ready(match (read, written) {
                (Poll::Ready(Ok(1..)), _) => Ok(()),
                (Poll::Ready(Ok(0)), _) => Err(self.broken(io::Error::other("it was closed"))),
                (Poll::Ready(Err(error)), _) | (_, Poll::Ready(Err(error))) => {
                    Err(self.broken(error))
                }
                (Poll::Pending, _) => return Poll::Pending,
            })
        })
        .await?;
        if self.input.capacity() == self.input.len() {
            self.input.reserve(READ_BYTES.max(self.input.len()));
        }
        Ok(())
    }

    fn write(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        loop {
            let stream = Pin::new(&mut self.stream);
            if self.written < self.output.len() {
                self.written +=
                    std::task::ready!(stream.poll_write(context, &self.output[self.written..]))?;
                if self.written == self.output.len() {
                    self.output.clear();
                    self.written = 0;
                }
            } else if let Some(front) = self.bulk.front_mut() {
                front.advance(std::task::ready!(stream.poll_write(context, front))?);
                self.bulk.pop_front_if(|front| front.is_empty());
            } else {
                return stream.poll_flush(context);
            }
        }
    }

    fn garbled(&self) -> Error {
        Error::Protocol(format!(
            "{} does not answer in the MortarMQ protocol; check that it is a client port, and \
             whether it needs TLS",
            self.address
        ))
    }

    /// The frame that starts at this place in the input, once all of it has arrived.
    fn frame_at(&self, start: usize) -> Result<Option<Frame<'_>>, Error> {
        Frame::split(&self.input[start..], RESPONSE_MAX_BYTES).map_err(|_| self.garbled())
    }

    /// Takes every whole frame that has arrived.
    pub fn frames(&mut self) -> Result<Bytes, Error> {
        let mut whole = 0;
        while let Some(frame) = self.frame_at(whole)? {
            whole += frame.wire_bytes();
        }
        Ok(self.input.split_to(whole).freeze())
    }

    /// Sends a request when nothing else is under way, and waits for its answer.
    pub async fn call<T>(
        &mut self,
        request: Request<'_>,
        take: impl FnOnce(Reply<'_>) -> Option<T>,
    ) -> Result<T, Error> {
        request.encode(&mut self.output);
        loop {
            if let Some(frame) = self.frame_at(0)? {
                let (response, used) =
                    (Response::decode(frame.op, frame.payload), frame.wire_bytes());
                let answer = match response.map_err(|_| self.garbled())? {
                    Response::Ok(reply) => take(reply).ok_or_else(Error::unexpected),
                    Response::Err(refusal) => Err(Error::answered(refusal)),
                    _ => Err(Error::unexpected()),
                };
                self.input.advance(used);
                return answer;
            }
            self.exchange().await?;
        }
    }

    pub async fn admin(&mut self, json: &[u8]) -> Result<serde_json::Value, Error> {
        self.call(Request::Admin(json), json_of).await
    }
}

/// The object in the answer to ADMIN.
pub(super) fn json_of(reply: Reply<'_>) -> Option<serde_json::Value> {
    if let Reply::Admin(json) = reply { serde_json::from_slice(json).ok() } else { None }
}

/// The responses in whole frames.
pub(super) fn responses(mut frames: &[u8]) -> impl Iterator<Item = Result<Response<'_>, Error>> {
    std::iter::from_fn(move || {
        let frame = Frame::split(frames, usize::MAX).ok()??;
        frames = &frames[frame.wire_bytes()..];
        let response = Response::decode(frame.op, frame.payload);
        Some(response.map_err(|fault| Error::Protocol(fault.to_string())))
    })
}

//! Presents a WebSocket as a byte stream, with one whole native frame in each binary message.

use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use async_tungstenite::WebSocketStream;
use async_tungstenite::tungstenite::error::ProtocolError;
use async_tungstenite::tungstenite::protocol::frame::coding::{CloseCode, Control, Data, OpCode};
use async_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};
use async_tungstenite::tungstenite::{Error, Message};
use bytes::{Buf, Bytes};
use futures_lite::{AsyncRead, AsyncWrite};
use futures_util::{FutureExt, SinkExt, StreamExt};
use mortarmq::protocol::MAX_FRAME_BYTES;
use mortarmq_shards::runtime::BoxedStream;

use super::metered::Metered;
use crate::listener::session::{Framing, Transport};

/// Stands in for a message that is not exactly one frame. The session refuses it as a bad length.
const NOT_A_FRAME: &[u8] = &[0; 4];
/// Tungstenite's buffer never shrinks, so it is replaced after a message larger than this.
const BUFFER_BYTES: usize = 4 << 10;
const WRITE_BYTES: usize = 64 << 10;

/// Wraps a stream whose WebSocket handshake is done.
pub fn transport(stream: BoxedStream) -> Transport {
    let (metered, framing) = (Metered::new(stream), Rc::<Framing>::default());
    let framed = Framed {
        socket: open(&metered),
        metered,
        unread: Bytes::new(),
        whole: false,
        framing: framing.clone(),
        fault: None,
        closed: false,
    };
    Transport { stream: Box::new(framed), framing: Some(framing) }
}

pub fn config() -> Option<WebSocketConfig> {
    let most = Some(MAX_FRAME_BYTES + 4);
    let config = WebSocketConfig::default().max_message_size(most).max_frame_size(most);
    // Without a cap on output, a client that sends pings and reads no pongs would fill memory.
    let config = config.write_buffer_size(0).max_write_buffer_size(BUFFER_BYTES);
    Some(config.read_buffer_size(BUFFER_BYTES))
}

fn open(metered: &Metered) -> WebSocketStream<Metered> {
    let socket = WebSocketStream::from_raw_socket(metered.clone(), Role::Server, config());
    socket.now_or_never().expect("there is no handshake to wait for")
}

struct Framed {
    socket: WebSocketStream<Metered>,
    metered: Metered,
    /// The rest of the current message, once that is `whole`.
    unread: Bytes,
    whole: bool,
    framing: Rc<Framing>,
    /// What the client did wrong in WebSocket's own terms.
    fault: Option<CloseCode>,
    /// Our Close has been staged.
    closed: bool,
}

/// The size of the frame at the front of `bytes`, according to its length prefix.
fn frame_bytes(bytes: &[u8]) -> Option<usize> {
    Some(4 + u32::from_be_bytes(*bytes.first_chunk()?) as usize)
}

impl Framed {
    /// Frees the current message, once it has been read to its end.
    fn release(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.whole && self.unread.is_empty() {
            self.unread = Bytes::new();
            if self.framing.withheld.get() > BUFFER_BYTES {
                ready!(self.socket.poll_flush_unpin(context)).map_err(io::Error::other)?;
                self.socket = open(&self.metered);
            }
            self.whole = false;
            self.framing.withheld.set(0);
        }
        Poll::Ready(Ok(()))
    }

    /// Waits until there is something to read, and returns `false` at the end of the input.
    fn fill(&mut self, context: &mut Context<'_>) -> Poll<io::Result<bool>> {
        ready!(self.release(context))?;
        while !self.whole {
            let next = self.socket.poll_next_unpin(context);
            let passed = std::mem::take(&mut self.metered.meter().passed);
            self.framing.withheld.update(|bytes| bytes + passed);
            let fault;
            (self.unread, fault) = match ready!(next) {
                Some(Ok(Message::Binary(frame))) if frame_bytes(&frame) == Some(frame.len()) => {
                    (frame, None)
                }
                Some(Ok(Message::Binary(_))) => (NOT_A_FRAME.into(), None),
                Some(Ok(Message::Text(_))) => (NOT_A_FRAME.into(), Some(CloseCode::Unsupported)),
                Some(Err(Error::Capacity(_))) => (NOT_A_FRAME.into(), Some(CloseCode::Size)),
                Some(Ok(Message::Ping(_) | Message::Pong(_))) => {
                    self.framing.heard.set(true);
                    continue;
                }
                None | Some(Err(Error::Protocol(ProtocolError::ResetWithoutClosingHandshake))) => {
                    return Poll::Ready(Ok(false));
                }
                Some(_) => {
                    self.fault.get_or_insert(CloseCode::Protocol);
                    return Poll::Ready(Ok(false));
                }
            };
            self.fault = self.fault.or(fault);
            self.whole = true;
        }
        Poll::Ready(Ok(true))
    }
}

impl AsyncRead for Framed {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        out: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        if self.closed {
            // The socket is only being drained.
            return Pin::new(&mut self.metered.meter().stream).poll_read(context, out);
        }
        self.metered.meter().allowance = out.len();
        let mut filled = 0;
        while filled < out.len() {
            match self.fill(context) {
                Poll::Ready(Ok(true)) => {}
                other if filled == 0 => return other.map_ok(|_| 0),
                _ => break,
            }
            let count = self.unread.len().min(out.len() - filled);
            self.unread.copy_to_slice(&mut out[filled..filled + count]);
            filled += count;
        }
        Poll::Ready(Ok(filled))
    }
}

impl AsyncWrite for Framed {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.as_mut().poll_flush(context))?;
        let meter = &mut *self.metered.meter();
        let (mut rest, continued) = (bytes, meter.unwritten > 0);
        while !rest.is_empty() && bytes.len() - rest.len() < WRITE_BYTES {
            if meter.unwritten == 0 {
                let size = frame_bytes(rest).expect("output is whole frames");
                meter.start_output(OpCode::Data(Data::Binary), size);
            }
            let piece;
            (piece, rest) = rest.split_at(meter.unwritten.min(WRITE_BYTES));
            meter.stage(piece);
            if continued {
                // A pong cannot be written inside a message, and reading waits until it is written.
                // So poll again, in case this piece ended the message.
                context.waker().wake_by_ref();
                break;
            }
        }
        Poll::Ready(Ok(bytes.len() - rest.len()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.metered.meter().unwritten == 0 && !self.closed {
            ready!(self.socket.poll_flush_unpin(context)).map_err(io::Error::other)?;
            if self.framing.wants_ping.take() {
                self.metered.meter().stage_control(Control::Ping, &[]);
            }
        }
        Pin::new(&mut self.metered).poll_flush(context)
    }

    fn poll_close(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.as_mut().poll_flush(context))?;
        // A client that stopped reading inside a message cannot be sent a Close.
        if !std::mem::replace(&mut self.closed, true) && self.metered.meter().unwritten == 0 {
            let status = self.fault.or(self.framing.close_code.get()).unwrap_or(CloseCode::Normal);
            self.metered.meter().stage_control(Control::Close, &u16::from(status).to_be_bytes());
            ready!(self.as_mut().poll_flush(context))?;
        }
        Pin::new(&mut self.metered).poll_close(context)
    }
}

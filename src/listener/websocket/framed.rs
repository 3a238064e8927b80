//! Presents a WebSocket as a byte stream, with one whole native frame in each binary message.

use std::cell::Cell;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use async_tungstenite::WebSocketStream;
use async_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};
use async_tungstenite::tungstenite::{Error, Message};
use bytes::{Buf, Bytes};
use futures_lite::{AsyncRead, AsyncWrite};
use futures_util::{FutureExt, SinkExt, StreamExt};
use mortarmq::protocol::MAX_FRAME_BYTES;
use mortarmq_shards::runtime::Stream;

use super::metered::Metered;
use crate::listener::session::traits::Transport;

/// Stands in for a message that is not exactly one frame. The session refuses it as a bad length.
const NOT_A_FRAME: &[u8] = &[0; 4];
/// Tungstenite's buffer never shrinks, so it is replaced after a message larger than this.
const BUFFER_BYTES: usize = 4 << 10;
const WRITE_BYTES: usize = 64 << 10;

/// Wraps a stream whose WebSocket handshake is done.
pub fn transport(stream: Stream) -> Transport {
    let (metered, withheld) = (Metered::new(stream), Rc::<Cell<usize>>::default());
    let framed = Framed {
        socket: open(&metered),
        metered,
        unread: Bytes::new(),
        whole: false,
        withheld: withheld.clone(),
    };
    Transport { stream: Box::new(framed), withheld }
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
    /// The memory that the current message takes.
    withheld: Rc<Cell<usize>>,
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
            if self.withheld.get() > BUFFER_BYTES {
                ready!(self.socket.poll_flush_unpin(context)).map_err(io::Error::other)?;
                self.socket = open(&self.metered);
            }
            self.whole = false;
            self.withheld.set(0);
        }
        Poll::Ready(Ok(()))
    }

    /// Waits until there is something to read, and returns `false` at the end of the input.
    fn fill(&mut self, context: &mut Context<'_>) -> Poll<io::Result<bool>> {
        ready!(self.release(context))?;
        while !self.whole {
            let next = self.socket.poll_next_unpin(context);
            self.withheld.update(|bytes| bytes + self.metered.take_passed());
            self.unread = match ready!(next) {
                Some(Ok(Message::Binary(frame))) if frame_bytes(&frame) == Some(frame.len()) => {
                    frame
                }
                Some(Ok(Message::Binary(_) | Message::Text(_)) | Err(Error::Capacity(_))) => {
                    NOT_A_FRAME.into()
                }
                Some(Ok(Message::Ping(_) | Message::Pong(_))) => continue,
                _ => return Poll::Ready(Ok(false)),
            };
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
        self.metered.allow(out.len());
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
        let (mut rest, continued) = (bytes, self.metered.unwritten() > 0);
        while !rest.is_empty() && bytes.len() - rest.len() < WRITE_BYTES {
            if self.metered.unwritten() == 0 {
                self.metered.start_message(frame_bytes(rest).expect("output is whole frames"));
            }
            let piece;
            (piece, rest) = rest.split_at(self.metered.unwritten().min(WRITE_BYTES));
            self.metered.continue_message(piece);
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
        match self.metered.unwritten() {
            0 => self.socket.poll_flush_unpin(context).map_err(io::Error::other),
            _ => Pin::new(&mut self.metered).poll_flush(context),
        }
    }

    fn poll_close(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.socket.poll_close_unpin(context).map_err(io::Error::other)
    }
}

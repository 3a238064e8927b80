//! Presents a WebSocket as a byte stream, with one whole frame in each binary message.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use async_tungstenite::WebSocketStream;
use async_tungstenite::tungstenite::handshake::server::{ErrorResponse, Request, Response};
use async_tungstenite::tungstenite::http::StatusCode;
use async_tungstenite::tungstenite::protocol::WebSocketConfig;
use async_tungstenite::tungstenite::{Error, Message};
use bytes::{Buf, Bytes};
use futures_lite::{AsyncRead, AsyncWrite};
use futures_util::{SinkExt, StreamExt};
use mortarmq::protocol::MAX_FRAME_BYTES;
use mortarmq_shards::settings::Stream;

use crate::config::value::origin;

/// Stands in for a message that is not exactly one frame. The session refuses it as a bad length.
const NOT_A_FRAME: &[u8] = &[0; 4];

/// Shakes hands with a page from one of `origins`.
pub async fn accept(stream: Stream, origins: &[String]) -> Option<Stream> {
    #[allow(clippy::result_large_err, reason = "tungstenite sets this signature")]
    let check = |request: &Request, response: Response| {
        let given = request.headers().get("origin").and_then(|given| origin(given.to_str().ok()?));
        if given.is_some_and(|given| origins.contains(&given)) {
            return Ok(response);
        }
        let mut refusal = ErrorResponse::new(Some(
            "this Origin is not allowed; add it to ws_origins\n".to_owned(),
        ));
        *refusal.status_mut() = StatusCode::FORBIDDEN;
        Err(refusal)
    };
    let most = Some(MAX_FRAME_BYTES + 4);
    let config = WebSocketConfig::default()
        .read_buffer_size(4096)
        .max_message_size(most)
        .max_frame_size(most);
    let socket =
        async_tungstenite::accept_hdr_async_with_config(stream, check, Some(config)).await.ok()?;
    Some(Box::new(Framed { socket, unread: Bytes::new() }))
}

struct Framed {
    socket: WebSocketStream<Stream>,
    unread: Bytes,
}

/// The size of the frame at the front of `bytes`, by its own word.
fn frame_bytes(bytes: &[u8]) -> Option<usize> {
    Some(4 + u32::from_be_bytes(*bytes.first_chunk()?) as usize)
}

impl AsyncRead for Framed {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        out: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let mut filled = 0;
        while filled < out.len() {
            if self.unread.is_empty() {
                self.unread = match self.socket.poll_next_unpin(context) {
                    Poll::Pending if filled == 0 => return Poll::Pending,
                    Poll::Ready(Some(Ok(Message::Binary(frame))))
                        if frame_bytes(&frame) == Some(frame.len()) =>
                    {
                        frame
                    }
                    Poll::Ready(Some(
                        Ok(Message::Binary(_) | Message::Text(_)) | Err(Error::Capacity(_)),
                    )) => NOT_A_FRAME.into(),
                    Poll::Ready(Some(Ok(Message::Ping(_) | Message::Pong(_)))) if filled == 0 => {
                        context.waker().wake_by_ref();
                        return Poll::Pending;
                    }
                    _ => break,
                };
            }
            let count = self.unread.len().min(out.len() - filled);
            self.unread.copy_to_slice(&mut out[filled..filled + count]);
            filled += count;
        }
        Poll::Ready(Ok(filled))
    }
}

impl AsyncWrite for Framed {
    /// `bytes` always starts at a frame, since only whole ones are ever taken.
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.socket.poll_flush_unpin(context)).map_err(io::Error::other)?;
        let mut rest = bytes;
        while let Some(frame) = frame_bytes(rest).and_then(|length| rest.get(..length))
            && bytes.len() - rest.len() < 64 << 10
            && self.socket.poll_ready_unpin(context).map_err(io::Error::other)?.is_ready()
        {
            self.socket
                .start_send_unpin(Message::binary(frame.to_vec()))
                .map_err(io::Error::other)?;
            rest = &rest[frame.len()..];
        }
        if rest.len() == bytes.len() {
            Poll::Pending
        } else {
            Poll::Ready(Ok(bytes.len() - rest.len()))
        }
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.socket.poll_flush_unpin(context).map_err(io::Error::other)
    }

    fn poll_close(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.socket.poll_close_unpin(context).map_err(io::Error::other)
    }
}

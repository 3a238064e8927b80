//! The bytes between a session and hyper, which never sees the socket.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

#[derive(Default)]
pub struct Buffers {
    pub input: VecDeque<u8>,
    /// The client has closed its side.
    pub has_ended: bool,
    /// What hyper has written since the session last took it.
    pub output: Vec<u8>,
}

/// It wakes nobody: the session polls hyper after each change.
pub struct Pipe<'a>(pub &'a RefCell<Buffers>);

impl hyper::rt::Read for Pipe<'_> {
    fn poll_read(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        mut out: hyper::rt::ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        let Buffers { input, has_ended, .. } = &mut *self.0.borrow_mut();
        if input.is_empty() && !*has_ended {
            return Poll::Pending;
        }
        let bytes = input.as_slices().0.len().min(out.remaining());
        out.put_slice(&input.as_slices().0[..bytes]);
        input.drain(..bytes);
        Poll::Ready(Ok(()))
    }
}

impl hyper::rt::Write for Pipe<'_> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Poll::Ready(io::Write::write_vectored(&mut self.0.borrow_mut().output, parts))
    }

    /// Otherwise hyper would keep a buffer as large as its largest response.
    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

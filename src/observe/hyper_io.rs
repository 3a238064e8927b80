//! Lets hyper use a glommio socket.

use std::cell::Cell;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use futures_lite::{AsyncRead, AsyncWrite};
use glommio::net::TcpStream;

pub struct Io<'a> {
    socket: TcpStream,
    idle_since: &'a Cell<Option<Instant>>,
}

impl<'a> Io<'a> {
    /// Each write moves `idle_since` to the current time, unless it is `None`.
    pub fn new(socket: TcpStream, idle_since: &'a Cell<Option<Instant>>) -> Self {
        Self { socket, idle_since }
    }
}

impl hyper::rt::Read for Io<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        mut out: hyper::rt::ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        let mut bytes = [0; 2048];
        let room = out.remaining().min(bytes.len());
        let read = ready!(Pin::new(&mut self.socket).poll_read(context, &mut bytes[..room]))?;
        out.put_slice(&bytes[..read]);
        Poll::Ready(Ok(()))
    }
}

impl hyper::rt::Write for Io<'_> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        // A fast reader never fills the socket, so without this a long body would never yield.
        if glommio::executor().need_preempt() {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let written = ready!(Pin::new(&mut self.socket).poll_write(context, bytes));
        self.idle_since.update(|since| since.map(|_| Instant::now()));
        Poll::Ready(written)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_close(context)
    }
}

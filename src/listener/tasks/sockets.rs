//! Clients' sockets, all watched by one edge-triggered epoll for each executor.
//!
//! Glommio arms a new poll after every read, and cancels it at the next. For clients that send one
//! small request at a time, that is a seventh of the broker's work.

use std::cell::{Cell, RefCell};
use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, RawFd};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures_lite::{AsyncRead, AsyncWrite};
use glommio::io::PollableFd;
use glommio::net::TcpStream;
use mio::unix::SourceFd;
use mio::{Events, Interest, Token};
use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, recv, send, sendmsg};
use slab::Slab;

/// The most sockets that one turn wakes, so that the shards get theirs in between.
const EVENTS: usize = 128;
const SENDING: MsgFlags = MsgFlags::MSG_DONTWAIT.union(MsgFlags::MSG_NOSIGNAL);

pub struct Sockets {
    epoll: RefCell<mio::Poll>,
    watched: RefCell<Slab<Rc<[Readiness; 2]>>>,
}

/// What is known of reading from a socket, or of writing to it.
#[derive(Default)]
struct Readiness {
    /// It has been drained, and nothing has happened since.
    is_blocked: Cell<bool>,
    /// It has ended or failed, which epoll will not report again.
    is_closed: Cell<bool>,
    waker: Cell<Option<Waker>>,
}

impl Readiness {
    fn wake(&self, is_closed: bool) {
        self.is_blocked.set(false);
        self.is_closed.update(|before| before || is_closed);
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }

    /// Makes a system call for up to `bytes`, unless it is known that it would block.
    fn poll(
        &self,
        context: &Context<'_>,
        bytes: usize,
        call: impl FnOnce() -> nix::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        if !self.is_blocked.get() {
            let result = call();
            let is_short = result.is_ok_and(|done| (1..bytes).contains(&done));
            self.is_blocked
                .set(result == Err(Errno::EAGAIN) || (is_short && !self.is_closed.get()));
            if result != Err(Errno::EAGAIN) {
                return Poll::Ready(Ok(result?));
            }
        }
        let known = self.waker.take().filter(|known| known.will_wake(context.waker()));
        self.waker.set(known.or_else(|| Some(context.waker().clone())));
        Poll::Pending
    }
}

impl Sockets {
    pub fn start() -> io::Result<Rc<Self>> {
        let sockets =
            Rc::new(Self { epoll: RefCell::new(mio::Poll::new()?), watched: RefCell::default() });
        let ready = PollableFd::<RawFd>::new(sockets.epoll.borrow().as_raw_fd())?;
        glommio::spawn_local(sockets.clone().watch(ready)).detach();
        Ok(sockets)
    }

    async fn watch(self: Rc<Self>, ready: PollableFd<RawFd>) {
        let mut events = Events::with_capacity(EVENTS);
        loop {
            // Either call can only be interrupted, and the next turn makes up for that.
            _ = ready.readable().await;
            _ = self.epoll.borrow_mut().poll(&mut events, Some(Duration::ZERO));
            let watched = self.watched.borrow();
            for event in &events {
                let Some([input, output]) = watched.get(event.token().0).map(Rc::as_ref) else {
                    continue;
                };
                let has_ended = event.is_read_closed() || event.is_error();
                if event.is_readable() || has_ended {
                    // A read also stops short at urgent data, with more behind it.
                    input.wake(has_ended || event.is_priority());
                }
                if output.is_blocked.get() && (event.is_writable() || has_ended) {
                    output.wake(false);
                }
            }
        }
    }

    pub fn adopt(self: &Rc<Self>, stream: TcpStream) -> io::Result<Socket> {
        let watched = &mut *self.watched.borrow_mut();
        let (entry, interest) =
            (watched.vacant_entry(), Interest::READABLE | Interest::WRITABLE | Interest::PRIORITY);
        let key = entry.key();
        let mut source = SourceFd(&stream.as_raw_fd());
        self.epoll.borrow().registry().register(&mut source, Token(key), interest)?;
        let sides = entry.insert(Rc::default()).clone();
        Ok(Socket { stream, sides, sockets: self.clone(), key })
    }
}

pub struct Socket {
    /// Closing it also ends the watch.
    stream: TcpStream,
    /// Reading, and writing.
    sides: Rc<[Readiness; 2]>,
    sockets: Rc<Sockets>,
    key: usize,
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.sockets.watched.borrow_mut().remove(self.key);
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let descriptor = self.stream.as_raw_fd();
        self.sides[0]
            .poll(context, buffer.len(), || recv(descriptor, buffer, MsgFlags::MSG_DONTWAIT))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.sides[1].poll(context, bytes.len(), || send(self.stream.as_raw_fd(), bytes, SENDING))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let (descriptor, bytes) = (self.stream.as_raw_fd(), pieces.iter().map(|it| it.len()).sum());
        self.sides[1].poll(context, bytes, || sendmsg::<()>(descriptor, pieces, &[], SENDING, None))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_close(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_close(context)
    }
}

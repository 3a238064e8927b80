//! The bodies of HTTP answers. Clients share them, and slow clients cannot fill memory with them.

use std::cell::{Cell, RefCell};
use std::io;
use std::pin::{Pin, pin};
use std::rc::{Rc, Weak};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use hyper::body::{Frame, SizeHint};

use super::chunks::ChunkedText;
use mortarmq_shards::runtime::sleep;

/// No new body is made while those that are still being read take more than this.
const HELD_MAX_BYTES: usize = 64 << 20;
/// Over that limit, a body is dropped once no client has read from it for this long.
const UNREAD: Duration = Duration::from_secs(1);
/// Over that limit, a body is also dropped at this age. The scrape that waits for its memory then
/// still has half of Prometheus's default timeout.
const OLD: Duration = Duration::from_secs(5);
const RECHECK: Duration = Duration::from_millis(10);

struct BodyChunks {
    /// Emptied when the body is dropped to make room.
    chunks: RefCell<Vec<Bytes>>,
    bytes: usize,
    made: Instant,
    taken: Cell<Instant>,
}

/// One reader's position in a body.
#[derive(Clone)]
pub struct Body {
    shared: Rc<BodyChunks>,
    next: usize,
    left_bytes: usize,
    /// When the reader's connection last made progress.
    progress: Rc<Cell<Option<Instant>>>,
}

impl Body {
    fn new(chunks: Vec<Bytes>) -> Self {
        let (bytes, made) = (chunks.iter().map(Bytes::len).sum(), Instant::now());
        let shared = BodyChunks { chunks: chunks.into(), bytes, made, taken: made.into() };
        Self { shared: Rc::new(shared), next: 0, left_bytes: bytes, progress: Rc::default() }
    }

    /// Sets `progress` to the current time whenever the reader takes a chunk.
    pub fn noting(self, progress: Rc<Cell<Option<Instant>>>) -> Self {
        Self { progress, ..self }
    }
}

impl From<Vec<u8>> for Body {
    fn from(bytes: Vec<u8>) -> Self {
        Self::new(vec![bytes.into()])
    }
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        if self.left_bytes == 0 {
            return Poll::Ready(None);
        }
        // A fast reader never fills the socket, so without this a long body would never yield.
        ready!(pin!(glommio::yield_if_needed()).poll(context));
        // The body was dropped. Closing short of the Content-Length tells the client that it is
        // truncated.
        let Some(chunk) = self.shared.chunks.borrow().get(self.next).cloned() else {
            return Poll::Ready(Some(Err(io::ErrorKind::TimedOut.into())));
        };
        self.shared.taken.set(Instant::now());
        self.progress.set(Some(Instant::now()));
        (self.next, self.left_bytes) = (self.next + 1, self.left_bytes - chunk.len());
        Poll::Ready(Some(Ok(Frame::data(chunk))))
    }

    fn is_end_stream(&self) -> bool {
        self.left_bytes == 0
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.left_bytes as u64)
    }
}

/// The bodies that are still being read, oldest first.
#[derive(Default)]
pub struct Bodies(Vec<Weak<BodyChunks>>);

impl Bodies {
    pub fn hold(&mut self, text: ChunkedText) -> Body {
        let body = Body::new(text.into_chunks());
        self.0.push(Rc::downgrade(&body.shared));
        body
    }

    /// Waits until another body may be made.
    pub async fn room(&mut self) {
        while !self.make_room(Instant::now()) {
            sleep(RECHECK).await;
        }
    }

    fn make_room(&mut self, now: Instant) -> bool {
        let mut held: usize = self.0.iter().filter_map(Weak::upgrade).map(|body| body.bytes).sum();
        self.0.retain(|body| {
            let Some(body) = body.upgrade() else { return false };
            let is_slow = now - body.taken.get() >= UNREAD || now - body.made >= OLD;
            let gives_way = held > HELD_MAX_BYTES && is_slow;
            if gives_way {
                held -= body.bytes;
                body.chunks.take();
            }
            !gives_way
        });
        held <= HELD_MAX_BYTES
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::block_on;
    use hyper::body::Body as _;

    use super::*;

    fn hold(bodies: &mut Bodies) -> Body {
        let mut text = ChunkedText::default();
        text.push(&vec![0; HELD_MAX_BYTES / 2 + 1]);
        bodies.hold(text)
    }

    fn is_whole(mut body: Body) -> bool {
        let frame = std::future::poll_fn(|context| Pin::new(&mut body).poll_frame(context));
        block_on(frame).unwrap().is_ok() && body.is_end_stream()
    }

    #[test]
    fn a_slow_reader_is_cut_off_only_when_its_body_is_in_the_way() {
        let mut bodies = Bodies::default();
        let first = hold(&mut bodies);
        assert!(bodies.make_room(Instant::now() + OLD));
        let second = hold(&mut bodies);
        assert!(!bodies.make_room(first.shared.made));
        assert!(bodies.make_room(Instant::now() + UNREAD));
        assert_eq!([first, second].map(is_whole), [false, true]);
    }

    #[test]
    fn a_reader_that_goes_on_has_longer_but_not_for_ever() {
        let mut bodies = Bodies::default();
        let both = [hold(&mut bodies), hold(&mut bodies)];
        for (age, has_room) in [(OLD / 2, false), (OLD, true)] {
            let now = both[0].shared.made + age;
            both.iter().for_each(|body| body.shared.taken.set(now));
            assert_eq!(bodies.make_room(now), has_room);
        }
    }
}

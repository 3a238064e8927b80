//! The socket under a WebSocket. It keeps tungstenite, which would buffer whole messages in both
//! directions, within the memory budget.

use std::cell::RefCell;
use std::io::{self, Cursor};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use async_tungstenite::tungstenite::protocol::frame::FrameHeader;
use async_tungstenite::tungstenite::protocol::frame::coding::{Control, Data, OpCode};
use bytes::{Buf, BytesMut};
use futures_lite::{AsyncRead, AsyncWrite};
use mortarmq_shards::runtime::BoxedStream;

const READ_BYTES: usize = 16 << 10;

/// A socket whose reads never cross the end of a WebSocket frame. So between two messages
/// tungstenite holds nothing, and can be replaced. Clones share the socket.
#[derive(Clone)]
pub struct Metered(Rc<RefCell<Inner>>);

struct Inner {
    stream: BoxedStream,
    /// Read from the socket, and not yet passed to tungstenite.
    ahead: BytesMut,
    /// The client has sent its Close. Tungstenite would answer that at once, ahead of the replies
    /// that are still due, so it is shown the end of the input instead.
    closed: bool,
    /// The bytes left in the current WebSocket frame, and whether it is a data frame.
    frame: (u64, bool),
    /// How many more bytes may be read from the socket.
    allowance: usize,
    /// The bytes of data frames that were passed on since `take_passed`.
    passed: usize,
    /// Encoded messages that are not written to the socket yet.
    staged: Vec<u8>,
    /// How many bytes of the last message are still to be staged.
    unwritten: usize,
}

impl Metered {
    pub fn new(stream: BoxedStream) -> Self {
        let (ahead, frame, allowance, passed, staged, unwritten) = Default::default();
        let inner =
            Inner { stream, closed: false, ahead, frame, allowance, passed, staged, unwritten };
        Self(Rc::new(RefCell::new(inner)))
    }

    /// Lets this many more bytes be read from the socket.
    pub fn allow(&self, bytes: usize) {
        self.0.borrow_mut().allowance = bytes;
    }

    /// How many bytes of messages it has passed on since the last call.
    pub fn take_passed(&self) -> usize {
        std::mem::take(&mut self.0.borrow_mut().passed)
    }

    /// Begins a binary message of this size, which goes out piece by piece.
    pub fn start_message(&self, bytes: usize) {
        let inner = &mut *self.0.borrow_mut();
        let header = FrameHeader { opcode: OpCode::Data(Data::Binary), ..FrameHeader::default() };
        header.format(bytes as u64, &mut inner.staged).expect("a vector takes every write");
        inner.unwritten = bytes;
    }

    /// Sends a control frame with the next flush. It must not be inside a message.
    pub fn stage_control(&self, control: Control, payload: &[u8]) {
        let inner = &mut *self.0.borrow_mut();
        assert_eq!(inner.unwritten, 0, "a control frame goes between messages");
        let header = FrameHeader { opcode: OpCode::Control(control), ..FrameHeader::default() };
        header.format(payload.len() as u64, &mut inner.staged).expect("a vector takes every write");
        inner.staged.extend_from_slice(payload);
    }

    /// Reads the socket itself, to drain it.
    pub fn poll_discard(
        &self,
        context: &mut Context<'_>,
        out: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0.borrow_mut().stream).poll_read(context, out)
    }

    pub fn continue_message(&self, piece: &[u8]) {
        let inner = &mut *self.0.borrow_mut();
        inner.staged.extend_from_slice(piece);
        inner.unwritten -= piece.len();
    }

    /// How many bytes of the outgoing message are still to be given to `continue_message`.
    pub fn unwritten(&self) -> usize {
        self.0.borrow().unwritten
    }
}

impl Inner {
    fn start_frame(&mut self) -> io::Result<()> {
        let mut cursor = Cursor::new(&self.ahead);
        if let Some((header, length)) = FrameHeader::parse(&mut cursor).map_err(io::Error::other)? {
            self.closed |= header.opcode == OpCode::Control(Control::Close);
            let is_data = matches!(header.opcode, OpCode::Data(_));
            self.frame = (length.saturating_add(cursor.position()), is_data);
        }
        Ok(())
    }

    fn read_ahead(&mut self, context: &mut Context<'_>) -> Poll<io::Result<usize>> {
        if self.allowance == 0 {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let mut chunk = [0; READ_BYTES];
        let chunk = &mut chunk[..self.allowance.min(READ_BYTES)];
        let read = ready!(Pin::new(&mut self.stream).poll_read(context, chunk))?;
        self.allowance -= read;
        self.ahead.extend_from_slice(&chunk[..read]);
        Poll::Ready(Ok(read))
    }

    fn write_staged(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.staged.is_empty() {
            match ready!(Pin::new(&mut self.stream).poll_write(context, &self.staged))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => drop(self.staged.drain(..written)),
            }
        }
        self.staged = Vec::new();
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for Metered {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        out: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let inner = &mut *self.0.borrow_mut();
        loop {
            if inner.frame.0 == 0 {
                inner.start_frame()?;
            }
            if inner.closed {
                return Poll::Ready(Ok(0));
            }
            let count = inner.frame.0.min(inner.ahead.len().min(out.len()) as u64) as usize;
            if count > 0 {
                inner.ahead.copy_to_slice(&mut out[..count]);
                inner.frame.0 -= count as u64;
                inner.passed += if inner.frame.1 { count } else { 0 };
                return Poll::Ready(Ok(count));
            }
            if inner.ahead.is_empty() {
                // An idle connection keeps no buffer.
                inner.ahead = BytesMut::new();
            }
            if ready!(inner.read_ahead(context))? == 0 {
                return Poll::Ready(Ok(0));
            }
        }
    }
}

/// Tungstenite writes only control frames, which must not land inside a message.
impl AsyncWrite for Metered {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let inner = &mut *self.0.borrow_mut();
        ready!(inner.write_staged(context))?;
        match inner.unwritten {
            0 => Pin::new(&mut inner.stream).poll_write(context, bytes),
            _ => Poll::Pending,
        }
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let inner = &mut *self.0.borrow_mut();
        ready!(inner.write_staged(context))?;
        Pin::new(&mut inner.stream).poll_flush(context)
    }

    fn poll_close(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0.borrow_mut().stream).poll_close(context)
    }
}

//! The socket under a WebSocket. It keeps tungstenite, which would buffer whole messages in both
//! directions, within the memory budget.

use std::cell::{RefCell, RefMut};
use std::io::{self, Cursor};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use async_tungstenite::tungstenite::protocol::frame::FrameHeader;
use async_tungstenite::tungstenite::protocol::frame::coding::{Control, OpCode};
use bytes::{Buf, BytesMut};
use futures_lite::{AsyncRead, AsyncWrite};
use mortarmq::protocol::MAX_FRAME_BYTES;
use mortarmq_shards::runtime::BoxedStream;

const READ_BYTES: usize = 16 << 10;
/// Tungstenite allocates all of a frame when it sees the header, and the first byte there can cost a
/// huge page. So it sees the header of a larger frame only once that much of it has come.
const HUGE_PAGE_BYTES: usize = 2 << 20;

/// A socket whose reads never cross the end of a WebSocket frame. So between two messages
/// tungstenite holds nothing, and can be replaced. Clones share the socket.
#[derive(Clone)]
pub struct Metered(Rc<RefCell<Meter>>);

pub struct Meter {
    pub stream: BoxedStream,
    /// Read from the socket, and not yet passed to tungstenite.
    ahead: BytesMut,
    /// The client has sent its Close. Tungstenite would answer that at once, ahead of the replies
    /// that are still due, so it is shown the end of the input instead.
    closed: bool,
    /// The bytes left in the current WebSocket frame, and whether it is a data frame.
    frame: (u64, bool),
    /// How many more bytes may be read from the socket.
    pub allowance: usize,
    /// The bytes of data frames that were received since this was last reset.
    pub passed: usize,
    /// How many of those are still `ahead`.
    early: usize,
    /// The current frame is passed on once so much of it is `ahead`.
    awaited: usize,
    /// Encoded messages that are not written to the socket yet.
    staged: Vec<u8>,
    /// How many bytes of the last message are still to be staged.
    pub unwritten: usize,
}

impl Metered {
    pub fn new(stream: BoxedStream) -> Self {
        let (ahead, frame, allowance, passed, staged, unwritten, early, awaited) =
            Default::default();
        let meter = Meter {
            stream,
            closed: false,
            ahead,
            frame,
            allowance,
            passed,
            staged,
            unwritten,
            early,
            awaited,
        };
        Self(Rc::new(RefCell::new(meter)))
    }

    pub fn meter(&self) -> RefMut<'_, Meter> {
        self.0.borrow_mut()
    }
}

impl Meter {
    /// Begins a frame of this size, which goes out with the next flushes as its pieces are staged.
    pub fn start_output(&mut self, opcode: OpCode, bytes: usize) {
        assert_eq!(self.unwritten, 0, "no frame can begin inside another");
        let header = FrameHeader { opcode, ..FrameHeader::default() };
        header.format(bytes as u64, &mut self.staged).expect("a vector takes every write");
        self.unwritten = bytes;
    }

    pub fn stage(&mut self, piece: &[u8]) {
        self.staged.extend_from_slice(piece);
        self.unwritten -= piece.len();
    }

    pub fn stage_control(&mut self, control: Control, payload: &[u8]) {
        self.start_output(OpCode::Control(control), payload.len());
        self.stage(payload);
    }

    fn start_input(&mut self) -> io::Result<()> {
        let mut cursor = Cursor::new(&self.ahead);
        if let Some((header, length)) = FrameHeader::parse(&mut cursor).map_err(io::Error::other)? {
            self.closed |= header.opcode == OpCode::Control(Control::Close);
            let is_data = matches!(header.opcode, OpCode::Data(_));
            self.frame = (length.saturating_add(cursor.position()), is_data);
            let is_large = (HUGE_PAGE_BYTES..=MAX_FRAME_BYTES + 4).contains(&(length as usize));
            self.awaited = if is_data && is_large { HUGE_PAGE_BYTES } else { 0 };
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
        let meter = &mut *self.meter();
        loop {
            if meter.frame.0 == 0 {
                meter.start_input()?;
            }
            if meter.closed {
                return Poll::Ready(Ok(0));
            }
            let count = meter.frame.0.min(meter.ahead.len().min(out.len()) as u64) as usize;
            if meter.ahead.len() < meter.awaited {
                meter.passed +=
                    meter.ahead.len() - std::mem::replace(&mut meter.early, meter.ahead.len());
            } else if count > 0 {
                let counted = count.min(meter.early);
                (meter.early, meter.awaited) = (meter.early - counted, 0);
                meter.ahead.copy_to_slice(&mut out[..count]);
                meter.frame.0 -= count as u64;
                meter.passed += if meter.frame.1 { count - counted } else { 0 };
                return Poll::Ready(Ok(count));
            }
            if meter.ahead.is_empty() {
                // An idle connection keeps no buffer.
                meter.ahead = BytesMut::new();
            }
            if ready!(meter.read_ahead(context))? == 0 {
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
        let meter = &mut *self.meter();
        ready!(meter.write_staged(context))?;
        match meter.unwritten {
            0 => Pin::new(&mut meter.stream).poll_write(context, bytes),
            _ => Poll::Pending,
        }
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let meter = &mut *self.meter();
        ready!(meter.write_staged(context))?;
        Pin::new(&mut meter.stream).poll_flush(context)
    }

    fn poll_close(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.meter().stream).poll_close(context)
    }
}

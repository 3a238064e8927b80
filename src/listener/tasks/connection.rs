//! The task of one connection: moves bytes, messages and time between its socket and its session.

use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{self, Poll, Waker, ready};
use std::time::Duration;

use async_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use futures_lite::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, FutureExt};
use mortarmq_shards::model::ConnectionId;
use mortarmq_shards::runtime::{BoxedStream, sleep};

use super::executor::Executor;
use super::mailbox::Mailbox;
use crate::listener::session::{Context, Framing, Session, Transport};
use crate::observe::ConnectionFacts;

/// How often a WebSocket is pinged. A browser answers even while it runs none of a page's
/// timers.
const PING_MS: u64 = 15_000;
const SMALL_READ_BYTES: usize = 4 << 10;

struct ClientTask<'a, S> {
    executor: &'a Executor,
    id: ConnectionId,
    mailbox: Rc<Mailbox>,
    stream: BoxedStream,
    framing: Option<Rc<Framing>>,
    /// When the next ping is due, on a WebSocket.
    ping_ms: u64,
    facts: &'a ConnectionFacts,
    session: S,
    alarm_ms: Option<u64>,
    is_read_paused: bool,
    unflushed: bool,
}

/// Serves a client until either side ends the connection.
pub async fn serve<S: Session>(
    executor: &Executor,
    id: ConnectionId,
    facts: &ConnectionFacts,
    Transport { stream, framing }: Transport,
) {
    let mut connection = ClientTask {
        executor,
        id,
        mailbox: executor.mailboxes.open(id),
        stream,
        ping_ms: if framing.is_some() { executor.now_ms() + PING_MS } else { u64::MAX },
        framing,
        facts,
        session: executor.with_context(id, |context| S::new(id, facts.address.clone(), context)),
        alarm_ms: None,
        is_read_paused: false,
        unflushed: false,
    };
    let ended = std::future::poll_fn(|task| {
        executor.with_context(id, |context| connection.poll(task, context))
    })
    .await;
    connection.clear_alarm();
    let ClientTask { mut session, stream, framing, .. } = connection;
    if let Some(framing) = framing {
        if session.blames_client() {
            framing.close_code.set(Some(CloseCode::Policy));
        } else if executor.is_stopping() {
            framing.close_code.set(Some(CloseCode::Away));
        }
    }
    executor.mailboxes.close(id);
    let limit = executor.with_context(id, |context| session.end(context));
    // Its buffers, and its hold on its token, must not last while the socket lingers.
    drop(session);
    if ended.is_ok() {
        linger(stream, limit).await;
    }
}

/// Closes our side, and discards input until the client closes its own or `limit` passes. Dropping
/// a socket with unread input would reset the connection, which can destroy the last replies.
pub async fn linger(mut stream: BoxedStream, limit: Duration) {
    let drain = async {
        stream.close().await?;
        let mut sink = vec![0; 4096];
        while stream.read(&mut sink).await? > 0 {
            glommio::yield_if_needed().await;
        }
        io::Result::Ok(())
    };
    async { drop(drain.await) }.or(sleep(limit)).await;
}

impl<S: Session> ClientTask<'_, S> {
    /// Does at most one large read and one write, so that the shards and other connections get to
    /// run.
    fn poll(
        &mut self,
        task: &mut task::Context<'_>,
        context: &mut Context,
    ) -> Poll<io::Result<()>> {
        for message in self.mailbox.take(task.waker()) {
            self.session.handle_message(message, context);
        }
        self.session.advance(context);
        let mut read = self.read(task, context)?;
        if matches!(read, Poll::Ready(..SMALL_READ_BYTES)) {
            // The socket is usually known to be drained, and reading again now saves a turn.
            self.session.advance(context);
            read = self.read(task, context)?;
        }
        let mut busy = read.is_ready();
        if busy {
            self.session.advance(context);
        }
        if self.executor.is_stopping() {
            self.session.handle_stop(context);
            self.session.advance(context);
        }
        if self.write(task, context.now_ms)?.is_ready() {
            // The write made room in the output, which may allow more deliveries or reads.
            self.session.advance(context);
            busy |= !self.session.unsent().is_empty() || self.is_read_paused;
        }
        if let Some(framing) = self.framing.as_ref().filter(|_| self.ping_ms <= context.now_ms) {
            framing.wants_ping.set(true);
            (self.ping_ms, self.unflushed) = (context.now_ms + PING_MS, true);
        }
        if self.unflushed && Pin::new(&mut self.stream).poll_flush(task)?.is_ready() {
            self.unflushed = false;
        }
        if self.session.is_over(context.now_ms) {
            return Poll::Ready(Ok(()));
        }
        if busy {
            task.waker().wake_by_ref();
        } else {
            self.set_alarm(task.waker(), context.now_ms);
        }
        Poll::Pending
    }

    fn read(
        &mut self,
        task: &mut task::Context<'_>,
        context: &mut Context,
    ) -> Poll<io::Result<usize>> {
        let limit = self.session.read_limit(context);
        self.is_read_paused = limit == 0;
        if self.is_read_paused {
            return Poll::Pending;
        }
        let scratch = &mut *self.executor.scratch.borrow_mut();
        let kept = self.session.prefill(scratch);
        let read = Pin::new(&mut self.stream).poll_read(task, &mut scratch[kept..kept + limit])?;
        let read = read.map(|read| {
            self.facts.received_bytes.fetch_add(read as u64, Relaxed);
            self.session.handle_bytes(&scratch[..kept + read], kept, context);
            read
        });
        if let Some(framing) = &self.framing {
            self.session.handle_framing(framing, context);
        }
        read.map(Ok)
    }

    fn write(&mut self, task: &mut task::Context<'_>, now_ms: u64) -> Poll<io::Result<()>> {
        if self.session.unsent().is_empty() {
            return Poll::Pending;
        }
        let written = ready!(match &self.session.unsent_pieces()[..] {
            [] => Pin::new(&mut self.stream).poll_write(task, self.session.unsent()),
            pieces => Pin::new(&mut self.stream).poll_write_vectored(task, pieces),
        })?;
        self.session.handle_sent(written, now_ms);
        self.facts.sent_bytes.fetch_add(written as u64, Relaxed);
        self.unflushed = true;
        Poll::Ready(if written == 0 { Err(io::ErrorKind::WriteZero.into()) } else { Ok(()) })
    }

    /// An alarm that is too early is left as it is: a spare wake-up costs less than moving the
    /// alarm on every poll.
    fn set_alarm(&mut self, waker: &Waker, now_ms: u64) {
        let due_ms = self.session.due_ms(now_ms).min(self.ping_ms);
        if self.alarm_ms.is_none_or(|alarm_ms| alarm_ms > due_ms || alarm_ms <= now_ms) {
            self.clear_alarm();
            self.executor.alarms.set(*self.alarm_ms.insert(due_ms), self.id.key, waker);
        }
    }

    fn clear_alarm(&mut self) {
        if let Some(alarm_ms) = self.alarm_ms.take() {
            self.executor.alarms.clear(alarm_ms, self.id.key);
        }
    }
}

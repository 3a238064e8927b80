//! The task of one connection: moves bytes, mail and time between its socket and its session.

use std::cell::Cell;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{self, Poll, Waker, ready};
use std::time::Duration;

use futures_lite::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, FutureExt};
use glommio::timer::sleep;
use mortarmq_shards::model::ConnectionId;
use mortarmq_shards::runtime::Stream;

use super::executor::Executor;
use super::mailbox::Mailbox;
use crate::listener::session::context::Context;
use crate::listener::session::traits::{Session, Transport};

struct Connection<'a, S> {
    executor: &'a Executor,
    id: ConnectionId,
    mailbox: Rc<Mailbox>,
    stream: Stream,
    withheld: Rc<Cell<usize>>,
    session: S,
    alarm_ms: Option<u64>,
    unflushed: bool,
}

/// Serves a client until either side ends the connection.
pub async fn serve<S: Session>(
    executor: &Executor,
    id: ConnectionId,
    address: String,
    Transport { stream, withheld }: Transport,
) {
    let mut connection = Connection {
        executor,
        id,
        mailbox: executor.mailboxes().open(id),
        stream,
        withheld,
        session: S::new(id, address, executor.now_ms()),
        alarm_ms: None,
        unflushed: false,
    };
    let ended = std::future::poll_fn(|task| {
        executor.with_context(|context| connection.poll(task, context))
    })
    .await;
    connection.clear_alarm();
    let Connection { session, stream, .. } = connection;
    executor.mailboxes().close(id);
    let limit = executor.with_context(|context| session.end(context));
    if ended.is_ok() {
        linger(stream, limit).await;
    }
}

/// Closes our side, and discards input until the client closes its own or `limit` passes. Dropping
/// a socket with unread input would reset the connection, which can destroy the last replies.
pub async fn linger(mut stream: Stream, limit: Duration) {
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

impl<S: Session> Connection<'_, S> {
    /// Does at most one read and one write, so that the shards and other connections get to run.
    fn poll(
        &mut self,
        task: &mut task::Context<'_>,
        context: &mut Context,
    ) -> Poll<io::Result<()>> {
        for mail in self.mailbox.take(task.waker()) {
            self.session.handle_mail(mail, context);
        }
        if self.executor.is_stopping() {
            self.session.handle_stop(context);
        }
        self.session.advance(context);
        let mut busy = self.read(task, context)?.is_ready();
        if busy {
            self.session.advance(context);
        }
        if self.write(task, context.now_ms)?.is_ready() {
            // The write made room in the output, which may allow more deliveries or reads.
            self.session.advance(context);
            busy |= !self.session.unsent().is_empty() || self.session.is_read_paused();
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
    ) -> Poll<io::Result<()>> {
        let limit = self.session.read_limit(context);
        if limit == 0 {
            return Poll::Pending;
        }
        let scratch = &mut *self.executor.scratch();
        let kept = self.session.prefill(scratch);
        let read = Pin::new(&mut self.stream).poll_read(task, &mut scratch[kept..kept + limit])?;
        let read =
            read.map(|read| self.session.handle_bytes(&scratch[..kept + read], kept, context));
        self.session.handle_withheld(self.withheld.get(), context);
        read.map(Ok)
    }

    fn write(&mut self, task: &mut task::Context<'_>, now_ms: u64) -> Poll<io::Result<()>> {
        if self.session.unsent().is_empty() {
            return Poll::Pending;
        }
        let written = ready!(Pin::new(&mut self.stream).poll_write(task, self.session.unsent()))?;
        self.session.handle_sent(written, now_ms);
        self.unflushed = true;
        Poll::Ready(if written == 0 { Err(io::ErrorKind::WriteZero.into()) } else { Ok(()) })
    }

    /// An alarm that is too early is left as it is: a spare wake-up costs less than moving the
    /// alarm on every poll.
    fn set_alarm(&mut self, waker: &Waker, now_ms: u64) {
        let due_ms = self.session.due_ms(now_ms);
        if self.alarm_ms.is_none_or(|alarm_ms| alarm_ms > due_ms || alarm_ms <= now_ms) {
            self.clear_alarm();
            self.executor.alarms().set(*self.alarm_ms.insert(due_ms), self.id.key, waker);
        }
    }

    fn clear_alarm(&mut self) {
        if let Some(alarm_ms) = self.alarm_ms.take() {
            self.executor.alarms().clear(alarm_ms, self.id.key);
        }
    }
}

//! The task that moves one session's bytes, mail and time.

use std::cell::{Cell, RefCell};
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use futures_lite::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, FutureExt};
use glommio::timer::sleep;
use mortarmq_shards::mail::{AdminAnswer, ToConnection};
use mortarmq_shards::model::ConnectionId;
use mortarmq_shards::runtime::Stream;

use super::Frontend;
use super::desk::Desk;
use super::session::Session;

/// How long a client gets to take the last answers. Closing with unread input would reset the
/// connection, and could destroy them.
pub const LINGER: Duration = Duration::from_secs(2);
const CONSUMER_LINGER: Duration = Duration::from_secs(45);

#[derive(Default)]
pub struct Mailbox {
    mail: RefCell<Vec<ToConnection>>,
    waker: Cell<Option<Waker>>,
}

impl Mailbox {
    pub fn push(&self, mail: ToConnection) {
        self.mail.borrow_mut().push(mail);
        self.wake();
    }

    pub fn wake(&self) {
        self.waker.take().into_iter().for_each(Waker::wake);
    }
}

/// A client's bytes, after any handshakes.
pub struct Transport {
    pub stream: Stream,
    /// The part of a frame that the stream has received, and gives only once that is whole.
    pub withheld: Rc<Cell<usize>>,
}

struct Connection<'a> {
    frontend: &'a Frontend,
    mailbox: Rc<Mailbox>,
    stream: Stream,
    withheld: Rc<Cell<usize>>,
    session: Session,
    key: usize,
    alarm_ms: Option<u64>,
    unflushed: bool,
}

/// Serves a client until either side ends the connection.
pub async fn serve(frontend: &Frontend, id: ConnectionId, address: String, transport: Transport) {
    let Transport { stream, withheld } = transport;
    let mailbox = Rc::new(Mailbox::default());
    frontend.mailboxes.borrow_mut().insert(id.key, mailbox.clone());
    let session = Session::new(id, address, frontend.core.uptime_ms());
    let mut connection = Connection {
        frontend,
        mailbox,
        stream,
        withheld,
        session,
        key: id.key,
        alarm_ms: None,
        unflushed: false,
    };
    let ended =
        std::future::poll_fn(|context| frontend.with_desk(|desk| connection.turn(context, desk)))
            .await;
    connection.clear_alarm();
    let Connection { session, stream, .. } = connection;
    frontend.mailboxes.borrow_mut().remove(&id.key);
    let limit = if session.may_be_behind() { CONSUMER_LINGER } else { LINGER };
    frontend.with_desk(|desk| session.end(desk));
    if ended.is_ok() {
        linger(stream, limit).await;
    }
}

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

impl Connection<'_> {
    /// At most one read and one write, so that the shards and the other connections get their turn.
    fn turn(&mut self, context: &mut Context<'_>, desk: &mut Desk) -> Poll<io::Result<()>> {
        self.mailbox.waker.set(Some(context.waker().clone()));
        for mail in self.mailbox.mail.take() {
            self.session.on_mail(mail, desk);
        }
        if self.frontend.stopping.get() {
            self.session.close(Vec::new(), 0, false, desk);
        }
        self.session.advance(desk);
        let mut busy = self.read(context, desk)?.is_ready();
        if busy {
            self.session.advance(desk);
        }
        if self.write(context, desk.now_ms)?.is_ready() {
            // Room in the output is what lets more be lent or read.
            self.session.advance(desk);
            busy |= !self.session.unsent().is_empty() || self.session.consuming.is_unread();
        }
        if self.unflushed && Pin::new(&mut self.stream).poll_flush(context)?.is_ready() {
            self.unflushed = false;
        }
        if self.session.is_over(desk.now_ms) {
            return Poll::Ready(Ok(()));
        }
        if busy {
            context.waker().wake_by_ref();
        } else {
            self.set_alarm(context.waker(), desk.now_ms);
        }
        Poll::Pending
    }

    fn read(&mut self, context: &mut Context<'_>, desk: &mut Desk) -> Poll<io::Result<()>> {
        let appetite = self.session.appetite(desk);
        if appetite == 0 {
            return Poll::Pending;
        }
        let scratch = &mut *self.frontend.scratch.borrow_mut();
        let kept = self.session.prefill(scratch);
        let read =
            Pin::new(&mut self.stream).poll_read(context, &mut scratch[kept..kept + appetite])?;
        let read = read.map(|read| self.session.received(&scratch[..kept + read], kept, desk));
        self.session.set_withheld(self.withheld.get(), desk);
        read.map(Ok)
    }

    fn write(&mut self, context: &mut Context<'_>, now_ms: u64) -> Poll<io::Result<()>> {
        if self.session.unsent().is_empty() {
            return Poll::Pending;
        }
        let written =
            ready!(Pin::new(&mut self.stream).poll_write(context, self.session.unsent()))?;
        self.session.sent(written, now_ms);
        self.unflushed = true;
        Poll::Ready(if written == 0 { Err(io::ErrorKind::WriteZero.into()) } else { Ok(()) })
    }

    /// The alarm is left alone while it is early enough, which spares most turns from touching it.
    fn set_alarm(&mut self, waker: &Waker, now_ms: u64) {
        let due_ms = self.session.due_ms(now_ms);
        if self.alarm_ms.is_none_or(|alarm_ms| alarm_ms > due_ms || alarm_ms <= now_ms) {
            self.clear_alarm();
            self.frontend.alarms.set(*self.alarm_ms.insert(due_ms), self.key, waker);
        }
    }

    fn clear_alarm(&mut self) {
        if let Some(alarm_ms) = self.alarm_ms.take() {
            self.frontend.alarms.clear(alarm_ms, self.key);
        }
    }
}

/// Learns a route as soon as it arrives, so that a later deletion cannot pass it on the way.
pub fn learn_route(mail: &ToConnection, desk: &mut Desk) {
    if let ToConnection::Answer(Ok(AdminAnswer::Route(route))) = mail {
        desk.learn(route.clone());
    }
}

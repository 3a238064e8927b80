//! One native connection, as a state machine. It decides when to read, which part handles each
//! request, and when to close.

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use mortarmq::protocol::{
    Connect, Declare, Declared, DeliveryRef, ErrorCode, Fault, Frame, Heartbeat, KeyHash,
    MAX_FRAME_BYTES, MAX_FRAME_BYTES_BEFORE_CONNECT, MemberState, Op, Publish, Reply, Request,
    VERSION,
};
use mortarmq_shards::catalog::AdminAnswer;
use mortarmq_shards::messages::{ToConnection, ToShard};
use mortarmq_shards::model::{ConnectionId, RequestError};
use mortarmq_shards::partition::query::QueryAnswer;

use super::consumer::SessionConsumer;
use super::publisher::{Lacks, Publisher};
use super::pull::HeldPull;
use super::replies::{Replies, error_frame};
use super::subscription::{of_ack, of_nack};
use crate::commands::{self, Rejected};
use crate::listener::session::{
    Account, Activity, Context, Framing, Holding, IDLE_MS, LINGER, Login, Port, ReadBuffer,
    Session, Timeout, Timeouts, Withdrawn,
};

/// Reading pauses while the unanswered requests, or the unsent output, take this much memory.
const UNANSWERED_MAX_BYTES: usize = 8 << 20;
const UNSENT_MAX_BYTES: usize = 4 << 20;
/// A wrong token is answered only after this long, to slow down guessing.
const AUTH_FAILED_DELAY_MS: u64 = 101;
/// A consumer may have many messages to work through before it reaches the last frame.
const CONSUMER_LINGER: Duration = Duration::from_secs(45);
/// How long a stopping node waits for a consumer to settle what it holds.
const SETTLING_MS: u64 = 3000;

#[derive(Default)]
pub struct NativeSession {
    id: ConnectionId,
    address: String,
    input: ReadBuffer,
    replies: Replies,
    timeouts: Timeouts,
    account: Account,
    login: Option<Login>,
    publisher: Publisher,
    consumer: SessionConsumer,
    wait: Option<ParseWait>,
    /// The node is stopping, and closes the connection by this time.
    stop_ms: Option<u64>,
    closing: Option<Closing>,
}

/// What must finish before the next request is parsed.
enum ParseWait {
    /// The next request can have a large reply, so the earlier replies must be mostly sent first.
    EarlierReplies,
    /// The next request is a publish, and its token is over its rate.
    Rate,
    /// DECLARE, SUB, ADMIN or what a publish lacks, which each run as an async function.
    Call(Rc<Port>, LocalBoxFuture<'static, Finished>),
    Pull(HeldPull),
}

/// The result of an [`ParseWait::Call`].
enum Finished {
    Declared(Result<Declared, Rejected>),
    Joined(Result<AdminAnswer, RequestError>),
    Command(Result<Vec<u8>, Rejected>),
    /// What a request lacked is there now, or this is why not. The request is parsed again.
    Supplied(Result<Option<Vec<QueryAnswer>>, RequestError>),
}

/// The last frame, which is sent once earlier requests are answered and not before `at_ms`.
struct Closing {
    last_frame: Vec<u8>,
    at_ms: u64,
    blames_client: bool,
}

impl Session for NativeSession {
    fn new(id: ConnectionId, address: String, context: &Context) -> Self {
        let (replies, timeouts) = (Replies::new(id), Timeouts::new(context.now_ms));
        Self { id, address, replies, timeouts, account: Account::new(id), ..Self::default() }
    }

    fn too_many_connections() -> Vec<u8> {
        let message = "max_connections is reached; close some connections, or raise it";
        error_frame(Op::Err, Rejected::invalid(ErrorCode::QUOTA_EXCEEDED, message))
    }

    fn handle_message(&mut self, message: ToConnection, context: &mut Context) {
        match message {
            ToConnection::Answers { shard, outcomes } => {
                self.replies.handle_outcomes(shard, outcomes)
            }
            ToConnection::Answer(_) | ToConnection::ShardAnswer(..) => {
                // A call that has asked several shards may end at the first error.
                let Some(ParseWait::Call(port, _)) = &self.wait else { return };
                port.receive(message);
                // A new member's next message may be right behind the answer to its join.
                if self.poll_call(context) {
                    self.resume_parsing(context);
                }
            }
            message => self.consumer.handle_message(message, &mut self.replies, context),
        }
    }

    fn handle_stop(&mut self, context: &mut Context) {
        self.stop_ms.get_or_insert(context.now_ms + SETTLING_MS);
    }

    fn advance(&mut self, context: &mut Context) {
        self.account.forget_denial();
        if self.unsent().is_empty() {
            self.timeouts.restart_output(context.now_ms);
        }
        self.follow_reload(context);
        if self.consumer.is_forgotten() {
            self.close(error_frame(Op::Err, RequestError::ReadOnly.into()), 0, false, context);
        }
        while self.poll_call(context) || self.reply_and_grant(context) {
            self.resume_parsing(context);
        }
        if self.input.has_ended() && self.wait.is_none() {
            self.close(Vec::new(), 0, true, context);
        }
        let is_let_go = match self.stop_ms {
            Some(stop_ms) => self.consumer.is_idle() || context.now_ms >= stop_ms,
            None => context.health.is_stopping && self.consumer.may_move(),
        };
        if is_let_go && self.closing.is_none() {
            self.close(Vec::new(), 0, false, context);
            return self.advance(context);
        }
        self.check_timeouts(context);
        if self.is_all_answered()
            && let Some(closing) = &mut self.closing
            && closing.at_ms <= context.now_ms
        {
            self.replies.output.end().append(&mut closing.last_frame);
        }
        let call_bytes = match &self.wait {
            Some(ParseWait::Call(port, _)) => port.held_bytes.get(),
            _ => 0,
        };
        let holding = Holding {
            spare_bytes: self.input.shrink() - self.input.unparsed_bytes(),
            input_bytes: self.input.unparsed_bytes() + self.replies.unanswered_bytes(),
            partial_bytes: if self.wait.is_some() { 0 } else { self.input.unparsed_bytes() },
            output_bytes: self.replies.output.shrink() + self.consumer.granted_bytes() + call_bytes,
        };
        self.account.announced_bytes = self.input.announced_bytes();
        context.budget.charge(&mut self.account, holding, context.now_ms);
    }

    fn read_limit(&mut self, context: &mut Context) -> usize {
        let (unanswered, unsent) = (self.replies.unanswered_bytes(), self.unsent().len());
        let waits = match &self.wait {
            // Reading goes on during a PULL, because the next request ends it early.
            Some(ParseWait::Pull(_)) => !self.input.is_empty(),
            other => other.is_some(),
        };
        let backed_up = unanswered >= UNANSWERED_MAX_BYTES || unsent >= UNSENT_MAX_BYTES;
        let limit = if waits || backed_up || self.input.has_ended() || self.closing.is_some() {
            0
        } else if self.login.is_none() {
            MAX_FRAME_BYTES_BEFORE_CONNECT
        } else {
            let unparsed = self.input.unparsed_bytes();
            context.budget.read_limit(
                &mut self.account,
                (unanswered + unsent, unparsed),
                context.now_ms,
            )
        };
        if limit == 0 || self.wait.is_some() {
            self.timeouts.restart_input(context.now_ms);
        }
        self.consumer.set_reading(limit > 0 || self.closing.is_some(), context);
        limit
    }

    fn prefill(&self, scratch: &mut [u8]) -> usize {
        self.input.prefill(scratch)
    }

    fn handle_bytes(&mut self, bytes: &[u8], prefilled: usize, context: &mut Context) {
        self.timeouts.restart_input(context.now_ms);
        let mut input = std::mem::take(&mut self.input);
        input.receive(bytes, prefilled, |bytes| self.parse(bytes, context));
        self.input = input;
    }

    fn handle_framing(&mut self, framing: &Framing, context: &mut Context) {
        // A ping or a pong does not count as progress on a partly received frame.
        if framing.heard.take() && self.input.unparsed_bytes() == 0 {
            self.timeouts.restart_input(context.now_ms);
        }
        let bytes = framing.withheld.get();
        if !self.input.set_withheld(bytes) {
            return;
        }
        self.timeouts.restart_input(context.now_ms);
        // Doubling allows for the transport's own framing. `parse` applies the exact cap.
        if self.login.is_none() && bytes > 2 * MAX_FRAME_BYTES_BEFORE_CONNECT {
            let message = "a frame before CONNECT is at most 4096 bytes; send CONNECT first";
            self.fail(ErrorCode::BAD_LENGTH, Op::Err, message, context);
        }
        self.advance(context);
    }

    fn unsent(&self) -> &[u8] {
        self.replies.output.unsent()
    }

    fn handle_sent(&mut self, bytes: usize, now_ms: u64) {
        self.replies.output.mark_sent(bytes);
        self.timeouts.restart_output(now_ms);
    }

    fn due_ms(&self, now_ms: u64) -> u64 {
        let (pull, latest_ms) = match &self.wait {
            Some(ParseWait::Pull(pull)) => (Some(pull.deadlines()), u64::MAX),
            // A call that has yielded is due now, unlike the deadlines that have passed.
            Some(ParseWait::Call(port, _)) => (None, port.due_ms(now_ms)),
            _ => (None, u64::MAX),
        };
        (self.timeouts.deadlines(self.activity()))
            .chain(self.closing.as_ref().map(|closing| closing.at_ms))
            .chain(self.stop_ms)
            .chain(self.login.as_ref().map(Login::publish_due_ms))
            .chain(self.account.retry_ms(now_ms))
            .chain(pull.into_iter().flatten())
            .chain(self.consumer.deadlines())
            .filter(|due_ms| *due_ms > now_ms)
            .fold(latest_ms.min(now_ms + IDLE_MS), u64::min)
    }

    fn is_over(&self, now_ms: u64) -> bool {
        self.account.is_evicted()
            || self.closing.as_ref().is_some_and(|closing| match self.unsent() {
                [] => self.is_all_answered() && closing.last_frame.is_empty(),
                _ => self.timeouts.is_abandoned(now_ms),
            })
    }

    fn blames_client(&self) -> bool {
        self.closing.as_ref().is_some_and(|closing| closing.blames_client)
    }

    fn end(&mut self, context: &mut Context) -> Duration {
        let may_be_behind = self.consumer.has_subscribed && self.unsent().is_empty();
        self.close(Vec::new(), 0, true, context);
        for shard in self.replies.fencing_shards() {
            context.outbox.tell_shard(shard, ToShard::Closed(self.id));
        }
        self.consumer.end(self.id, &mut context.outbox);
        context.budget.charge(&mut self.account, Holding::default(), context.now_ms);
        match may_be_behind {
            // A WebSocket keeps its unfinished message for as long as it lingers.
            _ if self.account.is_evicted() => Duration::ZERO,
            true => CONSUMER_LINGER,
            false => LINGER,
        }
    }
}

impl NativeSession {
    /// Handles whole frames until one has to wait, and returns how many bytes they took.
    fn parse(&mut self, bytes: &[u8], context: &mut Context) -> usize {
        let mut rest = bytes;
        context.outbox.expect_input(bytes.len());
        context.destinations.follow(&context.catalog);
        while self.wait.is_none() && self.closing.is_none() {
            let cap =
                if self.login.is_some() { MAX_FRAME_BYTES } else { MAX_FRAME_BYTES_BEFORE_CONNECT };
            let used = Frame::split(rest, cap).and_then(|frame| match frame {
                Some(frame) => Ok(self.handle_frame(frame, context)?.then(|| frame.wire_bytes())),
                None => Ok(None),
            });
            match used {
                Ok(Some(used)) => rest = &rest[used..],
                Ok(None) => break,
                Err(fault) => self.fail(fault.code, fault.request_op, fault.message, context),
            }
        }
        self.replies.seal_batches(&mut context.outbox);
        if self.closing.is_some() { bytes.len() } else { bytes.len() - rest.len() }
    }

    fn resume_parsing(&mut self, context: &mut Context) {
        let mut input = std::mem::take(&mut self.input);
        input.resume(|bytes| self.parse(bytes, context));
        self.input = input;
    }

    /// Returns whether the frame was used. If not, it is parsed again once the wait has ended.
    #[inline]
    fn handle_frame(&mut self, frame: Frame<'_>, context: &mut Context) -> Result<bool, Fault> {
        let op = frame.op;
        if let (Op::Publish, Some(login)) = (op, &mut self.login) {
            let publish = Publish::decode(frame.payload)?;
            if !login.may_publish(frame.wire_bytes(), context.now_ms) {
                self.wait = Some(ParseWait::Rate);
                return Ok(false);
            }
            match self.publisher.publish(&publish, login.token(), &mut self.replies, context) {
                Ok(()) => login.published(),
                Err(lacks) => return Ok(self.wait_for(lacks, context)),
            }
            return Ok(true);
        }
        let handled = self.handle_request(Request::decode(op, frame.payload)?, context);
        Ok(handled.unwrap_or_else(|rejected| {
            self.replies.reject(op, rejected);
            true
        }))
    }

    /// Returns whether its frame was used.
    #[inline]
    fn handle_request(
        &mut self,
        request: Request<'_>,
        context: &mut Context,
    ) -> Result<bool, Rejected> {
        let (op, outbox) = (request.op(), &mut context.outbox);
        let mut settle = |delivery: DeliveryRef, ack_kind, detail| {
            let subscription = self.consumer.get(delivery.subscription_id)?;
            let shard = subscription.settle(&delivery, ack_kind, detail, outbox)?;
            self.replies.expect(shard, op, KeyHash::default());
            Ok::<_, Rejected>(())
        };
        match (request, &self.login) {
            (Request::Ping, _) => self.replies.ok(Reply::Empty(op)),
            (Request::Connect(connect), _) => self.connect(&connect, context),
            (_, None) => {
                let message = "only PING may precede CONNECT; send CONNECT first";
                self.fail(ErrorCode::NOT_AUTHENTICATED, op, message, context);
            }
            (Request::Ack(ack), _) => settle(ack.delivery, of_ack(&ack), None)?,
            (Request::Nack(nack), _) => settle(nack.delivery, of_nack(&nack), None)?,
            (Request::NackWithDetail(nack, text), _) => {
                settle(nack.delivery, of_nack(&nack), (!nack.options.release).then_some(text))?
            }
            (
                Request::Declare(_) | Request::Subscribe(_) | Request::Admin(_) | Request::Pull(_),
                _,
            ) if !self.has_room_for_large_reply() => {
                self.wait = Some(ParseWait::EarlierReplies);
                return Ok(false);
            }
            (Request::Admin(json), _) => {
                let json = json.to_vec();
                self.call(context, async move |port| {
                    Finished::Command(commands::run(port, &json).await)
                });
            }
            (Request::Declare(Declare { topic, partitions, options }), _) => {
                let topic = topic.to_vec();
                self.call(context, async move |port| {
                    Finished::Declared(commands::declare(port, &topic, partitions, options).await)
                });
            }
            (Request::Subscribe(_), _) if !context.destinations.is_usable(context.now_ms) => {
                return Ok(self.wait_for(Lacks::Catalog, context));
            }
            (Request::Subscribe(subscribe), Some(login)) => {
                let join =
                    self.consumer.begin_join(&subscribe, login.token(), &self.address, context)?;
                self.call(context, async |port| Finished::Joined(port.ask(join).await));
            }
            (Request::Pull(pull), _) => match self.consumer.pull(&pull, context)? {
                Some(held) => self.wait = Some(ParseWait::Pull(held)),
                None => self.replies.ok(Reply::Empty(op)),
            },
            (Request::Heartbeat(Heartbeat { member, state }), _) => {
                self.consumer.get(member.subscription_id)?;
                if state == MemberState::Leave {
                    self.consumer.leave(member.subscription_id, false, &mut self.replies, outbox);
                }
                self.replies.ok(Reply::Empty(op));
            }
            (Request::Credit(credit), _) => {
                let window = self.consumer.wake(credit.subscription_id)?.resize(&credit, context);
                self.replies.ok(Reply::Credit(window));
            }
            (Request::ControlAck(ack), _) => {
                self.consumer.control_ack(ack.notice_id, &mut self.replies, outbox)?;
                self.replies.ok(Reply::Empty(op));
            }
            // `Request` is public, and so cannot be matched exhaustively.
            _ => unreachable!("{op:?} is handled in `handle_frame`"),
        }
        Ok(true)
    }

    fn connect(&mut self, connect: &Connect<'_>, context: &mut Context) {
        let twice = "CONNECT came twice; send it once for each connection";
        let unsupported = "this broker speaks protocol version 1; send that";
        let login = match self.login {
            Some(_) => Err((ErrorCode::MALFORMED_PAYLOAD, twice)),
            None if connect.version != VERSION => {
                Err((ErrorCode::UNSUPPORTED_VERSION, unsupported))
            }
            None => Login::new(connect.token, self.id, context),
        };
        match login {
            Ok(login) => {
                (self.login, self.consumer.is_extended) = (Some(login), connect.options.extended);
                self.replies.ok(Reply::Empty(Op::Connect));
            }
            Err((code, message)) => self.fail(code, Op::Connect, message, context),
        }
    }

    /// Ends the connection if its token no longer allows what it did. That spends no attempts.
    fn follow_reload(&mut self, context: &mut Context) {
        let last_frame = match self.login.as_mut().map(|login| login.follow_reload(context)) {
            None | Some(Ok(())) => return,
            Some(Err(Withdrawn::Narrowed)) => Vec::new(),
            Some(Err(Withdrawn::Revoked)) => {
                let message = "this token has been revoked; ask an operator for another";
                error_frame(Op::Err, Rejected::invalid(ErrorCode::AUTH_FAILED, message))
            }
        };
        self.close(last_frame, 0, false, context);
    }

    /// Holds a request up until it has what it lacks. Returns `false`, as its frame is not used.
    #[cold]
    fn wait_for(&mut self, lacks: Lacks, context: &Context) -> bool {
        self.call(context, async |port| Finished::Supplied(lacks.supply(port).await));
        false
    }

    /// Begins a call. It is first polled in [`Session::advance`].
    fn call(&mut self, context: &Context, work: impl AsyncFnOnce(&Port) -> Finished + 'static) {
        let port = Rc::new(Port::new(self.id, self.address.clone(), context));
        if let Some(login) = &self.login {
            port.token.replace(login.token().clone());
        }
        self.wait = Some(ParseWait::Call(port.clone(), Box::pin(async move { work(&port).await })));
    }

    /// Returns whether a call has ended.
    fn poll_call(&mut self, context: &mut Context) -> bool {
        let Some(ParseWait::Call(port, work)) = &mut self.wait else { return false };
        let Some(finished) = port.run(work.as_mut(), &mut self.account, context) else {
            return false;
        };
        self.wait = None;
        match finished {
            Finished::Declared(Ok(declared)) => self.replies.ok(Reply::Declared(declared)),
            Finished::Declared(Err(rejected)) => self.replies.reject(Op::Declare, rejected),
            Finished::Command(Ok(json)) => self.replies.ok(Reply::Admin(&json)),
            Finished::Command(Err(rejected)) => self.replies.reject(Op::Admin, rejected),
            Finished::Joined(joined) => {
                self.consumer.finish_join(joined, &mut self.replies, context)
            }
            Finished::Supplied(result) => self.publisher.supplied(result),
        }
        true
    }

    /// Writes the replies that are ready, and grants credit. Returns whether that ended a wait.
    fn reply_and_grant(&mut self, context: &mut Context) -> bool {
        self.replies.write_ready(context);
        let served = self.consumer.grant_credit(self.unsent().len(), &mut self.account, context);
        match &self.wait {
            Some(ParseWait::EarlierReplies) if self.has_room_for_large_reply() => {}
            Some(ParseWait::Rate)
                if self.login.iter().all(|login| login.publish_due_ms() <= context.now_ms) => {}
            Some(ParseWait::Pull(pull)) => {
                let closing = self.closing.is_some();
                let hurried = !self.input.is_empty() || self.input.has_ended() || closing;
                let Some(result) = pull.poll(served, hurried, context.now_ms) else { return false };
                self.consumer.end_pull(pull);
                match result {
                    Err(rejected) if !closing => self.replies.reject(Op::Pull, rejected),
                    _ => self.replies.ok(Reply::Empty(Op::Pull)),
                }
            }
            _ => return false,
        }
        self.wait = None;
        true
    }

    fn has_room_for_large_reply(&self) -> bool {
        self.replies.is_caught_up() && self.unsent().len() < UNSENT_MAX_BYTES
    }

    fn is_all_answered(&self) -> bool {
        self.replies.is_caught_up() && self.wait.is_none()
    }

    fn activity(&self) -> Activity {
        Activity {
            authenticated: self.login.is_some(),
            has_unparsed: self.input.unparsed_bytes() > 0,
            has_unsent: !self.unsent().is_empty(),
            waits_for_broker: self.consumer.read_pause.is_paused() || self.wait.is_some(),
        }
    }

    fn check_timeouts(&mut self, context: &mut Context) {
        let (code, message) = match self.timeouts.poll(self.activity(), context.now_ms) {
            None => return,
            Some(Timeout::Idle) => return self.close(Vec::new(), 0, true, context),
            Some(Timeout::SlowReader) => (
                ErrorCode::SLOW_CONSUMER,
                "this client took nothing for 45 s; read faster, or ask for a smaller window",
            ),
            Some(Timeout::NoLogin) => {
                (ErrorCode::AUTH_TIMEOUT, "no CONNECT came within 10 s; send it first")
            }
            Some(Timeout::PartialFrame) => (
                ErrorCode::MALFORMED_PAYLOAD,
                "a frame made no progress for 10 s; check its length, and send all of it",
            ),
        };
        self.fail(code, Op::Err, message, context);
    }

    /// Closes the connection with an ERR, for something that the client did.
    fn fail(&mut self, code: ErrorCode, op: Op, message: &str, context: &mut Context) {
        tracing::debug!(address = self.address, %code, "closing a connection: {message}");
        let delay_ms = if code == ErrorCode::AUTH_FAILED { AUTH_FAILED_DELAY_MS } else { 0 };
        self.close(error_frame(op, Rejected::invalid(code, message)), delay_ms, true, context);
    }

    /// Stops reading, and leaves every group. If the client is to blame (`lost`), its deliveries in
    /// flight each spend an attempt. Only the first call decides the last frame.
    fn close(&mut self, last_frame: Vec<u8>, delay_ms: u64, lost: bool, context: &mut Context) {
        let (at_ms, blames_client) = (context.now_ms + delay_ms, lost && !last_frame.is_empty());
        self.closing.get_or_insert(Closing { last_frame, at_ms, blames_client });
        self.wait.take_if(|wait| matches!(wait, ParseWait::EarlierReplies | ParseWait::Rate));
        self.consumer.leave_all(lost, &mut self.replies, &mut context.outbox);
    }
}

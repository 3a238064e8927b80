//! One Kafka client's connection: splits its input into requests, and runs them in order.

use std::cell::Cell;
use std::io::IoSlice;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use mortarmq_shards::messages::ToConnection;
use mortarmq_shards::model::{ConnectionId, RequestError};
use mortarmq_shards::partition::publish::Outcome;

use super::apis;
use super::codec::{Malformed, Parsed, Response};
use super::output::Output;
use super::produce::{Checked, Produce};
use super::receipts::Receipts;
use super::request::{Api, Header, api_versions};
use super::sasl::Sasl;
use crate::listener::session::{
    Account, Context, Holding, IDLE_MS, LINGER, LOGIN_MS, Login, Port, ReadBuffer, Session,
};

const REQUEST_MAX_BYTES: usize = 32 << 20;
const MAX_BYTES_BEFORE_LOGIN: usize = 4 << 10;
/// Kafka's clients close a connection themselves after nine minutes of silence.
const SILENT_MS: u64 = 600_000;
/// The next request waits while this much output is unsent.
const UNSENT_MAX_BYTES: usize = 256 << 10;
/// While requests wait, only this much more is read, which is enough to notice that the client has
/// gone.
const READ_AHEAD_BYTES: usize = 64 << 10;
/// How long a stopping node waits for the request in hand. Only a join takes that long.
const STOP_MS: u64 = 1000;

/// A request that names very many things takes so much more memory than it has bytes, up to a most.
const WIDE_FACTOR: usize = 32;
const WIDE_MAX_BYTES: usize = 32 << 20;

/// The memory for the work on a request, if it is large enough to name very many things.
fn wide_bytes(api: Api, frame_bytes: usize) -> usize {
    match (api, frame_bytes) {
        (Api::Fetch | Api::OffsetCommit, ..=0xffff) | (_, ..=0x1fff) => 0,
        (Api::JoinGroup | Api::SyncGroup, _) => frame_bytes,
        _ => (frame_bytes * WIDE_FACTOR).min(WIDE_MAX_BYTES),
    }
}

enum Handled {
    Response(Response),
    Checked(Checked),
}

struct InProgress {
    work: LocalBoxFuture<'static, Parsed<Handled>>,
    /// Whether it is a Produce, which must finish even if its client has gone.
    writes: bool,
    /// Whether it waits for other clients.
    may_wait: bool,
    bytes: usize,
    /// What it has been granted for being wide.
    work_bytes: Rc<Cell<usize>>,
}

pub struct KafkaSession {
    port: Rc<Port>,
    login: Option<Login>,
    sasl: Sasl,
    input: ReadBuffer,
    output: Output,
    account: Account,
    receipts: Receipts,
    task: Option<InProgress>,
    /// A whole request is in the input, and waits for its turn.
    is_held: bool,
    is_paused: bool,
    is_closing: bool,
    /// The node is stopping, and closes the connection by this time.
    stop_ms: Option<u64>,
    opened_ms: u64,
    /// When the client last sent or read something, or had reason to wait for the broker.
    active_ms: u64,
}

impl KafkaSession {
    fn log_in(&mut self, login: Option<Login>) {
        if let Some(login) = login {
            self.port.token.replace(self.login.insert(login).token().clone());
        }
    }

    /// One of the limits, or the far smaller one that holds until the client has shown a token.
    fn limit(&self, bytes: usize) -> usize {
        if self.login.is_some() { bytes } else { MAX_BYTES_BEFORE_LOGIN }
    }

    fn close(&mut self, reason: &str) {
        if !std::mem::replace(&mut self.is_closing, true) {
            tracing::debug!(client = self.port.address, "closing a Kafka connection: {reason}");
        }
        (self.task, self.is_held) = (None, false);
        self.port.held_bytes.set(0);
    }

    /// Returns how many bytes it has used.
    fn parse(&mut self, bytes: &[u8], context: &mut Context) -> usize {
        let mut rest = bytes;
        self.port.follow(context);
        self.is_held = false;
        while let Some((length, after)) = rest.split_first_chunk().filter(|_| !self.is_closing) {
            let length = u32::from_be_bytes(*length) as usize;
            if length > self.limit(REQUEST_MAX_BYTES) {
                self.close("the request is too large, or is not Kafka's");
                break;
            }
            let Some((frame, after)) = after.split_at_checked(length) else { break };
            match self.begin(frame, context) {
                Ok(true) => rest = after,
                Ok(false) => {
                    self.is_held = true;
                    break;
                }
                Err(Malformed) => {
                    self.close("the request is malformed, unknown, or came before SASL")
                }
            }
            if self.sasl == Sasl::Failed {
                self.close("SASL failed");
            }
        }
        if self.is_closing { bytes.len() } else { bytes.len() - rest.len() }
    }

    /// Returns `false`, having done nothing, if the request has to wait.
    fn begin(&mut self, frame: &[u8], context: &Context) -> Parsed<bool> {
        let is_backed_up = self.output.len() >= self.limit(UNSENT_MAX_BYTES);
        if self.task.is_some() || self.receipts.is_full() || is_backed_up {
            return Ok(false);
        } else if self.sasl == Sasl::AwaitsBare {
            let login = self.sasl.log_in(frame, self.port.id, context).ok();
            self.output.end().extend(login.iter().flat_map(|_| [0; 4]));
            self.log_in(login);
            return Ok(true);
        }
        let (header, _, mut r) = Header::read(frame)?;
        match (header.api, &mut self.login) {
            (Api::Produce, Some(login)) => {
                if !login.may_publish(frame.len(), context.now_ms) {
                    return Ok(false);
                }
                login.published();
                // The usual request is read only once, and a wide one only in its turn.
                let at_once = Produce::read(header, &mut r.narrow());
                match at_once.map(|produce| produce.check_at_once(&self.port)) {
                    Ok(Some(checked)) => self.send(checked),
                    Ok(None) => self.spawn(header.api, frame, 0),
                    Err(Malformed) => {
                        self.spawn(header.api, frame, wide_bytes(header.api, frame.len()))
                    }
                }
            }
            _ if !self.receipts.is_empty() => return Ok(false),
            (Api::Versions | Api::SaslHandshake | Api::SaslAuthenticate, _) => {
                let mut w = header.respond(Vec::new());
                match header.api {
                    Api::SaslHandshake => self.sasl.handshake(&mut r, &mut w)?,
                    Api::SaslAuthenticate => {
                        let credentials = r.bytes();
                        r.finish()?;
                        let login = self.sasl.log_in(credentials, self.port.id, context);
                        w.code(&login).reason(&login).bytes(&[]).since(1, |w| w.i64(0));
                        self.log_in(login.ok());
                    }
                    _ => api_versions(&mut w),
                }
                self.output.append(w.into_response(), context.now_ms);
            }
            (_, Some(_)) => self.spawn(header.api, frame, wide_bytes(header.api, frame.len())),
            (_, None) => return Err(Malformed),
        }
        Ok(true)
    }

    /// A producer that reconnects sends its batches again in order, so none overtakes a refused
    /// one.
    fn send(&mut self, checked: Checked) {
        if checked.leaves_gap {
            self.close("an idempotent batch found no partition");
        }
        self.receipts.send(checked, &self.port);
    }

    fn spawn(&mut self, api: Api, frame: &[u8], wide_bytes: usize) {
        let writes = api == Api::Produce;
        let may_wait = matches!(api, Api::Fetch | Api::JoinGroup | Api::SyncGroup);
        let (bytes, frame, port) = (2 * frame.len(), frame.to_vec(), self.port.clone());
        let work_bytes = Rc::new(Cell::new(0));
        let granted = work_bytes.clone();
        let work = Box::pin(async move {
            if wide_bytes > 0 {
                port.make_room(wide_bytes).await;
                granted.set(port.held_bytes.take());
                drop(port.await_turn().await);
            }
            let (header, client_id, mut r) = Header::read(&frame)?;
            if writes {
                let produce = Produce::read(header, &mut r)?;
                return Ok(Handled::Checked(produce.check(&port, true).await));
            }
            let mut w = header.respond(Vec::new());
            apis::serve(header.api, client_id, &port, &mut r, &mut w).await?;
            Ok(Handled::Response(w.into_response()))
        });
        self.task = Some(InProgress { work, writes, may_wait, bytes, work_bytes });
    }

    /// Polls the task until it has to wait, and returns whether it has ended.
    fn run_task(&mut self, context: &mut Context) -> bool {
        let Some(InProgress { work, .. }) = &mut self.task else { return false };
        let Some(done) = self.port.run(work.as_mut(), &mut self.account, context) else {
            return false;
        };
        self.task = None;
        self.port.held_bytes.set(0);
        match done {
            Ok(Handled::Response(response)) => self.output.append(response, context.now_ms),
            Ok(Handled::Checked(checked)) => self.send(checked),
            Err(Malformed) => self.close("the request is malformed"),
        }
        true
    }

    fn write_receipts(&mut self) {
        if self.receipts.write_ready(self.output.end()) {
            self.close("a produce with acks=0 was refused");
        }
    }

    fn waits_for_broker(&self) -> bool {
        self.output.is_empty()
            && (self.task.is_some() || !self.receipts.is_empty() || self.is_held || self.is_paused)
    }

    /// When the client will have been silent or stuck for too long.
    fn deadline_ms(&self) -> u64 {
        match self.login {
            None => self.opened_ms + LOGIN_MS,
            Some(_) if self.input.is_empty() && self.output.is_empty() => {
                self.active_ms + SILENT_MS
            }
            Some(_) => self.active_ms + IDLE_MS,
        }
    }
}

impl Session for KafkaSession {
    fn new(id: ConnectionId, address: String, context: &Context) -> Self {
        let mut session = Self {
            port: Rc::new(Port::new(id, address, context)),
            login: None,
            sasl: Sasl::default(),
            input: ReadBuffer::default(),
            output: Output::default(),
            account: Account::new(id),
            receipts: Receipts::default(),
            task: None,
            is_held: false,
            is_paused: false,
            is_closing: false,
            stop_ms: None,
            opened_ms: context.now_ms,
            active_ms: context.now_ms,
        };
        if context.shared.tokens.is_none() {
            session.log_in(Login::new(&[], id, context).ok());
        }
        session
    }

    /// Empty, because a Kafka broker can send nothing before the client's first request.
    fn too_many_connections() -> Vec<u8> {
        Vec::new()
    }

    fn handle_message(&mut self, message: ToConnection, _: &mut Context) {
        match message {
            ToConnection::Answers { shard, outcomes } => {
                // The batch that the fence waits for may have gone to another leader, and never
                // come here.
                let fences =
                    [RequestError::Overtaking, RequestError::TooManyRefused].map(Outcome::Refused);
                if outcomes.iter().any(|outcome| fences.contains(outcome)) {
                    self.close("a batch would have overtaken a refused one");
                }
                self.receipts.receive(shard, outcomes);
            }
            message => self.port.receive(message),
        }
    }

    fn handle_stop(&mut self, context: &mut Context) {
        self.port.is_closing.set(true);
        self.stop_ms.get_or_insert(context.now_ms + STOP_MS);
    }

    fn advance(&mut self, context: &mut Context) {
        if self.waits_for_broker() {
            self.active_ms = context.now_ms;
        }
        match self.login.as_mut().map(|login| (login.follow_reload(context), login.token())) {
            Some((Ok(()), token)) if !Arc::ptr_eq(token, &self.port.token.borrow()) => {
                _ = self.port.token.replace(token.clone())
            }
            Some((Err(_), _)) => self.close("its token was revoked or narrowed"),
            _ => {}
        }
        self.account.forget_denial();
        loop {
            self.write_receipts();
            if self.is_held && self.task.is_none() {
                let mut input = std::mem::take(&mut self.input);
                input.resume(|bytes| self.parse(bytes, context));
                self.input = input;
            }
            if !self.run_task(context) {
                break;
            }
        }
        // What was just parsed may have been refused whole.
        self.write_receipts();
        if self.input.has_ended() && !self.is_held && self.task.is_none() {
            self.close("the client has closed its side");
        }
        if self.stop_ms.is_some_and(|stop_ms| self.task.is_none() || context.now_ms >= stop_ms) {
            self.close("the node is stopping");
        }
        self.port.flush(&mut context.outbox);
        let (task_bytes, work_bytes) =
            self.task.as_ref().map_or((0, 0), |task| (task.bytes, task.work_bytes.get()));
        // A join or a fetch can wait for minutes, and must not keep a lane for that long.
        let waiting_bytes =
            self.task.as_ref().filter(|task| task.may_wait).map_or(0, |_| task_bytes);
        let holding = Holding {
            spare_bytes: self.input.shrink() - self.input.unparsed_bytes(),
            input_bytes: self.input.unparsed_bytes() + self.receipts.bytes + task_bytes,
            partial_bytes: waiting_bytes
                + if self.is_held { 0 } else { self.input.unparsed_bytes() },
            output_bytes: self.output.shrink(context.now_ms)
                + self.port.held_bytes.get()
                + work_bytes,
        };
        self.account.announced_bytes = self.input.announced_bytes();
        context.budget.charge(&mut self.account, holding, context.now_ms);
    }

    fn read_limit(&mut self, context: &mut Context) -> usize {
        let (queued, unparsed) =
            (self.receipts.bytes + self.output.len(), self.input.unparsed_bytes());
        let most = self.limit(usize::MAX);
        let is_ahead = self.is_held && unparsed >= READ_AHEAD_BYTES.min(most);
        let limit = match self.is_closing || self.input.has_ended() || is_ahead {
            true => 0,
            false => context
                .budget
                .read_limit(&mut self.account, (queued, unparsed), context.now_ms)
                .min(most),
        };
        self.is_paused = limit == 0;
        limit
    }

    fn prefill(&self, scratch: &mut [u8]) -> usize {
        self.input.prefill(scratch)
    }

    fn handle_bytes(&mut self, bytes: &[u8], prefilled: usize, context: &mut Context) {
        self.active_ms = context.now_ms;
        let mut input = std::mem::take(&mut self.input);
        input.receive(bytes, prefilled, |bytes| self.parse(bytes, context));
        self.input = input;
    }

    fn unsent(&self) -> &[u8] {
        self.output.first_piece()
    }

    fn unsent_pieces(&self) -> Vec<IoSlice<'_>> {
        self.output.pieces()
    }

    fn handle_sent(&mut self, bytes: usize, now_ms: u64) {
        self.output.mark_sent(bytes);
        self.active_ms = now_ms;
    }

    fn due_ms(&self, now_ms: u64) -> u64 {
        let task_ms = self.task.is_some().then(|| self.port.due_ms(now_ms));
        let rate_ms =
            self.login.as_ref().map(Login::publish_due_ms).filter(|due_ms| *due_ms > now_ms);
        let stop_ms = self.stop_ms.filter(|_| !self.is_closing);
        [task_ms, rate_ms, stop_ms, self.output.due_ms, self.account.retry_ms(now_ms)]
            .into_iter()
            .flatten()
            .fold(self.deadline_ms(), u64::min)
    }

    fn is_over(&self, now_ms: u64) -> bool {
        let is_done = self.is_closing && self.receipts.is_empty() && self.output.is_empty();
        // A client that has gone needs no answer to a long poll or a join.
        let is_abandoned =
            self.input.has_ended() && self.task.as_ref().is_some_and(|task| !task.writes);
        is_done || is_abandoned || self.account.is_evicted() || now_ms >= self.deadline_ms()
    }

    fn end(&mut self, context: &mut Context) -> Duration {
        self.port.close(&mut context.outbox);
        context.budget.charge(&mut self.account, Holding::default(), context.now_ms);
        LINGER
    }
}

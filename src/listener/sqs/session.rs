//! One SQS client's connection: runs hyper on its bytes, and holds it to the limits of time and
//! memory.

use std::cell::RefCell;
use std::convert::Infallible;
use std::pin::Pin;
use std::rc::Rc;
use std::time::Duration;

use mortarmq_shards::messages::ToConnection;
use mortarmq_shards::model::ConnectionId;

use super::http::{HttpClient, Stage, UNSENT_MAX_BYTES};
use super::pipe::{Buffers, Pipe};
use crate::listener::session::budget::Account;
use crate::listener::session::context::Context;
use crate::listener::session::port::Port;
use crate::listener::session::timeouts::LINGER;
use crate::listener::session::traits::Session;
use crate::listener::session::write_buffer::WriteBuffer;

/// The limit on a request's line and headers, and on what is read ahead of a request that runs.
const HEAD_MAX_BYTES: usize = 16 << 10;
/// About what hyper and a handler take for a connection.
const STANDING_BYTES: usize = 24 << 10;
/// A request has `REQUEST_MS` to arrive, plus a millisecond for every `BYTES_PER_MS` received.
const REQUEST_MS: u64 = 10_000;
const BYTES_PER_MS: u64 = 32;
/// The longest that a client may read nothing of its answer.
const UNREAD_MS: u64 = 10_000;
/// SDKs close a connection themselves after up to 90 s of silence.
const SILENT_MS: u64 = 120_000;

pub struct SqsSession {
    id: ConnectionId,
    address: String,
    /// Made at the first event.
    client: Option<Rc<HttpClient>>,
    /// Hyper, until it has done with the connection.
    server: Option<Pin<Box<dyn Future<Output = ()>>>>,
    buffers: Rc<RefCell<Buffers>>,
    output: WriteBuffer,
    account: Account,
    /// When the request that is on its way has to be whole.
    request_due_ms: Option<u64>,
    /// When the client last read something, or had reason to wait for the broker.
    active_ms: u64,
    /// The number of reloads that its token has been checked against.
    reloads: u64,
    is_paused: bool,
    /// Whether anything has happened that hyper or a handler may be waiting for.
    has_event: bool,
}

impl SqsSession {
    fn client(&mut self, context: &Context) -> Rc<HttpClient> {
        let client = self.client.get_or_insert_with(|| {
            let client = Rc::new(HttpClient::new(Port::new(
                self.id,
                std::mem::take(&mut self.address),
                context,
            )));
            let (served_client, pipe) = (client.clone(), Pipe(self.buffers.clone()));
            self.server = Some(Box::pin(async move {
                let service = hyper::service::service_fn(|request| async {
                    Ok::<_, Infallible>(served_client.respond(request).await)
                });
                // A handler has to end even if its client has gone, to give back what it has taken.
                let mut builder = hyper::server::conn::http1::Builder::new();
                let served = builder
                    .half_close(true)
                    .max_buf_size(HEAD_MAX_BYTES)
                    .serve_connection(pipe, service);
                if let Err(error) = served.await {
                    tracing::debug!(
                        client = served_client.port.address,
                        "closing an SQS connection: {error}"
                    );
                }
            }));
            client
        });
        client.port.follow(context);
        client.clone()
    }

    fn stage(&self) -> Stage {
        self.client.as_ref().map_or(Stage::Idle, |client| client.stage.get())
    }

    fn run_server(&mut self, client: &HttpClient, context: &mut Context) {
        // Hyper yields between the pieces of a body, and one read has only so many.
        while let Some(server) = &mut self.server {
            client.unsent_bytes.set(self.output.unsent().len());
            if client.port.run(server.as_mut(), &mut context.budget, &mut self.account).is_some() {
                self.server = None;
            }
            let written = std::mem::take(&mut self.buffers.borrow_mut().output);
            match self.output.end() {
                end if end.is_empty() => *end = written,
                end => end.extend(written),
            }
            if !client.port.has_yielded() {
                break;
            }
        }
    }

    fn deadline_ms(&self) -> u64 {
        match (self.stage(), self.request_due_ms) {
            _ if !self.output.unsent().is_empty() => self.active_ms + UNREAD_MS,
            (Stage::Serving, _) => u64::MAX,
            (_, Some(due_ms)) => due_ms,
            (Stage::Reading, None) => self.active_ms + REQUEST_MS,
            (Stage::Idle, None) => self.active_ms + SILENT_MS,
        }
    }
}

impl Session for SqsSession {
    fn new(id: ConnectionId, address: String, now_ms: u64) -> Self {
        Self {
            id,
            address,
            client: None,
            server: None,
            buffers: Rc::default(),
            output: WriteBuffer::default(),
            account: Account::new(id),
            request_due_ms: Some(now_ms + REQUEST_MS),
            active_ms: now_ms,
            reloads: 0,
            is_paused: false,
            has_event: true,
        }
    }

    fn too_many_connections() -> Vec<u8> {
        let body = r#"{"__type":"com.amazonaws.sqs#ServiceUnavailable","message":"the node is at max_connections; retry, or raise it"}"#;
        let head = "HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\ncontent-type: application/x-amz-json-1.0\r\n\
                    x-amzn-query-error: ServiceUnavailable;Receiver";
        format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).into()
    }

    fn handle_message(&mut self, message: ToConnection, context: &mut Context) {
        self.has_event = true;
        self.client(context).port.receive(message);
    }

    fn handle_stop(&mut self, context: &mut Context) {
        self.has_event = true;
        self.client(context).is_closing.set(true);
        self.server.take_if(|_| {
            self.client.as_ref().is_some_and(|client| client.stage.get() != Stage::Serving)
        });
    }

    fn advance(&mut self, context: &mut Context) {
        let (client, now_ms) = (self.client(context), context.now_ms);
        if std::mem::replace(&mut self.reloads, context.reloads) != context.reloads
            && !client.access.is_in_force(&client.port)
        {
            client.is_closing.set(true);
            self.has_event = true;
        }
        if self.is_paused {
            self.request_due_ms = self.request_due_ms.map(|due_ms| due_ms.max(now_ms + REQUEST_MS));
        }
        if self.output.unsent().is_empty() && (self.stage() == Stage::Serving || self.is_paused) {
            self.active_ms = now_ms;
        }
        let is_due =
            client.port.due_ms(now_ms) <= now_ms || self.account.retry_ms(now_ms).is_some();
        if std::mem::take(&mut self.has_event) || is_due {
            self.account.forget_denial();
            self.run_server(&client, context);
        }
        if client.has_read.take() {
            self.request_due_ms = None;
        }
        client.port.flush(&mut context.outbox);

        let input = &mut self.buffers.borrow_mut().input;
        input.shrink_to(2 * input.len());
        let bytes = STANDING_BYTES
            + input.capacity()
            + self.output.shrink()
            + client.body_bytes.get()
            + client.port.held_bytes.get();
        context.budget.charge(&mut self.account, bytes);
    }

    fn read_limit(&mut self, context: &mut Context) -> usize {
        let Buffers { input, has_ended, .. } = &*self.buffers.borrow();
        let reading = self.client.as_ref().filter(|client| client.stage.get() == Stage::Reading);
        let unparsed = input.len() + reading.map_or(0, |client| client.body_bytes.get());
        let limit =
            context.budget.read_limit(&mut self.account, self.output.unsent().len(), unparsed);
        let limit = match reading {
            _ if *has_ended || self.server.is_none() || input.len() >= HEAD_MAX_BYTES => 0,
            Some(_) => limit,
            None => limit.min(HEAD_MAX_BYTES),
        };
        self.is_paused = limit == 0;
        limit
    }

    fn is_read_paused(&self) -> bool {
        self.is_paused
    }

    fn prefill(&self, _: &mut [u8]) -> usize {
        0
    }

    fn handle_bytes(&mut self, bytes: &[u8], _: usize, context: &mut Context) {
        self.has_event = true;
        if bytes.is_empty() {
            self.buffers.borrow_mut().has_ended = true;
            return self.client(context).has_left.set(true);
        }
        self.buffers.borrow_mut().input.extend(bytes);
        if self.stage() != Stage::Serving {
            // Cap the deadline, or a client could send quickly at first and then stall for long.
            let latest_ms = context.now_ms + REQUEST_MS;
            let earned_ms =
                self.request_due_ms.map(|due_ms| due_ms + bytes.len() as u64 / BYTES_PER_MS);
            self.request_due_ms = Some(earned_ms.map_or(latest_ms, |due_ms| due_ms.min(latest_ms)));
        }
    }

    fn handle_withheld(&mut self, _: usize, _: &mut Context) {}

    fn handle_sign_of_life(&mut self, _: u64) {}

    fn unsent(&self) -> &[u8] {
        self.output.unsent()
    }

    fn handle_sent(&mut self, bytes: usize, now_ms: u64) {
        self.has_event |= self.output.unsent().len() >= UNSENT_MAX_BYTES;
        self.output.mark_sent(bytes);
        self.active_ms = now_ms;
    }

    fn due_ms(&self, now_ms: u64) -> u64 {
        let running = self.client.as_ref().filter(|_| self.server.is_some());
        let others =
            [running.map(|client| client.port.due_ms(now_ms)), self.account.retry_ms(now_ms)];
        others.into_iter().flatten().fold(self.deadline_ms().min(now_ms + SILENT_MS), u64::min)
    }

    fn is_over(&self, now_ms: u64) -> bool {
        (self.client.is_some() && self.server.is_none() && self.output.unsent().is_empty())
            || now_ms >= self.deadline_ms()
    }

    fn blames_client(&self) -> bool {
        false
    }

    fn end(mut self, context: &mut Context) -> Duration {
        if let Some(client) = &self.client {
            client.port.close(&mut context.outbox);
        }
        context.budget.charge(&mut self.account, 0);
        // A client that is idle reads nothing, and so would never close its side.
        if self.client.is_some_and(|client| client.is_closing.get())
            && self.request_due_ms.is_none()
        {
            Duration::ZERO
        } else {
            LINGER
        }
    }
}

//! One SQS client's connection: runs hyper on its bytes, and holds it to the limits of time and
//! memory.

use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use hyper::server::conn::http1;
use mortarmq_shards::messages::ToConnection;
use mortarmq_shards::model::ConnectionId;

use super::http::{HttpClient, RequestStage, UNSENT_MAX_BYTES};
use super::pipe::{Buffers, Pipe};
use crate::listener::session::{Account, Context, Holding, LINGER, Port, Session, WriteBuffer};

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
/// How long a stopping node waits for a request that is on its way.
const STOP_MS: u64 = 1000;

pub struct SqsSession {
    port: Rc<Port>,
    client: Rc<HttpClient>,
    /// Hyper, until it has done with the connection.
    server: Option<LocalBoxFuture<'static, ()>>,
    output: WriteBuffer,
    account: Account,
    /// When the request that is on its way has to be whole.
    request_due_ms: Option<u64>,
    /// When the client last read something, or had reason to wait for the broker.
    active_ms: u64,
    /// The number of reloads that its token has been checked against.
    reloads: u64,
    is_paused: bool,
    /// The node is stopping, and takes no request after this time.
    stop_ms: Option<u64>,
    /// Whether anything has happened that hyper or a handler may be waiting for.
    has_event: bool,
}

async fn serve(client: Rc<HttpClient>, port: Rc<Port>) {
    let service = hyper::service::service_fn(|request| async {
        Ok::<_, Infallible>(client.respond(&port, request).await)
    });
    // A handler has to end even if its client has gone, to give back what it has taken.
    let mut builder = http1::Builder::new();
    builder.half_close(true).max_buf_size(HEAD_MAX_BYTES);
    if let Err(error) = builder.serve_connection(Pipe(&client.buffers), service).await {
        tracing::debug!(client = port.address, "closing an SQS connection: {error}");
    }
}

impl SqsSession {
    fn run_server(&mut self, context: &mut Context) {
        // Hyper yields between the pieces of a body, and one read has only so many.
        while let Some(server) = &mut self.server {
            self.client.unsent_bytes.set(self.output.unsent().len());
            if self.port.run(server.as_mut(), &mut self.account, context).is_some() {
                self.server = None;
            }
            self.output.append(std::mem::take(&mut self.client.buffers.borrow_mut().output));
            if !self.port.has_yielded() {
                break;
            }
        }
    }

    fn deadline_ms(&self) -> u64 {
        match (self.client.stage.get(), self.request_due_ms) {
            _ if !self.output.unsent().is_empty() => self.active_ms + UNREAD_MS,
            (RequestStage::Serving, _) => u64::MAX,
            (_, Some(due_ms)) => due_ms,
            (RequestStage::Reading, None) => self.active_ms + REQUEST_MS,
            (RequestStage::Idle, None) => self.active_ms + SILENT_MS,
        }
    }
}

impl Session for SqsSession {
    fn new(id: ConnectionId, address: String, context: &Context) -> Self {
        let port = Rc::new(Port::new(id, address, context));
        let client = Rc::<HttpClient>::default();
        Self {
            server: Some(Box::pin(serve(client.clone(), port.clone()))),
            port,
            client,
            output: WriteBuffer::default(),
            account: Account::new(id),
            request_due_ms: Some(context.now_ms + REQUEST_MS),
            active_ms: context.now_ms,
            reloads: 0,
            is_paused: false,
            stop_ms: None,
            has_event: true,
        }
    }

    fn too_many_connections() -> Vec<u8> {
        let body = r#"{"__type":"com.amazonaws.sqs#ServiceUnavailable","message":"the node is at max_connections; retry, or raise it"}"#;
        let head = "HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\ncontent-type: application/x-amz-json-1.0\r\n\
                    x-amzn-query-error: ServiceUnavailable;Receiver";
        format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).into()
    }

    fn handle_message(&mut self, message: ToConnection, _: &mut Context) {
        self.has_event = true;
        self.port.receive(message);
    }

    fn handle_stop(&mut self, context: &mut Context) {
        self.has_event = true;
        self.port.is_closing.set(true);
        let is_late = context.now_ms >= *self.stop_ms.get_or_insert(context.now_ms + STOP_MS);
        self.server.take_if(|_| match self.client.stage.get() {
            RequestStage::Idle => self.request_due_ms.is_none() || is_late,
            RequestStage::Reading => is_late,
            RequestStage::Serving => false,
        });
    }

    fn advance(&mut self, context: &mut Context) {
        let now_ms = context.now_ms;
        if std::mem::replace(&mut self.reloads, context.reloads) != context.reloads
            && !self.client.access.is_in_force(&context.shared)
        {
            self.port.is_closing.set(true);
            self.has_event = true;
        }
        if self.is_paused {
            self.request_due_ms = self.request_due_ms.map(|due_ms| due_ms.max(now_ms + REQUEST_MS));
        }
        let waits_for_broker = self.client.stage.get() == RequestStage::Serving || self.is_paused;
        if self.output.unsent().is_empty() && waits_for_broker {
            self.active_ms = now_ms;
        }
        let is_due = self.port.due_ms(now_ms) <= now_ms || self.account.retry_ms(now_ms).is_some();
        if std::mem::take(&mut self.has_event) || is_due {
            self.account.forget_denial();
            self.run_server(context);
        }
        if self.client.has_read.take() {
            self.request_due_ms = None;
        }

        let input = &mut self.client.buffers.borrow_mut().input;
        input.shrink_to(2 * input.len());
        let (body_bytes, stage) = (self.client.body_bytes.get(), self.client.stage.get());
        let holding = Holding {
            spare_bytes: input.capacity() - input.len(),
            input_bytes: input.len() + body_bytes,
            partial_bytes: if stage == RequestStage::Reading {
                input.len() + body_bytes
            } else {
                0
            },
            output_bytes: STANDING_BYTES + self.output.shrink() + self.port.held_bytes.get(),
        };
        self.account.announced_bytes = Some(holding.partial_bytes);
        context.budget.charge(&mut self.account, holding, context.now_ms);
    }

    fn read_limit(&mut self, context: &mut Context) -> usize {
        let Buffers { input, has_ended, .. } = &*self.client.buffers.borrow();
        let is_reading = self.client.stage.get() == RequestStage::Reading;
        let unparsed = input.len() + if is_reading { self.client.body_bytes.get() } else { 0 };
        let limit = context.budget.read_limit(
            &mut self.account,
            (self.output.unsent().len(), unparsed),
            context.now_ms,
        );
        let limit = match is_reading {
            _ if *has_ended || self.server.is_none() || input.len() >= HEAD_MAX_BYTES => 0,
            true => limit,
            false => limit.min(HEAD_MAX_BYTES),
        };
        self.is_paused = limit == 0;
        limit
    }

    fn prefill(&self, _: &mut [u8]) -> usize {
        0
    }

    fn handle_bytes(&mut self, bytes: &[u8], _: usize, context: &mut Context) {
        self.has_event = true;
        let buffers = &mut *self.client.buffers.borrow_mut();
        if bytes.is_empty() {
            buffers.has_ended = true;
            return;
        }
        buffers.input.extend(bytes);
        if self.client.stage.get() != RequestStage::Serving {
            // Cap the deadline, or a client could send quickly at first and then stall for long.
            let latest_ms = context.now_ms + REQUEST_MS;
            let earned_ms =
                self.request_due_ms.map(|due_ms| due_ms + bytes.len() as u64 / BYTES_PER_MS);
            self.request_due_ms = Some(earned_ms.map_or(latest_ms, |due_ms| due_ms.min(latest_ms)));
        }
    }

    fn unsent(&self) -> &[u8] {
        self.output.unsent()
    }

    fn handle_sent(&mut self, bytes: usize, now_ms: u64) {
        self.has_event |= self.output.unsent().len() >= UNSENT_MAX_BYTES;
        self.output.mark_sent(bytes);
        self.active_ms = now_ms;
    }

    fn due_ms(&self, now_ms: u64) -> u64 {
        let server_ms = self.server.is_some().then(|| self.port.due_ms(now_ms));
        let others = [
            server_ms,
            self.stop_ms.filter(|stop_ms| *stop_ms > now_ms),
            self.account.retry_ms(now_ms),
        ];
        others.into_iter().flatten().fold(self.deadline_ms().min(now_ms + SILENT_MS), u64::min)
    }

    fn is_over(&self, now_ms: u64) -> bool {
        (self.server.is_none() && self.output.unsent().is_empty())
            || self.account.is_evicted()
            || now_ms >= self.deadline_ms()
    }

    fn end(&mut self, context: &mut Context) -> Duration {
        self.port.close(&mut context.outbox);
        context.budget.charge(&mut self.account, Holding::default(), context.now_ms);
        // A client that is idle reads nothing, and so would never close its side.
        let is_idle = self.port.is_closing.get() && self.request_due_ms.is_none();
        if is_idle { Duration::ZERO } else { LINGER }
    }
}

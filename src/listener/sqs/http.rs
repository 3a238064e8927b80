//! Takes one HTTP request to its response: who sent it, its body, and then its call.

use std::cell::{Cell, RefCell};
use std::pin::Pin;

use hyper::body::{Body, Incoming};
use hyper::header::{CONNECTION, CONTENT_TYPE, HOST, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Request, Response, StatusCode};
use serde_json::json;

use super::access::{Access, Credential, header};
use super::calls::{self, Call};
use super::fault::{Code, Fault, Outcome, invalid};
use super::message::uuid;
use super::pipe::Buffers;
use crate::listener::session::{Port, until};

/// JSON's escapes can make the largest message six times as long.
const BODY_MAX_BYTES: usize = 8 << 20;
/// The next request waits while this much output is unsent.
pub const UNSENT_MAX_BYTES: usize = 64 << 10;
const JSON: &str = "application/x-amz-json-1.0";
const XML_ERROR: &str = "<ErrorResponse><Error><Type>Sender</Type><Code>InvalidAction</Code><Message>\
    This server speaks only SQS's JSON protocol: a POST with an X-Amz-Target header such as \
    AmazonSQS.ListQueues. Use an AWS SDK from 2024 or later.</Message></Error></ErrorResponse>\n";

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum RequestStage {
    #[default]
    Idle,
    /// A request's body is on its way.
    Reading,
    /// The client waits for the broker.
    Serving,
}

/// What a connection's requests share with its session.
#[derive(Default)]
pub struct HttpClient {
    pub buffers: RefCell<Buffers>,
    pub access: Access,
    pub stage: Cell<RequestStage>,
    /// Set when a request needs no more of the client's bytes.
    pub has_read: Cell<bool>,
    /// The memory that its body takes.
    pub body_bytes: Cell<usize>,
    pub unsent_bytes: Cell<usize>,
}

impl HttpClient {
    pub async fn respond(&self, port: &Port, request: Request<Incoming>) -> Response<String> {
        until(|| (self.unsent_bytes.get() < UNSENT_MAX_BYTES).then_some(())).await;
        let (head, body) = request.into_parts();
        let target = header(&head, "x-amz-target").filter(|_| head.method == Method::POST);
        let mut response = match target {
            Some(target) => match self.serve(port, target, &head, body).await {
                Ok(json) => reply(StatusCode::OK, JSON, json),
                Err(fault) => refuse(&fault),
            },
            None => reply(StatusCode::BAD_REQUEST, "text/xml", XML_ERROR.to_owned()),
        };
        let id = uuid(port.random.cheap().u128(..).to_le_bytes());
        response.headers_mut().insert("x-amzn-requestid", id.try_into().expect("it is ASCII"));
        // Behind a load balancer, the retry's new connection can reach a node that serves.
        let was_served = self.stage.replace(RequestStage::Idle) == RequestStage::Serving;
        let is_unavailable = response.status() == StatusCode::SERVICE_UNAVAILABLE;
        if !was_served || is_unavailable || port.is_closing.get() || port.health.get().is_stopping {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        self.body_bytes.set(0);
        port.held_bytes.set(0);
        response
    }

    async fn serve(
        &self,
        port: &Port,
        target: &str,
        head: &Parts,
        body: Incoming,
    ) -> Outcome<String> {
        let claim = Credential::of(head, &port.shared)?;
        self.stage.set(RequestStage::Reading);
        let body = self.read(body).await?;
        self.stage.set(RequestStage::Serving);
        self.has_read.set(true);
        // It is parsed into one copy, and encoded into another.
        self.body_bytes.set(3 * body.len());
        self.access.admit(claim.prove(head, &body, port.timestamp())?, port)?;
        let is_secure = header(head, "x-forwarded-proto")
            .map_or(port.shared.tls.is_some(), |scheme| scheme == "https");
        let call = Call {
            port,
            access: &self.access,
            is_abandoned: &|| self.buffers.borrow().has_ended || port.is_closing.get(),
            scheme: if is_secure { "https" } else { "http" },
            host: header(head, HOST.as_str()).unwrap_or("localhost"),
            region: claim.region,
        };
        calls::serve(&call, target.strip_prefix("AmazonSQS.").unwrap_or_default(), &body).await
    }

    async fn read(&self, mut body: Incoming) -> Outcome<Vec<u8>> {
        let mut bytes = Vec::new();
        loop {
            let least_bytes = (bytes.len() as u64).saturating_add(body.size_hint().lower());
            if least_bytes > BODY_MAX_BYTES as u64 {
                let message =
                    "the request is over 8 MiB; a message or a batch can have up to 1 MiB";
                return Err(invalid(message));
            } else if body.is_end_stream() {
                return Ok(bytes);
            }
            let next = std::future::poll_fn(|task| Pin::new(&mut body).poll_frame(task));
            let Some(frame) = next.await else { return Ok(bytes) };
            let frame = frame.map_err(|error| {
                Code::SerializationException.because(format!("the body is cut or broken: {error}"))
            })?;
            bytes.extend_from_slice(frame.data_ref().map_or(&[][..], |data| data));
            self.body_bytes.set(bytes.len());
        }
    }
}

fn reply(status: StatusCode, content_type: &'static str, body: String) -> Response<String> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

fn refuse(Fault { code, message }: &Fault) -> Response<String> {
    let body = json!({ "__type": format!("com.amazonaws.sqs#{code:?}"), "message": message });
    let mut response = reply(code.status(), JSON, body.to_string());
    let culprit = if code.blames_sender() { "Sender" } else { "Receiver" };
    let older = format!("{};{culprit}", code.query_name());
    response.headers_mut().insert("x-amzn-query-error", older.try_into().expect("it is ASCII"));
    response
}

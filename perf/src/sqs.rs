//! The workloads of the SQS listener.

use std::cell::Cell;
use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use aws_credential_types::Credentials;
use aws_sigv4::http_request::{SignableBody, SignableRequest, sign};
use aws_sigv4::sign::v4::SigningParams;
use serde_json::{Value, json};

use crate::broker::{Broker, Rig};
use crate::crowd::{self, Client};
use crate::host;
use crate::link::PATIENCE;
use crate::measure::{Latencies, Measurement, Stopwatch};

const URL: &str = "http://perf/000000000000/jobs";
const SENDERS: usize = 1000;
const WORKERS: usize = 128;
const POLLERS: usize = 5000;
/// The digest is that of the empty token, which the benchmark's native connections show.
const TOKENS: &str = "[[tokens]]\nname = 'perf'\nadmin = ['']\npublish = ['']\nconsume = ['']\n\
    sha256 = 'e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855'\n\
    sqs_access_key_id = 'key'\nsqs_secret_access_key = 'secret'\n";

/// A broker with an SQS listener, and its one queue.
pub struct Sqs {
    broker: Arc<Broker>,
    port: u16,
    is_signed: bool,
}

fn request(action: &str, body: &str, more_headers: &str, out: &mut Vec<u8>) {
    let length = body.len();
    let head = "POST / HTTP/1.1\r\nhost: perf\r\ncontent-type: application/x-amz-json-1.0";
    _ = write!(
        out,
        "{head}\r\nx-amz-target: AmazonSQS.{action}\r\n{more_headers}content-length: {length}\r\n\r\n{body}"
    );
}

/// The body of a response, once it is whole.
fn response(input: &[u8]) -> Result<Option<&str>> {
    let Some((head, body)) = str::from_utf8(input)?.split_once("\r\n\r\n") else { return Ok(None) };
    ensure!(
        head.starts_with("HTTP/1.1 200") && !body.contains("SenderFault"),
        "the broker refused: {body}"
    );
    let length = head
        .split_once("content-length: ")
        .and_then(|(_, rest)| rest.lines().next())
        .context("no length")?;
    Ok((body.len() == length.parse::<usize>()?).then_some(body))
}

fn receive(mut socket: &TcpStream) -> Result<String> {
    let (mut input, mut piece) = (Vec::new(), [0; 4096]);
    loop {
        let read = socket.read(&mut piece)?;
        ensure!(read > 0, "the broker closed the connection");
        input.extend_from_slice(&piece[..read]);
        if let Some(body) = response(&input)? {
            return Ok(body.to_owned());
        }
    }
}

fn message() -> Value {
    json!({ "QueueUrl": URL, "MessageBody": "x".repeat(100) })
}

/// Sends one request over and over. The broker checks its signature each time.
struct Repeater<'a>(&'a [u8]);

impl Client for Repeater<'_> {
    fn ask(&mut self, output: &mut Vec<u8>) {
        output.extend_from_slice(self.0);
    }

    fn is_answered(&mut self, input: &[u8]) -> Result<bool> {
        Ok(response(input)?.is_some())
    }
}

/// Sends, receives and deletes in turn.
struct Worker<'a> {
    /// The first two requests.
    fixed: &'a [Vec<u8>; 2],
    is_batched: bool,
    step: usize,
    handles: Vec<String>,
    deleted: &'a Cell<usize>,
}

impl Client for Worker<'_> {
    fn ask(&mut self, output: &mut Vec<u8>) {
        if let Some(fixed) = self.fixed.get(self.step) {
            return output.extend_from_slice(fixed);
        }
        let entries = (0..)
            .zip(&self.handles)
            .map(|(id, handle)| format!(r#"{{"Id":"{id}","ReceiptHandle":"{handle}"}}"#));
        let (action, fields) = match self.is_batched {
            true => (
                "DeleteMessageBatch",
                format!(r#""Entries":[{}]"#, entries.collect::<Vec<_>>().join(",")),
            ),
            false => ("DeleteMessage", format!(r#""ReceiptHandle":"{}""#, self.handles[0])),
        };
        request(action, &format!(r#"{{"QueueUrl":"{URL}",{fields}}}"#), "", output);
    }

    fn is_answered(&mut self, input: &[u8]) -> Result<bool> {
        let Some(body) = response(input)? else { return Ok(false) };
        self.deleted.update(|count| count + self.handles.len());
        self.handles = body
            .split(r#""ReceiptHandle":""#)
            .skip(1)
            .filter_map(|rest| Some(rest.split_once('"')?.0.to_owned()))
            .collect();
        self.step = if self.step == 0 || !self.handles.is_empty() { self.step + 1 } else { 0 };
        Ok(true)
    }
}

impl Sqs {
    pub fn start(rig: &Rig, is_signed: bool) -> Result<Self> {
        let (port, tokens) = (host::free_ports(1)?[0], tempfile::NamedTempFile::new()?);
        std::fs::write(&tokens, TOKENS)?;
        let settings = [
            format!("listen_sqs=127.0.0.1:{port}"),
            format!("tokens_file={}", tokens.path().display()),
        ];
        let broker = Broker::start(
            rig,
            &settings.each_ref().map(String::as_str)[..1 + usize::from(is_signed)],
        )?;
        Self::on(Arc::new(broker), port, is_signed)
    }

    pub fn on(broker: Arc<Broker>, port: u16, is_signed: bool) -> Result<Self> {
        let sqs = Self { broker, port, is_signed };
        sqs.call("CreateQueue", &json!({ "QueueName": "jobs" }))?;
        Ok(sqs)
    }

    fn connect(&self) -> Result<TcpStream> {
        let socket = TcpStream::connect(("127.0.0.1", self.port))?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        Ok(socket)
    }

    fn request(&self, action: &str, body: &Value) -> Result<Vec<u8>> {
        let (body, mut signature, mut out) = (body.to_string(), String::new(), Vec::new());
        if self.is_signed {
            let (identity, target) = (
                Credentials::new("key", "secret", None, None, "perf").into(),
                format!("AmazonSQS.{action}"),
            );
            let params = SigningParams::builder()
                .identity(&identity)
                .region("us-east-1")
                .name("sqs")
                .time(SystemTime::now())
                .settings(Default::default())
                .build()?;
            let headers =
                [("content-type", "application/x-amz-json-1.0"), ("x-amz-target", &target)];
            let signable = SignableRequest::new(
                "POST",
                "http://perf/",
                headers.into_iter(),
                SignableBody::Bytes(body.as_bytes()),
            )?;
            signature.extend(
                sign(signable, &params.into())?
                    .output()
                    .headers()
                    .map(|(name, value)| format!("{name}: {value}\r\n")),
            );
        }
        request(action, &body, &signature, &mut out);
        Ok(out)
    }

    fn call(&self, action: &str, body: &Value) -> Result<String> {
        let mut socket = self.connect()?;
        socket.write_all(&self.request(action, body)?)?;
        receive(&socket)
    }

    fn crowd<C: Client>(
        &self,
        count: usize,
        client: impl Fn() -> C,
        seconds: f64,
    ) -> Result<Measurement> {
        let clients = (0..count).map(|_| Ok((self.connect()?, client())));
        crowd::run(clients.collect::<Result<_>>()?, &self.broker.target.pids, seconds)
    }

    /// Each connection has one message in flight.
    pub fn send(&self, seconds: f64) -> Result<Measurement> {
        let request = self.request("SendMessage", &message())?;
        self.crowd(SENDERS, || Repeater(&request), seconds)
    }

    /// Messages a second that are sent, received and deleted, so many to a call.
    pub fn work(&self, size: usize, seconds: f64) -> Result<f64> {
        self.work_for(size, seconds).map(|(deleted, seconds)| deleted as f64 / seconds)
    }

    fn work_for(&self, size: usize, seconds: f64) -> Result<(usize, f64)> {
        let entries: Vec<_> = (0..size)
            .map(|id| json!({ "Id": id.to_string(), "MessageBody": "x".repeat(100) }))
            .collect();
        let send = match size {
            1 => self.request("SendMessage", &message())?,
            _ => {
                self.request("SendMessageBatch", &json!({ "QueueUrl": URL, "Entries": entries }))?
            }
        };
        let fixed = &[
            send,
            self.request(
                "ReceiveMessage",
                &json!({ "QueueUrl": URL, "MaxNumberOfMessages": size }),
            )?,
        ];
        let deleted = &Cell::new(0);
        let run = self.crowd(
            WORKERS,
            || Worker { fixed, is_batched: size > 1, step: 0, handles: Vec::new(), deleted },
            seconds,
        )?;
        Ok((deleted.get(), run.seconds))
    }

    /// Each second, new workers come for a moment and leave in mid-job. Returns how much they
    /// deleted.
    pub fn flow(&self, seconds: f64) -> Result<u64> {
        let (started, mut deleted) = (Instant::now(), 0);
        while started.elapsed().as_secs_f64() < seconds {
            deleted += self.work_for(10, 0.05)?.0;
            std::thread::sleep(Duration::from_secs(1));
        }
        Ok(deleted as u64)
    }

    /// One whole round of the longest polls, and then how many of the next round one message ends.
    pub fn wait(&self) -> Result<(Measurement, usize)> {
        let poll =
            self.request("ReceiveMessage", &json!({ "QueueUrl": URL, "WaitTimeSeconds": 20 }))?;
        let sockets = (0..POLLERS).map(|_| self.connect()).collect::<Result<Vec<_>>>()?;
        let ask = || sockets.iter().try_for_each(|mut socket| socket.write_all(&poll));
        let watch = Stopwatch::start(&self.broker.target.pids);
        ask()?;
        sockets.iter().try_for_each(|socket| receive(socket).map(drop))?;
        let round = watch.stop(POLLERS as u64, 0, &Latencies::default());

        ask()?;
        std::thread::sleep(Duration::from_millis(500));
        self.call("SendMessage", &message())?;
        std::thread::sleep(Duration::from_millis(200));
        let waits = |socket: &&TcpStream| {
            socket
                .set_nonblocking(true)
                .and_then(|()| socket.peek(&mut [0]))
                .is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
        };
        Ok((round, POLLERS - sockets.iter().filter(waits).count()))
    }
}

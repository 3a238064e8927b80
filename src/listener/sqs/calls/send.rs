//! SendMessage, and its batch form.

use mortarmq_shards::content::message::Content;
use mortarmq_shards::content::sqs::Extension;
use mortarmq_shards::model::{DedupId, PartitionId};
use mortarmq_shards::partition::publish::{self, Extras};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::batch::{BatchRequest, BatchResults, entries, results};
use super::call::Call;
use crate::auth::Grant;
use crate::listener::session::Port;
use crate::listener::sqs::attributes::{self, BY_CONTENT, DELAY, SALT, SIZE};
use crate::listener::sqs::fault::{Code, Outcome, invalid, required, within};
use crate::listener::sqs::json::{Pairs, RawText, pairs};
use crate::listener::sqs::message::{Attributes, MAX_BYTES, WireAttribute, md5, message_id, text};
use crate::listener::sqs::names::is_fifo;
use crate::listener::sqs::queue::Queue;
use crate::listener::sqs::writes::ShardWrites;

const TRACE: &str = "AWSTraceHeader";
const TRACE_MAX_BYTES: usize = 4096;

/// A single call, or an entry of a batch.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Send {
    queue_url: Option<String>,
    id: Option<String>,
    message_body: Option<RawText>,
    delay_seconds: Option<i64>,
    message_attributes: Option<Pairs<WireAttribute>>,
    message_system_attributes: Option<Pairs<WireAttribute>>,
    message_deduplication_id: Option<String>,
    message_group_id: Option<String>,
}

#[derive(Serialize)]
pub struct Sent {
    #[serde(rename = "MessageId")]
    id: String,
    #[serde(rename = "MD5OfMessageBody")]
    body_md5: String,
    #[serde(rename = "MD5OfMessageAttributes", skip_serializing_if = "Option::is_none")]
    attributes_md5: Option<String>,
    #[serde(rename = "MD5OfMessageSystemAttributes", skip_serializing_if = "Option::is_none")]
    system_md5: Option<String>,
    #[serde(rename = "SequenceNumber", skip_serializing_if = "Option::is_none")]
    number: Option<String>,
}

/// A message that is on its way to its shard.
struct Staged {
    partition: PartitionId,
    sent_ns: Option<u64>,
    sent: Sent,
}

/// One call's messages.
struct Sending<'a> {
    queue: &'a Queue,
    writes: ShardWrites,
    bytes: u64,
    last_ns: u64,
}

pub fn check_id(name: &str, id: Option<&str>) -> Outcome {
    let is_valid =
        |id: &str| (1..=128).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_graphic());
    if id.is_none_or(is_valid) {
        return Ok(());
    }
    Err(invalid(format!("{name} must have 1 to 128 ASCII letters, digits and punctuation marks")))
}

/// The checks of a FIFO queue's message for which SQS refuses a whole batch.
fn check_fifo(queue: &Queue, send: &Send) -> Outcome {
    check_id("MessageGroupId", Some(required("MessageGroupId", send.message_group_id.as_ref())?))?;
    let dedup_id = send.message_deduplication_id.as_deref();
    check_id("MessageDeduplicationId", dedup_id)?;
    if send.delay_seconds.is_some_and(|seconds| seconds != 0) {
        return Err(invalid(
            "a FIFO queue's messages have no DelaySeconds of their own; set the queue's",
        ));
    }
    if dedup_id.is_none() && queue.property(BY_CONTENT) != Some("true") {
        return Err(invalid(
            "give a MessageDeduplicationId, or turn on the queue's ContentBasedDeduplication",
        ));
    }
    Ok(())
}

/// A message's dedup id. Only messages of a FIFO queue have one, and they must have passed
/// [`check_fifo`].
fn dedup_id(queue: &Queue, given: Option<String>, body: &[u8]) -> Outcome<Option<String>> {
    match (is_fifo(&queue.name), given) {
        (true, given) => Ok(given.or_else(|| Some(hex::encode(Sha256::digest(body))))),
        (false, None) => Ok(None),
        (false, Some(_)) => Err(invalid("MessageDeduplicationId is only for FIFO queues")),
    }
}

/// The trace header, and the MD5 of the system attributes.
fn trace(given: Option<Pairs<WireAttribute>>) -> Outcome<(Option<String>, Option<String>)> {
    let mut all = Attributes::check(pairs(given))?;
    let (digest, trace) = (all.md5(), all.0.remove(TRACE));
    let is_valid =
        |(kind, value): &(String, Vec<u8>)| kind == "String" && value.len() <= TRACE_MAX_BYTES;
    if !all.0.is_empty() || !trace.iter().all(is_valid) {
        return Err(invalid(
            "the only system attribute is AWSTraceHeader, a String of up to 4 KiB",
        ));
    }
    Ok((trace.and_then(|(_, value)| String::from_utf8(value).ok()), digest))
}

impl Sending<'_> {
    async fn stage(&mut self, port: &Port, send: Send) -> Outcome<Staged> {
        let body = send.message_body.map(|body| body.0).filter(|body| !body.is_empty());
        let body = required("MessageBody", body)?;
        let attributes = Attributes::check(pairs(send.message_attributes))?;
        let (queue, bytes) = (self.queue, (body.len() + attributes.bytes()) as u64);
        let most = attributes::number(queue, SIZE);
        self.bytes += bytes;
        if bytes > most {
            return Err(invalid(format!(
                "the message has {bytes} bytes with its attributes, and must be no longer than {most} bytes"
            )));
        } else if text(&body).is_none() {
            return Err(Code::InvalidMessageContents.because("the body has a control character, or one outside Unicode; encode it, as base64 for example"));
        }
        let dedup_id = dedup_id(queue, send.message_deduplication_id, &body)?;
        check_id("MessageGroupId", send.message_group_id.as_deref())?;
        let key = send.message_group_id.unwrap_or_default();
        let message_delay_s =
            within("DelaySeconds", send.delay_seconds, 0, 900)?.filter(|_| dedup_id.is_none());
        let delay_ms = 1000 * message_delay_s.unwrap_or_else(|| attributes::number(queue, DELAY));
        let (trace, system_md5) = trace(send.message_system_attributes)?;

        // An id cannot contain a space, so this separator is unambiguous.
        let scope = if attributes::is_scoped_to_group(queue) { [&key, " "] } else { [""; 2] };
        let salt = queue.property(SALT).unwrap_or_default();
        let scoped = |id: &str| DedupId::of([salt, scope[0], scope[1], id].concat().as_bytes());
        let id = dedup_id.as_deref().map(scoped);
        let extras = Extras { delay_ms, id, queue: Some(queue.group()), ..Extras::default() };
        let sent_ns = (delay_ms > 0).then(|| port.unix_ns.get().max(self.last_ns + 1));
        self.last_ns = sent_ns.unwrap_or(self.last_ns);
        let sent = Sent {
            id: String::new(),
            body_md5: md5(&body),
            attributes_md5: attributes.md5(),
            system_md5,
            number: None,
        };
        let mut extension = Extension { sent_ns, dedup_id, trace, attributes: Vec::new() };
        let (headers, extension) = (attributes.store(&mut extension), extension.encode());

        let (key, value) = (key.as_bytes(), &body);
        let content = Content { key, headers: &headers, value, extension: &extension };
        // A connection's messages that have no key all go to one partition, and so stay in order.
        let turn = port.turn.get();
        let partition = self.writes.publish(port, queue.route(), content, extras, turn).await?;
        Ok(Staged { partition, sent_ns, sent })
    }
}

async fn send(
    call: &Call<'_>,
    queue: &Queue,
    all: Vec<Send>,
    is_batch: bool,
) -> Outcome<Vec<Outcome<Sent>>> {
    if queue.route().topic.is_dlq() {
        return Err(Code::UnsupportedOperation.because(
            "only the broker and Kafka's clients write to a dead-letter topic; send to its topic",
        ));
    }
    if is_fifo(&queue.name) {
        all.iter().try_for_each(|send| check_fifo(queue, send))?;
    }
    let mut sending = Sending { queue, writes: ShardWrites::default(), bytes: 0, last_ns: 0 };
    let mut staged = Vec::new();
    for send in all {
        match sending.stage(call.port, send).await {
            // It will be sent again, and later entries must not overtake it.
            Err(fault) if !fault.code.blames_sender() => return Err(fault),
            outcome => staged.push(outcome),
        }
    }
    if is_batch && sending.bytes > MAX_BYTES {
        let message =
            format!("the batch has {} bytes, and can have up to {MAX_BYTES}", sending.bytes);
        return Err(Code::BatchRequestTooLong.because(message));
    } else if staged.iter().any(Result::is_ok) {
        call.access.pay(sending.bytes as usize, call.port).await?;
    }
    let mut outcomes = sending.writes.commit(call.port).await.into_iter();
    let finish = |staged: Outcome<Staged>| {
        let Staged { partition, sent_ns, sent } = staged?;
        let number = match outcomes.next().expect("each has an outcome")? {
            publish::Outcome::Stored { sequence, .. } => sequence,
            _ => sent_ns.unwrap_or(call.port.unix_ns.get()),
        };
        Ok(Sent {
            id: message_id(queue.cluster_id(), partition, number),
            number: is_fifo(&queue.name).then(|| number.to_string()),
            ..sent
        })
    };
    Ok(staged.into_iter().map(finish).collect())
}

pub async fn one(call: &Call<'_>, mut request: Send) -> Outcome<Sent> {
    let queue = call.queue(request.queue_url.take(), Grant::Publish).await?;
    send(call, &queue, vec![request], false).await?.remove(0)
}

pub async fn batch(call: &Call<'_>, request: BatchRequest<Send>) -> Outcome<BatchResults<Sent>> {
    let queue = call.queue(request.queue_url, Grant::Publish).await?;
    let (ids, all) = entries(request.entries, |entry| entry.id.take())?;
    results(ids, send(call, &queue, all, true).await?)
}

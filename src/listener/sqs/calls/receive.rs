//! ReceiveMessage.

use std::collections::{BTreeMap, BTreeSet};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use mortarmq_shards::catalog::{AdminRequest, OwnerRequest};
use mortarmq_shards::content::sqs::Extension;
use mortarmq_shards::model::DedupId;
use mortarmq_shards::partition::deliver::RulesChange;
use mortarmq_shards::partition::publish::AckKind;
use mortarmq_shards::queues::{QueueChange, QueueName};
use serde::{Deserialize, Serialize};

use super::call::Call;
use super::send::check_id;
use crate::auth::Grant;
use crate::listener::session::Port;
use crate::listener::sqs::attributes::{self, VISIBILITY_MAX_S, WAIT};
use crate::listener::sqs::fault::{Outcome, within};
use crate::listener::sqs::gather::{GatherOptions, QueueDelivery, gather};
use crate::listener::sqs::handle::{Seal, new_secret};
use crate::listener::sqs::json::{Few, items};
use crate::listener::sqs::letter::DeadLetter;
use crate::listener::sqs::message::{Attributes, WireAttribute, md5, message_id, text};
use crate::listener::sqs::names::{self, DEFAULT_GROUP, is_fifo};
use crate::listener::sqs::queue::Queue;

/// With a visibility timeout of 0, messages are held this long while more are gathered.
const GATHERING_MS: u64 = 1000;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Receive {
    queue_url: Option<String>,
    attribute_names: Option<Few<String>>,
    message_system_attribute_names: Option<Few<String>>,
    message_attribute_names: Option<Few<String>>,
    max_number_of_messages: Option<i64>,
    visibility_timeout: Option<i64>,
    wait_time_seconds: Option<i64>,
    receive_request_attempt_id: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct ReceiveAnswer {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    messages: Vec<ReceivedMessage>,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct ReceivedMessage {
    message_id: String,
    receipt_handle: String,
    #[serde(rename = "MD5OfBody")]
    body_md5: String,
    body: String,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    attributes: BTreeMap<&'static str, String>,
    #[serde(rename = "MD5OfMessageAttributes", skip_serializing_if = "Option::is_none")]
    attributes_md5: Option<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    message_attributes: BTreeMap<String, WireAttribute>,
}

/// What the request wants to see of each message.
struct MessageView<'a> {
    queue: &'a Queue,
    region: &'a str,
    /// The queues that failed these messages, as far as the token may see them.
    sources: BTreeSet<QueueName>,
    seal: Seal,
    system: Vec<String>,
    attribute_patterns: Vec<String>,
}

impl MessageView<'_> {
    fn wants(&self, name: &str) -> bool {
        self.attribute_patterns.iter().any(|pattern| match pattern.strip_suffix(".*") {
            Some(prefix) => name.starts_with(prefix),
            None => ["All", "*", name].contains(&pattern.as_str()),
        })
    }

    fn show(&self, delivery: &QueueDelivery<'_>) -> ReceivedMessage {
        let QueueDelivery { handle, run, message, first_ms, .. } = delivery;
        let letter = DeadLetter::of(self.queue, delivery);
        let content = letter.as_ref().map_or(message.content, |letter| letter.content);
        let extension = Extension::decode(message.content.extension);
        let (partition, sequence) =
            letter.as_ref().map_or((handle.partition, handle.sequence), |letter| letter.position);
        let number = extension.sent_ns.unwrap_or(sequence);

        let mut message_attributes = if self.attribute_patterns.is_empty() {
            Attributes::default()
        } else {
            Attributes::load(content.headers, &extension)
        };
        message_attributes.0.retain(|name, _| self.wants(name));
        // `mq-encoding` is always shown, or the client could not tell that the body is base64.
        let body = match text(content.value) {
            Some(body) if !body.is_empty() => body.to_owned(),
            _ => {
                let encoding = ("String".to_owned(), b"base64".to_vec());
                message_attributes.0.insert("mq-encoding".to_owned(), encoding);
                STANDARD.encode(content.value)
            }
        };

        let mut attributes = BTreeMap::new();
        if !self.system.is_empty() {
            let count =
                u64::from(run.attempt) + letter.as_ref().map_or(0, |letter| letter.attempts);
            let sent_ms =
                extension.sent_ns.map_or(run.batch.header.appended_us / 1000, |ns| ns / 1_000_000);
            let group_id = |key| text(key).map_or_else(|| STANDARD.encode(key), str::to_owned);
            let source =
                letter.map(|letter| letter.source).filter(|source| self.sources.contains(source));
            let all = [
                ("SenderId", Some(self.queue.name.group.clone())),
                ("SentTimestamp", Some(sent_ms.to_string())),
                ("ApproximateReceiveCount", Some(count.to_string())),
                ("ApproximateFirstReceiveTimestamp", Some(first_ms.to_string())),
                ("SequenceNumber", is_fifo(&self.queue.name).then(|| number.to_string())),
                ("MessageDeduplicationId", extension.dedup_id),
                ("MessageGroupId", (!content.key.is_empty()).then(|| group_id(content.key))),
                ("AWSTraceHeader", extension.trace),
                ("DeadLetterQueueSourceArn", source.map(|source| names::arn(self.region, &source))),
            ];
            let is_asked = |name| self.system.iter().any(|asked| asked == name || asked == "All");
            let wanted = all.into_iter().filter(|(name, _)| is_asked(*name));
            attributes.extend(wanted.filter_map(|(name, value)| Some((name, value?))));
        }
        ReceivedMessage {
            message_id: message_id(self.queue.cluster_id(), partition, number),
            receipt_handle: self.seal.close(*handle),
            body_md5: md5(body.as_bytes()),
            body,
            attributes,
            attributes_md5: message_attributes.md5(),
            message_attributes: message_attributes.into_wire(),
        }
    }
}

/// Prepares a group that another protocol created for its first receive.
async fn adopt(queue: &Queue, port: &Port) -> Outcome {
    let rules =
        RulesChange { ordered: is_fifo(&queue.name).then_some(true), ..RulesChange::default() };
    let change =
        QueueChange { rules, first_properties: new_secret(port), ..QueueChange::default() };
    Ok(queue.change(port, change).await?)
}

/// A queue belongs to the first principal that receives from it. Of two at once, one is refused.
async fn claim(queue: &Queue, port: &Port) -> Outcome {
    let QueueName { topic, group } = &queue.name;
    if group != DEFAULT_GROUP && queue.owner().is_none() && !port.token().principal.is_anonymous() {
        port.ask(AdminRequest::Owner(OwnerRequest::Claim(topic.clone(), group.clone()))).await?;
    }
    Ok(())
}

pub async fn receive(call: &Call<'_>, request: Receive) -> Outcome<ReceiveAnswer> {
    let mut queue = call.queue(request.queue_url, Grant::Consume).await?;
    let count =
        within("MaxNumberOfMessages", request.max_number_of_messages, 1, 10)?.unwrap_or(1) as u32;
    let hidden_s = within("VisibilityTimeout", request.visibility_timeout, 0, VISIBILITY_MAX_S)?;
    let wait_ms = 1000
        * within("WaitTimeSeconds", request.wait_time_seconds, 0, 20)?
            .unwrap_or_else(|| attributes::number(&queue, WAIT));
    let retry_id = request.receive_request_attempt_id.as_deref();
    check_id("ReceiveRequestAttemptId", retry_id)?;
    // A FIFO receive outlives a crash, so it needs an id by which a second try finds its messages.
    let any_id = || DedupId::of(&call.port.random.cheap().u128(..).to_le_bytes());
    let retry_id =
        is_fifo(&queue.name).then(|| retry_id.map_or_else(any_id, |id| DedupId::of(id.as_bytes())));
    let hidden_ms =
        hidden_s.map_or_else(|| attributes::visibility_ms(&queue), |seconds| seconds * 1000);
    let lease_ms = if hidden_ms == 0 { GATHERING_MS } else { hidden_ms };
    let (port, end_ms) = (call.port, call.port.now_ms.get() + wait_ms);
    let (seal, gathered) = loop {
        claim(&queue, port).await?;
        match Seal::of(&queue) {
            None => adopt(&queue, port).await?,
            Some(seal) => {
                let options = GatherOptions {
                    count,
                    lease_ms,
                    wait_ms: end_ms.saturating_sub(port.now_ms.get()),
                    retry_id,
                    is_abandoned: Some(call.is_abandoned),
                    is_stale: Some(&|| queue.is_stale(port)),
                };
                let gathered = gather(port, &queue.sources, options).await?;
                if gathered.count() > 0 || port.now_ms.get() >= end_ms || (call.is_abandoned)() {
                    break (seal, gathered);
                }
            }
        }
        queue = call.named(queue.name, Grant::Consume).await?;
    };
    if wait_ms > 0 && (call.is_abandoned)() {
        gathered.settle_all(call.port, AckKind::Release).await;
        return Ok(ReceiveAnswer { messages: Vec::new() });
    } else if hidden_ms == 0 {
        gathered.settle_all(call.port, AckKind::Hold(0)).await;
    }
    let mut system = items(request.attribute_names);
    system.extend(items(request.message_system_attribute_names));
    let (deliveries, mut sources) = (gathered.deliveries(port), BTreeSet::new());
    let letters = deliveries.iter().filter_map(|delivery| DeadLetter::of(&queue, delivery));
    for source in BTreeSet::from_iter(letters.map(|letter| letter.source)) {
        // The messages are leased already, so a failure here must not fail the call.
        if call.may_see(&source).await.unwrap_or(false) {
            sources.insert(source);
        }
    }
    let attribute_patterns = items(request.message_attribute_names);
    let view = MessageView {
        queue: &queue,
        region: call.region,
        sources,
        seal,
        system,
        attribute_patterns,
    };
    Ok(ReceiveAnswer { messages: deliveries.iter().map(|delivery| view.show(delivery)).collect() })
}

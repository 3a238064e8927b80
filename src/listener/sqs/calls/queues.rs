//! Making, changing, emptying and deleting queues.

use mortarmq::protocol::validate_existing;
use mortarmq_shards::catalog::{AdminAnswer, AdminRequest, Definition};
use mortarmq_shards::model::names::DLQ_SUFFIX;
use mortarmq_shards::model::{RequestError, Route};
use mortarmq_shards::queues::{MADE_FOR_QUEUE, QueueName, QueueRequest};
use serde::Deserialize;
use serde_json::{Value, json};

use super::call::{Call, Done, Named};
use super::tags;
use crate::auth::Grant;
use crate::listener::sqs::attributes::{
    self, CREATED, DELAY, FIFO, MODIFIED, QueueSettings, SCOPE, THROUGHPUT,
};
use crate::listener::sqs::fault::{Code, Outcome, invalid, required};
use crate::listener::sqs::gather::{GatherOptions, gather};
use crate::listener::sqs::handle::new_secret;
use crate::listener::sqs::json::{Few, Pairs, items, pairs};
use crate::listener::sqs::names::{self, DEFAULT_GROUP, is_fifo, is_plain};
use crate::listener::sqs::queue::{Queue, ask, census, retire};

const ARN: &str = "QueueArn";
const COUNTS: [&str; 3] = [
    "ApproximateNumberOfMessages",
    "ApproximateNumberOfMessagesNotVisible",
    "ApproximateNumberOfMessagesDelayed",
];

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Create {
    queue_name: Option<String>,
    attributes: Option<Pairs<String>>,
    #[serde(rename = "tags")]
    tags: Option<Pairs<String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Attributed {
    queue_url: Option<String>,
    attributes: Option<Pairs<String>>,
    attribute_names: Option<Few<String>>,
}

/// The checks of a queue's settings that need more than the request itself.
async fn check(
    call: &Call<'_>,
    name: &QueueName,
    partitions: usize,
    settings: &QueueSettings,
) -> Outcome {
    let is = |name, value| settings.given.get(name).is_some_and(|given| given == value);
    if partitions > 1 && is(SCOPE, "queue") {
        let message = "the topic has several partitions, so an id cannot count for the whole queue; set DeduplicationScope to messageGroup";
        return Err(Code::InvalidAttributeValue.because(message));
    }
    if is(THROUGHPUT, "perMessageGroupId") && is(SCOPE, "queue") {
        return Err(Code::InvalidAttributeValue.because(
            "FifoThroughputLimit=perMessageGroupId needs DeduplicationScope=messageGroup",
        ));
    }
    let Some(Some(target)) = &settings.change.target else { return Ok(()) };
    call.check(Grant::Consume, name)?;
    match call.named(target.clone(), Grant::Publish).await {
        Err(fault) if fault.code == Code::QueueDoesNotExist => Err(invalid(
            "RedrivePolicy is invalid: its dead-letter queue does not exist; create that first",
        )),
        found => found.map(drop),
    }
}

pub async fn create(call: &Call<'_>, request: Create) -> Outcome<Value> {
    let topic = required("QueueName", request.queue_name)?;
    let name = QueueName { topic, group: DEFAULT_GROUP.to_owned() };
    call.check(Grant::See, &name)?;
    let mut settings = QueueSettings::of_new(&name).read(&name, pairs(request.attributes))?;
    let (given, tags) = (settings.given.clone(), tags::properties(pairs(request.tags), 0)?);
    let found = Queue::find(call.port, name.clone()).await;
    if let Err(RequestError::UnknownTopic | RequestError::UnknownGroup) = found {
        call.check(Grant::Admin, &name)?;
        settings.change.properties.extend(tags);
        make(call, &name, settings).await?;
    }
    let queue = Queue::find(call.port, name).await.map_err(|error| match error {
        RequestError::UnknownGroup => Code::QueueNameExists.because(
            "the topic's group 000000000000 is not shared; make it so with `groups configure`",
        ),
        other => other.into(),
    })?;
    let shown = attributes::show(&queue);
    match given.iter().find(|(name, value)| shown.get(*name).map_or("", String::as_str) != *value) {
        Some((name, _)) => Err(Code::QueueNameExists
            .because(format!("the queue exists with another {name}; use SetQueueAttributes"))),
        None => Ok(json!({ "QueueUrl": call.url(&queue.name) })),
    }
}

async fn make(call: &Call<'_>, name: &QueueName, mut settings: QueueSettings) -> Outcome {
    let (port, topic) = (call.port, name.topic.as_str());
    let partitions = port.catalog().await.named(topic).ok().map(|known| known.route.shards.len());
    // A topic that exists keeps whatever name it has.
    let is_named_well =
        topic.len() <= 80 && is_plain(topic.strip_suffix(".fifo").unwrap_or(topic), 80);
    if validate_existing(topic.as_bytes()).is_err() || (partitions.is_none() && !is_named_well) {
        return Err(invalid(
            "a queue's name has 1 to 80 letters, digits, - and _, and a FIFO queue's ends in .fifo",
        ));
    } else if is_fifo(name) && !settings.given.contains_key(FIFO) {
        return Err(invalid("a name that ends in .fifo needs the attribute FifoQueue=true"));
    } else if is_fifo(name) {
        settings.given.entry(SCOPE).or_insert_with(|| "queue".to_owned());
    }
    check(call, name, partitions.unwrap_or(1), &settings).await?;
    for timestamp in [CREATED, MODIFIED] {
        settings.set_property(timestamp, Some((port.unix_ms() / 1000).to_string()));
    }
    settings.change.first_properties = new_secret(port);

    if partitions.is_none() {
        let properties = vec![(MADE_FOR_QUEUE.to_owned(), Some(String::new()))];
        let count = if is_fifo(name) { 1 } else { port.shared.policy.native_partitions() };
        let definition =
            Definition { name: topic.to_owned(), limits: Default::default(), properties };
        port.ask(AdminRequest::CreateDefined(definition, count)).await?;
    }
    let made = match ask(port, QueueRequest::Create(name.clone(), settings.change.into())).await {
        // A DeleteQueue may have removed the topic in between, which a retry repairs.
        Err(RequestError::UnknownTopic) => Err(RequestError::Busy),
        other => other,
    };
    if let AdminAnswer::Group { existed: false } = made? {
        let queue = Queue::find(port, name.clone()).await?;
        gather(port, &queue.sources, GatherOptions::default()).await?;
    }
    Ok(())
}

pub async fn set_attributes(call: &Call<'_>, request: Attributed) -> Outcome<Done> {
    let queue = call.queue(request.queue_url, Grant::Admin).await?;
    let attributes = required("Attributes", request.attributes)?.0;
    let fifo = is_fifo(&queue.name).to_string();
    if attributes.iter().any(|(name, value)| name == FIFO && !value.eq_ignore_ascii_case(&fifo)) {
        let message = "FifoQueue cannot change; create another queue";
        return Err(Code::InvalidAttributeValue.because(message));
    }
    let mut settings = QueueSettings::default().read(&queue.name, attributes)?;
    let delay_s = settings.given.get(DELAY).and_then(|text| text.parse().ok());
    let is_sooner = is_fifo(&queue.name)
        && delay_s.is_some_and(|seconds: u64| seconds < attributes::number(&queue, DELAY));
    if is_sooner && census(call.port, &queue.sources[..1]).await?.scheduled > 0 {
        let message = "with a shorter DelaySeconds, new messages would overtake the delayed ones; stop sending until those are due";
        return Err(Code::InvalidAttributeValue.because(message));
    }
    // These two depend on each other, so the one that is not given is checked at its current value.
    for (name, value) in attributes::show(&queue) {
        if [SCOPE, THROUGHPUT].contains(&name) {
            settings.given.entry(name).or_insert(value);
        }
    }
    check(call, &queue.name, queue.route().shards.len(), &settings).await?;
    settings.set_property(MODIFIED, Some((call.port.unix_ms() / 1000).to_string()));
    queue.change(call.port, settings.change).await?;
    Ok(Done {})
}

pub async fn get_attributes(call: &Call<'_>, request: Attributed) -> Outcome<Value> {
    let (queue, names) =
        (call.queue(request.queue_url, Grant::See).await?, items(request.attribute_names));
    let is_known = |name: &str| {
        attributes::settable(name).is_some()
            || COUNTS.contains(&name)
            || ["All", ARN, CREATED, MODIFIED].contains(&name)
    };
    if let Some(name) = names.iter().find(|name| !is_known(name)) {
        return Err(attributes::unknown(name));
    }
    let is_wanted = |name: &str| names.iter().any(|asked| asked == name || asked == "All");
    let mut all = attributes::show(&queue);
    if let Some(target) = queue.target()
        && !call.may_see(&target).await?
    {
        all.remove(attributes::REDRIVE);
    }
    all.insert(ARN, names::arn(call.region, &queue.name));
    if COUNTS.into_iter().any(is_wanted) {
        let counts = census(call.port, &queue.sources).await?;
        let counts = [counts.visible, counts.hidden, counts.scheduled];
        all.extend(COUNTS.into_iter().zip(counts.map(|count| count.to_string())));
    }
    all.retain(|name, _| is_wanted(name));
    Ok(if all.is_empty() { json!({}) } else { json!({ "Attributes": all }) })
}

pub async fn purge(call: &Call<'_>, request: Named) -> Outcome<Done> {
    let queue = call.queue(request.queue_url, Grant::Admin).await?;
    ask(call.port, QueueRequest::Purge(queue.name)).await?;
    Ok(Done {})
}

pub async fn delete(call: &Call<'_>, request: Named) -> Outcome<Done> {
    let queue = call.queue(request.queue_url, Grant::Admin).await?;
    ask(call.port, QueueRequest::Delete(queue.name.clone())).await?;
    // Also retire the topics of deleted queues whose dead letters this queue held, if unused now.
    for (route, _) in &queue.sources {
        let name = if route.topic.is_dlq() { route.name.strip_suffix(DLQ_SUFFIX) } else { None };
        if call.port.token().check(Grant::Admin, name.unwrap_or(&route.name)).is_ok() {
            // The queue is gone by now, so a failure here only leaves a topic behind.
            _ = retire(call.port, &Route { topic: route.topic.declared(), ..route.clone() }).await;
        }
    }
    Ok(Done {})
}

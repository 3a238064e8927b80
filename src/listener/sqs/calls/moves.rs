//! Starts, lists and cancels the tasks that move a dead-letter queue's messages.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use mortarmq_shards::model::names::DLQ_SUFFIX;
use mortarmq_shards::queues::QueueChange;
use serde::Deserialize;
use serde_json::{Value, json};

use super::call::Call;
use crate::auth::Grant;
use crate::listener::sqs::fault::{Code, Outcome, invalid, required, within};
use crate::listener::sqs::mover::{CANCELLING, MOVING, MoveTask, TASK};
use crate::listener::sqs::names::{self, is_fifo};
use crate::listener::sqs::queue::{Queue, census};

/// How many tasks a queue remembers.
const TASKS_MAX: usize = 10;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Moving {
    source_arn: Option<String>,
    destination_arn: Option<String>,
    max_number_of_messages_per_second: Option<i64>,
    max_results: Option<i64>,
    task_handle: Option<String>,
}

async fn queue(call: &Call<'_>, field: &str, arn: &str, grant: Grant) -> Outcome<Queue> {
    let name = names::of_arn(arn).ok_or_else(|| invalid(format!("{field} is no queue's ARN")))?;
    call.named(name, grant).await.map_err(|fault| match fault.code {
        Code::QueueDoesNotExist => Code::ResourceNotFoundException
            .because(format!("the queue that {field} names does not exist")),
        _ => fault,
    })
}

fn handle(id: &str, arn: &str) -> String {
    URL_SAFE_NO_PAD.encode(format!("{id} {arn}"))
}

pub async fn start(call: &Call<'_>, request: Moving) -> Outcome<Value> {
    let arn = required("SourceArn", request.source_arn)?;
    let source = queue(call, "SourceArn", &arn, Grant::Consume).await?;
    let rate =
        within("MaxNumberOfMessagesPerSecond", request.max_number_of_messages_per_second, 1, 500)?;
    let (destination, dlq_subscriptions) =
        (request.destination_arn.filter(|arn| !arn.is_empty()), &source.sources[1..]);
    if dlq_subscriptions.is_empty() {
        return Err(invalid("the source must be the dead-letter queue of some RedrivePolicy"));
    } else if let Some(arn) = &destination {
        let to = queue(call, "DestinationArn", arn, Grant::Publish).await?;
        if to.route().topic == source.route().topic
            || to.route().topic.is_dlq()
            || is_fifo(&to.name) != is_fifo(&source.name)
        {
            return Err(invalid(
                "the destination must be a queue of another topic, and of the same type as the source",
            ));
        }
    } else {
        for (dlq, _) in dlq_subscriptions {
            let topic = dlq.name.strip_suffix(DLQ_SUFFIX).unwrap_or_default();
            call.port.token().check(Grant::Publish, topic)?;
        }
    }

    let busy = Code::UnsupportedOperation
        .because("the queue has a task running already; wait for it, or cancel it");
    if source.property(MOVING).is_some() {
        return Err(busy);
    }
    let (id, to_move) =
        (call.port.unix_ns.get().to_string(), census(call.port, &source.sources).await?.visible);
    let task = MoveTask { destination, rate, to_move, ..MoveTask::default() };
    let removal = |id: &str| (format!("{TASK}{id}"), None);
    let old = source.properties_under(TASK).rev().skip(TASKS_MAX - 1).map(|(id, _)| removal(id));
    let change = QueueChange {
        properties: old.chain([task.to_property(&id)]).collect(),
        first_properties: [(MOVING.to_owned(), id.clone())].into(),
        ..QueueChange::default()
    };
    source.change(call.port, change).await?;
    // If two tasks start at once, only one has set the property. The other removes itself.
    let changed = Queue::find(call.port, source.name.clone()).await?;
    if changed.property(MOVING).is_some_and(|running| running != id) {
        source.change_properties(call.port, vec![removal(&id)]).await?;
        return Err(busy);
    }
    Ok(json!({ "TaskHandle": handle(&id, &arn) }))
}

pub async fn cancel(call: &Call<'_>, request: Moving) -> Outcome<Value> {
    let unknown = || {
        Code::ResourceNotFoundException
            .because("no running task has this handle; see ListMessageMoveTasks")
    };
    let bytes = URL_SAFE_NO_PAD.decode(required("TaskHandle", request.task_handle)?);
    let text = bytes.ok().and_then(|bytes| String::from_utf8(bytes).ok());
    let (id, arn) = text.as_ref().and_then(|text| text.split_once(' ')).ok_or_else(unknown)?;
    let source = queue(call, "TaskHandle", arn, Grant::Consume).await?;
    let is_running = source.property(MOVING) == Some(id);
    let task = MoveTask::of(&source, id).filter(|_| is_running).ok_or_else(unknown)?;
    source.change_properties(call.port, vec![(CANCELLING.to_owned(), Some(id.to_owned()))]).await?;
    Ok(json!({ "ApproximateNumberOfMessagesMoved": task.moved }))
}

pub async fn list(call: &Call<'_>, request: Moving) -> Outcome<Value> {
    let arn = required("SourceArn", request.source_arn)?;
    let source = queue(call, "SourceArn", &arn, Grant::See).await?;
    let limit = within("MaxResults", request.max_results, 1, TASKS_MAX as u64)?.unwrap_or(1);
    let mut rows = Vec::new();
    for (id, _) in source.properties_under(TASK).rev().take(limit as usize) {
        let Some(mut task) = MoveTask::of(&source, id) else { continue };
        if let Some(destination) = task.destination.as_deref().and_then(names::of_arn)
            && !call.may_see(&destination).await?
        {
            task.destination = None;
        }
        let Ok(started_ns) = id.parse::<u64>() else { continue };
        let running =
            if source.property(CANCELLING) == Some(id) { "CANCELLING" } else { "RUNNING" };
        let status = task.end.as_deref().unwrap_or(running);
        let mut row = json!({
            "TaskHandle": (status == "RUNNING").then(|| handle(id, &arn)),
            "Status": status,
            "SourceArn": arn,
            "DestinationArn": task.destination,
            "MaxNumberOfMessagesPerSecond": task.rate,
            "ApproximateNumberOfMessagesMoved": task.moved,
            "ApproximateNumberOfMessagesToMove": task.to_move,
            "FailureReason": task.failure,
            "StartedTimestamp": started_ns / 1_000_000,
        });
        row.as_object_mut().expect("it is one").retain(|_, value| !value.is_null());
        rows.push(row);
    }
    Ok(json!({ "Results": rows }))
}

//! `scheduled list` and `scheduled cancel`.

use mortarmq_shards::partition::query::{Query, QueryAnswer, Scheduled};
use serde_json::{Value, json};

use super::message_json::put;
use super::query::mismatch;
use super::rejected::{Outcome, Rejected};
use super::{grammar, replies};
use crate::listener::{Port, for_each_shard};

const LIMIT_MAX: usize = 1000;

async fn ask_each_shard(port: &Port, topic: &str, query: Query) -> Outcome<Vec<QueryAnswer>> {
    let route = port.topic(topic).await?.route;
    Ok(port.query(for_each_shard(&route, query)).await?)
}

pub async fn list(port: &Port, request: grammar::ListScheduled) -> Outcome {
    let key = grammar::key(&request.key, &request.key_base64)?;
    let limit = request.limit.unwrap_or(LIMIT_MAX).clamp(1, LIMIT_MAX);
    let query = Query::Scheduled { key, after: request.after.unwrap_or_default(), limit };
    let mut all = Vec::new();
    for answer in ask_each_shard(port, &request.topic, query).await? {
        let QueryAnswer::Scheduled(messages) = answer else { return Err(mismatch()) };
        all.extend(messages);
    }
    all.sort_unstable();
    all.truncate(limit);
    let next = all.get(limit - 1).map(|last| last.rank);
    replies::reply(&json!({ "messages": all.iter().map(row).collect::<Vec<_>>(), "next": next }))
}

fn row(message: &Scheduled) -> Value {
    let mut row = json!({
        "partition": message.partition,
        "due_unix_ms": message.rank[0],
        "value_bytes": message.value_bytes,
        "value_cut": message.value.len() < message.value_bytes,
    });
    // Truncating in the middle of a character must not turn text into base64.
    let whole = match str::from_utf8(&message.value) {
        Err(error) if error.error_len().is_none() && row["value_cut"] == true => {
            error.valid_up_to()
        }
        _ => message.value.len(),
    };
    put(&mut row, "key", &message.key);
    put(&mut row, "value", &message.value[..whole]);
    row
}

pub async fn cancel(port: &Port, topic: &str, key: Option<Vec<u8>>) -> Outcome {
    let message = "name the key of the messages to cancel; `topics purge` removes all";
    let key = key.filter(|key| !key.is_empty());
    let key = key.ok_or_else(|| Rejected::bad_request(message))?;
    let mut cancelled = 0;
    for answer in ask_each_shard(port, topic, Query::Cancel(key)).await? {
        let QueryAnswer::Cancelled(count) = answer else { return Err(mismatch()) };
        cancelled += count;
    }
    replies::reply(&json!({ "cancelled": cancelled }))
}

//! `scheduled list` and `scheduled cancel`.

use mortarmq::protocol::ErrorCode;
use mortarmq_shards::messages::{Outline, Query, QueryAnswer, Scheduled};
use serde_json::{Value, json};

use super::message_json::field;
use super::query::query;
use super::rejected::Rejected;
use super::step::{Outcome, mismatch};
use super::{grammar, replies};

const LIMIT_MAX: usize = 1000;

/// The same query for each shard of the topic.
fn everywhere(outline: &Outline, each: Query) -> Vec<(u16, Query)> {
    let shards = outline.route.distinct_shards().into_iter();
    shards
        .filter_map(|shard| Some((outline.route.numbers_on(shard).next()?, each.clone())))
        .collect()
}

pub fn list(request: grammar::Scheduled, outline: &Outline) -> Outcome {
    let key = grammar::key(request.key.as_deref(), request.key_base64.as_deref())?;
    let (after, limit) =
        (request.after.unwrap_or_default(), request.limit.unwrap_or(LIMIT_MAX).clamp(1, LIMIT_MAX));
    query(outline, everywhere(outline, Query::Scheduled { key, after, limit }), move |answers| {
        let mut all = Vec::new();
        for answer in answers {
            let QueryAnswer::Scheduled(messages) = answer else { return Err(mismatch()) };
            all.extend(messages);
        }
        all.sort_unstable();
        all.truncate(limit);
        let next = all.get(limit - 1).map(|last| last.rank);
        replies::reply(
            &json!({ "messages": all.iter().map(row).collect::<Vec<_>>(), "next": next }),
        )
    })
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
    for (name, value) in [field("key", &message.key), field("value", &message.value[..whole])] {
        row[name] = value;
    }
    row
}

pub fn cancel(key: Option<Vec<u8>>, outline: &Outline) -> Outcome {
    let message = "name the key of the messages to cancel; `topics purge` removes all";
    let key = key.filter(|key| !key.is_empty());
    let key = key.ok_or_else(|| Rejected::invalid(ErrorCode::INVALID_REQUEST, message))?;
    query(outline, everywhere(outline, Query::Cancel(key)), |answers| {
        let count = |answer| {
            if let QueryAnswer::Cancelled(count) = answer { Ok(count) } else { Err(mismatch()) }
        };
        replies::number("cancelled", answers.into_iter().map(count).sum::<Result<_, _>>()?)
    })
}

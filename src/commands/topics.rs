//! `topics create`, `topics purge` and `topics configure`.

use mortarmq::protocol::{NameError, validate_topic};
use mortarmq_shards::catalog::settings::{self, LimitsChange, Unit, WhenFull};
use mortarmq_shards::catalog::{AdminAnswer, AdminRequest};
use mortarmq_shards::model::names::DLQ_SUFFIX;
use mortarmq_shards::model::{Limit, RequestError};
use serde_json::{Value, json};

use super::flags::ConfigureTopic;
use super::query::{ask, mismatch};
use super::rejected::{Outcome, Rejected};
use super::setting::{Setting, bounded};
use super::{keys, replies};
use crate::config::DURATION_MAX_MS;
use crate::listener::Port;
use crate::observe::stats;

pub async fn create(port: &Port, name: String, partitions: Option<u64>) -> Outcome {
    let partitions = u16::try_from(partitions.unwrap_or(0))
        .map_err(|_| RequestError::Quota(Limit::TopicPartitions))?;
    let (route, existed) = match validate_topic(name.as_bytes()) {
        // Only the catalog knows whether a Kafka client has made a dead-letter topic its own.
        Ok(_) | Err(NameError::Twin) => {
            let request = AdminRequest::Declare { name, partitions };
            ask!(port, request, AdminAnswer::Topic { route, existed } => (route, existed))
        }
        Err(misnamed) => match port.existing(&name, partitions).await {
            Err(RequestError::UnknownTopic) => return Err(misnamed.into()),
            found => (found?, true),
        },
    };
    replies::reply(&json!({
        "result": replies::creation(existed),
        "topic_id": route.wire_id,
        "partitions": route.shards.len(),
    }))
}

pub async fn purge(port: &Port, topic: String, unread: bool) -> Outcome {
    let request =
        if unread { AdminRequest::PurgeUnread(topic) } else { AdminRequest::Purge(topic) };
    replies::reply(&match port.ask(request).await? {
        AdminAnswer::Count(purged) | AdminAnswer::Purged(purged, 0) => json!({ "purged": purged }),
        AdminAnswer::Purged(purged, cancelled) => {
            json!({ "purged": purged, "cancelled": cancelled })
        }
        _ => return Err(mismatch()),
    })
}

pub async fn configure(port: &Port, command: ConfigureTopic) -> Outcome {
    let (change, hash) = (limits_change(&command)?, command.key_hash);
    let request = AdminRequest::ConfigureTopic(command.topic.clone(), change);
    if hash.is_none() && change.compacts != Some(true) {
        return ask!(port, request, AdminAnswer::Limits(limits) => replies::reply(&stats::limits(&limits)));
    }
    let inspected = keys::inspect(port, &command.topic).await?;
    if let Some(hash) = hash
        && change.compacts.unwrap_or(inspected.topic.limits.cleanup.compacts())
    {
        inspected.check_compacted(hash)?;
    }
    let limits = ask!(port, request, AdminAnswer::Limits(limits) => limits);
    inspected.finish(port, hash, stats::limits(&limits)).await
}

fn limits_change(command: &ConfigureTopic) -> Outcome<LimitsChange> {
    let mut change = LimitsChange { compacts: command.compact, ..LimitsChange::default() };
    for (name, given) in &command.settings.0 {
        let Some(row) = settings::ALL.iter().find(|row| row.name == name) else {
            let known = Vec::from_iter(settings::ALL.iter().map(|row| row.name)).join(", ");
            return Err(Rejected::bad_request(format!("unknown field `{name:.64}`; give {known}")));
        };
        if let Some(value) = setting(row, given)? {
            change.set(*row, value);
        }
    }
    let is_dlq = command.topic.ends_with(DLQ_SUFFIX);
    let refuses = change.get(settings::WHEN_FULL) == Some(Some(WhenFull::Refuse as u64));
    let problem = if is_dlq && refuses {
        "a dead-letter topic cannot refuse, or its topic's groups would stall; give it max_bytes alone"
    } else if is_dlq && command.compact == Some(true) {
        "a dead-letter topic cannot be compacted; give it max_age_ms or max_bytes"
    } else if is_dlq && command.key_hash.is_some() {
        "a dead letter keeps its message's partition; set the key hash of its topic"
    } else if change.has_crossed_lags() {
        "min_compaction_lag_ms is above max_compaction_lag_ms; lower it"
    } else {
        return Ok(change);
    };
    Err(Rejected::bad_request(problem))
}

/// The number that a JSON value stands for in one of a topic's settings.
fn setting(row: &settings::Setting, given: &Value) -> Outcome<Option<Setting>> {
    let (number, most, expected) = match row.unit {
        Unit::Words(words) => {
            let position = words.iter().position(|word| given == word);
            (position.map(|at| at as u64), u64::MAX, words.join(" or "))
        }
        Unit::Milliseconds => (given.as_u64(), DURATION_MAX_MS, "milliseconds".to_owned()),
        Unit::Bytes | Unit::Count => (given.as_u64(), 1 << 62, "a whole number".to_owned()),
    };
    match (number, row.unit) {
        (None, _) if !given.is_null() => {
            Err(Rejected::bad_request(format!("{} is not valid; give {expected}", row.name)))
        }
        // A word has no `none`, so `null` leaves it as it is.
        (None, Unit::Words(_)) => Ok(None),
        _ => bounded(row.name, Some(number), row.least, most),
    }
}

//! DECLARE, `topics create`, `topics purge` and `topics configure`.

use mortarmq::protocol::{
    DeclareOptions, Declared, ErrorCode, NameError, validate_existing, validate_lookup,
    validate_topic,
};
use mortarmq_shards::catalog::settings::{self, LimitsChange, Unit, WhenFull};
use mortarmq_shards::catalog::{AdminAnswer, AdminRequest};
use mortarmq_shards::model::names::DLQ_SUFFIX;
use mortarmq_shards::model::{Limit, RequestError, Route};
use serde_json::{Value, json};

use super::flags::ConfigureTopic;
use super::query::{ask, mismatch};
use super::rejected::{Outcome, Rejected};
use super::setting::{Override, bounded};
use super::{keys, replies};
use crate::auth::Grant;
use crate::config::DURATION_MAX_MS;
use crate::listener::Port;
use crate::observe::stats;

/// The topic's route, and whether it was there before.
async fn change_topic(port: &Port, request: AdminRequest) -> Result<(Route, bool), RequestError> {
    match port.ask(request).await? {
        AdminAnswer::Topic { route, existed } => Ok((route, existed)),
        other => unreachable!("{other:?} does not answer a DECLARE"),
    }
}

/// The DECLARE op, which creates, looks up or deletes a topic.
pub async fn declare(
    port: &Port,
    topic: &[u8],
    partitions: u16,
    options: DeclareOptions,
) -> Outcome<Declared> {
    let (name, token) = (validate_existing(topic)?.to_owned(), port.token());
    // A name that breaks the native rules is refused, unless a Kafka client has made the topic.
    let misnamed =
        if options.lookup { validate_lookup(topic) } else { validate_topic(topic) }.err();
    token.check(if options.delete { Grant::Admin } else { Grant::See }, &name)?;
    let denied_create = !options.lookup && !token.allows(Grant::Admin, &name);
    let found = if options.delete {
        change_topic(port, AdminRequest::DeleteTopic(name)).await
    } else if options.lookup || denied_create || misnamed.is_some_and(|why| why != NameError::Twin)
    {
        port.existing(&name, partitions).await.map(|route| (route, true))
    } else {
        // Only the catalog knows whether a Kafka client has made a dead-letter topic its own.
        change_topic(port, AdminRequest::Declare { name, partitions }).await
    };
    match found {
        Ok((route, existed)) => {
            Ok(Declared { topic_id: route.wire_id, partitions: route.shards.len() as u16, existed })
        }
        Err(RequestError::UnknownTopic) if let Some(why) = misnamed => Err(why.into()),
        Err(RequestError::UnknownTopic) if denied_create => {
            let message = "the topic does not exist, and this token lacks the admin grant to \
                           create it; ask an operator";
            Err(Rejected::invalid(ErrorCode::NOT_PERMITTED, message))
        }
        Err(error) => Err(error.into()),
    }
}

pub async fn create(port: &Port, name: String, partitions: Option<u64>) -> Outcome {
    let partitions = u16::try_from(partitions.unwrap_or(0))
        .map_err(|_| RequestError::Quota(Limit::TopicPartitions))?;
    let declared = declare(port, name.as_bytes(), partitions, DeclareOptions::NONE).await?;
    replies::reply(&json!({
        "result": replies::creation(declared.existed),
        "topic_id": declared.topic_id,
        "partitions": declared.partitions,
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
    let request = AdminRequest::ConfigureTopic(command.topic.clone(), change.clone());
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
fn setting(row: &settings::Setting, given: &Value) -> Outcome<Option<Override>> {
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
        // A setting that takes words cannot be unset, so `null` leaves it as it is.
        (None, Unit::Words(_)) => Ok(None),
        _ => bounded(row.name, Some(number), row.minimum, most),
    }
}

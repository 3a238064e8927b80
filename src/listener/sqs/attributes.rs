//! A queue's attributes: their limits, and which rule or property of its group each one maps to.

use std::collections::BTreeMap;

use mortarmq_shards::model::names::DLQ_SUFFIX;
use mortarmq_shards::partition::retain::AGE_IS_DEFAULT;
use mortarmq_shards::queues::{QueueChange, QueueName};
use serde::Deserialize;
use serde_json::{Value, json};

use super::fault::{Code, Fault, Outcome, invalid};
use super::names::{self, is_fifo};
use super::queue::Queue;

pub const DELAY: &str = "DelaySeconds";
pub const SIZE: &str = "MaximumMessageSize";
pub const WAIT: &str = "ReceiveMessageWaitTimeSeconds";
pub const FIFO: &str = "FifoQueue";
pub const BY_CONTENT: &str = "ContentBasedDeduplication";
pub const SCOPE: &str = "DeduplicationScope";
pub const CREATED: &str = "CreatedTimestamp";
pub const MODIFIED: &str = "LastModifiedTimestamp";
/// A queue from format 2 may have this property, which is part of each dedup id that it has stored.
pub const SALT: &str = "salt";
const VISIBILITY: &str = "VisibilityTimeout";
const RETENTION: &str = "MessageRetentionPeriod";
pub const REDRIVE: &str = "RedrivePolicy";
pub const THROUGHPUT: &str = "FifoThroughputLimit";
const ENCRYPTED: &str = "SqsManagedSseEnabled";

pub const VISIBILITY_MAX_S: u64 = 12 * 3600;
/// The group's lease while the visibility timeout is 0, which a native member could not work with.
const LEAST_LEASE_MS: u64 = 1000;

#[derive(Clone, Copy)]
pub enum Accepts {
    /// The least, the most and the default.
    Number(u64, u64, u64),
    /// For FIFO queues alone. The first is the default.
    Choice([&'static str; 2]),
    Redrive,
    /// We would not enforce it, so it may only be turned off.
    Nothing,
}

const SETTABLE: [(&str, Accepts); 15] = [
    (DELAY, Accepts::Number(0, 900, 0)),
    (SIZE, Accepts::Number(1024, super::message::MAX_BYTES, super::message::MAX_BYTES)),
    (WAIT, Accepts::Number(0, 20, 0)),
    (VISIBILITY, Accepts::Number(0, VISIBILITY_MAX_S, 30)),
    (RETENTION, Accepts::Number(60, 14 * 86_400, 4 * 86_400)),
    (FIFO, Accepts::Choice(["true", "false"])),
    (BY_CONTENT, Accepts::Choice(["false", "true"])),
    (SCOPE, Accepts::Choice(["queue", "messageGroup"])),
    (THROUGHPUT, Accepts::Choice(["perQueue", "perMessageGroupId"])),
    (REDRIVE, Accepts::Redrive),
    ("Policy", Accepts::Nothing),
    ("RedriveAllowPolicy", Accepts::Nothing),
    ("KmsMasterKeyId", Accepts::Nothing),
    ("KmsDataKeyReusePeriodSeconds", Accepts::Nothing),
    (ENCRYPTED, Accepts::Nothing),
];

pub fn settable(name: &str) -> Option<(&'static str, Accepts)> {
    SETTABLE.iter().find(|(known, _)| *known == name).copied()
}

pub fn unknown(name: &str) -> Fault {
    Code::InvalidAttributeName
        .because(format!("this queue has no attribute {name:?} that can be used here"))
}

/// A numeric attribute that is stored as a property, or its default.
pub fn number(queue: &Queue, name: &str) -> u64 {
    match queue.property(name).and_then(|text| text.parse().ok()) {
        Some(number) => number,
        None if let Some((_, Accepts::Number(.., default))) = settable(name) => default,
        None => 0,
    }
}

pub fn visibility_ms(queue: &Queue) -> u64 {
    let lease_ms = queue.rules.lease_ms.unwrap_or(0).min(VISIBILITY_MAX_S * 1000);
    if lease_ms == LEAST_LEASE_MS && queue.property(VISIBILITY) == Some("0") { 0 } else { lease_ms }
}

/// Whether a dedup id counts only within its message group.
pub fn is_scoped_to_group(queue: &Queue) -> bool {
    queue.property(SCOPE) == Some("messageGroup") || queue.route().shards.len() > 1
}

/// The current values of the settable attributes and of the timestamps.
pub fn show(queue: &Queue) -> BTreeMap<&'static str, String> {
    let mut all = BTreeMap::from(
        [DELAY, SIZE, WAIT, CREATED, MODIFIED].map(|name| (name, number(queue, name).to_string())),
    );
    all.insert(VISIBILITY, visibility_ms(queue).div_ceil(1000).to_string());
    all.insert(ENCRYPTED, false.to_string());
    all.extend(queue.rules.max_age_ms.map(|age_ms| (RETENTION, (age_ms / 1000).to_string())));
    if let Some(arn) = queue.target().and(queue.property(REDRIVE)) {
        all.insert(REDRIVE, policy_text(arn, queue.rules.max_attempts.unwrap_or(0)));
    }
    for (name, takes) in SETTABLE.into_iter().filter(|_| is_fifo(&queue.name)) {
        if let Accepts::Choice([default, _]) = takes {
            let scope = (name == SCOPE && is_scoped_to_group(queue)).then_some("messageGroup");
            all.insert(name, scope.or(queue.property(name)).unwrap_or(default).to_owned());
        }
    }
    all
}

fn policy_text(arn: &str, attempts: u16) -> String {
    json!({ "deadLetterTargetArn": arn, "maxReceiveCount": attempts }).to_string()
}

/// The attributes of a request, checked.
#[derive(Default)]
pub struct QueueSettings {
    /// In the form that [`show`] gives. One that is removed is empty.
    pub given: BTreeMap<&'static str, String>,
    pub change: QueueChange,
}

impl QueueSettings {
    /// A new queue's defaults, before its request's attributes are applied.
    pub fn of_new(queue: &QueueName) -> Self {
        let mut settings = Self::default();
        for (name, takes) in SETTABLE {
            if let Accepts::Number(.., default) = takes {
                settings.set_number(name, default);
            }
        }
        settings.set_property(AGE_IS_DEFAULT, Some(String::new()));
        (settings.change.rules.max_attempts, settings.change.rules.ordered) =
            (Some(Some(0)), Some(is_fifo(queue)));
        settings
    }

    pub fn read(mut self, queue: &QueueName, attributes: Vec<(String, String)>) -> Outcome<Self> {
        for (name, value) in attributes {
            let (name, takes) = settable(&name).ok_or_else(|| unknown(&name))?;
            let wrong = |fix: String| {
                Code::InvalidAttributeValue.because(format!("{name} {fix}, but is {value:?}"))
            };
            let shown = match takes {
                Accepts::Number(least, most, _) => match value.trim().parse() {
                    Ok(number) if (least..=most).contains(&number) => {
                        self.set_number(name, number);
                        number.to_string()
                    }
                    _ => {
                        return Err(wrong(format!(
                            "must be a whole number from {least} to {most}"
                        )));
                    }
                },
                Accepts::Choice(choices @ [first, second]) => {
                    let is_given = |choice: &&str| choice.eq_ignore_ascii_case(value.trim());
                    let choice = choices.into_iter().find(is_given);
                    let choice =
                        choice.ok_or_else(|| wrong(format!("must be {first} or {second}")))?;
                    match (name, is_fifo(queue)) {
                        (FIFO, is_fifo) if is_fifo != (choice == "true") => {
                            return Err(invalid(
                                "a FIFO queue, and no other, has a name that ends in .fifo",
                            ));
                        }
                        (_, false) if choice == "false" => continue,
                        (_, false) => return Err(unknown(name)),
                        _ => self.set_property(name, Some(choice.to_owned())),
                    }
                    choice.to_owned()
                }
                Accepts::Redrive => self.set_redrive(queue, &value)?,
                Accepts::Nothing if value.is_empty() => continue,
                Accepts::Nothing if name == ENCRYPTED && value.eq_ignore_ascii_case("false") => {
                    continue;
                }
                Accepts::Nothing => {
                    let message = format!(
                        "this server would not enforce {name}; leave it out, and use tokens' grants and disk encryption"
                    );
                    return Err(Code::UnsupportedOperation.because(message));
                }
            };
            self.given.insert(name, shown);
        }
        Ok(self)
    }

    pub fn set_property(&mut self, name: &str, value: Option<String>) {
        self.change.properties.push((name.to_owned(), value));
    }

    fn set_number(&mut self, name: &str, number: u64) {
        match name {
            RETENTION => {
                self.change.max_age_ms = Some(number * 1000);
                return self.set_property(AGE_IS_DEFAULT, None);
            }
            VISIBILITY => {
                self.change.rules.lease_ms = Some(Some((number * 1000).max(LEAST_LEASE_MS)))
            }
            _ => {}
        }
        self.set_property(name, Some(number.to_string()));
    }

    fn set_redrive(&mut self, queue: &QueueName, text: &str) -> Outcome<String> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase", deny_unknown_fields)]
        struct Policy {
            dead_letter_target_arn: String,
            max_receive_count: Option<Value>,
        }
        if matches!(text.trim(), "" | "{}") {
            (self.change.target, self.change.rules.max_attempts) = (Some(None), Some(Some(0)));
            self.set_property(REDRIVE, None);
            return Ok(String::new());
        }
        let wrong = |cause: &str| invalid(format!("RedrivePolicy is invalid: {cause}"));
        if text.len() > 4096 {
            return Err(wrong("it is over 4 KiB"));
        }
        let policy: Policy =
            serde_json::from_str(text).map_err(|error| wrong(&error.to_string()))?;
        let attempts = policy.max_receive_count.map_or(Some(10), |count| {
            count.as_u64().or_else(|| count.as_str()?.trim().parse().ok())
        });
        let Some(attempts @ 1..=1000) = attempts.and_then(|count| u16::try_from(count).ok()) else {
            return Err(wrong("maxReceiveCount must be from 1 to 1000"));
        };
        let target = names::of_arn(&policy.dead_letter_target_arn)
            .ok_or_else(|| wrong("deadLetterTargetArn is no queue's ARN"))?;
        if target == *queue || queue.topic.ends_with(DLQ_SUFFIX) {
            return Err(wrong(
                "a queue cannot be its own target, and a dead-letter topic can have none",
            ));
        } else if is_fifo(&target) != is_fifo(queue) {
            return Err(wrong(
                "the dead-letter queue of a FIFO queue, and of no other, is a FIFO queue",
            ));
        }
        (self.change.target, self.change.rules.max_attempts) =
            (Some(Some(target)), Some(Some(attempts)));
        let shown = policy_text(&policy.dead_letter_target_arn, attempts);
        self.set_property(REDRIVE, Some(policy.dead_letter_target_arn));
        Ok(shown)
    }
}

//! A queue's URL and its ARN. In each, the account id field holds the group's name.

use mortarmq_shards::queues::QueueName;

pub const DEFAULT_GROUP: &str = QueueName::DEFAULT_GROUP;
pub const DEFAULT_REGION: &str = "us-east-1";

/// No name can hold a `+`, so it is free to stand for a space.
fn escape(name: &str) -> String {
    form_urlencoded::byte_serialize(name.as_bytes()).collect()
}

fn unescape(group: &str, topic: &str) -> QueueName {
    let read = |part: &str| form_urlencoded::parse(part.as_bytes()).map(|(name, _)| name).collect();
    QueueName { topic: read(topic), group: read(group) }
}

pub fn url(origin: &str, name: &QueueName) -> String {
    format!("{origin}/{}/{}", escape(&name.group), escape(&name.topic))
}

/// The host is not looked at. A bare name is a queue of the default group.
pub fn of_url(url: &str) -> QueueName {
    let mut parts = url.trim_end_matches('/').rsplit('/');
    let topic = parts.next().unwrap_or_default();
    unescape(parts.next().unwrap_or(DEFAULT_GROUP), topic)
}

pub fn arn(region: &str, name: &QueueName) -> String {
    format!("arn:aws:sqs:{region}:{}:{}", escape(&name.group), escape(&name.topic))
}

/// The region is not looked at.
pub fn of_arn(arn: &str) -> Option<QueueName> {
    match arn.splitn(6, ':').collect::<Vec<_>>()[..] {
        ["arn", _, "sqs", _, group, topic] if arn.len() <= 2048 => Some(unescape(group, topic)),
        _ => None,
    }
}

pub fn is_fifo(name: &QueueName) -> bool {
    name.topic.ends_with(".fifo")
}

/// Whether a name or a batch entry's id has only what SQS allows, and is no longer than it allows.
pub fn is_plain(name: &str, most: usize) -> bool {
    (1..=most).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

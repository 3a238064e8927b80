//! A dead letter that has come through a dead-letter subscription, as the message that it once was.

use mortarmq_shards::content::letter::original;
use mortarmq_shards::content::message::{Content, each_header};
use mortarmq_shards::model::{PartitionId, QueueName};

use super::gather::Delivery;
use super::queue::Queue;

pub struct Letter<'a> {
    pub content: Content<'a>,
    /// The queue that failed it, and how often.
    pub source: QueueName,
    pub attempts: u64,
    /// Its partition and its sequence there.
    pub place: (PartitionId, u64),
}

impl<'a> Letter<'a> {
    /// `None` for one of the queue's own messages.
    pub fn of(queue: &Queue, Delivery { handle, message, .. }: &Delivery<'a>) -> Option<Self> {
        let (route, _) = queue.sources()[1..].iter().find(|(_, group)| *group == handle.group)?;
        let (content, group) = original(&message.content);
        let number = |name: &str| {
            let (_, value) = each_header(&message.content.headers[content.headers.len()..])
                .find(|(own, _)| *own == name.as_bytes())?;
            str::from_utf8(value).ok()?.parse().ok()
        };
        Some(Self {
            content,
            source: QueueName {
                topic: route.name.strip_suffix(".dlq")?.to_owned(),
                group: String::from_utf8_lossy(group).into_owned(),
            },
            attempts: number("mq-attempts")?,
            place: (
                route.topic.declared().partition(handle.partition.number()),
                number("mq-sequence")?,
            ),
        })
    }
}

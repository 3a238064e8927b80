//! Recovers the original message from a dead letter that came through a dead-letter subscription.

use mortarmq_shards::content::message::{Content, each_header};
use mortarmq_shards::model::PartitionId;
use mortarmq_shards::model::names::DLQ_SUFFIX;
use mortarmq_shards::partition::deliver::letter::original;
use mortarmq_shards::queues::QueueName;

use super::gather::QueueDelivery;
use super::queue::Queue;

pub struct DeadLetter<'a> {
    pub content: Content<'a>,
    /// The queue in which it failed, and after how many attempts.
    pub source: QueueName,
    pub attempts: u64,
    /// Its partition and sequence in the source topic.
    pub position: (PartitionId, u64),
}

impl<'a> DeadLetter<'a> {
    /// `None` for one of the queue's own messages.
    pub fn of(
        queue: &Queue,
        QueueDelivery { handle, message, .. }: &QueueDelivery<'a>,
    ) -> Option<Self> {
        let (route, _) = queue.sources[1..].iter().find(|(_, group)| *group == handle.group)?;
        let (content, group) = original(&message.content);
        let number = |name: &str| {
            let (_, value) = each_header(&message.content.headers[content.headers.len()..])
                .find(|(header, _)| *header == name.as_bytes())?;
            str::from_utf8(value).ok()?.parse().ok()
        };
        let topic = route.name.strip_suffix(DLQ_SUFFIX)?.to_owned();
        let source = QueueName { topic, group: String::from_utf8_lossy(group).into_owned() };
        let partition = route.topic.declared().partition(handle.partition.number());
        let position = (partition, number("mq-sequence")?);
        Some(Self { content, source, attempts: number("mq-attempts")?, position })
    }
}

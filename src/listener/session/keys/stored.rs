//! Infers how the keys were partitioned in a topic that predates the catalog's record of that, from
//! the oldest and the newest messages of its longest partitions.

use std::cmp::Reverse;

use mortarmq::protocol::KeyHash;
use mortarmq_shards::content::message::Messages;
use mortarmq_shards::model::{RequestError, Route};
use mortarmq_shards::partition::publish::{Hashes, KeyEvent, Side};
use mortarmq_shards::partition::query::{Page, Query, QueryAnswer};

use crate::listener::session::Port;

const PARTITIONS_MAX: usize = 8;
const NEWEST_MESSAGES: u64 = 64;

pub fn pages(answers: &[QueryAnswer]) -> impl Iterator<Item = &Page> {
    answers.iter().filter_map(|answer| match answer {
        QueryAnswer::Page(page) => Some(page),
        _ => None,
    })
}

pub async fn sample(port: &Port, route: &Route) -> Result<KeyEvent, RequestError> {
    let read = |number, from| (route.topic.partition(number), Query::Read(from));
    let ends = (0..route.shards.len() as u16).map(|number| read(number, u64::MAX));
    let ends = port.query(ends).await?;
    let mut lasts: Vec<_> = (0..).zip(pages(&ends).map(|page| page.last)).collect();
    lasts.sort_unstable_by_key(|(_, last)| Reverse(*last));
    lasts.truncate(PARTITIONS_MAX);
    let (numbers, reads): (Vec<_>, Vec<_>) = (lasts.into_iter())
        .flat_map(|(number, last)| {
            [0, last.saturating_sub(NEWEST_MESSAGES)].map(|from| (number, read(number, from)))
        })
        .unzip();
    Ok(infer(route, &numbers, &port.query(reads).await?))
}

/// `numbers` has the partition of each page.
pub fn infer(route: &Route, numbers: &[u16], answers: &[QueryAnswer]) -> KeyEvent {
    let mut batches: Vec<_> = (pages(answers).zip(numbers))
        .flat_map(|(page, number)| page.batches.iter().map(|batch| (batch, *number)))
        .collect();
    batches.sort_by_key(|(batch, _)| batch.header.appended_us);
    let (mut first, mut has_native, mut kafka) = (None, false, Hashes::ALL);
    for (batch, partition) in batches {
        let fits = |hash: KeyHash, key| hash.partition(key, route.shards.len() as u16) == partition;
        for content in Messages::of(batch).map(|message| message.content) {
            match content.kafka_key() {
                _ if content.key.is_empty() => {}
                Some(key) => {
                    first.get_or_insert(Side::Kafka);
                    kafka = kafka.filter(|hash| fits(KeyHash::ALL[hash], key));
                }
                None if fits(KeyHash::Fnv1a32, content.key) => {
                    first.get_or_insert(Side::Native);
                    has_native = true;
                }
                // Its publisher chose the partition.
                None => {}
            }
        }
    }
    KeyEvent::Read { first, has_native, kafka }
}

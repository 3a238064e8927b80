//! Records in the catalog what a writer's keys show about a topic's key hash, before they are
//! written.

use mortarmq_shards::catalog::{AdminAnswer, AdminRequest};
use mortarmq_shards::model::{Origin, RequestError, Route};
use mortarmq_shards::partition::publish::{Extras, KeyEvent, Keys};

use super::{Keyed, Placed, Retries, partition_of, stored};
use crate::listener::session::Port;

/// How often a writer asks again while others read, before it is told to come back later.
const TURNS_MAX: u32 = 1000;

/// Records an event, and returns what the catalog knows then. Every node has that by now.
async fn decide(port: &Port, route: &Route, event: KeyEvent) -> Result<Keys, RequestError> {
    let mut next = event;
    for _ in 0..TURNS_MAX {
        let answer = port.ask(AdminRequest::Keys(route.topic, next)).await.map_err(for_writer)?;
        let AdminAnswer::Keys { keys, begin_to_disagree } = answer else {
            unreachable!("{answer:?} says nothing of keys");
        };
        if keys.is_unread {
            next = read_in_turn(port, route).await.map_err(for_writer)?.unwrap_or(event);
            continue;
        }
        if begin_to_disagree {
            tracing::warn!(
                topic = &*route.name,
                "Kafka's clients do not put keys where the topic's key hash does, so one key can \
                 be in two partitions; change their partitioner, or the hash with `topics \
                 configure --key-hash`"
            );
        }
        return Ok(keys);
    }
    Err(RequestError::Busy)
}

/// The same, for a writer that then reads the catalog again. On a node that has fallen behind it
/// fails, or the writer would ask for ever.
pub async fn decide_for_snapshot(
    port: &Port,
    route: &Route,
    event: KeyEvent,
) -> Result<(), RequestError> {
    let version = decide(port, route, event).await?.version;
    let catalog = port.catalog().await;
    let is_behind =
        catalog.topics.get(&route.topic).is_some_and(|topic| topic.keys.version < version);
    if is_behind { Err(RequestError::Busy) } else { Ok(()) }
}

/// Samples a topic's stored keys, unless too many others are doing so.
async fn read_in_turn(port: &Port, route: &Route) -> Result<Option<KeyEvent>, RequestError> {
    let Ok(_turn) = port.key_samplers.try_acquire() else { return Ok(None) };
    match stored::sample(port, route).await {
        // Waiting would not repair it, and no key could be written meanwhile.
        Err(RequestError::Damaged(..)) => Ok(Some(stored::infer(route, &[], &[]))),
        sampled => sampled.map(Some),
    }
}

/// Chooses the partition for a non-empty key, for an async handler.
pub async fn place(
    port: &Port,
    route: &Route,
    key: &[u8],
    extras: Extras,
) -> Result<Placed, RequestError> {
    let catalog = port.catalog().await;
    let mut keys = catalog.topics.get(&route.topic).ok_or(RequestError::UnknownTopic)?.keys;
    let mut retries = Retries::default();
    loop {
        let placed = match partition_of(route, &keys, key) {
            Ok(placed) if placed.is_new_hash => placed,
            Ok(placed) => return Ok(placed),
            Err(event) => {
                keys = decide(port, route, event).await?;
                continue;
            }
        };
        let message = Keyed { key, origin: Origin::default(), extras };
        match retries.place(route, &mut keys, message, placed, port.unix_ms()) {
            Ok(placed) => return Ok(placed),
            Err(search) => retries.searched(Some(port.query(search).await.map_err(for_writer)?)),
        }
    }
}

/// Maps the errors of an unavailable catalog to one that a writer retries.
pub fn for_writer(error: RequestError) -> RequestError {
    match error {
        RequestError::MetadataReadOnly | RequestError::Leaderless(_) | RequestError::Claimed => {
            RequestError::ReadOnly
        }
        other => other,
    }
}

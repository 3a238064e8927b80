//! Finds out what a topic's stored keys mean for a setting, so that a command can refuse or warn.

use mortarmq::protocol::KeyHash;
use mortarmq_shards::catalog::{AdminAnswer, AdminRequest, Topic};
use mortarmq_shards::model::{RequestError, Route};
use mortarmq_shards::partition::publish::{Hashes, KeyEvent, Keys};
use mortarmq_shards::partition::query::Query;
use serde_json::{Value, json};

use super::query::ask;
use super::rejected::{Outcome, Rejected};
use super::replies;
use crate::listener::{Port, stored_keys};

/// A topic, before a command changes it.
pub struct TopicKeys {
    pub topic: Topic,
    /// It is empty, or has a single partition.
    is_harmless: bool,
}

/// The keys of an unread topic are read first.
pub async fn inspect(port: &Port, name: &str) -> Outcome<TopicKeys> {
    let mut topic = port.topic(name).await?;
    if topic.route.shards.len() == 1 || topic.route.topic.is_dlq() {
        return Ok(TopicKeys { topic, is_harmless: true });
    }
    let is_harmless = !holds_message(port, &topic.route).await?;
    // Damage must not stand in the way of a setting. The topic then stays unread.
    if topic.keys.is_unread
        && let Ok(event) = stored_keys::sample(port, &topic.route).await
    {
        let request = AdminRequest::Keys(topic.route.topic, event);
        topic.keys = ask!(port, request, AdminAnswer::Keys { keys, .. } => keys);
    }
    Ok(TopicKeys { topic, is_harmless })
}

/// It reads one page at a time.
async fn holds_message(port: &Port, route: &Route) -> Outcome<bool> {
    for number in 0..route.shards.len() as u16 {
        let first_page = vec![(route.topic.partition(number), Query::Read(0))];
        match port.query(first_page).await {
            Ok(pages) if stored_keys::pages(&pages).all(|page| page.batches.is_empty()) => {}
            Ok(_) | Err(RequestError::Damaged(..)) => return Ok(true),
            Err(error) => return Err(error.into()),
        }
    }
    Ok(false)
}

impl TopicKeys {
    /// Refuses to split the keys of a compacted topic. Where the two sides disagree already, a new
    /// hash is how one of them gets to write again.
    pub fn check_compacted(&self, hash: KeyHash) -> Result<(), Rejected> {
        let keys = &self.topic.keys;
        let is_sound = !keys.is_unread && !keys.has_moved && keys.second.is_none();
        if !self.is_harmless && is_sound && keys.are_moved_by(Hashes::only(hash as usize)) {
            let message = "the topic is compacted and holds keys that this hash puts in other \
                           partitions, so their values would outlive their tombstones; move to a new \
                           topic with this `--key-hash`, or empty this one first with `topics purge`";
            return Err(Rejected::bad_request(message));
        }
        Ok(())
    }

    /// Sets the hash, if there is one, and replies, with a warning if the keys may be split.
    pub async fn finish(self, port: &Port, hash: Option<KeyHash>, mut reply: Value) -> Outcome {
        let (mut keys, is_harmless) = (self.topic.keys, self.is_harmless);
        if let Some(hash) = hash {
            reply["key_hash"] = json!(hash);
            let now_ms = port.unix_ms();
            let event = KeyEvent::Set { hash: Hashes::only(hash as usize), now_ms, is_harmless };
            let request = AdminRequest::Keys(self.topic.route.topic, event);
            keys = ask!(port, request, AdminAnswer::Keys { keys, .. } => keys);
        }
        if keys.may_be_split() && !is_harmless {
            reply["warnings"] = json!([Keys::SPLIT_WARNING]);
        }
        replies::reply(&reply)
    }
}

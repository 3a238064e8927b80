//! Finds out what a topic's stored keys mean for a setting, so that a command can refuse or warn.

use jiff::Timestamp;
use mortarmq::protocol::{ErrorCode, KeyHash};
use mortarmq_shards::messages::{AdminAnswer, AdminRequest, Listed, Query};
use mortarmq_shards::model::{Hashes, KeyEvent, Keys, RequestError, Route};
use serde_json::{Value, json};

use super::rejected::Rejected;
use super::replies;
use super::step::{Outcome, Pending, Step, ask};
use crate::listener::stored_keys;

/// A topic, before a command changes it.
pub struct Inspected {
    pub topic: Listed,
    /// It is empty, or has a single partition.
    is_harmless: bool,
}

/// The keys of an unread topic are read first.
pub fn inspect(name: String, then: impl FnOnce(Inspected) -> Outcome + 'static) -> Outcome {
    ask!(AdminRequest::Directory(Some(vec![name])), AdminAnswer::Directory(found) => {
        let topic = found.topics.first().ok_or(RequestError::UnknownTopic)?.clone();
        if topic.route.shards.len() == 1 || topic.route.topic.is_dlq() {
            return then(Inspected { topic, is_harmless: true });
        }
        ask!(stored_keys::ask_for_ends(&topic.route), AdminAnswer::QueryAnswers(ends) => {
            let (request, numbers) = stored_keys::ask_for_pages(&topic.route, &ends);
            find_message(topic.route.clone(), 0, move |is_found| {
                let inspected = Inspected { topic, is_harmless: !is_found };
                if inspected.topic.keys.is_unread {
                    read(inspected, request, numbers, then)
                } else {
                    then(inspected)
                }
            })
        })
    })
}

/// Says whether a partition from `number` on holds a message. It reads one page at a time.
fn find_message(
    route: Route,
    number: u16,
    then: impl FnOnce(bool) -> Outcome + 'static,
) -> Outcome {
    if usize::from(number) == route.shards.len() {
        return then(false);
    }
    let request = AdminRequest::Query(vec![(route.topic.partition(number), Query::Read(0))]);
    let go_on = move |answer| match answer {
        Ok(AdminAnswer::QueryAnswers(pages))
            if stored_keys::pages(&pages).all(|page| page.batches.is_empty()) =>
        {
            find_message(route, number + 1, then)
        }
        Ok(_) | Err(RequestError::Damaged(..)) => then(true),
        Err(error) => Err(error.into()),
    };
    Ok(Step::Ask(request, Pending::on_any(go_on)))
}

fn read(
    mut inspected: Inspected,
    request: AdminRequest,
    numbers: Vec<u16>,
    then: impl FnOnce(Inspected) -> Outcome + 'static,
) -> Outcome {
    let on_pages = move |answer| {
        // Damage must not stand in the way of a setting. The topic then stays unread.
        let Ok(AdminAnswer::QueryAnswers(pages)) = answer else { return then(inspected) };
        let route = &inspected.topic.route;
        let request = AdminRequest::Keys(route.topic, stored_keys::judge(route, &numbers, &pages));
        ask!(request, AdminAnswer::Keys { keys, .. } => {
            inspected.topic.keys = keys;
            then(inspected)
        })
    };
    Ok(Step::Ask(request, Pending::on_any(on_pages)))
}

impl Inspected {
    /// Refuses to split the keys of a compacted topic. Where the two sides disagree already, a new
    /// hash is how one of them gets to write again.
    pub fn check_compacted(&self, hash: KeyHash) -> Result<(), Rejected> {
        let keys = &self.topic.keys;
        let is_sound = !keys.is_unread && !keys.has_moved && keys.second.is_none();
        if !self.is_harmless && is_sound && keys.are_moved_by(Hashes::only(hash as usize)) {
            let message = "the topic is compacted and holds keys that this hash puts in other \
                           partitions, so their values would outlive their tombstones; move to a new \
                           topic with this `--key-hash`, or empty this one first with `topics purge`";
            return Err(Rejected::invalid(ErrorCode::INVALID_REQUEST, message));
        }
        Ok(())
    }

    /// Sets the hash, if there is one, and replies, with a warning if the keys may be split.
    pub fn finish(self, hash: Option<KeyHash>, mut reply: Value) -> Outcome {
        let is_harmless = self.is_harmless;
        let answer = move |keys: Keys, mut reply: Value| {
            if keys.may_be_split() && !is_harmless {
                reply["warnings"] = json!([Keys::SPLIT_WARNING]);
            }
            replies::reply(&reply)
        };
        let Some(hash) = hash else { return answer(self.topic.keys, reply) };
        reply["key_hash"] = json!(hash);
        let now_ms = Timestamp::now().as_millisecond() as u64;
        let event = KeyEvent::Set { hash: Hashes::only(hash as usize), now_ms, is_harmless };
        let request = AdminRequest::Keys(self.topic.route.topic, event);
        ask!(request, AdminAnswer::Keys { keys, .. } => answer(keys, reply))
    }
}

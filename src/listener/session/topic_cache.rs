//! An executor's cache of topics by name, for the protocols that name a topic in every request.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use mortarmq_shards::messages::Listed;
use mortarmq_shards::model::TopicId;

/// A change to a topic's settings reaches every executor within this time.
const FRESH_MS: u64 = 1000;

/// A topic, and when it was read.
type Entry = (Rc<Listed>, u64);

#[derive(Default)]
pub struct TopicCache(RefCell<HashMap<Arc<str>, Entry>>);

impl TopicCache {
    #[inline]
    pub fn get(&self, name: &str, now_ms: u64) -> Option<Rc<Listed>> {
        let all = self.0.borrow();
        all.get(name)
            .filter(|(_, read_ms)| now_ms < read_ms + FRESH_MS)
            .map(|(topic, _)| topic.clone())
    }

    pub fn insert(&self, topic: Rc<Listed>, now_ms: u64) {
        self.0.borrow_mut().insert(topic.route.name.clone(), (topic, now_ms));
    }

    /// Forgets a topic and its dead-letter topic.
    pub fn remove(&self, topic: TopicId) {
        self.0.borrow_mut().retain(|_, (known, _)| known.route.topic.dlq() != topic.dlq());
    }
}

//! What a session is handed with every event: the time, and the parts that it shares with the other
//! sessions of its executor.

use std::rc::Rc;
use std::sync::Arc;

use mortarmq_shards::messages::{AdminAnswer, Event, ToConnection};
use mortarmq_shards::model::{ConnectionId, Health, Map};

use super::budget::Budget;
use super::catalog::LocalCatalog;
use super::keys::KeyCache;
use super::outbox::Outbox;
use super::queue_cache::QueueCache;
use super::random::Random;
use super::routes::{RoundRobin, Routes};
use super::shared::Shared;
use super::topic_cache::TopicCache;

/// The fields are public so that they can be borrowed separately.
pub struct Context {
    /// Milliseconds since the node started.
    pub now_ms: u64,
    /// The wall clock, which can step either way.
    pub unix_ns: u64,
    pub random: Rc<Random>,
    pub shared: Arc<Shared>,
    /// How many reloads of the tokens this executor has seen.
    pub reloads: u64,
    pub health: Health,
    /// Who leads each shard.
    pub map: Arc<Map>,
    pub catalog: Rc<LocalCatalog>,
    pub routes: Routes,
    pub topics: Rc<TopicCache>,
    pub queues: Rc<QueueCache>,
    pub keys: Rc<KeyCache>,
    pub round_robin: RoundRobin,
    pub budget: Budget,
    pub outbox: Outbox,
}

impl Context {
    pub fn new(shared: Arc<Shared>, health: Health, executors: u16, seed: [u8; 32]) -> Self {
        Self {
            now_ms: 0,
            unix_ns: 0,
            random: Random::new(seed).into(),
            reloads: 0,
            health,
            map: Arc::default(),
            catalog: Rc::default(),
            routes: Routes::default(),
            topics: Rc::default(),
            queues: Rc::new(QueueCache::new(shared.catalog_changes.clone())),
            keys: Rc::default(),
            round_robin: RoundRobin::default(),
            budget: Budget::new(shared.buffer_bytes / usize::from(executors)),
            outbox: Outbox::default(),
            shared,
        }
    }

    /// Takes news from the node, or has a message delivered. Returns whether every session must be
    /// advanced.
    pub fn handle_event(
        &mut self,
        event: Event,
        now_ms: impl FnOnce() -> u64,
        deliver: impl FnOnce(ConnectionId, ToConnection),
    ) -> bool {
        match event {
            Event::Message(id, message) => {
                // Cache a route now, not when the session takes the message: by then the topic's
                // deletion may have been handled, and the stale route would stay for good.
                if let ToConnection::Answer(Ok(AdminAnswer::Route(route))) = &message {
                    self.routes.insert(route.clone());
                }
                deliver(id, message);
            }
            Event::Catalog(snapshot) => {
                return self.catalog.install(Arc::unwrap_or_clone(snapshot), now_ms());
            }
            Event::TopicDeleted(topic) => {
                self.routes.remove(topic);
                self.topics.remove(topic);
            }
            Event::Keys(changed) => {
                for &(topic, wire_id, keys) in changed.iter() {
                    self.keys.insert(topic, wire_id, keys);
                }
            }
            Event::Map(map) => self.map = map,
            Event::CatalogChanged => self.queues.clear(),
            Event::Health(health) => self.health = health,
        }
        false
    }
}

//! What a session is handed with every event: the time, and the parts that it shares with the other
//! sessions of its executor.

use std::rc::Rc;
use std::sync::Arc;

use mortarmq_shards::model::{Health, Map};

use super::budget::Budget;
use super::catalog::LocalCatalog;
use super::keys::KeyCache;
use super::outbox::Outbox;
use super::queue_cache::QueueCache;
use super::routes::{RoundRobin, Routes};
use super::shared::Shared;
use super::topic_cache::TopicCache;

/// It has no logic of its own. The fields are public so that they can be borrowed separately.
pub struct Context {
    /// Milliseconds since the node started.
    pub now_ms: u64,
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
    pub fn new(shared: Arc<Shared>, health: Health, executors: u16) -> Self {
        Self {
            now_ms: 0,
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
}

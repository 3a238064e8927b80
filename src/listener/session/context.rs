//! What a session is handed with every event: the time, and the parts that it shares with the other
//! sessions of its executor.

use std::rc::Rc;
use std::sync::Arc;

use mortarmq_shards::cluster::{Health, Map};
use mortarmq_shards::memory::Pool;
use mortarmq_shards::messages::{Event, ToConnection};
use mortarmq_shards::model::ConnectionId;
use tokio::sync::Semaphore;

use super::budget::Budget;
use super::catalog::LocalCatalog;
use super::destinations::{Destinations, RoundRobin};
use super::outbox::Outbox;
use super::random::Random;
use super::shared::Shared;

/// How many topics an executor samples at once, which bounds the memory for their pages.
const KEY_SAMPLERS: usize = 8;
const UNRESERVED_READS: usize = 4;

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
    pub destinations: Destinations,
    /// A permit for each task that may sample a topic's stored keys.
    pub key_samplers: Rc<Semaphore>,
    /// The permit to write a long listing, or to begin a request that names very many things.
    pub listers: Rc<Semaphore>,
    /// The permit to decompress a large batch while the budget is spent.
    pub expanders: Rc<Semaphore>,
    /// A permit for each fetch that may read while the budget is spent.
    pub unreserved: Rc<Semaphore>,
    pub round_robin: RoundRobin,
    pub budget: Budget,
    pub outbox: Outbox,
}

impl Context {
    pub fn new(shared: Arc<Shared>, health: Health, pool: &Rc<Pool>, seed: [u8; 32]) -> Self {
        Self {
            now_ms: 0,
            unix_ns: 0,
            random: Random::new(seed).into(),
            reloads: 0,
            health,
            map: Arc::default(),
            catalog: Rc::default(),
            destinations: Destinations::default(),
            key_samplers: Semaphore::new(KEY_SAMPLERS).into(),
            listers: Semaphore::new(1).into(),
            expanders: Semaphore::new(1).into(),
            unreserved: Semaphore::new(UNRESERVED_READS).into(),
            round_robin: RoundRobin::default(),
            budget: Budget::new(pool),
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
            Event::Message(id, message) => deliver(id, message),
            Event::Catalog(snapshot) => {
                return self.catalog.install(Arc::unwrap_or_clone(snapshot), now_ms());
            }
            Event::Map(map) => self.map = map,
            Event::Health(health) => {
                return std::mem::replace(&mut self.health, health).is_stopping
                    != health.is_stopping;
            }
        }
        false
    }
}

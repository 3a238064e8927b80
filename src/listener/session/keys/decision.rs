//! Records in the catalog what a writer's keys show about a topic's key hash, before they are
//! written.

use std::rc::Rc;

use mortarmq_shards::messages::{AdminAnswer, AdminRequest, Extras};
use mortarmq_shards::model::{KeyEvent, Origin, RequestError, Route};

use super::{KeyCache, Placed, Retries, stored};
use crate::listener::session::port::Port;

/// How many topics an executor reads at once, which bounds the memory for their pages.
const READERS_MAX: usize = 8;
/// How often a writer asks again while others read, before it is told to come back later.
const TURNS_MAX: u32 = 1000;

/// The sequence of requests to the controller that records one [`KeyEvent`].
pub struct Decision {
    route: Route,
    event: KeyEvent,
    turns: u32,
    /// Set while it samples a topic's stored keys: a clone of `KeyCache::readers`, and once it has
    /// asked for pages, the partition of each.
    reading: Option<(Rc<()>, Option<Vec<u16>>)>,
}

impl Decision {
    /// Also returns the first request.
    pub fn begin(route: &Route, event: KeyEvent) -> (Self, AdminRequest) {
        let request = AdminRequest::Keys(route.topic, event);
        (Self { route: route.clone(), event, turns: 0, reading: None }, request)
    }

    /// Runs a decision from start to end, for an async handler.
    pub async fn run(port: &Port, route: &Route, event: KeyEvent) -> Result<(), RequestError> {
        let (mut decision, mut request) = Self::begin(route, event);
        while let Some(next) = decision.resume(port.ask(request).await, &port.keys)? {
            request = next;
        }
        Ok(())
    }

    /// Chooses the partition for a non-empty key, for an async handler.
    pub async fn place(
        port: &Port,
        route: &Route,
        key: &[u8],
        extras: Extras,
    ) -> Result<Placed, RequestError> {
        let mut retries = Retries::default();
        loop {
            match port.keys.place(route, key) {
                Ok(placed) if !placed.is_new_hash => return Ok(placed),
                Ok(placed) => match retries.place(
                    (&port.keys, route),
                    (key, placed),
                    Origin::default(),
                    extras,
                ) {
                    Ok(placed) => return Ok(placed),
                    Err(search) => {
                        retries.searched(Some(port.ask(*search).await.map_err(for_writer)?))
                    }
                },
                Err(event) => Self::run(port, route, event).await?,
            }
        }
    }

    /// Takes an answer, and gives the next request, until the cache is up to date.
    pub fn resume(
        &mut self,
        answer: Result<AdminAnswer, RequestError>,
        cache: &KeyCache,
    ) -> Result<Option<AdminRequest>, RequestError> {
        let route = &self.route;
        let pages = match answer {
            Ok(AdminAnswer::Keys { keys, .. }) if keys.is_unread => {
                return self.read(cache).map(Some);
            }
            Ok(AdminAnswer::Keys { keys, begin_to_disagree }) => {
                // The cache may already hold a later change, which overtook this answer.
                if keys.version >= cache.get(route).version {
                    cache.insert(route.topic, route.wire_id, keys);
                }
                if begin_to_disagree {
                    tracing::warn!(
                        topic = &*route.name,
                        "Kafka's clients do not put keys where the topic's key hash does, so one \
                         key can be in two partitions; change their partitioner, or the hash with \
                         `topics configure --key-hash`"
                    );
                }
                return Ok(None);
            }
            Ok(AdminAnswer::QueryAnswers(pages)) => pages,
            // Waiting would not repair these, and no key could be written meanwhile.
            Err(RequestError::Damaged(..)) => Vec::new(),
            Err(error) => return Err(for_writer(error)),
            Ok(other) => unreachable!("{other:?} says nothing of keys"),
        };
        Ok(Some(match self.reading.take() {
            Some((turn, None)) => {
                let (request, numbers) = stored::ask_for_pages(route, &pages);
                self.reading = Some((turn, Some(numbers)));
                request
            }
            Some((_, Some(numbers))) => {
                AdminRequest::Keys(route.topic, stored::judge(route, &numbers, &pages))
            }
            None => unreachable!("only a reader asks for pages"),
        }))
    }

    fn read(&mut self, cache: &KeyCache) -> Result<AdminRequest, RequestError> {
        self.turns += 1;
        if self.turns > TURNS_MAX {
            Err(RequestError::Busy)
        } else if Rc::strong_count(&cache.readers) > READERS_MAX {
            Ok(AdminRequest::Keys(self.route.topic, self.event))
        } else {
            self.reading = Some((cache.readers.clone(), None));
            Ok(stored::ask_for_ends(&self.route))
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

//! Where a native publish goes. The catalog's maps are trees, which would cost each message too
//! much, so this indexes the topics of one snapshot by the id that clients use.

use std::rc::Rc;

use fnv::FnvHashMap;
use mortarmq_shards::catalog::CatalogSnapshot;
use mortarmq_shards::model::{RequestError, Route};
use mortarmq_shards::partition::publish::Keys;

use super::catalog::LocalCatalog;

/// What a publish needs of its topic.
pub struct Destination {
    pub route: Route,
    pub keys: Keys,
    pub stands_alone: bool,
}

#[derive(Default)]
pub struct Destinations {
    catalog: Rc<CatalogSnapshot>,
    /// Filled as topics are used.
    by_wire_id: Vec<Option<Box<Destination>>>,
}

impl Destinations {
    /// Moves on to the executor's newest snapshot.
    pub fn follow(&mut self, local: &LocalCatalog) {
        let before = std::mem::replace(&mut self.catalog, local.get());
        if before.index != self.catalog.index {
            self.by_wire_id.clear();
        }
    }

    /// If not, a request has to wait for a newer snapshot.
    #[inline]
    pub fn is_usable(&self, now_ms: u64) -> bool {
        now_ms < self.catalog.usable_until_ms
    }

    #[inline]
    pub fn get(&mut self, wire_id: u16, now_ms: u64) -> Result<&mut Destination, RequestError> {
        let at = usize::from(wire_id);
        if self.by_wire_id.get(at).is_none_or(Option::is_none) {
            self.fill(wire_id).map_err(|unknown| self.catalog.miss(unknown, now_ms))?;
        }
        Ok(self.by_wire_id[at].as_deref_mut().expect("it was just filled"))
    }

    #[cold]
    fn fill(&mut self, wire_id: u16) -> Result<(), RequestError> {
        let (topic, at) = (self.catalog.numbered(wire_id)?, usize::from(wire_id));
        let destination = Destination {
            route: topic.route.clone(),
            keys: topic.keys,
            stands_alone: topic.stands_alone,
        };
        self.by_wire_id.resize_with(self.by_wire_id.len().max(at + 1), || None);
        self.by_wire_id[at] = Some(destination.into());
        Ok(())
    }
}

/// Spreads over a topic's partitions the messages that have neither a key nor a producer id.
#[derive(Default)]
pub struct RoundRobin(FnvHashMap<u16, u16>);

impl RoundRobin {
    pub fn next_partition(&mut self, route: &Route) -> u16 {
        let partitions = route.shards.len() as u16;
        let next = self.0.entry(route.wire_id).or_default();
        // The id may have belonged to a deleted topic that had more partitions.
        std::mem::replace(next, (*next + 1) % partitions) % partitions
    }
}

#[cfg(test)]
mod tests {
    use mortarmq_shards::catalog::Catalog;
    use mortarmq_shards::model::ShardId;

    use super::*;
    use crate::listener::native::fixtures::{catalog, route, snapshot};

    #[test]
    fn a_topic_that_a_newer_snapshot_lacks_is_unknown() {
        let (local, mut destinations) = (LocalCatalog::default(), Destinations::default());
        let found = [snapshot(catalog(), 1), snapshot(Catalog::default(), 2)].map(|snapshot| {
            local.install(snapshot, 0);
            destinations.follow(&local);
            destinations.get(1, 0).map(|destination| destination.route.clone())
        });
        assert_eq!(found, [Ok(route()), Err(RequestError::UnknownTopic)]);
    }

    #[test]
    fn round_robin_stays_within_a_topic_that_was_made_again_smaller() {
        let mut round_robin = RoundRobin::default();
        let chosen = [4, 4, 4, 2, 2].map(|count| {
            round_robin.next_partition(&Route { shards: vec![ShardId(0); count].into(), ..route() })
        });
        assert_eq!(chosen, [0, 1, 2, 1, 0]);
    }
}

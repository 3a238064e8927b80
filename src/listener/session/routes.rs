//! An executor's cache of where each topic's partitions are, so that a publish need not ask the
//! controller.

use fnv::FnvHashMap;
use mortarmq_shards::model::{Route, TopicId};

/// Indexed by the topic id that clients use.
#[derive(Default)]
pub struct Routes(Vec<Option<Box<Route>>>);

impl Routes {
    #[inline]
    pub fn get(&self, wire_id: u16) -> Option<&Route> {
        self.0.get(usize::from(wire_id))?.as_deref()
    }

    pub fn insert(&mut self, route: Route) {
        debug_assert!(!route.shards.is_empty(), "a topic has at least one partition");
        let at = usize::from(route.wire_id);
        self.0.resize_with(self.0.len().max(at + 1), || None);
        self.0[at] = Some(Box::new(route));
    }

    /// Forgets a deleted topic and its dead-letter topic.
    pub fn remove(&mut self, topic: TopicId) {
        for route in &mut self.0 {
            route.take_if(|route| route.topic.dlq() == topic.dlq());
        }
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
    use mortarmq_shards::model::ShardId;

    use super::*;

    fn route(id: u16, partitions: usize) -> Route {
        let shards = vec![ShardId(0); partitions].into();
        Route { topic: TopicId(id.into()), wire_id: id, name: "t".into(), shards }
    }

    #[test]
    fn a_deleted_topic_takes_its_dead_letter_topic_along() {
        let mut routes = Routes::default();
        (1..=3).for_each(|id| routes.insert(route(id, 1)));
        routes.remove(TopicId(1));
        assert_eq!([1, 2, 3, 4].map(|id| routes.get(id).is_some()), [false, false, true, false]);
    }

    #[test]
    fn round_robin_stays_within_a_topic_that_was_made_again_smaller() {
        let mut round_robin = RoundRobin::default();
        let chosen = [4, 4, 4, 2, 2].map(|count| round_robin.next_partition(&route(1, count)));
        assert_eq!(chosen, [0, 1, 2, 1, 0]);
    }
}

//! Where Kafka's clients reach each node, and what any node can tell them of the topics.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::messages::{Directory, Listed};
use crate::model::Map;
use crate::state::catalog::{Catalog, Topic};

#[derive(Debug, Default)]
pub struct Adverts {
    pub cluster_id: u64,
    /// This node's, and those of the peers that are linked.
    pub addresses: BTreeMap<u64, String>,
}

impl Adverts {
    pub fn directory(
        &self,
        names: Option<Vec<String>>,
        catalog: &Catalog,
        map: &Arc<Map>,
    ) -> Directory {
        let listed = |topic: &Topic| Listed {
            route: topic.route.clone(),
            limits: topic.limits,
            properties: topic.properties.clone(),
            keys: topic.keys,
            stands_alone: topic.stands_alone,
            has_ordered_group: topic.groups.values().any(|group| group.rules.ordered),
        };
        let topics = match names {
            Some(names) => names.iter().flat_map(|name| catalog.named(name)).map(listed).collect(),
            None => catalog.topics.values().map(listed).collect(),
        };
        Directory {
            cluster_id: self.cluster_id,
            nodes: self.addresses.clone().into_iter().collect(),
            topics,
            map: map.clone(),
            timelines: catalog.timelines.clone(),
        }
    }
}

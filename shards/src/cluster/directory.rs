//! Where Kafka's clients reach each node.

use std::collections::BTreeMap;

#[derive(Debug, Default)]
pub struct Adverts {
    pub cluster_id: u64,
    /// This node's, and those of the peers that are linked.
    pub addresses: BTreeMap<u64, String>,
}

impl Adverts {}

//! The cluster's members, as this node's superblock has them, and what each has said of itself.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::hello::Release;
use super::members::Members;
use super::replicas::Replicas;
use crate::catalog::Catalog;
use crate::controller::Envelopes;
use crate::messages::internal::Envelope;
use crate::replication::NodeProgress;

/// What a node's configuration and superblock say of its membership of the cluster.
#[derive(Clone, Debug, Default)]
pub struct NodeOptions {
    /// The nodes in `peers`.
    pub configured: Members,
    /// Where it listens for peers, if it does.
    pub own_peer: Option<String>,
    /// It has neither `peers` nor `join`.
    pub lacks_join: bool,
}

#[derive(Debug, Default)]
pub struct Nodes {
    pub options: NodeOptions,
    /// Where each node last said that Kafka's clients reach it.
    advertised: BTreeMap<u64, String>,
    known: Arc<Members>,
    /// The last revision that it has asked to have written to the superblock.
    asked: u64,
    reports: BTreeMap<u64, NodeProgress>,
    /// What each peer ran when it was last linked.
    releases: BTreeMap<u64, Release>,
    linked: BTreeSet<u64>,
}

impl Nodes {
    pub fn new(options: NodeOptions, known: Arc<Members>) -> Self {
        Self { options, asked: known.revision, known, ..Self::default() }
    }

    pub fn known(&self) -> &Arc<Members> {
        &self.known
    }

    /// The member list that the next change starts from.
    pub fn newest<'a>(&'a self, catalog: &'a Catalog) -> Cow<'a, Members> {
        let listed = catalog.members.as_ref().filter(|list| list.revision >= self.known.revision);
        listed.unwrap_or(&self.known).completed(self.known.shards)
    }

    /// Has the catalog's member list written to the superblock. No Raft group acts on a list before
    /// that.
    pub fn follow(&mut self, catalog: &Catalog, out: &mut Envelopes) {
        if let Some(members) = catalog.members.as_ref().filter(|list| list.revision > self.asked) {
            self.asked = members.revision;
            out.push(Envelope::Members(members.clone()));
        }
    }

    /// Takes a member list that the superblock now has, and says whether it is newer.
    pub fn on_recorded(&mut self, members: Arc<Members>) -> bool {
        let is_newer = members.revision > self.known.revision;
        if is_newer {
            self.reports.retain(|id, _| members.nodes.contains_key(id));
            (self.asked, self.known) = (self.asked.max(members.revision), members);
        }
        is_newer
    }

    /// There is a new link to a peer that runs this release, or there is none any more.
    pub fn on_link(&mut self, peer: u64, release: Option<Release>) {
        self.reports.remove(&peer);
        if let Some(release) = release {
            self.releases.insert(peer, release);
            self.linked.insert(peer);
        } else {
            self.linked.remove(&peer);
        }
    }

    pub fn on_advertised(&mut self, node_id: u64, address: String) {
        self.advertised.insert(node_id, address);
    }

    pub fn advertised(&self, node_id: u64) -> Option<&String> {
        self.advertised.get(&node_id)
    }

    /// The nodes that Kafka's clients are told of by node `own`: those that it reaches. If they are
    /// no majority, it may be the one that is cut off or removed, and so names every member. Clients
    /// forget whoever is left out, and would have nobody else to ask.
    pub fn kafka_addresses(&self, own: u64) -> BTreeMap<u64, String> {
        let (members, is_reached) = (&self.known.nodes, |id| id == own || self.is_linked(id));
        let is_sure = 2 * members.keys().filter(|id| is_reached(**id)).count() > members.len();
        let is_listed = |id| is_reached(id) || (!is_sure && members.contains_key(&id));
        let listed = self.advertised.iter().filter(|(id, _)| is_listed(**id));
        listed.map(|(id, address)| (*id, address.clone())).collect()
    }

    pub fn on_progress(&mut self, peer: u64, report: NodeProgress) {
        self.reports.insert(peer, report);
    }

    pub fn is_linked(&self, peer: u64) -> bool {
        self.linked.contains(&peer)
    }

    pub fn release(&self, peer: u64) -> Option<Release> {
        self.releases.get(&peer).cloned()
    }

    pub fn report(&self, id: u64) -> Option<NodeProgress> {
        self.reports.get(&id).copied()
    }

    pub fn own_report(&self, catalog_rejoins: bool, shards: &Replicas) -> NodeProgress {
        NodeProgress {
            is_whole: !catalog_rejoins
                && shards.statuses().all(|status| status.is_some_and(|status| !status.rejoining)),
            is_repairing: shards.statuses().flatten().any(|status| status.repairing),
            held_bytes: shards.statuses().flatten().map(|status| status.held_bytes).sum(),
            lacks_join: self.options.lacks_join,
            bootstrapped: shards.bootstrapped(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::Member;

    /// Whom node 1 names, once it has lost its links to the `lost` ones of nodes 2 and 3.
    fn listed(members: &[u64], lost: &[u64]) -> Vec<u64> {
        let nodes = members.iter().map(|id| (*id, Member::default())).collect();
        let known = Arc::new(Members { nodes, ..Members::default() });
        let mut nodes = Nodes::new(NodeOptions::default(), known);
        (2..=3).for_each(|id| nodes.on_link(id, Some(Release::own())));
        (1..=3).for_each(|id| nodes.on_advertised(id, format!("mq{id}:9092")));
        lost.iter().for_each(|id| nodes.on_link(*id, None));
        nodes.kafka_addresses(1).into_keys().collect()
    }

    #[test]
    fn only_a_node_that_reaches_a_majority_hides_members_from_clients() {
        assert_eq!(listed(&[1, 2, 3], &[3]), [1, 2]);
        assert_eq!(listed(&[1, 2, 3], &[2, 3]), [1, 2, 3]);
        assert_eq!(listed(&[2, 3], &[2, 3]), [1, 2, 3], "it has been removed");
        assert_eq!(listed(&[1, 2], &[2, 3]), [1, 2], "node 3 has been removed");
    }
}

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
    /// Where Kafka's clients reach this node, and the peers that are linked.
    pub kafka_addresses: BTreeMap<u64, String>,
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
            self.kafka_addresses.remove(&peer);
            self.linked.remove(&peer);
        }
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

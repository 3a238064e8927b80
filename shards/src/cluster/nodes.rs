//! The cluster's members, as this node's superblock has them, and what each has said of itself.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use super::members::Members;
use super::replicas::Replicas;
use crate::catalog::Catalog;
use crate::controller::Outgoing;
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

#[derive(Debug)]
pub struct Nodes {
    pub options: NodeOptions,
    known: Arc<Members>,
    /// The last revision that it has asked to have written to the superblock.
    asked: u64,
    reports: BTreeMap<u64, NodeProgress>,
}

impl Nodes {
    pub fn new(options: NodeOptions, known: Arc<Members>) -> Self {
        Self { options, asked: known.revision, known, reports: BTreeMap::new() }
    }

    pub fn known(&self) -> &Arc<Members> {
        &self.known
    }

    /// The member list that the next change starts from.
    pub fn newest<'a>(&'a self, catalog: &'a Catalog) -> Cow<'a, Members> {
        catalog
            .members
            .as_ref()
            .filter(|members| members.revision >= self.known.revision)
            .unwrap_or(&self.known)
            .completed(self.known.shards)
    }

    /// Has the catalog's member list written to the superblock. No Raft group acts on a list before
    /// that.
    pub fn follow(&mut self, catalog: &Catalog, out: &mut Outgoing) {
        if let Some(members) =
            catalog.members.as_ref().filter(|members| members.revision > self.asked)
        {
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

    /// Takes what a node says of itself, or forgets that when its link has gone.
    pub fn set_report(&mut self, id: u64, report: Option<NodeProgress>) {
        self.reports.remove(&id);
        self.reports.extend(report.map(|report| (id, report)));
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

//! Makes a Raft group's voters and learners follow the cluster's members.
//!
//! Each change is an entry that holds the whole configuration, and takes effect when it is applied.
//! The leader then commits one more entry. That puts the change's commit on a majority's disks, so
//! that no restart waits for a node that has since gone.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;
use raft::StateRole;
use raft::eraftpb::{ConfChangeSingle, ConfChangeType, ConfChangeV2};

use super::{Machine, Replica, ReplicaOptions};
use crate::model::{Configuration, GroupStatus, Members};

impl ReplicaOptions {
    pub(super) fn configuration(&self, machine: &impl Machine) -> Configuration {
        // A replica assignment changes its voters only after the log holds a configuration.
        let first = || Configuration {
            voters: self.members.voters().into_iter().collect(),
            ..Configuration::default()
        };
        machine.configuration().cloned().unwrap_or_else(first)
    }
}

impl Replica {
    /// Sets a newer member list, which must already be in the node's superblock.
    pub fn set_members(&mut self, members: Arc<Members>) {
        self.options.members = members;
    }

    /// The other nodes.
    pub fn peers(&self) -> impl Iterator<Item = u64> + use<> {
        let ReplicaOptions { node_id, members, .. } = &self.options;
        let all = self.configuration.all().chain(members.nodes.keys().copied());
        all.filter(|id| id != node_id && !members.removed.contains(id))
            .collect::<BTreeSet<_>>()
            .into_iter()
    }

    pub fn is_alone(&self) -> bool {
        self.options.members.nodes.len() == 1
    }

    pub fn is_voter(&self, id: u64) -> bool {
        self.configuration.voters.contains(&id)
    }

    /// The group's status, if this replica leads and no configuration change is under way.
    pub fn group_status(&self) -> Option<GroupStatus> {
        self.leading()
            .filter(|_| self.reconfigured_at.is_some_and(|index| index <= self.applied))?;
        let in_sync = self
            .configuration
            .all()
            .filter(|id| *id == self.options.node_id || self.is_in_sync(*id));
        Some(GroupStatus { configuration: self.configuration.clone(), in_sync: in_sync.collect() })
    }

    /// The voters now, and those that any of these entries would bring.
    pub(super) fn voters_through<'a>(
        &self,
        payloads: impl Iterator<Item = &'a Bytes>,
    ) -> Vec<BTreeSet<u64>> {
        let later =
            payloads.filter_map(Configuration::of).map(|configuration| configuration.voters);
        [self.configuration.voters.clone()].into_iter().chain(later).collect()
    }

    /// Proposes the next configuration change, or the empty entry that completes one.
    pub(super) fn reconfigure(&mut self) {
        if !self.takes_proposals() {
            return;
        }
        if self.reconfigured_at.is_none() {
            self.reconfigured_at = Some(self.propose(Bytes::new()));
        } else if std::mem::take(&mut self.may_reconfigure)
            && !self.node.raft.has_pending_conf()
            && let Some(next) = self
                .group_status()
                .and_then(|now| now.next(&self.options.members, self.options.node_id))
        {
            self.reconfigured_at = Some(self.propose(next.payload()));
        }
    }

    /// Applies a committed configuration.
    pub(super) fn take_configuration(&mut self, configuration: Configuration) {
        // A replica that began blank can be several changes away, and raft-rs takes one at a time.
        let gone =
            self.configuration.all().filter(|id| !configuration.all().any(|kept| kept == *id));
        let changes = (configuration.voters.iter().map(|id| (*id, ConfChangeType::AddNode)))
            .chain(configuration.learners.iter().map(|id| (*id, ConfChangeType::AddLearnerNode)))
            .chain(gone.map(|id| (id, ConfChangeType::RemoveNode)));
        for (node_id, change_type) in changes {
            let changes =
                vec![ConfChangeSingle { change_type, node_id, ..Default::default() }].into();
            let change = ConfChangeV2 { changes, ..Default::default() };
            self.node
                .apply_conf_change(&change)
                .expect("the new voters come first, so one is always left");
        }
        let raft = &mut self.node.raft;
        if raft.state == StateRole::Leader {
            tracing::debug!(
                log = self.log.disk().path(""),
                ?configuration,
                "changed the configuration"
            );
            self.reconfigured_at = None;
        }
        // A node can be elected while the entry that demotes it is already in its log.
        if raft.state != StateRole::Follower && !configuration.voters.contains(&raft.id) {
            raft.become_follower(raft.term, raft::INVALID_ID);
        }
        self.configuration = configuration;
        self.track_configuration();
    }
}

//! How to run a replica.

use std::sync::Arc;

use mortarmq_storage::{OnDamage, Options};

use super::machine::Machine;
use super::tasks::Background;
use super::voters::Configuration;
use crate::cluster::Members;
use crate::model::GroupName;

/// A salvage raises the term by this much, which is more than all the elections that the lost
/// entries can have recorded.
pub const SALVAGE_TERMS: u64 = 1024;

#[derive(Clone)]
pub struct ReplicaOptions {
    pub node_id: u64,
    /// The cluster's nodes, as the superblock has them.
    pub members: Arc<Members>,
    pub segment_bytes: u64,
    /// Its even part of the node's memory, which sizes what it has under way.
    pub share_bytes: u64,
    /// How many files stay open for reading.
    pub open_files: usize,
    /// Whether it may give up the entries that it can neither read nor get from a peer.
    pub salvage: bool,
    /// A term that a single node's log cannot have reached, for one that is lost altogether.
    pub unused_term: u64,
    /// A random number, different at each start.
    pub seed: u64,
    /// Where slow work goes.
    pub background: Background,
}

impl ReplicaOptions {
    /// Narrows a node's options to those of one Raft group.
    pub fn of_group(self, group: GroupName) -> Self {
        Self { members: Arc::new(self.members.of_group(group)), ..self }
    }

    pub fn log(&self, on_damage: OnDamage) -> Options {
        let Self { segment_bytes, seed: salt, open_files, .. } = *self;
        Options { segment_bytes, salt, on_damage, open_files, read_only: false }
    }

    pub(super) fn configuration(&self, machine: &impl Machine) -> Configuration {
        // A replica assignment changes its voters only after the log holds a configuration.
        let first = || Configuration {
            voters: self.members.voters().into_iter().collect(),
            ..Configuration::default()
        };
        machine.configuration().cloned().unwrap_or_else(first)
    }
}

//! The file that says whose data directory it is.

use std::fs;
use std::path::Path;

use mortarmq_storage::{Error, FORMAT};

use super::error::{NodeError, removed};
use crate::cluster::{Identity, Members, Phase};
use crate::stored::superblock::{NodeFate, Superblock};

pub(super) const COPIES: [&str; 2] = ["node.a", "node.b"];

impl Superblock {
    /// A directory's superblock, and whether both copies hold it.
    pub fn read(data_dir: &Path) -> Result<Option<(Self, bool)>, NodeError> {
        let [a, b] = COPIES.map(|name| read(&data_dir.join(name)));
        let (a, b) = (a?, b?);
        let agree = a == b;
        Ok(a.or(b).map(|superblock| (superblock, agree)))
    }

    pub(crate) fn is_formed(&self) -> bool {
        matches!(self.phase, Phase::Bootstrapped(_))
    }

    /// Its member list, unless the config file says all about the members.
    pub(crate) fn members(&self) -> Option<&Members> {
        self.lineage.members.as_ref()
    }

    pub(crate) fn revision(&self) -> u64 {
        self.members().map_or(0, |members| members.revision)
    }

    pub(crate) fn has_removed(&self, node_id: u64) -> bool {
        self.members().is_some_and(|members| members.removed.contains(&node_id))
    }

    pub fn member_count(&self) -> usize {
        self.members().map_or(self.voters.len(), |members| members.nodes.len())
    }

    /// Checks that a node with this configuration may use the directory. `listed` are the ids in
    /// `peers`, in order.
    pub fn check(
        &self,
        data_dir: &Path,
        node_id: u64,
        listed: &[u64],
        takes_peers: bool,
        shards: Option<u16>,
    ) -> Result<(), NodeError> {
        let (path, voters) = (data_dir.display(), &self.voters);
        self.check_owner(data_dir, node_id)?;
        let given = if listed.is_empty() { &[node_id] } else { listed };
        // Once the members have changed, `peers` gives only addresses.
        let has_changed = !self.lineage.former_clusters.is_empty()
            || self.members().is_some_and(|members| members.revision > 0 || listed.is_empty());
        let problem = match self.fate {
            Some(NodeFate::Superseded(by)) => return Err(superseded(by)),
            _ if self.has_removed(node_id) => return Err(removed(node_id)),
            _ if !has_changed && voters != given => format!(
                "belongs to a cluster of nodes {voters:?}, but `peers` makes it {given:?}; restore `peers`, and change the members with `mortarmq cluster add` and `remove`"
            ),
            _ if self.member_count() > 1 && !takes_peers => {
                "belongs to a cluster of several nodes; set peer_secret, listen_peer and `join`"
                    .to_owned()
            }
            _ => return self.check_shards(shards),
        };
        Err(NodeError::Mismatch(format!("data_dir {path} {problem}")))
    }

    pub(super) fn check_owner(&self, data_dir: &Path, node_id: u64) -> Result<(), NodeError> {
        let (path, owner) = (data_dir.display(), self.node_id);
        if owner == node_id {
            return Ok(());
        }
        Err(NodeError::Mismatch(format!(
            "data_dir {path} belongs to node {owner}, but node_id is {node_id}; give each node its \
             own data_dir"
        )))
    }

    /// Once `cluster configure` has the count, the `shards` setting no longer matters.
    pub(super) fn check_shards(&self, wanted: Option<u16>) -> Result<(), NodeError> {
        if let (Some(Identity { shards, .. }), Some(wanted)) = (self.phase.identity(), wanted)
            && wanted != shards
            && self.members().is_none_or(|members| members.scale.shards == 0)
        {
            return Err(NodeError::Mismatch(format!(
                "shards is {wanted}, but this data was formed with {shards}; remove the key, as any \
                 number of cores can open it, and raise the count with `mortarmq cluster configure --shards`"
            )));
        }
        Ok(())
    }
}

pub(super) fn superseded(by: u64) -> NodeError {
    NodeError::Mismatch(format!(
        "this node's cluster was replaced by {by:016x}, with --force-new-cluster; copy data_dir away \
         if you need it, empty it, and `mortarmq cluster add` this node there"
    ))
}

/// `None` if the file is missing or damaged.
fn read(path: &Path) -> Result<Option<Superblock>, NodeError> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
        other => other.map_err(NodeError::io("read", path))?,
    };
    let path = path.display().to_string();
    Superblock::decode(&bytes).map_err(|version| match version > FORMAT {
        true => Error::Version { path, version }.into(),
        false => Error::Unknown { path, what: "a field".to_owned() }.into(),
    })
}

//! The file that says whose data directory it is.

use std::fs;
use std::path::Path;

use mortarmq_storage::Error;

use super::NodeError;
use crate::model::Level;
use crate::model::bootstrap::Phase;
pub use crate::stored::stamp::Stamp;

pub(super) const COPIES: [&str; 2] = ["node.a", "node.b"];

impl Stamp {
    /// A directory's stamp, and whether both copies hold it.
    pub fn read(data_dir: &Path) -> Result<Option<(Self, bool)>, NodeError> {
        let [a, b] = COPIES.map(|name| read(&data_dir.join(name)));
        let (a, b) = (a?, b?);
        let agree = a == b;
        Ok(a.or(b).map(|stamp| (stamp, agree)))
    }

    /// What to tell an operator whose data is below the level that this release knows.
    pub fn upgrade_notice(&self) -> String {
        format!(
            "data_dir is at level {}, and an upgrade to level {} waits; once every node runs this \
             release, run `mortarmq cluster upgrade`",
            self.level,
            Level::KNOWN
        )
    }

    /// Checks that a node with this configuration may use the directory. `voters` are in order.
    pub fn check(
        &self,
        data_dir: &Path,
        node_id: u64,
        voters: &[u64],
        shards: Option<u16>,
    ) -> Result<(), NodeError> {
        let path = data_dir.display();
        if self.node_id != node_id {
            return Err(NodeError::Mismatch(format!(
                "data_dir {path} belongs to node {}, but node_id is {node_id}; give each node its \
                 own data_dir",
                self.node_id
            )));
        }
        if self.voters != voters {
            return Err(NodeError::Mismatch(format!(
                "data_dir {path} belongs to a cluster of nodes {:?}, but `peers` makes it \
                 {voters:?}; membership is fixed, so restore `peers`, or start from an empty data_dir",
                self.voters
            )));
        }
        check_shards(self.phase, shards)
    }
}

pub(super) fn check_shards(phase: Phase, wanted: Option<u16>) -> Result<(), NodeError> {
    match (phase, wanted) {
        (Phase::Bootstrapped(identity) | Phase::Proposed(identity), Some(wanted))
            if wanted != identity.shards =>
        {
            Err(NodeError::Mismatch(format!(
                "shards is {wanted}, but this data was formed with {}, which cannot change; remove \
                 the key, as any number of cores can open it",
                identity.shards
            )))
        }
        _ => Ok(()),
    }
}

/// `None` if the file is missing or damaged.
fn read(path: &Path) -> Result<Option<Stamp>, NodeError> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
        other => other.map_err(NodeError::io("read", path))?,
    };
    let path = path.display().to_string();
    Stamp::decode(&bytes).map_err(|level| match level > Level::KNOWN {
        true => Error::Version { path, version: level.0 }.into(),
        false => Error::Unknown { path, what: "a field".to_owned() }.into(),
    })
}

//! The file that says whose data directory it is.

use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::NodeError;
use crate::forming::Phase;

const MAGIC: &str = "MORTNODE";
const VERSION: u32 = 1;
pub(super) const COPIES: [&str; 2] = ["node.a", "node.b"];

/// Whose directory it is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    /// The node.
    pub node_id: u64,
    /// All the nodes of its cluster.
    pub voters: Vec<u64>,
    /// How far it has come.
    pub phase: Phase,
}

impl Stamp {
    /// A directory's stamp, and whether both copies hold it.
    pub fn read(data_dir: &Path) -> Result<Option<(Self, bool)>, NodeError> {
        let [a, b] = COPIES.map(|name| read(&data_dir.join(name)));
        let (a, b) = (a?, b?);
        let agree = a == b;
        Ok(a.or(b).map(|stamp| (stamp, agree)))
    }

    pub(super) fn encode(&self) -> String {
        let json = serde_json::to_string(self).expect("plain data always encodes");
        format!("{MAGIC} {VERSION} {:08x} {json}\n", checksum(VERSION, &json))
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
        (Phase::Formed(identity) | Phase::Proposed(identity), Some(wanted))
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

fn checksum(version: u32, json: &str) -> u32 {
    crc32fast::hash(format!("{version} {json}").as_bytes())
}

/// `None` if the file is missing or damaged.
fn read(path: &Path) -> Result<Option<Stamp>, NodeError> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
        other => other.map_err(NodeError::io("read", path))?,
    };
    let fields = || {
        let mut fields = str::from_utf8(&bytes).ok()?.strip_prefix(MAGIC)?.trim().splitn(3, ' ');
        let (version, crc) =
            (fields.next()?.parse().ok()?, u32::from_str_radix(fields.next()?, 16).ok()?);
        Some((version, fields.next().filter(|json| checksum(version, json) == crc)?))
    };
    match fields() {
        Some((VERSION, json)) => Ok(serde_json::from_str(json).ok()),
        Some((version, _)) => {
            Err(mortarmq_storage::Error::Version { path: path.display().to_string(), version }
                .into())
        }
        None => Ok(None),
    }
}

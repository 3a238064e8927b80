//! The bytes of the stamp: one line of text, whose version is the level.
//!
//! ```text
//! MORTNODE level crc json
//! ```

use serde::{Deserialize, Serialize};

use crate::model::Level;
use crate::model::bootstrap::{Identity, Phase};

const MAGIC: &str = "MORTNODE";

/// Whose data directory it is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stamp {
    /// The node.
    pub node_id: u64,
    /// All the nodes of its cluster.
    pub voters: Vec<u64>,
    /// How far it has come.
    pub phase: Phase,
    /// The level that a release must know in order to open the directory.
    pub level: Level,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Json {
    node_id: u64,
    voters: Vec<u64>,
    phase: JsonPhase,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
enum JsonPhase {
    Blank,
    Proposed { cluster_id: u64, shards: u16 },
    Formed { cluster_id: u64, shards: u16 },
}

impl Stamp {
    pub(crate) fn encode(&self) -> String {
        let Self { node_id, ref voters, phase, level } = *self;
        let phase = match phase {
            Phase::Blank => JsonPhase::Blank,
            Phase::Proposed(Identity { cluster_id, shards }) => {
                JsonPhase::Proposed { cluster_id, shards }
            }
            Phase::Bootstrapped(Identity { cluster_id, shards }) => {
                JsonPhase::Formed { cluster_id, shards }
            }
        };
        let json = serde_json::to_string(&Json { node_id, voters: voters.clone(), phase });
        let json = json.expect("plain data always encodes");
        format!("{MAGIC} {level} {:08x} {json}\n", checksum(level, &json))
    }

    /// `Ok(None)` is damage, and `Err` an intact stamp, of this level, that cannot be read.
    pub(crate) fn decode(bytes: &[u8]) -> Result<Option<Self>, Level> {
        let fields = || {
            let mut fields = str::from_utf8(bytes).ok()?.strip_prefix(MAGIC)?.trim().splitn(3, ' ');
            let level = Level(fields.next()?.parse().ok()?);
            let crc = u32::from_str_radix(fields.next()?, 16).ok()?;
            Some((level, fields.next().filter(|json| checksum(level, json) == crc)?))
        };
        let Some((level, json)) = fields() else { return Ok(None) };
        let known = serde_json::from_str(json).ok().filter(|_| level <= Level::KNOWN);
        let Json { node_id, voters, phase } = known.ok_or(level)?;
        let phase = match phase {
            JsonPhase::Blank => Phase::Blank,
            JsonPhase::Proposed { cluster_id, shards } => {
                Phase::Proposed(Identity { cluster_id, shards })
            }
            JsonPhase::Formed { cluster_id, shards } => {
                Phase::Bootstrapped(Identity { cluster_id, shards })
            }
        };
        Ok(Some(Self { node_id, voters, phase, level }))
    }
}

fn checksum(level: Level, json: &str) -> u32 {
    crc32fast::hash(format!("{level} {json}").as_bytes())
}

//! The bytes of the superblock: one line of text.
//!
//! ```text
//! MORTNODE format crc json
//! ```

use mortarmq_storage::{FORMAT, layout};
use serde::{Deserialize, Serialize};

use super::{decode, encode};
use crate::cluster::{Identity, Lineage, Members, Phase};

const MAGIC: &str = "MORTNODE";

/// Identifies the node and the cluster that a data directory belongs to.
#[derive(Clone, Debug, PartialEq, Eq, Default)]
pub struct Superblock {
    pub node_id: u64,
    /// The nodes that formed the cluster, or that voted when this node joined.
    pub voters: Vec<u64>,
    /// How far the node is through bootstrap.
    pub phase: Phase,
    /// The format of the directory. A release that does not know it refuses to open that.
    pub format: u32,
    /// The members, unless the config file says all about them, and the clusters before this one.
    pub lineage: Lineage,
    /// It was forced, and has not started without the flag since.
    pub is_forced: bool,
    pub fate: Option<NodeFate>,
}

/// What keeps a node from working as usual.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeFate {
    /// Its logs have yet to be converted to those of a one-node cluster.
    Forcing,
    /// It bootstrapped alone, and this other cluster has it as a member.
    Claimed(u64),
    /// The cluster with this id was forced out of the node's cluster, and replaces it.
    Superseded(u64),
}

layout! { enum NodeFate { 0 => Forcing, 1 => Claimed(by: u64), 2 => Superseded(by: u64) } }

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Json {
    node_id: u64,
    voters: Vec<u64>,
    #[serde(with = "JsonPhase")]
    phase: Phase,
    /// The lineage, `is_forced` and the fate, as postcard in hexadecimal.
    #[serde(default)]
    later: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Phase", deny_unknown_fields)]
enum JsonPhase {
    Blank,
    Proposed(#[serde(with = "JsonIdentity")] Identity),
    #[serde(rename = "Formed")]
    Bootstrapped(#[serde(with = "JsonIdentity")] Identity),
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Identity", deny_unknown_fields)]
struct JsonIdentity {
    cluster_id: u64,
    shards: u16,
    /// Formats 1 and 2 lack it: their clusters began with a single leader.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    spreads_leaders: bool,
}

impl Superblock {
    /// The superblock of a node that has no list of members but its voters.
    pub(crate) fn new(node_id: u64, voters: Vec<u64>, phase: Phase) -> Self {
        let (format, lineage) = (FORMAT, Lineage::default());
        Self { node_id, voters, phase, format, lineage, is_forced: false, fate: None }
    }

    /// Whether an earlier release wrote the directory, and can still open it.
    pub fn is_old(&self) -> bool {
        self.format < FORMAT
    }

    pub(crate) fn take_members(&mut self, members: &Members) {
        if let Phase::Bootstrapped(identity) = &mut self.phase {
            identity.shards = identity.shards.max(members.shards);
            identity.spreads_leaders = members.scale.spreads_leaders;
        }
        self.lineage.members = Some(members.clone());
    }

    pub(crate) fn encode(&self) -> String {
        let Self { node_id, ref voters, phase, format, ref lineage, is_forced, fate } = *self;
        assert!(!self.is_old(), "only the newest format is written");
        let later = Some(hex::encode(encode(&(lineage, is_forced, fate))));
        let json = serde_json::to_string(&Json { node_id, voters: voters.clone(), phase, later });
        let json = json.expect("plain data always encodes");
        format!("{MAGIC} {format} {:08x} {json}\n", checksum(format, &json))
    }

    /// `Ok(None)` is damage, and `Err` an intact superblock, of this format, that cannot be read.
    pub(crate) fn decode(bytes: &[u8]) -> Result<Option<Self>, u32> {
        let fields = || {
            let mut fields = str::from_utf8(bytes).ok()?.strip_prefix(MAGIC)?.trim().splitn(3, ' ');
            let format = fields.next()?.parse().ok()?;
            let crc = u32::from_str_radix(fields.next()?, 16).ok()?;
            Some((format, fields.next().filter(|json| checksum(format, json) == crc)?))
        };
        let Some((format, json)) = fields() else { return Ok(None) };
        let known = serde_json::from_str(json).ok().filter(|_| format <= FORMAT);
        let Json { node_id, voters, phase, later } = known.ok_or(format)?;
        let (lineage, is_forced, fate) = later
            .map_or(Some(Default::default()), |text| decode(&hex::decode(text).ok()?))
            .ok_or(format)?;
        Ok(Some(Self { node_id, voters, phase, format, lineage, is_forced, fate }))
    }
}

fn checksum(format: u32, json: &str) -> u32 {
    crc32fast::hash(format!("{format} {json}").as_bytes())
}

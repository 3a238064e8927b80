//! The bytes of the stamp: one line of text, whose version is the level.
//!
//! ```text
//! MORTNODE level crc json
//! ```

use mortarmq_storage::layout;
use serde::{Deserialize, Serialize};

use super::hello::Lineage;
use super::{decode, encode};

use crate::model::bootstrap::{Identity, Phase};
use crate::model::{Level, Members};

const MAGIC: &str = "MORTNODE";

/// Whose data directory it is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stamp {
    /// The node.
    pub node_id: u64,
    /// The voters of a Raft group whose log has no seats of its own.
    pub voters: Vec<u64>,
    /// How far it has come.
    pub phase: Phase,
    /// The level that a release must know in order to open the directory.
    pub level: Level,
    /// What level 1 has no room for.
    pub later: LaterStamp,
}

/// The part of a stamp that came with level 2.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LaterStamp {
    /// The members, unless the configuration says all about them, and the clusters before this one.
    pub lineage: Lineage,
    /// It was forced, and has not started without the flag since.
    pub is_forced: bool,
    /// What keeps it from working as usual.
    pub fate: Option<Fate>,
}

/// What keeps a node from working as usual.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// Its logs are yet to be made those of a cluster of one.
    Forcing,
    /// It formed alone, and this other cluster has it as a member.
    Claimed(u64),
    /// This cluster was forced out of its own.
    Superseded(u64),
}

layout! { struct LaterStamp { lineage: Lineage, is_forced: bool, fate: Option<Fate> } }
layout! { enum Fate { 0 => Forcing, 1 => Claimed(by: u64), 2 => Superseded(by: u64) } }

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Json {
    node_id: u64,
    voters: Vec<u64>,
    phase: JsonPhase,
    /// A [`LaterStamp`], in hexadecimal.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    later: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
enum JsonPhase {
    Blank,
    Proposed { cluster_id: u64, shards: u16 },
    Formed { cluster_id: u64, shards: u16 },
}

impl Stamp {
    /// Once a member has been removed, every log has had seats, and a blank one is best guessed from the list.
    pub(crate) fn take_members(&mut self, members: &Members) {
        if let Phase::Bootstrapped(identity) = &mut self.phase {
            identity.shards = identity.shards.max(members.shards);
        }
        let before = self.later.lineage.members.replace(members.clone());
        if before.map_or(0, |own| own.removed.len()) < members.removed.len() {
            self.voters = members.voters();
        }
    }

    pub(crate) fn encode(&self) -> String {
        let Self { node_id, ref voters, phase, level, ref later } = *self;
        let later = (*later != LaterStamp::default()).then(|| hex::encode(encode(later)));
        assert!(
            later.is_none() || level > Level::FIRST,
            "the first release must be able to read it"
        );
        let phase = match phase {
            Phase::Blank => JsonPhase::Blank,
            Phase::Proposed(Identity { cluster_id, shards }) => {
                JsonPhase::Proposed { cluster_id, shards }
            }
            Phase::Bootstrapped(Identity { cluster_id, shards }) => {
                JsonPhase::Formed { cluster_id, shards }
            }
        };
        let json = serde_json::to_string(&Json { node_id, voters: voters.clone(), phase, later });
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
        let Json { node_id, voters, phase, later } = known.ok_or(level)?;
        let later = later
            .map_or(Some(LaterStamp::default()), |text| decode(&hex::decode(text).ok()?))
            .ok_or(level)?;
        let phase = match phase {
            JsonPhase::Blank => Phase::Blank,
            JsonPhase::Proposed { cluster_id, shards } => {
                Phase::Proposed(Identity { cluster_id, shards })
            }
            JsonPhase::Formed { cluster_id, shards } => {
                Phase::Bootstrapped(Identity { cluster_id, shards })
            }
        };
        Ok(Some(Self { node_id, voters, phase, level, later }))
    }
}

fn checksum(level: Level, json: &str) -> u32 {
    crc32fast::hash(format!("{level} {json}").as_bytes())
}

//! Takes a node from whatever its stamp says to formed.

use std::time::Duration;

use super::data_dir::DataDir;
use super::stamp::{Stamp, check_shards};
use super::{Core, GroupName, NodeError, peers, random};
use crate::forming::{Identity, Phase, next};
use crate::ids::ShardId;
use crate::replica::Replica;
use crate::settings::Settings;

/// Checks that a directory is this node's, and returns its phase.
pub(super) fn check_stamp(data_dir: &DataDir, settings: &Settings) -> Result<Phase, NodeError> {
    let path = settings.data_dir.display();
    let Some((stamp, both_copies)) = data_dir.stamp()? else {
        return match data_dir.has_logs() {
            false => Ok(Phase::Blank),
            true if settings.cluster.is_none() => restamp(data_dir, settings),
            true => Err(NodeError::Mismatch(format!(
                "data_dir {path} holds logs but no stamp, so they may be another node's; empty it, \
                 and this node fetches everything from its peers"
            ))),
        };
    };
    stamp.check(&settings.data_dir, settings.node_id, &settings.voters(), settings.shards)?;
    if !both_copies {
        data_dir.set_stamp(&stamp)?;
    }
    Ok(stamp.phase)
}

/// A single node's stamp says nothing that its directories do not.
fn restamp(data_dir: &DataDir, settings: &Settings) -> Result<Phase, NodeError> {
    let exists = |shard: &u16| data_dir.group(GroupName::Shard(ShardId(*shard))).exists();
    let shards = (0..crate::settings::MAX_SHARDS).rfind(exists).map_or(1, |last| last + 1);
    tracing::warn!(shards, "the stamp of data_dir is missing or corrupt; rebuilding it");
    let phase = Phase::Formed(Identity { cluster_id: random(), shards });
    data_dir.set_stamp(&Stamp { node_id: settings.node_id, voters: settings.voters(), phase })?;
    Ok(phase)
}

pub(super) async fn form(core: &Core) -> Result<Identity, NodeError> {
    let (shared, settings) = (&core.0.shared, &core.0.shared.settings);
    let own = Identity {
        cluster_id: random(),
        shards: settings.shards.unwrap_or(core.shard_executors()),
    };
    let proposal = (settings.voters()[0] == settings.node_id).then_some(own);
    let record = |phase| {
        shared.data_dir.set_stamp(&Stamp {
            node_id: settings.node_id,
            voters: settings.voters(),
            phase,
        })
    };
    for round in 0u64.. {
        let phase = shared.phase();
        check_shards(phase, settings.shards)?;
        if let Phase::Formed(identity) = phase {
            tracing::info!(
                cluster_id = format!("{:016x}", identity.cluster_id),
                shards = identity.shards,
                "formed"
            );
            return Ok(identity);
        }
        let peers = peers::phases(core).await;
        match (phase, next(phase, &peers, proposal)) {
            (before, after) if before == after => {
                if round % 100 == 20 {
                    let away = settings.peers().zip(&peers).filter(|(_, phase)| phase.is_none());
                    let away: Vec<_> = away.map(|(peer, _)| peer.node_id).collect();
                    tracing::warn!(
                        ?away,
                        "waiting to form the cluster, which takes every node once"
                    );
                }
                glommio::timer::sleep(Duration::from_millis(50)).await;
                continue;
            }
            (Phase::Proposed(before), Phase::Formed(after)) if before == after => {
                found(core, after).await?;
                record(Phase::Formed(after))?;
                shared.set_phase(Phase::Formed(after));
            }
            // With no founded logs, each replica starts as a rejoiner.
            (_, after) => {
                shared.data_dir.clear()?;
                record(after)?;
                shared.set_phase(after);
            }
        }
    }
    unreachable!("the rounds never run out")
}

async fn found(core: &Core, identity: Identity) -> Result<(), NodeError> {
    core.0.shared.data_dir.clear()?;
    let shards = (0..identity.shards).map(|shard| GroupName::Shard(ShardId(shard)));
    for group in shards.chain([GroupName::Catalog]) {
        Replica::found(core.disk(group)?, &core.replica_options(group, identity.shards)).await?;
    }
    Ok(())
}

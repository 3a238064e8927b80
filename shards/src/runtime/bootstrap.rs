//! Takes a node from whatever its stamp says to bootstrapped.

use std::time::Duration;

use super::data_dir::DataDir;
use super::stamp::{Stamp, check_shards};
use super::{Core, GroupName, NodeError, peers, random};
use crate::model::bootstrap::{Identity, Phase, next};
use crate::model::{Level, ShardId};
use crate::replica::Replica;
use crate::runtime::Settings;

/// Checks that a directory is this node's, and returns its stamp.
pub(super) fn check_stamp(data_dir: &DataDir, settings: &Settings) -> Result<Stamp, NodeError> {
    let path = settings.data_dir.display();
    let Some((stamp, both_copies)) = data_dir.stamp()? else {
        return match data_dir.has_logs() {
            false => Ok(stamp(settings, Phase::Blank, Level::FIRST)),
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
    if stamp.level < Level::KNOWN && matches!(stamp.phase, Phase::Bootstrapped(_)) {
        tracing::warn!("{}", stamp.upgrade_notice());
    }
    Ok(stamp)
}

fn stamp(settings: &Settings, phase: Phase, level: Level) -> Stamp {
    Stamp { node_id: settings.node_id, voters: settings.voters(), phase, level }
}

/// A single node's stamp says nothing that its directories do not. The catalog raises its level.
fn restamp(data_dir: &DataDir, settings: &Settings) -> Result<Stamp, NodeError> {
    let exists = |shard: &u16| data_dir.group(GroupName::Shard(ShardId(*shard))).exists();
    let shards = (0..crate::model::MAX_SHARDS).rfind(exists).map_or(1, |last| last + 1);
    tracing::warn!(shards, "the stamp of data_dir is missing or corrupt; rebuilding it");
    let phase = Phase::Bootstrapped(Identity { cluster_id: random(), shards });
    let stamp = stamp(settings, phase, Level::FIRST);
    data_dir.set_stamp(&stamp)?;
    Ok(stamp)
}

pub(super) async fn run(core: &Core) -> Result<Identity, NodeError> {
    let (shared, settings) = (&core.0.shared, &core.0.shared.settings);
    let own = Identity {
        cluster_id: random(),
        shards: settings.shards.unwrap_or(core.shard_executors()),
    };
    let proposal = (settings.voters()[0] == settings.node_id).then_some(own);
    for round in 0u64.. {
        let phase = shared.stamp().phase;
        check_shards(phase, settings.shards)?;
        if let Phase::Bootstrapped(identity) = phase {
            tracing::info!(
                cluster_id = format!("{:016x}", identity.cluster_id),
                shards = identity.shards,
                "formed"
            );
            return Ok(identity);
        }
        let hellos = peers::inquire(core).await;
        let peers: Vec<_> = hellos.iter().map(|hello| Some(hello.as_ref()?.phase)).collect();
        // New data takes the highest level that all know, and a node that comes later its peers'.
        let bootstrapped =
            hellos.iter().flatten().filter(|hello| matches!(hello.phase, Phase::Bootstrapped(_)));
        let known =
            hellos.iter().flatten().map(|hello| hello.release.known).fold(Level::KNOWN, Level::min);
        let level = bootstrapped.map(|hello| hello.release.stamped).max().unwrap_or(known);
        let record = |phase| {
            let level = if matches!(phase, Phase::Bootstrapped(_)) { level } else { Level::FIRST };
            shared.change_stamp(|own| *own = stamp(settings, phase, level))
        };
        match (phase, next(phase, &peers, proposal)) {
            (before, after) if before == after => {
                if round % 600 == 20 {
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
            (Phase::Proposed(before), Phase::Bootstrapped(after)) if before == after => {
                create_logs(core, after).await?;
                record(Phase::Bootstrapped(after))?;
            }
            // It has no logs, so each replica has to rejoin.
            (_, after) => {
                shared.data_dir.clear()?;
                record(after)?;
            }
        }
    }
    unreachable!("the rounds never run out")
}

async fn create_logs(core: &Core, identity: Identity) -> Result<(), NodeError> {
    core.0.shared.data_dir.clear()?;
    let shards = (0..identity.shards).map(|shard| GroupName::Shard(ShardId(shard)));
    for group in shards.chain([GroupName::Catalog]) {
        Replica::create(core.disk(group)?, &core.replica_options(group, identity.shards)).await?;
    }
    Ok(())
}

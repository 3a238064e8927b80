//! Bootstraps a node: from the phase in its superblock, it forms or joins a cluster.

use std::time::Duration;

use super::core::Core;
use super::data_dir::DataDir;
use super::error::{NodeError, removed};
use super::member_list::JOIN_NOTICE;
use super::random::random;
use super::settings::Settings;
use super::superblock::check_shards;
use super::timer::sleep;
use super::{peers, raising};
use crate::FORMAT;
use crate::backup::new_cluster;
use crate::cluster::{Hello, Identity, Lineage, Phase, next};
use crate::model::{GroupName, ShardId};
use crate::replication::Replica;
use crate::stored::superblock::{NodeFate, Superblock};

const PAUSE: Duration = Duration::from_millis(50);

/// Checks that a directory is this node's, and returns its superblock.
pub(super) fn check_superblock(
    data_dir: &DataDir,
    settings: &Settings,
) -> Result<Superblock, NodeError> {
    let (path, is_forcing) = (settings.data_dir.display(), settings.force_new_cluster);
    let refuse = |problem: &str| Err(NodeError::Mismatch(format!("data_dir {path} {problem}")));
    let (mut superblock, both_copies) = match data_dir.superblock()? {
        _ if data_dir.is_restoring() => {
            return refuse("holds half of a restore; run `mortarmq backup restore` again");
        }
        Some(found) => found,
        None if !data_dir.has_logs() => (superblock(settings, Phase::Blank), true),
        None if settings.lacks_join() || is_forcing => {
            (rebuild_superblock(data_dir, settings)?, true)
        }
        None => {
            return refuse(
                "holds logs but no stamp, so they may be another node's; empty it, \
                 and this node fetches everything from its peers",
            );
        }
    };
    let before = superblock.clone();
    match (is_forcing, superblock.phase) {
        (false, _) => superblock.is_forced = false,
        (true, _) if superblock.is_forced => {
            tracing::warn!("--force-new-cluster has done its work, and is ignored; remove it")
        }
        (true, Phase::Bootstrapped(identity)) => {
            superblock.check_owner(&settings.data_dir, settings.node_id)?;
            superblock = forced(superblock, identity);
        }
        (true, _) => {
            return refuse(
                "is empty, so --force-new-cluster has nothing to keep; use the node that has the data",
            );
        }
    }
    let listed = settings.members.configured.voters();
    superblock.check(
        &settings.data_dir,
        settings.node_id,
        &listed,
        settings.cluster.is_some(),
        settings.shards,
    )?;
    // A node that has never voted has nothing for an earlier release to go on with.
    if !matches!(superblock.phase, Phase::Bootstrapped(_)) {
        superblock.format = FORMAT;
    }
    if (!both_copies || superblock != before) && !superblock.is_old() {
        data_dir.set_superblock(&superblock)?;
    }
    if settings.lacks_join() && superblock.member_count() > 1 {
        tracing::warn!("this node {JOIN_NOTICE}");
    }
    Ok(superblock)
}

fn superblock(settings: &Settings, phase: Phase) -> Superblock {
    Superblock::new(settings.node_id, settings.members.founders(), phase)
}

/// The superblock for `--force-new-cluster`. It is written before the logs are changed, so that the
/// old cluster never sees the changed logs.
fn forced(old: Superblock, identity: Identity) -> Superblock {
    let mut former_clusters = old.lineage.former_clusters;
    former_clusters.push(identity.cluster_id);
    let lineage = Lineage { members: None, former_clusters };
    let phase = Phase::Bootstrapped(Identity { cluster_id: random(), ..identity });
    let alone = Superblock::new(old.node_id, vec![old.node_id], phase);
    Superblock { lineage, is_forced: true, fate: Some(NodeFate::Forcing), ..alone }
}

async fn force(core: &Core, Identity { shards, .. }: Identity) -> Result<(), NodeError> {
    let mut disks = Vec::new();
    for group in groups(shards) {
        disks.push(core.disk(group)? as _);
    }
    new_cluster::force(disks, &core.replica_options(GroupName::Catalog, shards)).await?;
    tracing::warn!(
        "forced a new cluster of this node alone. Whatever only the others had is lost, acknowledged or not, and \
         its sequences are used again, so restart every client. Terms and epochs jump by {}. Wipe or fence the old \
         nodes now: a majority of them that cannot reach this one would still take writes",
        new_cluster::TERM_MARGIN
    );
    core.0.shared.change_superblock(|superblock| superblock.fate = None)
}

fn groups(shards: u16) -> impl Iterator<Item = GroupName> {
    (0..shards).map(|shard| GroupName::Shard(ShardId(shard))).chain([GroupName::Catalog])
}

/// A single node's superblock says nothing that its directories do not.
fn rebuild_superblock(data_dir: &DataDir, settings: &Settings) -> Result<Superblock, NodeError> {
    let exists = |shard: &u16| data_dir.group(GroupName::Shard(ShardId(*shard))).exists();
    let shards = (0..crate::model::MAX_SHARDS).rfind(exists).map_or(1, |last| last + 1);
    tracing::warn!(shards, "the stamp of data_dir is missing or corrupt; rebuilding it");
    let phase = Phase::Bootstrapped(Identity { shards, ..settings.new_identity() });
    let superblock = Superblock::new(settings.node_id, vec![settings.node_id], phase);
    data_dir.set_superblock(&superblock)?;
    Ok(superblock)
}

pub(super) async fn run(core: &Core) -> Result<Identity, NodeError> {
    let (shared, settings) = (&core.0.shared, &core.0.shared.settings);
    let proposal =
        (settings.members.founders()[0] == settings.node_id).then(|| settings.new_identity());
    for round in 0u64.. {
        let phase = shared.superblock().phase;
        check_shards(phase, shared.superblock().lineage.members.as_ref(), settings.shards)?;
        if let Phase::Bootstrapped(identity) = phase {
            raising::run(core).await?;
            shared.data_dir.sweep();
            if shared.superblock().fate == Some(NodeFate::Forcing) {
                force(core, identity).await?;
            }
            tracing::info!(
                cluster_id = format!("{:016x}", identity.cluster_id),
                shards = identity.shards,
                "formed"
            );
            return Ok(identity);
        }
        let (hellos, is_due) = (peers::inquire(core).await, round % 200 == 20);
        let listing = hellos.iter().flatten().filter(|hello| hello.lineage.members.is_some());
        let newest = listing
            .max_by_key(|hello| hello.lineage.members.as_ref().map(|members| members.revision));
        // A founder that has recorded the identity has never voted, so it starts with logs of its
        // own.
        let is_founder = newest.is_some_and(|hello| phase.identity() == hello.phase.identity());
        if (newest.is_some() && !is_founder) || !settings.join().is_empty() {
            if !join(core, newest, is_due)? {
                sleep(PAUSE).await;
            }
            continue;
        }
        let peers: Vec<_> = hellos.iter().map(|hello| Some(hello.as_ref()?.phase)).collect();
        let record =
            |phase| shared.change_superblock(|stored| *stored = superblock(settings, phase));
        match (phase, next(phase, &peers, proposal)) {
            (before, after) if before == after => {
                if is_due {
                    let others = settings
                        .members
                        .founders()
                        .into_iter()
                        .filter(|id| *id != settings.node_id);
                    let away: Vec<_> = others
                        .zip(&peers)
                        .filter(|(_, phase)| phase.is_none())
                        .map(|(id, _)| id)
                        .collect();
                    tracing::warn!(
                        ?away,
                        "waiting to form the cluster, which takes every node once"
                    );
                }
                sleep(PAUSE).await;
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

/// Joins a running cluster, once that lists this node as a member. Returns whether it has joined.
fn join(core: &Core, newest: Option<&Hello>, is_due: bool) -> Result<bool, NodeError> {
    let (shared, node_id) = (&core.0.shared, core.0.shared.settings.node_id);
    let listed = newest.and_then(|hello| Some((hello, hello.lineage.members.as_ref()?)));
    let waits = match listed {
        Some((_, members)) if members.removed.contains(&node_id) => {
            return Err(removed(node_id));
        }
        Some((hello, members)) if members.nodes.contains_key(&node_id) => {
            let (phase, lineage) = (hello.phase, hello.lineage.clone());
            let superblock =
                Superblock { lineage, ..Superblock::new(node_id, members.voters(), phase) };
            check_shards(phase, Some(members), shared.settings.shards)?;
            // It has no logs, so each replica has to rejoin.
            shared.data_dir.clear()?;
            return shared.change_superblock(|stored| *stored = superblock).map(|()| true);
        }
        Some(_) => format!(
            "the cluster to admit it; run `mortarmq cluster add {node_id} --peer HOST:PORT --client HOST:PORT`"
        ),
        None => format!("a member to answer at one of {:?}", shared.settings.join()),
    };
    if is_due {
        tracing::warn!("this node waits for {waits}");
    }
    Ok(false)
}

async fn create_logs(core: &Core, identity: Identity) -> Result<(), NodeError> {
    core.0.shared.data_dir.clear()?;
    for group in groups(identity.shards) {
        Replica::create(core.disk(group)?, &core.replica_options(group, identity.shards)).await?;
    }
    Ok(())
}

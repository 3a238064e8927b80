//! Bootstraps a node: from the phase in its superblock, it forms or joins a cluster.

use std::time::Duration;

use super::core::Core;
use super::data_dir::DataDir;
use super::error::{NodeError, removed};
use super::lifecycle::replica_options;
use super::member_list::JOIN_NOTICE;
use super::random::random;
use super::settings::NodeSettings;
use super::timer::sleep;
use super::{peers, raising};
use crate::FORMAT;
use crate::backup::new_cluster;
use crate::cluster::{Hello, Identity, Lineage, Members, Phase, next};
use crate::model::{GroupName, MAX_SHARDS, ShardId};
use crate::replication::create_log;
use crate::stored::superblock::{NodeFate, Superblock};

const PAUSE: Duration = Duration::from_millis(50);

/// Checks that a directory is this node's, and returns its superblock.
pub(super) fn check_superblock(
    data_dir: &DataDir,
    settings: &NodeSettings,
) -> Result<Superblock, NodeError> {
    let (path, is_forcing) = (data_dir.path.display(), settings.force_new_cluster);
    let refuse = |problem: &str| Err(NodeError::Mismatch(format!("data_dir {path} {problem}")));
    let (mut superblock, both_copies) = match Superblock::read(&data_dir.path)? {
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
            superblock.check_owner(&data_dir.path, settings.node_id)?;
            superblock = forced(superblock, identity);
        }
        (true, _) => {
            return refuse(
                "is empty, so --force-new-cluster has nothing to keep; use the node that has the data",
            );
        }
    }
    let (listed, takes_peers) = (settings.members.configured.voters(), settings.peering.is_some());
    superblock.check(&data_dir.path, settings.node_id, &listed, takes_peers, settings.shards)?;
    // A node that has never voted has nothing for an earlier release to go on with.
    if !superblock.is_formed() {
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

fn superblock(settings: &NodeSettings, phase: Phase) -> Superblock {
    Superblock::new(settings.node_id, settings.members.founders.voters(), phase)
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

async fn force(core: &Core, shards: u16) -> Result<(), NodeError> {
    let disks =
        GroupName::all(shards).map(|group| Ok((group, core.shared.data_dir.disk(group)? as _)));
    let disks = disks.collect::<Result<_, NodeError>>()?;
    new_cluster::force(disks, &replica_options(core, GroupName::Catalog, shards)).await?;
    tracing::warn!(
        "forced a new cluster of this node alone. Whatever only the others had is lost, acknowledged or not, and \
         its sequences are used again, so restart every client. Terms and epochs jump by {}. Wipe or fence the old \
         nodes now: a majority of them that cannot reach this one would still take writes",
        new_cluster::TERM_MARGIN
    );
    core.shared.change_superblock(|superblock| superblock.fate = None)
}

/// A single node's superblock says nothing that its directories do not.
fn rebuild_superblock(
    data_dir: &DataDir,
    settings: &NodeSettings,
) -> Result<Superblock, NodeError> {
    let exists = |shard: &u16| data_dir.group(GroupName::Shard(ShardId(*shard))).exists();
    let shards = (0..MAX_SHARDS).rfind(exists).map_or(1, |last| last + 1);
    tracing::warn!(shards, "the stamp of data_dir is missing or corrupt; rebuilding it");
    let phase = Phase::Bootstrapped(Identity { shards, ..settings.new_identity() });
    let superblock = Superblock::new(settings.node_id, vec![settings.node_id], phase);
    data_dir.set_superblock(&superblock)?;
    Ok(superblock)
}

/// Returns once the node's logs may be opened.
pub(super) async fn run(core: &Core) -> Result<Identity, NodeError> {
    let identity @ Identity { cluster_id, shards, .. } = form_or_join(core).await?;
    raising::run(core).await?;
    core.shared.data_dir.sweep();
    if core.shared.superblock().fate == Some(NodeFate::Forcing) {
        force(core, shards).await?;
    }
    tracing::info!(cluster_id = format!("{cluster_id:016x}"), shards, "formed");
    Ok(identity)
}

async fn form_or_join(core: &Core) -> Result<Identity, NodeError> {
    let (shared, settings) = (&core.shared, &core.shared.settings);
    let mut others = settings.members.founders.voters();
    let proposal = (others[0] == settings.node_id).then(|| settings.new_identity());
    others.retain(|id| *id != settings.node_id);
    for round in 0u64.. {
        let phase = shared.superblock().phase;
        shared.superblock().check_shards(settings.shards)?;
        if let Phase::Bootstrapped(identity) = phase {
            return Ok(identity);
        }
        let (hellos, is_due) = (peers::inquire(core).await, round % 200 == 20);
        let lists = hellos
            .iter()
            .flatten()
            .filter_map(|hello| Some((hello, hello.lineage.members.as_ref()?)));
        let newest = lists.max_by_key(|(_, members)| members.revision);
        // A founder that has recorded the identity has never voted, so it starts with logs of its
        // own.
        let is_stranger =
            newest.is_some_and(|(hello, _)| phase.identity() != hello.phase.identity());
        if is_stranger || !settings.join().is_empty() {
            try_to_join(core, newest, is_due).await?;
            continue;
        }
        let peers: Vec<_> = hellos.iter().map(|hello| Some(hello.as_ref()?.phase)).collect();
        let next_phase = next(phase, &peers, proposal);
        if next_phase == phase {
            if is_due {
                let away = others.iter().zip(&peers).filter(|(_, phase)| phase.is_none());
                let away: Vec<_> = away.map(|(id, _)| id).collect();
                tracing::warn!(?away, "waiting to form the cluster, which takes every node once");
            }
            sleep(PAUSE).await;
            continue;
        }
        shared.data_dir.clear()?;
        // Only a node that had recorded this identity makes logs. Any other's replicas must rejoin.
        if let Phase::Bootstrapped(identity) = next_phase
            && phase == Phase::Proposed(identity)
        {
            for group in GroupName::all(identity.shards) {
                let options = replica_options(core, group, identity.shards);
                create_log(shared.data_dir.disk(group)?, &options).await?;
            }
        }
        shared.change_superblock(|stored| *stored = superblock(settings, next_phase))?;
    }
    unreachable!("the rounds never run out")
}

/// Joins a running cluster if that lists this node as a member, and otherwise pauses.
async fn try_to_join(
    core: &Core,
    newest: Option<(&Hello, &Members)>,
    is_due: bool,
) -> Result<(), NodeError> {
    let (shared, node_id) = (&core.shared, core.shared.settings.node_id);
    let waits = match newest {
        Some((_, members)) if members.removed.contains(&node_id) => return Err(removed(node_id)),
        Some((hello, members)) if members.nodes.contains_key(&node_id) => {
            let mut superblock = Superblock::new(node_id, members.voters(), hello.phase);
            superblock.lineage = hello.lineage.clone();
            superblock.check_shards(shared.settings.shards)?;
            // It has no logs, so each replica has to rejoin.
            shared.data_dir.clear()?;
            return shared.change_superblock(|stored| *stored = superblock);
        }
        Some(_) => format!(
            "the cluster to admit it; run `mortarmq cluster add {node_id} --peer HOST:PORT --client HOST:PORT`"
        ),
        None => format!("a member to answer at one of {:?}", shared.settings.join()),
    };
    if is_due {
        tracing::warn!("this node waits for {waits}");
    }
    sleep(PAUSE).await;
    Ok(())
}

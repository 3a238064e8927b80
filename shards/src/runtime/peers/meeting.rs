//! Acts on an authenticated peer's hello: a newer member list, or another cluster that claims or
//! replaces this node.

use crate::cluster::{Health, Hello, MemberPhase, Members, Phase};
use crate::messages::ControllerMessage;
use crate::runtime::core::{Core, ExecutorControl, Parcel};
use crate::runtime::error::{NodeError, removed};
use crate::runtime::member_list::JOIN_NOTICE;
use crate::runtime::superblock::superseded;
use crate::stored::superblock::NodeFate;

pub(super) fn learn(core: &Core, theirs: &Hello) {
    let (shared, superblock) = (&core.shared, core.shared.superblock());
    let (Phase::Bootstrapped(ours), Phase::Bootstrapped(other)) = (superblock.phase, theirs.phase)
    else {
        return;
    };
    let (by, members) = (other.cluster_id, theirs.lineage.members.as_ref());
    if ours.cluster_id == by {
        if let Some(members) = members {
            learn_members(core, members);
        }
        return;
    }
    let record = |fate| shared.change_superblock(|superblock| superblock.fate = Some(fate));
    // Only a call that is meant for this node claims it, and not one from the cluster that it was
    // forced out of.
    let is_claimed = theirs.to == superblock.node_id
        && members.is_some_and(|members| members.nodes.contains_key(&superblock.node_id))
        && superblock.member_count() == 1
        && !superblock.lineage.former_clusters.contains(&by);
    if theirs.lineage.former_clusters.contains(&ours.cluster_id) {
        shared.fail(record(NodeFate::Superseded(by)).err().unwrap_or(superseded(by)));
    } else if is_claimed && !shared.settings.join().is_empty() {
        shared.fail(NodeError::Mismatch(format!(
            "data_dir holds another cluster's data than that of {by:016x}, which has this node as a member; \
             give it an empty data_dir"
        )));
    } else if is_claimed && superblock.fate.is_none() {
        record(NodeFate::Claimed(by)).unwrap_or_else(|error| shared.fail(error));
        stop_writes(core, by);
    }
}

/// Makes a node that bootstrapped alone refuse publishes. Its consumers can still take what it has.
pub fn stop_writes(core: &Core, by: u64) {
    tracing::error!(
        "another cluster, {by:016x}, has this node as a member, so it takes no more writes. Consume what it \
         holds, stop it, empty data_dir, and start it with `join`; or keep it apart with --force-new-cluster"
    );
    core.tell_controller(ControllerMessage::Claimed);
}

/// Adopts a member list from the catalog or from a peer, if it is newer than the superblock's.
pub fn learn_members(core: &Core, members: &Members) {
    let (shared, node_id) = (&core.shared, core.shared.settings.node_id);
    let before = shared.members();
    if members.revision <= before.revision {
        return;
    }
    let members = &*members.completed(before.shards);
    let recorded = shared.change_superblock(|superblock| {
        if members.revision > superblock.revision() {
            superblock.take_members(members);
        }
    });
    if let Err(error) = recorded {
        return shared.fail(error);
    }
    let phases: Vec<_> = members.nodes.iter().map(|(id, node)| (id, node.phase)).collect();
    if phases.iter().copied().ne(before.nodes.iter().map(|(id, node)| (id, node.phase))) {
        tracing::info!(revision = members.revision, ?phases, "the members have changed");
    }
    if shared.settings.lacks_join() && members.nodes.len() > before.nodes.len() {
        tracing::warn!("this node {JOIN_NOTICE}");
    }
    core.broadcast(|| Parcel::Control(ExecutorControl::Dial));
    core.tell_controller(ControllerMessage::Members(members.clone().into()));
    // If it was removed before, it is stopping already, and a peer has told it of a later change.
    if !members.removed.contains(&node_id) || before.removed.contains(&node_id) {
        return;
    }
    if before.phase(node_id) == Some(MemberPhase::Leaving) && core.health() != Health::STARTING {
        tracing::warn!("{}", removed(node_id));
        shared.request_stop();
    } else {
        shared.fail(removed(node_id));
    }
}

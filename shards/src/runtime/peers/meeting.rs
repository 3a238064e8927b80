//! Acts on an authenticated peer's hello: a newer member list, or another cluster that claims or
//! replaces this node.

use crate::cluster::{Hello, Phase};
use crate::messages::ControllerMessage;
use crate::runtime::core::Core;
use crate::runtime::error::NodeError;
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
            core.learn_members(members);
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

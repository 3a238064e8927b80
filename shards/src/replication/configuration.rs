//! Makes a Raft group's voters and learners follow the cluster's members.
//!
//! Each change is an entry that holds the whole configuration, and takes effect when it is applied.
//! The leader then commits one more entry. That puts the change's commit on a majority's disks, so
//! that no restart waits for a node that has since gone.

use bytes::Bytes;

use super::followers::Followers;
use super::node::RaftNode;
use super::voters::GroupStatus;

#[derive(Default)]
pub(super) struct Reconfiguration {
    /// The last entry that it proposed.
    proposed_at: u64,
    /// A change is applied, and the entry that completes it is yet to be proposed.
    is_incomplete: bool,
    /// Set at each tick, so that a busy leader does not look for a change at every poll.
    is_due: bool,
}

impl Reconfiguration {
    pub fn tick(&mut self) {
        self.is_due = true;
    }

    pub fn leadership_changed(&mut self) {
        (self.proposed_at, self.is_incomplete) = (0, false);
    }

    pub fn applied(&mut self, node: &RaftNode) {
        if node.is_leader() {
            tracing::debug!(log = node.path(), "changed to {:?}", node.configuration);
            self.is_incomplete = true;
        }
    }

    pub fn status(&self, node: &RaftNode, followers: &Followers) -> Option<GroupStatus> {
        node.leading().filter(|_| !self.is_incomplete && self.proposed_at <= node.applied())?;
        let is_in_sync =
            |id: &u64| *id == node.options.node_id || followers.is_in_sync(*id, node.now);
        let in_sync = node.configuration.all().filter(is_in_sync).collect();
        Some(GroupStatus { configuration: node.configuration.clone(), in_sync })
    }

    /// Proposes the next change, or the empty entry that completes one.
    pub fn advance(&mut self, node: &mut RaftNode, followers: &Followers) {
        if !node.takes_proposals() {
            return;
        }
        if std::mem::take(&mut self.is_incomplete) {
            self.proposed_at = node.propose(Bytes::new());
        } else if std::mem::take(&mut self.is_due)
            && !node.raw.raft.has_pending_conf()
            && let Some(status) = self.status(node, followers)
            && let Some(next) = status.next(&node.options.members, node.options.node_id)
        {
            self.proposed_at = node.propose(next.payload());
        }
    }
}

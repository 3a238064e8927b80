//! Whether a shard can commit, and if not, which error says why.

use crate::cluster::{Reason, Tier};
use crate::model::RequestError;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum LeaderPhase {
    #[default]
    NotLeading,
    /// Its replica leads, and the record that opens its leader epoch is not committed yet.
    Opening,
    Serving,
}

/// The shard's role in its own Raft group, together with its tier.
#[derive(Debug, Default)]
pub struct Leadership {
    phase: LeaderPhase,
    pub tier: Tier,
    /// The node whose disk is full, if the tier says that one is.
    pub full_node: u64,
    pub stands_in: bool,
    /// Whether the shard has used up its share of the disk.
    pub at_watermark: bool,
}

impl Leadership {
    pub fn lead(&mut self) {
        assert_eq!(self.phase, LeaderPhase::NotLeading, "a shard steps down before it leads again");
        self.phase = LeaderPhase::Opening;
    }

    /// A leader epoch has been committed. Says whether that makes the shard start to serve.
    pub fn leader_epoch_committed(&mut self) -> bool {
        let opens = self.phase == LeaderPhase::Opening;
        if opens {
            self.phase = LeaderPhase::Serving;
        }
        opens
    }

    pub fn step_down(&mut self) {
        self.phase = LeaderPhase::NotLeading;
    }

    /// Whether its replica leads, though it may not serve yet.
    pub fn leads(&self) -> bool {
        self.phase != LeaderPhase::NotLeading
    }

    pub fn is_serving(&self) -> bool {
        self.phase == LeaderPhase::Serving
    }

    /// Whether another node delivers its messages.
    pub fn is_on_follower(&self) -> bool {
        !self.leads() && !self.stands_in
    }

    /// Why nothing can be committed now, if so.
    pub fn commit_error(&self) -> Option<RequestError> {
        (!self.is_serving()).then_some(RequestError::ReadOnly)
    }

    /// Why publishes are refused now, if so.
    pub fn write_error(&self) -> Option<RequestError> {
        self.commit_error().or(match self.tier {
            Tier::ReadOnly(Reason::StorageFull) => Some(RequestError::StorageFull(self.full_node)),
            Tier::ReadOnly(_) => Some(RequestError::ReadOnly),
            Tier::Healthy | Tier::Soft => None,
        })
    }

    /// Whether publishes wait: the disk is at its watermark, but space may yet be reclaimed.
    pub fn pauses_publishes(&self) -> bool {
        self.at_watermark && self.write_error().is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shard::fixtures::serving;

    #[test]
    fn a_leader_serves_only_from_the_commit_of_its_own_leader_epoch() {
        let mut leadership = Leadership { tier: Tier::Healthy, ..Leadership::default() };
        assert!(!leadership.leader_epoch_committed(), "another leader's epoch");
        leadership.lead();
        assert_eq!(leadership.commit_error(), Some(RequestError::ReadOnly));
        assert!(leadership.leader_epoch_committed());
        assert_eq!(leadership.write_error(), None);
        assert!(!leadership.leader_epoch_committed(), "a later epoch of the same term");
    }

    #[test]
    fn a_full_disk_refuses_publishes_and_still_commits_acks() {
        for (tier, commit, write, pauses) in [
            (Tier::Healthy, None, None, true),
            (Tier::ReadOnly(Reason::StorageFull), None, Some(RequestError::StorageFull(0)), false),
        ] {
            let mut leadership = serving();
            leadership.tier = tier;
            leadership.at_watermark = true;
            let got = (
                leadership.commit_error(),
                leadership.write_error(),
                leadership.pauses_publishes(),
            );
            assert_eq!(got, (commit, write, pauses), "{tier:?}");
        }
    }
}

//! Whether a shard can commit, and if not, which error says why.

use crate::model::{Health, Reason, RequestError, Role, Tier};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    NotLeading,
    /// Its replica leads, and the record that opens its leader epoch is not committed yet.
    Opening,
    Serving,
}

/// The shard's role in its own Raft group, together with the health of its node.
#[derive(Debug)]
pub struct Leadership {
    phase: Phase,
    health: Health,
    at_watermark: bool,
}

impl Default for Leadership {
    fn default() -> Self {
        Self { phase: Phase::NotLeading, health: Health::STARTING, at_watermark: false }
    }
}

impl Leadership {
    pub fn set_health(&mut self, health: Health) {
        self.health = health;
    }

    /// Says whether the shard has used up its share of the disk.
    pub fn set_at_watermark(&mut self, at_watermark: bool) {
        self.at_watermark = at_watermark;
    }

    pub fn lead(&mut self) {
        assert_eq!(self.phase, Phase::NotLeading, "a shard steps down before it leads again");
        self.phase = Phase::Opening;
    }

    /// A leader epoch has been committed. Says whether that makes the shard start to serve.
    pub fn leader_epoch_committed(&mut self) -> bool {
        let opens = self.phase == Phase::Opening;
        if opens {
            self.phase = Phase::Serving;
        }
        opens
    }

    pub fn step_down(&mut self) {
        self.phase = Phase::NotLeading;
    }

    /// Whether its replica leads, though it may not serve yet.
    pub fn leads(&self) -> bool {
        self.phase != Phase::NotLeading
    }

    pub fn is_serving(&self) -> bool {
        self.phase == Phase::Serving
    }

    /// Whether another node delivers its messages.
    pub fn is_on_follower(&self) -> bool {
        if self.health.is_spread() { !self.leads() } else { self.health.role == Role::Follower }
    }

    pub fn is_spread(&self) -> bool {
        self.health.is_spread()
    }

    pub fn is_at_watermark(&self) -> bool {
        self.at_watermark
    }

    /// Why nothing can be committed now, if so.
    pub fn commit_error(&self) -> Option<RequestError> {
        let redirection = self.health.redirection().map(RequestError::NotLeader);
        redirection.or((!self.is_serving()).then_some(RequestError::ReadOnly))
    }

    /// Why publishes are refused now, if so.
    pub fn write_error(&self) -> Option<RequestError> {
        self.commit_error().or(match self.health.tier {
            Tier::ReadOnly(Reason::StorageFull) => Some(RequestError::StorageFull),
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
    use crate::shard::fixtures::{FOLLOWER, LEADER, serving};

    #[test]
    fn a_leader_serves_only_from_the_commit_of_its_own_leader_epoch() {
        let mut leadership = Leadership::default();
        leadership.set_health(LEADER);
        assert!(!leadership.leader_epoch_committed(), "another leader's epoch");
        leadership.lead();
        assert_eq!(leadership.commit_error(), Some(RequestError::ReadOnly));
        assert!(leadership.leader_epoch_committed());
        assert_eq!(leadership.write_error(), None);
        assert!(!leadership.leader_epoch_committed(), "a later epoch of the same term");
    }

    #[test]
    fn a_full_disk_refuses_publishes_and_still_commits_acks() {
        let full = Health { tier: Tier::ReadOnly(Reason::StorageFull), ..LEADER };
        let elsewhere = Some(RequestError::NotLeader(2));
        for (health, commit, write, pauses) in [
            (LEADER, None, None, true),
            (full, None, Some(RequestError::StorageFull), false),
            (FOLLOWER, elsewhere, elsewhere, false),
        ] {
            let mut leadership = serving();
            leadership.set_health(health);
            leadership.set_at_watermark(true);
            let got = (
                leadership.commit_error(),
                leadership.write_error(),
                leadership.pauses_publishes(),
            );
            assert_eq!(got, (commit, write, pauses), "{health:?}");
        }
    }
}

//! Decides when a replica stands for election or hands over. Raft still decides who may win.

use raft::StateRole;

use super::Replica;
use crate::model::ElectionPolicy;

/// How long a leader may be silent, or without a majority, before it is given up.
pub(super) const ELECTION_TICKS: usize = 12;
pub(super) const HEARTBEAT_TICKS: usize = 3;

impl Replica {
    /// Changes what it does about leadership.
    pub fn set_election_policy(&mut self, election_policy: ElectionPolicy) {
        if std::mem::replace(&mut self.election_policy, election_policy) != election_policy {
            self.tried_successors.clear();
            self.pursue_election_policy();
        }
    }

    /// The follower that is best placed to take over, if it leads and one is in sync.
    pub fn successor(&self) -> Option<u64> {
        self.in_sync().max_by_key(|id| self.matched(*id))
    }

    fn in_sync(&self) -> impl Iterator<Item = u64> {
        self.followers.keys().copied().filter(|id| self.is_in_sync(*id))
    }

    /// Whom to hand over to next. A follower can be in sync and yet unwilling, so they take turns.
    fn next_successor(&mut self) -> Option<u64> {
        if self.node.raft.lead_transferee.is_some() {
            return None;
        }
        let untried = self.in_sync().filter(|id| !self.tried_successors.contains(id));
        let next = untried.max_by_key(|id| self.matched(*id));
        match next {
            Some(next) => self.tried_successors.push(next),
            None => self.tried_successors.clear(),
        }
        next
    }

    pub(super) fn campaign(&mut self) {
        self.node.campaign().expect("a voter may always stand");
    }

    pub(super) fn may_stand(&self) -> bool {
        self.rejoin.is_none()
            && self.mending.is_none()
            && self.election_policy != ElectionPolicy::Abstain
    }

    pub(super) fn tick_election(&mut self) {
        if self.node.raft.state == StateRole::Leader || self.may_stand() {
            self.node.tick();
        } else {
            // The leader's lease must still run out, or this node would never vote for another.
            let raft = &mut self.node.raft;
            raft.election_elapsed += 1;
            if raft.election_elapsed > ELECTION_TICKS {
                raft.leader_id = raft::INVALID_ID;
            }
        }
        if self.ticks.is_multiple_of(2) {
            self.pursue_election_policy();
        }
    }

    fn pursue_election_policy(&mut self) {
        let raft = &self.node.raft;
        let successor = match (self.election_policy, raft.state) {
            _ if self.transfers.is_installing() => None,
            (ElectionPolicy::Favour(successor), StateRole::Leader) => Some(successor),
            (ElectionPolicy::Abstain, StateRole::Leader) => self.next_successor(),
            (ElectionPolicy::Lead, StateRole::Follower | StateRole::PreCandidate) => {
                // A pre-vote deposes nobody, so it is safe to ask again and again.
                let silent = self.leader().is_none() || raft.election_elapsed >= ELECTION_TICKS / 2;
                if silent && self.may_stand() {
                    self.campaign();
                }
                None
            }
            _ => None,
        };
        let ready =
            |successor: &u64| self.followers.get(successor).is_some_and(|f| f.is_in_sync(self.now));
        if let Some(successor) = successor.filter(ready) {
            self.node.transfer_leader(successor);
        }
    }
}

//! Decides when a replica stands for election or hands over. Raft still decides who may win.

use raft::StateRole;

use super::Replica;
use crate::model::{ElectionPolicy, MemberPhase};

/// How long a leader may be silent, or without a majority, before it loses leadership.
pub(super) const ELECTION_TICKS: usize = 12;
pub(super) const HEARTBEAT_TICKS: usize = 3;

impl Replica {
    /// Sets whether this replica seeks, avoids or hands over leadership.
    pub fn set_election_policy(&mut self, election_policy: ElectionPolicy) {
        if std::mem::replace(&mut self.election_policy, election_policy) != election_policy {
            self.tried_successors.clear();
            self.pursue_election_policy();
        }
    }

    /// The follower that is best placed to take over, if it leads and one is in sync.
    pub fn successor(&self) -> Option<u64> {
        self.successors().next()
    }

    /// The voters that are in sync, the best first. One that is leaving comes last.
    pub fn successors(&self) -> impl Iterator<Item = u64> + use<> {
        let all =
            self.followers.keys().copied().filter(|id| self.is_voter(*id) && self.is_in_sync(*id));
        let mut all: Vec<_> = all.collect();
        all.sort_by_key(|id| {
            (self.options.members.phase(*id) == Some(MemberPhase::Active), self.matched(*id))
        });
        all.into_iter().rev()
    }

    /// Whom to hand over to next. A follower can be in sync and yet unwilling, so they take turns.
    fn next_successor(&mut self) -> Option<u64> {
        if self.node.raft.lead_transferee.is_some() {
            return None;
        }
        let next = self.successors().find(|id| !self.tried_successors.contains(id));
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
        // A sole voter would win at once, and raft-rs requires a new leader's entries to be on
        // disk.
        let log = &self.node.raft.raft_log;
        self.is_voter(self.options.node_id)
            && (self.configuration.voters.len() > 1 || log.persisted == log.last_index())
            && self.rejoin.is_none()
            && self.log_repair.is_none()
            && self.election_policy != ElectionPolicy::Abstain
    }

    /// This node's position among the voters, which sets its election timeout. Fixed, distinct
    /// timeouts avoid split votes, and let a simulator seed replay exactly.
    pub(super) fn rank(&self) -> usize {
        self.configuration.voters.range(..self.options.node_id).count()
    }

    pub(super) fn tick_election(&mut self) {
        let timeout = if self.configuration.voters.len() == 1 {
            0
        } else {
            ELECTION_TICKS + 1 + 2 * self.rank()
        };
        let (may_stand, raft) = (self.may_stand(), &mut self.node.raft);
        if raft.state == StateRole::Leader {
            raft.tick();
        } else {
            raft.election_elapsed += 1;
            if may_stand && raft.election_elapsed >= timeout {
                raft.election_elapsed = 0;
                self.campaign();
            } else if !may_stand && raft.election_elapsed > ELECTION_TICKS {
                // The leader's lease must still run out, or this node would never vote for another.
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
        let ready = |successor: &u64| self.is_voter(*successor) && self.is_in_sync(*successor);
        if let Some(successor) = successor.filter(ready) {
            self.node.transfer_leader(successor);
        }
    }
}

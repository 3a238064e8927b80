//! Decides when a replica stands for election or hands over. Raft still decides who may win.

use raft::StateRole;
use serde::{Deserialize, Serialize};

use super::followers::Followers;
use super::node::{ELECTION_TICKS, RaftNode};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum ElectionPolicy {
    /// Campaign when the leader falls silent.
    #[default]
    Any,
    /// Campaign as soon as there is no leader.
    Lead,
    /// Hand over to this node. Campaign only because that node may be too far behind to win.
    Favour(u64),
    /// Hand over to the most up-to-date follower, and never campaign.
    Abstain,
}

/// Its methods are told whether the replica `has_vote`. It has none while it rejoins or repairs its
/// log.
pub(super) struct Election {
    pub policy: ElectionPolicy,
    /// The followers that it has asked to take over.
    tried_successors: Vec<u64>,
}

impl Election {
    pub fn new(policy: ElectionPolicy) -> Self {
        Self { policy, tried_successors: Vec::new() }
    }

    pub fn may_stand(&self, node: &RaftNode, has_vote: bool) -> bool {
        // A sole voter would win at once, and raft-rs requires a new leader's entries to be on
        // disk.
        let log = &node.raw.raft.raft_log;
        node.is_voter(node.options.node_id)
            && (node.configuration.voters.len() > 1 || log.persisted == log.last_index())
            && has_vote
            && self.policy != ElectionPolicy::Abstain
    }

    pub fn campaign(&self, node: &mut RaftNode, has_vote: bool) {
        if self.may_stand(node, has_vote) {
            node.raw.campaign().expect("a voter may always stand");
        }
    }

    pub fn tick(&mut self, node: &mut RaftNode, followers: &Followers, has_vote: bool) {
        // Fixed timeouts, distinct by each voter's position, avoid split votes and let a simulator
        // seed replay exactly.
        let voters = &node.configuration.voters;
        let rank = voters.range(..node.options.node_id).count();
        let timeout = if voters.len() == 1 { 0 } else { ELECTION_TICKS + 1 + 2 * rank };
        let (may_stand, raft) = (self.may_stand(node, has_vote), &mut node.raw.raft);
        if raft.state == StateRole::Leader {
            raft.tick();
        } else {
            raft.election_elapsed += 1;
            if may_stand && raft.election_elapsed >= timeout {
                raft.election_elapsed = 0;
                self.campaign(node, has_vote);
            } else if !may_stand && raft.election_elapsed > ELECTION_TICKS {
                // The leader's lease must still run out, or this node would never vote for another.
                raft.leader_id = raft::INVALID_ID;
            }
        }
        if node.ticks.is_multiple_of(2) {
            self.pursue_policy(node, followers, has_vote);
        }
    }

    pub fn pursue_policy(&mut self, node: &mut RaftNode, followers: &Followers, has_vote: bool) {
        let successor = match (self.policy, node.raw.raft.state) {
            (ElectionPolicy::Favour(successor), StateRole::Leader) => Some(successor),
            (ElectionPolicy::Abstain, StateRole::Leader) => self.next_successor(node, followers),
            (ElectionPolicy::Lead, StateRole::Follower | StateRole::PreCandidate) => {
                // A pre-vote deposes nobody, so it is safe to ask again and again.
                if node.leader().is_none() || node.raw.raft.election_elapsed >= ELECTION_TICKS / 2 {
                    self.campaign(node, has_vote);
                }
                None
            }
            _ => None,
        };
        let is_ready = |id: &u64| node.is_voter(*id) && followers.is_in_sync(*id, node.now);
        if let Some(successor) = successor.filter(is_ready) {
            node.raw.transfer_leader(successor);
        }
    }

    /// Whom to hand over to next. A follower can be in sync and yet unwilling, so they take turns.
    fn next_successor(&mut self, node: &RaftNode, followers: &Followers) -> Option<u64> {
        if node.raw.raft.lead_transferee.is_some() {
            return None;
        }
        let next = followers.successors(node).find(|id| !self.tried_successors.contains(id));
        match next {
            Some(next) => self.tried_successors.push(next),
            None => self.tried_successors.clear(),
        }
        next
    }
}

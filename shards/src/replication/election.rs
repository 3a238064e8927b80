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
#[derive(Default)]
pub(super) struct Election {
    pub policy: ElectionPolicy,
    /// The followers that it has asked to take over.
    tried_successors: Vec<u64>,
    /// The last term in which a leader asked it to take over.
    pub asked_in: Option<u64>,
    unlinked: Option<UnlinkedLeader>,
}

/// A leader whose link was closed. It has probably died, so nobody waits for a whole timeout.
#[derive(Clone, Copy)]
struct UnlinkedLeader {
    node_id: u64,
    term: u64,
    until_tick: u64,
}

impl Election {
    /// The link to a peer is closed. If that leads, this node is free to vote for another, and soon
    /// asks for votes. That deposes nobody, unless a majority has lost the leader too.
    pub fn link_closed(&mut self, peer: u64, node: &mut RaftNode) {
        if node.leader() == Some(peer) {
            let (term, until_tick) = (node.term(), node.ticks + ELECTION_TICKS as u64);
            self.unlinked = Some(UnlinkedLeader { node_id: peer, term, until_tick });
            (node.raw.raft.leader_id, node.raw.raft.election_elapsed) = (raft::INVALID_ID, 0);
        }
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

    pub fn tick(&mut self, node: &mut RaftNode, has_vote: bool) {
        // Fixed timeouts, distinct by each voter's position, avoid split votes and let a simulator
        // seed replay exactly.
        self.unlinked.take_if(|old| {
            node.leader().is_some() || node.term() != old.term || node.ticks > old.until_tick
        });
        let (voters, dead) = (&node.configuration.voters, self.unlinked.map(|old| old.node_id));
        let rank = voters.range(..node.options.node_id).filter(|id| Some(**id) != dead).count();
        let patience = if dead.is_some() { 0 } else { ELECTION_TICKS };
        let timeout = if voters.len() == 1 { 0 } else { patience + 1 + 2 * rank };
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
            self.seek_lead(node, has_vote);
        }
    }

    /// Campaigns if it is meant to lead, and nobody else seems to.
    pub fn seek_lead(&self, node: &mut RaftNode, has_vote: bool) {
        let raft = &node.raw.raft;
        // A pre-vote deposes nobody, so it is safe to ask again and again.
        if self.policy == ElectionPolicy::Lead
            && matches!(raft.state, StateRole::Follower | StateRole::PreCandidate)
            && (node.leader().is_none() || raft.election_elapsed >= ELECTION_TICKS / 2)
        {
            self.campaign(node, has_vote);
        }
    }

    /// Whom it should hand over to now, if it leads.
    pub fn successor(&self, node: &RaftNode, followers: &Followers) -> Option<u64> {
        match self.policy {
            ElectionPolicy::Any | ElectionPolicy::Lead => None,
            ElectionPolicy::Favour(favourite) => {
                followers.successors(node).find(|id| *id == favourite)
            }
            // A follower can be in sync and yet unwilling, so they take turns.
            ElectionPolicy::Abstain => followers
                .successors(node)
                .min_by_key(|id| self.tried_successors.iter().position(|tried| tried == id)),
        }
    }

    pub fn hand_over(&mut self, successor: u64, node: &mut RaftNode) {
        self.tried_successors.retain(|tried| *tried != successor);
        self.tried_successors.push(successor);
        node.raw.transfer_leader(successor);
    }

    pub fn set_policy(&mut self, policy: ElectionPolicy) {
        self.policy = policy;
        self.tried_successors.clear();
    }
}

//! Steers who leads. Raft decides who may.

use raft::StateRole;

use super::Replica;

/// How long a leader may be silent, or without a majority, before it is given up.
pub(super) const ELECTION_TICKS: usize = 12;
pub(super) const HEARTBEAT_TICKS: usize = 3;

/// What a replica does about leadership.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ambition {
    /// Stand when the leader falls silent.
    Any,
    /// Stand as soon as there is no leader.
    Lead,
    /// Hand over to this node. Stand only because that node may be too far behind to win.
    Favour(u64),
    /// Hand over to whoever is furthest on, and never stand.
    Abstain,
}

impl Replica {
    /// Changes what it does about leadership.
    pub fn set_ambition(&mut self, ambition: Ambition) {
        if std::mem::replace(&mut self.ambition, ambition) != ambition {
            self.tried_successors.clear();
            self.pursue_ambition();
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
        self.rejoin.is_none() && self.mending.is_none() && self.ambition != Ambition::Abstain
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
            self.pursue_ambition();
        }
    }

    fn pursue_ambition(&mut self) {
        let raft = &self.node.raft;
        let heir = match (self.ambition, raft.state) {
            _ if self.transfers.is_installing() => None,
            (Ambition::Favour(heir), StateRole::Leader) => Some(heir),
            (Ambition::Abstain, StateRole::Leader) => self.next_successor(),
            (Ambition::Lead, StateRole::Follower | StateRole::PreCandidate) => {
                // A pre-vote deposes nobody, so it is safe to ask again and again.
                let silent = self.leader().is_none() || raft.election_elapsed >= ELECTION_TICKS / 2;
                if silent && self.may_stand() {
                    self.campaign();
                }
                None
            }
            _ => None,
        };
        let ready = |heir: &u64| self.followers.get(heir).is_some_and(|f| f.is_in_sync(self.now));
        if let Some(heir) = heir.filter(ready) {
            self.node.transfer_leader(heir);
        }
    }
}

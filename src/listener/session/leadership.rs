//! What an executor knows about who leads the cluster.

use std::sync::Arc;

use mortarmq_shards::model::{Health, Map, RequestError, ShardId, Tier};

pub struct Leadership {
    health: Health,
    pub map: Arc<Map>,
    /// How many times this node has become a follower.
    demotions: u64,
    /// The leader at the time of the last demotion.
    demoted_by: u64,
}

/// A moment to compare with later, in [`Leadership::demoted_since`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Tenure(u64);

impl Leadership {
    pub fn new(health: Health) -> Self {
        Self { health, map: Arc::default(), demotions: 0, demoted_by: 0 }
    }

    pub fn health(&self) -> Health {
        self.health
    }

    /// Takes the node's new health, and returns whether that ends any connections: it has just
    /// become a follower, or the cluster has started or ceased to be spread.
    pub fn update(&mut self, health: Health) -> bool {
        let before = std::mem::replace(&mut self.health, health);
        let demoted = health.redirection().is_some() && before.redirection().is_none();
        if demoted {
            self.demotions += 1;
            self.demoted_by = health.leader_id.unwrap_or(0);
        }
        demoted || health.is_spread() != before.is_spread()
    }

    /// The tier that a producer gets from a shard.
    #[inline]
    pub fn tier_of(&self, shard: ShardId) -> Tier {
        self.map.lead(shard).map_or(self.health.tier, |lead| lead.tier)
    }

    /// The error that sends a client to the leader, if this node follows one.
    pub fn redirection(&self) -> Option<RequestError> {
        self.health.redirection().map(RequestError::NotLeader)
    }

    pub fn tenure(&self) -> Tenure {
        Tenure(self.demotions)
    }

    /// The redirection to send if the node has been a follower since `tenure`, even if it no longer
    /// is one. Becoming a follower ends every group membership.
    pub fn demoted_since(&self, tenure: Tenure) -> Option<RequestError> {
        debug_assert!(tenure.0 <= self.demotions);
        (tenure.0 != self.demotions).then_some(RequestError::NotLeader(self.demoted_by))
    }
}

#[cfg(test)]
mod tests {
    use mortarmq_shards::model::Role;

    use super::*;

    #[test]
    fn a_demotion_is_remembered_after_the_node_leads_again() {
        let health = |role, id| Health { role, leader_id: Some(id), ..Health::STARTING };
        let mut leadership = Leadership::new(health(Role::Leader, 1));
        let before = leadership.tenure();
        assert!(leadership.update(health(Role::Follower, 2)));
        assert!(!leadership.update(health(Role::Follower, 3)));
        assert_eq!(leadership.redirection(), Some(RequestError::NotLeader(3)));
        assert!(!leadership.update(health(Role::Leader, 1)));
        assert_eq!(leadership.redirection(), None);
        assert_eq!(leadership.demoted_since(before), Some(RequestError::NotLeader(2)));
        assert_eq!(leadership.demoted_since(leadership.tenure()), None);
    }
}

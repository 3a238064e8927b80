//! The retention work that the controller does without being asked by a client.

use super::Controller;
use crate::controller::requests::ages;
use crate::groups::idle::CatalogTime;
use crate::messages::internal::ShardMessage;
use crate::model::TopicId;
use crate::state::catalog::{Edit, GroupKey};

impl Controller {
    /// Stops a topic's default age from acting as a limit. If the catalog takes no edit now, the
    /// shard asks again.
    pub(super) fn end_default_limit(&mut self, topic: TopicId) {
        let topic = self.log.catalog().topics.get(&topic).filter(|_| self.may_edit());
        if let Some(edit) = topic.and_then(ages::end_default_limit) {
            self.log.propose(&[edit]);
        }
    }

    /// Data of an earlier format, or a salvage, can have a group other than Kafka's on a topic
    /// whose default age is still a limit.
    pub(super) fn end_default_limits_over_groups(&mut self) {
        if self.may_edit() {
            let edits = ages::end_default_limits_over_groups(self.log.catalog());
            if !edits.is_empty() {
                self.log.propose(&edits);
            }
        }
    }

    pub(super) fn expire_groups(&mut self) {
        // By its own wall clock, a new leader whose clock is fast would take groups off too early.
        let clock = &mut self.log.replica_mut().clock;
        clock.lead(0, 0, self.now);
        let time = CatalogTime {
            now_ms: clock.read(self.now).unix_ms(),
            ahead_ms: clock.ahead_us() / 1000,
        };
        let (catalog, retention_ms) = (self.log.catalog(), self.policy.kafka_group_retention_ms);
        let edits = self.groups.expire_offsets(catalog, retention_ms, time);
        let count = edits.iter().filter(|edit| matches!(edit, Edit::Command(..))).count();
        if count > 0 {
            tracing::info!(
                count,
                "taking Kafka groups off topics that they have not used for kafka_group_retention_ms"
            );
        }
        if !edits.is_empty() {
            self.log.propose(&edits);
        }
    }

    /// Frees the names of the Kafka groups that have had no members and no offsets for a while.
    pub(super) fn expire_group_names(&mut self) {
        let (catalog, retention_ms) = (self.log.catalog(), self.policy.kafka_group_retention_ms);
        let mut edits = Vec::new();
        for name in self.groups.expire_names(catalog, retention_ms, self.now.ms()) {
            for shard in self.groups.holders(&name) {
                self.out.tell_shard(shard, ShardMessage::ForgetGroup(name.clone()));
            }
            let key = GroupKey::kafka(&name);
            edits.extend(catalog.owners.contains_key(&key).then_some(Edit::Owner(key, None)));
        }
        if !edits.is_empty() {
            self.log.propose(&edits);
        }
    }

    pub(super) fn log_early_trims(&self, topics: &[TopicId]) {
        for topic in topics.iter().filter_map(|id| self.log.catalog().topics.get(id)) {
            tracing::warn!(
                topic = &*topic.route.name,
                "the disk is short, so the topic's settled messages are removed early, before the node's \
                 retention_ms; add space, or keep them with `topics configure --retention`"
            );
        }
    }
}

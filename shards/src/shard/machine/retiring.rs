//! What a shard does so that a topic is deleted with its queue only if nothing else has used it.

use super::Shard;
use crate::messages::{ReplyTo, ShardAnswer, ShardMessage};
use crate::model::{RequestError, TopicId};
use crate::partition::publish::{Op, Waiter};
use crate::partition::query::QueryAnswer;
use crate::shard::record::ControlRecord;

impl Shard {
    /// The shard must be taking writes.
    #[inline]
    pub(super) fn admit_publishes(&mut self, ops: &[Op]) -> Result<(), RequestError> {
        let Self { exclusive, state, proposal, now, .. } = self;
        let is_open = state.queues.exclusive.is_empty()
            || exclusive.admit_publishes(ops, state, proposal, now.ms());
        if is_open { Ok(()) } else { Err(RequestError::Busy) }
    }

    /// Returns the message if it can be acted on now. Reads go on when nothing can be committed.
    #[inline]
    pub(super) fn admit_read(&mut self, message: ShardMessage) -> Option<ShardMessage> {
        if self.state.queues.exclusive.is_empty() || self.leadership.commit_error().is_some() {
            return Some(message);
        }
        self.exclusive.admit_read(message, &self.state, &mut self.proposal, self.now.ms())
    }

    pub(super) fn resume_reads(&mut self) {
        self.exclusive.prune(&self.state);
        for message in self.exclusive.take_held() {
            self.handle(message);
        }
    }

    pub(super) fn query_abandoned(&mut self, reply_to: ReplyTo, topic: TopicId, closes: bool) {
        if let Some(error) = self.leadership.commit_error() {
            return self.out.answer(reply_to, Err(error));
        }
        let is_abandoned = self.exclusive.is_abandoned(topic, &self.state);
        if is_abandoned && closes {
            self.exclusive.close(topic, self.now.ms());
            // A commit proves that no other leader has served the topic since. This record changes
            // nothing.
            self.proposal.record([ControlRecord::LeaderEpoch(self.state.leader_epoch)]);
        }
        self.await_commit(Waiter::Ask(
            reply_to,
            ShardAnswer::Query(QueryAnswer::Abandoned(is_abandoned)),
        ));
    }
}

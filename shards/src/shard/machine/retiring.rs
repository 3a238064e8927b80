//! What a shard does so that a topic goes with its queue only if nothing else has used it.

use super::Shard;
use crate::mail::internal::{FromShard, ShardMail};
use crate::mail::{Op, QueryAnswer};
use crate::model::{Refusal, TopicId};
use crate::shard::intake::Waiter;
use crate::state::ControlRecord;

impl Shard {
    /// The shard must be taking writes.
    #[inline]
    pub(super) fn admit_publishes(&mut self, ops: &[Op]) -> Result<(), Refusal> {
        let Self { exclusive, state, proposal, now, .. } = self;
        let is_open = state.queues.exclusive.is_empty()
            || exclusive.admit_publishes(ops, state, proposal, now.ms());
        if is_open { Ok(()) } else { Err(Refusal::Busy) }
    }

    /// Gives the mail back if it can be acted on now. Reads go on when nothing can be committed.
    #[inline]
    pub(super) fn admit_read(&mut self, mail: ShardMail) -> Option<ShardMail> {
        if self.state.queues.exclusive.is_empty() || self.leadership.commit_refusal().is_some() {
            return Some(mail);
        }
        self.exclusive.admit_read(mail, &self.state, &mut self.proposal, self.now.ms())
    }

    pub(super) fn resume_reads(&mut self) {
        self.exclusive.prune(&self.state);
        for mail in self.exclusive.take_held() {
            self.handle(mail);
        }
    }

    pub(super) fn query_abandoned(&mut self, ticket: u64, topic: TopicId, closes: bool) {
        if let Some(refusal) = self.leadership.commit_refusal() {
            return self.out.tell_controller(FromShard::QueryResult(ticket, Err(refusal)));
        }
        let is_abandoned = self.exclusive.is_abandoned(topic, &self.state);
        if is_abandoned && closes {
            self.exclusive.close(topic, self.now.ms());
            // A commit proves that no other leader has served the topic since. This record changes nothing.
            self.proposal.record([ControlRecord::Era(self.state.era)]);
        }
        self.await_commit(Waiter::Query(ticket, QueryAnswer::Abandoned(is_abandoned)));
    }
}

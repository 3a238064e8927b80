//! Joins the coordinator of Kafka's groups to the shard's log and its outgoing messages.

use super::Shard;
use crate::groups::messages::GroupRequest;
use crate::messages::{FromShard, ReplyTo, ShardAnswer};
use crate::shard::record::ControlRecord;

impl Shard {
    pub(super) fn ask_coordinator(&mut self, reply_to: ReplyTo, request: GroupRequest) {
        match self.leadership.commit_error() {
            Some(error) => self.out.answer(reply_to, Err(error)),
            None => self.coordinator.ask(reply_to, request, self.now.ms()),
        }
    }

    /// The shard reports to another controller now, which knows none of its groups.
    pub fn repeat_group_news(&mut self) {
        if self.leadership.is_serving() {
            self.coordinator.repeat_news();
        }
    }

    pub(super) fn resume_coordinator(&mut self) {
        let Self { coordinator, proposal, state, out, .. } = self;
        coordinator.tick(self.now.ms());
        let changes = coordinator.take_changes();
        proposal.record(changes.map(|(name, change)| ControlRecord::Coordinated(name, change)));
        // The news goes first, so that a member's next request to the controller is likely to find
        // it there.
        if let Some(news) = coordinator.poll_news(&state.coordinated) {
            out.tell_controller(FromShard::Groups(news));
        }
        while let Some((reply_to, answer)) = coordinator.poll_answer() {
            out.answer(reply_to, Ok(ShardAnswer::Group(answer)));
        }
    }
}

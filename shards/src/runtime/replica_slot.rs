//! What waits for one shard's replica on its executor, whether or not that runs.

use std::cell::Cell;

use super::driver_task::DriverTask;
use super::inbox::Inbox;
use crate::messages::ShardMessage;
use crate::messages::internal::LifecycleCommand;

#[derive(Default)]
pub(super) struct ReplicaSlot {
    pub task: DriverTask<ShardMessage>,
    pub commands: Inbox<LifecycleCommand>,
    /// No replica will read the inbox, so messages are dropped. RPC clients fail those requests
    /// themselves, once they learn of the leader.
    is_vacant: Cell<bool>,
}

impl ReplicaSlot {
    pub fn deliver(&self, message: ShardMessage) {
        if !self.is_vacant.get() {
            self.task.inbox.push(message);
        }
    }

    pub fn order(&self, command: LifecycleCommand) {
        self.is_vacant.set(matches!(command, LifecycleCommand::Rest | LifecycleCommand::Delete));
        if self.is_vacant.get() {
            self.task.inbox.clear();
            self.task.links.arrivals.clear();
        }
        self.commands.push(command);
    }
}

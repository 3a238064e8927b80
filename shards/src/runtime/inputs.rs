//! What waits for a driver on its executor, whether or not that driver runs.

use std::cell::Cell;
use std::rc::Rc;

use super::inbox::Inbox;
use super::peers::Links;
use crate::messages::ShardMessage;
use crate::messages::internal::LifecycleCommand;

#[derive(smart_default::SmartDefault)]
pub struct DriverInputs<M> {
    pub inbox: Inbox<M>,
    pub links: Rc<Links>,
}

/// The place of one shard's replica. The simulator has these too.
#[derive(Default)]
pub struct ReplicaSlot {
    pub inputs: DriverInputs<ShardMessage>,
    pub commands: Inbox<LifecycleCommand>,
    /// No replica will read the inbox, so messages are dropped. RPC clients fail those requests
    /// themselves, once they learn of the leader.
    is_vacant: Cell<bool>,
}

impl ReplicaSlot {
    pub fn deliver(&self, message: ShardMessage) {
        if !self.is_vacant.get() {
            self.inputs.inbox.push(message);
        }
    }

    pub fn order(&self, command: LifecycleCommand) {
        self.is_vacant.set(matches!(command, LifecycleCommand::Rest | LifecycleCommand::Delete));
        if self.is_vacant.get() {
            self.inputs.inbox.drain();
            self.inputs.links.arrivals.drain();
        }
        self.commands.push(command);
    }
}

//! Where a simulated node runs, rests and deletes its replica of one shard.

use std::collections::VecDeque;

use mortarmq_storage::Result;

use super::slot::{DriverSlot, nudge};
use crate::messages::ControllerMessage;
use crate::messages::driver::{Driver, Outbox};
use crate::messages::internal::{Envelope, LifecycleCommand};
use crate::model::{Now, ShardId};
use crate::replication::Task;
use crate::runtime::inputs::ReplicaSlot;
use crate::shard::ReplicatedShard;

#[derive(Default)]
pub enum Work {
    #[default]
    None,
    Bootstrapping(Task<Result<()>>),
    Opening(Task<Result<ReplicatedShard>>),
    Running(Box<DriverSlot<ReplicatedShard>>),
}

#[derive(Default)]
pub struct SimReplica {
    pub slot: ReplicaSlot,
    /// The commands that it has taken from the slot, and not begun.
    orders: VecDeque<LifecycleCommand>,
    pub work: Work,
}

impl SimReplica {
    pub fn shard(&self) -> Option<&ReplicatedShard> {
        if let Work::Running(slot) = &self.work { Some(&slot.driver) } else { None }
    }

    pub fn running(&mut self) -> Option<&mut DriverSlot<ReplicatedShard>> {
        if let Work::Running(slot) = &mut self.work { Some(slot) } else { None }
    }

    /// The next lifecycle command, once the last has been carried out.
    pub fn next_order(&mut self) -> Option<LifecycleCommand> {
        self.orders.extend(self.slot.commands.drain());
        self.orders.pop_front_if(|_| matches!(self.work, Work::None))
    }

    pub fn step(&mut self, id: ShardId, now: Now) -> Result<Outbox> {
        let mut outbox = Outbox::default();
        match &mut self.work {
            Work::None => {}
            Work::Bootstrapping(task) => {
                if nudge(task)?.is_some() {
                    self.work = Work::None;
                    let done = ControllerMessage::Bootstrapped(id);
                    outbox.envelopes.push(Envelope::Controller(done));
                }
            }
            Work::Opening(task) => {
                if let Some(shard) = nudge(task)? {
                    self.work = Work::Running(Box::new(DriverSlot::new(shard)));
                }
            }
            Work::Running(slot) => {
                slot.inbox.extend(self.slot.inputs.inbox.drain());
                outbox = slot.step(now)?;
                if slot.driver.is_stopped() {
                    self.work = Work::None;
                }
            }
        }
        Ok(outbox)
    }
}

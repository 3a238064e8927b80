//! Where a simulated node runs, rests and deletes its replica of one shard.

use std::collections::VecDeque;
use std::rc::Rc;

use mortarmq_storage::Result;
use mortarmq_storage::disk::SimDisk;

use super::node::policy;
use super::slot::{Slot, nudge};
use crate::mail::driver::{Driver, Outbox};
use crate::mail::internal::{ControllerMail, Custody, Envelope, ShardMail};
use crate::model::{Now, ShardId};
use crate::replica::{Replica, ReplicaOptions, Task};
use crate::shard::{ReplicatedShard, Shard};

#[derive(Default)]
enum Work {
    #[default]
    None,
    Founding(Task<Result<()>>),
    Opening(Task<Result<ReplicatedShard>>),
    Running(Box<Slot<ReplicatedShard>>),
}

#[derive(Default)]
pub struct Berth {
    work: Work,
    orders: VecDeque<Custody>,
    mail: Vec<ShardMail>,
    is_vacant: bool,
}

impl Berth {
    pub fn deliver(&mut self, mail: ShardMail) {
        self.mail.extend((!self.is_vacant).then_some(mail));
    }

    pub fn order(&mut self, custody: Custody) {
        self.is_vacant = matches!(custody, Custody::Rest | Custody::Delete);
        self.mail.retain(|_| !self.is_vacant);
        self.orders.push_back(custody);
    }

    pub fn shard(&self) -> Option<&ReplicatedShard> {
        if let Work::Running(slot) = &self.work { Some(&slot.driver) } else { None }
    }

    pub fn slot(&mut self) -> Option<&mut Slot<ReplicatedShard>> {
        if let Work::Running(slot) = &mut self.work { Some(slot) } else { None }
    }

    /// The next order, once the last has been carried out.
    pub fn next_order(&mut self) -> Option<Custody> {
        self.orders.pop_front_if(|_| matches!(self.work, Work::None))
    }

    /// Starts what an order takes besides the deletion of files.
    pub fn begin(
        &mut self,
        order: Custody,
        id: (ShardId, u16),
        disk: SimDisk,
        options: ReplicaOptions,
    ) {
        let disk = Rc::new(disk);
        self.work = match order {
            Custody::Open(members) => {
                let options = ReplicaOptions { members, ..options };
                Work::Opening(Box::pin(ReplicatedShard::open(disk, options, id, policy(), 0)))
            }
            Custody::Found(voters) => Work::Founding(Box::pin(async move {
                Replica::found(disk, &options, voters, &mut Shard::new(id.0, policy(), 0, 0)).await
            })),
            Custody::Rest | Custody::Delete => Work::None,
        };
    }

    pub fn step(&mut self, id: ShardId, now: Now) -> Result<Outbox> {
        let mut outbox = Outbox::default();
        match &mut self.work {
            Work::None => {}
            Work::Founding(task) => {
                if nudge(task)?.is_some() {
                    self.work = Work::None;
                    outbox.mail.push(Envelope::Controller(ControllerMail::Founded(id)));
                }
            }
            Work::Opening(task) => {
                if let Some(shard) = nudge(task)? {
                    self.work = Work::Running(Box::new(Slot::new(shard)));
                }
            }
            Work::Running(slot) => {
                slot.inbox.extend(self.mail.drain(..));
                outbox = slot.step(now)?;
                if slot.driver.is_stopped() {
                    self.work = Work::None;
                }
            }
        }
        Ok(outbox)
    }
}

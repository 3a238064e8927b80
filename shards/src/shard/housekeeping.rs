//! Paces a shard's slow work on its log.

use std::task::Context;

use mortarmq_storage::Result;

use super::scrub::{Scrub, Step};
use super::{Shard, retention};
use crate::model::{Now, TICK_MS};
use crate::replica::{Background, Replica, Tasks};
use crate::state::ControlRecord;

const RETENTION_TICKS: u64 = 1000 / TICK_MS;
const PRODUCER_TICKS: u64 = 10_000 / TICK_MS;
/// After a repack that met damage or a full disk, the next waits this long.
const REPACK_RETRY_MS: u64 = 2000;

enum Done {
    Expiries(Result<Vec<ControlRecord>>),
    Repacked(Result<()>),
    Scrubbed(Step),
}

#[derive(Default)]
pub struct Housekeeping {
    tasks: Tasks<Done>,
    ticks: u64,
    expiring: bool,
    repacking: bool,
    repack_after_ms: u64,
    /// The last tick at which settled messages were being shed.
    shed_tick: Option<u64>,
    scrub: Scrub,
}

impl Housekeeping {
    /// Whether space is on its way to being freed.
    pub fn is_reclaiming(&self) -> bool {
        self.repacking || self.shed_tick.is_some_and(|tick| self.ticks - tick <= 4)
    }

    pub fn tick(
        &mut self,
        shard: &mut Shard,
        replica: &mut Replica,
        early_trim_bytes: u64,
        background: &Background,
        now: Now,
    ) {
        self.ticks += 1;
        let (log, urgent) = (replica.log().clone(), early_trim_bytes > 0);
        let is_round = self.ticks.is_multiple_of(RETENTION_TICKS);
        if is_round {
            shard.tend();
            retention::retain(shard, &log, now);
            if !self.expiring
                && let Some(expiries) = retention::expiries(shard, &log, now)
            {
                self.expiring = true;
                self.tasks.push(background.run(async { Done::Expiries(expiries.await) }));
            }
        }
        if self
            .ticks
            .is_multiple_of(PRODUCER_TICKS.min(shard.policy.dedup_retention_ms / TICK_MS + 1))
        {
            retention::forget_producers(shard, now);
        }
        if urgent && retention::shed(shard, &log, early_trim_bytes) {
            self.shed_tick = Some(self.ticks);
        }
        if is_round || urgent {
            replica.retire_dead(urgent);
            self.start_repack(replica, urgent, background, now);
        }
        if self.ticks.is_multiple_of(2)
            && let Some(step) = self.scrub.step(&log, now)
        {
            self.tasks.push(background.run(async { Done::Scrubbed(step.await) }));
        }
    }

    fn start_repack(&mut self, replica: &Replica, urgent: bool, background: &Background, now: Now) {
        if self.repacking || now.ms() < self.repack_after_ms {
            return;
        }
        let (log, plan) =
            (replica.log().clone(), replica.log().plan_repack(replica.reclaim(urgent)));
        if !plan.is_empty() {
            self.repacking = true;
            // One small read or write at a time, behind the message path, is what paces it.
            self.tasks.push(background.run(async move { Done::Repacked(log.repack(plan).await) }));
        }
    }

    pub fn poll(
        &mut self,
        context: &mut Context<'_>,
        shard: &mut Shard,
        replica: &mut Replica,
        now: Now,
    ) -> Result<()> {
        for done in self.tasks.poll(context) {
            match done {
                Done::Expiries(records) => {
                    self.expiring = false;
                    replica
                        .tolerate(records)?
                        .into_iter()
                        .flatten()
                        .for_each(|record| shard.decide(record));
                }
                Done::Repacked(repacked) => {
                    self.repacking = false;
                    if replica.tolerate(repacked)?.is_none() {
                        self.repack_after_ms = now.ms() + REPACK_RETRY_MS;
                    }
                    replica.request_checkpoint();
                    replica.retire_dead(false);
                }
                Done::Scrubbed(step) => self.scrub.stepped(step, shard, replica)?,
            }
        }
        Ok(())
    }
}

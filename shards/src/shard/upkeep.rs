//! Paces a shard's slow work on its log: retention, compaction, repacking and scrubbing.

use std::collections::BTreeSet;
use std::task::Context;

use mortarmq_storage::Result;

use super::machine::Shard;
use super::memory::ShardMemory;
use super::record::ControlRecord;
use crate::memory::Use;
use crate::messages::FromReplica;
use crate::model::{Now, Policy, TICK_MS, TopicId};
use crate::partition::compact::{Compactor, PassResult};
use crate::partition::dedup::{Footprint, WindowKeeper};
use crate::partition::publish::Refinement;
use crate::partition::retain::{Scrub, ScrubStep, retention};
use crate::replication::{Replica, Tasks};

const RETENTION_TICKS: u64 = 1000 / TICK_MS;
const PRODUCER_TICKS: u64 = 10_000 / TICK_MS;
/// A topic that is trimmed early is logged at most this often.
const EARLY_LOG_TICKS: u64 = 60_000 / TICK_MS;
/// After a repack that met damage or a full disk, the next waits this long.
const REPACK_RETRY_MS: u64 = 2000;

enum UpkeepResult {
    /// With the [`basis`] at the time when the search began.
    Expiries((Option<u64>, u64), Result<Vec<ControlRecord>>),
    Refined(Result<Vec<Refinement>>),
    Repacked(Result<()>),
    Scrubbed(ScrubStep),
    Compacted(Result<PassResult>),
}

#[derive(Default)]
pub struct Upkeep {
    policy: Policy,
    tasks: Tasks<UpkeepResult>,
    ticks: u64,
    expiring: bool,
    refining: bool,
    repacking: bool,
    repack_after_ms: u64,
    /// The last tick at which settled messages were trimmed before their time.
    early_trim_tick: Option<u64>,
    /// The topics that this has been logged for lately.
    trimmed_early: BTreeSet<TopicId>,
    scrub: Scrub,
    windows: WindowKeeper,
    compactor: Compactor,
}

impl Upkeep {
    pub fn new(policy: Policy) -> Self {
        Self { policy, ..Self::default() }
    }

    /// Tells the pool what windows and compaction hold, and has each keep to its allowance.
    pub fn draw_on(&mut self, memory: &mut ShardMemory, producers: Footprint) {
        let (least_bytes, windows) = (producers.least_bytes(), &mut self.windows);
        windows.budget_bytes = memory.renew(Use::Producers, least_bytes);
        windows.share_bytes =
            least_bytes + memory.renew(Use::Windows, producers.bytes().saturating_sub(least_bytes));
        self.compactor.budget_bytes = memory.renew(Use::Compaction, self.compactor.bytes());
    }

    /// Counts the size of an entry, so that compaction keeps up.
    pub fn proposed(&mut self, bytes: usize) {
        self.compactor.allowance.proposed(bytes);
    }

    /// Whether space is on its way to being freed.
    pub fn is_reclaiming(&self) -> bool {
        self.repacking
            || self.compactor.is_copying()
            || self.early_trim_tick.is_some_and(|tick| self.ticks - tick <= 4)
    }

    /// `early_trim_bytes` is how much the node wants freed before its time.
    pub fn tick(
        &mut self,
        shard: &mut Shard,
        replica: &mut Replica,
        early_trim_bytes: u64,
        now: Now,
    ) {
        self.ticks += 1;
        let (log, urgent) = (replica.log().clone(), early_trim_bytes > 0);
        let (is_round, serves) =
            (self.ticks.is_multiple_of(RETENTION_TICKS), shard.serving().is_some());
        self.compactor.allowance.tick(urgent);
        if is_round {
            shard.tick();
        }
        if is_round && serves {
            shard.decide(retention::trims(shard.state(), &log, &self.policy, now));
            shard.decide(retention::old_ids(shard.state(), now));
            if !self.expiring
                && let Some(expiries) = retention::expiries(shard.state(), &log, now)
            {
                self.expiring = true;
                let basis = basis(shard);
                self.start(replica, async move { UpkeepResult::Expiries(basis, expiries.await) });
            }
            if let Some(due) = self.compactor.find_due(shard, &log, &self.policy, now) {
                self.start(replica, async { UpkeepResult::Compacted(due.await) });
            }
        }
        if is_round
            && !self.refining
            && let Some(refinements) = shard.quotas.refinements(&log)
        {
            self.refining = true;
            self.start(replica, async { UpkeepResult::Refined(refinements.await) });
        }
        let producer_ticks = PRODUCER_TICKS.min(self.policy.dedup_retention_ms / TICK_MS + 1);
        if serves && self.ticks.is_multiple_of(producer_ticks) {
            shard.decide(self.windows.forget_silent(shard.state(), &self.policy, now));
        }
        if serves {
            shard.decide(self.windows.tick(shard.state(), now));
        }
        if serves && urgent {
            let trims = retention::early_trims(shard.state(), &log, early_trim_bytes);
            if !trims.is_empty() {
                self.early_trim_tick = Some(self.ticks);
                self.log_early_trims(shard, &trims);
            }
            shard.decide(trims);
        }
        if self.ticks.is_multiple_of(EARLY_LOG_TICKS) {
            self.trimmed_early.clear();
        }
        if is_round || urgent {
            replica.retire_dead(urgent);
            self.start_repack(replica, urgent, now);
        }
        if self.ticks.is_multiple_of(2)
            && let Some(step) = self.scrub.step(&log, now)
        {
            self.start(replica, async { UpkeepResult::Scrubbed(step.await) });
        }
    }

    fn start(&mut self, replica: &Replica, work: impl Future<Output = UpkeepResult> + 'static) {
        self.tasks.push(replica.background().run(work));
    }

    /// Only the controller knows the topics' names.
    fn log_early_trims(&mut self, shard: &mut Shard, trims: &[ControlRecord]) {
        let mut topics = Vec::new();
        for trim in trims.iter().filter(|_| shard.may_decide()) {
            if let ControlRecord::Trim(id, _) = trim
                && self.trimmed_early.insert(id.topic())
            {
                topics.push(id.topic());
            }
        }
        if !topics.is_empty() {
            shard.out.tell_node(FromReplica::TrimmedEarly(topics));
        }
    }

    fn start_repack(&mut self, replica: &Replica, urgent: bool, now: Now) {
        if self.repacking || now.ms() < self.repack_after_ms {
            return;
        }
        let log = replica.log().clone();
        let plan = log.plan_repack(replica.reclaim(urgent));
        if !plan.is_empty() {
            self.repacking = true;
            // It needs no pacing: it does one small read or write at a time, at low priority.
            self.start(replica, async move { UpkeepResult::Repacked(log.repack(plan).await) });
        }
    }

    /// Says whether it has begun more work, which has to be polled.
    pub fn poll(
        &mut self,
        context: &mut Context<'_>,
        shard: &mut Shard,
        replica: &mut Replica,
        now: Now,
    ) -> Result<bool> {
        for done in self.tasks.poll(context) {
            match done {
                UpkeepResult::Expiries(sought_on, records) => {
                    self.expiring = false;
                    let records = replica.tolerate(records)?.unwrap_or_default();
                    if sought_on == basis(shard) {
                        shard.decide(records);
                    }
                }
                UpkeepResult::Refined(refined) => {
                    self.refining = false;
                    shard.quotas.refine(replica.tolerate(refined)?.unwrap_or_default());
                }
                UpkeepResult::Repacked(repacked) => {
                    self.repacking = false;
                    if replica.tolerate(repacked)?.is_none() {
                        self.repack_after_ms = now.ms() + REPACK_RETRY_MS;
                    }
                    replica.request_checkpoint();
                    replica.retire_dead(false);
                }
                UpkeepResult::Scrubbed(step) => self.scrub.stepped(step, shard.state(), replica)?,
                UpkeepResult::Compacted(found) => self.compactor.found(replica.tolerate(found)?),
            }
        }
        let Some(work) = self.compactor.poll(shard, replica.log(), now) else {
            return Ok(false);
        };
        self.start(replica, async { UpkeepResult::Compacted(work.await) });
        Ok(true)
    }
}

/// The shard's leader epoch and its last command. If either changes during a read, the limits that
/// the read went by may have been lifted, so its result must drop no message.
fn basis(shard: &Shard) -> (Option<u64>, u64) {
    (shard.serving(), shard.state().serial)
}

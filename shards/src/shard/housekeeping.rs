//! A shard's slow work on its log: retention, limits, repacking and the scrub.

use std::task::Context;

use mortarmq_storage::record::StreamId;
use mortarmq_storage::{Error, Log, Result};

use super::Shard;
use crate::ids::PartitionId;
use crate::replica::Replica;
use crate::state::Note;
use crate::tasks::{Background, Tasks};
use crate::time::{Now, TICK_MS};

const RETENTION_TICKS: u64 = 1000 / TICK_MS;
const PRODUCER_TICKS: u64 = 10_000 / TICK_MS;
/// The scrub reads this much every other tick: 2.5 MiB a second.
const SCRUB_BYTES: usize = 256 << 10;
/// Between two passes it rests this many times as long as the last one took, up to an hour.
const SCRUB_REST: u64 = 10;
/// After a repack that met damage or a full disk, the next waits this long.
const REPACK_RETRY_MS: u64 = 2000;

enum Done {
    Expiries(Result<Vec<Note>>),
    Repacked(Result<()>),
    /// The next sequence to check, if there is one.
    Scrubbed(Result<Option<u64>>),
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

#[derive(Default)]
struct Scrub {
    /// What is left of this pass, last first, each stream with its next sequence and its last.
    todo: Vec<(StreamId, u64, u64)>,
    running: bool,
    started_ms: u64,
    rest_until_ms: Option<u64>,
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
        shed_bytes: u64,
        background: &Background,
        now: Now,
    ) {
        self.ticks += 1;
        let (log, urgent) = (replica.log().clone(), shed_bytes > 0);
        let is_round = self.ticks.is_multiple_of(RETENTION_TICKS);
        if is_round {
            shard.tend();
            retain(shard, &log, now);
            self.start_expiry(shard, &log, background, now);
        }
        if self
            .ticks
            .is_multiple_of(PRODUCER_TICKS.min(shard.policy.dedup_retention_ms / TICK_MS + 1))
        {
            shard.forget_producers();
        }
        if urgent && shed(shard, &log, shed_bytes) {
            self.shed_tick = Some(self.ticks);
        }
        if is_round || urgent {
            replica.retire_dead(urgent);
            self.start_repack(replica, urgent, background, now);
        }
        if self.ticks.is_multiple_of(2) {
            self.scrub(&log, background, now);
        }
    }

    fn start_expiry(&mut self, shard: &Shard, log: &Log, background: &Background, now: Now) {
        let mut limited = Vec::new();
        for (&topic, known) in shard.state.topics.iter().filter(|_| shard.serving().is_some()) {
            let cutoff_us = known
                .limits
                .max_age_ms
                .map(|age| now.unix_us.saturating_sub(age.saturating_mul(1000)));
            let share = known.limits.max_bytes.map(|bytes| bytes / u64::from(known.total));
            if cutoff_us.is_some() || share.is_some() {
                let ids = shard.state.partitions_of(topic).into_iter();
                limited.extend(
                    ids.map(|id| (id, shard.state.partitions[&id].trimmed, cutoff_us, share)),
                );
            }
        }
        if limited.is_empty() || std::mem::replace(&mut self.expiring, true) {
            return;
        }
        let log = log.clone();
        self.tasks.push(background.run(async move {
            let notes = async {
                let mut notes = Vec::new();
                for (id, trimmed, cutoff_us, share) in limited {
                    let mut through = 0;
                    if let Some(cutoff_us) = cutoff_us {
                        through = log.last_before(id.stream(), cutoff_us).await?;
                    }
                    if let Some(share) = share {
                        through = through.max(log.last_beyond(id.stream(), share).await?);
                    }
                    notes.extend((through > trimmed).then_some(Note::Expire(id, through)));
                }
                Ok(notes)
            };
            Done::Expiries(notes.await)
        }));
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

    fn scrub(&mut self, log: &Log, background: &Background, now: Now) {
        let scrub = &mut self.scrub;
        if scrub.todo.is_empty() {
            let rest_ms = ((now.ms() - scrub.started_ms) * SCRUB_REST).clamp(5000, 3_600_000);
            let first_pass = scrub.started_ms == 0;
            if first_pass || *scrub.rest_until_ms.get_or_insert(now.ms() + rest_ms) <= now.ms() {
                let retained =
                    log.ranges().into_iter().rev().filter(|range| range.first <= range.last);
                scrub.todo =
                    retained.map(|range| (range.stream, range.first, range.last)).collect();
                (scrub.started_ms, scrub.rest_until_ms) = (now.ms().max(1), None);
            }
        }
        if let Some(&(stream, from, _)) = scrub.todo.last().filter(|_| !scrub.running) {
            scrub.running = true;
            let read = log.read(stream, from, SCRUB_BYTES);
            self.tasks.push(background.run(async move {
                Done::Scrubbed(read.await.map(|batches| Some(batches.last()?.header.last() + 1)))
            }));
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
                Done::Expiries(notes) => {
                    self.expiring = false;
                    replica
                        .tolerate(notes)?
                        .into_iter()
                        .flatten()
                        .for_each(|note| shard.decide(note));
                }
                Done::Repacked(repacked) => {
                    self.repacking = false;
                    if replica.tolerate(repacked)?.is_none() {
                        self.repack_after_ms = now.ms() + REPACK_RETRY_MS;
                    }
                    replica.request_checkpoint();
                    replica.retire_dead(false);
                }
                Done::Scrubbed(next) => self.scrubbed(next, shard, replica)?,
            }
        }
        Ok(())
    }

    fn scrubbed(
        &mut self,
        next: Result<Option<u64>>,
        shard: &Shard,
        replica: &mut Replica,
    ) -> Result<()> {
        self.scrub.running = false;
        let Some((stream, from, last)) = self.scrub.todo.pop() else { return Ok(()) };
        let partition = shard.state.partitions.get(&PartitionId(stream.0));
        let next = match &next {
            Ok(next) => *next,
            Err(Error::Corrupt(damage)) => {
                let lost = damage.items.filter(|lost| {
                    partition.is_some_and(|p| !p.is_abandoned(lost.first, lost.last))
                });
                lost.into_iter().for_each(|_| replica.damaged(damage.clone()));
                damage.items.map(|lost| lost.last + 1)
            }
            Err(_) => replica.tolerate(next)?.unwrap_or(Some(from)),
        };
        self.scrub.todo.extend(next.filter(|next| *next <= last).map(|next| (stream, next, last)));
        Ok(())
    }
}

/// Trims the settled messages that are past their retention.
fn retain(shard: &mut Shard, log: &Log, now: Now) {
    let mut notes = Vec::new();
    for (&id, partition) in shard.state.partitions.iter().filter(|_| shard.serving().is_some()) {
        let limit = partition.trim_limit();
        if limit > partition.trimmed {
            let own =
                shard.state.topics.get(&id.topic()).and_then(|topic| topic.limits.retention_ms);
            let retention_us = own.unwrap_or(shard.policy.retention_ms).saturating_mul(1000);
            let cutoff_us = now.unix_us.saturating_sub(retention_us);
            let through = limit.min(log.surely_before(id.stream(), cutoff_us));
            notes.extend((through > partition.trimmed).then_some(Note::Trim(id, through)));
        }
    }
    notes.into_iter().for_each(|note| shard.decide(note));
}

/// Trims settled messages before their time, oldest first. Says whether there are any.
fn shed(shard: &mut Shard, log: &Log, bytes: u64) -> bool {
    if shard.serving().is_none() {
        return false;
    }
    let partitions = &shard.state.partitions;
    let limit =
        |stream: StreamId| partitions.get(&PartitionId(stream.0)).map_or(0, |p| p.trim_limit());
    let trims = log.oldest(bytes.saturating_sub(log.dead_bytes()), limit);
    trims
        .iter()
        .for_each(|&(stream, through)| shard.decide(Note::Trim(PartitionId(stream.0), through)));
    !trims.is_empty()
}

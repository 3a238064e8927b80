//! Keeps the log tidy: closing commits, checkpoints, dead files, and a watch on the rest.

use std::task::Context;

use mortarmq_storage::{HardState, Reclaim, Result};

use super::{Machine, Replica};
use crate::model::{Now, TICK_MS};
use crate::replica::Tasks;

/// Bounds replay after a crash, unless the state is so large that saving it would cost more.
const REPLAY_BYTES: u64 = 64 << 20;
/// A log that has been idle this long is checkpointed.
const IDLE_MS: u64 = 2000;
const RETRY_MS: u64 = 500;
const WATCH_TICKS: u64 = 2000 / TICK_MS;

pub(super) struct Upkeep {
    /// The hard state of the last append.
    written: HardState,
    /// Whether the last append held entries, which nothing vouches for yet.
    unvouched: bool,
    appended_ms: u64,
    requested: bool,
    not_before_ms: u64,
    saved_applied: u64,
    state_bytes: u64,
    saving: Tasks<Result<()>>,
    watching: Tasks<Result<bool>>,
    stopping: bool,
}

impl Upkeep {
    pub fn new(written: HardState, requested: bool) -> Self {
        Self {
            written,
            unvouched: false,
            appended_ms: 0,
            requested,
            not_before_ms: 0,
            saved_applied: 0,
            state_bytes: 0,
            saving: Tasks::default(),
            watching: Tasks::default(),
            stopping: false,
        }
    }

    pub fn appended(&mut self, entries: bool, hard_state: HardState, now: Now) {
        (self.unvouched, self.written, self.appended_ms) = (entries, hard_state, now.ms());
    }

    pub fn is_saving(&self) -> bool {
        !self.saving.is_empty()
    }

    pub fn is_requested(&self) -> bool {
        self.requested
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping
    }
}

impl Replica {
    /// Asks for a checkpoint soon.
    pub fn request_checkpoint(&mut self) {
        self.upkeep.requested = true;
    }

    /// Whether a checkpoint is due or under way.
    pub fn is_checkpointing(&self) -> bool {
        self.upkeep.is_saving()
            || (self.upkeep.requested && self.now.ms() >= self.upkeep.not_before_ms)
    }

    /// What to weigh when reclaiming. A disk that is short waits for no follower.
    pub fn reclaim(&self, urgent: bool) -> Reclaim {
        let keep_index = if urgent { u64::MAX } else { self.needed_from() };
        Reclaim { keep_index, urgent, keep_incomplete: self.damage().next().is_some() }
    }

    /// Gives up the files that retain nothing.
    pub fn retire_dead(&mut self, urgent: bool) {
        self.log.retire_dead(self.reclaim(urgent));
        self.upkeep.requested |= self.log.checkpoint_frees_room();
    }

    /// Begins a clean stop: a closing commit, then a checkpoint. Feed it nothing further.
    pub fn stop(&mut self) {
        (self.upkeep.stopping, self.upkeep.requested, self.upkeep.not_before_ms) = (true, true, 0);
    }

    /// Whether a clean stop is complete.
    pub fn is_stopped(&self) -> bool {
        self.upkeep.stopping && self.unsynced.is_empty() && !self.is_checkpointing()
    }

    fn needs_closing(&self) -> bool {
        let is_due = self.upkeep.unvouched || self.upkeep.written != self.hard_state();
        self.unsynced.is_empty() && self.mending.is_none() && is_due
    }

    pub(super) fn tick_upkeep(&mut self) {
        let idle_ms = self.now.ms() - self.upkeep.appended_ms;
        let moves_on =
            self.log.is_oversized() && self.unsynced.is_empty() && self.mending.is_none();
        if idle_ms >= TICK_MS && (self.needs_closing() || moves_on) {
            self.append_hard_state();
        }
        if self.ticks.is_multiple_of(WATCH_TICKS) && self.upkeep.watching.is_empty() {
            let log = self.log.clone();
            self.upkeep.watching.push(async move { log.watch().await });
        }
        self.log.retry_spare();
        self.upkeep.requested |= idle_ms >= IDLE_MS && self.upkeep.saved_applied != self.applied;
    }

    pub(super) fn poll_upkeep(
        &mut self,
        context: &mut Context<'_>,
        machine: &impl Machine,
    ) -> Result<()> {
        if let Some(watched) = self.upkeep.watching.poll(context).pop()
            && self.tolerate(watched)? == Some(false)
            && !self.is_checkpointing()
        {
            tracing::warn!(
                log = self.log.disk().path(""),
                "a checkpoint was removed; writing it again"
            );
            self.request_checkpoint();
        }
        let installing = self.transfers.is_installing();
        let rejoined = self.upkeep.written.rejoining && self.rejoin.is_none();
        if (self.upkeep.stopping || rejoined) && !installing && self.needs_closing() {
            self.append_hard_state();
            self.poll_log(context)?;
        }
        loop {
            let upkeep = &mut self.upkeep;
            upkeep.requested |=
                self.log.bytes_since_checkpoint() >= REPLAY_BYTES.max(4 * upkeep.state_bytes);
            let waits = installing || (upkeep.stopping && !self.unsynced.is_empty());
            if upkeep.requested
                && !upkeep.is_saving()
                && !waits
                && self.now.ms() >= upkeep.not_before_ms
            {
                let state = machine.save();
                (upkeep.requested, upkeep.saved_applied) = (false, self.applied);
                upkeep.state_bytes = state.len() as u64;
                upkeep.saving.push(self.log.checkpoint(state, machine.level().0));
            }
            let Some(saved) = upkeep.saving.poll(context).pop() else { return Ok(()) };
            if self.tolerate(saved)?.is_none() {
                (self.upkeep.requested, self.upkeep.not_before_ms) =
                    (true, self.now.ms() + RETRY_MS);
            }
        }
    }
}

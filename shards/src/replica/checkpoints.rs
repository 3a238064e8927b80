//! Decides when a replica writes a checkpoint or a closing commit, and retires dead files.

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

pub(super) struct Checkpoints {
    /// The hard state of the last append.
    written: HardState,
    /// Whether the last append held entries, which no later write has confirmed as durable yet.
    unconfirmed: bool,
    appended_ms: u64,
    requested: bool,
    not_before_ms: u64,
    saved_applied: u64,
    state_bytes: u64,
    saving: Tasks<Result<()>>,
    watching: Tasks<Result<bool>>,
    stopping: bool,
}

impl Checkpoints {
    pub fn new(written: HardState, requested: bool) -> Self {
        Self {
            written,
            unconfirmed: false,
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
        (self.unconfirmed, self.written, self.appended_ms) = (entries, hard_state, now.ms());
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
        self.checkpoints.requested = true;
    }

    /// Whether a checkpoint is due or under way.
    pub fn is_checkpointing(&self) -> bool {
        self.checkpoints.is_saving()
            || (self.checkpoints.requested && self.now.ms() >= self.checkpoints.not_before_ms)
    }

    /// The policy for reclaiming space. If it is `urgent`, no entries are kept for followers.
    pub fn reclaim(&self, urgent: bool) -> Reclaim {
        let keep_index = if urgent { u64::MAX } else { self.needed_from() };
        Reclaim { keep_index, urgent, keep_incomplete: self.damage().next().is_some() }
    }

    /// Retires the files that hold no retained data. The next checkpoint removes them.
    pub fn retire_dead(&mut self, urgent: bool) {
        self.log.retire_dead(self.reclaim(urgent));
        self.checkpoints.requested |= self.log.checkpoint_frees_room();
    }

    /// Begins a clean stop: a closing commit, then a checkpoint. Pass it no input after this.
    pub fn stop(&mut self) {
        (self.checkpoints.stopping, self.checkpoints.requested, self.checkpoints.not_before_ms) =
            (true, true, 0);
    }

    /// Whether a clean stop is complete.
    pub fn is_stopped(&self) -> bool {
        self.checkpoints.stopping && self.unsynced.is_empty() && !self.is_checkpointing()
    }

    fn needs_closing(&self) -> bool {
        let is_due = self.checkpoints.unconfirmed || self.checkpoints.written != self.hard_state();
        self.unsynced.is_empty() && self.log_repair.is_none() && is_due
    }

    pub(super) fn tick_checkpoints(&mut self) {
        let idle_ms = self.now.ms() - self.checkpoints.appended_ms;
        let moves_on =
            self.log.is_oversized() && self.unsynced.is_empty() && self.log_repair.is_none();
        if idle_ms >= TICK_MS && (self.needs_closing() || moves_on) {
            self.append_hard_state();
        }
        if self.ticks.is_multiple_of(WATCH_TICKS) && self.checkpoints.watching.is_empty() {
            let log = self.log.clone();
            self.checkpoints.watching.push(async move { log.watch().await });
        }
        self.log.tick(self.now.ms());
        self.checkpoints.requested |=
            idle_ms >= IDLE_MS && self.checkpoints.saved_applied != self.applied;
    }

    pub(super) fn poll_checkpoints(
        &mut self,
        context: &mut Context<'_>,
        machine: &impl Machine,
    ) -> Result<()> {
        if let Some(watched) = self.checkpoints.watching.poll(context).pop()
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
        let rejoined = self.checkpoints.written.rejoining && self.rejoin.is_none();
        if (self.checkpoints.stopping || rejoined) && !installing && self.needs_closing() {
            self.append_hard_state();
            self.poll_log(context)?;
        }
        loop {
            let checkpoints = &mut self.checkpoints;
            checkpoints.requested |=
                self.log.bytes_since_checkpoint() >= REPLAY_BYTES.max(4 * checkpoints.state_bytes);
            let waits = installing || (checkpoints.stopping && !self.unsynced.is_empty());
            if checkpoints.requested
                && !checkpoints.is_saving()
                && !waits
                && self.now.ms() >= checkpoints.not_before_ms
            {
                let state = machine.save();
                (checkpoints.requested, checkpoints.saved_applied) = (false, self.applied);
                checkpoints.state_bytes = state.len() as u64;
                checkpoints.saving.push(self.log.checkpoint(state));
            }
            let Some(saved) = checkpoints.saving.poll(context).pop() else { return Ok(()) };
            if self.tolerate(saved)?.is_none() {
                (self.checkpoints.requested, self.checkpoints.not_before_ms) =
                    (true, self.now.ms() + RETRY_MS);
            }
        }
    }
}

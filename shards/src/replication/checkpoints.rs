//! Decides when a replica writes a checkpoint.

use std::task::Context;

use mortarmq_storage::Result;

use super::machine::Machine;
use super::node::RaftNode;
use super::repair::Repairs;
use super::tasks::Tasks;
use crate::model::{Now, TICK_MS};

/// Bounds replay after a crash, unless the state is so large that saving it would cost more. All of
/// it is in memory at once, so within this range it is the replica's share of that.
const REPLAY_BYTES: (u64, u64) = (8 << 20, 64 << 20);
/// A log that has been idle this long is checkpointed.
const IDLE_MS: u64 = 2000;
const RETRY_MS: u64 = 500;
const WATCH_TICKS: u64 = 2000 / TICK_MS;

#[derive(Default)]
pub(super) struct Checkpoints {
    requested: bool,
    not_before_ms: u64,
    saved_applied: u64,
    state_bytes: u64,
    saving: Tasks<Result<()>>,
    watching: Tasks<Result<bool>>,
    stopping: bool,
}

impl Checkpoints {
    pub fn request(&mut self) {
        self.requested = true;
    }

    /// Asks for the last one, of a clean stop.
    pub fn stop(&mut self) {
        (self.stopping, self.requested, self.not_before_ms) = (true, true, 0);
    }

    pub fn is_saving(&self) -> bool {
        !self.saving.is_empty()
    }

    pub fn saving_bytes(&self) -> u64 {
        if self.is_saving() { self.state_bytes } else { 0 }
    }

    pub fn is_requested(&self) -> bool {
        self.requested
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping
    }

    /// Whether one is due or under way.
    pub fn is_busy(&self, now: Now) -> bool {
        self.is_saving() || (self.requested && now.ms() >= self.not_before_ms)
    }

    pub fn tick(&mut self, idle_ms: u64, node: &RaftNode) {
        if node.ticks.is_multiple_of(WATCH_TICKS) && self.watching.is_empty() {
            let log = node.log().clone();
            self.watching.push(async move { log.watch().await });
        }
        node.log().retry_spare();
        self.requested |= idle_ms >= IDLE_MS && self.saved_applied != node.applied();
    }

    /// Asks for another if the last one has gone from the disk.
    pub fn poll_watch(
        &mut self,
        context: &mut Context<'_>,
        node: &RaftNode,
        repairs: &mut Repairs,
    ) -> Result<()> {
        if let Some(watched) = self.watching.poll(context).pop()
            && repairs.tolerate(watched, node)? == Some(false)
            && !self.is_busy(node.now)
        {
            tracing::warn!(log = node.path(), "a checkpoint was removed; writing it again");
            self.request();
        }
        Ok(())
    }

    /// Starts one that is due, unless it `waits`. One that fails is tried again later.
    pub fn poll(
        &mut self,
        context: &mut Context<'_>,
        waits: bool,
        node: &RaftNode,
        repairs: &mut Repairs,
        machine: &impl Machine,
    ) -> Result<()> {
        loop {
            let replay_bytes = node.options.share_bytes.clamp(REPLAY_BYTES.0, REPLAY_BYTES.1);
            self.requested |=
                node.log().bytes_since_checkpoint() >= replay_bytes.max(4 * self.state_bytes);
            if self.is_busy(node.now) && !self.is_saving() && !waits {
                let state = machine.save();
                (self.requested, self.saved_applied) = (false, node.applied());
                self.state_bytes = state.len() as u64;
                self.saving.push(node.log().checkpoint(state));
            }
            let Some(saved) = self.saving.poll(context).pop() else { return Ok(()) };
            if repairs.tolerate(saved, node)?.is_none() {
                (self.requested, self.not_before_ms) = (true, node.now.ms() + RETRY_MS);
            }
        }
    }
}

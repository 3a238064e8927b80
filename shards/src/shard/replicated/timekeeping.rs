//! Runs a shard on its own clock, and shows its times to clients by the wall clock.

use mortarmq_storage::record::Batch;

use super::ShardDriver;
use crate::mail::internal::{ControllerMail, Envelope, FromShard};
use crate::mail::{Event, QueryAnswer, Stage, ToConnection};
use crate::model::clock::Reading;
use crate::model::{Level, Now};
use crate::state::ControlRecord;

/// How often a log that is being written records its clock.
const RECORD_US: u64 = 1_000_000;

impl ShardDriver {
    /// Returns the time by the shard's clock.
    pub(super) fn set_time(&mut self, now: Now) -> Now {
        let own = self.replica.clock.read(now);
        self.now = now;
        self.shard.set_time(own, self.replica.clock.ahead_us());
        own
    }

    /// Must follow the applying of all that earlier leaders wrote.
    pub(super) fn take_over_clock(&mut self) {
        let recorded = &self.shard.state.clock;
        let stored_us =
            self.replica.log().last_appended_us().unwrap_or(0).max(recorded.last.time_us);
        self.replica.clock.lead(stored_us, recorded.ahead_of(self.node_id), self.now);
        self.recorded_us = 0;
        self.set_time(self.now);
    }

    /// Adds the clock to an entry that is written anyway.
    pub(super) fn record_time(&mut self) {
        let time_us = self.replica.clock.read(self.now).unix_us;
        let is_due = time_us.abs_diff(self.recorded_us) >= RECORD_US;
        if is_due && self.shard.state.level >= Level::CLOCK && self.shard.may_decide() {
            let reading = Reading { time_us, ahead_us: self.replica.clock.ahead_us() };
            self.recorded_us = time_us;
            self.shard.decide(ControlRecord::Clock(self.node_id, reading));
        }
    }

    /// Writes an entry if the wall clock has stepped, or a restart would take the step for time.
    pub(super) fn record_step(&mut self) {
        if self.shard.state.clock.ahead_of(self.node_id) != self.replica.clock.ahead_us() {
            self.record_time();
        }
    }

    /// Turns the times in the shard's mail into those of the wall clock.
    pub(super) fn label_times(&mut self) {
        let shift_us = -self.replica.clock.ahead_us();
        let label = |batch: &mut Batch| {
            batch.header.appended_us = batch.header.appended_us.saturating_add_signed(shift_us);
        };
        for envelope in self.shard.outbox.iter_mut().filter(|_| shift_us != 0) {
            match envelope {
                Envelope::Core(_, Event::Mail(_, ToConnection::Delivered { runs, .. })) => {
                    runs.iter_mut().for_each(|run| label(&mut run.batch));
                }
                Envelope::Controller(ControllerMail::Shard(
                    _,
                    FromShard::QueryResult(_, Ok(finding)),
                )) => match finding {
                    QueryAnswer::Page(page) => page.batches.iter_mut().for_each(label),
                    QueryAnswer::Standings(Some(standings)) => {
                        for (_, standing) in standings {
                            if let Stage::Leased(_, ms) | Stage::Retrying(ms) = &mut standing.stage
                            {
                                *ms = ms.saturating_add_signed(shift_us / 1000);
                            }
                        }
                    }
                    _ => {}
                },
                _ => {}
            }
        }
    }
}

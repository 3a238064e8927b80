//! Runs a shard on its own clock, and shows its times to clients by the wall clock.

use mortarmq_storage::record::Batch;

use crate::messages::internal::Envelope;
use crate::messages::remote::Reply;
use crate::messages::{Event, ShardAnswer, ToConnection};
use crate::model::Now;
use crate::model::clock::Reading;
use crate::partition::query::{QueryAnswer, Stage};
use crate::queues::Taken;
use crate::replication::Replica;
use crate::shard::machine::Shard;
use crate::shard::record::ControlRecord;

/// How often a log that is being written records its clock.
const RECORD_US: u64 = 1_000_000;

/// The clock itself is the replica's, which passes it on to the peers.
#[derive(Default)]
pub struct Timekeeper {
    node_now: Now,
    /// The last time that it wrote to the log.
    recorded_us: u64,
}

impl Timekeeper {
    /// Takes the time by the node's clocks, and gives the shard its own, which it returns.
    pub fn set(&mut self, node_now: Now, shard: &mut Shard, replica: &mut Replica) -> Now {
        let shard_now = replica.clock.read(node_now);
        self.node_now = node_now;
        shard.set_time(shard_now, replica.clock.ahead_us());
        shard_now
    }

    /// Makes this node's clock the group's. All that earlier leaders wrote must be applied.
    pub fn lead(&mut self, shard: &mut Shard, replica: &mut Replica) {
        let recorded = &shard.state().clock;
        let ahead_us = recorded.ahead_of(replica.node_id());
        replica.clock.lead(recorded.last.time_us, ahead_us, self.node_now);
        self.recorded_us = 0;
        self.set(self.node_now, shard, replica);
    }

    /// Adds the clock to the next entry, once a second at most.
    pub fn record(&mut self, shard: &mut Shard, replica: &mut Replica) {
        let time_us = replica.clock.read(self.node_now).unix_us;
        let is_due = time_us.abs_diff(self.recorded_us) >= RECORD_US;
        if is_due && shard.may_decide() {
            let reading = Reading { time_us, ahead_us: replica.clock.ahead_us() };
            self.recorded_us = time_us;
            shard.decide([ControlRecord::Clock(replica.node_id(), reading)]);
        }
    }

    /// Records a step of the wall clock even in an idle log, or a restart would count it as time.
    pub fn record_step(&mut self, shard: &mut Shard, replica: &mut Replica) {
        if shard.state().clock.ahead_of(replica.node_id()) != replica.clock.ahead_us() {
            self.record(shard, replica);
        }
    }
}

/// Turns the times in a shard's outgoing message, which are `ahead_us` past the wall clock, into
/// wall times.
pub fn to_wall_time(envelope: &mut Envelope, ahead_us: i64) {
    let shift = |batch: &mut Batch| {
        batch.header.appended_us = batch.header.appended_us.saturating_add_signed(-ahead_us);
    };
    let (Envelope::Core(_, Event::Message(_, message))
    | Envelope::Reply(_, Reply::Client(message))) = envelope
    else {
        return;
    };
    match message {
        ToConnection::Delivered { runs, .. } | ToConnection::Taken(Ok(Taken { runs, .. })) => {
            runs.iter_mut().for_each(|run| shift(&mut run.batch))
        }
        ToConnection::Fetched(slices) => {
            let slices = slices.iter_mut().flat_map(|(_, slice)| slice);
            slices.flat_map(|slice| &mut slice.batches).for_each(shift)
        }
        ToConnection::ShardAnswer(_, Ok(ShardAnswer::Query(answer))) => match answer {
            QueryAnswer::Page(page) => page.batches.iter_mut().for_each(shift),
            QueryAnswer::Standings(Some(standings)) => {
                for (_, standing) in standings {
                    if let Stage::Leased(_, ms) | Stage::Retrying(ms) = &mut standing.stage {
                        *ms = ms.saturating_add_signed(-ahead_us / 1000);
                    }
                }
            }
            _ => {}
        },
        _ => {}
    }
}

//! What has been scheduled, to check that each message comes once, in order, and not early.

use std::collections::BTreeMap;

use super::workload::DELAYS_MS;
use crate::partition::Partition;

#[derive(Clone, Copy, Debug)]
struct ScheduledJob {
    partition: u16,
    delay_ms: u64,
    /// When it was first sent, plus its delay.
    earliest_ms: u64,
    has_receipt: bool,
}

/// What was scheduled, by the number that is its value.
#[derive(Default)]
pub struct Plans(BTreeMap<u64, ScheduledJob>);

impl Plans {
    pub fn add(&mut self, number: u64, (partition, delay_ms): (u16, u64), now_ms: u64) {
        let job = ScheduledJob {
            partition,
            delay_ms,
            earliest_ms: now_ms + delay_ms,
            has_receipt: false,
        };
        self.0.insert(number, job);
    }

    pub fn job(&self, number: u64) -> (u16, u64) {
        (self.0[&number].partition, self.0[&number].delay_ms)
    }

    /// Returns whether the job had a receipt already.
    pub fn receipt(&mut self, number: u64) -> bool {
        std::mem::replace(&mut self.0.get_mut(&number).expect("it was added").has_receipt, true)
    }

    pub fn check_not_early(&self, number: u16, partition: &Partition, now_ms: u64) {
        let due =
            self.0.values().filter(|job| job.partition == number && job.earliest_ms <= now_ms);
        assert!(partition.last <= due.count() as u64, "a scheduled message came early, or twice");
    }

    /// Checks the values that a partition holds, in order, once nothing is scheduled any more.
    pub fn check_arrived(&self, number: u16, arrived: &[u64]) {
        for delay_ms in DELAYS_MS {
            let has_this_delay =
                |job: &ScheduledJob| (job.partition, job.delay_ms) == (number, delay_ms);
            let sent = self.0.iter().filter(|(at, job)| {
                has_this_delay(job) && (job.has_receipt || arrived.contains(at))
            });
            let came = arrived.iter().filter(|at| has_this_delay(&self.0[*at]));
            assert!(
                sent.map(|(at, _)| at).eq(came),
                "delay {delay_ms} in partition {number}: {arrived:?}"
            );
        }
    }
}

//! A shard's figures for its partitions and lanes.

use super::Shard;
use crate::ids::{GroupId, PartitionId, TopicId};
use crate::mail::internal::PartitionFigures;
use crate::report::{PartitionReport, ProgressReport};
use crate::state::{LaneKey, Ledger, Partition};

impl Shard {
    /// The figures of these topics, or of all, apart from what only the log knows.
    pub fn figures(&self, topics: Option<&[TopicId]>) -> Vec<PartitionFigures> {
        let ids: Vec<_> = match topics {
            Some(topics) => {
                topics.iter().flat_map(|topic| self.state.partitions_of(*topic)).collect()
            }
            None => self.state.partitions.keys().copied().collect(),
        };
        ids.into_iter().map(|id| self.partition_figures(id, &self.state.partitions[&id])).collect()
    }

    pub fn refusals(&self) -> Vec<(u16, u64)> {
        self.refusals.iter().map(|(code, count)| (*code, *count)).collect()
    }

    pub fn e2e(&self) -> Option<crate::latency::Estimator> {
        self.clerk.e2e.clone()
    }

    fn partition_figures(&self, id: PartitionId, partition: &Partition) -> PartitionFigures {
        let progress = |(&group, ledger): (&GroupId, _)| {
            (group, self.progress(LaneKey { partition: id, group }, ledger, partition.last))
        };
        PartitionFigures {
            id,
            report: PartitionReport {
                number: id.number(),
                shard: self.id,
                first_seq: partition.trimmed + 1,
                last_seq: partition.last,
                ack_floor: partition.ack_floor,
            },
            counters: partition.counters,
            deduplicated: self.deduplicated.get(&id).copied().unwrap_or(0),
            disk_bytes: 0,
            damaged: Vec::new(),
            groups: partition.groups.iter().map(progress).collect(),
        }
    }

    fn progress(&self, key: LaneKey, ledger: &Ledger, last: u64) -> ProgressReport {
        let mut report = ProgressReport {
            number: key.partition.number(),
            floor: ledger.floor,
            lag: last - ledger.floor,
            backlog: ledger.count_unsettled(0, last),
            waiting_retries: ledger.tries.len() as u64,
            ..ProgressReport::default()
        };
        if let Some(lane) = self.lanes.get(&key) {
            report.owner = lane.owner.map(|owner| owner.seat.member);
            report.ownership_epoch = lane.owner.map_or(0, |owner| owner.epoch);
            report.moving = lane.owner.is_some_and(|owner| owner.revoked);
            report.in_flight = lane.flights.len() as u64;
            report.in_flight_bytes = lane.flights.value_bytes;
            report.waiting_retries = lane.waiting_retries() as u64;
            (report.retries, report.held) = (lane.retries, lane.held() as u64);
            (report.capped, report.damaged) = (lane.is_capped(), lane.damaged);
        }
        report
    }
}

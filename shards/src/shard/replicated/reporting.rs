//! Reports the shard's status, figures and inventory to the controller.

use mortarmq_storage::Log;

use super::{DiskResult, ReplicatedShard};
use crate::cluster::Role;
use crate::messages::{Figures, FromShard, Inventory, Rest, Scope, ShardStatus, TopicFigures};
use crate::model::{Now, PartitionId};
use crate::partition::Pieces;
use crate::replication::{Replica, STALLED_MS};
use crate::reports::{DedupReport, FigureSource, ShardReport};
use crate::shard::state::ShardState;

impl ReplicatedShard {
    /// Answers with one slice. The controller asks for the next, so other work goes on in between.
    pub(super) fn collect(&mut self, correlation_id: u64, scope: Scope, now: Now) {
        let (mut topics, next) = self.shard.figures().slice(&scope);
        add_storage(&mut topics, &self.shard.figures(), &self.replica);
        let ages = scope.ages && !self.status().stalled;
        let rest = match next {
            Some(from) => Rest::More(Scope { from, ..scope }),
            None => Rest::End(Box::new(self.report(now)), self.shard.dispatcher.e2e_samples()),
        };
        let mut figures = Box::new(Figures { topics, rest });
        if !ages {
            return self.shard.out.tell_controller(FromShard::Figures(correlation_id, figures));
        }
        let log = self.replica.log().clone();
        self.start(async move {
            add_ages(&mut figures.topics, &log, now).await;
            DiskResult::Collected(correlation_id, figures)
        });
    }

    pub(super) fn report(&mut self, now: Now) -> ShardReport {
        let ShardStatus { role, stalled, applied, disk_free_bytes, .. } = self.status();
        let figures = self.shard.figures();
        ShardReport {
            shard: figures.shard,
            node_id: self.replica.node_id(),
            core: self.core,
            role,
            stalled,
            lacks_room: self.replica.lacks_room(),
            commit_index: applied,
            followers: self.replica.follower_reports(),
            sync_latency: self.replica.sync_latency.query(now.ms()),
            sync_totals: self.replica.sync_latency.totals(),
            // The controller adds this up from the slices.
            produced: 0,
            disk_bytes: self.replica.log().disk_bytes(),
            disk_free_bytes,
            dedup: DedupReport {
                windows: figures.state.producers.windows,
                bytes: figures.state.producers.bytes(),
                ids: figures.state.ids.count(),
                disk_searches: figures.intake.recalls(),
            },
            memory: self.memory.report(),
            refusals: figures.intake.error_counts().to_vec(),
        }
    }

    pub(super) fn inventory(&self) -> Inventory {
        let state @ &ShardState { serial, .. } = self.shard.state();
        let (topics, groups) = (state.topics.clone(), state.groups.clone());
        let (strays, salvages) = (state.strays(), self.replica.salvages());
        Inventory { serial, topics, strays, groups, salvages }
    }

    pub(super) fn status(&self) -> ShardStatus {
        ShardStatus {
            role: match (self.term, self.replica.leader()) {
                (Some(_), _) => Role::Leader,
                (None, Some(_)) => Role::Follower,
                (None, None) => Role::Candidate,
            },
            serving: self.shard.serving(),
            took_over: self.replica.took_over(),
            stands_in: self.node.stands_in,
            applied: self.replica.applied(),
            serial: self.shard.state().serial,
            timeline: self.shard.state().timelines.current(),
            current: self.replica.is_current(),
            rejoining: self.replica.is_rejoining(),
            lagging: self.replica.has_laggard(),
            stalled: self.replica.stalled_ms() >= STALLED_MS,
            lacks_room: self.replica.lacks_room(),
            reclaiming: self.node.early_trim_bytes > 0
                && (self.upkeep.is_reclaiming() || self.replica.is_checkpointing()),
            disk_bytes: self.disk.bytes,
            repairing: self.replica.damage().next().is_some(),
            busy: self.replica.is_busy(),
            held_bytes: self.disk.held_bytes,
            disk_free_bytes: self.disk.free_bytes,
        }
    }
}

/// Adds each topic's size on disk, how much of that is unsettled, and its damaged messages.
fn add_storage(topics: &mut [TopicFigures], shard: &FigureSource<'_>, replica: &Replica) {
    for figures in topics.iter_mut() {
        let topic = figures.first.topic();
        let pieces = |id| Pieces::of(id, shard.state, replica.log());
        let ids = || figures.partitions.iter().map(|report| topic.partition(report.number));
        figures.disk_bytes = ids().map(|id| pieces(id).bytes()).sum();
        let unsettled = |id: PartitionId| {
            shard.quotas.backlog_bytes(id).or_else(|| {
                let files = pieces(id).file_sizes(shard.state.partitions.get(&id)?.trim_limit());
                Some(files.into_iter().map(|(_, bytes)| bytes).sum())
            })
        };
        figures.unsettled_bytes = ids().filter_map(unsettled).sum();
        // A topic can take several slices, of which the first has what is scheduled.
        let first = shard.state.topics.get(&topic).and_then(|known| known.numbers.first());
        if first == Some(&figures.first.number()) {
            let (count, bytes) = shard.state.schedule.totals(topic);
            figures.scheduled = count;
            figures.disk_bytes += bytes;
            figures.unsettled_bytes += bytes;
        }
    }
    for range in replica.damage() {
        let topic = shard.state.topic_of(range.stream);
        let Ok(at) = topics.binary_search_by_key(&topic, |figures| Some(figures.first.topic()))
        else {
            continue;
        };
        let TopicFigures { partitions, damaged, .. } = &mut topics[at];
        let number = shard.state.partition_of(range.stream).map(PartitionId::number);
        let is_listed =
            |number| partitions.binary_search_by_key(&number, |report| report.number).is_ok();
        if number.is_none_or(is_listed) {
            damaged.push((number.unwrap_or(u16::MAX), range.first, range.last));
        }
    }
}

/// Adds the age of each group's oldest unsettled message, which can take a read from disk.
async fn add_ages(topics: &mut [TopicFigures], log: &Log, now: Now) {
    for figures in topics {
        for (_, progress) in figures.groups.iter_mut().filter(|(_, progress)| progress.lag > 0) {
            let stream = figures.first.topic().partition(progress.number).stream();
            let appended = log.appended_us(stream, progress.floor + 1).await;
            let age = |appended_us| now.unix_us.saturating_sub(appended_us) / 1000;
            progress.oldest_unsettled_ms = appended.ok().flatten().map(age);
        }
    }
}

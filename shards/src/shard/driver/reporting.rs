//! What a shard at work tells the admin core: its pulse, and its figures.

use super::{Done, ShardDriver};
use crate::health::Role;
use crate::ids::TopicId;
use crate::mail::internal::{Figures, FromShard, Pulse};
use crate::replica::STALLED_MS;
use crate::report::ShardReport;
use crate::time::{Now, TICK_MS};

impl ShardDriver {
    pub(super) fn survey(&mut self, ticket: u64, topics: Option<Vec<TopicId>>, now: Now) {
        let (mut partitions, log) =
            (self.shard.figures(topics.as_deref()), self.replica.log().clone());
        for partition in &mut partitions {
            partition.disk_bytes = log.stream_bytes(partition.id.stream());
            let own = self.replica.damage().filter(|range| range.stream == partition.id.stream());
            partition.damaged = own.map(|range| (range.first, range.last)).collect();
        }
        let shard = ShardReport {
            shard: self.shard.id,
            core: self.core,
            role: self.role(),
            stalled: self.replica.stalled_ms() >= STALLED_MS,
            commit_index: self.replica.applied(),
            followers: self.replica.follower_reports(),
            sync_latency: self.replica.sync_latency.query(now.ms()),
            produced: self.shard.state.partitions.values().map(|p| p.counters.produced).sum(),
            disk_bytes: log.disk_bytes(),
            disk_free_bytes: self.disk_free_bytes,
            refusals: self.shard.refusals(),
        };
        let mut figures = Box::new(Figures { shard, partitions, e2e: self.shard.e2e() });
        if topics.is_none() || self.replica.stalled_ms() >= STALLED_MS {
            return self.shard.tell(FromShard::Figures(ticket, figures));
        }
        // Ages can take the disk, so a scrape, which covers everything, goes without them.
        self.tasks.push(self.background.run(async move {
            for partition in &mut figures.partitions {
                for (_, progress) in
                    partition.groups.iter_mut().filter(|(_, progress)| progress.lag > 0)
                {
                    let appended = log.appended_us(partition.id.stream(), progress.floor + 1).await;
                    let age = |appended_us| now.unix_us.saturating_sub(appended_us) / 1000;
                    progress.oldest_unsettled_ms = appended.ok().flatten().map(age);
                }
            }
            Done::Surveyed(ticket, figures)
        }));
    }

    fn role(&self) -> Role {
        match (self.term, self.replica.leader()) {
            (Some(_), _) => Role::Leader,
            (None, Some(_)) => Role::Follower,
            (None, None) => Role::Candidate,
        }
    }

    pub(super) fn send_pulse(&mut self, now: Now) {
        let pulse = Pulse {
            role: self.role(),
            serving: self.shard.serving(),
            serial: self.shard.state.serial,
            current: self.replica.is_current(),
            rejoining: self.replica.is_rejoining(),
            lagging: self.replica.has_laggard(),
            stalled: self.replica.stalled_ms() >= STALLED_MS,
            reclaiming: self.steer.shed_bytes > 0
                && (self.housekeeping.is_reclaiming() || self.replica.is_checkpointing()),
            disk_bytes: self.disk_bytes.0,
            disk_free_bytes: self.disk_free_bytes,
        };
        let news = |(last, sent_ms): (Pulse, u64)| {
            Pulse { disk_free_bytes: last.disk_free_bytes, ..pulse } != last
                || now.ms() - sent_ms >= 4 * TICK_MS
        };
        if self.pulse.is_none_or(news) {
            self.pulse = Some((pulse, now.ms()));
            self.shard.tell(FromShard::Pulse(pulse));
        }
    }
}

//! What a shard at work tells the controller: its status, and its figures.

use super::{Done, ShardDriver};
use crate::mail::internal::{Figures, FromShard, Rest, Scope, ShardStatus};
use crate::model::report::ShardReport;
use crate::model::{Now, PartitionId, Role, TICK_MS};
use crate::replica::STALLED_MS;

impl ShardDriver {
    /// Answers with one slice. The controller asks for the next, so other work goes on in between.
    pub(super) fn survey(&mut self, ticket: u64, scope: Scope, now: Now) {
        let ((mut topics, next), log) = (self.shard.figures(&scope), self.replica.log().clone());
        for figures in &mut topics {
            let topic = figures.first.topic();
            let streams = figures.partitions.iter().map(|own| topic.partition(own.number).stream());
            figures.disk_bytes = streams.map(|stream| log.stream_bytes(stream)).sum();
        }
        for range in self.replica.damage() {
            let id = PartitionId(range.stream.0);
            let Ok(at) = topics.binary_search_by_key(&id.topic(), |own| own.first.topic()) else {
                continue;
            };
            if topics[at].partitions.binary_search_by_key(&id.number(), |own| own.number).is_ok() {
                topics[at].damaged.push((id.number(), range.first, range.last));
            }
        }
        let ages = scope.ages && self.replica.stalled_ms() < STALLED_MS;
        let rest = match next {
            Some(from) => Rest::More(Scope { from, ..scope }),
            None => Rest::End(Box::new((self.own_report(now), self.shard.e2e()))),
        };
        let mut figures = Box::new(Figures { topics, rest });
        if !ages {
            return self.shard.tell(FromShard::Figures(ticket, figures));
        }
        self.tasks.push(self.background.run(async move {
            for own in &mut figures.topics {
                for (_, progress) in own.groups.iter_mut().filter(|(_, progress)| progress.lag > 0)
                {
                    let stream = own.first.topic().partition(progress.number).stream();
                    let appended = log.appended_us(stream, progress.floor + 1).await;
                    let age = |appended_us| now.unix_us.saturating_sub(appended_us) / 1000;
                    progress.oldest_unsettled_ms = appended.ok().flatten().map(age);
                }
            }
            Done::Surveyed(ticket, figures)
        }));
    }

    fn own_report(&mut self, now: Now) -> ShardReport {
        ShardReport {
            shard: self.shard.id,
            core: self.core,
            role: self.role(),
            stalled: self.replica.stalled_ms() >= STALLED_MS,
            commit_index: self.replica.applied(),
            followers: self.replica.follower_reports(),
            sync_latency: self.replica.sync_latency.query(now.ms()),
            // The controller adds this up from the slices.
            produced: 0,
            disk_bytes: self.replica.log().disk_bytes(),
            disk_free_bytes: self.disk_free_bytes,
            refusals: self.shard.refusals(),
        }
    }

    fn role(&self) -> Role {
        match (self.term, self.replica.leader()) {
            (Some(_), _) => Role::Leader,
            (None, Some(_)) => Role::Follower,
            (None, None) => Role::Candidate,
        }
    }

    pub(super) fn send_pulse(&mut self, now: Now) {
        let pulse = ShardStatus {
            role: self.role(),
            leader_id: self.replica.leader(),
            serving: self.shard.serving(),
            serial: self.shard.state.serial,
            current: self.replica.is_current(),
            rejoining: self.replica.is_rejoining(),
            lagging: self.replica.has_laggard(),
            stalled: self.replica.stalled_ms() >= STALLED_MS,
            reclaiming: self.steer.early_trim_bytes > 0
                && (self.housekeeping.is_reclaiming() || self.replica.is_checkpointing()),
            disk_bytes: self.disk_bytes.0,
            disk_free_bytes: self.disk_free_bytes,
        };
        let news = |(last, sent_ms): (ShardStatus, u64)| {
            ShardStatus { disk_free_bytes: last.disk_free_bytes, ..pulse } != last
                || now.ms() - sent_ms >= 4 * TICK_MS
        };
        if self.pulse.is_none_or(news) {
            self.pulse = Some((pulse, now.ms()));
            self.shard.tell(FromShard::ShardStatus(pulse));
        }
    }
}

//! Reports the shard's status, figures and inventory to the controller.

use super::{DiskResult, ReplicatedShard, reporting};
use crate::cluster::Role;
use crate::messages::{Figures, FromShard, Inventory, Rest, Scope, ShardStatus};
use crate::model::Now;
use crate::replication::STALLED_MS;
use crate::reports::{DedupReport, ShardReport};
use crate::shard::state::ShardState;

impl ReplicatedShard {
    pub(super) fn tell(&mut self, message: FromShard) {
        self.shard.out.tell_controller(message);
    }

    /// Answers with one slice. The controller asks for the next, so other work goes on in between.
    pub(super) fn collect(&mut self, correlation_id: u64, scope: Scope, now: Now) {
        let (mut topics, next) = self.shard.figures().slice(&scope);
        reporting::add_storage(&mut topics, &self.shard.figures(), &self.replica);
        let ages = scope.ages && !self.is_stalled();
        let rest = match next {
            Some(from) => Rest::More(Scope { from, ..scope }),
            None => Rest::End(Box::new(self.report(now)), self.shard.e2e_samples()),
        };
        let mut figures = Box::new(Figures { topics, rest });
        if !ages {
            return self.tell(FromShard::Figures(correlation_id, figures));
        }
        let log = self.replica.log().clone();
        self.start(async move {
            reporting::add_ages(&mut figures.topics, &log, now).await;
            DiskResult::Collected(correlation_id, figures)
        });
    }

    pub(super) fn report(&mut self, now: Now) -> ShardReport {
        let figures = self.shard.figures();
        ShardReport {
            shard: figures.shard,
            node_id: self.node_id,
            core: self.core,
            role: self.role(),
            stalled: self.is_stalled(),
            commit_index: self.replica.applied(),
            followers: self.replica.follower_reports(),
            sync_latency: self.replica.sync_latency.query(now.ms()),
            sync_totals: self.replica.sync_latency.totals(),
            // The controller adds this up from the slices.
            produced: 0,
            disk_bytes: self.replica.log().disk_bytes(),
            disk_free_bytes: self.disk.free_bytes(),
            dedup: DedupReport {
                windows: figures.state.producers.windows,
                bytes: figures.state.producers.bytes(),
                ids: figures.state.ids.count(),
                disk_searches: figures.intake.recalls(),
            },
            refusals: figures.intake.error_counts().to_vec(),
        }
    }

    pub(super) fn inventory(&self) -> Inventory {
        let state @ &ShardState { serial, .. } = self.shard.state();
        let (topics, groups) = (state.topics.clone(), state.groups.clone());
        let (strays, salvages) = (state.strays(), self.replica.salvages());
        Inventory { serial, topics, strays, groups, salvages }
    }

    fn role(&self) -> Role {
        match (self.term, self.replica.leader()) {
            (Some(_), _) => Role::Leader,
            (None, Some(_)) => Role::Follower,
            (None, None) => Role::Candidate,
        }
    }

    fn is_stalled(&self) -> bool {
        self.replica.stalled_ms() >= STALLED_MS
    }

    pub(super) fn send_status(&mut self, now: Now) {
        let status = ShardStatus {
            role: self.role(),
            leader_id: self.replica.leader(),
            serving: self.shard.serving(),
            stands_in: self.node.stands_in,
            applied: self.replica.applied(),
            serial: self.shard.state().serial,
            timeline: self.shard.state().timelines.current(),
            current: self.replica.is_current(),
            rejoining: self.replica.is_rejoining(),
            lagging: self.replica.has_laggard(),
            stalled: self.is_stalled(),
            reclaiming: self.node.early_trim_bytes > 0
                && (self.upkeep.is_reclaiming() || self.replica.is_checkpointing()),
            disk_bytes: self.disk.bytes(),
            repairing: self.replica.damage().next().is_some(),
            busy: self.replica.is_busy(),
            held_bytes: self.disk.held_bytes(),
            disk_free_bytes: self.disk.free_bytes(),
        };
        self.status_reporter.send(
            status,
            || self.replica.group_status(),
            now.ms(),
            &mut self.shard.out,
        );
    }
}

//! Builds the contexts through which each part borrows the others that it needs.

use super::Controller;
use crate::controller::cluster::Cluster;
use crate::controller::collector::ReportContext;
use crate::controller::outgoing::Outgoing;
use crate::controller::remote_stats::{Here, RemoteStats};
use crate::controller::requests::{RequestContext, Requests};
use crate::controller::snapshots::{PinnedSnapshots, SnapshotContext};

impl Controller {
    pub(super) fn with_requests(
        &mut self,
        work: impl FnOnce(&mut Requests, &mut RequestContext<'_>),
    ) {
        let mut context = RequestContext {
            node_id: self.node_id,
            policy: &self.policy,
            monitor: &self.monitor,
            shards: &self.shards,
            nodes: &self.nodes,
            replicas: &self.replicas,
            leader_table: &self.leader_table,
            groups: &self.groups,
            disk: &self.disk,
            outlook: self.balancer.outlook,
            reconciled: self.reconciler.is_done(),
            log: &mut self.log,
            releases: &self.releases,
            memberships: &mut self.memberships,
            collector: &mut self.collector,
            out: &mut self.out,
            now_ms: self.now.ms(),
        };
        work(&mut self.requests, &mut context);
    }

    pub(super) fn with_snapshots(
        &mut self,
        work: impl FnOnce(&mut PinnedSnapshots, &mut SnapshotContext<'_>),
    ) {
        let mut context = SnapshotContext {
            log: &mut self.log,
            shards: &self.shards,
            out: &mut self.out,
            cluster_id: self.adverts.cluster_id,
            is_ready: self.monitor.can_commit() && self.reconciler.is_done(),
            now: self.now,
        };
        work(&mut self.snapshots, &mut context);
    }

    pub(super) fn cluster(&self) -> Cluster<'_> {
        let Self { node_id, log, releases, shards, nodes, replicas, leader_table, disk, .. } = self;
        let (role, outlook) = (self.monitor.health().role, self.balancer.outlook);
        Cluster {
            node_id: *node_id,
            role,
            log,
            releases,
            shards,
            nodes,
            replicas,
            leader_table,
            disk,
            outlook,
        }
    }

    pub(super) fn with_remote_stats(
        &mut self,
        work: impl FnOnce(&mut RemoteStats, &Here<'_>, &mut Outgoing),
    ) {
        let catalog_log = self.log.replica().log();
        let here = Here {
            replicas: &self.replicas,
            health: self.monitor.health(),
            disk_used_ratio: &|| {
                self.disk.used_ratio(self.replicas.statuses().flatten(), catalog_log.disk_bytes())
            },
            now_ms: self.now.ms(),
        };
        work(&mut self.remote_stats, &here, &mut self.out);
    }

    /// Says whether there is more to do at once.
    pub(super) fn collect_reports(&mut self) -> bool {
        let context = ReportContext {
            catalog: self.log.catalog(),
            memberships: &self.memberships,
            groups: &self.groups,
            shards: &self.shards,
            replicas: &self.replicas,
            policy: &self.policy,
            health: self.monitor.health(),
            current: self.monitor.is_current(),
            disk: &self.disk,
            catalog_log: self.log.replica().log(),
            now_ms: self.now.ms(),
        };
        self.collector.advance(&context, &mut self.out)
    }
}

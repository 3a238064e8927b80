//! The part of the controller that exists only while its node leads the catalog, or stands in for
//! the leader. It serves admin requests, keeps the groups' members, and directs the shards.
//!
//! It is dropped, with all that it knows, when that ends. Whoever still waits for an answer then
//! gets an error from their own RPC client.

use super::agent::Agent;
use super::envelopes::Envelopes;
use super::quota_usage::QuotaUsage;
use super::requests::{AdminRequests, RequestContext, ages};
use super::shard_views::ShardViews;
use crate::backup::{BackupSnapshots, SnapshotContext};
use crate::catalog::{AdminRequest, Catalog, CatalogLog, Edit, GroupKey, Reconciler};
use crate::cluster::{Balancer, ClusterView, Lead};
use crate::groups::idle::CatalogTime;
use crate::groups::table::GroupTable;
use crate::groups::{Memberships, Owners, RollCall};
use crate::messages::internal::Envelope;
use crate::messages::{FromShard, ShardMessage, ToConnection, ToController};
use crate::model::{Now, Policy, RequestError, ShardId, TICK_MS};
use crate::reports::{Collector, ReportContext};

const STEER_TICKS: u64 = 200 / TICK_MS;
const REMIND_TICKS: u64 = 500 / TICK_MS;
const UPKEEP_TICKS: u64 = 1000 / TICK_MS;

#[derive(Default)]
pub struct CatalogLeader {
    /// The catalog's term, or [`Lead::STAND_IN_EPOCH`].
    pub epoch: u64,
    policy: Policy,
    requests: AdminRequests,
    memberships: Memberships,
    /// Until it knows the members that the last leader had.
    roll_call: Option<RollCall>,
    groups: GroupTable,
    snapshots: BackupSnapshots,
    shards: ShardViews,
    balancer: Balancer,
    quotas: QuotaUsage,
    reconciler: Reconciler,
    collector: Collector,
    out: Envelopes,
    ticks: u64,
}

pub struct HostNode<'a> {
    pub log: &'a mut CatalogLog,
    pub agent: &'a Agent,
    pub now: Now,
}

impl CatalogLeader {
    pub fn new(epoch: u64, policy: Policy, host: &HostNode<'_>) -> Self {
        // The ids of members and questions must not repeat those of an earlier leader. A stand-in
        // has no term of its own. It takes ids from the upper half of the last one's: from its node's
        // share of those, and there from a place that rises with the time.
        let HostNode { agent, now, .. } = host;
        let rank = agent.members().nodes.range(..agent.node_id).count() as u64;
        let within_term = match epoch {
            Lead::STAND_IN_EPOCH => 1 << 31 | rank << 25 | (now.unix_ms() % (1 << 24)),
            _ => 0,
        };
        let first_id = host.log.replica.term() << 32 | within_term;
        let mut shards = ShardViews::new(agent.replicas.shard_count());
        let (memberships, mut out) = (Memberships::new(first_id), Envelopes::new(epoch, first_id));
        shards.remind(&mut out);
        let roll_call = Some(RollCall::new(now.ms()));
        Self { epoch, policy, memberships, roll_call, shards, out, ..Self::default() }
    }

    /// Whether the catalog and the shards are known to agree.
    pub fn is_reconciled(&self) -> bool {
        self.reconciler.is_done()
    }

    /// The node that the catalog is to be handed to, if any.
    pub fn successor(&self, log: &CatalogLog, agent: &Agent) -> Option<u64> {
        let heir = || ClusterView { agent, log, shards: &self.shards }.heir();
        self.requests.successor().or_else(heir)
    }

    /// Whether nobody waits for an answer, other than to a transfer.
    pub fn is_idle(&self) -> bool {
        self.roll_call.as_ref().is_none_or(|roll_call| roll_call.deferred.is_empty())
            && self.requests.is_idle()
            && self.collector.is_idle()
            && self.snapshots.is_idle()
    }

    pub fn on_client(&mut self, message: ToController, host: &mut HostNode<'_>) {
        let admitted = match &mut self.roll_call {
            Some(roll_call) => roll_call.admit(message),
            None => Some(message),
        };
        let Some(message) = admitted else { return };
        match message {
            // It is too late: the shards have been told that these members are gone.
            ToController::Rejoin(connection, _) => {
                self.out.send(connection, ToConnection::Forgotten(None))
            }
            ToController::Rejoined(..) => {}
            ToController::Ask(asker, AdminRequest::Report(filter)) => {
                self.collector.request(asker, filter)
            }
            ToController::Ask(asker, AdminRequest::Backup(_)) if host.agent.monitor.is_claimed => {
                self.out.answer(asker, Err(RequestError::Claimed))
            }
            ToController::Ask(asker, AdminRequest::Backup(request)) => {
                self.with_snapshots(host, |snapshots, on| snapshots.ask(asker, request, on))
            }
            ToController::Ask(asker, request) => {
                self.with_requests(host, |requests, on| requests.ask(asker, request, on))
            }
            ToController::Resized(member, window) => self.memberships.set_window(member, window),
            ToController::Leave(member) => self.memberships.leave(member, &mut self.out),
            ToController::Closed(connection) => {
                self.requests.close(|asker| asker == connection);
                self.memberships.close(connection, &mut self.out);
            }
            ToController::Disconnected(disconnect) => {
                self.requests.close(|asker| disconnect.covers(asker));
                let ended = self.memberships.connections().filter(|id| disconnect.covers(*id));
                for connection in ended.collect::<Vec<_>>() {
                    self.memberships.close(connection, &mut self.out);
                }
            }
        }
    }

    pub fn on_shard(&mut self, shard: ShardId, message: FromShard, host: &mut HostNode<'_>) {
        let out = &mut self.out;
        match message {
            FromShard::ShardStatus(status) => self.shards.on_status(shard, status),
            FromShard::GroupStatus(status) => self.shards.on_group_status(shard, status),
            FromShard::CommandApplied(serial, tally) => {
                self.shards.on_applied(shard, serial);
                self.requests.on_applied(shard, serial, tally);
            }
            FromShard::Usage(usage) => self.quotas.on_usage(shard, usage),
            FromShard::Groups(news) => self.groups.on_news(shard, news, host.log.catalog()),
            // If the catalog takes no edit now, the shard says it again.
            FromShard::WrittenNatively(topic) => self.edit(host.log, |_, catalog| {
                Vec::from_iter(catalog.topics.get(&topic).and_then(ages::end_default_limit))
            }),
            FromShard::Assigned(id) => self.requests.on_assigned(shard, id),
            FromShard::Figures(id, figures) => {
                self.collector.on_figures(shard, id, *figures, host.now.ms(), out)
            }
            FromShard::Inventory(id, held) => self.reconciler.on_inventory(shard, id, *held),
            FromShard::Frozen(id, snapshot) => {
                self.snapshots.on_frozen(shard, id, snapshot, host.now.ms())
            }
            FromShard::Confirmed(id, holds) => self.snapshots.on_confirmed(id, holds),
            FromShard::Batches(id, batches) => self.snapshots.on_batches(id, batches, out),
        }
    }

    /// Another replica may lead the shard now.
    pub fn on_rerouted(&mut self, shard: ShardId) {
        self.shards.reroute(shard, &mut self.out);
    }

    pub fn on_probed(&mut self, correlation_id: u64, found: Result<(), RequestError>) {
        self.requests.on_probed(correlation_id, found, &mut self.out);
    }

    /// Ends the subscriptions whose topic or group is gone, or has another owner.
    pub fn on_catalog_changed(&mut self, catalog: &Catalog) {
        let expelled = self.memberships.dissolve(|id, route| {
            // The members of a dead-letter topic that has grown join again, for all of it.
            let Ok(topic) = catalog.topic(route.topic) else { return true };
            topic.route.shards.len() != route.shards.len() || catalog.group(id).is_none()
        });
        let owners = Owners { catalog, groups: &self.groups };
        let barred = self.memberships.bar(|principal, key| owners.check(principal, key).is_ok());
        for subscriber in expelled.into_iter().chain(barred) {
            self.out.send(subscriber.connection, ToConnection::Expelled(subscriber.member));
        }
    }

    pub fn tick(&mut self, host: &mut HostNode<'_>) {
        let HostNode { log, agent, now } = host;
        self.ticks += 1;
        self.shards.tick();
        // Kafka's consumers cannot read a shard until they have heard of its new timeline. So this
        // does not wait for the reconciler, which needs every shard.
        let timelines = self.shards.new_timelines(log.catalog(), *now);
        if !timelines.is_empty() && log.takes_edits() {
            log.propose(&timelines);
        }
        if self.ticks.is_multiple_of(STEER_TICKS) && log.takes_edits() {
            let cluster = ClusterView { agent, log, shards: &self.shards };
            if let Some(members) = self.balancer.next(&cluster) {
                log.propose(&[Edit::Members(members)]);
            }
        }
        if self.ticks.is_multiple_of(REMIND_TICKS) {
            self.shards.remind(&mut self.out);
        }
        // The catalog keeps each command only until its shard has committed it. Until then, requests
        // for a new topic have to ask whether it is ready.
        self.edit(log, |leader, catalog| {
            let applied = leader.shards.progress_beyond(catalog);
            Vec::from_iter((!applied.is_empty()).then_some(Edit::Applied(applied)))
        });
        if self.ticks.is_multiple_of(UPKEEP_TICKS) {
            self.groups.next_round(log.catalog());
            self.expire_offsets(log, *now);
            // Data of an earlier format, or a salvage, can have a group other than Kafka's on a
            // topic whose default age is still a limit.
            self.edit(log, |_, catalog| ages::end_default_limits_over_groups(catalog));
            self.edit(log, |leader, catalog| leader.expire_names(catalog, now.ms()));
        }
    }

    /// Goes on with whatever can. Says whether there is more to do at once.
    pub fn advance(&mut self, host: &mut HostNode<'_>) -> bool {
        self.shards.grow(host.agent.replicas.shard_count());
        self.end_roll_call(host);
        let catalog = host.log.catalog();
        let shards_of = |id| catalog.topics.get(&id).map_or(&[][..], |topic| &topic.route.shards);
        self.quotas.send_changes(shards_of, &mut self.out);
        // A stand-in's catalog may have commands that a salvage has since replaced.
        if self.epoch != Lead::STAND_IN_EPOCH {
            self.shards.send_commands(catalog, &mut self.out);
        }
        if self.roll_call.is_none() {
            self.shards.send_members(&self.memberships, &mut self.out);
        }
        self.reconciler.advance(host.log, &self.shards, &mut self.out);
        self.with_snapshots(host, BackupSnapshots::advance);
        self.with_requests(host, AdminRequests::advance);
        // A stop can come before the next tick.
        if self.groups.has_news() {
            self.expire_offsets(host.log, host.now);
        }
        let context = ReportContext {
            catalog: host.log.catalog(),
            memberships: &self.memberships,
            groups: &self.groups,
            shards: &self.shards,
            policy: &self.policy,
            current: host.agent.monitor.is_current(),
            now_ms: host.now.ms(),
        };
        self.collector.advance(&context, &mut self.out)
    }

    fn end_roll_call(&mut self, host: &mut HostNode<'_>) {
        let agent = host.agent;
        let is_up = |id: &u64| *id == agent.node_id || agent.leader_table.is_up(*id);
        let up = agent.members().nodes.keys().copied().filter(is_up);
        let over = self.roll_call.take_if(|roll_call| roll_call.is_over(up, host.now.ms()));
        let Some(RollCall { members, deferred, .. }) = over else { return };
        self.memberships.restore(members.into_values());
        self.on_catalog_changed(host.log.catalog());
        deferred.into_iter().for_each(|message| self.on_client(message, host));
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Envelope> {
        self.out.drain()
    }

    /// Commits the edits that `plan` makes, if the catalog takes any now.
    fn edit(&mut self, log: &mut CatalogLog, plan: impl FnOnce(&mut Self, &Catalog) -> Vec<Edit>) {
        if log.takes_edits() && self.is_reconciled() {
            let edits = plan(self, log.catalog());
            if !edits.is_empty() {
                log.propose(&edits);
            }
        }
    }

    fn expire_offsets(&mut self, log: &mut CatalogLog, now: Now) {
        if !log.takes_edits() {
            return;
        }
        // By its own wall clock, a new leader whose clock is fast would take groups off too early.
        let clock = &mut log.replica.clock;
        clock.lead(0, 0, now);
        let time =
            CatalogTime { now_ms: clock.read(now).unix_ms(), ahead_ms: clock.ahead_us() / 1000 };
        self.edit(log, |leader, catalog| {
            let retention_ms = leader.policy.kafka_group_retention_ms;
            let edits = leader.groups.expire_offsets(catalog, retention_ms, time);
            let count = edits.iter().filter(|edit| matches!(edit, Edit::Command(..))).count();
            if count > 0 {
                tracing::info!(
                    count,
                    "taking Kafka groups off topics that they have not used for \
                     kafka_group_retention_ms"
                );
            }
            edits
        });
    }

    /// Frees the names of the Kafka groups that have had no members and no offsets for a while.
    fn expire_names(&mut self, catalog: &Catalog, now_ms: u64) -> Vec<Edit> {
        let mut edits = Vec::new();
        for name in self.groups.expire_names(catalog, self.policy.kafka_group_retention_ms, now_ms)
        {
            for shard in self.groups.holders(&name) {
                self.out.tell_shard(shard, ShardMessage::ForgetGroup(name.clone()));
            }
            let key = GroupKey::kafka(&name);
            edits.extend(catalog.owners.contains_key(&key).then_some(Edit::Owner(key, None)));
        }
        edits
    }

    fn with_requests(
        &mut self,
        host: &mut HostNode<'_>,
        work: impl FnOnce(&mut AdminRequests, &mut RequestContext<'_>),
    ) {
        let mut context = RequestContext {
            can_commit: self.epoch != Lead::STAND_IN_EPOCH,
            agent: host.agent,
            policy: &self.policy,
            shards: &self.shards,
            groups: &self.groups,
            outlook: self.balancer.outlook,
            reconciled: self.reconciler.is_done(),
            log: host.log,
            memberships: &mut self.memberships,
            out: &mut self.out,
            now_ms: host.now.ms(),
        };
        work(&mut self.requests, &mut context);
    }

    fn with_snapshots(
        &mut self,
        host: &mut HostNode<'_>,
        work: impl FnOnce(&mut BackupSnapshots, &mut SnapshotContext<'_>),
    ) {
        let mut context = SnapshotContext {
            log: host.log,
            shards: &self.shards,
            out: &mut self.out,
            cluster_id: host.agent.cluster_id,
            is_ready: self.reconciler.is_done(),
            now: host.now,
        };
        work(&mut self.snapshots, &mut context);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::AdminAnswer;
    use crate::controller::fixtures::{self, WELL, settle};
    use crate::messages::remote::Reply;
    use crate::messages::{Event, Inventory, ShardStatus};
    use crate::model::ConnectionId;

    const SHARD: ShardId = ShardId(0);
    const ASKER: ConnectionId = ConnectionId::new(0, 1);

    /// A single node's catalog, and a leader of it.
    struct Rig {
        log: CatalogLog,
        agent: Agent,
        leader: CatalogLeader,
        answers: Vec<Result<AdminAnswer, RequestError>>,
    }

    impl Rig {
        fn new(stands_in: bool) -> Self {
            let (mut log, agent) = (fixtures::log(), fixtures::agent(1));
            let epoch = if stands_in { Lead::STAND_IN_EPOCH } else { log.replica.term() };
            let host = HostNode { log: &mut log, agent: &agent, now: Now::default() };
            let leader = CatalogLeader::new(epoch, Policy::default(), &host);
            Self { log, agent, leader, answers: Vec::new() }
        }

        /// Ends the roll call, as the node's only router does.
        fn report_members(&mut self) -> Vec<ShardMessage> {
            let router = ConnectionId { node_id: self.agent.node_id, ..ASKER };
            self.step(|leader, host| leader.on_client(ToController::Rejoined(router, 1), host))
        }

        /// Takes a step, lets the catalog commit, and returns what the shard has been sent.
        fn step(
            &mut self,
            step: impl FnOnce(&mut CatalogLeader, &mut HostNode<'_>),
        ) -> Vec<ShardMessage> {
            let host =
                &mut HostNode { log: &mut self.log, agent: &self.agent, now: Now::default() };
            step(&mut self.leader, host);
            for _ in 0..2 {
                self.leader.advance(host);
                settle(host.log);
            }
            let for_shard = |envelope| match envelope {
                Envelope::Order(SHARD, _, message) => Some(message),
                Envelope::Core(_, Event::Message(_, ToConnection::Answer(answer)))
                | Envelope::Reply(_, Reply::Client(ToConnection::Answer(answer))) => {
                    self.answers.push(answer);
                    None
                }
                other => panic!("{other:?}"),
            };
            self.leader.drain().filter_map(for_shard).collect()
        }

        fn hear(&mut self, message: FromShard) -> Vec<ShardMessage> {
            self.step(|leader, host| leader.on_shard(SHARD, message, host))
        }

        fn declare(&mut self) -> Vec<ShardMessage> {
            let request = AdminRequest::Declare { name: "t".to_owned(), partitions: 1 };
            self.step(|leader, host| leader.on_client(ToController::Ask(ASKER, request), host))
        }
    }

    #[test]
    fn a_new_leader_changes_nothing_until_it_has_compared_the_catalog_with_every_shard() {
        let mut rig = Rig::new(false);
        assert!(matches!(rig.declare()[..], [ShardMessage::ResendStatus]));
        rig.report_members();
        let sent = rig.hear(FromShard::ShardStatus(WELL));
        let [ShardMessage::AllMembers(_), ShardMessage::Inventory(id)] = sent[..] else {
            panic!("{sent:?}")
        };
        assert!(rig.log.catalog().named("t").is_err());
        rig.hear(FromShard::Inventory(id, Box::<Inventory>::default()));
        assert!(rig.log.catalog().named("t").is_ok());
        assert!(rig.answers.is_empty(), "the shard has not applied its command");
    }

    #[test]
    fn a_stand_in_refuses_changes_and_tells_a_shard_its_members_after_the_roll_call() {
        let mut rig = Rig::new(true);
        rig.declare();
        assert!(matches!(rig.answers[..], [Err(RequestError::MetadataReadOnly)]));
        let standing_in = ShardStatus { serving: None, stands_in: true, ..WELL };
        assert!(rig.hear(FromShard::ShardStatus(standing_in)).is_empty());
        let sent = rig.report_members();
        assert!(matches!(sent[..], [ShardMessage::AllMembers(_)]), "{sent:?}");
    }
}

//! What a request sees of the controller, and how each kind of plan begins.

use super::admission::{Admission, Need, NodeState, admit};
use super::owners::OwnerPlanner;
use super::plan::{Plan, Then};
use super::planner::Planner;
use super::{ages, queues};
use crate::catalog::{AdminAnswer, AdminRequest, CatalogLog, Edit, Joined};
use crate::cluster::{ClusterView, Lead, MemberPhase, Members, Order, Outlook, ScaleChange};
use crate::controller::agent::Agent;
use crate::controller::envelopes::Envelopes;
use crate::controller::shard_views::ShardViews;
use crate::groups::table::GroupTable;
use crate::groups::{Applicant, Memberships, Owners};
use crate::messages::internal::Envelope;
use crate::model::{ConnectionId, GroupName, Policy, RequestError, ShardId, TopicId};
use crate::shard::{Command, Tally};

/// The longest that a request about the members waits to hear from each of them.
const ROLL_CALL_MS: u64 = 2000;
/// A request waits no longer than this for a shard to elect a leader.
const ELECTION_MS: u64 = 3000;

#[derive(Debug)]
pub enum JobStage {
    /// The catalog's entry with this index has to be applied.
    Editing(u64, Plan),
    /// The plan's shards have to apply the commands with these serials.
    Applying {
        plan: Plan,
        serials: Vec<(ShardId, u64)>,
        /// And every node has to have the catalog's entry with this index.
        index: u64,
        tally: Tally,
    },
    /// These shards have yet to confirm a new member. Two replicas of one shard may both confirm.
    Assigning(Vec<ShardId>, Joined),
    Transferring(u64),
    /// A new member's address is being probed.
    Probing(u64, Order),
    /// This revision of the member list has to be written to the superblock.
    Ordering(u64),
    Done(AdminAnswer),
}

pub struct RequestContext<'a> {
    /// Whether this node leads the catalog, rather than stands in.
    pub can_commit: bool,
    pub agent: &'a Agent,
    pub policy: &'a Policy,
    pub shards: &'a ShardViews,
    pub groups: &'a GroupTable,
    pub outlook: Outlook,
    /// Whether the catalog and the shards are known to agree.
    pub reconciled: bool,
    pub log: &'a mut CatalogLog,
    pub memberships: &'a mut Memberships,
    pub out: &'a mut Envelopes,
    pub now_ms: u64,
}

impl RequestContext<'_> {
    fn cluster(&self) -> ClusterView<'_> {
        ClusterView { agent: self.agent, log: self.log, shards: self.shards }
    }

    pub(super) fn cluster_status(&self) -> AdminAnswer {
        AdminAnswer::Cluster(self.cluster().status(self.outlook))
    }

    /// Unless leaders are spread, the shards follow the catalog to this node.
    pub(super) fn have_shards_followed(&self) -> bool {
        let is_here =
            |lead: &Option<Lead>| lead.is_some_and(|lead| lead.node_id == self.agent.node_id);
        self.agent.members().spreads_leaders() || self.agent.map().shards.iter().all(is_here)
    }

    fn owners(&self) -> Owners<'_> {
        Owners { catalog: self.log.catalog(), groups: self.groups }
    }

    /// `new_groups` is how many groups the same entry makes before it.
    pub(super) fn plan(
        &self,
        request: &AdminRequest,
        new_groups: u64,
    ) -> Result<Plan, RequestError> {
        let (owners, can_commit) = (self.owners(), self.can_commit);
        let (request, principal) = match request {
            AdminRequest::By(principal, request) => (&**request, Some(principal)),
            bare => (bare, None),
        };
        if let Some(principal) = principal {
            owners.concerned(request).iter().try_for_each(|key| owners.check(principal, key))?;
        }
        let (shards, term) = (self.shards.count(), self.log.replica.term());
        let planner =
            Planner { catalog: owners.catalog, policy: self.policy, shards, term, new_groups };
        let mut plan = planner.plan(request)?;
        ages::complete(request, &mut plan, owners.catalog)?;
        // With no majority, a request that only reads the catalog must still be served.
        if can_commit {
            queues::keep_topic(request, &mut plan, owners.catalog);
        }
        OwnerPlanner { owners, principal, can_commit }.complete(request, &mut plan)?;
        Ok(plan)
    }

    /// The error for a request that has waited in vain, since this time, for a shard's leader.
    pub(super) fn leaderless(
        &self,
        since_ms: u64,
        is_needed: impl Fn(ShardId) -> bool,
    ) -> Option<RequestError> {
        let has_waited = self.agent.monitor.has_started() && self.now_ms >= since_ms + ELECTION_MS;
        let mut needed = self.shards.ids().filter(|id| has_waited && is_needed(*id));
        let shard = needed.find(|id| self.agent.map().lead(*id).is_none())?;
        Some(RequestError::Leaderless(shard.0))
    }

    /// `plan` is `None` for a request that the catalog, as it is here, refuses.
    pub(super) fn admit(&self, plan: Option<&Plan>, asked_ms: u64) -> Admission {
        let need = plan.map_or(Need::Read, Need::of);
        // A shard that has no leader holds up only what has to know of every shard.
        let removes =
            plan.is_some_and(|plan| matches!(plan.then, Then::Order(_, Order::Remove, _)));
        let node = match self.can_commit {
            true => NodeState::Leading {
                reconciled: self.reconciled || need != Need::Edit,
                takes_edits: self.log.takes_edits(),
                reconfiguring: removes && self.cluster().group_statuses().is_none(),
            },
            false => NodeState::StandingIn,
        };
        // A node that another cluster has claimed may answer only to show what it has itself.
        let is_claimed = self.agent.monitor.is_claimed && (need != Need::Read || plan.is_none());
        let awaits_members = matches!(need, Need::Status | Need::Order)
            && self.now_ms < asked_ms + ROLL_CALL_MS
            && !self.cluster().is_confirmed(asked_ms);
        match admit(need, node, self.agent.monitor.has_started()) {
            Admission::Serve if is_claimed => Admission::Refuse(RequestError::Claimed),
            Admission::Serve if awaits_members => Admission::Wait,
            admission => admission,
        }
    }

    /// Whether each shard has its part of a topic. One that has not would call the topic unknown.
    pub(super) fn is_created(&self, id: TopicId) -> bool {
        let creates = |command: &Command| {
            matches!(command, Command::CreateTopic { topic, .. } | Command::ExtendDlq { topic, .. }
                if topic.dlq() == id.dlq())
        };
        self.log.catalog().queues.iter().all(|(shard, queue)| {
            let creation = queue.pending.iter().rfind(|(_, command)| creates(command));
            creation.is_none_or(|(serial, _)| self.shards.has_applied(*shard, *serial))
        })
    }

    pub(super) fn applying(&self, plan: Plan) -> JobStage {
        let serials = self.log.catalog().outstanding(plan.shards.iter().copied());
        let index = if plan.promises_catalog() { self.log.changed_at() } else { 0 };
        JobStage::Applying { plan, serials, index, tally: [0; 2] }
    }

    /// Goes on with a plan whose shards have applied its commands, and counted `tally`.
    pub(super) fn conclude(
        &mut self,
        correlation_id: u64,
        connection: ConnectionId,
        then: Then,
        tally: Tally,
    ) -> Result<JobStage, RequestError> {
        Ok(match then {
            Then::Answer(answer) => JobStage::Done(answer),
            Then::Count => JobStage::Done(AdminAnswer::Count(tally[0])),
            Then::Moved => JobStage::Done(AdminAnswer::Moved(tally[0], tally[1])),
            Then::Purged => JobStage::Done(AdminAnswer::Purged(tally[0], tally[1])),
            Then::ClusterStatus => JobStage::Done(self.cluster_status()),
            Then::Join(applicant) => {
                self.check_applicant(&applicant)?;
                let joined =
                    self.memberships.join(connection, applicant, correlation_id, self.out)?;
                JobStage::Assigning(joined.route.distinct_shards(), joined)
            }
            Then::Transfer(to) => JobStage::Transferring(self.successor(to)?),
            Then::Configure(change) => self.configure(change)?,
            Then::Order(id, order, is_probed) => {
                match (self.cluster().after(id, &order)?, &order) {
                    (None, _) => JobStage::Done(self.cluster_status()),
                    (Some(_), Order::Add { peer, .. })
                        if !is_probed && !self.cluster().members().nodes.contains_key(&id) =>
                    {
                        self.out.push(Envelope::Probe(correlation_id, id, peer.clone()));
                        JobStage::Probing(id, order)
                    }
                    (Some(members), _) => {
                        tracing::info!(node_id = id, ?order, "changing the members");
                        self.revise(members)
                    }
                }
            }
        })
    }

    fn configure(&mut self, change: ScaleChange) -> Result<JobStage, RequestError> {
        let Some(members) = self.cluster().members().configured(change)? else {
            return Ok(JobStage::Done(self.cluster_status()));
        };
        tracing::info!(settings = ?members.scale, "changing how the cluster is laid out");
        Ok(self.revise(members))
    }

    fn revise(&mut self, members: Members) -> JobStage {
        let revision = members.revision;
        self.log.propose(&[Edit::Members(members)]);
        JobStage::Ordering(revision)
    }

    /// The node that a transfer goes to.
    fn successor(&self, to: Option<u64>) -> Result<u64, RequestError> {
        let (replica, own_id) = (&self.log.replica, self.agent.node_id);
        let is_fit = |to: &u64| {
            self.agent.members().phase_in(GroupName::Catalog, *to) == Some(MemberPhase::Active)
                && replica.successors().any(|successor| successor == *to)
        };
        let to = to.map(|id| if id == AdminRequest::WHOEVER_LEADS { own_id } else { id });
        let successor = to.or_else(|| replica.successors().next());
        successor.filter(|to| *to == own_id || is_fit(to)).ok_or(RequestError::NoSuccessor)
    }

    /// The group may have been deleted or handed over since the request was planned.
    fn check_applicant(&self, applicant: &Applicant) -> Result<(), RequestError> {
        self.log.catalog().topic(applicant.route.topic)?;
        if self.log.catalog().group(applicant.group).is_none() {
            return Err(RequestError::UnknownGroup);
        }
        let Some((principal, key)) = &applicant.principal else { return Ok(()) };
        self.owners().check(principal, key)
    }
}

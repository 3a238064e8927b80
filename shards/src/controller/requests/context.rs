//! What a request sees of the controller, and how each kind of plan begins.

use super::admission::{Need, NodeState};
use super::planned::Then;
use crate::catalog::{AdminAnswer, AdminRequest, CatalogLog, Edit, Joined};
use crate::cluster::{Cluster, Lead, MemberPhase, Members, Order, Outlook, ScaleChange};
use crate::controller::agent::Agent;
use crate::controller::outgoing::Outgoing;
use crate::controller::shard_views::ShardViews;
use crate::groups::table::GroupTable;
use crate::groups::{Applicant, Memberships, Owners};
use crate::messages::internal::Envelope;
use crate::model::{ConnectionId, GroupName, Policy, RequestError, Route, ShardId};
use crate::reports::Collector;
use crate::shard::{Command, Tally};

/// The longest wait for a commit, or for a shard to read from its disk.
pub const PATIENCE_MS: u64 = 10_000;
/// The longest that a request about the members waits to hear from each of them.
const ROLL_CALL_MS: u64 = 2000;
/// A request waits no longer than this for a shard to elect a leader.
const ELECTION_MS: u64 = 3000;

/// How far a request has come.
#[derive(Debug)]
pub enum Stage {
    /// The catalog's entry with this index has to be applied.
    Editing(u64, Route, Then),
    /// The topic's shards have to apply the commands with these serials.
    Applying {
        route: Route,
        serials: Vec<(ShardId, u64)>,
        /// And every node has to have the catalog's entry with this index.
        index: u64,
        edited: bool,
        tally: Tally,
        then: Then,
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

/// What a request may use of the controller.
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
    pub collector: &'a mut Collector,
    pub out: &'a mut Outgoing,
    pub now_ms: u64,
}

impl RequestContext<'_> {
    pub(super) fn cluster(&self) -> Cluster<'_> {
        self.agent.cluster(self.log, self.shards, self.outlook)
    }

    /// Unless leaders are spread, the shards follow the catalog to this node.
    pub(super) fn have_shards_followed(&self) -> bool {
        let is_here =
            |lead: &Option<Lead>| lead.is_some_and(|lead| lead.node_id == self.agent.node_id());
        self.agent.members().spreads_leaders() || self.agent.map().shards.iter().all(is_here)
    }

    pub(super) fn owners(&self) -> Owners<'_> {
        Owners { catalog: self.log.catalog(), groups: self.groups }
    }

    /// The error for a request with this deadline, if it has waited in vain for a shard's leader.
    pub(super) fn leaderless(
        &self,
        deadline_ms: u64,
        is_needed: impl Fn(ShardId) -> bool,
    ) -> Option<RequestError> {
        let has_waited = self.agent.monitor().has_started()
            && self.now_ms + PATIENCE_MS >= deadline_ms + ELECTION_MS;
        let mut needed = self.shards.ids().filter(|id| has_waited && is_needed(*id));
        needed
            .find(|id| self.agent.map().lead(*id).is_none())
            .map(|id| RequestError::Leaderless(id.0))
    }

    pub(super) fn node_state(&self, need: Need, request: &AdminRequest) -> NodeState {
        // A shard that has no leader holds up only what has to know of every shard.
        let needs_configuration = matches!(request, AdminRequest::Order(_, Order::Remove));
        match self.can_commit {
            true => NodeState::Leading {
                reconciled: self.reconciled || !matches!(need, Need::Edit),
                takes_edits: self.log.takes_edits(),
                reconfiguring: needs_configuration && !self.cluster().is_configured(),
            },
            false => NodeState::StandingIn,
        }
    }

    pub(super) fn awaits_members(&self, need: Need, asked_ms: u64) -> bool {
        matches!(need, Need::Status | Need::Order)
            && self.now_ms < asked_ms + ROLL_CALL_MS
            && !self.cluster().is_confirmed(asked_ms)
    }

    /// Whether each shard has its part of a topic. One that has not would call the topic unknown.
    pub(super) fn is_created(&self, route: &Route) -> bool {
        let creates = |(_, command): &&(u64, Command)| {
            matches!(command, Command::CreateTopic { topic, .. } | Command::ExtendDlq { topic, .. }
                if topic.dlq() == route.topic.dlq())
        };
        let queues = self.log.catalog().queues.iter();
        let creations = queues
            .filter_map(|(shard, queue)| Some((*shard, queue.pending.iter().rfind(creates)?.0)));
        self.shards.have_applied(&creations.collect::<Vec<_>>())
    }

    pub(super) fn applying(&self, route: Route, edited: bool, then: Then) -> Stage {
        let serials = self.log.catalog().outstanding(&route);
        // Joining a group that exists promises nothing about the catalog.
        let is_rejoin = !edited && matches!(then, Then::Join(_));
        let index = if is_rejoin { 0 } else { self.log.changed_at() };
        Stage::Applying { route, serials, index, edited, tally: [0; 2], then }
    }

    pub(super) fn order(
        &mut self,
        correlation_id: u64,
        id: u64,
        order: Order,
        is_probed: bool,
    ) -> Result<Stage, RequestError> {
        Ok(match (self.cluster().after(id, &order)?, &order) {
            (None, _) => Stage::Done(AdminAnswer::Cluster(self.cluster().status())),
            (Some(_), Order::Add { peer, .. })
                if !is_probed && !self.cluster().members().nodes.contains_key(&id) =>
            {
                self.out.push(Envelope::Probe(correlation_id, id, peer.clone()));
                Stage::Probing(id, order)
            }
            (Some(members), _) => {
                tracing::info!(node_id = id, ?order, "changing the members");
                self.revise(members)
            }
        })
    }

    pub(super) fn configure(&mut self, change: ScaleChange) -> Result<Stage, RequestError> {
        let Some(members) = self.cluster().configured(change)? else {
            return Ok(Stage::Done(AdminAnswer::Cluster(self.cluster().status())));
        };
        tracing::info!(settings = ?members.scale, "changing how the cluster is laid out");
        Ok(self.revise(members))
    }

    fn revise(&mut self, members: Members) -> Stage {
        let revision = members.revision;
        self.log.propose(&[Edit::Members(members)]);
        Stage::Ordering(revision)
    }

    pub(super) fn transfer(&self, to: Option<u64>) -> Result<Stage, RequestError> {
        let replica = self.log.replica();
        let stays = |to: &u64| {
            self.agent.members().phase_in(GroupName::Catalog, *to) == Some(MemberPhase::Active)
        };
        let is_fit = |to: &u64| {
            *to == self.agent.node_id()
                || (stays(to) && replica.successors().any(|successor| successor == *to))
        };
        let to =
            to.map(|id| if id == AdminRequest::WHOEVER_LEADS { self.agent.node_id() } else { id });
        let successor = to.or_else(|| replica.successor()).filter(is_fit);
        successor.map(Stage::Transferring).ok_or(RequestError::NoSuccessor)
    }

    /// The group may have been deleted or handed over since the request was planned.
    pub(super) fn join(
        &mut self,
        correlation_id: u64,
        connection: ConnectionId,
        applicant: Applicant,
        route: Route,
    ) -> Result<Joined, RequestError> {
        let topic =
            self.log.catalog().topics.get(&route.topic).ok_or(RequestError::UnknownTopic)?;
        if topic.groups.values().all(|known| known.id != applicant.group) {
            return Err(RequestError::UnknownGroup);
        }
        if let Some((principal, key)) = &applicant.principal {
            self.owners().check(principal, key)?;
        }
        self.memberships.join(connection, applicant, route, correlation_id, self.out)
    }
}

//! Sees each request through: the catalog's commit, the shards' commits, and the answer.

use std::collections::{BTreeMap, VecDeque};

use mortarmq_storage::record::PayloadWriter;

use super::Controller;
use super::plan::{Plan, Then, plan};
use crate::mail::internal::{Envelope, ShardMail, Subscriber};
use crate::mail::{
    AdminAnswer, AdminRequest, Event, Joined, Query, QueryAnswer, ToConnection, ToController,
};
use crate::model::report::MemberReport;
use crate::model::{
    ConnectionId, GroupId, Level, MemberId, PartitionId, Refusal, Role, Route, ShardId,
};
use crate::state::Tally;
use crate::state::catalog::Edit;
use crate::stored::Control;

/// A request waits this long for an election to end, before the node takes itself to be cut off.
pub(super) const ELECTION_MS: u64 = 1500;
/// The longest wait for a commit, or for a shard to read from its disk.
const PATIENCE_MS: u64 = 10_000;

#[derive(Debug)]
struct Job {
    connection: ConnectionId,
    deadline_ms: u64,
    stage: Stage,
}

#[derive(Debug)]
enum Stage {
    /// The catalog's entry with this index has to be applied.
    Editing(u64, Route, Then),
    Obeying {
        route: Route,
        needs: Vec<(ShardId, u64)>,
        edited: bool,
        tally: Tally,
        then: Then,
    },
    /// This many shards have yet to take a new member in.
    Seating(usize, Joined),
    /// One for each ticket from the job's own on.
    Querying(Vec<Option<QueryAnswer>>),
    Transferring(u64),
    Upgrading,
}

#[derive(Debug, Default)]
pub(super) struct Agenda {
    /// Waiting for the edit before them or for an election, each with its deadline.
    parked: VecDeque<(ConnectionId, AdminRequest, u64)>,
    jobs: BTreeMap<u64, Job>,
    /// The index of the last edit.
    edit: u64,
    last_member: u64,
}

impl Agenda {
    /// The node that leadership is being handed to.
    pub fn successor(&self) -> Option<u64> {
        self.jobs.values().find_map(|job| match job.stage {
            Stage::Transferring(successor) => Some(successor),
            _ => None,
        })
    }
}

impl Controller {
    pub(super) fn on_client(&mut self, mail: ToController) {
        match mail {
            ToController::Ask(connection, request) => {
                self.begin(connection, request, self.now.ms() + PATIENCE_MS)
            }
            ToController::Resized(member, window) => {
                self.memberships
                    .report_mut(member)
                    .into_iter()
                    .for_each(|report| report.window = window);
            }
            ToController::Leave(member) => self.leave(member),
            ToController::Closed(connection) => {
                self.agenda.parked.retain(|(asker, ..)| *asker != connection);
                self.agenda.jobs.retain(|_, job| job.connection != connection);
                self.memberships
                    .members_of(connection)
                    .into_iter()
                    .for_each(|member| self.leave(member));
            }
        }
    }

    pub(super) fn answer(
        &mut self,
        connection: ConnectionId,
        answer: Result<AdminAnswer, Refusal>,
    ) {
        self.send(connection, ToConnection::Answer(answer));
    }

    pub(super) fn send(&mut self, connection: ConnectionId, mail: ToConnection) {
        self.outbox.push(Envelope::Core(connection.core, Event::Mail(connection, mail)));
    }

    fn begin(&mut self, connection: ConnectionId, request: AdminRequest, deadline_ms: u64) {
        let planned = plan(
            &request,
            &self.catalog,
            &self.options.policy,
            self.options.shards,
            self.replica.term(),
        );
        let edits = matches!(planned, Ok(Plan::Shards(_, Some(_), _)));
        let is_status = matches!(request, AdminRequest::ClusterStatus);
        let undecided = match self.is_able() {
            true => !self.reconciler.is_done() || (is_status && self.is_switching()),
            false => self.is_electing(),
        };
        let planned = match (&request, self.health.role, self.health.leader_id) {
            (AdminRequest::Report(_), ..) => planned,
            // A follower's shards refuse the publishes, and fence their retries.
            (AdminRequest::Resolve(_), ..) if planned.is_ok() && self.has_started() => planned,
            // A leader of the first release knows neither of these.
            (AdminRequest::ClusterStatus | AdminRequest::Upgrade, Role::Follower, Some(leader))
                if self.levels.known_by(leader) == Some(Level::FIRST) =>
            {
                planned
            }
            (_, Role::Follower, Some(leader)) => Err(Refusal::NotLeader(leader)),
            _ if undecided || (edits && self.is_able() && !self.may_edit()) => {
                return self.agenda.parked.push_back((connection, request, deadline_ms));
            }
            _ if self.is_able() || is_status => planned,
            (AdminRequest::Resolve(_), ..) => Err(Refusal::ReadOnly),
            _ if edits || !self.has_started() => Err(Refusal::MetadataReadOnly),
            _ => planned,
        };
        let stage = match planned {
            Err(refusal) => return self.answer(connection, Err(refusal)),
            Ok(Plan::Answer(answer)) => return self.answer(connection, Ok(answer)),
            Ok(Plan::Survey(filter)) => return self.survey(connection, filter),
            Ok(Plan::Query(queries)) => return self.query(connection, queries),
            Ok(Plan::Shards(route, Some(edit), then)) => {
                Stage::Editing(self.propose(&[edit]), route, then)
            }
            Ok(Plan::Shards(route, None, then)) => self.obeying(route, false, then),
            Ok(Plan::ClusterStatus) => {
                return self.answer(connection, Ok(AdminAnswer::Cluster(self.cluster_status())));
            }
            Ok(Plan::Upgrade) => match self.begin_upgrade() {
                Ok(()) => Stage::Upgrading,
                Err(refusal) => return self.answer(connection, Err(refusal)),
            },
            Ok(Plan::Transfer(to)) => {
                let own = self.options.node_id;
                match to
                    .or_else(|| self.replica.successor())
                    .filter(|to| *to == own || self.replica.is_in_sync(*to))
                {
                    Some(successor) => Stage::Transferring(successor),
                    None => return self.answer(connection, Err(Refusal::NoSuccessor)),
                }
            }
        };
        let ticket = self.tickets(1);
        self.advance(ticket, Job { connection, deadline_ms: self.now.ms() + PATIENCE_MS, stage });
    }

    pub(super) fn may_edit(&self) -> bool {
        self.is_settled() && self.reconciler.is_done()
    }

    /// Whether it leads, and has applied all that it proposed.
    pub(super) fn is_settled(&self) -> bool {
        self.replica.leading().is_some()
            && self.replica.takes_proposals()
            && self.replica.applied() >= self.agenda.edit
    }

    pub(super) fn propose(&mut self, edits: &[Edit]) -> u64 {
        let mut payload = PayloadWriter::default();
        for edit in edits {
            payload.control(|out| edit.append(self.catalog.level, out));
        }
        self.agenda.edit = self.replica.propose(payload.finish());
        self.agenda.edit
    }

    fn obeying(&self, route: Route, edited: bool, then: Then) -> Stage {
        Stage::Obeying {
            needs: self.catalog.outstanding(&route),
            route,
            edited,
            tally: [0; 2],
            then,
        }
    }

    /// Refuses the requests whose edit may never commit. It must run before another leader's
    /// entries are applied.
    pub(super) fn abandon_edits(&mut self) {
        self.agenda.edit = 0;
        let editing =
            self.agenda.jobs.extract_if(.., |_, job| matches!(job.stage, Stage::Editing(..)));
        for (_, job) in editing.collect::<Vec<_>>() {
            self.answer(job.connection, Err(Refusal::MetadataReadOnly));
        }
    }

    /// Goes on with every request that can.
    pub(super) fn advance_requests(&mut self) {
        for (ticket, job) in std::mem::take(&mut self.agenda.jobs) {
            self.advance(ticket, job);
        }
        // A node that is still recovering is worth waiting for, however long it takes.
        let is_late = |parked: &mut (_, _, u64)| self.started && parked.2 <= self.now.ms();
        for (connection, ..) in
            std::iter::from_fn(|| self.agenda.parked.pop_front_if(is_late)).collect::<Vec<_>>()
        {
            self.answer(connection, Err(Refusal::Busy));
        }
        for _ in 0..self.agenda.parked.len() {
            if self.is_able() && !self.may_edit() {
                break;
            }
            let Some((connection, request, deadline_ms)) = self.agenda.parked.pop_front() else {
                break;
            };
            self.begin(connection, request, deadline_ms);
        }
    }

    fn advance(&mut self, ticket: u64, mut job: Job) {
        let cut_off = !self.is_able() && !self.is_electing();
        let answer = loop {
            job.stage = match job.stage {
                Stage::Editing(index, route, then) if self.replica.applied() >= index => {
                    self.obeying(route, true, then)
                }
                Stage::Obeying { route, needs, edited, tally, then }
                    if needs.iter().all(|(shard, serial)| self.has_obeyed(*shard, *serial))
                        || (cut_off && !edited) =>
                {
                    match then {
                        Then::Answer(answer) => break Ok(answer),
                        Then::Count => break Ok(AdminAnswer::Count(tally[0])),
                        Then::Moved => break Ok(AdminAnswer::Moved(tally[0], tally[1])),
                        Then::Join { group, address, window } => {
                            let report = MemberReport { id: self.next_member(), address, window };
                            match self.join(ticket, job.connection, group, route, report) {
                                Ok(stage) => stage,
                                Err(refusal) => break Err(refusal),
                            }
                        }
                    }
                }
                Stage::Seating(shards, joined)
                    if shards == 0 || self.now.ms() >= job.deadline_ms =>
                {
                    break Ok(AdminAnswer::Joined(joined));
                }
                Stage::Querying(findings) if findings.iter().all(Option::is_some) => {
                    break Ok(AdminAnswer::QueryAnswers(findings.into_iter().flatten().collect()));
                }
                Stage::Transferring(successor) if self.replica.leader() == Some(successor) => {
                    break Ok(AdminAnswer::Leader(successor));
                }
                Stage::Upgrading if self.level_in_force() == Level::KNOWN => {
                    break Ok(AdminAnswer::Level(Level::KNOWN));
                }
                Stage::Editing(..) | Stage::Obeying { .. } | Stage::Upgrading if cut_off => {
                    break Err(Refusal::MetadataReadOnly);
                }
                _ if self.now.ms() >= job.deadline_ms => break Err(Refusal::Busy),
                _ => return drop(self.agenda.jobs.insert(ticket, job)),
            };
        };
        self.answer(job.connection, answer);
    }

    fn next_member(&mut self) -> MemberId {
        self.agenda.last_member = self.agenda.last_member.max(self.replica.term() << 32) + 1;
        MemberId(self.agenda.last_member)
    }

    fn join(
        &mut self,
        ticket: u64,
        connection: ConnectionId,
        group: GroupId,
        route: Route,
        report: MemberReport,
    ) -> Result<Stage, Refusal> {
        if let (Role::Follower, Some(leader)) = (self.health.role, self.health.leader_id) {
            return Err(Refusal::NotLeader(leader));
        }
        let topic = self.catalog.topics.get(&route.topic).ok_or(Refusal::UnknownTopic)?;
        topic.groups.values().find(|known| known.id == group).ok_or(Refusal::UnknownGroup)?;
        let member = report.id;
        self.memberships.join(group, &route, Subscriber { member, connection }, report)?;
        let shards = self.rebalance(group, ticket);
        let (membership_epoch, assignment_epoch) = self.memberships.groups[&group].epochs;
        let group_wire_id = ((group.0 - 1) % u64::from(u16::MAX)) as u16 + 1;
        Ok(Stage::Seating(
            shards,
            Joined { member, group, group_wire_id, route, membership_epoch, assignment_epoch },
        ))
    }

    fn leave(&mut self, member: MemberId) {
        self.memberships.leave(member).map(|group| self.rebalance(group, 0));
    }

    /// Returns how many shards were told.
    fn rebalance(&mut self, group: GroupId, ticket: u64) -> usize {
        let assignments = self.memberships.rebalance(group, ticket);
        let shards = assignments.len();
        let mail = assignments
            .into_iter()
            .map(|(shard, assignment)| Envelope::Shard(shard, ShardMail::Assign(assignment)));
        self.outbox.extend(mail);
        shards
    }

    pub(super) fn on_assigned(&mut self, ticket: u64) {
        if let Some(Job { stage: Stage::Seating(shards, _), .. }) =
            self.agenda.jobs.get_mut(&ticket)
        {
            *shards -= 1;
        }
    }

    pub(super) fn on_obeyed(&mut self, shard: ShardId, serial: u64, counts: Tally) {
        for job in self.agenda.jobs.values_mut() {
            if let Stage::Obeying { needs, tally, .. } = &mut job.stage
                && needs.contains(&(shard, serial))
            {
                *tally = [tally[0] + counts[0], tally[1] + counts[1]];
            }
        }
    }

    fn query(&mut self, connection: ConnectionId, queries: Vec<(PartitionId, Query)>) {
        let shard_of = |id: PartitionId| {
            let topic = self.catalog.topics.get(&id.topic()).ok_or(Refusal::UnknownTopic)?;
            topic
                .route
                .shards
                .get(usize::from(id.number()))
                .copied()
                .ok_or(Refusal::UnknownPartition)
        };
        let shards: Vec<_> = match queries.iter().map(|(id, _)| shard_of(*id)).collect() {
            Ok(shards) => shards,
            Err(refusal) => return self.answer(connection, Err(refusal)),
        };
        let first = self.tickets(queries.len() as u64 + 1);
        let stage = Stage::Querying(queries.iter().map(|_| None).collect());
        for ((ticket, shard), (partition, query)) in (first..).zip(shards).zip(queries) {
            self.outbox.push(Envelope::Shard(shard, ShardMail::Query(ticket, partition, query)));
        }
        self.advance(first, Job { connection, deadline_ms: self.now.ms() + PATIENCE_MS, stage });
    }

    pub(super) fn on_found(&mut self, ticket: u64, finding: Result<QueryAnswer, Refusal>) {
        let Some((&first, job)) = self.agenda.jobs.range_mut(..=ticket).next_back() else {
            return;
        };
        let Stage::Querying(findings) = &mut job.stage else { return };
        match (findings.get_mut((ticket - first) as usize), finding) {
            (None, _) => {}
            (Some(slot), Ok(finding)) => *slot = Some(finding),
            (Some(_), Err(refusal)) => {
                let connection = job.connection;
                self.agenda.jobs.remove(&first);
                self.answer(connection, Err(refusal));
            }
        }
    }
}

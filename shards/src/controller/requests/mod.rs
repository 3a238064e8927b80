//! Sees each request through: the catalog's commit, the shards' commits, and the answer.

mod admission;
pub(super) mod ages;
mod context;
mod dlqs;
mod kafka;
pub(super) mod keys;
mod owners;
mod plan;
mod queues;

use std::collections::{BTreeMap, VecDeque};

use self::admission::{Admission, Need, admit};
pub use self::context::RequestContext;
use self::owners::Planner;
use self::plan::{Plan, Then, plan};
use super::outgoing::{Audience, Outgoing};
use crate::messages::internal::Envelope;
use crate::messages::remote::RpcClientMessage;
use crate::messages::{AdminAnswer, AdminRequest, Joined, QueryAnswer, ToController};
use crate::model::{ConnectionId, Order, RequestError, Route, ShardId};
use crate::state::Tally;

/// The longest wait for a commit, or for a shard to read from its disk.
const PATIENCE_MS: u64 = 10_000;
/// While so many requests wait, edits are spaced out, or their syncs would delay those of messages.
/// A longer queue is worked off at once, to stay within `PATIENCE_MS`.
const SPACED_QUEUE: std::ops::Range<usize> = 8..1000;
const SPACING_MS: u64 = 3;

#[derive(Debug, Default)]
pub struct Requests {
    /// Waiting for the edit before them or for an election, each with its deadline.
    waiting: VecDeque<(ConnectionId, AdminRequest, u64)>,
    /// Under way, by correlation id.
    jobs: BTreeMap<u64, Job>,
}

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
    /// One answer for each correlation id starting at the job's own.
    Querying(Vec<Option<QueryAnswer>>),
    Transferring(u64),
    /// A new member's address is being probed.
    Probing(u64, Order),
    /// This revision of the member list has to be written to the superblock.
    Ordering(u64),
    Done(AdminAnswer),
}

impl Requests {
    pub fn ask(&mut self, asker: ConnectionId, request: AdminRequest, on: &mut RequestContext<'_>) {
        self.begin(asker, request, on.now_ms + PATIENCE_MS, on);
    }

    /// Drops the requests of the connections that have ended.
    pub fn close(&mut self, has_ended: impl Fn(ConnectionId) -> bool) {
        self.waiting.retain(|(asker, ..)| !has_ended(*asker));
        self.jobs.retain(|_, job| !has_ended(job.connection));
    }

    /// The node that leadership is being handed to.
    pub fn successor(&self) -> Option<u64> {
        self.jobs.values().find_map(|job| match job.stage {
            Stage::Transferring(successor) => Some(successor),
            _ => None,
        })
    }

    /// Refuses the requests whose edit may never commit. It must run before another leader's
    /// entries are applied.
    pub fn abandon_edits(&mut self, out: &mut Outgoing) {
        for (_, job) in self
            .jobs
            .extract_if(.., |_, job| matches!(job.stage, Stage::Editing(..) | Stage::Ordering(_)))
        {
            out.answer(job.connection, Err(RequestError::MetadataReadOnly));
        }
    }

    /// Goes on with every request that can.
    pub fn advance(&mut self, on: &mut RequestContext<'_>) {
        for (correlation_id, job) in std::mem::take(&mut self.jobs) {
            self.advance_job(correlation_id, job, on);
        }
        // A node that is still recovering is worth waiting for, however long it takes.
        while on.monitor.has_started()
            && let Some((asker, ..)) = self.waiting.pop_front_if(|(.., ms)| *ms <= on.now_ms)
        {
            on.out.answer(asker, Err(RequestError::Busy));
        }
        while let Some(error) =
            self.waiting.front().and_then(|(.., ms)| on.leaderless(*ms, |_| true))
        {
            if let Some((asker, ..)) = self.waiting.pop_front() {
                on.out.answer(asker, Err(error));
            }
        }
        for _ in 0..self.waiting.len() {
            if on.monitor.can_commit() && !on.log.takes_edits() {
                break;
            }
            let Some((asker, request, deadline_ms)) = self.waiting.pop_front() else { break };
            self.begin(asker, request, deadline_ms, on);
        }
    }

    pub fn on_assigned(&mut self, shard: ShardId, correlation_id: u64) {
        if let Some(Job { stage: Stage::Assigning(shards, _), .. }) =
            self.jobs.get_mut(&correlation_id)
        {
            shards.retain(|awaited| *awaited != shard);
        }
    }

    pub fn on_probed(
        &mut self,
        correlation_id: u64,
        found: Result<(), RequestError>,
        out: &mut Outgoing,
    ) {
        let Some(Job { connection, deadline_ms, stage: Stage::Probing(id, order) }) =
            self.jobs.remove(&correlation_id)
        else {
            return;
        };
        match found {
            Ok(()) => {
                self.waiting.push_front((connection, AdminRequest::Probed(id, order), deadline_ms))
            }
            Err(error) => out.answer(connection, Err(error)),
        }
    }

    pub fn on_applied(&mut self, shard: ShardId, serial: u64, counts: Tally) {
        for job in self.jobs.values_mut() {
            if let Stage::Applying { serials, tally, .. } = &mut job.stage
                && serials.contains(&(shard, serial))
            {
                *tally = [tally[0] + counts[0], tally[1] + counts[1]];
            }
        }
    }

    pub fn on_query_result(
        &mut self,
        correlation_id: u64,
        result: Result<QueryAnswer, RequestError>,
        out: &mut Outgoing,
    ) {
        let Some((&first, job)) = self.jobs.range_mut(..=correlation_id).next_back() else {
            return;
        };
        let Stage::Querying(answers) = &mut job.stage else { return };
        match (answers.get_mut((correlation_id - first) as usize), result) {
            (None, _) => {}
            (Some(slot), Ok(answer)) => *slot = Some(answer),
            (Some(_), Err(error)) => {
                out.answer(job.connection, Err(error));
                self.jobs.remove(&first);
            }
        }
    }

    fn begin(
        &mut self,
        connection: ConnectionId,
        request: AdminRequest,
        deadline_ms: u64,
        on: &mut RequestContext<'_>,
    ) {
        let term = on.log.replica().term();
        let (catalog, can_commit) = (on.log.catalog(), on.monitor.can_commit());
        let plain = &|bare: &AdminRequest| {
            let plan = plan(bare, catalog, on.policy, on.shards.count(), term)?;
            // With no majority, a request that only reads the catalog must still be served.
            let may_keep = can_commit && !matches!(bare, AdminRequest::PlaceSlots);
            Ok(if may_keep { queues::keep_topic(bare, plan, catalog) } else { plan })
        };
        let planned = Planner { owners: on.owners(), can_commit, plain }.plan(&request);
        if on.out.audience() == Audience::Nobody {
            match (&request, &planned) {
                (AdminRequest::Resolve(_), Err(_)) if !connection.is_remote() => {
                    let message = RpcClientMessage::Controller(
                        connection,
                        ToController::Ask(connection, request),
                    );
                    return on.out.push(Envelope::RpcClient(connection.core, message));
                }
                (
                    AdminRequest::Resolve(_)
                    | AdminRequest::Lookup { .. }
                    | AdminRequest::ClusterStatus,
                    Ok(_),
                ) => {}
                _ => return on.out.answer(connection, Err(RequestError::MetadataReadOnly)),
            }
        }
        let need = match (&request, &planned) {
            (AdminRequest::Report(_), _) => Need::Nothing,
            (AdminRequest::Resolve(_), Ok(_)) => Need::KnownRoute,
            (AdminRequest::Resolve(_), Err(_)) => Need::UnknownRoute,
            (AdminRequest::ClusterStatus, _) => Need::Status,
            (_, Ok(Plan::Order(..) | Plan::Configure(_))) => Need::Order,
            (_, Ok(Plan::Shards(_, Some(_), _))) => Need::Edit,
            _ => Need::Read,
        };
        let planned = match admit(need, on.node_state(need, &request), on.monitor.has_started()) {
            Admission::Serve if on.monitor.is_claimed() && !need.is_met_alone(planned.is_ok()) => {
                Err(RequestError::Claimed)
            }
            Admission::Serve if !on.awaits_members(need, deadline_ms - PATIENCE_MS) => planned,
            Admission::Serve | Admission::Wait => {
                return self.waiting.push_back((connection, request, deadline_ms));
            }
            Admission::Refuse(error) => Err(error),
        };
        // A query takes one correlation id for each partition.
        let queries = if let Ok(Plan::Query(queries)) = &planned { queries.len() } else { 0 };
        let correlation_id = on.out.correlation_ids(queries as u64 + 1);
        let stage = match planned {
            Ok(Plan::Report(filter)) => return on.collector.request(connection, filter),
            Ok(Plan::Answer(answer)) => Ok(Stage::Done(answer)),
            Ok(Plan::ClusterStatus) => Ok(Stage::Done(AdminAnswer::Cluster(on.cluster().status()))),
            Ok(Plan::Shards(route, Some(edit), then)) => {
                let index = on.log.propose(&[edit]);
                if SPACED_QUEUE.contains(&self.waiting.len()) {
                    on.log.rest_until(on.now_ms + SPACING_MS);
                }
                Ok(Stage::Editing(index, route, then))
            }
            Ok(Plan::Shards(route, None, then)) => Ok(on.applying(route, false, then)),
            Ok(Plan::Query(queries)) => on.query(correlation_id, queries),
            Ok(Plan::Order(id, order, is_probed)) => on.order(correlation_id, id, order, is_probed),
            Ok(Plan::Configure(change)) => on.configure(change),
            Ok(Plan::Transfer(to)) => on.transfer(to),
            Err(error) => Err(error),
        };
        match stage {
            Ok(stage) => {
                let job = Job { connection, deadline_ms: on.now_ms + PATIENCE_MS, stage };
                self.advance_job(correlation_id, job, on);
            }
            Err(error) => on.out.answer(connection, Err(error)),
        }
    }

    fn advance_job(&mut self, correlation_id: u64, mut job: Job, on: &mut RequestContext<'_>) {
        let cut_off = !on.monitor.can_commit() && !on.monitor.is_electing(on.now_ms);
        let is_late = on.now_ms >= job.deadline_ms;
        let answer = loop {
            job.stage = match job.stage {
                Stage::Done(answer) => break Ok(answer),
                Stage::Editing(index, route, then) if on.log.replica().applied() >= index => {
                    on.applying(route, true, then)
                }
                Stage::Applying { route, serials, index, edited, tally, then }
                    if (on.shards.have_applied(&serials)
                        && on.log.is_seen_everywhere(index, on.now_ms))
                        || (cut_off && !edited && on.is_created(&route)) =>
                {
                    match then {
                        Then::Answer(answer) => break Ok(answer),
                        Then::Count => break Ok(AdminAnswer::Count(tally[0])),
                        Then::Moved => break Ok(AdminAnswer::Moved(tally[0], tally[1])),
                        Then::Purged => break Ok(AdminAnswer::Purged(tally[0], tally[1])),
                        Then::Join(who) => {
                            match on.join(correlation_id, job.connection, who, route) {
                                Ok(joined) => {
                                    Stage::Assigning(joined.route.distinct_shards(), joined)
                                }
                                Err(error) => break Err(error),
                            }
                        }
                    }
                }
                Stage::Assigning(shards, joined) if shards.is_empty() || is_late => {
                    break Ok(AdminAnswer::Joined(joined));
                }
                Stage::Querying(answers) if answers.iter().all(Option::is_some) => {
                    break Ok(AdminAnswer::QueryAnswers(answers.into_iter().flatten().collect()));
                }
                // Unless leaders are spread, the shards follow the catalog.
                Stage::Transferring(to)
                    if on.log.replica().leader() == Some(to)
                        && (is_late
                            || on.monitor.health().spreads_leaders
                            || on.leader_table.leads_all(to)) =>
                {
                    break Ok(AdminAnswer::Leader(to));
                }
                Stage::Ordering(revision) if on.nodes.known().revision >= revision => {
                    break Ok(AdminAnswer::Cluster(on.cluster().status()));
                }
                Stage::Editing(..) | Stage::Applying { .. } | Stage::Ordering(_) if cut_off => {
                    break Err(RequestError::MetadataReadOnly);
                }
                Stage::Applying { ref serials, .. }
                    if let Some(error) = on.leaderless(job.deadline_ms, |id| {
                        serials.iter().any(|awaited| awaited.0 == id)
                    }) =>
                {
                    break Err(error);
                }
                _ if is_late => break Err(RequestError::Busy),
                _ => return drop(self.jobs.insert(correlation_id, job)),
            };
        };
        on.out.answer(job.connection, answer);
    }
}

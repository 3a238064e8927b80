//! Sees each request through: the catalog's commit, the shards' commits, and the answer.

mod admission;
pub(crate) mod ages;
mod context;
mod dlqs;
mod kafka;
mod keys;
mod owners;
mod plan;
mod planned;
mod queues;

use std::collections::{BTreeMap, VecDeque};

use self::admission::{Admission, Need, admit};
pub use self::ages::log_ended_default_limits;
pub use self::context::RequestContext;
use self::context::{PATIENCE_MS, Stage};
pub use self::keys::log_split_keys;
use self::owners::Planner;
use self::plan::plan;
use self::planned::{Plan, Then};
use super::outgoing::Outgoing;
use crate::catalog::{AdminAnswer, AdminRequest};
use crate::model::{ConnectionId, RequestError, ShardId};
use crate::shard::Tally;

/// While so many requests wait, edits are spaced out, or their syncs would delay those of messages.
/// A longer queue is worked off at once, to stay within `PATIENCE_MS`.
const SPACED_QUEUE: std::ops::Range<usize> = 8..1000;
const SPACING_MS: u64 = 3;
/// How long a transfer waits for the shards to follow the catalog. A client that waits much longer
/// takes its node to have been replaced.
const FOLLOWING_MS: u64 = 200;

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

    /// Goes on with every request that can.
    pub fn advance(&mut self, on: &mut RequestContext<'_>) {
        for (correlation_id, job) in std::mem::take(&mut self.jobs) {
            self.advance_job(correlation_id, job, on);
        }
        // A node that is still recovering is worth waiting for, however long it takes.
        while on.agent.monitor().has_started()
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
            if on.can_commit && !on.log.takes_edits() {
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

    fn begin(
        &mut self,
        connection: ConnectionId,
        request: AdminRequest,
        deadline_ms: u64,
        on: &mut RequestContext<'_>,
    ) {
        let term = on.log.replica().term();
        let (catalog, can_commit) = (on.log.catalog(), on.can_commit);
        let plain = &|bare: &AdminRequest| {
            let plan = plan(bare, catalog, on.policy, on.shards.count(), term)?;
            // With no majority, a request that only reads the catalog must still be served.
            let may_keep = can_commit && !matches!(bare, AdminRequest::PlaceSlots);
            Ok(if may_keep { queues::keep_topic(bare, plan, catalog) } else { plan })
        };
        let planned = Planner { owners: on.owners(), can_commit, plain }.plan(&request);
        let need = match (&request, &planned) {
            (AdminRequest::Report(_), _) => Need::Nothing,
            (AdminRequest::ClusterStatus, _) => Need::Status,
            (_, Ok(Plan::Order(..) | Plan::Configure(_))) => Need::Order,
            (_, Ok(Plan::Shards(_, Some(_), _))) => Need::Edit,
            _ => Need::Read,
        };
        let planned =
            match admit(need, on.node_state(need, &request), on.agent.monitor().has_started()) {
                Admission::Serve
                    if on.agent.monitor().is_claimed() && !need.is_met_alone(planned.is_ok()) =>
                {
                    Err(RequestError::Claimed)
                }
                Admission::Serve if !on.awaits_members(need, deadline_ms - PATIENCE_MS) => planned,
                Admission::Serve | Admission::Wait => {
                    return self.waiting.push_back((connection, request, deadline_ms));
                }
                Admission::Refuse(error) => Err(error),
            };
        let correlation_id = on.out.correlation_id();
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
                        || (!on.can_commit && !edited && on.is_created(&route)) =>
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
                Stage::Transferring(to)
                    if on.log.replica().leader() == Some(to)
                        && (on.have_shards_followed()
                            || on.now_ms + PATIENCE_MS >= job.deadline_ms + FOLLOWING_MS) =>
                {
                    break Ok(AdminAnswer::Leader(to));
                }
                Stage::Ordering(revision) if on.agent.members().revision >= revision => {
                    break Ok(AdminAnswer::Cluster(on.cluster().status()));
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

//! Sees each request through: the catalog's commit, the shards' commits, and the answer.

mod admission;
pub(crate) mod ages;
mod context;
mod definitions;
mod keys;
mod owners;
mod plan;
mod planner;
mod queues;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use self::admission::Admission;
pub use self::ages::log_ended_default_limits;
use self::context::JobStage;
pub use self::context::RequestContext;
pub use self::keys::log_split_keys;
use self::plan::Then;
use super::envelopes::Envelopes;
use crate::catalog::{AdminAnswer, AdminRequest};
use crate::model::{ConnectionId, RequestError, ShardId};
use crate::shard::Tally;

/// The longest wait for a commit, or for a shard to read from its disk.
const PATIENCE_MS: u64 = 10_000;
/// While so many requests wait, edits are spaced out, or their syncs would delay those of messages.
/// A longer queue is worked off at once, to stay within `PATIENCE_MS`.
const SPACED_QUEUE: std::ops::Range<usize> = 8..1000;
const SPACING_MS: u64 = 3;
/// How long a transfer waits for the shards to follow the catalog. A client that waits much longer
/// takes its node to have been replaced.
const FOLLOWING_MS: u64 = 200;
const ENROLMENTS_MAX: usize = 256;
const QUIET_MS: u64 = 10_000;

#[derive(Debug, Default)]
pub struct AdminRequests {
    /// Waiting for the edit before them or for an election, each with when it was asked.
    waiting: VecDeque<(ConnectionId, AdminRequest, u64)>,
    /// Under way, by correlation id.
    jobs: BTreeMap<u64, RequestJob>,
    /// When it may next log a refusal.
    quiet_until_ms: u64,
}

#[derive(Debug)]
struct RequestJob {
    connection: ConnectionId,
    begun_ms: u64,
    stage: JobStage,
}

impl AdminRequests {
    pub fn ask(&mut self, asker: ConnectionId, request: AdminRequest, on: &mut RequestContext<'_>) {
        self.begin(asker, request, on.now_ms, on);
    }

    /// Drops the requests of the connections that have ended.
    pub fn close(&mut self, has_ended: impl Fn(ConnectionId) -> bool) {
        self.waiting.retain(|(asker, ..)| !has_ended(*asker));
        self.jobs.retain(|_, job| !has_ended(job.connection));
    }

    /// Whether nobody waits for an answer, other than to a transfer.
    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty()
            && self.jobs.values().all(|job| matches!(job.stage, JobStage::Transferring(_)))
    }

    /// The node that leadership is being handed to.
    pub fn successor(&self) -> Option<u64> {
        self.jobs.values().find_map(|job| match job.stage {
            JobStage::Transferring(successor) => Some(successor),
            _ => None,
        })
    }

    /// Goes on with every request that can.
    pub fn advance(&mut self, on: &mut RequestContext<'_>) {
        for (correlation_id, job) in std::mem::take(&mut self.jobs) {
            self.advance_job(correlation_id, job, on);
        }
        // A node that is still recovering is worth waiting for, however long it takes.
        while on.agent.monitor.has_started()
            && let Some(&(asker, _, asked_ms)) = self.waiting.front()
        {
            let late = (on.now_ms >= asked_ms + PATIENCE_MS).then_some(RequestError::Busy);
            let Some(error) = late.or_else(|| on.leaderless(asked_ms, |_| true)) else { break };
            self.waiting.pop_front();
            on.out.answer(asker, Err(error));
        }
        for _ in 0..self.waiting.len() {
            if on.can_commit && !on.log.takes_edits() {
                break;
            }
            if self.enrol_together(on) {
                break;
            }
            let Some((asker, request, asked_ms)) = self.waiting.pop_front() else { break };
            self.begin(asker, request, asked_ms, on);
        }
    }

    /// Makes the Kafka groups at the front of the queue with one entry, since short-lived ones come
    /// by the thousand. Says whether there were any.
    fn enrol_together(&mut self, on: &mut RequestContext<'_>) -> bool {
        let (mut plans, mut seen) = (Vec::new(), BTreeSet::new());
        while plans.len() < ENROLMENTS_MAX
            && let Some((asker, request, asked_ms)) = self.waiting.front()
            && let AdminRequest::Enrol(topic, name) = request.bare()
            && seen.insert((*topic, name.clone()))
            && let Ok(plan) = on.plan(request, plans.len() as u64)
            && !plan.edits.is_empty()
            && on.admit(Some(&plan), *asked_ms) == Admission::Serve
        {
            plans.push((*asker, plan));
            self.waiting.pop_front();
        }
        let edits = Vec::from_iter(plans.iter().flat_map(|(_, plan)| plan.edits.iter().cloned()));
        if edits.is_empty() {
            return false;
        }
        let index = on.log.propose(&edits);
        for (connection, plan) in plans {
            let (begun_ms, stage) = (on.now_ms, JobStage::Editing(index, plan));
            self.jobs.insert(on.out.correlation_id(), RequestJob { connection, begun_ms, stage });
        }
        true
    }

    pub fn on_assigned(&mut self, shard: ShardId, correlation_id: u64) {
        let stage = self.jobs.get_mut(&correlation_id).map(|job| &mut job.stage);
        if let Some(JobStage::Assigning(shards, _)) = stage {
            shards.retain(|awaited| *awaited != shard);
        }
    }

    pub fn on_probed(&mut self, id: u64, found: Result<(), RequestError>, out: &mut Envelopes) {
        let Some(RequestJob { connection, begun_ms, stage }) = self.jobs.remove(&id) else {
            return;
        };
        let JobStage::Probing(node_id, order) = stage else { return };
        let request = AdminRequest::Probed(node_id, order);
        match found {
            Ok(()) => self.waiting.push_front((connection, request, begun_ms)),
            Err(error) => out.answer(connection, Err(error)),
        }
    }

    pub fn on_applied(&mut self, shard: ShardId, serial: u64, counts: Tally) {
        for job in self.jobs.values_mut() {
            if let JobStage::Applying { serials, tally, .. } = &mut job.stage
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
        asked_ms: u64,
        on: &mut RequestContext<'_>,
    ) {
        let planned = on.plan(&request, 0);
        let plan = match (on.admit(planned.as_ref().ok(), asked_ms), planned) {
            (Admission::Wait, _) => return self.waiting.push_back((connection, request, asked_ms)),
            (Admission::Refuse(error), _) | (Admission::Serve, Err(error)) => {
                // Kafka's answer to a commit has no place for a reason.
                if matches!(error, RequestError::Quota(_))
                    && matches!(request.bare(), AdminRequest::Enrol(..))
                    && on.now_ms >= self.quiet_until_ms
                {
                    self.quiet_until_ms = on.now_ms + QUIET_MS;
                    tracing::warn!("refusing the commits of new Kafka groups: {error}");
                }
                return on.out.answer(connection, Err(error));
            }
            (Admission::Serve, Ok(plan)) => plan,
        };
        let stage = if plan.edits.is_empty() {
            on.applying(plan)
        } else {
            let index = on.log.propose(&plan.edits);
            if SPACED_QUEUE.contains(&self.waiting.len()) {
                on.log.rest_until(on.now_ms + SPACING_MS);
            }
            JobStage::Editing(index, plan)
        };
        let job = RequestJob { connection, begun_ms: on.now_ms, stage };
        self.advance_job(on.out.correlation_id(), job, on);
    }

    fn advance_job(
        &mut self,
        correlation_id: u64,
        mut job: RequestJob,
        on: &mut RequestContext<'_>,
    ) {
        let is_late = on.now_ms >= job.begun_ms + PATIENCE_MS;
        let answer = loop {
            job.stage = match job.stage {
                JobStage::Done(answer) => break Ok(answer),
                JobStage::Editing(index, plan) if on.log.replica.applied() >= index => {
                    on.applying(plan)
                }
                // The catalog has these settings from an earlier try, but a shard may not.
                JobStage::Applying { ref plan, ref serials, .. }
                    if !on.can_commit
                        && !on.shards.have_applied(serials)
                        && matches!(
                            plan.then,
                            Then::Answer(
                                AdminAnswer::Rules(_) | AdminAnswer::Limits(_) | AdminAnswer::Done
                            )
                        ) =>
                {
                    break Err(RequestError::MetadataReadOnly);
                }
                // A stand-in makes no edit, and sends no command that it could wait for.
                JobStage::Applying { plan, serials, index, tally }
                    if (on.shards.have_applied(&serials)
                        && on.log.is_seen_everywhere(index, on.now_ms))
                        || (!on.can_commit && plan.topic.is_none_or(|id| on.is_created(id))) =>
                {
                    match on.conclude(correlation_id, job.connection, plan.then, tally) {
                        Ok(stage) => stage,
                        Err(error) => break Err(error),
                    }
                }
                JobStage::Assigning(shards, joined) if shards.is_empty() || is_late => {
                    break Ok(AdminAnswer::Joined(joined));
                }
                JobStage::Transferring(to)
                    if on.log.replica.leader() == Some(to)
                        && (on.have_shards_followed()
                            || on.now_ms >= job.begun_ms + FOLLOWING_MS) =>
                {
                    break Ok(AdminAnswer::Leader(to));
                }
                JobStage::Ordering(revision) if on.agent.members().revision >= revision => {
                    break Ok(on.cluster_status());
                }
                JobStage::Applying { ref serials, .. }
                    if let Some(error) = on.leaderless(job.begun_ms, |id| {
                        serials.iter().any(|(awaited, _)| *awaited == id)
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

//! Takes a connection's requests in, in order, and answers them once they are committed.

mod jobs;
mod misplaced;
mod recalls;
mod records;
#[cfg(test)]
mod tests;
mod waiters;

use bytes::Bytes;
use fnv::FnvHashMap;

pub use self::recalls::Recall;
use self::recalls::{Recalls, stored_at};
pub use self::waiters::Waiter;
use self::waiters::{Unanswered, Waiters};
use super::fence_table::FenceTable;
use super::messages::{Disposition, Op, Outcome, Publish, Requests};
use super::proposal::{Appender, Proposal};
use super::quota::Quotas;
use crate::content::kafka::key_and_value;
use crate::content::message::Content;
use crate::messages::{ReplyTo, ToConnection};
use crate::model::{ConnectionId, DedupId, Now, Origin, PartitionId, RequestError, TopicId};
use crate::partition::dedup::{Lookup, ProducerState, Producers};
use crate::partition::schedule::Scheduler;
use crate::partition::state::Partition;
use crate::shard::{Outgoing, ShardState};

#[derive(Debug, Default)]
pub struct Intake {
    /// No new producer is taken once the dedup windows weigh this much.
    producer_budget_bytes: u64,
    fences: FenceTable,
    waiters: Waiters,
    recalls: Recalls,
    /// The dedup ids that are staged or proposed, each with its sequence.
    pending_ids: foldhash::HashMap<(PartitionId, DedupId), u64>,
    /// Kafka's producers that have batches staged or proposed, as they will be after those.
    pending_producer_states: foldhash::HashMap<(PartitionId, i64), ProducerState>,
    deduplicated: FnvHashMap<PartitionId, u64>,
    /// How many requests were refused, with the first error of each kind.
    error_counts: Vec<(RequestError, u64)>,
}

/// What publishes are added to, and checked against.
pub struct Destination<'a> {
    pub state: &'a ShardState,
    pub proposal: &'a mut Proposal,
    pub quotas: &'a mut Quotas,
    pub scheduler: &'a mut Scheduler,
    pub now: Now,
}

impl Intake {
    pub fn new(producer_budget_bytes: u64) -> Self {
        Self { producer_budget_bytes, ..Self::default() }
    }

    /// Adds the publishes to the proposal, unless there is an `error` for them, and has `settle`
    /// act on the ACKs and NACKs. The result goes to [`Intake::await_commit`].
    pub fn execute(
        &mut self,
        correlation_id: u64,
        requests: Requests,
        error: Option<RequestError>,
        to: &mut Destination<'_>,
        mut settle: impl FnMut(&Disposition, Option<&[u8]>) -> Result<(), RequestError>,
    ) -> Waiter {
        let Requests { connection, ops, contents } = requests;
        let owner = Bytes::from(contents);
        let (mut outcomes, mut contents) = (Vec::with_capacity(ops.len()), &owner[..]);
        let (mut fenced, mut repeats) = (self.fences.has(connection), false);
        let mut keyed = (TopicId(0), false);
        for op in &ops {
            let outcome = match op {
                Op::Disposition(disposition) => {
                    settle(disposition, None).map(|()| Outcome::Recorded)
                }
                Op::Failure(disposition, bytes) => {
                    let detail = contents.split_off(..usize::from(*bytes));
                    settle(disposition, detail).map(|()| Outcome::Recorded)
                }
                Op::Publish(publish)
                | Op::Job(publish, _)
                | Op::Records(publish)
                | Op::MisplacedRecords(publish, _) => {
                    let content;
                    (content, contents) = contents.split_at(publish.content_bytes as usize);
                    let passed = match error {
                        Some(error) => Err(error),
                        None if fenced => self.fences.pass(connection, publish.name()),
                        None => Ok(()),
                    };
                    if keyed.0 != publish.partition.topic() {
                        keyed = (
                            publish.partition.topic(),
                            to.state.is_compacted(publish.partition.topic()),
                        );
                    }
                    let lacks_key = || {
                        Content::take(&mut &*content)
                            .is_some_and(|decoded| key_and_value(&decoded).0.is_none())
                    };
                    let stored = passed.and_then(|()| match op {
                        Op::Publish(_) | Op::Job(..) if keyed.1 && lacks_key() => {
                            Err(RequestError::KeyMissing)
                        }
                        Op::Job(_, extras) if extras.misplaced.count > 0 => {
                            self.misplaced(publish.partition, extras.misplaced, to, |intake, to| {
                                intake.job(publish, extras, (&owner, content), to)
                            })
                        }
                        Op::MisplacedRecords(_, misplaced) => {
                            self.misplaced(publish.partition, *misplaced, to, |intake, to| {
                                intake.records(publish.partition, owner.slice_ref(content), to)
                            })
                        }
                        Op::Job(_, extras) => self.job(publish, extras, (&owner, content), to),
                        Op::Records(_) => {
                            self.records(publish.partition, owner.slice_ref(content), to)
                        }
                        _ => self.publish(publish, (&owner, content), to),
                    });
                    if stored.is_err_and(RequestError::is_fencing) {
                        self.fences.raise(connection, publish.name());
                        fenced = true;
                    }
                    repeats |= matches!(
                        stored,
                        Ok(Outcome::Stored { deduplicated: true, .. }
                            | Outcome::Scheduled { deduplicated: true })
                    );
                    stored
                }
            };
            outcomes.push(outcome.unwrap_or_else(Outcome::Refused));
        }
        assert!(contents.is_empty(), "every byte belongs to a publish");
        Waiter::Connection(Unanswered { connection, correlation_id, ops, outcomes, repeats })
    }

    /// The outcome is not complete yet. A new message's `commit_sequence` rises to the end of its
    /// entry in [`Intake::propose`], and a repeated one's `sequence` is 0 while its original is not
    /// committed.
    #[inline(always)]
    fn publish(
        &self,
        &Publish { partition, origin, .. }: &Publish,
        (owner, content): (&Bytes, &[u8]),
        to: &mut Destination<'_>,
    ) -> Result<Outcome, RequestError> {
        let mut appender =
            to.proposal.appender(partition, to.state).ok_or(RequestError::UnknownTopic)?;
        if let Some(repeat) = self.check_seq(partition, origin, &mut appender, to.state)? {
            return Ok(repeat);
        }
        to.quotas.admit(partition.topic(), content.len())?;
        let sequence = appender.push_from(Some(owner), origin, content);
        Ok(Outcome::Stored { sequence, commit_sequence: sequence, deduplicated: false })
    }

    /// The outcome of a publish whose seq is not new.
    #[inline(always)]
    fn check_seq(
        &self,
        id: PartitionId,
        origin: Origin,
        appender: &mut Appender<'_>,
        state: &ShardState,
    ) -> Result<Option<Outcome>, RequestError> {
        if origin.producer == 0 {
            return Ok(None);
        }
        let committed = || state.partitions.get(&id)?.highest_seq(origin.producer);
        match appender.highest_seq(origin.producer, committed) {
            Some(highest) if origin.seq > highest => Ok(None),
            Some(_) if committed() >= Some(origin.seq) => {
                first_outcome(&state.partitions[&id], origin).map(Some)
            }
            Some(_) => Ok(Some(repeat_of(0))),
            None if state.producers.is_over(self.producer_budget_bytes) => {
                Err(RequestError::TooManyProducers)
            }
            None => Ok(None),
        }
    }

    /// Answers once everything that is staged or proposed is committed, which may be at once.
    pub fn await_commit(
        &mut self,
        waiter: Waiter,
        has_staged: bool,
        state: &ShardState,
        out: &mut Outgoing,
    ) {
        if let Some(waiter) = self.waiters.push(waiter, has_staged) {
            self.answer(waiter, state, out);
        }
    }

    /// Seals the proposal, and has `append` give the entry an index for its answers to wait for.
    pub fn propose(
        &mut self,
        proposal: &mut Proposal,
        appended_us: u64,
        append: impl FnOnce(Bytes) -> u64,
    ) {
        for Unanswered { ops, outcomes, .. } in self.waiters.staged() {
            // Publishes mostly come in runs of one partition, which then share a lookup.
            let mut last = (None, None);
            for (op, outcome) in ops.iter().zip(outcomes) {
                if let Outcome::Stored { commit_sequence, deduplicated: false, .. } = outcome {
                    if last.0 != Some(op.partition()) {
                        last = (Some(op.partition()), proposal.last_of(op.partition()));
                    }
                    *commit_sequence = last.1.unwrap_or(*commit_sequence);
                }
            }
        }
        self.waiters.proposed(append(proposal.seal(appended_us)));
    }

    /// Answers what waited for the entries up to `index`, which `state` now reflects.
    pub fn applied(&mut self, index: u64, state: &ShardState, out: &mut Outgoing) {
        while let Some(waiter) = self.waiters.poll(index) {
            self.answer(waiter, state, out);
        }
    }

    /// Refuses all that is unanswered, since it may yet commit or may not.
    pub fn step_down(&mut self, error: RequestError, out: &mut Outgoing) {
        self.pending_ids.clear();
        self.pending_producer_states.clear();
        for waiter in std::mem::take(&mut self.waiters).into_all() {
            let Unanswered { connection, correlation_id, ops, mut outcomes, .. } = match waiter {
                Waiter::Connection(unanswered) => unanswered,
                Waiter::Ask(reply_to, _) => {
                    out.answer(reply_to, Err(error));
                    continue;
                }
            };
            for (op, outcome) in ops.iter().zip(&mut outcomes) {
                if !matches!(outcome, Outcome::Refused(refused) if refused.is_fencing()) {
                    *outcome = Outcome::Refused(error);
                    if let Some(publish) = op.publish() {
                        self.fences.raise(connection, publish.name());
                    }
                }
            }
            self.send(
                Unanswered { connection, correlation_id, ops, outcomes, repeats: false },
                out,
            );
        }
    }

    /// The next search of the disk that a retry needs. Its result goes to [`Intake::recalled`].
    pub fn poll_recall(&mut self, state: &ShardState) -> Option<Recall> {
        self.recalls.poll(state)
    }

    /// Takes a finished search, and sends the answers that waited for it.
    pub fn recalled(&mut self, recall: Recall, out: &mut Outgoing) {
        let refuse = |connection, publish: &Publish| self.fences.raise(connection, publish.name());
        for answer in self.recalls.finish(recall, refuse) {
            self.send_now(answer, out);
        }
    }

    pub fn close(&mut self, connection: ConnectionId) {
        self.waiters.close(connection);
        self.recalls.close(connection);
        self.fences.close(connection);
    }

    pub fn fences(&mut self) -> &mut FenceTable {
        &mut self.fences
    }

    /// The connections that it keeps any state for.
    pub fn connections(&self) -> impl Iterator<Item = ConnectionId> {
        self.fences
            .connections()
            .chain(self.waiters.connections())
            .chain(self.recalls.connections())
    }

    pub fn set_budget(&mut self, bytes: u64) {
        self.producer_budget_bytes = bytes;
    }

    pub fn forget_repeats(&mut self) {
        self.deduplicated.clear();
    }

    pub fn forget_partition(&mut self, partition: PartitionId) {
        self.deduplicated.remove(&partition);
    }

    /// How many of a partition's publishes were answered as repeats.
    pub fn deduplicated(&self, partition: PartitionId) -> u64 {
        self.deduplicated.get(&partition).copied().unwrap_or(0)
    }

    /// How many searches of the disk retries have needed.
    pub fn recalls(&self) -> u64 {
        self.recalls.count()
    }

    pub fn error_counts(&self) -> &[(RequestError, u64)] {
        &self.error_counts
    }

    fn answer(&mut self, waiter: Waiter, state: &ShardState, out: &mut Outgoing) {
        let mut answer = match waiter {
            Waiter::Connection(unanswered) => unanswered,
            Waiter::Ask(reply_to, answer) => return out.answer(reply_to, Ok(answer)),
        };
        for (op, outcome) in answer.ops.iter().zip(&mut answer.outcomes).filter(|_| answer.repeats)
        {
            if let (
                Some(publish),
                Outcome::Stored { deduplicated: true, .. }
                | Outcome::Scheduled { deduplicated: true },
            ) = (op.publish(), *outcome)
            {
                *outcome = self.repeat(publish, *outcome, state).unwrap_or_else(Outcome::Refused);
            }
        }
        self.send(answer, out);
    }

    /// The answer to a repeated publish, now that whatever it repeats is committed.
    fn repeat(
        &mut self,
        &Publish { partition: id, origin, .. }: &Publish,
        known: Outcome,
        state: &ShardState,
    ) -> Result<Outcome, RequestError> {
        let partition = state.partitions.get(&id).ok_or(RequestError::UnknownTopic)?;
        let mut outcome =
            if known == repeat_of(0) { first_outcome(partition, origin)? } else { known };
        if let Outcome::Stored { commit_sequence, .. } = &mut outcome {
            *commit_sequence = partition.last;
        }
        *self.deduplicated.entry(id).or_default() += 1;
        Ok(outcome)
    }

    fn send(&mut self, answer: Unanswered, out: &mut Outgoing) {
        if let Some(answer) = self.recalls.admit(answer) {
            self.send_now(answer, out);
        }
    }

    fn send_now(&mut self, answer: Unanswered, out: &mut Outgoing) {
        let Unanswered { connection, correlation_id, outcomes, .. } = answer;
        for outcome in &outcomes {
            if let Outcome::Refused(error) = outcome {
                let kind = std::mem::discriminant;
                match self.error_counts.iter_mut().find(|(first, _)| kind(first) == kind(error)) {
                    Some((_, count)) => *count += 1,
                    None => self.error_counts.push((*error, 1)),
                }
            }
        }
        let reply_to = ReplyTo::new(connection, correlation_id);
        out.reply(reply_to, ToConnection::Answers { shard: out.shard(), outcomes });
    }
}

fn repeat_of(sequence: u64) -> Outcome {
    Outcome::Stored { sequence, commit_sequence: 0, deduplicated: true }
}

/// What became of a seq that is committed, or that a later committed one has passed.
pub fn first_outcome(
    partition: &Partition,
    Origin { producer, seq }: Origin,
) -> Result<Outcome, RequestError> {
    let lookup = |producers: &Producers| {
        let window = producers.get(producer)?;
        Some(if window.highest() < Some(seq) { Lookup::Gap } else { window.lookup(seq) })
    };
    match (lookup(&partition.scheduling), lookup(&partition.producers)) {
        (Some(Lookup::Stored(_)), _) => Ok(Outcome::Scheduled { deduplicated: true }),
        (Some(Lookup::Expired), None | Some(Lookup::Gap)) | (None, None) => {
            Err(RequestError::SeqExpired)
        }
        (_, plain) => stored_at(plain.unwrap_or(Lookup::Gap)).map(repeat_of),
    }
}

//! Takes a connection's requests in, in order, and answers them once they are committed.

mod admitter;
mod recalls;
#[cfg(test)]
mod tests;
mod waiters;

use bytes::Bytes;

use self::admitter::Admitter;
pub use self::admitter::{PublishTarget, first_outcome};
pub use self::recalls::Recall;
use self::recalls::Recalls;
pub use self::waiters::Waiter;
use self::waiters::{Executed, Waiters};
use super::fence::FenceTable;
use super::messages::{Disposition, Op, Outcome, Requests};
use super::proposal::Proposal;
use crate::content::kafka::key_and_value;
use crate::content::message::Content;
use crate::messages::{ReplyTo, ToConnection};
use crate::model::{ConnectionId, PartitionId, RequestError, TopicId};
use crate::partition::dedup::IdReceipt;
use crate::shard::{Outgoing, ShardState};

#[derive(Debug, Default)]
pub struct Intake {
    admitter: Admitter,
    fences: FenceTable,
    waiters: Waiters,
    recalls: Recalls,
    /// How many requests were refused, with the first error of each kind.
    error_counts: Vec<(RequestError, u64)>,
}

impl Intake {
    /// Adds the publishes to the proposal, unless there is an `error` for them, and has `settle`
    /// act on the ACKs and NACKs. The result goes to [`Intake::await_commit`].
    pub fn execute(
        &mut self,
        correlation_id: u64,
        requests: Requests,
        error: Option<RequestError>,
        to: &mut PublishTarget<'_>,
        mut settle: impl FnMut(&Disposition, Option<&[u8]>) -> Result<(), RequestError>,
    ) -> Waiter {
        let Requests { connection, ops, contents } = requests;
        let owner = Bytes::from(contents);
        let (mut outcomes, mut contents) = (Vec::with_capacity(ops.len()), &owner[..]);
        let (mut fenced, mut repeats) = (self.fences.has(connection), false);
        // Publishes mostly come in runs of one topic, which then share a lookup.
        let (mut topic, mut is_compacted) = (TopicId(0), false);
        let mut partitions = Vec::with_capacity(ops.len());
        for op in &ops {
            partitions.push(op.partition());
            let outcome = match op {
                Op::Disposition(disposition) => {
                    settle(disposition, None).map(|()| Outcome::Recorded)
                }
                Op::Failure(disposition, bytes) => {
                    let detail = contents.split_off(..usize::from(*bytes));
                    settle(disposition, detail).map(|()| Outcome::Recorded)
                }
                Op::Publish(publish) | Op::Job(publish, _) | Op::Records(publish, _) => {
                    let content;
                    (content, contents) = contents.split_at(publish.content_bytes as usize);
                    let passed = match error {
                        Some(error) => Err(error),
                        None if fenced => self.fences.pass(connection, publish.name()),
                        None => Ok(()),
                    };
                    let (id, admitter) = (publish.partition, &mut self.admitter);
                    if topic != id.topic() {
                        (topic, is_compacted) = (id.topic(), to.state.is_compacted(id.topic()));
                    }
                    let stored = passed.and_then(|()| match op {
                        Op::Publish(_) | Op::Job(..) if is_compacted && lacks_key(content) => {
                            Err(RequestError::KeyMissing)
                        }
                        Op::Job(_, extras) => admitter.job(publish, extras, (&owner, content), to),
                        Op::Records(_, misplaced) => {
                            admitter.records(id, *misplaced, owner.slice_ref(content), to)
                        }
                        _ => admitter.publish(publish, (&owner, content), to),
                    });
                    if stored.is_err_and(RequestError::is_fencing) {
                        self.fences.raise(connection, publish.name());
                        fenced = true;
                    }
                    repeats |= stored.is_ok_and(Outcome::is_repeat);
                    stored
                }
            };
            outcomes.push(outcome.unwrap_or_else(Outcome::Refused));
        }
        assert!(contents.is_empty(), "every byte belongs to a publish");
        let reply_to = ReplyTo { connection, correlation_id };
        Waiter::Connection(Executed { reply_to, ops, partitions, outcomes, repeats })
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
        for Executed { partitions, outcomes, .. } in self.waiters.staged() {
            // Publishes mostly come in runs of one partition, which then share a lookup.
            let mut last = (None, None);
            for (&id, outcome) in partitions.iter().zip(outcomes) {
                if let Outcome::Stored { commit_sequence, deduplicated: false, .. } = outcome {
                    if last.0 != Some(id) {
                        last = (Some(id), proposal.last_of(id));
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
        let Admitter { producer_bytes, id_bytes, .. } = self.admitter;
        self.admitter = Admitter { producer_bytes, id_bytes, ..Admitter::default() };
        for waiter in std::mem::take(&mut self.waiters).into_all() {
            match waiter {
                Waiter::Connection(answer) => self.refuse(answer, error, out),
                Waiter::Ask(reply_to, _) => out.answer(reply_to, Err(error)),
                Waiter::Take(reply_to, _) => out.reply(reply_to, ToConnection::Taken(Err(error))),
            }
        }
    }

    fn refuse(&mut self, mut answer: Executed, error: RequestError, out: &mut Outgoing) {
        for (op, outcome) in answer.ops.iter().zip(&mut answer.outcomes) {
            if !matches!(outcome, Outcome::Refused(refused) if refused.is_fencing()) {
                *outcome = Outcome::Refused(error);
                if let Some(publish) = op.publish() {
                    self.fences.raise(answer.reply_to.connection, publish.name());
                }
            }
        }
        self.send(answer, out);
    }

    /// The state has these dedup ids from now on.
    pub fn ids_committed(&mut self, partition: PartitionId, receipts: &[IdReceipt]) {
        for (id, _) in receipts {
            self.admitter.pending_ids.remove(&(partition, *id));
        }
    }

    /// The state has a producer's batches from now on, up to the one that starts at `first`.
    pub fn records_committed(&mut self, id: PartitionId, producer: i64, first: u64) {
        let pending = &mut self.admitter.pending_producers;
        let newest = pending.get(&(id, producer)).and_then(|known| known.batches.last());
        if newest.is_some_and(|(.., newest_first)| *newest_first == first) {
            pending.remove(&(id, producer));
        }
    }

    /// The next search of the disk that a retry needs. Its result goes to [`Intake::recalled`].
    pub fn poll_recall(&mut self, state: &ShardState) -> Option<Recall> {
        self.recalls.poll(state)
    }

    /// Takes a finished search, and sends the answers that waited for it.
    pub fn recalled(&mut self, recall: Recall, out: &mut Outgoing) {
        for answer in self.recalls.finish(recall, &mut self.fences) {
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
        let waiting = self.waiters.connections().chain(self.recalls.connections());
        self.fences.connections().chain(waiting)
    }

    pub fn set_budgets(&mut self, producer_bytes: u64, id_bytes: u64) {
        (self.admitter.producer_bytes, self.admitter.id_bytes) = (producer_bytes, id_bytes);
    }

    pub fn forget_partition(&mut self, partition: PartitionId) {
        self.admitter.deduplicated.remove(&partition);
    }

    /// How many of a partition's publishes were answered as repeats.
    pub fn deduplicated(&self, partition: PartitionId) -> u64 {
        self.admitter.deduplicated.get(&partition).copied().unwrap_or(0)
    }

    /// How many searches of the disk retries have needed.
    pub fn recalls(&self) -> u64 {
        self.recalls.count
    }

    pub fn error_counts(&self) -> &[(RequestError, u64)] {
        &self.error_counts
    }

    fn answer(&mut self, waiter: Waiter, state: &ShardState, out: &mut Outgoing) {
        let mut answer = match waiter {
            Waiter::Connection(executed) => executed,
            Waiter::Ask(reply_to, answer) => return out.answer(reply_to, Ok(answer)),
            Waiter::Take(to, taken) => return out.reply(to, ToConnection::Taken(Ok(taken))),
        };
        for (op, outcome) in answer.ops.iter().zip(&mut answer.outcomes).filter(|_| answer.repeats)
        {
            if let Some(publish) = op.publish().filter(|_| outcome.is_repeat()) {
                let repeat = self.admitter.repeat(publish, *outcome, state);
                *outcome = repeat.unwrap_or_else(Outcome::Refused);
            }
        }
        self.send(answer, out);
    }

    fn send(&mut self, answer: Executed, out: &mut Outgoing) {
        if let Some(answer) = self.recalls.admit(answer) {
            self.send_now(answer, out);
        }
    }

    fn send_now(&mut self, answer: Executed, out: &mut Outgoing) {
        let Executed { reply_to, outcomes, .. } = answer;
        for outcome in &outcomes {
            if let Outcome::Refused(error) = outcome {
                let kind = std::mem::discriminant;
                match self.error_counts.iter_mut().find(|(first, _)| kind(first) == kind(error)) {
                    Some((_, count)) => *count += 1,
                    None => self.error_counts.push((*error, 1)),
                }
            }
        }
        out.reply(reply_to, ToConnection::Answers { shard: out.shard(), outcomes });
    }
}

fn lacks_key(mut content: &[u8]) -> bool {
    Content::take(&mut content).is_some_and(|content| key_and_value(&content).0.is_none())
}

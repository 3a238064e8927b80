use super::*;
use crate::model::{Now, ShardId};
use crate::partition::publish::Quotas;
use crate::partition::schedule::Scheduler;
use crate::shard::fixtures::{PARTITION, commit, outcomes, publishes, state};

struct Rig {
    intake: Intake,
    proposal: Proposal,
    state: ShardState,
    out: Outgoing,
    entries: Vec<Bytes>,
}

impl Rig {
    fn new(producer_budget_bytes: u64) -> Self {
        let (mut intake, out) = (Intake::default(), Outgoing::new(ShardId(0)));
        intake.set_budgets(producer_budget_bytes, producer_budget_bytes);
        Self { intake, proposal: Proposal::default(), state: state(), out, entries: Vec::new() }
    }

    fn publish(&mut self, producer: u64, seqs: &[u64]) {
        let Self { intake, proposal, state, out, .. } = self;
        let (quotas, scheduler) = (&mut Quotas::default(), &mut Scheduler::new(0));
        let to = &mut PublishTarget { state, proposal, quotas, scheduler, now: Now::default() };
        let waiter = intake.execute(0, publishes(producer, seqs), None, to, |_, _| Ok(()));
        intake.await_commit(waiter, !proposal.is_empty(), state, out);
    }

    fn propose(&mut self) {
        self.intake.propose(&mut self.proposal, 0, |payload| {
            self.entries.push(payload);
            self.entries.len() as u64
        });
    }

    fn apply(&mut self, index: u64) -> Vec<Outcome> {
        commit(&mut self.state, &self.entries[index as usize - 1]);
        self.intake.applied(index, &self.state, &mut self.out);
        outcomes(self.out.drain())
    }
}

fn stored(sequence: u64, commit_sequence: u64, deduplicated: bool) -> Outcome {
    Outcome::Stored { sequence, commit_sequence, deduplicated }
}

#[test]
fn neither_a_publish_nor_its_repeat_is_answered_before_the_commit() {
    let mut rig = Rig::new(1 << 20);
    rig.publish(7, &[1, 2]);
    rig.propose();
    rig.publish(7, &[2]);
    rig.publish(7, &[3]);
    rig.propose();
    assert_eq!(outcomes(rig.out.drain()), []);
    assert_eq!(rig.apply(1), [stored(1, 2, false), stored(2, 2, false), stored(2, 2, true)]);
    assert_eq!(rig.apply(2), [stored(3, 3, false)]);
    assert_eq!(rig.intake.deduplicated(PARTITION), 1);
}

#[test]
fn a_seq_that_was_skipped_is_refused_whether_or_not_its_neighbours_are_committed() {
    let mut rig = Rig::new(1 << 20);
    rig.publish(7, &[1, 3, 2]);
    rig.propose();
    assert_eq!(rig.apply(1)[2], Outcome::Refused(RequestError::SeqGap));
    rig.publish(7, &[2]);
    assert_eq!(outcomes(rig.out.drain()), [Outcome::Refused(RequestError::SeqGap)]);
    assert_eq!(rig.intake.error_counts(), [(RequestError::SeqGap, 2)]);
}

#[test]
fn what_a_step_down_refused_cannot_be_overtaken() {
    let mut rig = Rig::new(1 << 20);
    rig.publish(7, &[1]);
    rig.intake.step_down(RequestError::ReadOnly, &mut rig.out);
    rig.proposal = Proposal::default();
    rig.publish(7, &[2]);
    let refused = [RequestError::ReadOnly, RequestError::Overtaking].map(Outcome::Refused);
    assert_eq!(outcomes(rig.out.drain()), refused);
    rig.publish(7, &[1, 2]);
    rig.propose();
    assert_eq!(rig.apply(1), [stored(1, 2, false), stored(2, 2, false)]);
}

#[test]
fn a_spent_budget_refuses_new_producers_only() {
    let mut rig = Rig::new(1);
    rig.publish(7, &[1]);
    rig.propose();
    rig.apply(1);
    rig.publish(8, &[1]);
    assert_eq!(outcomes(rig.out.drain()), [Outcome::Refused(RequestError::TooManyProducers)]);
    rig.publish(7, &[2]);
    rig.propose();
    assert_eq!(rig.apply(2), [stored(2, 2, false)]);
}

use super::*;
use crate::messages::{Assignment, ToConnection};
use crate::model::{MemberId, RequestError, ShardId};
use crate::partition::deliver::messages::NoticeKind;
use crate::partition::publish::{AckKind, Disposition};
use crate::replication::fixtures::at;
use crate::shard::fixtures::{
    CONNECTION, CURSOR, PARTITION, TOPIC, batch, commit, credit_grant, serving, state, subscriber,
    to_connections,
};
use crate::shard::{Command, ControlRecord};

const LEASE_MS: u64 = 1000;
const ACK: AckKind = AckKind::Ack { cumulative: false };

/// A dispatcher with two messages, whose partition belongs to member 1.
struct Rig {
    dispatcher: Dispatcher,
    state: ShardState,
    leadership: Leadership,
    proposal: Proposal,
    out: Outgoing,
}

impl Rig {
    fn new() -> Self {
        let policy =
            Policy { delivery_lease_ms: LEASE_MS, delivery_max_attempts: 2, ..Policy::default() };
        let mut rig = Self {
            dispatcher: Dispatcher::new(policy, 0),
            state: state(),
            leadership: serving(),
            proposal: Proposal::default(),
            out: Outgoing::new(ShardId(0)),
        };
        rig.dispatcher.draw_on(|_, _| 1 << 20);
        rig.dispatcher.start_serving(&rig.state, &mut rig.out);
        rig.assign(1);
        let batch = batch(1, &[b"a", b"b"]);
        rig.state.append(&batch, std::iter::empty());
        rig.dispatcher.batch_committed(batch, true, false);
        rig.dispatcher.cache.tail.seal(100, |_, _| false);
        assert!(matches!(rig.review()[..], [ToConnection::Ready { .. }]));
        rig
    }

    fn review(&mut self) -> Vec<ToConnection> {
        self.dispatcher.review(
            &self.state,
            &self.leadership,
            |_| false,
            &mut self.proposal,
            &mut self.out,
        );
        to_connections(self.out.drain()).collect()
    }

    /// Assigns the partition to a member, and returns the resulting notices with their recipients.
    fn assign(&mut self, member: u64) -> Vec<(u64, NoticeKind)> {
        self.assign_in(PARTITION, member)
    }

    fn assign_in(&mut self, partition: PartitionId, member: u64) -> Vec<(u64, NoticeKind)> {
        let subscribers = vec![(partition, Some(subscriber(member)))];
        let assignment = Assignment {
            correlation_id: 0,
            group: CURSOR.group,
            epochs: (1, 1),
            subscribers,
            joined: Vec::new(),
            left: None,
        };
        self.dispatcher.assign(assignment, &self.state, &mut self.out);
        notices(self.review())
    }

    /// Returns an ACK for each delivery, with the attempt that it is.
    fn grant_credit(&mut self, member: u64, count: u32) -> Vec<(Disposition, u16)> {
        let credit_grant = credit_grant(member, count);
        let delivered = self.dispatcher.grant_credit(credit_grant, &self.state, &mut self.out);
        self.out.send(credit_grant.connection, delivered);
        let ToConnection::Delivered { member, runs, .. } = self.review().remove(0) else {
            panic!("a credit grant is answered first");
        };
        let mut deliveries = Vec::new();
        for run in runs {
            for (delivery_id, message) in (run.first_delivery_id..).zip(run.messages()) {
                let ack = Disposition {
                    member,
                    group: CURSOR.group,
                    partition: PARTITION,
                    sequence: message.sequence,
                    delivery_id,
                    ownership_epoch: run.ownership_epoch,
                    ack_kind: ACK,
                };
                deliveries.push((ack, run.attempt));
            }
        }
        deliveries
    }

    /// The sequence and the attempt of the next delivery to member 1.
    fn next(&mut self) -> Option<(u64, u16)> {
        self.grant_credit(1, 1).pop().map(|(ack, attempt)| (ack.sequence, attempt))
    }

    fn advance_to(&mut self, ms: u64, is_paused: bool) {
        self.dispatcher.set_time(at(ms), 0);
        self.dispatcher.expire(|connection| is_paused && connection == CONNECTION);
        self.review();
    }

    fn commit(&mut self) {
        self.dispatcher.collect(&mut self.proposal);
        commit(&mut self.state, &self.proposal.seal(0));
    }
}

fn notices(messages: Vec<ToConnection>) -> Vec<(u64, NoticeKind)> {
    let notice = |message| match message {
        ToConnection::Notice(notice) => Some((notice.member.0, notice.kind)),
        _ => None,
    };
    messages.into_iter().filter_map(notice).collect()
}

#[test]
fn a_lease_ends_on_time_and_the_last_one_makes_a_dead_letter() {
    let mut rig = Rig::new();
    assert_eq!(rig.next(), Some((1, 1)));
    assert_eq!(rig.dispatcher.due_ms(), Some(LEASE_MS));
    rig.advance_to(LEASE_MS - 1, false);
    assert!(rig.dispatcher.cursor(CURSOR).unwrap().has_leases());
    rig.advance_to(LEASE_MS, false);
    assert_eq!(rig.next(), Some((1, 2)));
    rig.advance_to(2 * LEASE_MS, false);
    assert_eq!(rig.next(), Some((2, 1)));
    rig.commit();
    assert_eq!(rig.state.partitions[&PARTITION].counters.dlq, 1);
    assert_eq!(rig.state.partitions[&PARTITION.dlq()].last, 1);
}

#[test]
fn a_lease_costs_no_attempt_while_the_broker_keeps_the_ack_waiting() {
    let mut rig = Rig::new();
    rig.next();
    rig.advance_to(LEASE_MS, true);
    assert_eq!(rig.next(), Some((1, 1)));
    rig.dispatcher.set_unread(MemberId(1), true);
    rig.advance_to(2 * LEASE_MS, false);
    assert_eq!(rig.next(), Some((1, 1)));
}

#[test]
fn a_nack_waits_for_its_delay_and_lets_later_messages_pass() {
    let mut rig = Rig::new();
    let (ack, _) = rig.grant_credit(1, 1)[0];
    let nack = Disposition { ack_kind: AckKind::Retry { delay_ms: Some(300) }, ..ack };
    rig.dispatcher.settle(&nack, None, None, &rig.state).unwrap();
    rig.advance_to(299, false);
    assert_eq!((rig.next(), rig.next()), (Some((2, 1)), None));
    rig.advance_to(300, false);
    assert_eq!(rig.next(), Some((1, 2)));
}

#[test]
fn a_partition_moves_only_once_its_old_owner_holds_nothing() {
    let mut rig = Rig::new();
    let (ack, _) = rig.grant_credit(1, 1)[0];
    assert_eq!(rig.assign(2), [(1, NoticeKind::Revoke)]);
    assert!(rig.grant_credit(1, 9).is_empty() && rig.grant_credit(2, 9).is_empty());
    rig.dispatcher.settle(&ack, None, None, &rig.state).unwrap();
    assert_eq!(notices(rig.review()), [(2, NoticeKind::Assign)]);
    let (second, _) = rig.grant_credit(2, 9)[0];
    let by_old_owner = Disposition { member: ack.member, ..second };
    assert_eq!(
        rig.dispatcher.settle(&by_old_owner, None, None, &rig.state),
        Err(RequestError::StaleOwner)
    );
}

#[test]
fn a_lost_connection_costs_its_oldest_delivery_an_attempt() {
    let mut rig = Rig::new();
    rig.grant_credit(1, 2);
    rig.dispatcher.detach(MemberId(1), true);
    rig.assign(2);
    let attempts: Vec<_> = rig.grant_credit(2, 2).iter().map(|(_, attempt)| *attempt).collect();
    assert_eq!(attempts, [2, 1]);
}

#[test]
fn a_member_that_leaves_gives_up_a_partition_that_was_added_after_it_joined() {
    let mut rig = Rig::new();
    let extend = Command::ExtendDlq { topic: TOPIC, numbers: vec![0, 1], total: 2 };
    rig.state.apply(ControlRecord::Command(3, extend), &mut Vec::new());
    let added = CursorKey { partition: TOPIC.partition(1), ..CURSOR };
    rig.dispatcher.rebuild(added, &rig.state, &mut rig.out);
    assert_eq!(rig.assign_in(added.partition, 1), [(1, NoticeKind::Assign)]);
    rig.dispatcher.detach(MemberId(1), true);
    rig.review();
    assert!(!rig.dispatcher.cursor(added).unwrap().ownership.is_attended());
}

#[test]
fn an_ack_that_was_refused_is_never_committed() {
    let mut rig = Rig::new();
    let (ack, _) = rig.grant_credit(1, 1)[0];
    rig.leadership.step_down();
    rig.dispatcher.step_down(&mut rig.out);
    assert_eq!(
        rig.dispatcher.settle(&ack, None, Some(RequestError::ReadOnly), &rig.state),
        Err(RequestError::ReadOnly)
    );
    rig.review();
    assert!(!rig.dispatcher.has_records() && rig.proposal.is_empty());

    rig.leadership = serving();
    rig.dispatcher.start_serving(&rig.state, &mut rig.out);
    assert_eq!(notices(rig.review()), [(1, NoticeKind::Revoke), (1, NoticeKind::Assign)]);
    assert_eq!(rig.next(), Some((1, 1)));
}

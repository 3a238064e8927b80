//! An ordered group keeps the messages of each key behind each other.

use mortarmq_storage::record::{Batch, BatchHeader, PayloadWriter, batches};

use super::*;
use crate::content::message::Content;
use crate::messages::Subscriber;
use crate::model::{ConnectionId, GroupId, MemberId, Origin, PartitionId};
use crate::partition::deliver::messages::CreditGrant;
use crate::partition::deliver::rules::GroupKind;
use crate::partition::publish::{AckKind, Disposition};

const LAST: u64 = 200;
const KEY: CursorKey = CursorKey { partition: PartitionId(1), group: GroupId(1) };
const SUBSCRIBER: Subscriber =
    Subscriber { member: MemberId(1), connection: ConnectionId::new(0, 0) };

fn batch(keys: &[Vec<u8>]) -> Batch {
    let (stream, count) = (KEY.partition.stream(), keys.len() as u32);
    let mut payload = PayloadWriter::default();
    payload.batch(BatchHeader { stream, first: 1, count, appended_us: 9 }, |out| {
        for (sequence, key) in (1u64..).zip(keys) {
            Origin::default().encode(Origin::default(), out);
            Content::new(key, b"\x01h\0\0", &sequence.to_be_bytes()).encode(out);
        }
    });
    batches(&payload.finish()).next().unwrap().1
}

fn round(count: u32) -> Round {
    let Subscriber { member, connection } = SUBSCRIBER;
    let (value_bytes, first_bytes, stored_bytes, idle) = (1 << 20, 1 << 20, 1 << 20, true);
    let credit_grant =
        CreditGrant { connection, member, count, value_bytes, first_bytes, idle, stored_bytes };
    Round::new(credit_grant)
}

/// Drains a cursor while its room changes, its copies are dropped and its messages expire.
fn drain(seed: u64) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let keys: Vec<_> = (0..LAST).map(|_| vec![7; rng.usize(..8).min(rng.usize(..8))]).collect();
    let (batch, mut committed, mut leases) = (batch(&keys), AckState::default(), Vec::new());
    let rules = GroupRules { ordered: true, ..GroupRules::default() };
    let mut cursor = Cursor::new(KEY, AckState::default(), rules);
    let mut context = CursorContext { durable: true, ..CursorContext::new(rng.u64(..), false) };
    cursor.ownership.set_shared(true, &mut context);
    for _ in 0..5000 {
        match rng.u8(..100) {
            0..30 => {
                let mut round = round(rng.u32(1..6));
                cursor.keys.as_mut().unwrap().allow(rng.u64(..1500), rng.u64(..1500));
                cursor.deliver(&mut round, 8, LAST, |_| Some(batch.clone()), &mut context);
                for run in &round.runs {
                    for (id, got) in (run.first_delivery_id..).zip(run.messages()) {
                        let (sequence, key) = (got.sequence, got.content.key);
                        let rivals = |at: &u64| !key.is_empty() && keys[*at as usize - 1] == key;
                        assert!((1..sequence).filter(rivals).all(|at| committed.is_settled(at)));
                        assert!(!cursor.ack_state.is_settled(sequence));
                        assert!(leases.iter().all(|(_, other)| *other != sequence));
                        assert_eq!(got.content.value, sequence.to_be_bytes());
                        assert_eq!(
                            (got.content.headers.len(), run.batch.header.appended_us),
                            (4, 9)
                        );
                        leases.push((id, sequence));
                    }
                }
            }
            30..75 if !leases.is_empty() => {
                let (delivery_id, sequence) = leases.swap_remove(rng.usize(..leases.len()));
                let (ack, retry) =
                    (AckKind::Ack { cumulative: false }, AckKind::Retry { delay_ms: Some(0) });
                // The last is a late ACK, of a delivery that has ended.
                let acks: [&[AckKind]; 4] = [&[ack], &[ack], &[retry], &[AckKind::Release, ack]];
                for &ack_kind in acks[rng.usize(..4)] {
                    let (CursorKey { partition, group }, member) = (KEY, SUBSCRIBER.member);
                    let disposition = Disposition {
                        member,
                        group,
                        partition,
                        sequence,
                        delivery_id,
                        ownership_epoch: 1,
                        ack_kind,
                    };
                    cursor.handle_disposition(&disposition, &mut context).unwrap();
                }
            }
            75..95 => {
                let Some(ControlRecord::Acked(_, acked)) = cursor.take_acks() else { continue };
                for (first, more) in acked {
                    committed.settle(first, first + more);
                }
                cursor.free_keys(&committed);
            }
            95..99 => cursor.shrink_held(rng.u64(..2000)),
            99 if rng.u8(..4) == 0 => {
                let first = rng.u64(1..=LAST);
                let last = LAST.min(first + rng.u64(..4));
                committed.settle(first, last);
                cursor.withdraw(first, last);
                leases.retain(|(_, sequence)| !(first..=last).contains(sequence));
            }
            _ => {}
        }
        if committed.floor == LAST {
            return assert_eq!((cursor.is_capped(), cursor.keys.unwrap().bytes()), (false, 0));
        }
        assert!(context.last_id < 4 * LAST, "seed {seed} repeats itself");
    }
    panic!("seed {seed} is stuck");
}

/// A cursor that has just been rebuilt, and three messages of one key.
struct Queue {
    cursor: Cursor,
    context: CursorContext,
    committed: AckState,
}

impl Queue {
    fn new() -> Self {
        let rules = GroupRules { ordered: true, kind: GroupKind::Shared, ..GroupRules::default() };
        let mut cursor = Cursor::new(KEY, AckState::default(), rules);
        let mut context = CursorContext { durable: true, ..CursorContext::new(0, false) };
        cursor.ownership.set_shared(true, &mut context);
        Self { cursor, context, committed: AckState::default() }
    }

    fn receive(&mut self) -> Vec<u64> {
        let (batch, mut round) = (batch(&[vec![7], vec![7], vec![7]]), round(10));
        round.credit_grant.member = MemberId::NOBODY;
        self.cursor.keys.as_mut().unwrap().allow(1 << 20, 1 << 20);
        self.cursor.deliver(&mut round, 10, 3, |_| Some(batch.clone()), &mut self.context);
        round.runs.iter().flat_map(|run| run.messages()).map(|got| got.sequence).collect()
    }

    /// With the handle that an earlier leader gave out.
    fn delete(&mut self, sequence: u64) {
        let disposition = Disposition {
            member: MemberId::NOBODY,
            group: KEY.group,
            partition: KEY.partition,
            sequence,
            delivery_id: u64::MAX,
            ownership_epoch: 0,
            ack_kind: AckKind::Ack { cumulative: false },
        };
        self.cursor.settle_by_handle(&disposition, &mut self.context).unwrap();
    }

    fn commit(&mut self, sequence: u64) {
        self.committed.settle(sequence, sequence);
        self.cursor.free_keys(&self.committed);
    }
}

#[test]
fn an_old_handle_lets_the_next_message_out_only_once_its_delete_is_committed() {
    let mut queue = Queue::new();
    queue.delete(1);
    assert_eq!(queue.receive(), [0; 0]);
    queue.commit(1);
    assert_eq!(queue.receive(), [2]);
}

#[test]
fn a_message_that_is_deleted_while_it_is_held_neither_comes_nor_is_overtaken() {
    let mut queue = Queue::new();
    assert_eq!(queue.receive(), [1]);
    queue.delete(1);
    queue.delete(2);
    queue.commit(1);
    assert_eq!(queue.receive(), [0; 0]);
    queue.commit(2);
    assert_eq!(queue.receive(), [3]);
}

#[test]
fn keys_stay_in_order_and_nothing_is_lost_whatever_the_room() {
    (0..300).for_each(drain);
}

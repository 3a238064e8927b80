use std::task::Waker;

use super::circuit::WINDOW_BYTES;
use super::*;
use crate::mail::internal::ShardMail;
use crate::mail::{Event, Op, Outcome, Publish, Requests, ToShard};
use crate::model::{Lead, Origin, PartitionId, Refusal, ShardId, Tier};

const SHARD: ShardId = ShardId(0);
const CLIENT: ConnectionId = ConnectionId::new(0, 7);
const PARTITION: PartitionId = PartitionId(4096);

fn at(ms: u64) -> Now {
    Now { uptime_us: ms * 1000, unix_us: 0 }
}

fn poll(driver: &mut impl Driver, ms: u64) -> Outbox {
    let mut outbox = Outbox::default();
    driver.poll(&mut Context::from_waker(Waker::noop()), at(ms), &mut outbox).unwrap();
    outbox
}

fn lead(relay: &mut Relay, node_id: Option<u64>, era: u64) {
    let shards = vec![node_id.map(|node_id| Lead { node_id, era, tier: Tier::Healthy })];
    relay.handle(RelayMail::Map(Map { catalog: None, shards }.into()), at(0));
}

/// Node 1's relay and node 2's gate. Node 2 leads the shard.
fn pair() -> (Relay, Gate) {
    let (mut relay, mut gate) = (Relay::new(1, (0, false), 0), Gate::new(2, 0));
    relay.linked(2, Some(Release::own()), at(0));
    gate.linked(1, Some(Release::own()), at(0));
    lead(&mut relay, Some(2), 1);
    (relay, gate)
}

fn publish(relay: &mut Relay, seq: u64, bytes: usize) {
    let publish = Publish {
        partition: PARTITION,
        origin: Origin { producer: 9, seq },
        content_bytes: bytes as u32,
    };
    let requests =
        Requests { connection: CLIENT, ops: vec![Op::Publish(publish)], contents: vec![0; bytes] };
    relay.handle(RelayMail::Shard(CLIENT, SHARD, ToShard::Requests(requests)), at(0));
}

/// What reaches the shard on node 2.
fn carry(relay: &mut Relay, gate: &mut Gate) -> Vec<Envelope> {
    poll(relay, 0).packets.into_iter().for_each(|(_, packet)| gate.receive(1, packet, at(0)));
    poll(gate, 0).mail
}

fn sender(envelope: &Envelope) -> ConnectionId {
    match envelope {
        Envelope::Shard(SHARD, ShardMail::Client(ToShard::Requests(own))) => own.connection,
        other => panic!("{other:?}"),
    }
}

fn answer(relay: &mut Relay, gate: &mut Gate, to: ConnectionId) {
    let outcomes = vec![Outcome::Stored { sequence: 1, commit_sequence: 1, deduplicated: false }];
    gate.handle((to, Reply::Client(ToConnection::Answers { shard: SHARD, outcomes })), at(0));
    poll(gate, 0).packets.into_iter().for_each(|(_, packet)| relay.receive(2, packet, at(0)));
}

fn outcomes(outbox: Outbox) -> Vec<Outcome> {
    let of = |envelope| match envelope {
        Envelope::Core(0, Event::Mail(CLIENT, ToConnection::Answers { outcomes, .. })) => outcomes,
        _ => Vec::new(),
    };
    outbox.mail.into_iter().flat_map(of).collect()
}

#[test]
fn a_lost_link_refuses_once_what_it_carried_and_the_next_leader_gets_the_fence() {
    let (mut relay, mut gate) = pair();
    publish(&mut relay, 1, 10);
    let from = sender(&carry(&mut relay, &mut gate)[0]);
    relay.linked(2, None, at(0));
    answer(&mut relay, &mut gate, from);
    assert_eq!(outcomes(poll(&mut relay, 0)), [Outcome::Refused(Refusal::ReadOnly)]);

    publish(&mut relay, 2, 10);
    lead(&mut relay, Some(1), 2);
    let mail = poll(&mut relay, 0).mail;
    let [Envelope::Shard(_, ShardMail::Client(ToShard::Fenced(_, Some(refused)))), next] =
        &mail[..]
    else {
        panic!("{mail:?}")
    };
    assert_eq!(refused[..], [(PARTITION, Origin { producer: 9, seq: 1 })]);
    assert_eq!(sender(next).at_home(), CLIENT);
}

#[test]
fn mail_waits_for_an_election_and_no_longer() {
    let (mut relay, _) = pair();
    lead(&mut relay, None, 0);
    publish(&mut relay, 1, 10);
    assert_eq!((outcomes(poll(&mut relay, 1499)), relay.due_ms()), (vec![], 1500));
    assert_eq!(outcomes(poll(&mut relay, 1500)), [Outcome::Refused(Refusal::ReadOnly)]);
}

#[test]
fn no_more_than_the_window_is_unanswered() {
    let (mut relay, mut gate) = pair();
    (1..=6).for_each(|seq| publish(&mut relay, seq, WINDOW_BYTES / 4));
    let arrived = carry(&mut relay, &mut gate);
    assert_eq!(arrived.len(), 4);
    answer(&mut relay, &mut gate, sender(&arrived[0]));
    assert_eq!(carry(&mut relay, &mut gate).len(), 1);
}

#[test]
fn a_gate_has_the_leaders_forget_a_node_whose_link_has_ended() {
    let (mut relay, mut gate) = pair();
    publish(&mut relay, 1, 10);
    let from = sender(&carry(&mut relay, &mut gate)[0]);
    gate.linked(1, None, at(0));
    let mail = poll(&mut gate, 0).mail;
    assert!(matches!(mail[0], Envelope::Shard(SHARD, ShardMail::Severed(own)) if own.covers(from)));
}

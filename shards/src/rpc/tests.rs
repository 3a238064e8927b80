use std::task::Waker;

use mortarmq_storage::record::{Batch, BatchHeader, PayloadWriter, batches};

use super::session::WINDOW_BYTES;
use super::*;
use crate::cluster::Release;
use crate::cluster::{Lead, Tier};
use crate::content::message::{Content, Position};
use crate::messages::{Event, ShardAnswer, ShardMessage, ShardRequest, ToShard};
use crate::model::{GroupId, MemberId, Origin, PartitionId, RequestError, ShardId, TopicId};
use crate::partition::deliver::{CreditGrant, Next, Run};
use crate::partition::fetch::{Fetch, Slice};
use crate::partition::publish::{Op, Outcome, Publish, Requests};
use crate::partition::query::{Query, QueryAnswer};
use crate::queues::{Take, Taken};
use crate::replication::Packet;
use crate::replication::PeerMessage;
use crate::stored::{decode, encode};

const SHARD: ShardId = ShardId(0);
const CLIENT: ConnectionId = ConnectionId::new(0, 7);
const PARTITION: PartitionId = PartitionId(4096);
const STORED: Outcome = Outcome::Stored { sequence: 1, commit_sequence: 1, deduplicated: false };
const REFUSED: Outcome = Outcome::Refused(RequestError::ReadOnly);

fn at(ms: u64) -> Now {
    Now { uptime_us: ms * 1000, unix_us: 0 }
}

fn poll(driver: &mut impl Driver, ms: u64) -> Outbox {
    let mut outbox = Outbox::default();
    driver.poll(&mut Context::from_waker(Waker::noop()), at(ms), &mut outbox).unwrap();
    outbox
}

fn lead(rpc_client: &mut RpcClient, node_id: Option<u64>, leader_epoch: u64) {
    let shards = vec![node_id.map(|node_id| Lead { node_id, leader_epoch, tier: Tier::Healthy })];
    rpc_client.handle(RpcClientMessage::Map(Map { shards, ..Map::default() }.into()), at(0));
}

/// Node 1's RPC client and node 2's RPC server. Node 2 leads the shard.
fn pair() -> (RpcClient, RpcServer) {
    let (mut rpc_client, mut rpc_server) =
        (RpcClient::new(1, (0, false), 1, 0), RpcServer::new(2, 0));
    rpc_client.arrive(2, Arrival::Linked(Some(Release::own())), at(0));
    rpc_server.arrive(1, Arrival::Linked(Some(Release::own())), at(0));
    lead(&mut rpc_client, Some(2), 1);
    (rpc_client, rpc_server)
}

fn send(rpc_client: &mut RpcClient, message: ToShard) {
    rpc_client.accept(RpcClientMessage::Request(CLIENT, RpcRequest::Shard(SHARD, message)));
}

fn ask(rpc_client: &mut RpcClient, correlation_id: u64) {
    let request = ShardRequest::Query(PARTITION, Query::Read(0));
    send(rpc_client, ToShard::Ask(ReplyTo::new(CLIENT, correlation_id), request));
}

/// Messages with the values 0, 1 and so on.
pub fn batch(count: u8) -> Batch {
    let mut payload = PayloadWriter::default();
    let header =
        BatchHeader { stream: PARTITION.stream(), first: 1, count: count.into(), appended_us: 9 };
    payload.batch(header, |body| {
        for value in 0..count {
            Origin::default().encode(Origin::default(), body);
            Content::new(&[], &[], &[value]).encode(body);
        }
    });
    batches(&payload.finish()).next().unwrap().1
}

fn publish(rpc_client: &mut RpcClient, seq: u64, bytes: usize) {
    let publish = Publish {
        partition: PARTITION,
        origin: Origin { producer: 9, seq },
        content_bytes: bytes as u32,
    };
    let requests =
        Requests { connection: CLIENT, ops: vec![Op::Publish(publish)], contents: vec![0; bytes] };
    send(rpc_client, ToShard::Requests(requests));
}

/// What reaches the shard on node 2.
fn carry(rpc_client: &mut RpcClient, rpc_server: &mut RpcServer) -> Vec<Envelope> {
    for (_, packet) in poll(rpc_client, 0).packets {
        rpc_server.arrive(1, Arrival::Packet(packet), at(0));
    }
    poll(rpc_server, 0).envelopes
}

fn sender(envelope: &Envelope) -> ReplyTo {
    match envelope {
        Envelope::Shard(SHARD, ShardMessage::Client(from, _) | ShardMessage::Flush(from)) => *from,
        other => panic!("{other:?}"),
    }
}

fn reply(
    rpc_client: &mut RpcClient,
    rpc_server: &mut RpcServer,
    to: ReplyTo,
    message: ToConnection,
) {
    rpc_server.handle((to, Reply::Client(message)), at(0));
    for (_, packet) in poll(rpc_server, 0).packets {
        rpc_client.arrive(2, Arrival::Packet(packet), at(0));
    }
}

fn answer(rpc_client: &mut RpcClient, rpc_server: &mut RpcServer, to: ReplyTo) {
    reply(
        rpc_client,
        rpc_server,
        to,
        ToConnection::Answers { shard: SHARD, outcomes: vec![STORED] },
    );
}

/// Has the second of the client's packed messages come from a newer release, and carries them all
/// there and back. Returns those that reached the shard.
fn carry_with_unknown(rpc_client: &mut RpcClient, rpc_server: &mut RpcServer) -> Vec<Envelope> {
    let (_, mut packet) = poll(rpc_client, 0).packets.remove(0);
    let (from, _) = unpack::<RpcRequest>(&packet.blobs[1]).unwrap();
    packet.blobs[1] = encode(&(from, 99_u8));
    rpc_server.arrive(1, Arrival::Packet(packet), at(0));
    let Outbox { envelopes, packets } = poll(rpc_server, 0);
    for (_, packet) in packets {
        rpc_client.arrive(2, Arrival::Packet(packet), at(0));
    }
    envelopes
}

fn received(outbox: Outbox) -> Vec<ToConnection> {
    let of = |envelope| match envelope {
        Envelope::Core(0, Event::Message(CLIENT, message)) => Some(message),
        _ => None,
    };
    outbox.envelopes.into_iter().filter_map(of).collect()
}

fn outcomes(outbox: Outbox) -> Vec<Outcome> {
    let of = |message| match message {
        ToConnection::Answers { outcomes, .. } => outcomes,
        _ => Vec::new(),
    };
    received(outbox).into_iter().flat_map(of).collect()
}

/// The answers to general requests, each with its error.
fn errors(outbox: Outbox) -> Vec<(u64, Option<RequestError>)> {
    let of = |message| match message {
        ToConnection::ShardAnswer(id, answer) => (id, answer.err()),
        other => panic!("{other:?}"),
    };
    received(outbox).into_iter().map(of).collect()
}

fn done(to: ReplyTo) -> ToConnection {
    ToConnection::ShardAnswer(to.correlation_id, Ok(ShardAnswer::Query(QueryAnswer::Next(1))))
}

#[test]
fn a_lost_link_refuses_once_what_it_carried_and_the_next_leader_gets_the_fence() {
    let (mut rpc_client, mut rpc_server) = pair();
    publish(&mut rpc_client, 1, 10);
    let from = sender(&carry(&mut rpc_client, &mut rpc_server)[0]);
    rpc_client.arrive(2, Arrival::Linked(None), at(0));
    answer(&mut rpc_client, &mut rpc_server, from);
    assert_eq!(outcomes(poll(&mut rpc_client, 0)), [REFUSED]);

    publish(&mut rpc_client, 2, 10);
    lead(&mut rpc_client, Some(1), 2);
    let envelopes = poll(&mut rpc_client, 0).envelopes;
    let [Envelope::Shard(_, ShardMessage::Client(_, ToShard::Fenced(_, Some(refused)))), next] =
        &envelopes[..]
    else {
        panic!("{envelopes:?}")
    };
    assert_eq!(refused[..], [(PARTITION, Origin { producer: 9, seq: 1 })]);
    assert_eq!(sender(next).connection.at_home(), CLIENT);
}

#[test]
fn a_message_waits_for_an_election_and_no_longer() {
    let (mut rpc_client, _) = pair();
    lead(&mut rpc_client, None, 0);
    publish(&mut rpc_client, 1, 10);
    assert_eq!((outcomes(poll(&mut rpc_client, 1499)), rpc_client.due_ms()), (vec![], 1500));
    assert_eq!(outcomes(poll(&mut rpc_client, 1500)), [REFUSED]);
}

#[test]
fn no_more_than_the_window_is_unanswered() {
    let (mut rpc_client, mut rpc_server) = pair();
    (1..=6).for_each(|seq| publish(&mut rpc_client, seq, WINDOW_BYTES / 4));
    let arrived = carry(&mut rpc_client, &mut rpc_server);
    assert_eq!(arrived.len(), 4);
    answer(&mut rpc_client, &mut rpc_server, sender(&arrived[0]));
    assert_eq!(carry(&mut rpc_client, &mut rpc_server).len(), 1);
}

#[test]
fn an_rpc_server_has_the_leaders_forget_a_node_whose_link_has_ended() {
    let (mut rpc_client, mut rpc_server) = pair();
    publish(&mut rpc_client, 1, 10);
    let from = sender(&carry(&mut rpc_client, &mut rpc_server)[0]);
    rpc_server.arrive(1, Arrival::Linked(None), at(0));
    let envelopes = poll(&mut rpc_server, 0).envelopes;
    assert!(
        matches!(envelopes[0], Envelope::Shard(SHARD, ShardMessage::Disconnected(disconnect)) if disconnect.covers(from.connection))
    );
}

#[test]
fn answers_come_in_any_order_and_a_lost_leader_fails_only_the_rest() {
    let (mut rpc_client, mut rpc_server) = pair();
    (1..=3).for_each(|correlation_id| ask(&mut rpc_client, correlation_id));
    let askers: Vec<_> = carry(&mut rpc_client, &mut rpc_server).iter().map(sender).collect();
    reply(&mut rpc_client, &mut rpc_server, askers[1], done(askers[1]));
    lead(&mut rpc_client, Some(2), 2);
    // This one is too late.
    reply(&mut rpc_client, &mut rpc_server, askers[2], done(askers[2]));
    let lost = Some(RequestError::ReadOnly);
    assert_eq!(errors(poll(&mut rpc_client, 0)), [(2, None), (1, lost), (3, lost)]);
}

#[test]
fn nobody_waits_for_a_lost_leader() {
    let (mut rpc_client, mut rpc_server) = pair();
    let (connection, member, group) = (CLIENT, MemberId(5), GroupId(6));
    let take = Take {
        connection,
        topic: TopicId(1),
        group,
        count: 1,
        bytes: 1,
        takes_any: true,
        lease_ms: 1,
        waits: true,
        retry_id: None,
    };
    send(&mut rpc_client, ToShard::Take(take));
    let poller = sender(&carry(&mut rpc_client, &mut rpc_server)[0]);
    let nothing = Taken { runs: Vec::new(), firsts_ms: Vec::new(), next: Next::Idle };
    reply(&mut rpc_client, &mut rpc_server, poller, ToConnection::Taken(Ok(nothing)));
    assert_eq!(received(poll(&mut rpc_client, 0)).len(), 1);

    let credit_grant = CreditGrant {
        connection,
        member,
        count: 1,
        value_bytes: 1,
        first_bytes: 1,
        idle: true,
        stored_bytes: 1,
    };
    let fetch =
        Fetch { connection, client: None, partitions: vec![(PARTITION, 1, 1)], max_bytes: 1 };
    send(&mut rpc_client, ToShard::GrantCredit(credit_grant));
    send(&mut rpc_client, ToShard::Fetch(fetch));
    send(&mut rpc_client, ToShard::Take(take));
    send(&mut rpc_client, ToShard::Watch(connection, vec![(PARTITION, 0)]));
    lead(&mut rpc_client, None, 0);
    let received = received(poll(&mut rpc_client, 0));
    assert!(
        matches!(&received[..], [
    ToConnection::Delivered { member: MemberId(5), next: Next::Idle, .. },
    ToConnection::Fetched(slices),
    ToConnection::Taken(Err(RequestError::ReadOnly)),
    ToConnection::Appended,
    ToConnection::Available(SHARD, GroupId(6)),
] if matches!(slices[..], [(PARTITION, Err(RequestError::ReadOnly))])),
        "{received:?}"
    );
}

#[test]
fn a_closed_connection_leaves_nothing_in_flight() {
    let (mut rpc_client, mut rpc_server) = pair();
    publish(&mut rpc_client, 1, WINDOW_BYTES);
    send(&mut rpc_client, ToShard::Watch(CLIENT, vec![(PARTITION, 0)]));
    send(&mut rpc_client, ToShard::Closed(CLIENT));
    publish(&mut rpc_client, 2, 10);
    assert_eq!(carry(&mut rpc_client, &mut rpc_server).len(), 4, "the window is free again");
    lead(&mut rpc_client, None, 0);
    assert_eq!(received(poll(&mut rpc_client, 0)).len(), 1);
}

#[test]
fn a_request_that_the_leader_does_not_know_gets_an_error_and_the_others_go_on() {
    let (mut rpc_client, mut rpc_server) = pair();
    (1..=3).for_each(|correlation_id| ask(&mut rpc_client, correlation_id));
    for to in carry_with_unknown(&mut rpc_client, &mut rpc_server).iter().map(sender) {
        reply(&mut rpc_client, &mut rpc_server, to, done(to));
    }
    let unknown = Some(RequestError::UnknownRequest);
    assert_eq!(errors(poll(&mut rpc_client, 0)), [(2, unknown), (1, None), (3, None)]);
}

#[test]
fn an_answer_that_the_asker_does_not_know_becomes_an_error() {
    let (mut rpc_client, mut rpc_server) = pair();
    ask(&mut rpc_client, 1);
    let to = sender(&carry(&mut rpc_client, &mut rpc_server)[0]);
    let packet = Packet { message: PeerMessage::Message, blobs: vec![encode(&(to, 99_u8))] };
    rpc_client.arrive(2, Arrival::Packet(packet), at(0));
    assert_eq!(errors(poll(&mut rpc_client, 0)), [(1, Some(RequestError::UnknownRequest))]);
}

#[test]
fn an_unknown_batch_is_not_given_the_outcome_of_another() {
    let (mut rpc_client, mut rpc_server) = pair();
    (1..=3).for_each(|seq| publish(&mut rpc_client, seq, 10));
    for to in carry_with_unknown(&mut rpc_client, &mut rpc_server).iter().map(sender) {
        answer(&mut rpc_client, &mut rpc_server, to);
    }
    publish(&mut rpc_client, 1, 10);
    let mut outbox = poll(&mut rpc_client, 0);
    for (_, packet) in outbox.packets.drain(..) {
        rpc_server.arrive(1, Arrival::Packet(packet), at(0));
    }
    assert_eq!(outcomes(outbox), [REFUSED; 3]);
    let again = sender(poll(&mut rpc_server, 0).envelopes.last().unwrap());
    answer(&mut rpc_client, &mut rpc_server, again);
    assert_eq!(outcomes(poll(&mut rpc_client, 0)), [STORED]);
}

#[test]
fn a_leader_on_this_node_is_reached_with_no_poll_copy_or_window() {
    let (mut rpc_client, _) = pair();
    lead(&mut rpc_client, Some(1), 2);
    poll(&mut rpc_client, 0);
    let mut senders = Vec::new();
    for _ in 0..3 {
        let publish = Publish { partition: PARTITION, origin: Origin::default(), content_bytes: 0 };
        let (ops, contents) = (vec![Op::Publish(publish)], vec![0; WINDOW_BYTES]);
        let sent = (ops.as_ptr(), contents.as_ptr());
        send(&mut rpc_client, ToShard::Requests(Requests { connection: CLIENT, ops, contents }));
        let envelope = rpc_client.poll_local(|_| true).unwrap();
        let Envelope::Shard(_, ShardMessage::Client(_, ToShard::Requests(arrived))) = &envelope
        else {
            panic!("{envelope:?}")
        };
        assert_eq!((arrived.ops.as_ptr(), arrived.contents.as_ptr()), sent);
        assert!(!rpc_client.has_work());
        senders.push(sender(&envelope));
    }
    let answers = ToConnection::Answers { shard: SHARD, outcomes: vec![STORED] };
    rpc_client.accept(RpcClientMessage::Reply(senders[0], Reply::Client(answers)));
    let envelope = rpc_client.poll_local(|_| true);
    assert!(matches!(envelope, Some(Envelope::Core(0, Event::Message(CLIENT, _)))));
    assert!(!rpc_client.has_work());
}

#[test]
fn a_delivery_crosses_with_only_its_own_messages() {
    let run = Run {
        partition: PARTITION,
        ownership_epoch: 3,
        first_delivery_id: 4,
        attempt: 5,
        count: 2,
        value_bytes: 2,
        batch: batch(200),
        position: Position::default(),
    };
    let (bytes, shown) = (encode(&run), |run: &Run| {
        (run.partition, run.deliveries().collect::<Vec<_>>(), run.attempt)
    });
    let arrived: Run = decode(&bytes).unwrap();
    assert_eq!(shown(&arrived), shown(&run));
    assert_eq!(arrived.batch.record(), batch(2).record());
}

#[test]
fn a_batch_is_checked_when_it_arrives() {
    let sent = batch(3);
    let bytes = encode(&Slice { batches: vec![sent.clone()], ..Slice::default() });
    assert_eq!(decode::<Slice>(&bytes).unwrap().batches[0].record(), sent.record());
    let start = bytes.windows(sent.record().len()).position(|at| at == &sent.record()[..]).unwrap();
    let mut damaged = bytes.to_vec();
    damaged[start..start + sent.record().len()].fill(0xFF);
    assert!(decode::<Slice>(&damaged).is_none());
}

#[test]
fn bounced_requests_reach_the_next_leader_in_order_and_ahead_of_later_ones() {
    let (mut rpc_client, mut rpc_server) = pair();
    (1..=2).for_each(|seq| publish(&mut rpc_client, seq, 1));
    let mut answer = |rpc_client: &mut RpcClient, reply_to: fn(Envelope) -> Reply| {
        for envelope in carry(rpc_client, &mut rpc_server) {
            rpc_server.handle((sender(&envelope), reply_to(envelope)), at(0));
        }
        for (_, packet) in poll(&mut rpc_server, 0).packets {
            rpc_client.arrive(2, Arrival::Packet(packet), at(0));
        }
    };
    answer(&mut rpc_client, |envelope| match envelope {
        Envelope::Shard(shard, ShardMessage::Client(_, request)) => {
            Reply::Bounced(RpcRequest::Shard(shard, request).into())
        }
        other => panic!("{other:?}"),
    });
    lead(&mut rpc_client, Some(1), 2);
    publish(&mut rpc_client, 3, 1);
    answer(&mut rpc_client, |envelope| match envelope {
        Envelope::Shard(_, ShardMessage::Flush(_)) => Reply::Flushed,
        other => panic!("{other:?}"),
    });
    let seq_of = |envelope| match envelope {
        Envelope::Shard(_, ShardMessage::Client(_, ToShard::Requests(requests))) => {
            let [Op::Publish(publish)] = requests.ops[..] else { panic!("{requests:?}") };
            publish.origin.seq
        }
        other => panic!("{other:?}"),
    };
    let sent = poll(&mut rpc_client, 0).envelopes.into_iter().map(seq_of);
    assert_eq!(Vec::from_iter(sent), [1, 2, 3]);
}

use std::task::Waker;

use super::session::WINDOW_BYTES;
use super::*;
use crate::messages::internal::ShardMessage;
use crate::messages::{Event, Op, Outcome, Publish, Requests, ToShard};
use crate::model::{Lead, Origin, PartitionId, RequestError, ShardId, Tier};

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

fn lead(rpc_client: &mut RpcClient, node_id: Option<u64>, leader_epoch: u64) {
    let shards = vec![node_id.map(|node_id| Lead { node_id, leader_epoch, tier: Tier::Healthy })];
    rpc_client.handle(RpcClientMessage::Map(Map { shards, ..Map::default() }.into()), at(0));
}

/// Node 1's RPC client and node 2's RPC server. Node 2 leads the shard.
fn pair() -> (RpcClient, RpcServer) {
    let (mut rpc_client, mut rpc_server) = (RpcClient::new(1, (0, false), 0), RpcServer::new(2, 0));
    rpc_client.linked(2, Some(Release::own()), at(0));
    rpc_server.linked(1, Some(Release::own()), at(0));
    lead(&mut rpc_client, Some(2), 1);
    (rpc_client, rpc_server)
}

fn publish(rpc_client: &mut RpcClient, seq: u64, bytes: usize) {
    let publish = Publish {
        partition: PARTITION,
        origin: Origin { producer: 9, seq },
        content_bytes: bytes as u32,
    };
    let requests =
        Requests { connection: CLIENT, ops: vec![Op::Publish(publish)], contents: vec![0; bytes] };
    rpc_client.handle(RpcClientMessage::Shard(CLIENT, SHARD, ToShard::Requests(requests)), at(0));
}

/// What reaches the shard on node 2.
fn carry(rpc_client: &mut RpcClient, rpc_server: &mut RpcServer) -> Vec<Envelope> {
    poll(rpc_client, 0)
        .packets
        .into_iter()
        .for_each(|(_, packet)| rpc_server.receive(1, packet, at(0)));
    poll(rpc_server, 0).envelopes
}

fn sender(envelope: &Envelope) -> ReplyTo {
    match envelope {
        Envelope::Shard(SHARD, ShardMessage::Client(id, ToShard::Requests(requests))) => {
            ReplyTo::new(requests.connection, *id)
        }
        other => panic!("{other:?}"),
    }
}

fn answer(rpc_client: &mut RpcClient, rpc_server: &mut RpcServer, to: ReplyTo) {
    let outcomes = vec![Outcome::Stored { sequence: 1, commit_sequence: 1, deduplicated: false }];
    rpc_server.handle((to, Reply::Client(ToConnection::Answers { shard: SHARD, outcomes })), at(0));
    poll(rpc_server, 0)
        .packets
        .into_iter()
        .for_each(|(_, packet)| rpc_client.receive(2, packet, at(0)));
}

fn outcomes(outbox: Outbox) -> Vec<Outcome> {
    let of = |envelope| match envelope {
        Envelope::Core(0, Event::Message(CLIENT, ToConnection::Answers { outcomes, .. })) => {
            outcomes
        }
        _ => Vec::new(),
    };
    outbox.envelopes.into_iter().flat_map(of).collect()
}

#[test]
fn a_lost_link_refuses_once_what_it_carried_and_the_next_leader_gets_the_fence() {
    let (mut rpc_client, mut rpc_server) = pair();
    publish(&mut rpc_client, 1, 10);
    let from = sender(&carry(&mut rpc_client, &mut rpc_server)[0]);
    rpc_client.linked(2, None, at(0));
    answer(&mut rpc_client, &mut rpc_server, from);
    assert_eq!(outcomes(poll(&mut rpc_client, 0)), [Outcome::Refused(RequestError::ReadOnly)]);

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
    assert_eq!(outcomes(poll(&mut rpc_client, 1500)), [Outcome::Refused(RequestError::ReadOnly)]);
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
    rpc_server.linked(1, None, at(0));
    let envelopes = poll(&mut rpc_server, 0).envelopes;
    assert!(
        matches!(envelopes[0], Envelope::Shard(SHARD, ShardMessage::Disconnected(disconnect)) if disconnect.covers(from.connection))
    );
}

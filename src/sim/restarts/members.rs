//! A native producer, and the members of native and Kafka groups.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, VecDeque};

use mortarmq::protocol::{
    Ack, AckOptions, ControlResult, Heartbeat, MemberState, Publish, Reply, Request, Response,
    Start, Subscribe, SubscribeOptions,
};
use mortarmq_shards::sim::workload::PARTITIONS;
use serde_json::json;

use super::Disturbance::{Crashes, Stops};
use super::Scene;
use crate::listener::kafka::fault::Code;
use crate::sim::cluster::next_step;
use crate::sim::kafka::{KafkaClient, Membership};
use crate::sim::native::{NativeClient, decode};
use crate::sim::producer::plain;
use crate::sim::socket::{Lost, reconnecting};

const TOPIC: &str = "orders";
pub const GROUPS: [&str; 2] = ["divided", "shared"];
/// A consumer works on a message for up to this long, which is less than its lease.
const WORK_MS: u64 = 300;

#[derive(Default)]
pub struct Orders {
    /// They are numbered from 1.
    pub sent: Cell<u64>,
    /// By group.
    delivered: RefCell<BTreeSet<(&'static str, u64)>>,
}

async fn open(scene: &Scene) -> (NativeClient<'_>, u16) {
    scene.connect(async || NativeClient::open(&scene.cluster, "operator", TOPIC).await).await
}

pub async fn set_up(scene: &Scene) {
    open(scene).await;
    for group in GROUPS {
        scene.admin(json!({ "command": "groups create", "topic": TOPIC, "group": group })).await;
        let rules = json!({
            "command": "groups configure", "topic": TOPIC, "group": group,
            "shared": group == "shared", "max_attempts": 100,
        });
        scene.admin(rules).await;
    }
}

pub async fn produce(scene: &Scene, orders: &Orders) {
    let (mut client, topic_id) = open(scene).await;
    while !scene.is_over.get() {
        orders.sent.update(|sent| sent + 1);
        let (producer_seq, partition) = (orders.sent.get(), orders.sent.get() as u16 % PARTITIONS);
        let order = Publish { producer_id: 1, producer_seq, ..plain(topic_id, partition, b"x") };
        loop {
            if !client.socket.is_open() {
                scene.allow(Stops, "a producer's connection closed");
                (client, _) = open(scene).await;
            }
            client.send(Request::Publish(order));
            match client.receipt().await {
                Ok(Ok(_)) => break,
                failure => scene.allow(Crashes, failure),
            }
            (client, _) = open(scene).await;
        }
    }
}

pub async fn consume(scene: &Scene, group: &'static str, orders: &Orders) {
    while consume_once(scene, group, orders).await.is_err() {
        scene.allow(Stops, "a consumer's connection closed");
        next_step().await;
    }
}

async fn consume_once(scene: &Scene, group: &'static str, orders: &Orders) -> Result<(), Lost> {
    let (cluster, (mut client, topic_id)) = (&scene.cluster, open(scene).await);
    client.send(Request::Subscribe(Subscribe {
        group: group.as_bytes(),
        topic_id,
        start: Start::Earliest,
        credit_count: 8,
        credit_bytes: 0,
        options: SubscribeOptions::NONE.stream(true),
    }));
    let subscribed = client
        .reply(|reply| if let Reply::Subscribed(member) = reply { Some(member) } else { None });
    let member = subscribed.await?.inspect_err(|code| scene.allow(Crashes, code))?;
    // Its ACKs and its answers to notices, in order, each with the time to send it.
    let mut work = VecDeque::new();
    let count = || orders.delivered.borrow().range((group, 0)..(group, u64::MAX)).count() as u64;
    while !scene.is_over.get() || count() < orders.sent.get() || !work.is_empty() {
        while let Some(frame) = client.socket.try_read()? {
            match decode(&frame)? {
                Response::Msg(message) => {
                    if !orders.delivered.borrow_mut().insert((group, message.producer_seq)) {
                        scene.allow(Crashes, (group, "got again", message));
                    }
                    let ack = Ack { delivery: message.delivery, options: AckOptions::NONE };
                    work.push_back((cluster.ms() + cluster.draw(..WORK_MS), Request::Ack(ack)));
                }
                Response::Notice(notice) => {
                    scene.allow(Stops, notice);
                    work.push_back((0, Request::ControlAck(notice.answer(ControlResult::Ok))));
                }
                Response::Err(refusal) => {
                    scene.allow(Crashes, (group, refusal));
                    return Err(Lost);
                }
                _ => {}
            }
        }
        while let Some((_, request)) = work.pop_front_if(|(at_ms, _)| *at_ms <= cluster.ms()) {
            client.send(request);
        }
        if cluster.ms().is_multiple_of(200) {
            client.send(Request::Heartbeat(Heartbeat { member, state: MemberState::Active }));
        }
        next_step().await;
    }
    Ok(())
}

/// Produces, reads and commits. Its group must stay in its first generation, whatever happens.
pub async fn stay_in_kafka_group(scene: &Scene) {
    let connect = async || KafkaClient::connect(&scene.cluster, "operator").await;
    let mut client = scene.connect(connect).await;
    client.create_topic("clicks", PARTITIONS).await.unwrap().unwrap();
    let member = client.join(&Membership::outside("clicks"), "clicks").await.unwrap().unwrap();
    let mut committed = 0;
    // Kafka's clients look for the leader again after these, and tell their application nothing.
    let retried = |code: i16| {
        let moved = [Code::NotLeaderOrFollower, Code::NotCoordinator].map(|code| code as i16);
        let failed =
            [Code::KafkaStorageError, Code::CoordinatorNotAvailable].map(|code| code as i16);
        assert!(moved.contains(&code) || failed.contains(&code), "a member got error {code}");
        scene.allow(if moved.contains(&code) { Stops } else { Crashes }, code);
        Lost
    };
    reconnecting(async || {
        let mut client = scene.connect(connect).await;
        while !scene.is_over.get() {
            assert!(client.sync(&member).await?.map_err(retried)?, "it lost its partition");
            let stored = client.committed("clicks", "clicks").await?.map_err(retried)?;
            assert!(stored.max(0) >= committed, "a committed offset was lost");
            let offset = client.produce("clicks", &["x"], None).await?.map_err(retried)?;
            client.commit(&member, "clicks", offset + 1).await?.map_err(retried)?;
            committed = offset + 1;
        }
        Ok(())
    })
    .await
}

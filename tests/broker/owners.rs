//! A group belongs to one principal, in every protocol.

use mortarmq::protocol::{AckOptions, Start};
use serde_json::json;

use crate::rig::kafka::{GROUP_AUTHORIZATION_FAILED, Kafka, Outcome};
use crate::rig::sqs::bodies;
use crate::rig::{Cluster, Node, Teams, until, until_some};

const NOT_PERMITTED: u16 = 0x000C;
const REFUSED: Option<i16> = Some(GROUP_AUTHORIZATION_FAILED);

fn teams() -> Teams {
    Teams::new(&[
        "billing --consume orders --consume payroll",
        "other --consume orders",
        "friend --consume orders --group work*",
        "sender --publish orders",
        "keeper --consume orders --admin orders",
    ])
}

fn fill(teams: &Teams, node: &Node) {
    for topic in ["orders", "payroll"] {
        teams.root(node, &format!("topics create {topic} --partitions 1"));
        teams.root(node, &format!("pub {topic} a"));
    }
}

fn start() -> (Teams, Node) {
    let teams = teams();
    let node = Node::start(&teams.settings());
    fill(&teams, &node);
    (teams, node)
}

fn subscribe(teams: &Teams, node: &Node, name: &str, group: &str) -> Result<(), u16> {
    let mut wire = teams.wire(node, name);
    let topic = wire.declare("orders", 0);
    let member = wire.try_join(group, topic, (0, 0), false, Start::Earliest)?;
    wire.leave(member);
    Ok(())
}

/// The owner that `groups describe` shows.
fn owner(teams: &Teams, node: &Node, group: &str) -> Option<String> {
    let described =
        teams.admin(node, "root", &json!({ "command": "groups describe", "group": group }));
    described.unwrap()["partitions"][0]["owner"].as_str().map(str::to_owned)
}

#[test]
fn a_native_group_is_closed_to_others_across_a_restart_until_it_is_deleted() {
    let (teams, mut node) = start();
    subscribe(&teams, &node, "billing", "worker").unwrap();
    node.restart();
    assert_eq!(owner(&teams, &node, "worker").unwrap(), "billing");
    teams.cli(&node, "other", "sub orders --group worker --count 1").fails(4, "0x000C");
    for command in [
        "groups describe worker",
        "groups describe worker --topic orders",
        "groups seek worker --topic orders --to latest --dry-run",
        "groups configure worker --topic orders --owner other",
        "explain orders --group worker",
    ] {
        teams.cli(&node, "other", command).fails(4, "0x000C");
    }
    let rules = json!({ "command": "groups rules", "topic": "orders", "group": "worker" });
    assert_eq!(teams.admin(&node, "other", &rules), Err(NOT_PERMITTED));
    assert_eq!(teams.kafka(&node, "other").commit("worker", "orders", 0, 1).err(), REFUSED);
    assert_eq!(teams.kafka(&node, "other").join_group("worker", &["orders"]).err(), REFUSED);
    for name in ["friend", "keeper", "root"] {
        subscribe(&teams, &node, name, "worker").unwrap();
    }
    assert_eq!(teams.cli(&node, "billing", "sub orders --group worker --count 1").ok(), "a\n");
    assert_eq!(owner(&teams, &node, "worker").unwrap(), "billing");

    teams.root(&node, "groups delete worker --topic orders");
    subscribe(&teams, &node, "other", "worker").unwrap();
    // The same name in another topic is another group.
    assert_eq!(teams.cli(&node, "billing", "sub payroll --group worker --count 1").ok(), "a\n");
}

#[test]
fn a_topic_that_is_made_again_has_none_of_the_former_ones_owners() {
    let (teams, node) = start();
    subscribe(&teams, &node, "billing", "worker").unwrap();
    // Its dead-letter topic now outlives it, and takes in the next topic of its name.
    teams.kafka(&node, "root").produce("orders.dlq", 0, &["letter"]).unwrap();
    teams.root(&node, "topics delete orders");
    teams.root(&node, "topics create orders --partitions 1");
    subscribe(&teams, &node, "other", "worker").unwrap();
    assert_eq!(owner(&teams, &node, "worker").unwrap(), "other");
}

#[test]
fn a_group_with_no_owner_can_be_joined_without_a_majority() {
    let teams = teams();
    let mut cluster = Cluster::start(&teams.settings());
    let leader = cluster.leader();
    fill(&teams, &cluster.nodes[leader]);
    teams.root(&cluster.nodes[leader], "groups create open --topic orders");
    subscribe(&teams, &cluster.nodes[leader], "billing", "worker").unwrap();
    for follower in (0..3).filter(|at| *at != leader) {
        cluster.nodes[follower].kill();
    }
    let node = &cluster.nodes[leader];
    until("the node is read-only", || node.json("/healthz")["quorum_state"] == 2);
    until("the group is joined", || subscribe(&teams, node, "other", "open").is_ok());
    subscribe(&teams, node, "billing", "worker").unwrap();
    assert_eq!(subscribe(&teams, node, "other", "worker"), Err(NOT_PERMITTED));
}

#[test]
fn no_listing_shows_a_group_or_its_members_to_a_token_with_no_grant_on_it() {
    let (teams, node) = start();
    let mut wire = teams.wire(&node, "billing");
    let topic = wire.declare("orders", 0);
    wire.stream("worker-native", topic);
    let mut kafka = teams.kafka(&node, "billing");
    let member = kafka.join_group("worker-kafka", &["orders"]).unwrap();
    kafka.sync_group(&member, &[("orders", &[0])]).unwrap();
    kafka.commit_as(&member, "orders", 0, 0).unwrap();
    for command in [
        json!({ "command": "top" }),
        json!({ "command": "groups list" }),
        json!({ "command": "groups list", "topic": "orders" }),
        json!({ "command": "topics describe", "topic": "orders" }),
        json!({ "command": "explain group", "topic": "orders" }),
        json!({ "command": "explain message", "topic": "orders", "partition": 0, "sequence": 1 }),
    ] {
        let shown = |name| teams.admin(&node, name, &command).unwrap().to_string();
        for name in ["billing", "friend", "keeper"] {
            assert!(shown(name).contains("worker-native") && shown(name).contains("worker-kafka"));
        }
        for text in ["other", "sender"].map(shown) {
            assert!(
                ["worker", "billing", "127.0.0.1"].iter().all(|word| !text.contains(word)),
                "{text}"
            );
        }
    }
    assert!(teams.cli(&node, "other", "explain orders --sequence 1").ok().contains("withheld"));
    teams.cli(&node, "other", "topics describe orders").warns("also has groups");
}

#[test]
fn an_owner_is_named_beforehand_and_a_hand_over_ends_the_former_owners_subscription() {
    let (teams, node) = start();
    teams.root(&node, "groups create jobs --topic orders --owner billing");
    assert_eq!(subscribe(&teams, &node, "other", "jobs"), Err(NOT_PERMITTED));
    let mut wire = teams.wire(&node, "billing");
    let topic = wire.declare("orders", 0);
    wire.stream("jobs", topic);
    let got = wire.next();
    teams.cli(&node, "keeper", "groups configure jobs --topic orders --owner other").ok();
    assert!(wire.call(got.ack(AckOptions::NONE)).is_err());
    assert_eq!(subscribe(&teams, &node, "billing", "jobs"), Err(NOT_PERMITTED));
    assert_eq!(teams.cli(&node, "other", "sub orders --group jobs --count 1").ok(), "a\n");
    teams.root(&node, "groups configure jobs --topic orders --owner=");
    assert_eq!(owner(&teams, &node, "jobs"), None);

    teams.root(&node, "groups create streams --topic orders --kafka --owner billing");
    assert_eq!(teams.kafka(&node, "other").join_group("streams", &["orders"]).err(), REFUSED);
    teams.kafka(&node, "billing").commit("streams", "orders", 0, 1).unwrap();
    teams
        .cli(&node, "root", "groups configure none --topic orders --owner other")
        .fails(4, "no such group");
}

#[test]
fn a_kafka_group_is_closed_to_others_from_its_first_join() {
    let (teams, mut node) = start();
    let mut billing = teams.kafka(&node, "billing");
    let member = billing.join_group("worker", &["payroll"]).unwrap();
    billing.sync_group(&member, &[("payroll", &[0])]).unwrap();
    // An admin of other topics has no say in a group that has not committed.
    for name in ["other", "keeper", "sender"] {
        let mut stranger = teams.kafka(&node, name);
        let offset_delete = |stranger: &mut Kafka| -> Outcome {
            Err(stranger.call(47, 0, |w| w.string("worker").partition("orders", 0)).i16())
        };
        let errors = [
            stranger.join_group("worker", &["orders"]).err(),
            stranger.sync_group(&member, &[]).err(),
            stranger.heartbeat(&member).err(),
            stranger.leave_group(&member).err(),
            stranger.committed("worker", "orders", 0).err(),
            stranger.describe_group("worker").err(),
            stranger.delete_group("worker").err(),
            offset_delete(&mut stranger).err(),
        ];
        assert_eq!(errors, [REFUSED; 8], "{name}");
        assert_eq!(stranger.list_groups(), Ok(vec![]));
    }
    assert_eq!(teams.kafka(&node, "other").commit_as(&member, "orders", 0, 1).err(), REFUSED);
    billing.heartbeat(&member).unwrap();

    let mut topics_shown_to = |name| {
        let described =
            teams.kafka(&node, name).describe_group("worker").unwrap().members.remove(0);
        [described.subscription, described.assignment]
            .map(|bytes| String::from_utf8_lossy(&bytes).contains("payroll"))
    };
    assert_eq!(["billing", "friend"].map(&mut topics_shown_to), [[true; 2], [false; 2]]);

    node.restart();
    teams.kafka(&node, "billing").leave_group(&member).unwrap();
    assert_eq!(teams.kafka(&node, "other").join_group("worker", &["orders"]).err(), REFUSED);
    teams.root(&node, "groups configure worker --topic payroll --owner other");
    assert_eq!(teams.kafka(&node, "billing").commit("worker", "payroll", 0, 1).err(), REFUSED);
    teams.kafka(&node, "other").delete_group("worker").unwrap();
    teams.kafka(&node, "billing").commit("worker", "payroll", 0, 1).unwrap();
}

#[test]
fn a_kafka_group_takes_admin_on_all_its_topics() {
    let (teams, node) = start();
    let (mut billing, mut keeper) = (teams.kafka(&node, "billing"), teams.kafka(&node, "keeper"));
    let member = billing.join_group("worker", &["orders"]).unwrap();
    assert_eq!(subscribe(&teams, &node, "other", "worker"), Err(NOT_PERMITTED));
    keeper.leave_group(&member).unwrap();
    billing.commit("worker", "orders", 0, 0).unwrap();
    assert_eq!(teams.kafka(&node, "other").commit("worker", "orders", 0, 1).err(), REFUSED);
    assert_eq!(keeper.committed("worker", "orders", 0), Ok(0));

    billing.commit("worker", "payroll", 0, 0).unwrap();
    assert_eq!(keeper.commit("worker", "orders", 0, 1).err(), REFUSED);
    for verb in [
        "delete worker",
        "seek worker --to latest",
        "describe worker",
        "configure worker --owner keeper",
    ] {
        teams.cli(&node, "keeper", &format!("groups {verb} --topic orders")).fails(4, "0x000C");
    }
    assert_eq!(billing.committed("worker", "orders", 0), Ok(0));
    for topic in ["orders", "payroll"] {
        teams.root(&node, &format!("groups delete worker --topic {topic}"));
    }
    teams.kafka(&node, "other").commit("worker", "orders", 0, 1).unwrap();
}

#[test]
fn the_name_of_a_kafka_group_that_is_no_longer_used_becomes_free() {
    let teams = teams();
    let node = Node::start(&[&teams.settings()[..], &["kafka_group_retention_ms=1000"]].concat());
    fill(&teams, &node);
    let mut billing = teams.kafka(&node, "billing");
    let member = billing.join_group("worker", &["orders"]).unwrap();
    let mut other = teams.kafka(&node, "other");
    assert_eq!(other.commit("worker", "orders", 0, 1).err(), REFUSED);
    billing.leave_group(&member).unwrap();
    until("the name is free", || other.commit("worker", "orders", 0, 1).is_ok());
}

#[test]
fn a_queue_belongs_to_its_first_receiver_but_the_default_queue_is_open() {
    let (teams, node) = start();
    teams.root(&node, "groups create worker --topic orders");
    teams.root(&node, "groups configure worker --topic orders --shared");
    let [billing, other, sender] =
        ["billing", "other", "sender"].map(|name| teams.sqs(&node, name));
    teams.sqs(&node, "root").create("orders", json!({}));
    let received = billing.receive("worker/orders", 600);
    assert_eq!(
        (bodies(&received), owner(&teams, &node, "worker")),
        ("a".into(), Some("billing".into()))
    );
    let entry =
        json!({ "Id": "1", "ReceiptHandle": received[0]["ReceiptHandle"], "VisibilityTimeout": 0 });
    let (batch, source) =
        (json!({ "Entries": [entry] }), json!({ "SourceArn": "arn:aws:sqs:r:worker:orders" }));
    let lookup = json!({ "QueueName": "orders", "QueueOwnerAWSAccountId": "worker" });
    for (action, body) in [
        ("ReceiveMessage", &json!({})),
        ("DeleteMessage", &entry),
        ("DeleteMessageBatch", &batch),
        ("ChangeMessageVisibility", &entry),
        ("ChangeMessageVisibilityBatch", &batch),
        ("GetQueueAttributes", &json!({})),
        ("GetQueueUrl", &lookup),
        ("ListQueueTags", &json!({})),
        ("ListDeadLetterSourceQueues", &json!({})),
        ("StartMessageMoveTask", &source),
        ("ListMessageMoveTasks", &source),
        ("PurgeQueue", &json!({})),
        ("DeleteQueue", &json!({})),
    ] {
        assert_eq!(
            other.call(action, "worker/orders", body.clone()),
            Err("AccessDenied".into()),
            "{action}"
        );
    }
    assert_eq!(subscribe(&teams, &node, "other", "worker"), Err(NOT_PERMITTED));
    teams.sqs(&node, "friend").delete("worker/orders", &received[0]).unwrap();
    sender.call("GetQueueUrl", "", lookup).unwrap();
    sender.send("worker/orders", "b");

    for client in [&billing, &other] {
        until("it has both", || client.receive("orders", 0).len() == 2);
    }
    subscribe(&teams, &node, "billing", "000000000000").unwrap();
    subscribe(&teams, &node, "other", "000000000000").unwrap();
    teams
        .cli(&node, "root", "groups configure 000000000000 --topic orders --owner billing")
        .fails(4, "has no owner");
}

#[test]
fn a_group_from_before_there_were_owners_goes_to_its_next_consumer() {
    let teams = Teams::new(&["first --consume orders", "second --consume orders"]);
    let mut node = Node::new(&teams.settings());
    node.unpack("format-2");
    node.restart();
    assert_eq!(owner(&teams, &node, "billing"), None);
    subscribe(&teams, &node, "first", "billing").unwrap();
    assert_eq!(subscribe(&teams, &node, "second", "billing"), Err(NOT_PERMITTED));
}

#[test]
fn a_node_without_tokens_gives_no_group_an_owner() {
    let teams = teams();
    let [tokens, kafka, _] = teams.settings();
    let mut node = Node::start(&[kafka]);
    fill(&teams, &node);
    subscribe(&teams, &node, "other", "native").unwrap();
    Kafka::connect(&node).commit("worker", "payroll", 0, 0).unwrap();
    node.settings.push(tokens.to_owned());
    node.restart();
    subscribe(&teams, &node, "billing", "native").unwrap();
    // A token that may read none of its topics cannot take it.
    assert_eq!(teams.kafka(&node, "other").join_group("worker", &["orders"]).err(), REFUSED);
    teams.kafka(&node, "billing").commit("worker", "payroll", 0, 1).unwrap();
    assert_eq!(owner(&teams, &node, "worker").unwrap(), "billing");
}

#[test]
fn owners_hold_on_every_node_of_a_spread_cluster_and_outlive_its_leader() {
    let teams = teams();
    let mut cluster = Cluster::start(&teams.settings());
    let root = |command| format!("{command} --token {}", teams.secret("root"));
    cluster.ok(&root("cluster configure --leaders spread --replicas 3"));
    cluster.ok(&root("cluster wait --timeout 60s"));
    fill(&teams, &cluster.nodes[0]);
    for command in
        ["groups create queue --topic orders", "groups configure queue --topic orders --shared"]
    {
        cluster.ok(&root(command));
    }
    subscribe(&teams, &cluster.nodes[0], "billing", "native").unwrap();
    teams.kafka(&cluster.nodes[1], "billing").join_group("streams", &["orders"]).unwrap();
    teams.sqs(&cluster.nodes[2], "billing").receive("queue/orders", 0);

    let are_closed = |node: &Node| {
        let subscribed =
            teams.cli(node, "other", "sub orders --group native --count 1 --retry-for 30s");
        subscribed.fails(4, "0x000C");
        until("the coordinator refuses", || {
            let joined = teams.kafka(node, "other").join_group("streams", &["orders"]);
            joined.expect_err("a stranger has joined") == GROUP_AUTHORIZATION_FAILED
        });
        let error = until_some("the node has the catalog", || {
            let received =
                teams.sqs(node, "other").call("ReceiveMessage", "queue/orders", json!({}));
            Some(received.unwrap_err()).filter(|error| error != "ServiceUnavailable")
        });
        assert_eq!(error, "AccessDenied");
        assert_eq!(teams.cli(node, "other", "groups list").ok(), "");
    };
    cluster.nodes.iter().for_each(are_closed);
    let leader: usize =
        cluster.ok(&root("leader get")).split('\t').next().unwrap().parse().unwrap();
    cluster.nodes[leader - 1].kill();
    cluster.nodes.iter().filter(|node| node.is_running()).for_each(are_closed);
}

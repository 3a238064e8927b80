//! Which topics a grant covers, and what a token is shown without one.

use mortarmq::protocol::{NackOptions, NackReason, Request};
use serde_json::{Value, json};

use crate::rig::kafka::TOPIC_AUTHORIZATION_FAILED;
use crate::rig::sqs::{arn, messages, policy};
use crate::rig::{Cluster, Node, Teams, run, until, until_some};

const NOT_PERMITTED: u16 = 0x000C;

#[test]
fn a_grant_names_one_topic_in_every_protocol_unless_it_says_that_it_is_a_prefix() {
    let teams =
        Teams::new(&["exact --consume orders", "star --consume orders*", "dash --consume orders-"]);
    let node = Node::start(&teams.settings());
    for topic in ["orders", "orders-payroll"] {
        teams.sqs(&node, "root").create(topic, json!({}));
    }
    for (token, topic, is_covered) in [
        ("exact", "orders", true),
        ("exact", "orders-payroll", false),
        ("star", "orders", true),
        ("star", "orders-payroll", true),
        ("dash", "orders", false),
        ("dash", "orders-payroll", true),
    ] {
        for name in [topic, &format!("{topic}.dlq")] {
            let peeked = teams.cli(&node, token, &format!("peek {name}"));
            assert_eq!(peeked.code, if is_covered { 0 } else { 4 }, "{token} {name}");
            let fetched = teams.kafka(&node, token).fetch(name, 0, 0).err();
            assert_eq!(fetched, (!is_covered).then_some(TOPIC_AUTHORIZATION_FAILED));
        }
        let received = teams.sqs(&node, token).call("ReceiveMessage", topic, json!({})).err();
        assert_eq!(received.as_deref(), (!is_covered).then_some("AccessDenied"));
        let listed = teams.cli(&node, token, "topics list").ok();
        assert_eq!(listed.lines().any(|row| row.starts_with(&format!("{topic}\t"))), is_covered);
    }
    run(&["tokens", "new", "t", "--consume", "a*b"], b"").fails(2, "only wildcard");
}

#[test]
fn the_log_and_doctor_name_each_topic_that_a_grant_only_seems_to_cover() {
    let mut teams = Teams::new(&["shop --consume orders --consume orders2"]);
    let mut node = Node::start(&teams.settings());
    for topic in ["orders", "orders-payroll", "orders2", "orders3", "jobs.fifo"] {
        teams.root(&node, &format!("topics create {topic} --partitions 1"));
    }
    let lost = r#"no longer covers "orders-payroll", "orders3"; "#;
    let doctor = |node: &Node| {
        let settings = node.settings.iter().flat_map(|setting| ["--set", setting]);
        let checked = run(&["doctor"].into_iter().chain(settings).collect::<Vec<_>>(), b"");
        String::from_utf8(checked.stdout).unwrap()
    };
    assert!(doctor(&node).contains(lost), "{}", doctor(&node));
    node.stop();
    assert!(doctor(&node).contains(lost), "{}", doctor(&node));
    node.restart();
    node.logs(lost);
    teams.add("worker --publish jobs");
    assert!(node.reload());
    node.logs(r#"of the token "worker" names one topic, and no longer covers "jobs.fifo""#);
    assert!(!node.log().contains(r#"token "root""#));
}

#[test]
fn no_command_shows_content_a_key_or_a_failure_without_the_consume_grant() {
    let teams = Teams::new(&[
        "sender --publish jobs --group workers",
        "keeper --admin *",
        "worker --consume jobs",
    ]);
    let node = Node::start(&teams.settings());
    teams.root(&node, "topics create jobs --partitions 1");
    for delay in ["0s", "0s", "1h"] {
        teams.root(&node, &format!("pub jobs secret-value --key secret-key --delay {delay}"));
    }
    let mut wire = teams.wire(&node, "worker");
    let topic = wire.declare("jobs", 0);
    wire.stream("workers", topic);
    let retry_later = NackOptions::NONE.delay_ms(Some(600_000));
    let nacks = [(NackReason::Retry, retry_later), (NackReason::Poison, NackOptions::NONE)];
    for (got, (reason, options)) in wire.take(2).iter().zip(nacks) {
        let Request::Nack(nack) = got.nack(reason, options) else { unreachable!() };
        wire.all_ok([Request::NackWithDetail(nack, b"secret-failure")]);
    }
    until("there is a letter", || !teams.root(&node, "dlq list jobs").is_empty());

    let reading = |command: &str, topic: &str, omit_values: bool| json!({ "command": command, "topic": topic, "partition": 0, "omit_values": omit_values });
    let mut commands = vec![
        json!({ "command": "explain message", "topic": "jobs", "partition": 0, "sequence": 1 }),
        json!({ "command": "scheduled list", "topic": "jobs" }),
    ];
    for omit_values in [false, true] {
        commands.push(reading("peek", "jobs", omit_values));
        commands.push(reading("peek", "jobs.dlq", omit_values));
        commands.push(reading("dlq list", "jobs", omit_values));
    }
    for command in &commands {
        let shown = |token| format!("{:?}", teams.admin(&node, token, command));
        assert!(shown("worker").contains("secret-"), "{command}: {}", shown("worker"));
        for token in ["sender", "keeper"] {
            assert!(!shown(token).contains("secret-"), "{token} {command}: {}", shown(token));
        }
    }
    assert_eq!(
        teams.admin(&node, "sender", &commands[0]).unwrap()["groups"][0]["state"],
        "retrying"
    );
    for (field, guess) in [("key", json!("secret-key")), ("headers", json!({ "mq-detail": "x" }))] {
        let mut search = reading("dlq list", "jobs", true);
        search[field] = guess;
        assert_eq!(teams.admin(&node, "keeper", &search), Err(NOT_PERMITTED));
    }
    for command in [
        json!({ "command": "backup begin" }),
        json!({ "command": "backup read", "cut": 1, "shard": 0, "ranges": [], "bytes": 1 }),
    ] {
        assert_eq!(teams.admin(&node, "keeper", &command), Err(NOT_PERMITTED));
    }
    assert_eq!(teams.cli(&node, "keeper", "dlq redrive jobs --group workers").ok(), "1\t0\t0\n");
}

#[test]
fn a_queue_names_no_other_queue_that_the_token_has_no_grant_on() {
    let teams =
        Teams::new(&["source --consume payroll --admin payroll", "sink --consume graveyard"]);
    let node = Node::start(&teams.settings());
    let [root, source, sink] = ["root", "source", "sink"].map(|name| teams.sqs(&node, name));
    root.create("graveyard", json!({}));
    root.create("elsewhere", json!({}));
    root.create("payroll", policy("graveyard"));
    root.send("payroll", "job");
    assert_eq!(root.receive("payroll", 0).len(), 1);
    let take = json!({ "AttributeNames": ["All"], "VisibilityTimeout": 0 });
    let letter = until_some("the job has failed", || {
        root.receive("payroll", 0);
        messages(root.call("ReceiveMessage", "graveyard", take.clone())).pop()
    });
    assert_eq!(letter["Attributes"]["DeadLetterQueueSourceArn"], arn("payroll"));

    let letter = until_some("it is visible again", || sink.receive("graveyard", 0).pop());
    let moving = json!({ "SourceArn": arn("graveyard"), "DestinationArn": arn("elsewhere") });
    root.call("StartMessageMoveTask", "", moving.clone()).unwrap();
    let to_sink = json!([
        letter,
        sink.call("ListDeadLetterSourceQueues", "graveyard", json!({})).unwrap(),
        sink.call("ListMessageMoveTasks", "", moving).unwrap(),
        sink.call("ListQueues", "", json!({})).unwrap(),
    ])
    .to_string();
    assert!(!to_sink.contains("payroll") && !to_sink.contains("elsewhere"), "{to_sink}");

    let explain = json!({ "command": "explain message", "topic": "payroll.dlq", "partition": 0, "sequence": 1 });
    let shown_to = |name| {
        let commands =
            [json!({ "command": "top" }), json!({ "command": "groups list" }), explain.clone()];
        Value::from_iter(commands.map(|command| teams.admin(&node, name, &command).unwrap()))
            .to_string()
    };
    assert!(shown_to("root").contains(">graveyard") && !shown_to("source").contains("graveyard"));
    assert!(root.attributes("payroll").to_string().contains("graveyard"));
    assert!(!source.attributes("payroll").to_string().contains("graveyard"));
}

#[test]
fn nodes_that_share_only_a_comment_form_no_cluster() {
    let mut cluster = Cluster::new(3, &[]);
    let write =
        |node: &Node, text: &str| std::fs::write(node.dir.path().join("secret"), text).unwrap();
    for (number, node) in cluster.nodes.iter_mut().enumerate() {
        node.settings.retain(|setting| !setting.starts_with("peer_secret="));
        node.settings.push(format!("peer_secret_file={}/secret", node.dir.path().display()));
        write(node, "# the shop's cluster\n");
        node.refuses(2, "only comments");
        write(node, &format!("# the shop's cluster\nsecret-of-node-{number}\n"));
        node.launch();
    }
    until("a handshake fails", || {
        cluster.nodes.iter().any(|node| node.log().contains("peer_secret"))
    });
    assert!(cluster.nodes.iter().all(|node| node.http("/healthz").0 == 503));

    let saved =
        ["\u{feff}# shop\r\n\r\nour-secret\r\n", "  our-secret  # since May", "\"our-secret\"\n"];
    for (node, text) in cluster.nodes.iter().zip(saved) {
        write(node, text);
        assert!(node.reload());
    }
    cluster.heal();
}

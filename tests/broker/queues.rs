//! The SQS listener together with the rest of the broker. `tests/interop` has its calls one by one.

use std::net::Shutdown;

use serde_json::json;

use crate::rig::sqs::{self, arn, bodies, finish, messages, policy, share};
use crate::rig::{Cluster, Node, SINGLE, Sqs, pass_time, until, until_some, with_clock};

const SQS: &[&str] = &[sqs::LISTEN, "shards=2"];

#[test]
fn a_purge_and_a_deletion_touch_only_their_own_group() {
    let node = Node::start(SQS);
    let sqs = Sqs::new(&node);
    sqs.create("q", json!({}));
    share(&node, "q", "other");
    for (body, delay_s) in [("a", 0), ("b", 2)] {
        sqs.send_delayed("q", body, delay_s);
    }
    sqs.purge("q").unwrap();
    sqs.send_delayed("q", "c", 2);
    assert_eq!((sqs.counts("q"), sqs.counts("other/q")), ([0, 0, 1], [1, 0, 2]));
    until("the delays have passed", || sqs.counts("other/q") == [3, 0, 0]);
    assert_eq!(bodies(&sqs.receive("q", 30)), "c");
    sqs.delete_queue("q").unwrap();
    let kept = sqs.receive("other/q", 30);
    assert_eq!(kept.len(), 3);
    kept.iter().for_each(|message| _ = sqs.delete("other/q", message).unwrap());
    assert_eq!(node.metrics().tally("q"), [3, 0, 3, 0, 0]);
    sqs.delete_queue("other/q").unwrap();
    assert!(node.ok("topics list").starts_with("q\t"));
}

#[test]
fn a_dead_letter_queue_gets_only_its_sources_letters_and_outlives_that() {
    let mut node = Node::start(&[SQS, &["retention_ms=1", "partition_default_count=1"]].concat());
    let sqs = Sqs::new(&node);
    sqs.create("dead", json!({}));
    sqs.create("q", json!({}));
    share(&node, "q", "other");
    node.ok("groups configure other --topic q --max-attempts 1");
    sqs.send("q", "a");
    sqs.receive("other/q", 0);
    sqs.call("SetQueueAttributes", "q", json!({ "Attributes": policy("dead") })).unwrap();
    sqs.send("q", "b");
    let failed = sqs.receive("q", 0);
    sqs.receive("other/q", 0);
    ["q", "other/q"].into_iter().for_each(|queue| _ = sqs.delete_queue(queue).unwrap());
    node.stop();
    node.restart();
    let sqs = Sqs::new(&node);

    let depth = || node.json("/stats?topic=q.dlq")["topics"][0]["depth"].clone();
    let letters = sqs.receive("dead", 30);
    assert_eq!(
        (bodies(&letters), &letters[0]["MessageId"]),
        ("ab".to_owned(), &failed[0]["MessageId"])
    );
    assert_eq!(letters[0]["Attributes"]["DeadLetterQueueSourceArn"], arn("q"));
    letters.iter().for_each(|letter| _ = sqs.delete("dead", letter).unwrap());
    assert_eq!((sqs.counts("dead"), depth()), ([0; 3], json!(4)));
    assert_eq!(node.ok("dlq list q").matches("\tother\t").count(), 2);
    node.ok("topics purge q.dlq");
    assert_eq!(depth(), 0);
    sqs.delete_queue("dead").unwrap();
    let topics = node.ok("topics list");
    assert!(topics.starts_with("q\t") && topics.lines().count() == 1, "{topics}");
}

#[test]
fn a_fifo_queue_keeps_its_order_and_a_new_one_has_no_history() {
    let (node, fifo) =
        (Node::start(SQS), json!({ "FifoQueue": "true", "ContentBasedDeduplication": "true" }));
    let sqs = Sqs::new(&node);
    let send = |body| {
        sqs.call("SendMessage", "q.fifo", json!({ "MessageBody": body, "MessageGroupId": "g" }))
            .unwrap()
    };
    let delay = |seconds| {
        sqs.call(
            "SetQueueAttributes",
            "q.fifo",
            json!({ "Attributes": { "DelaySeconds": seconds } }),
        )
    };
    sqs.create("q.fifo", fifo.clone());
    share(&node, "q.fifo", "other");
    let sent = ["a", "b"].map(send);
    assert_eq!(bodies(&sqs.receive("other/q.fifo", 30)), "a");
    sqs.delete_queue("q.fifo").unwrap();
    sqs.create("q.fifo", fifo);
    assert_eq!(
        [sent[0]["SequenceNumber"].clone(), send("a")["SequenceNumber"].clone()],
        ["1", "3"]
    );
    delay("900").unwrap();
    send("c");
    assert_eq!(delay("0").unwrap_err(), "InvalidAttributeValue");
}

#[test]
fn a_long_poll_gets_the_letters_of_a_policy_that_came_after_it() {
    let node = Node::start(SQS);
    let sqs = Sqs::new(&node);
    sqs.create("dead", json!({}));
    let poll = sqs.begin("ReceiveMessage", "dead", json!({ "WaitTimeSeconds": 20 }));
    until("it waits", || node.http("/stats?topic=dead").1.contains("sqs"));
    sqs.create("q", policy("dead"));
    sqs.send("q", "m");
    sqs.receive("q", 0);
    assert_eq!(bodies(&messages(finish(poll))), "m");
}

#[test]
fn retention_drops_for_its_queue_alone() {
    let mut node = Node::new(SQS);
    with_clock(&mut node);
    node.restart();
    let sqs = Sqs::new(&node);
    sqs.create("q", json!({ "MessageRetentionPeriod": "60" }));
    share(&node, "q", "other");
    sqs.send("q", "old");
    pass_time(&mut node, 120);
    let sqs = Sqs::new(&node);
    sqs.send("q", "new");
    until("the old one has gone", || sqs.counts("q") == [1, 0, 0]);
    assert_eq!(
        [bodies(&sqs.receive("q", 30)), bodies(&sqs.receive("other/q", 30))],
        ["new", "oldnew"]
    );
}

#[test]
fn a_long_poll_whose_client_has_gone_takes_nothing_and_each_message_ends_one() {
    let mut node = Node::start(SQS);
    let sqs = Sqs::new(&node);
    sqs.create("q", json!({}));
    let poll = || {
        sqs.begin(
            "ReceiveMessage",
            "q",
            json!({ "WaitTimeSeconds": 20, "AttributeNames": ["All"] }),
        )
    };
    let (gone, waiting) = ([(); 8].map(|()| poll()), [(); 8].map(|()| poll()));
    gone.iter().for_each(|socket| socket.shutdown(Shutdown::Write).unwrap());
    assert!(gone.into_iter().all(|socket| messages(finish(socket)).is_empty()));
    (0..8).for_each(|_| sqs.send("q", "m"));
    for taken in waiting.map(|socket| messages(finish(socket))) {
        assert_eq!(
            (taken.len(), &taken[0]["Attributes"]["ApproximateReceiveCount"]),
            (1, &json!("1"))
        );
    }
    assert!(node.ok("groups describe 000000000000 --topic q --json").contains(r#""member":0"#));

    let orphan = poll();
    sqs.delete_queue("q").unwrap();
    assert_eq!(finish(orphan).unwrap_err(), "QueueDoesNotExist");
    node.stop();
}

#[test]
fn handles_and_move_tasks_outlive_a_leader_but_handles_no_restore() {
    let mut cluster = Cluster::start(&[SQS, &[SINGLE]].concat());
    let first = cluster.leader();
    let node = &cluster.nodes[first];
    let sqs = Sqs::new(node);
    sqs.create("dead", json!({}));
    sqs.create("failing", policy("dead"));
    sqs.create("q", json!({}));
    (0..10).for_each(|_| sqs.send("failing", "m"));
    assert_eq!(sqs.receive("failing", 0).len(), 10);
    ["a", "b"].into_iter().for_each(|body| sqs.send_delayed("q", body, 0));
    let held = sqs.receive("q", 600);
    assert_eq!(Sqs::new(&cluster.nodes[(first + 1) % 3]).counts("q"), [0, 2, 0]);
    let (source, backup) = (
        json!({ "SourceArn": arn("dead"), "MaxNumberOfMessagesPerSecond": 4 }),
        node.dir.path().join("backup"),
    );
    crate::backups::create(&cluster.servers, &backup);
    sqs.call("StartMessageMoveTask", "", source.clone()).unwrap();
    until("it has begun", || sqs.counts("failing")[0] > 0);

    cluster.nodes[first].kill();
    let sqs = Sqs::new(&cluster.nodes[cluster.leader()]);
    until_some("the old handle deletes", || sqs.delete("q", &held[0]).ok());
    assert_eq!(sqs.counts("q"), [0, 1, 0]);
    until("the task has ended", || {
        sqs.call("ListMessageMoveTasks", "", source.clone()).unwrap()["Results"][0]["Status"]
            == "COMPLETED"
    });
    assert_eq!((sqs.counts("failing"), sqs.counts("dead")), ([10, 0, 0], [0; 3]));

    let restored = crate::backups::restored(&backup, SQS);
    let sqs = Sqs::new(&restored);
    assert_ne!(sqs.receive("q", 0)[0]["MessageId"], held[0]["MessageId"]);
    assert_eq!(sqs.delete("q", &held[0]).unwrap_err(), "ReceiptHandleIsInvalid");
    assert_eq!((bodies(&sqs.receive("q", 30)), sqs.counts("dead")), ("ab".to_owned(), [10, 0, 0]));
}

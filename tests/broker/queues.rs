//! The SQS listener together with the rest of the broker. `tests/interop` has its calls one by one.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};

use serde_json::{Value, json};

use crate::clocks::{set_clock, with_clock};
use crate::rig::{Cluster, Node, PATIENCE, until, until_some};

const SQS: &[&str] = &["listen_sqs=127.0.0.1:0", "shards=2"];

fn begin(node: &Node, action: &str, queue: &str, mut body: Value) -> TcpStream {
    body["QueueUrl"] = queue.into();
    let (mut socket, body) = (TcpStream::connect(node.address("sqs")).unwrap(), body.to_string());
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let head = format!("POST / HTTP/1.1\r\nConnection: close\r\nX-Amz-Target: AmazonSQS.{action}");
    socket
        .write_all(format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes())
        .unwrap();
    socket
}

/// The answer, or the name of the error.
fn finish(mut socket: TcpStream) -> Result<Value, String> {
    let mut response = String::new();
    socket.read_to_string(&mut response).unwrap();
    let body: Value = serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap();
    body["__type"]
        .as_str()
        .and_then(|kind| kind.split_once('#'))
        .map_or(Ok(body.clone()), |(_, name)| Err(name.to_owned()))
}

fn call(node: &Node, action: &str, queue: &str, body: Value) -> Result<Value, String> {
    finish(begin(node, action, queue, body))
}

fn arn(queue: &str) -> String {
    format!("arn:aws:sqs:us-east-1:000000000000:{queue}")
}

fn policy(target: &str) -> Value {
    json!({ "RedrivePolicy": json!({ "deadLetterTargetArn": arn(target), "maxReceiveCount": 1 }).to_string() })
}

fn create(node: &Node, queue: &str, attributes: Value) {
    call(node, "CreateQueue", "", json!({ "QueueName": queue, "Attributes": attributes })).unwrap();
}

fn send(node: &Node, queue: &str, body: &str, delay_s: u32) {
    call(node, "SendMessage", queue, json!({ "MessageBody": body, "DelaySeconds": delay_s }))
        .unwrap();
}

fn messages(answer: Result<Value, String>) -> Vec<Value> {
    answer.unwrap()["Messages"].as_array().cloned().unwrap_or_default()
}

fn receive(node: &Node, queue: &str, hidden_s: u32) -> Vec<Value> {
    messages(call(
        node,
        "ReceiveMessage",
        queue,
        json!({ "MaxNumberOfMessages": 10, "VisibilityTimeout": hidden_s, "AttributeNames": ["All"] }),
    ))
}

fn bodies(messages: &[Value]) -> String {
    messages.iter().map(|message| message["Body"].as_str().unwrap()).collect()
}

fn delete(node: &Node, queue: &str, message: &Value) -> Result<Value, String> {
    call(node, "DeleteMessage", queue, json!({ "ReceiptHandle": message["ReceiptHandle"] }))
}

/// Visible, hidden and delayed.
fn counts(node: &Node, queue: &str) -> [u64; 3] {
    let all =
        call(node, "GetQueueAttributes", queue, json!({ "AttributeNames": ["All"] })).unwrap();
    ["", "NotVisible", "Delayed"].map(|kind| {
        all["Attributes"][format!("ApproximateNumberOfMessages{kind}")]
            .as_str()
            .unwrap()
            .parse()
            .unwrap()
    })
}

fn share(node: &Node, topic: &str, group: &str) {
    node.ok(&format!("groups create {group} --topic {topic}"));
    node.ok(&format!("groups configure {group} --topic {topic} --shared"));
}

#[test]
fn a_purge_and_a_deletion_touch_only_their_own_group() {
    let node = Node::start(SQS);
    create(&node, "q", json!({}));
    share(&node, "q", "other");
    [("a", 0), ("b", 2)].into_iter().for_each(|(body, delay_s)| send(&node, "q", body, delay_s));
    call(&node, "PurgeQueue", "q", json!({})).unwrap();
    send(&node, "q", "c", 2);
    assert_eq!((counts(&node, "q"), counts(&node, "other/q")), ([0, 0, 1], [1, 0, 2]));
    until("the delays have passed", || counts(&node, "other/q") == [3, 0, 0]);
    assert_eq!(bodies(&receive(&node, "q", 30)), "c");
    call(&node, "DeleteQueue", "q", json!({})).unwrap();
    let kept = receive(&node, "other/q", 30);
    assert_eq!(kept.len(), 3);
    kept.iter().for_each(|message| _ = delete(&node, "other/q", message).unwrap());
    assert_eq!(node.metrics().tally("q"), [3, 0, 3, 0, 0]);
    call(&node, "DeleteQueue", "other/q", json!({})).unwrap();
    assert_eq!(node.ok("topics list"), "");

    node.ok("topics create native");
    node.ok("pub native kept");
    create(&node, "native", json!({}));
    call(&node, "DeleteQueue", "native", json!({})).unwrap();
    create(&node, "native", json!({}));
    assert_eq!(bodies(&receive(&node, "native", 30)), "kept");
}

#[test]
fn a_dead_letter_queue_gets_only_its_sources_letters_and_outlives_that() {
    let mut node = Node::start(&[SQS, &["retention_ms=1", "partition_default_count=1"]].concat());
    create(&node, "dead", json!({}));
    create(&node, "q", json!({}));
    share(&node, "q", "other");
    node.ok("groups configure other --topic q --max-attempts 1");
    send(&node, "q", "a", 0);
    receive(&node, "other/q", 0);
    call(&node, "SetQueueAttributes", "q", json!({ "Attributes": policy("dead") })).unwrap();
    send(&node, "q", "b", 0);
    let failed = receive(&node, "q", 0);
    receive(&node, "other/q", 0);
    ["q", "other/q"]
        .into_iter()
        .for_each(|queue| _ = call(&node, "DeleteQueue", queue, json!({})).unwrap());
    node.stop();
    node.restart();

    let depth = || node.json("/stats?topic=q.dlq")["topics"][0]["depth"].clone();
    let letters = receive(&node, "dead", 30);
    assert_eq!(
        (bodies(&letters), &letters[0]["MessageId"]),
        ("ab".to_owned(), &failed[0]["MessageId"])
    );
    assert_eq!(letters[0]["Attributes"]["DeadLetterQueueSourceArn"], arn("q"));
    letters.iter().for_each(|letter| _ = delete(&node, "dead", letter).unwrap());
    assert_eq!((counts(&node, "dead"), depth()), ([0; 3], json!(4)));
    assert_eq!(node.ok("dlq list q").matches("\tother\t").count(), 2);
    node.ok("topics purge q.dlq");
    assert_eq!(depth(), 0);
    call(&node, "DeleteQueue", "dead", json!({})).unwrap();
    assert_eq!(node.ok("topics list"), "");
}

#[test]
fn a_fifo_queue_keeps_its_order_and_a_new_one_has_no_history() {
    let (node, fifo) =
        (Node::start(SQS), json!({ "FifoQueue": "true", "ContentBasedDeduplication": "true" }));
    let send = |body| {
        call(&node, "SendMessage", "q.fifo", json!({ "MessageBody": body, "MessageGroupId": "g" }))
            .unwrap()
    };
    let delay = |seconds| {
        call(
            &node,
            "SetQueueAttributes",
            "q.fifo",
            json!({ "Attributes": { "DelaySeconds": seconds } }),
        )
    };
    create(&node, "q.fifo", fifo.clone());
    share(&node, "q.fifo", "other");
    let sent = ["a", "b"].map(send);
    assert_eq!(bodies(&receive(&node, "other/q.fifo", 30)), "a");
    call(&node, "DeleteQueue", "q.fifo", json!({})).unwrap();
    create(&node, "q.fifo", fifo);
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
    create(&node, "dead", json!({}));
    let poll = begin(&node, "ReceiveMessage", "dead", json!({ "WaitTimeSeconds": 20 }));
    until("it waits", || node.http("/stats?topic=dead").1.contains("sqs"));
    create(&node, "q", policy("dead"));
    send(&node, "q", "m", 0);
    receive(&node, "q", 0);
    assert_eq!(bodies(&messages(finish(poll))), "m");
}

#[test]
fn retention_drops_for_its_queue_alone() {
    let mut node = Node::new(SQS);
    with_clock(&mut node);
    node.restart();
    create(&node, "q", json!({ "MessageRetentionPeriod": "60" }));
    share(&node, "q", "other");
    send(&node, "q", "old", 0);
    node.stop();
    set_clock(&node, 120);
    node.restart();
    send(&node, "q", "new", 0);
    until("the old one has gone", || counts(&node, "q") == [1, 0, 0]);
    assert_eq!(
        [bodies(&receive(&node, "q", 30)), bodies(&receive(&node, "other/q", 30))],
        ["new", "oldnew"]
    );
}

#[test]
fn a_long_poll_whose_client_has_gone_takes_nothing_and_each_message_ends_one() {
    let mut node = Node::start(SQS);
    create(&node, "q", json!({}));
    let poll = || {
        begin(
            &node,
            "ReceiveMessage",
            "q",
            json!({ "WaitTimeSeconds": 20, "AttributeNames": ["All"] }),
        )
    };
    let (gone, waiting) = ([(); 8].map(|()| poll()), [(); 8].map(|()| poll()));
    gone.iter().for_each(|socket| socket.shutdown(Shutdown::Write).unwrap());
    assert!(gone.into_iter().all(|socket| messages(finish(socket)).is_empty()));
    (0..8).for_each(|_| send(&node, "q", "m", 0));
    for taken in waiting.map(|socket| messages(finish(socket))) {
        assert_eq!(
            (taken.len(), &taken[0]["Attributes"]["ApproximateReceiveCount"]),
            (1, &json!("1"))
        );
    }
    assert!(node.ok("groups describe 000000000000 --topic q --json").contains(r#""member":0"#));

    let orphan = poll();
    call(&node, "DeleteQueue", "q", json!({})).unwrap();
    assert_eq!(finish(orphan).unwrap_err(), "QueueDoesNotExist");
    node.stop();
}

#[test]
fn handles_and_move_tasks_outlive_a_leader_but_handles_no_restore() {
    let mut cluster = Cluster::start(SQS);
    let first = cluster.leader();
    let node = &cluster.nodes[first];
    create(node, "dead", json!({}));
    create(node, "failing", policy("dead"));
    create(node, "q", json!({}));
    (0..10).for_each(|_| send(node, "failing", "m", 0));
    assert_eq!(receive(node, "failing", 0).len(), 10);
    ["a", "b"].into_iter().for_each(|body| send(node, "q", body, 0));
    let held = receive(node, "q", 600);
    assert_eq!(
        delete(&cluster.nodes[(first + 1) % 3], "q", &held[0]).unwrap_err(),
        "ServiceUnavailable"
    );
    let (source, backup) = (
        json!({ "SourceArn": arn("dead"), "MaxNumberOfMessagesPerSecond": 4 }),
        node.dir.path().join("backup"),
    );
    crate::backups::create(&cluster.servers, &backup);
    call(node, "StartMessageMoveTask", "", source.clone()).unwrap();
    until("it has begun", || counts(node, "failing")[0] > 0);

    cluster.nodes[first].kill();
    let node = &cluster.nodes[cluster.leader()];
    until_some("the old handle deletes", || delete(node, "q", &held[0]).ok());
    assert_eq!(bodies(&receive(node, "q", 30)), "b");
    until("the task has ended", || {
        call(node, "ListMessageMoveTasks", "", source.clone()).unwrap()["Results"][0]["Status"]
            == "COMPLETED"
    });
    assert_eq!((counts(node, "failing"), counts(node, "dead")), ([10, 0, 0], [0; 3]));

    let restored = crate::backups::restored(&backup, SQS);
    assert_ne!(receive(&restored, "q", 0)[0]["MessageId"], held[0]["MessageId"]);
    assert_eq!(delete(&restored, "q", &held[0]).unwrap_err(), "ReceiptHandleIsInvalid");
    assert_eq!(
        (bodies(&receive(&restored, "q", 30)), counts(&restored, "dead")),
        ("ab".to_owned(), [10, 0, 0])
    );
}

#[test]
fn it_needs_level_2() {
    let mut node = Node::new(&SQS[..1]);
    node.unpack("format-1");
    node.restart();
    assert_eq!(
        call(&node, "CreateQueue", "", json!({ "QueueName": "q" })).unwrap_err(),
        "UnsupportedOperation"
    );
    node.ok("cluster upgrade");
    create(&node, "q", json!({}));
}

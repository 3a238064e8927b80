//! What deleting, purging and failing do to a queue's messages, and to its topic's other readers.

use mortarmq::protocol::DeclareOptions;
use serde_json::{Value, json};

use crate::rig::sqs::{self, bodies, messages, policy, share};
use crate::rig::{
    Cluster, Kafka, Node, Sqs, kafka, message, new_token, pass_time, scratch, until, until_some,
    with_clock,
};

const BOTH: &[&str] = &[sqs::LISTEN, kafka::LISTEN, "shards=2", "partition_default_count=1"];

fn topics(node: &Node) -> Vec<String> {
    node.ok("topics list").lines().map(|row| row.split('\t').next().unwrap().to_owned()).collect()
}

/// Finds it by a lookup, which is no use of the topic.
fn topic_id(node: &Node, topic: &str) -> u16 {
    node.wire().declare_as(topic, 0, DeclareOptions::NONE.lookup(true)).unwrap().topic_id
}

fn fifo() -> Value {
    json!({ "FifoQueue": "true", "ContentBasedDeduplication": "true" })
}

/// Returns the message's id.
fn send_fifo(sqs: &Sqs, queue: &str, body: &str) -> Value {
    let request = json!({ "MessageBody": body, "MessageGroupId": "g" });
    sqs.call("SendMessage", queue, request).unwrap()["MessageId"].clone()
}

/// Receives a job whose only lease ends at once, and waits for its letter in the queue `dead`.
fn overrun(sqs: &Sqs, body: &str) -> Value {
    let waiting = sqs.counts("dead")[0];
    sqs.send("q", body);
    let job = sqs.receive("q", 0).remove(0);
    until("its letter waits", || sqs.counts("dead")[0] == waiting + 1);
    job
}

#[test]
fn a_topic_outlives_its_queue_after_any_other_use_and_a_restart() {
    type Use = fn(&Node, &str);
    let uses: [(&str, Use); 10] = [
        ("fetched", |node, topic| _ = Kafka::connect(node).fetch(topic, 0, 0).unwrap()),
        ("produced", |node, topic| _ = Kafka::connect(node).produce(topic, 0, &["k"]).unwrap()),
        ("published", |node, topic| {
            node.wire().publish(message(topic_id(node, topic), 0, 0, b"n")).unwrap();
        }),
        ("peeked", |node, topic| _ = node.ok(&format!("peek {topic}"))),
        ("letters-listed", |node, topic| _ = node.ok(&format!("dlq list {topic}"))),
        ("declared", |node, topic| _ = node.ok(&format!("topics create {topic}"))),
        ("configured", |node, topic| {
            node.ok(&format!("topics configure {topic} --retention 30d"));
        }),
        ("altered", |node, topic| {
            Kafka::connect(node).set_config(topic, "retention.ms", Some("-1")).unwrap()
        }),
        ("grouped", |node, topic| {
            node.ok(&format!("groups create g --topic {topic}"));
            node.ok(&format!("groups delete g --topic {topic} --yes"));
        }),
        ("joined", |node, topic| {
            node.wire().stream("000000000000", topic_id(node, topic));
        }),
    ];
    let mut node = Node::start(BOTH);
    let mut names: Vec<_> = uses.iter().map(|(name, _)| *name).collect();
    for (topic, used) in uses {
        Sqs::new(&node).create(topic, json!({}));
        Sqs::new(&node).send(topic, "job");
        used(&node, topic);
    }
    node.kill();
    node.restart();
    let sqs = Sqs::new(&node);
    for topic in &names {
        sqs.delete_queue(topic).unwrap();
        assert_eq!(Kafka::connect(&node).values(topic, 0)[0], "job", "{topic}");
    }
    let mut left = topics(&node);
    left.sort();
    names.sort();
    assert_eq!(left, names);
}

#[test]
fn a_topic_that_was_only_looked_at_goes_with_its_queue_once_its_letters_have() {
    let mut node = Node::start(BOTH);
    let (sqs, mut kafka) = (Sqs::new(&node), Kafka::connect(&node));
    sqs.create("dead", json!({}));
    sqs.create("q", policy("dead"));
    overrun(&sqs, "job");
    sqs.send_delayed("q", "later", 900);
    kafka.metadata("q", true).unwrap();
    kafka.list_offset("q", 0, kafka::LATEST).unwrap();
    node.ok("topics describe q");
    node.stop();
    node.restart();
    let sqs = Sqs::new(&node);
    sqs.delete_queue("q").unwrap();
    assert_eq!(bodies(&sqs.receive("dead", 30)), "job");
    sqs.delete_queue("dead").unwrap();
    assert_eq!(node.ok("topics list"), "");
}

#[test]
fn no_call_deletes_a_topic_on_which_its_caller_has_no_grant() {
    let dir = scratch();
    let [root, keeper] =
        [&["root", "--admin=", "--publish=", "--consume="][..], &["keeper", "--admin=dead"]]
            .map(|args| new_token(&dir.path().join("tokens"), args));
    let node =
        Node::start(&[BOTH, &[&format!("tokens_file={}/tokens", dir.path().display())]].concat());
    let sqs = Sqs::with_token(&node, &root);
    sqs.create("dead", json!({}));
    sqs.create("q", policy("dead"));
    overrun(&sqs, "job");
    sqs.delete_queue("q").unwrap();
    Sqs::with_token(&node, &keeper).delete_queue("dead").unwrap();
    let left = Kafka::with_token(&node, &root).list_topics();
    let left: Vec<_> =
        left.iter().filter(|topic| !topic.is_internal).map(|topic| &topic.name).collect();
    assert_eq!(left, ["q"]);
}

#[test]
fn a_queue_that_is_made_again_starts_empty_whoever_made_its_topic() {
    let mut node = Node::start(BOTH);
    node.ok("topics create native");
    Kafka::connect(&node).create_topic("kafka", 1, &[]).unwrap();
    let names = ["native", "kafka", "sqs"];
    for topic in names {
        let sqs = Sqs::new(&node);
        sqs.create(topic, json!({}));
        sqs.send(topic, "a");
        sqs.send(topic, "b");
        Kafka::connect(&node).commit("dashboard", topic, 0, 1).unwrap();
        for job in sqs.receive(topic, 30) {
            sqs.delete(topic, &job).unwrap();
        }
        sqs.send(topic, "c");
        sqs.send_delayed(topic, "d", 1);
        sqs.send_delayed(topic, "e", 900);
        sqs.delete_queue(topic).unwrap();
    }
    until("the first delay has passed", || Kafka::connect(&node).values("sqs", 0).len() == 4);
    node.stop();
    with_clock(&mut node);
    node.restart();
    for topic in names {
        Sqs::new(&node).create(topic, json!({}));
        assert_eq!(Sqs::new(&node).counts(topic), [0; 3], "{topic}");
    }
    pass_time(&mut node, 1000);
    let (sqs, mut kafka) = (Sqs::new(&node), Kafka::connect(&node));
    for topic in names {
        until("the second delay has passed", || kafka.values(topic, 0).concat() == "abcde");
        sqs.send(topic, "new");
        assert_eq!(bodies(&sqs.receive(topic, 30)), "new", "{topic}");
        kafka.commit("dashboard", topic, 0, 6).unwrap();
        // Deleting a queue purges it, if the topic was made for it.
        let purged = u64::from(topic == "sqs");
        assert_eq!(node.metrics().tally(topic), [6, 5 - purged, purged, 0, 1], "{topic}");
    }
}

#[test]
fn a_deleted_queue_leaves_what_waited_for_others_and_what_came_after_it() {
    let mut node = Node::new(BOTH);
    with_clock(&mut node);
    node.restart();
    node.ok("topics create t");
    node.ok("pub t before");
    Sqs::new(&node).create("t", json!({}));
    Sqs::new(&node).delete_queue("t").unwrap();
    node.ok("pub t after");
    pass_time(&mut node, 2 * 86_400);
    let sqs = Sqs::new(&node);
    share(&node, "t", "audit");
    sqs.create("t", json!({}));
    assert_eq!(bodies(&sqs.receive("t", 30)), "after");
    assert_eq!(bodies(&sqs.receive("audit/t", 30)), "beforeafter");
    sqs.delete_queue("audit/t").unwrap();
    share(&node, "t", "audit");
    assert_eq!(sqs.counts("audit/t"), [0; 3]);
}

#[test]
fn a_late_delete_withdraws_the_dead_letter_for_every_reader() {
    let mut node = Node::start(BOTH);
    let sqs = Sqs::new(&node);
    sqs.create("dead", json!({}));
    sqs.create("q", policy("dead"));
    let [slow, _, slower] = ["slow", "failed", "slower"].map(|body| overrun(&sqs, body));
    assert_eq!(node.ok("sub q.dlq --group dashboard --count 3").lines().count(), 3);
    sqs.delete("q", &slow).unwrap();
    node.stop();
    node.restart();
    let sqs = Sqs::new(&node);
    for job in [&slower, &slow] {
        sqs.delete("q", job).unwrap();
    }
    assert_eq!((sqs.counts("q"), sqs.counts("dead")), ([0; 3], [1, 0, 0]));
    assert_eq!(Kafka::connect(&node).values("q.dlq", 0), ["failed"]);
    assert_eq!(node.ok("dlq redrive q").trim(), "1\t0\t0");
    assert_eq!(bodies(&sqs.receive("q", 30)), "failed");
    assert_eq!(node.json("/stats?topic=q.dlq")["topics"][0]["depth"], 0);
}

#[test]
fn a_late_delete_leaves_a_letter_that_someone_has_received() {
    let node = Node::start(BOTH);
    let sqs = Sqs::new(&node);
    sqs.create("dead", json!({}));
    sqs.create("q", policy("dead"));
    let job = overrun(&sqs, "job");
    assert_eq!(sqs.receive("dead", 30).len(), 1);
    sqs.delete("q", &job).unwrap();
    assert_eq!(sqs.counts("dead"), [0, 1, 0]);
}

#[test]
fn a_late_delete_needs_no_redrive_policy() {
    let node = Node::start(BOTH);
    node.ok("topics create t");
    share(&node, "t", "work");
    node.ok("groups configure work --topic t --max-attempts 1");
    let sqs = Sqs::new(&node);
    sqs.send("work/t", "job");
    let job = sqs.receive("work/t", 0).remove(0);
    until("its letter waits", || node.ok("dlq list t").contains("job"));
    sqs.delete("work/t", &job).unwrap();
    assert_eq!(node.ok("dlq list t"), "");
    assert_eq!(node.json("/stats?topic=t.dlq")["topics"][0]["depth"], 0);
}

#[test]
fn an_entry_that_refuses_a_fifo_batch_stores_none_of_it() {
    let node = Node::start(BOTH);
    let sqs = Sqs::new(&node);
    sqs.create("q.fifo", json!({ "FifoQueue": "true" }));
    let entry = |id: &str| json!({ "Id": id, "MessageBody": id, "MessageGroupId": "g", "MessageDeduplicationId": id });
    for (field, value, error) in [
        ("MessageGroupId", Value::Null, "MissingParameter"),
        ("MessageGroupId", json!("a b"), "InvalidParameterValue"),
        ("MessageDeduplicationId", Value::Null, "InvalidParameterValue"),
        ("DelaySeconds", json!(5), "InvalidParameterValue"),
    ] {
        let mut entries = ["a", "b", "c"].map(entry);
        entries[1][field] = value;
        let refused = sqs.call("SendMessageBatch", "q.fifo", json!({ "Entries": entries }));
        assert_eq!(refused.unwrap_err(), error, "{field}");
    }
    assert_eq!(sqs.counts("q.fifo"), [0; 3]);
}

#[test]
fn a_purge_forgets_its_queues_dedup_ids_and_no_others() {
    let node = Node::start(BOTH);
    let sqs = Sqs::new(&node);
    sqs.create("q.fifo", fifo());
    share(&node, "q.fifo", "other");
    let publish = || node.ok("pub q.fifo native --dedup-id once");
    let (first, mut id) = (publish(), send_fifo(&sqs, "q.fifo", "job"));
    sqs.purge("other/q.fifo").unwrap();
    assert_eq!(send_fifo(&sqs, "q.fifo", "job"), id);
    let purges: [&dyn Fn(); 2] =
        [&|| _ = sqs.purge("q.fifo").unwrap(), &|| _ = node.ok("topics purge q.fifo --yes")];
    for purge in purges {
        purge();
        let before = std::mem::replace(&mut id, send_fifo(&sqs, "q.fifo", "job"));
        assert!(id != before && send_fifo(&sqs, "q.fifo", "job") == id);
        assert_eq!((publish(), sqs.counts("q.fifo")), (first.clone(), [1, 0, 0]));
    }
}

#[test]
fn a_delayed_fifo_message_has_one_id_however_often_it_is_sent() {
    let node = Node::start(BOTH);
    let sqs = Sqs::new(&node);
    sqs.create("q.fifo", fifo());
    sqs.set_attributes("q.fifo", json!({ "DelaySeconds": "1" })).unwrap();
    let ids = [(); 2].map(|()| send_fifo(&sqs, "q.fifo", "job"));
    let got = messages(sqs.call("ReceiveMessage", "q.fifo", json!({ "WaitTimeSeconds": 20 })));
    assert_eq!([&got[0]["MessageId"]; 2], ids.each_ref());
}

#[test]
fn uses_tombstones_and_letters_outlive_a_leader() {
    for layout in ["--leaders single", "--leaders spread --replicas 3"] {
        let mut cluster = Cluster::start(BOTH);
        cluster.ok(&format!("cluster configure {layout}"));
        cluster.settle();
        let first = cluster.leader();
        let sqs = Sqs::new(&cluster.nodes[first]);
        for queue in ["dead", "peeked", "alone", "again"] {
            sqs.create(queue, json!({}));
            sqs.send(queue, "old");
        }
        sqs.create("q", policy("dead"));
        let job = overrun(&sqs, "job");
        cluster.ok("peek peeked");
        cluster.ok("peek again");
        sqs.delete_queue("again").unwrap();
        cluster.nodes[first].kill();

        let node = &cluster.nodes[cluster.leader()];
        let sqs = Sqs::new(node);
        until_some("the old handle deletes", || sqs.delete("q", &job).ok());
        until_some("every shard has a leader", || sqs.try_create("again", json!({})).ok());
        assert_eq!((sqs.counts("dead"), sqs.counts("again")), ([1, 0, 0], [0; 3]), "{layout}");
        for queue in ["peeked", "alone"] {
            sqs.delete_queue(queue).unwrap();
        }
        let mut left = topics(node);
        left.sort();
        assert_eq!(left, ["again", "dead", "peeked", "q"], "{layout}");
    }
}

#[test]
fn a_topic_of_format_2_outlives_its_queue_since_nobody_knows_who_has_used_it() {
    let mut cluster = crate::fixture::cluster_of_format_2();
    let leader = cluster.heal();
    let (node, queues) = (&cluster.nodes[leader], ["purged-saved", "purged-logged"]);
    for queue in queues {
        until_some("it is deleted", || Sqs::new(node).delete_queue(queue).ok());
        assert!(topics(node).contains(&queue.to_owned()));
    }
}

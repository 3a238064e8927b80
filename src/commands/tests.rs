use std::sync::Arc;

use mortarmq_shards::catalog::{AdminAnswer, AdminRequest};
use mortarmq_shards::model::{Route, ShardId, TopicId};
use mortarmq_shards::reports::Report;
use serde_json::{Value, json};

use super::rejected::{Outcome, Rejected};
use crate::listener::run_handler;
use crate::observe::error_code;
use crate::observe::fixtures::{group, report, topic};

fn run(command: impl ToString, controller: impl FnMut(AdminRequest) -> AdminAnswer) -> Outcome {
    run_handler(async |port| super::run(port, command.to_string().as_bytes()).await, controller)
}

fn json_of(outcome: Outcome) -> Value {
    serde_json::from_slice(&outcome.unwrap()).unwrap()
}

fn code_of(outcome: Outcome) -> u16 {
    match outcome.unwrap_err() {
        Rejected::Refused(error) => error_code(error).0,
        Rejected::Invalid { code, message } => {
            assert!(message.len() <= 512, "an ERR has no room for {message}");
            code.0
        }
    }
}

fn listed(command: Value, report: Report) -> Outcome {
    let report = Arc::new(report);
    run(command, |_| AdminAnswer::Report(report.clone()))
}

#[test]
fn creating_a_topic_gives_its_id_and_partitions() {
    let command = json!({"command": "topics create", "topic": "a", "partitions": 2});
    let reply = run(command, |request| {
        assert!(matches!(request, AdminRequest::Declare { name, partitions: 2 } if name == "a"));
        let shards = [ShardId(0), ShardId(1)].into();
        let route = Route { topic: TopicId(5), wire_id: 3, name: "a".into(), shards };
        AdminAnswer::Topic { route, existed: true }
    });
    assert_eq!(json_of(reply), json!({"result": "existed", "topic_id": 3, "partitions": 2}));
}

#[test]
fn topics_are_listed_without_their_dead_letter_topics() {
    let report = report(vec![topic("a", 1), topic("a.dlq", 2)], vec![]);
    assert_eq!(
        json_of(listed(json!({"command": "topics list"}), report)),
        json!({"topics": [
            {"name": "a", "partitions": 2, "state": "active", "created_epoch": 2, "topic_id": 1}
        ]})
    );
}

#[test]
fn a_group_is_described_by_partition() {
    let command = json!({"command": "groups describe", "group": "g"});
    let row = |member: Value, ownership_epoch, lag, partition, in_flight| {
        json!({"member": member, "assignment_epoch": 4, "ownership_epoch": ownership_epoch,
               "lag": lag, "topic": "a", "partition": partition, "in_flight": in_flight,
               "owner": null})
    };
    assert_eq!(
        json_of(listed(command.clone(), report(vec![], vec![group("a", "g", 5)]))),
        json!({"partitions": [row(json!(9), 11, 5, 0, 2), row(Value::Null, 0, 1, 1, 0)]})
    );
    assert_eq!(code_of(listed(command, report(vec![], vec![]))), 0x2005);
}

#[test]
fn a_recovering_node_does_not_claim_to_have_no_topics() {
    let recovering = Report { current: false, ..report(vec![], vec![]) };
    assert_eq!(code_of(listed(json!({"command": "topics list"}), recovering)), 0x4001);
}

#[test]
fn a_node_names_its_leader_without_asking_the_controller() {
    assert_eq!(
        json_of(run(json!({"command": "leader get"}), |request| panic!("{request:?}")))["leader_id"],
        1
    );
}

#[test]
fn a_dead_letter_topic_can_be_purged() {
    let reply = run(json!({"command": "topics purge", "topic": "a.dlq"}), |request| {
        assert!(matches!(request, AdminRequest::Purge(name) if name == "a.dlq"));
        AdminAnswer::Purged(4, 0)
    });
    assert_eq!(json_of(reply), json!({"purged": 4}));
}

#[test]
fn a_bad_request_gets_its_code() {
    let long = json!({"command": "é".repeat(1000)}).to_string();
    for (request, code) in [
        ("", 0x000D),
        (r#"["topics list"]"#, 0x000D),
        (r#"{"command":"topics lists"}"#, 0x000D),
        (r#"{"command":"topics create"}"#, 0x000D),
        (r#"{"command":"topics create","topic":"a","partition":2}"#, 0x000D),
        (r#"{"command":"topics create","topic":"a","partitions":-1}"#, 0x000D),
        (r#"{"command":"topics create","topic":"a","partitions":70000}"#, 0x4002),
        (r#"{"command":"topics create","topic":"a.*"}"#, 0x000B),
        (r#"{"command":"groups delete","topic":"a","group":"$g"}"#, 0x000B),
        (&long, 0x000D),
    ] {
        assert_eq!(code_of(run(request, |request| panic!("{request:?}"))), code, "{request}");
    }
}

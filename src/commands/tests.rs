use std::sync::Arc;

use mortarmq_shards::messages::{AdminAnswer, AdminRequest};
use mortarmq_shards::model::report::Report;
use mortarmq_shards::model::{Health, RequestError, Role, Route, ShardId, TopicId};
use serde_json::{Value, json};

use super::*;
use crate::auth::Token;
use crate::config::Addresses;
use crate::observe::fixtures::{LEADER, NODE, group, report, topic};
use crate::observe::{NodeFacts, error_code};

fn ask(command: Value) -> (AdminRequest, Pending) {
    match begin(command.to_string().as_bytes(), &NODE, &Addresses::default(), Token::anonymous()) {
        Ok(Step::Ask(request, pending)) => (request, pending),
        other => panic!("{command} asked nothing: {:?}", other.err()),
    }
}

fn json_of(step: Result<Step, Rejected>) -> Value {
    match step {
        Ok(Step::Reply(json)) => serde_json::from_slice(&json).unwrap(),
        other => panic!("no reply: {:?}", other.err()),
    }
}

fn code_of(step: Result<Step, Rejected>) -> u16 {
    match step.err().unwrap() {
        Rejected::Refused(error) => error_code(error).0,
        Rejected::Invalid { code, message } => {
            assert!(message.len() <= 512, "an ERR has no room for {message}");
            code.0
        }
    }
}

fn listed(command: Value, report: Report) -> Result<Step, Rejected> {
    match begin(command.to_string().as_bytes(), &NODE, &Addresses::default(), Token::anonymous()) {
        Ok(Step::List(_, listing)) => futures_lite::future::block_on(listing(Arc::new(report))),
        other => panic!("{command} lists nothing: {:?}", other.err()),
    }
}

#[test]
fn creating_a_topic_gives_its_id_and_partitions() {
    let (request, pending) =
        ask(json!({"command": "topics create", "topic": "a", "partitions": 2}));
    assert!(matches!(request, AdminRequest::Declare { name, partitions: 2 } if name == "a"));
    let shards = [ShardId(0), ShardId(1)].into();
    let route = Route { topic: TopicId(5), wire_id: 3, name: "a".into(), shards };
    assert_eq!(
        json_of(pending.resume(Ok(AdminAnswer::Topic { route, existed: true }))),
        json!({"result": "existed", "topic_id": 3, "partitions": 2})
    );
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
fn a_follower_answers_only_about_itself() {
    let health = Health { role: Role::Follower, leader_id: Some(2), ..LEADER };
    let follower = NodeFacts { health, ..NODE };
    assert_eq!(
        json_of(begin(
            br#"{"command":"leader get"}"#,
            &follower,
            &Addresses::default(),
            Token::anonymous()
        )),
        json!({"leader_id": 2, "leader_epoch": 7, "quorum_state": 0})
    );
    assert_eq!(
        json_of(begin(
            br#"{"command":"broker status"}"#,
            &follower,
            &Addresses::default(),
            Token::anonymous()
        ))["connections"],
        3
    );
    let refused = begin(
        br#"{"command":"topics list"}"#,
        &follower,
        &Addresses::default(),
        Token::anonymous(),
    )
    .err()
    .unwrap();
    assert_eq!(refused, Rejected::Refused(RequestError::NotLeader(2)));
}

#[test]
fn a_dead_letter_topic_can_be_purged() {
    let (request, pending) = ask(json!({"command": "topics purge", "topic": "a.dlq"}));
    assert!(matches!(request, AdminRequest::Purge(name) if name == "a.dlq"));
    assert_eq!(json_of(pending.resume(Ok(AdminAnswer::Purged(4, 0)))), json!({"purged": 4}));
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
        assert_eq!(
            code_of(begin(request.as_bytes(), &NODE, &Addresses::default(), Token::anonymous())),
            code,
            "{request}"
        );
    }
}

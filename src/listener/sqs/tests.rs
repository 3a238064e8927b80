use super::fixtures::exchange;
use super::session::SqsSession;
use crate::listener::mock_node::{context, settle};
use crate::listener::native::fixtures::ID;
use crate::listener::session::Session;

fn head(action: &str, length: usize) -> String {
    format!(
        "POST / HTTP/1.1\r\nhost: h\r\nx-amz-target: AmazonSQS.{action}\r\ncontent-length: {length}\r\n\r\n"
    )
}

fn send(fields: &str) -> (String, usize) {
    let body = format!(r#"{{"QueueUrl":"/g/q",{fields}}}"#);
    let (response, stored) = exchange((head("SendMessage", body.len()) + &body).as_bytes());
    (String::from_utf8(response).unwrap(), stored)
}

#[test]
fn a_bad_body_gets_its_error_and_stores_nothing() {
    assert_eq!(send(r#""MessageBody":"[[{","Other":[[{}]]"#).1, 1);
    let deep = format!(r#""MessageBody":"m","Other":{}{}"#, "[".repeat(5000), "]".repeat(5000));
    for (fields, code) in [
        (r#""MessageBody":"m"#, "SerializationException"),
        (r#""MessageBody":[109]"#, "SerializationException"),
        (r#""MessageBody":"m","DelaySeconds":"1""#, "SerializationException"),
        (&deep, "SerializationException"),
        (r#""MessageBody":"\ud800""#, "InvalidMessageContents"),
        (r#""MessageBody":"\uffff""#, "InvalidMessageContents"),
        (r#""MessageBody":null"#, "MissingParameter"),
        (r#""MessageBody":"m","DelaySeconds":-1"#, "InvalidParameterValue"),
    ] {
        let (response, stored) = send(fields);
        assert!(
            response.starts_with("HTTP/1.1 400")
                && response.contains(&format!("#{code}"))
                && stored == 0,
            "{response}"
        );
    }
}

#[test]
fn an_oversized_body_is_refused_before_it_is_sent() {
    let response = String::from_utf8(exchange(head("SendMessage", 9 << 20).as_bytes()).0).unwrap();
    assert!(
        response.contains("over 8 MiB") && response.contains("connection: close"),
        "{response}"
    );
}

/// How many seconds a session lasts if it receives `bytes` of a body each second.
fn seconds_until_closed(bytes: usize) -> u64 {
    let context = &mut context();
    let mut session = SqsSession::new(ID, String::new(), context);
    session.handle_bytes(head("ListQueues", 6_400_000).as_bytes(), 0, context);
    while !session.is_over(context.now_ms) && session.unsent().is_empty() {
        context.now_ms += 1000;
        session.handle_bytes(&vec![b' '; bytes], 0, context);
        settle(&mut session, context);
    }
    context.now_ms / 1000
}

#[test]
fn a_slow_sender_is_cut_off_and_a_steady_one_is_not() {
    assert_eq!(seconds_until_closed(1), 10);
    assert_eq!(seconds_until_closed(64_000), 100);
}

//! A small SQS client that retries nothing. A queue is named `TOPIC`, or `GROUP/TOPIC`.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use super::{Node, PATIENCE};

/// The setting that opens the listener.
pub const LISTEN: &str = "listen_sqs=127.0.0.1:0";

/// The answer, or the name of the error.
pub type Outcome = Result<Value, String>;

/// Each call has a connection of its own. A node that restarts has a new port, so make a new
/// client.
pub struct Sqs {
    address: String,
    authorization: String,
}

impl Sqs {
    pub fn new(node: &Node) -> Self {
        Self { address: node.address("sqs"), authorization: String::new() }
    }

    pub fn with_token(node: &Node, token: &str) -> Self {
        Self { authorization: format!("Authorization: Bearer {token}\r\n"), ..Self::new(node) }
    }

    /// Sends a request, whose answer [`finish`] reads.
    pub fn begin(&self, action: &str, queue: &str, mut body: Value) -> TcpStream {
        body["QueueUrl"] = queue.into();
        let (mut socket, body) = (TcpStream::connect(&self.address).unwrap(), body.to_string());
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let request = format!(
            "POST / HTTP/1.1\r\nConnection: close\r\nX-Amz-Target: AmazonSQS.{action}\r\n\
             {}Content-Length: {}\r\n\r\n{body}",
            self.authorization,
            body.len()
        );
        socket.write_all(request.as_bytes()).unwrap();
        socket
    }

    pub fn call(&self, action: &str, queue: &str, body: Value) -> Outcome {
        finish(self.begin(action, queue, body))
    }

    pub fn try_create(&self, queue: &str, attributes: Value) -> Outcome {
        self.call("CreateQueue", "", json!({ "QueueName": queue, "Attributes": attributes }))
    }

    #[track_caller]
    pub fn create(&self, queue: &str, attributes: Value) {
        self.try_create(queue, attributes).unwrap();
    }

    pub fn set_attributes(&self, queue: &str, attributes: Value) -> Outcome {
        self.call("SetQueueAttributes", queue, json!({ "Attributes": attributes }))
    }

    #[track_caller]
    pub fn attributes(&self, queue: &str) -> Value {
        let all = json!({ "AttributeNames": ["All"] });
        self.call("GetQueueAttributes", queue, all).unwrap()["Attributes"].take()
    }

    /// Visible, hidden and delayed.
    #[track_caller]
    pub fn counts(&self, queue: &str) -> [u64; 3] {
        let attributes = self.attributes(queue);
        ["", "NotVisible", "Delayed"].map(|kind| {
            let count = &attributes[format!("ApproximateNumberOfMessages{kind}")];
            count.as_str().unwrap().parse().unwrap()
        })
    }

    pub fn purge(&self, queue: &str) -> Outcome {
        self.call("PurgeQueue", queue, json!({}))
    }

    pub fn delete_queue(&self, queue: &str) -> Outcome {
        self.call("DeleteQueue", queue, json!({}))
    }

    #[track_caller]
    pub fn send(&self, queue: &str, body: &str) {
        self.call("SendMessage", queue, json!({ "MessageBody": body })).unwrap();
    }

    #[track_caller]
    pub fn send_delayed(&self, queue: &str, body: &str, delay_s: u32) {
        let message = json!({ "MessageBody": body, "DelaySeconds": delay_s });
        self.call("SendMessage", queue, message).unwrap();
    }

    /// Up to 10 messages, with no wait.
    #[track_caller]
    pub fn receive(&self, queue: &str, hidden_s: u32) -> Vec<Value> {
        let request = json!({
            "MaxNumberOfMessages": 10, "VisibilityTimeout": hidden_s, "AttributeNames": ["All"]
        });
        messages(self.call("ReceiveMessage", queue, request))
    }

    pub fn delete(&self, queue: &str, message: &Value) -> Outcome {
        self.call("DeleteMessage", queue, json!({ "ReceiptHandle": message["ReceiptHandle"] }))
    }
}

pub fn finish(mut socket: TcpStream) -> Outcome {
    let mut response = String::new();
    socket.read_to_string(&mut response).unwrap();
    let body: Value = serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap();
    match body["__type"].as_str().and_then(|kind| kind.split_once('#')) {
        Some((_, name)) => Err(name.to_owned()),
        None => Ok(body),
    }
}

/// The messages of a receive's answer.
#[track_caller]
pub fn messages(answer: Outcome) -> Vec<Value> {
    answer.unwrap()["Messages"].as_array().cloned().unwrap_or_default()
}

/// Their bodies, with nothing between them.
pub fn bodies(messages: &[Value]) -> String {
    messages.iter().map(|message| message["Body"].as_str().unwrap()).collect()
}

pub fn arn(queue: &str) -> String {
    format!("arn:aws:sqs:us-east-1:000000000000:{queue}")
}

/// The attributes that send a message to `target` after one receive.
pub fn policy(target: &str) -> Value {
    let policy = json!({ "deadLetterTargetArn": arn(target), "maxReceiveCount": 1 });
    json!({ "RedrivePolicy": policy.to_string() })
}

/// Makes a shared group, which is the queue `GROUP/TOPIC`.
pub fn share(node: &Node, topic: &str, group: &str) {
    node.ok(&format!("groups create {group} --topic {topic}"));
    node.ok(&format!("groups configure {group} --topic {topic} --shared"));
}

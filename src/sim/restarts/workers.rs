//! The clients of a standard queue and of a FIFO queue.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::Disturbance::{Crashes, Stops};
use super::Scene;
use crate::sim::sqs::SqsClient;

pub const QUEUES: [&str; 2] = ["jobs", "jobs.fifo"];
/// The body of each queue's first message, which stays hidden for the whole run.
const HELD: &str = "0";

#[derive(Default)]
pub struct Jobs {
    pub sent: Cell<u64>,
    /// The bodies of those that have been sent, and of those that have been received.
    bodies: RefCell<BTreeSet<String>>,
    received: RefCell<BTreeSet<String>>,
    /// How many queues have their first message hidden.
    holding: Cell<usize>,
}

/// Calls as an SDK does: over a new connection if the last was closed, and again after a failure.
struct Caller<'a> {
    scene: &'a Scene,
    queue: &'a str,
    client: Option<SqsClient<'a>>,
}

impl Caller<'_> {
    async fn call(&mut self, action: &str, body: Value) -> Value {
        let scene = self.scene;
        loop {
            if self.client.take_if(|client| !client.socket.is_open()).is_some() {
                scene.allow(Stops, "a worker's connection closed");
            }
            let mut client = match self.client.take() {
                Some(client) => client,
                None => {
                    scene.connect(async || SqsClient::connect(&scene.cluster, "operator")).await
                }
            };
            match client.call(action, self.queue, body.clone()).await {
                Ok(Ok(answer)) => {
                    self.client = Some(client);
                    return answer;
                }
                failure => scene.allow(Crashes, (action, failure)),
            }
        }
    }

    async fn send(&mut self, body: &str) {
        let mut request = json!({ "MessageBody": body });
        if self.queue.ends_with(".fifo") {
            (request["MessageGroupId"], request["MessageDeduplicationId"]) =
                (body.into(), body.into());
        }
        self.call("SendMessage", request).await;
    }

    async fn receive(&mut self, hidden_s: u64) -> Vec<Value> {
        let request = json!({
            "MaxNumberOfMessages": 3, "VisibilityTimeout": hidden_s, "WaitTimeSeconds": 5,
            "AttributeNames": ["ApproximateReceiveCount"],
        });
        let messages = self.call("ReceiveMessage", request).await["Messages"].take();
        serde_json::from_value(messages).unwrap_or_default()
    }

    async fn hide(&mut self, message: &Value, hidden_s: u64) {
        let request =
            json!({ "ReceiptHandle": message["ReceiptHandle"], "VisibilityTimeout": hidden_s });
        self.call("ChangeMessageVisibility", request).await;
    }
}

pub async fn set_up(scene: &Scene) {
    for queue in QUEUES {
        let attributes = queue.ends_with(".fifo").then(|| json!({ "FifoQueue": "true" }));
        let request = json!({ "QueueName": queue, "Attributes": attributes });
        Caller { scene, queue, client: None }.call("CreateQueue", request).await;
    }
}

/// Hides one message for an hour, and sends others meanwhile.
pub async fn hold_and_send(scene: &Scene, queue: &str, jobs: &Jobs) {
    let mut caller = Caller { scene, queue, client: None };
    caller.send(HELD).await;
    let is_fifo = queue.ends_with(".fifo");
    let held = caller.receive(if is_fifo { 3600 } else { 2 }).await.remove(0);
    if !is_fifo {
        caller.hide(&held, 3600).await;
    }
    jobs.holding.update(|count| count + 1);
    while !scene.is_over.get() {
        jobs.sent.update(|sent| sent + 1);
        let body = jobs.sent.get().to_string();
        jobs.bodies.borrow_mut().insert(body.clone());
        caller.send(&body).await;
        scene.sleep(100).await;
    }
    // The workers' last polls end first.
    scene.cluster.until(|_| jobs.received == jobs.bodies).await;
    scene.sleep(8000).await;
    caller.hide(&held, 60).await;
    caller.hide(&held, 0).await;
    loop {
        let messages = caller.receive(60).await;
        if let Some(again) = messages.iter().find(|message| message["Body"] == HELD) {
            return assert_eq!(again["Attributes"]["ApproximateReceiveCount"], "2");
        }
    }
}

pub async fn work(scene: &Scene, queue: &str, jobs: &Jobs) {
    let mut caller = Caller { scene, queue, client: None };
    scene.cluster.until(|_| jobs.holding.get() == QUEUES.len()).await;
    while !scene.is_over.get() || jobs.received != jobs.bodies {
        let messages = caller.receive(20).await;
        scene.sleep(scene.cluster.draw(..200)).await;
        for message in messages {
            let body = message["Body"].as_str().unwrap();
            assert_ne!(body, HELD, "{queue} showed a hidden message at {} ms", scene.cluster.ms());
            let is_new = jobs.received.borrow_mut().insert(body.to_owned());
            // A FIFO receive outlives even a crash.
            assert!(is_new || !queue.ends_with(".fifo"), "{body} came twice");
            if !is_new || message["Attributes"]["ApproximateReceiveCount"] != "1" {
                scene.allow(Crashes, (queue, "showed again", &message));
            }
            caller
                .call("DeleteMessage", json!({ "ReceiptHandle": message["ReceiptHandle"] }))
                .await;
        }
    }
}

//! Sends calls as bytes to a simulated node.

use serde_json::{Value, json};

use crate::sim::Lost;
use crate::sim::cluster::Cluster;
use crate::sim::sqs::SqsClient;

/// A client that may do anything, of a node that has the queue `t`.
struct Caller<'a>(SqsClient<'a>);

fn with_queue(test: impl AsyncFnOnce(&Cluster, &mut Caller<'_>) -> Result<(), Lost>) {
    let cluster = &Cluster::calm(1);
    let client = async {
        let mut client = Caller(SqsClient::connect(cluster, "operator")?);
        client.ok("CreateQueue", "", json!({ "QueueName": "t" })).await;
        test(cluster, &mut client).await
    };
    cluster.run(client).expect("the connection stays open");
}

impl Caller<'_> {
    async fn ok(&mut self, action: &str, queue: &str, body: Value) -> Value {
        self.0.call(action, queue, body).await.unwrap().unwrap()
    }

    async fn error(&mut self, action: &str, queue: &str, body: Value) -> String {
        self.0.call(action, queue, body).await.unwrap().unwrap_err()
    }

    async fn send(&mut self, body: &str) {
        self.ok("SendMessage", "t", json!({ "MessageBody": body })).await;
    }

    /// One message, or null. It is hidden for 5 s.
    async fn receive(&mut self, queue: &str, wait_s: u64) -> Value {
        let request =
            json!({ "VisibilityTimeout": 5, "WaitTimeSeconds": wait_s, "AttributeNames": ["All"] });
        self.ok("ReceiveMessage", queue, request).await["Messages"][0].clone()
    }

    /// How many messages are visible, hidden and delayed.
    async fn counts(&mut self) -> [Value; 3] {
        let all = self.ok("GetQueueAttributes", "t", json!({ "AttributeNames": ["All"] })).await;
        ["", "NotVisible", "Delayed"]
            .map(|kind| all["Attributes"][format!("ApproximateNumberOfMessages{kind}")].clone())
    }
}

fn handle(message: &Value) -> Value {
    json!({ "ReceiptHandle": message["ReceiptHandle"] })
}

#[test]
fn a_message_comes_again_after_its_visibility_timeout_until_it_is_deleted() {
    with_queue(async |cluster, client| {
        client.send("m").await;
        let (began_ms, first) = (cluster.ms(), client.receive("t", 1).await);
        assert_eq!(client.counts().await, ["0", "1", "0"]);
        let second = client.receive("t", 20).await;
        assert!((5000..6000).contains(&(cluster.ms() - began_ms)));
        assert_eq!(second["MessageId"], first["MessageId"]);
        assert_eq!(second["Attributes"]["ApproximateReceiveCount"], "2");
        client.ok("DeleteMessage", "t", handle(&second)).await;
        assert_eq!(client.receive("t", 10).await, Value::Null);
        Ok(())
    });
}

#[test]
fn a_handle_changes_its_own_delivery_and_no_other() {
    with_queue(async |_, client| {
        client.ok("CreateQueue", "", json!({ "QueueName": "other" })).await;
        client.send("m").await;
        let mut change = handle(&client.receive("t", 1).await);
        assert_eq!(
            client.error("DeleteMessage", "other", change.clone()).await,
            "ReceiptHandleIsInvalid"
        );
        change["VisibilityTimeout"] = 43_200.into();
        client.receive("other", 2).await;
        let too_long = client.error("ChangeMessageVisibility", "t", change.clone()).await;
        assert_eq!(too_long, "InvalidParameterValue");
        change["VisibilityTimeout"] = 0.into();
        client.ok("ChangeMessageVisibility", "t", change.clone()).await;
        assert_eq!(client.receive("t", 1).await["Body"], "m");
        assert_eq!(
            client.error("ChangeMessageVisibility", "t", change).await,
            "MessageNotInflight"
        );
        Ok(())
    });
}

#[test]
fn a_delayed_message_comes_at_its_time_unless_the_queue_is_purged() {
    with_queue(async |cluster, client| {
        let (began_ms, delayed) = (cluster.ms(), json!({ "MessageBody": "m", "DelaySeconds": 3 }));
        let sent = client.ok("SendMessage", "t", delayed.clone()).await;
        assert_eq!(client.counts().await, ["0", "0", "1"]);
        assert_eq!(client.receive("t", 20).await["MessageId"], sent["MessageId"]);
        assert!((3000..4000).contains(&(cluster.ms() - began_ms)));
        client.ok("SendMessage", "t", delayed).await;
        client.ok("PurgeQueue", "t", json!({})).await;
        assert_eq!(client.receive("t", 10).await, Value::Null);
        Ok(())
    });
}

#[test]
fn a_bad_entry_fails_alone_and_a_bad_batch_whole() {
    with_queue(async |_, client| {
        let entry = |id, body| json!({ "Id": id, "MessageBody": body });
        let mixed = json!({ "Entries": [entry("good", "m"), entry("bad", "\u{ffff}")] });
        let results = client.ok("SendMessageBatch", "t", mixed).await;
        assert_eq!([&results["Successful"][0]["Id"], &results["Failed"][0]["Id"]], ["good", "bad"]);
        for (count, code) in [
            (0, "EmptyBatchRequest"),
            (2, "BatchEntryIdsNotDistinct"),
            (11, "TooManyEntriesInBatchRequest"),
        ] {
            let batch = json!({ "Entries": vec![entry("same", "m"); count] });
            assert_eq!(client.error("SendMessageBatch", "t", batch).await, code);
        }
        assert_eq!(client.counts().await, ["1", "0", "0"]);
        Ok(())
    });
}

#[test]
fn a_fifo_queue_drops_repeats_and_holds_a_group_behind_its_first_message() {
    with_queue(async |_, client| {
        let attributes = json!({ "FifoQueue": "true", "ContentBasedDeduplication": "true" });
        client
            .ok("CreateQueue", "", json!({ "QueueName": "f.fifo", "Attributes": attributes }))
            .await;
        for body in ["a", "a", "b"] {
            client
                .ok("SendMessage", "f.fifo", json!({ "MessageBody": body, "MessageGroupId": "g" }))
                .await;
        }
        for body in ["a", "b"] {
            let message = client.receive("f.fifo", 1).await;
            assert_eq!(message["Body"], body);
            assert_eq!(client.receive("f.fifo", 1).await, Value::Null);
            client.ok("DeleteMessage", "f.fifo", handle(&message)).await;
        }
        Ok(())
    });
}

#[test]
fn a_message_goes_to_the_dead_letter_queue_after_its_last_receive() {
    with_queue(async |_, client| {
        let arn = |queue| format!("arn:aws:sqs:us-east-1:000000000000:{queue}");
        let policy = json!({ "deadLetterTargetArn": arn("dead"), "maxReceiveCount": 1 });
        let redrive = json!({ "Attributes": { "RedrivePolicy": policy.to_string() } });
        assert_eq!(
            client.error("SetQueueAttributes", "t", redrive.clone()).await,
            "InvalidParameterValue"
        );
        client.ok("CreateQueue", "", json!({ "QueueName": "dead" })).await;
        client.ok("SetQueueAttributes", "t", redrive).await;
        client.send("m").await;
        let (message, letter) = (client.receive("t", 1).await, client.receive("dead", 20).await);
        assert_eq!(letter["MessageId"], message["MessageId"]);
        assert_eq!(letter["Attributes"]["DeadLetterQueueSourceArn"], arn("t"));

        let source = json!({ "SourceArn": arn("dead") });
        let task = client.ok("StartMessageMoveTask", "", source.clone()).await;
        let tasks = client.ok("ListMessageMoveTasks", "", source.clone()).await;
        assert_eq!(tasks["Results"][0]["TaskHandle"], task["TaskHandle"]);
        assert_eq!(client.error("StartMessageMoveTask", "", source).await, "UnsupportedOperation");
        Ok(())
    });
}

#[test]
fn a_queue_is_listed_and_keeps_its_tags_until_it_is_deleted() {
    with_queue(async |_, client| {
        let url =
            client.ok("CreateQueue", "", json!({ "QueueName": "u" })).await["QueueUrl"].take();
        let other = json!({ "QueueName": "u", "Attributes": { "DelaySeconds": "1" } });
        assert_eq!(client.error("CreateQueue", "", other).await, "QueueNameExists");
        let first = client.ok("ListQueues", "", json!({ "MaxResults": 1 })).await;
        let rest = client.ok("ListQueues", "", json!({ "NextToken": first["NextToken"] })).await;
        assert_eq!(rest, json!({ "QueueUrls": [url] }));

        client.ok("TagQueue", "u", json!({ "Tags": { "a": "1", "b": "2" } })).await;
        client.ok("UntagQueue", "u", json!({ "TagKeys": ["a"] })).await;
        assert_eq!(
            client.ok("ListQueueTags", "u", json!({})).await,
            json!({ "Tags": { "b": "2" } })
        );
        client.ok("DeleteQueue", "u", json!({})).await;
        assert_eq!(
            client.error("GetQueueUrl", "", json!({ "QueueName": "u" })).await,
            "QueueDoesNotExist"
        );
        Ok(())
    });
}

#[test]
fn a_token_does_only_what_it_is_granted() {
    with_queue(async |cluster, _| {
        let mut producer = Caller(SqsClient::connect(cluster, "producer")?);
        producer.send("m").await;
        for action in ["ReceiveMessage", "PurgeQueue", "DeleteQueue"] {
            assert_eq!(producer.error(action, "t", json!({})).await, "AccessDenied");
        }
        let mut consumer = Caller(SqsClient::connect(cluster, "consumer")?);
        assert_eq!(
            consumer.error("SendMessage", "t", json!({ "MessageBody": "n" })).await,
            "AccessDenied"
        );
        assert_eq!(consumer.receive("t", 1).await["Body"], "m");
        let mut stranger = Caller(SqsClient::connect(cluster, "streamer")?);
        assert_eq!(stranger.ok("ListQueues", "", json!({})).await, json!({}));
        Ok(())
    });
}

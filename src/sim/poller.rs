//! The clients of two SQS queues, the second of which gets the first's dead letters. A lease
//! belongs to no connection: another client settles it later, under any leader, or never.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use mortarmq_shards::model::{LEADER_EPOCH_SHIFT, PartitionId};
use mortarmq_shards::sim::workload::QUEUED;
use serde_json::{Value, json};

use super::cluster::Cluster;
use super::native::NativeClient;
use super::socket::Lost;
use super::sqs::SqsClient;

/// Both are groups of one topic, so the target gets each message, and then its dead letter too.
pub const SOURCE: &str = "live/queued";
pub const TARGET: &str = "dead/queued";
const ATTEMPTS: u64 = 2;
const LEASE_S: u64 = 1;
const LONG_POLL_S: u64 = 20;

/// A group, a partition and a sequence.
type QueuedId = (u64, PartitionId, u64);

/// What the queues' clients have been told.
#[derive(Default)]
pub struct Leases {
    is_set_up: bool,
    /// The deliveries that nobody has settled yet, each with its queue, receipt handle and id.
    open: Vec<(&'static str, Value, QueuedId, u64)>,
    /// The id of each message's last delivery, and a time before which that lease cannot end.
    leased: BTreeMap<QueuedId, (u64, u64)>,
    /// For each lease that was extended with success: the ids that it rules out, and until when.
    extended: BTreeMap<QueuedId, (u64, u64)>,
    /// The leader epoch in which each deletion was confirmed, and when.
    deleted: BTreeMap<QueuedId, (u64, u64)>,
    /// The position of each message's dead letter.
    letters: BTreeMap<String, QueuedId>,
    /// The messages that have a receipt, and that the source has neither delivered nor
    /// dead-lettered.
    undelivered: BTreeSet<String>,
    seen: BTreeSet<String>,
    last_number: u64,
}

impl Leases {
    pub fn is_idle(&self) -> bool {
        self.undelivered.is_empty() && self.open.is_empty()
    }

    /// Checks a message that a receive has brought, which was sent at `asked_ms`.
    fn received(&mut self, cluster: &Cluster, queue: &'static str, message: &Value, asked_ms: u64) {
        let handle = URL_SAFE_NO_PAD.decode(message["ReceiptHandle"].as_str().unwrap()).unwrap();
        let [group, partition, sequence, delivery_id] =
            handle.as_chunks().0.first_chunk().unwrap().map(u64::from_le_bytes);
        let (position, body) =
            ((group, PartitionId(partition), sequence), message["Body"].as_str().unwrap());
        let (is_letter, epoch) = (position.1.topic().is_dlq(), delivery_id >> LEADER_EPOCH_SHIFT);
        cluster.count(if is_letter { "taken dead letter" } else { "taken" });
        self.open.push((queue, message["ReceiptHandle"].clone(), position, delivery_id));
        if cluster.is_ruined() {
            return;
        }
        let lease = (delivery_id, asked_ms + 1000 * LEASE_S);
        // An earlier delivery can take longer on its way.
        let before = self.leased.insert(position, lease).inspect(|earlier| {
            self.leased.insert(position, lease.max(*earlier));
        });
        let is_leased = before.is_some_and(|(earlier_id, until_ms)| {
            earlier_id >> LEADER_EPOCH_SHIFT == epoch
                && earlier_id <= delivery_id
                && cluster.ms() < until_ms
        });
        assert!(!is_leased, "{position:?} was taken during its lease");
        let is_extended = self.extended.get(&position).is_some_and(|&(first_id, until_ms)| {
            delivery_id >= first_id && cluster.ms() < until_ms
        });
        let is_timed = !cluster.world().oracle.time_is_lost;
        assert!(!(is_extended && is_timed), "{position:?} was taken during its extended lease");
        // A leader that is cut off may repeat what it does not know to be deleted.
        let is_deleted = (self.deleted.get(&position))
            .is_some_and(|&(deleted_epoch, at_ms)| epoch >= deleted_epoch && asked_ms > at_ms);
        assert!(!is_deleted, "{position:?} came after its deletion");
        if is_letter {
            let first = *self.letters.entry(body.to_owned()).or_insert(position);
            assert_eq!(first, position, "{body} was dead-lettered twice");
        } else if queue == SOURCE {
            let attempt = message["Attributes"]["ApproximateReceiveCount"].as_str().unwrap();
            assert!(attempt.parse::<u64>().unwrap() <= ATTEMPTS, "{body} had too many attempts");
        } else {
            return;
        }
        self.undelivered.remove(body);
        self.seen.insert(body.to_owned());
    }
}

pub async fn set_up(cluster: &Cluster, leases: &RefCell<Leases>) -> Result<(), Lost> {
    let (mut native, _) = NativeClient::open(cluster, "poller", QUEUED).await?;
    let policy = json!({
        "deadLetterTargetArn": "arn:aws:sqs:us-east-1:dead:queued", "maxReceiveCount": ATTEMPTS
    });
    for (group, queue, policy) in [("dead", TARGET, json!({})), ("live", SOURCE, policy)] {
        let mut command = json!({ "command": "groups create", "topic": QUEUED, "group": group });
        native.admin(command.clone()).await??;
        (command["command"], command["shared"]) = ("groups configure".into(), true.into());
        native.admin(command).await??;
        let attributes = json!({ "Attributes": { "RedrivePolicy": policy.to_string() } });
        let mut client = SqsClient::connect(cluster, "poller")?;
        client.call("SetQueueAttributes", queue, attributes).await?.map_err(|_| Lost)?;
    }
    leases.borrow_mut().is_set_up = true;
    Ok(())
}

async fn connect<'a>(
    cluster: &'a Cluster,
    leases: &RefCell<Leases>,
) -> Result<SqsClient<'a>, Lost> {
    cluster.until(|_| leases.borrow().is_set_up).await;
    SqsClient::connect(cluster, "poller")
}

/// Sends messages and settles deliveries, until the connection is lost.
pub async fn send_and_settle(cluster: &Cluster, leases: &RefCell<Leases>) -> Result<(), Lost> {
    let mut client = connect(cluster, leases).await?;
    loop {
        let is_stormy = cluster.pause(2).await;
        let open = leases.borrow().open.len() as u64;
        if is_stormy && cluster.one_in(5) {
            leases.borrow_mut().last_number += 1;
            let body = format!("{QUEUED} {}", leases.borrow().last_number);
            let sent = client.call("SendMessage", SOURCE, json!({ "MessageBody": body })).await?;
            if sent.is_ok() && !leases.borrow().seen.contains(&body) {
                leases.borrow_mut().undelivered.insert(body);
            }
        } else if open > 0 {
            let (queue, handle, position, id) =
                leases.borrow_mut().open.swap_remove(cluster.draw(..open) as usize);
            let hidden_s = match cluster.draw(..8) {
                draw if !is_stormy || draw > 5 => None,
                0 | 1 => continue,
                2..5 => Some(0),
                _ => Some(2 * LEASE_S),
            };
            if hidden_s == Some(0) {
                leases.borrow_mut().leased.remove(&position);
            }
            let action = hidden_s.map_or("DeleteMessage", |_| "ChangeMessageVisibility");
            let request = json!({ "ReceiptHandle": handle, "VisibilityTimeout": hidden_s });
            let asked_ms = cluster.ms();
            if client.call(action, queue, request).await?.is_err() {
                continue;
            }
            let (epoch, mut leases) =
                (cluster.world().leader_epoch(position.1), leases.borrow_mut());
            match hidden_s {
                None => {
                    leases.deleted.entry(position).or_insert((epoch, cluster.ms()));
                    cluster.count("deleted by its handle");
                }
                Some(0) => {}
                Some(hidden_s) => {
                    let first_id = epoch.saturating_mul(1 << LEADER_EPOCH_SHIFT).max(id + 1);
                    leases.extended.insert(position, (first_id, asked_ms + 1000 * hidden_s));
                    cluster.count("extended");
                }
            }
        }
    }
}

/// Receives until the connection is lost. After the storm it makes only long polls, so that a lost
/// wake-up shows.
pub async fn receive(
    cluster: &Cluster,
    queue: &'static str,
    leases: &RefCell<Leases>,
) -> Result<(), Lost> {
    let (mut client, mut has_waited_in_vain) = (connect(cluster, leases).await?, false);
    loop {
        let wait_s = match cluster.pause(4).await {
            _ if has_waited_in_vain => 0,
            true => cluster.choose(&[0, 0, 0, 1, LONG_POLL_S]),
            false => LONG_POLL_S,
        };
        let request = json!({
            "MaxNumberOfMessages": 3,
            "VisibilityTimeout": LEASE_S,
            "WaitTimeSeconds": wait_s,
            "AttributeNames": ["ApproximateReceiveCount"],
        });
        let asked_ms = cluster.ms();
        let answer = client.call("ReceiveMessage", queue, request).await?.map_err(|_| Lost)?;
        let messages = answer["Messages"].as_array().map_or(&[][..], Vec::as_slice);
        assert!(!has_waited_in_vain || messages.is_empty(), "a long poll missed {messages:?}");
        let is_steady = cluster.world().has_been_steady_for(1000 * LONG_POLL_S / 2);
        has_waited_in_vain = is_steady && wait_s == LONG_POLL_S && messages.is_empty();
        for message in messages {
            leases.borrow_mut().received(cluster, queue, message, asked_ms);
        }
    }
}

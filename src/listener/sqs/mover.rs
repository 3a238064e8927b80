//! Carries out the tasks that move a dead-letter queue's messages.
//!
//! A task is stored in its queue's properties, so whichever node leads continues it. A dead letter
//! returns to its source queue by a redrive, which happens only once. A message for any other queue
//! is sent with a dedup id, and then deleted.

use std::collections::BTreeMap;

use mortarmq_shards::cluster::Role;
use mortarmq_shards::model::{DedupId, RequestError};
use mortarmq_shards::partition::publish::{AckKind, Extras};
use mortarmq_shards::partition::query::{Query, QueryAnswer};
use mortarmq_shards::queues::QueueName;
use serde::{Deserialize, Serialize};

use super::gather::{GatherOptions, QueueDelivery, gather};
use super::letter::DeadLetter;
use super::names;
use super::queue::{Queue, census, list};
use super::writes::ShardWrites;
use crate::listener::session::Port;

/// The properties that hold the id of the running task, and of the last that was cancelled.
pub const MOVING: &str = "moving";
pub const CANCELLING: &str = "cancelling";
/// The prefix of the property that holds a task. The task's id, which is its start time, follows.
pub const TASK: &str = "task ";

const STEP: u64 = 200;
const REST_MS: u64 = 100;
const SAVE_INTERVAL_MS: u64 = 50;
const LEASE_MS: u64 = 30_000;

/// It is stored as JSON.
#[derive(Default, Deserialize, Serialize)]
pub struct MoveTask {
    pub destination: Option<String>,
    pub rate: Option<u64>,
    pub to_move: u64,
    pub moved: u64,
    /// Its status, once it has ended.
    pub end: Option<String>,
    pub failure: Option<String>,
}

impl MoveTask {
    pub fn of(queue: &Queue, id: &str) -> Option<Self> {
        serde_json::from_str(queue.property(&format!("{TASK}{id}"))?).ok()
    }

    pub fn to_property(&self, id: &str) -> (String, Option<String>) {
        (format!("{TASK}{id}"), serde_json::to_string(self).ok())
    }

    fn fail(&mut self, reason: &str) {
        (self.end, self.failure) = (Some("FAILED".to_owned()), Some(reason.to_owned()));
    }
}

/// A task with this node's progress on it, which may not be saved yet.
struct Running {
    id: String,
    task: MoveTask,
    /// When this node took it on, and how many it had moved by then.
    began: (u64, u64),
    /// The same for its last saving.
    saved: (u64, u64),
}

/// Runs the queues' move tasks while this node leads. It never returns.
pub async fn move_messages(port: &Port) {
    let (mut listed, mut all) = (None, BTreeMap::<QueueName, Option<Running>>::new());
    loop {
        let catalog = port.catalog().await;
        if port.health.get().role != Role::Leader {
            (listed, all) = Default::default();
        } else if listed != Some(catalog.changed_at) {
            listed = Some(catalog.changed_at);
            let mut before = std::mem::take(&mut all);
            for (name, _) in list(&catalog, Some(MOVING)) {
                all.insert(name.clone(), before.remove(&name).flatten());
            }
        }
        let mut is_busy = false;
        for (name, running) in &mut all {
            // Whatever is refused is tried again.
            is_busy |= step(port, name, running).await.unwrap_or(false);
            port.held_bytes.set(0);
        }
        port.wait(port.now_ms.get() + REST_MS, || is_busy).await;
    }
}

/// Advances a queue's task, and returns whether it moved any message.
async fn step(
    port: &Port,
    name: &QueueName,
    running: &mut Option<Running>,
) -> Result<bool, RequestError> {
    let (queue, now_ms) = (Queue::find(port, name.clone()).await?, port.now_ms.get());
    let Some((id, task)) =
        queue.property(MOVING).and_then(|id| Some((id, MoveTask::of(&queue, id)?)))
    else {
        return Ok(false);
    };
    running.take_if(|running| running.id != id);
    let running = running.get_or_insert_with(|| Running {
        id: id.to_owned(),
        began: (now_ms, task.moved),
        saved: (0, task.moved),
        task,
    });
    let (task, before) = (&mut running.task, running.began);
    let allowed = task.rate.map_or(STEP, |rate| {
        (before.1 + 1 + rate * (now_ms - before.0) / 1000).saturating_sub(task.moved).min(rate)
    });
    let moved = task.moved;
    if queue.property(CANCELLING) == Some(id) {
        task.end.get_or_insert_with(|| "CANCELLED".to_owned());
    } else if task.moved >= task.to_move {
        task.end.get_or_insert_with(|| "COMPLETED".to_owned());
    } else if allowed > 0 && task.end.is_none() {
        let count = allowed.min(STEP).min(task.to_move - task.moved);
        move_some(port, &queue, task, count as u32).await?;
    }
    let (saved_ms, saved) = running.saved;
    if task.end.is_some() || (task.moved > saved && now_ms >= saved_ms + SAVE_INTERVAL_MS) {
        let ended = task.end.as_ref().map(|_| (MOVING.to_owned(), None));
        let properties = ended.into_iter().chain([task.to_property(id)]).collect();
        queue.change_properties(port, properties).await?;
        running.saved = (now_ms, task.moved);
    }
    Ok(task.moved > moved)
}

async fn move_some(
    port: &Port,
    queue: &Queue,
    task: &mut MoveTask,
    count: u32,
) -> Result<(), RequestError> {
    let destination = match task.destination.as_deref().and_then(names::of_arn) {
        Some(name) => match Queue::find(port, name).await {
            Err(RequestError::UnknownTopic | RequestError::UnknownGroup) => {
                task.fail("AWS.SimpleQueueService.NonExistentQueue");
                return Ok(());
            }
            found => Some(found?),
        },
        None => None,
    };
    // A message that was sent straight to this queue has no source queue to return to.
    let (sent_directly, sources) = queue.sources.split_at(destination.is_none().into());
    let options = GatherOptions { count, lease_ms: LEASE_MS, ..GatherOptions::default() };
    let gathered = gather(port, sources, options).await?;
    let deliveries = gathered.deliveries(port);
    if deliveries.is_empty() {
        match census(port, sent_directly).await?.visible {
            0 => task.end = Some("COMPLETED".to_owned()),
            _ => task.fail("CouldNotDetermineMessageSource"),
        }
        return Ok(());
    }
    let goes_back = |delivery: &&QueueDelivery<'_>| {
        destination.as_ref().is_none_or(|to| {
            DeadLetter::of(queue, delivery).is_some_and(|letter| letter.source == to.name)
        })
    };
    let (back, onward): (Vec<_>, Vec<_>) = deliveries.iter().partition(goes_back);
    let mut outcome = redrive(port, &back, task).await;
    if let (Ok(()), Some(to)) = (outcome, &destination) {
        outcome = forward(port, queue, &onward, to, task).await;
    }
    if outcome.is_err() || task.end.is_some() {
        gathered.settle_all(port, AckKind::Release).await;
    }
    outcome
}

/// A redrive also settles the dead letter in its dead-letter subscription.
async fn redrive(
    port: &Port,
    letters: &[&QueueDelivery<'_>],
    task: &mut MoveTask,
) -> Result<(), RequestError> {
    let mut by_partition: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for letter in letters {
        by_partition.entry(letter.handle.partition).or_default().push(letter.handle.sequence);
    }
    let queries = by_partition.into_iter().map(|(id, sequences)| (id, Query::Redrive(sequences)));
    let count =
        |answer| if let QueryAnswer::Redriven(now, before) = answer { now + before } else { 0 };
    let moved: u64 = port.query(queries).await?.into_iter().map(count).sum();
    task.moved += moved;
    if moved < letters.len() as u64 {
        task.fail("AWS.SimpleQueueService.NonExistentQueue");
    }
    Ok(())
}

async fn forward(
    port: &Port,
    from: &Queue,
    deliveries: &[&QueueDelivery<'_>],
    to: &Queue,
    task: &mut MoveTask,
) -> Result<(), RequestError> {
    let (mut sends, mut deletions) = (ShardWrites::default(), ShardWrites::default());
    for delivery @ QueueDelivery { handle, message, .. } in deliveries {
        let content =
            DeadLetter::of(from, delivery).map_or(message.content, |letter| letter.content);
        let position = [from.cluster_id(), handle.group.0, handle.partition.0, handle.sequence];
        let id = DedupId::of(position.map(u64::to_le_bytes).as_flattened());
        let extras = Extras { id: Some(id), queue: Some(to.group()), ..Extras::default() };
        sends.publish(port, to.route(), content, extras, handle.partition.number().into()).await?;
    }
    let outcomes = sends.commit(port).await;
    for (delivery, _) in deliveries.iter().zip(&outcomes).filter(|(_, outcome)| outcome.is_ok()) {
        deletions.settle(delivery.shard, delivery.handle, AckKind::Ack { cumulative: false });
    }
    let deleted = deletions.commit(port).await;
    task.moved += deleted.iter().flatten().count() as u64;
    outcomes.into_iter().chain(deleted).try_for_each(|outcome| outcome.map(drop))
}

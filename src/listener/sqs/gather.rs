//! Takes a queue's next messages from its shards, one shard at a time, and waits if there are none.

use std::collections::{BTreeSet, VecDeque};

use mortarmq_shards::content::message::Message;
use mortarmq_shards::messages::{ToConnection, ToShard};
use mortarmq_shards::model::{DedupId, GroupId, RequestError, Route, ShardId};
use mortarmq_shards::partition::deliver::{Next, Run};
use mortarmq_shards::partition::publish::AckKind;
use mortarmq_shards::queues::{Take, Taken};

use super::handle::Handle;
use super::writes::ShardWrites;
use crate::listener::session::{Port, RESERVE_BYTES};

/// About the most that is gathered, unless one message is larger. More than `RESERVE_BYTES` must
/// first be reserved from the memory budget.
const MAX_BYTES: u64 = 3 << 20;
/// How long to wait for the disk or for memory: before any message is gathered, and after.
const PATIENCE_MS: [u64; 2] = [5000, 100];

#[derive(Default)]
pub struct GatherOptions<'a> {
    pub count: u32,
    pub lease_ms: u64,
    pub wait_ms: u64,
    pub retry_id: Option<DedupId>,
    pub is_abandoned: Option<&'a dyn Fn() -> bool>,
    /// Whether the queue's sources may have changed. If so, a wake-up that brings no message ends
    /// the wait.
    pub is_stale: Option<&'a dyn Fn() -> bool>,
}

/// What the shards have handed out.
#[derive(Default)]
pub struct Gathered(Vec<(ShardId, GroupId, Taken)>);

pub struct QueueDelivery<'a> {
    pub shard: ShardId,
    pub handle: Handle,
    pub run: &'a Run,
    pub message: Message<'a>,
    /// When it was first received.
    pub first_ms: u64,
}

impl Gathered {
    fn runs(&self) -> impl Iterator<Item = &Run> {
        self.0.iter().flat_map(|(.., taken)| &taken.runs)
    }

    pub fn count(&self) -> u32 {
        self.runs().map(|run| run.count).sum()
    }

    /// The oldest first.
    pub fn deliveries(&self, port: &Port) -> Vec<QueueDelivery<'_>> {
        let (mut all, received_ms) = (Vec::new(), port.unix_ms());
        for &(shard, group, ref taken) in &self.0 {
            let mut firsts_ms = taken.firsts_ms.iter().copied();
            for run in &taken.runs {
                let messages = run.deliveries().zip(run.messages()).zip(&mut firsts_ms);
                for (((delivery_id, sequence), message), first_ms) in messages {
                    let partition = run.partition;
                    let handle = Handle { group, partition, sequence, delivery_id, received_ms };
                    all.push(QueueDelivery { shard, handle, run, message, first_ms });
                }
            }
        }
        all.sort_by_key(|delivery| {
            (delivery.run.batch.header.appended_us, delivery.handle.sequence)
        });
        all
    }

    /// Settles every delivery with the same ack or nack.
    pub async fn settle_all(&self, port: &Port, ack_kind: AckKind) {
        let mut writes = ShardWrites::default();
        for delivery in self.deliveries(port) {
            writes.settle(delivery.shard, delivery.handle, ack_kind);
        }
        writes.commit(port).await;
    }
}

async fn take(port: &Port, shard: ShardId, take: Take) -> Result<Taken, RequestError> {
    match take_once(port, shard, take).await {
        // The leader was lost. The second try waits for the next one.
        Err(RequestError::ReadOnly) => take_once(port, shard, take).await,
        taken => taken,
    }
}

async fn take_once(port: &Port, shard: ShardId, take: Take) -> Result<Taken, RequestError> {
    port.tell_shard(shard, ToShard::Take(take));
    match port.next_message(|message| matches!(message, ToConnection::Taken(_))).await {
        ToConnection::Taken(taken) => taken,
        other => unreachable!("{other:?} answers no take"),
    }
}

/// Leases up to `options.count` messages. A count of 0 only prepares the shards, so that they keep
/// the next messages in memory.
pub async fn gather(
    port: &Port,
    sources: &[(Route, GroupId)],
    options: GatherOptions<'_>,
) -> Result<Gathered, RequestError> {
    let mut targets = Vec::new();
    for (route, group) in sources {
        let shards = route.distinct_shards().into_iter();
        targets.extend(shards.map(|shard| ((shard, *group), route.topic)));
    }
    port.random.cheap().shuffle(&mut targets);
    port.inbox.take();
    let (started_ms, mut gathered, mut error) = (port.now_ms.get(), Gathered::default(), None);
    let (mut awake, mut loading, mut waited) =
        (VecDeque::from(targets.clone()), BTreeSet::new(), BTreeSet::new());
    let (mut room, mut asked, mut was_called) = (RESERVE_BYTES as u64, BTreeSet::new(), false);
    let is_abandoned = || options.wait_ms > 0 && options.is_abandoned.is_some_and(|check| check());
    loop {
        let (count, bytes) =
            (gathered.count(), gathered.runs().map(|run| run.value_bytes).sum::<u64>());
        if (count > 0 && count == options.count) || is_abandoned() {
            break;
        }
        let patience_ms = PATIENCE_MS[usize::from(count > 0)];
        let wait_end_ms = if count == 0 { started_ms + options.wait_ms } else { 0 };
        let Some((target @ (shard, group), topic)) = awake.pop_front() else {
            // Do not keep memory during the wait for a message that another poller took.
            if count == 0 {
                room = RESERVE_BYTES as u64;
                port.held_bytes.set(0);
            }
            let end_ms = if loading.is_empty() {
                wait_end_ms
            } else {
                wait_end_ms.max(port.now_ms.get() + patience_ms)
            };
            let has_news = || !port.inbox.borrow().is_empty() || is_abandoned();
            let is_in_vain = std::mem::replace(&mut was_called, true)
                && loading.is_empty()
                && options.is_stale.is_some_and(|is_stale| is_stale());
            if is_in_vain || port.now_ms.get() >= end_ms || !port.wait(end_ms, has_news).await {
                break;
            }
            for message in port.inbox.take() {
                let ToConnection::Available(shard, group) = message else { continue };
                awake.extend(targets.iter().find(|(target, _)| *target == (shard, group)));
            }
            continue;
        };
        let request = Take {
            connection: port.id,
            topic,
            group,
            count: options.count - count,
            bytes: room.saturating_sub(bytes),
            takes_any: count == 0 && room == MAX_BYTES,
            lease_ms: options.lease_ms,
            waits: port.now_ms.get() < wait_end_ms,
            retry_id: options.retry_id.filter(|_| asked.insert(target) || count == 0),
        };
        let taken = match take(port, shard, request).await {
            Ok(taken) => taken,
            Err(cause) => {
                error = Some(cause);
                break;
            }
        };
        let wants_room = match taken.next {
            Next::Wants(_) | Next::Alone => true,
            Next::More => taken.firsts_ms.len() < request.count as usize,
            Next::Idle | Next::Loading => false,
        };
        match taken.next {
            Next::Loading => loading.insert(target),
            _ => loading.remove(&target),
        };
        waited.extend((request.waits || taken.next == Next::Loading).then_some(shard));
        gathered.0.extend((!taken.runs.is_empty()).then_some((shard, group, taken)));
        let end_ms = port.now_ms.get() + PATIENCE_MS[usize::from(gathered.count() > 0)];
        if wants_room && room < MAX_BYTES {
            if !port.reserve(MAX_BYTES as usize, end_ms).await {
                error = Some(RequestError::Busy);
                break;
            }
            room = MAX_BYTES;
            awake.push_front((target, topic));
        }
    }
    for shard in waited {
        port.tell_shard(shard, ToShard::StopWaiting(port.id));
    }
    error.filter(|_| gathered.count() == 0).map_or(Ok(gathered), Err)
}

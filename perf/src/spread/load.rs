//! A producer for each partition, which records every receipt so that all can be checked later.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mortarmq::client::{Client, ConsumerOptions, Message};

use crate::Target;
use crate::link::PATIENCE;
use crate::via_client::with_client;

pub const VALUE_BYTES: usize = 1024;

#[derive(Clone, Copy)]
pub struct Pace {
    /// The most unanswered messages of each partition.
    pub window: usize,
    /// The pause after each message.
    pub pause: Duration,
}

/// For each partition, the sequence of each message in the order sent, and when its receipt came.
pub struct Receipts(Vec<Vec<(u64, Instant)>>);

/// Publishes for as long as `meanwhile` takes.
pub fn during<T>(
    target: &Target,
    partitions: u16,
    pace: Pace,
    meanwhile: impl FnOnce() -> Result<T>,
) -> Result<(Receipts, T)> {
    let done = Arc::new(AtomicBool::new(false));
    let publish = async |client: Client| {
        let start = |number| {
            tokio::spawn(produce(client.clone(), target.topic.clone(), number, pace, done.clone()))
        };
        let mut all = Vec::new();
        for task in (0..partitions).map(start).collect::<Vec<_>>() {
            all.push(task.await??);
        }
        Ok(Receipts(all))
    };
    std::thread::scope(|scope| {
        let producers = scope.spawn(|| with_client(target, publish));
        std::thread::sleep(Duration::from_secs(1));
        let outcome = meanwhile();
        done.store(true, Relaxed);
        Ok((producers.join().ok().context("a producer panicked")??, outcome?))
    })
}

async fn produce(
    client: Client,
    topic: String,
    partition: u16,
    pace: Pace,
    done: Arc<AtomicBool>,
) -> Result<Vec<(u64, Instant)>> {
    let producer = client.producer(&topic).await?;
    let (mut value, mut pending, mut receipts) = ([7; VALUE_BYTES], VecDeque::new(), Vec::new());
    loop {
        while pending.len() < pace.window && !done.load(Relaxed) {
            value[..8].copy_from_slice(&((receipts.len() + pending.len()) as u64).to_le_bytes());
            pending.push_back(producer.send(Message::new(&value).partition(partition)).await?);
        }
        let Some(receipt) = pending.pop_front() else { return Ok(receipts) };
        receipts.push((receipt.await?.sequence, Instant::now()));
        if !pace.pause.is_zero() {
            tokio::time::sleep(pace.pause).await;
        }
    }
}

impl Receipts {
    /// How many came each second from `start` on.
    pub fn rate(&self, start: Instant, length: Duration) -> f64 {
        let within = self.0.iter().flatten().filter(|(_, at)| (start..start + length).contains(at));
        within.count() as f64 / length.as_secs_f64()
    }

    /// The longest that any of the chosen partitions went without one.
    pub fn longest_pause_ms(&self, is_chosen: impl Fn(usize) -> bool) -> f64 {
        let chosen = self.0.iter().enumerate().filter(|(number, _)| is_chosen(*number));
        let pauses = chosen.flat_map(|(_, all)| all.windows(2).map(|pair| pair[1].1 - pair[0].1));
        pauses.max().unwrap_or_default().as_secs_f64() * 1000.0
    }

    /// Reads the topic, which has to hold each message once, in order, where its receipt said.
    pub fn audit(&self, target: &Target) -> Result<usize> {
        let mut expected = HashMap::new();
        for (partition, all) in (0..).zip(&self.0) {
            ensure!(
                all.iter().map(|receipt| receipt.0).eq(1..=all.len() as u64),
                "partition {partition} has a gap or a double"
            );
            expected.extend(
                (0u64..).zip(all).map(|(number, receipt)| ((partition, receipt.0), number)),
            );
        }
        let total = expected.len();
        with_client(target, async |client| {
            let mut consumer =
                client.consumer(&target.topic, "audit", ConsumerOptions::new()).await?;
            while !expected.is_empty() {
                let next = tokio::time::timeout(PATIENCE, consumer.next()).await;
                let delivery =
                    next.with_context(|| format!("{} messages are missing", expected.len()))??;
                let position = (delivery.partition(), delivery.sequence());
                let number = delivery.value().first_chunk().copied().map(u64::from_le_bytes);
                ensure!(expected.remove(&position) == number, "{position:?} is not what was sent");
                delivery.ack();
            }
            consumer.close().await?;
            Ok(total)
        })
    }
}

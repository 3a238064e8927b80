//! The same loads through the Rust client, on one thread, as an application would put them.

use anyhow::Result;
use mortarmq::client::{Client, ClientOptions, ConsumerOptions, Message};

use crate::Target;
use crate::drain::{Drain, backlog};
use crate::measure::{Latencies, Measurement, Stopwatch};
use crate::publish::Load;

/// The clock is read, and a latency sampled, once in this many messages.
const SAMPLE: u64 = 256;

pub fn with_client<T>(target: &Target, work: impl AsyncFnOnce(Client) -> Result<T>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        work(
            Client::connect_with(ClientOptions::new(&target.server).token(target.token.as_str()))
                .await?,
        )
        .await
    })
}

pub fn publish(target: &Target, load: &Load) -> Result<Measurement> {
    with_client(target, async |client| {
        let mut producers = Vec::new();
        for _ in 0..load.connections {
            producers.push(client.producer(&target.topic).await?);
        }
        let (value, watch) = (vec![7; load.size as usize], Stopwatch::start(&target.pids));
        let (mut sent, mut latencies, mut samples) =
            (0, Latencies::default(), std::collections::VecDeque::new());
        for producer in producers.iter().cycle() {
            let count = SAMPLE
                .min(load.window.into())
                .min(load.messages.map_or(u64::MAX, |messages| messages - sent));
            if load.is_over(sent, watch.ns()) {
                break;
            }
            let sent_ns = watch.ns();
            for _ in 1..count {
                producer.send(Message::new(&value)).await?;
            }
            samples.push_back((producer.send(Message::new(&value)).await?, sent_ns));
            sent += count;
            let is_full = samples.len() as u64 * count >= u64::from(load.window * load.connections);
            if let Some((receipt, sent_ns)) = samples.pop_front_if(|_| is_full) {
                receipt.await?;
                latencies.record(watch.ns() - sent_ns, count);
            }
        }
        for producer in &producers {
            producer.flush().await?;
        }
        Ok(watch.stop(sent, sent * u64::from(load.size), &latencies))
    })
}

pub fn drain(target: &Target, drain: &Drain) -> Result<Measurement> {
    with_client(target, async |client| {
        let watch = Stopwatch::start(&target.pids);
        let mut consumer = client
            .consumer(&target.topic, &drain.group, ConsumerOptions::new().window(drain.window))
            .await?;
        let (total, mut settled, mut value_bytes) = (backlog(target, &drain.group)?, 0, 0);
        while settled < total
            && (settled % SAMPLE != 0
                || drain.seconds.is_none_or(|seconds| (watch.ns() as f64) < seconds * 1e9))
        {
            let delivery = consumer.next().await?;
            (settled, value_bytes) = (settled + 1, value_bytes + delivery.value().len() as u64);
            delivery.ack();
        }
        consumer.close().await?;
        Ok(watch.stop(settled, value_bytes, &Latencies::default()))
    })
}

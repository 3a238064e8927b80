//! The workloads of a job queue: shared groups, and scheduled messages.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mortarmq::client::{self, ConsumerOptions, Message};
use mortarmq::protocol::{
    Ack, AckOptions, DeclareOptions, DeliveryRef, Frame, Request, Response, Start, Subscribe,
    SubscribeOptions,
};

use crate::broker::{Broker, Rig};
use crate::drain::{self, Drain, Reader};
use crate::link::{Link, PATIENCE, wait};
use crate::measure::{Measurement, Stopwatch};
use crate::publish::{self, Load};
use crate::report::Row;
use crate::{Target, crowd, host};

const MONTH_MS: u64 = 30 * 86_400_000;

/// Takes one job at a time, and is done with it once its ACK is answered.
struct Worker {
    subscribe: Option<Subscribe<'static>>,
    job: Option<DeliveryRef>,
}

impl crowd::Client for Worker {
    fn ask(&mut self, output: &mut Vec<u8>) {
        if let Some(subscribe) = self.subscribe.take() {
            Request::Subscribe(subscribe).encode(output);
        }
        if let Some(delivery) = self.job.take() {
            Ack { delivery, options: AckOptions::NONE }.encode(output);
        }
    }

    fn is_answered(&mut self, mut input: &[u8]) -> Result<bool> {
        let mut is_confirmed = false;
        while let Some(frame) = Frame::split(input, usize::MAX)? {
            match Response::decode(frame.op, frame.payload)? {
                Response::Msg(msg) => self.job = Some(msg.delivery),
                Response::Ok(_) => is_confirmed = true,
                other => anyhow::bail!("{other:?}"),
            }
            input = &input[frame.wire_bytes()..];
        }
        Ok(is_confirmed && self.job.is_some())
    }
}

/// Workers with a window of 1 and nothing to do for each job. The topic must have a backlog.
pub fn work(target: &Target, workers: usize, seconds: f64) -> Result<Measurement> {
    let topic_id = Link::open(target)?.declare(&target.topic, 0, DeclareOptions::NONE)?.topic_id;
    let (start, options) = (Start::Earliest, SubscribeOptions::NONE.stream(true).shared(true));
    let subscribe = Some(Subscribe {
        group: b"workers",
        topic_id,
        start,
        credit_count: 1,
        credit_bytes: 0,
        options,
    });
    let client = |_| Ok((Link::open(target)?.into_socket(), Worker { subscribe, job: None }));
    crowd::run((0..workers).map(client).collect::<Result<_>>()?, &target.pids, seconds)
}

/// Drains the topic's backlog with so many members of a shared group.
pub fn drain_shared(target: &Target, members: usize) -> Result<Measurement> {
    let drain = Drain { group: "shared".to_owned(), shared: true, ..Drain::new(16_384) };
    let (watch, open) =
        (Stopwatch::start(&target.pids), |_| Reader::open(target, &drain, Start::Earliest));
    let mut readers = (0..members).map(open).collect::<Result<Vec<_>>>()?;
    let total = drain::backlog(target, &drain.group)?;
    while readers.iter().map(|reader| reader.settled).sum::<u64>() < total {
        let turns = readers.iter_mut().map(|reader| reader.turn(&watch, None));
        if !turns.collect::<Result<Vec<_>>>()?.contains(&true) {
            wait(readers.iter().map(|reader| &reader.link), Duration::from_millis(100))?;
        }
        ensure!(watch.started.elapsed() < 4 * PATIENCE, "the drain does not end");
    }
    Ok(watch.stop(total, total * 100, &Default::default()))
}

/// How long 50 workers take for the short jobs of one partition, while three jobs take 40 s, and
/// the least time in which they could.
async fn mixed(server: &str) -> Result<(f64, f64)> {
    const SHORT: usize = 10_000;
    let client = client::Client::connect(server).await?;
    client.declare("mixed", 1).await?;
    let (done, mut finished) = tokio::sync::mpsc::unbounded_channel();
    for _ in 0..50 {
        let options = ConsumerOptions::new().shared(true).window(1);
        let (mut consumer, done) = (client.consumer("mixed", "g", options).await?, done.clone());
        tokio::spawn(async move {
            while let Ok(job) = consumer.next().await {
                let started = Instant::now();
                tokio::time::sleep(Duration::from_millis(if job.value().is_empty() {
                    10
                } else {
                    40_000
                }))
                .await;
                job.ack();
                _ = done.send(started.elapsed());
            }
        });
    }
    let (producer, started) = (client.producer("mixed").await?, Instant::now());
    for number in 0..SHORT + 3 {
        producer
            .send(Message::new(if number % 40 == 0 && number < 120 { "long" } else { "" }))
            .await?;
    }
    let mut work = Duration::ZERO;
    for _ in 0..SHORT {
        work += finished.recv().await.context("the workers have ended")?;
    }
    Ok((started.elapsed().as_secs_f64(), work.as_secs_f64() / 47.0))
}

pub fn mixed_jobs(rig: &Rig) -> Result<(f64, f64)> {
    let broker = Broker::start(rig, &[])?;
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(mixed(&broker.target.server))
}

/// What so many scheduled messages cost while they wait.
pub fn waiting(rig: &Rig, messages: u64) -> Result<Row> {
    let mut broker = Broker::start(rig, &[])?;
    let settled = |broker: &Broker| {
        std::thread::sleep(Duration::from_secs(3));
        let before = host::cpu_time(&broker.target.pids);
        std::thread::sleep(Duration::from_secs(2));
        let percent = (host::cpu_time(&broker.target.pids) - before).as_secs_f64() * 50.0;
        (host::memory_mib(broker.target.pids[0], "VmRSS").unwrap_or(0.0), percent)
    };
    let (empty_mib, empty_percent) = settled(&broker);
    let (due_ms, spread_ms) = (Some(3_600_000), MONTH_MS);
    let load =
        Load { messages: Some(messages), keys: true, due_ms, spread_ms, ..Load::new(100, 0.0) };
    let rate = publish::run(&broker.target, &load)?.rate;
    let started = Instant::now();
    broker.restart()?;
    let (restart_ms, (mib, percent)) = (started.elapsed().as_secs_f64() * 1e3, settled(&broker));
    let cancel = || {
        let (request, started) = (
            serde_json::json!({ "command": "scheduled cancel", "topic": "perf", "key": "k" }),
            Instant::now(),
        );
        Link::open(&broker.target)?.admin(&request).map(|_| started.elapsed().as_secs_f64() * 1e3)
    };
    Ok(vec![
        ("scheduled/s", rate),
        ("more RSS, MiB", mib - empty_mib),
        ("idle CPU %", percent),
        ("when empty", empty_percent),
        ("restart ms", restart_ms),
        ("first cancel ms", cancel()?),
        ("next cancel ms", cancel()?),
    ])
}

/// The rate at which a million messages that are due together join their partitions, and what one
/// publisher to another topic sees meanwhile, and before.
pub fn burst(rig: &Rig) -> Result<(f64, Measurement, Measurement)> {
    const COUNT: u64 = 1_000_000;
    let broker = Broker::start(rig, &[])?;
    let other = |seconds| crowd::publish(&broker.on_topic("other"), 1, seconds);
    let (before, mut link) = (other(0.5)?, Link::open(&broker.target)?);
    publish::run(
        &broker.target,
        &Load { messages: Some(COUNT), due_ms: Some(4000), ..Load::new(100, 0.0) },
    )?;
    let mut produced = || link.figure("topics", &[("name", "perf")], "produced");
    host::eventually(|| (produced()? > 0).then_some(()).context("nothing has come due"))?;
    let (started, first) = (Instant::now(), produced()?);
    std::thread::scope(|scope| {
        let during = scope.spawn(|| other(0.25));
        host::eventually(|| (produced()? == COUNT).then_some(()).context("some never came due"))?;
        let rate = (COUNT - first) as f64 / started.elapsed().as_secs_f64();
        Ok((rate, during.join().ok().context("the publisher panicked")??, before))
    })
}

//! What is measured, which is the same for every broker.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::side::Side;
use crate::crowd::{self, Client};
use crate::host;
use crate::kafka::admin::{Committer, find_coordinator};
use crate::kafka::pipeline;
use crate::kafka::wire::{Codec, Fetcher, Writer, batch, call, receive, send};
use crate::measure::{Latencies, Measurement};
use crate::peers::apache_kafka::Launcher;

const CONNECTIONS: usize = 6;
pub const PARTITIONS: u32 = 16;
/// A paced producer sends a batch this often.
const PACE: Duration = Duration::from_millis(1);
/// How many records of 1 KiB Kafka's own tools write and read.
const TOOL_RECORDS: u64 = 1_000_000;

/// What producers send.
#[derive(Clone, Copy)]
pub struct Shape {
    /// The size of a value.
    pub size: usize,
    /// In a batch.
    pub records: usize,
    /// In a request, each for another partition.
    pub batches: u32,
    pub partitions: u32,
}

#[derive(Clone, Copy)]
pub enum Workload {
    Produce(Shape),
    /// So many connections, each with one record in flight.
    Crowd(u32),
    /// The median wait of a lone producer.
    OneAtATime,
    /// So many groups, each with one commit in flight.
    Commit(u32),
    /// The p99 from a send to its read, at this rate and with so many readers.
    Deliver(usize, usize),
    /// One reader, once about so many MB have been written.
    ReadDisk(Shape, u64),
    ReadMemory(Shape, u64),
    /// Kafka's own tools, on so many partitions.
    ProducerTool(u32),
    ConsumerTool(u32),
}

pub struct Outcome {
    /// A rate a second, or a time in microseconds.
    pub figure: f64,
    /// The bytes that were read from the disk, for each that was fetched.
    pub disk_reads: Option<f64>,
}

impl Workload {
    pub fn is_time(self) -> bool {
        matches!(self, Self::OneAtATime | Self::Deliver(..))
    }

    pub fn writes(self) -> bool {
        !matches!(self, Self::ReadDisk(..) | Self::ReadMemory(..) | Self::ConsumerTool(_))
    }

    pub fn run(self, side: &Side, launcher: &Launcher, seconds: f64) -> Result<Outcome> {
        let partitions = match self {
            Self::Produce(shape) | Self::ReadDisk(shape, _) | Self::ReadMemory(shape, _) => {
                shape.partitions
            }
            Self::ProducerTool(partitions) | Self::ConsumerTool(partitions) => partitions,
            _ => PARTITIONS,
        };
        let mut disk_reads = None;
        let figure = side.with_topic(partitions, |topic| match self {
            Self::Produce(shape) => {
                let started = Instant::now();
                let goes_on = |_| started.elapsed().as_secs_f64() < seconds;
                Ok(shape.produce(side, topic, goes_on)? as f64 / started.elapsed().as_secs_f64())
            }
            Self::Crowd(count) => Ok(singly(side, topic, count, seconds)?.rate),
            Self::OneAtATime => {
                let latency = singly(side, topic, 1, seconds)?.latency;
                Ok(latency.context("no receipt has come")?.p50_us as f64)
            }
            Self::Commit(groups) => commit(side, topic, groups, seconds),
            Self::Deliver(rate, readers) => deliver(side, topic, rate, readers, seconds),
            Self::ReadDisk(shape, mb) | Self::ReadMemory(shape, mb) => {
                let records = shape.fill(side, topic, mb)?;
                if matches!(self, Self::ReadDisk(..)) {
                    side.empty_page_cache()?;
                }
                let before = host::read_bytes(side.pid())?;
                let (rate, fetched_bytes) = shape.read(side, topic, records)?;
                disk_reads = Some((host::read_bytes(side.pid())? - before) as f64 / fetched_bytes);
                Ok(rate)
            }
            Self::ProducerTool(_) => producer_tool(side, topic, launcher),
            Self::ConsumerTool(partitions) => {
                let shape = Shape { size: 1024, records: 15, batches: 1, partitions };
                shape.produce(side, topic, |records| records < TOOL_RECORDS)?;
                consumer_tool(side, topic, launcher)
            }
        })?;
        Ok(Outcome { figure, disk_reads })
    }
}

impl Shape {
    /// `goes_on` is given the number of records that have their receipts, which is also the result.
    fn produce(self, side: &Side, topic: &str, goes_on: impl Fn(u64) -> bool) -> Result<u64> {
        let batch = batch(self.records, self.size, Codec::None)?;
        let writer = || Writer::new(topic, 0..self.partitions, &batch).with_width(self.batches);
        let clients = (0..CONNECTIONS).map(|_| Ok((side.connect()?, writer())));
        let records = |requests| requests * self.records as u64 * u64::from(self.batches);
        pipeline::run(clients.collect::<Result<_>>()?, |requests| goes_on(records(requests)))
            .map(records)
    }

    fn fill(self, side: &Side, topic: &str, mb: u64) -> Result<u64> {
        let records =
            self.produce(side, topic, |done| done * (self.size as u64) < mb * 1_000_000)?;
        host::settle(side.pid());
        Ok(records)
    }

    /// Reads a topic's `records`. Returns their rate, and the size of their batches.
    fn read(self, side: &Side, topic: &str, records: u64) -> Result<(f64, f64)> {
        let (socket, mut fetcher) = (side.connect()?, Fetcher::new(topic, 0..self.partitions, 500));
        // It is written to now, so that the reader is not timed while it gets its memory.
        let mut buffer = vec![1; 64 << 20];
        let started = Instant::now();
        while fetcher.records() < records {
            let before = fetcher.records();
            call(&socket, &mut fetcher, &mut buffer)?;
            ensure!(fetcher.records() > before, "only {before} of {records} records were read");
        }
        let rate = records as f64 / started.elapsed().as_secs_f64();
        let batch_bytes = batch(self.records, self.size, Codec::None)?.len() as f64;
        Ok((rate, records as f64 / self.records as f64 * batch_bytes))
    }
}

fn singly(side: &Side, topic: &str, count: u32, seconds: f64) -> Result<Measurement> {
    let batch = batch(1, 200, Codec::None)?;
    let own = |number| number % PARTITIONS..number % PARTITIONS + 1;
    let clients = (0..count).map(|at| Ok((side.connect()?, Writer::new(topic, own(at), &batch))));
    crowd::run(clients.collect::<Result<_>>()?, &[], seconds)
}

fn commit(side: &Side, topic: &str, groups: u32, seconds: f64) -> Result<f64> {
    let client = |number| {
        let (socket, group) = (side.connect()?, format!("{topic}-{number}"));
        host::eventually(|| find_coordinator(&socket, &group))?;
        let (topic, partition) = (topic.to_owned(), number % PARTITIONS);
        let mut committer = Committer { topic, group, partition, offset: 0 };
        host::eventually(|| call(&socket, &mut committer, &mut Vec::new()))?;
        Ok((socket, committer))
    };
    Ok(crowd::run((0..groups).map(client).collect::<Result<_>>()?, &[], seconds)?.rate)
}

/// A reader of a paced producer, which works out from a batch's offset when that was due.
struct Follower<'a> {
    fetcher: Fetcher,
    /// In a batch.
    records: usize,
    started: Instant,
    latencies: &'a RefCell<Latencies>,
}

impl Client for Follower<'_> {
    fn ask(&mut self, output: &mut Vec<u8>) {
        self.fetcher.ask(output);
    }

    fn is_answered(&mut self, input: &[u8]) -> Result<bool> {
        let before = self.fetcher.offsets.clone();
        let is_answered = self.fetcher.is_answered(input)?;
        for (partition, (from, to)) in (0..).zip(before.into_iter().zip(&self.fetcher.offsets)) {
            for offset in (from..*to).step_by(self.records) {
                let round = offset as u32 / self.records as u32;
                let due = self.started + PACE * (round * PARTITIONS + partition);
                self.latencies.borrow_mut().record(due.elapsed().as_nanos() as u64, 1);
            }
        }
        Ok(is_answered)
    }
}

fn deliver(side: &Side, topic: &str, rate: usize, readers: usize, seconds: f64) -> Result<f64> {
    let (records, latencies) = (rate * PACE.as_millis() as usize / 1000, RefCell::default());
    let batch = batch(records, 1024, Codec::None)?;
    let (socket, started) = (side.connect()?, Instant::now() + Duration::from_millis(200));
    let follower = |_| {
        let fetcher = Fetcher::new(topic, 0..PARTITIONS, 500);
        Ok((side.connect()?, Follower { fetcher, records, started, latencies: &latencies }))
    };
    let followers = (0..readers).map(follower).collect::<Result<_>>()?;
    let mut writer = Writer::new(topic, 0..PARTITIONS, &batch).with_width(1);
    std::thread::scope(|scope| {
        let producer = scope.spawn(|| {
            let (count, mut buffer) = ((seconds / PACE.as_secs_f64()) as u32, Vec::new());
            for number in 0..count + pipeline::IN_FLIGHT as u32 {
                if number >= pipeline::IN_FLIGHT as u32 {
                    receive(&socket, &mut writer, &mut buffer)?;
                }
                if number < count {
                    std::thread::sleep((started + PACE * number).duration_since(Instant::now()));
                    send(&socket, &mut writer)?;
                }
            }
            anyhow::Ok(())
        });
        crowd::run(followers, &[], seconds + 0.3)?;
        producer.join().expect("it does not panic")
    })?;
    Ok(latencies.borrow().quantiles().context("nothing was read")?.p99_us as f64)
}

fn producer_tool(side: &Side, topic: &str, launcher: &Launcher) -> Result<f64> {
    let arguments = format!(
        "--bootstrap-server 127.0.0.1:{} --topic {topic} --num-records {TOOL_RECORDS} \
         --record-size 1024 --throughput -1",
        side.port
    );
    last_figure(&launcher.tool("ProducerPerformance", &arguments)?, 1)
}

/// Its rate from the moment at which it has joined its group.
fn consumer_tool(side: &Side, topic: &str, launcher: &Launcher) -> Result<f64> {
    let arguments = format!(
        "--bootstrap-server 127.0.0.1:{} --topic {topic} --num-records {TOOL_RECORDS}",
        side.port
    );
    last_figure(&launcher.tool("ConsumerPerformance", &arguments)?, 9)
}

/// The number that begins a column of a tool's last line.
fn last_figure(printed: &str, column: usize) -> Result<f64> {
    let cell = printed.lines().last().and_then(|line| line.split(',').nth(column));
    let figure = cell.and_then(|cell| cell.split_whitespace().next()?.parse().ok());
    figure.with_context(|| format!("the tool printed no rate: {printed}"))
}

//! Publishes idempotently, and checks that whatever was acknowledged is stored.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use mortarmq::protocol::{
    ANY_PARTITION, DeclareOptions, Publish, PublishOptions, Reply, Response, Start,
};

use crate::Target;
use crate::drain::{Drain, Reader};
use crate::link::{Link, PATIENCE, wait};
use crate::measure::{Latencies, Measurement, Stopwatch};

/// The most that is encoded for one write, and the most that one connection has unanswered.
const WRITE_BYTES: usize = 256 << 10;
const WINDOW_BYTES: usize = 8 << 20;
/// At a fixed rate, what falls due within this time shares a write.
const PACE: Duration = Duration::from_micros(50);

#[derive(Args, Clone, Debug)]
pub struct Load {
    /// Bytes in each value
    #[arg(long, default_value_t = 100)]
    #[arg(value_parser = clap::value_parser!(u32).range(..=16_776_192))]
    pub size: u32,
    /// Messages go to each in turn
    #[arg(long, default_value_t = 4)]
    pub partitions: u16,
    /// Give each message a random key, which then chooses its partition
    #[arg(long, conflicts_with = "client")]
    pub keys: bool,
    /// Draw those keys from only so many
    #[arg(long, requires = "keys", value_parser = clap::value_parser!(u64).range(1..))]
    pub key_count: Option<u64>,
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    pub connections: u32,
    /// The most unanswered messages of each connection
    #[arg(long, default_value_t = 16_384)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=16_384))]
    pub window: u32,
    #[arg(long, default_value_t = 5.0)]
    pub seconds: f64,
    /// Stop after this many messages, however long that takes
    #[arg(long)]
    pub messages: Option<u64>,
    /// Messages a second. Latency then counts from when each was due, not from when it was sent
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..))]
    pub rate: Option<u64>,
    /// Schedule the messages for so many milliseconds after the start
    #[arg(long, conflicts_with_all = ["client", "end_to_end"])]
    pub due_ms: Option<u64>,
    /// Spread those times at random over so many more
    #[arg(long, default_value_t = 0, requires = "due_ms")]
    pub spread_ms: u64,
    /// Consume too, and measure from publish to delivery
    #[arg(long)]
    pub end_to_end: bool,
    /// Go through the Rust client
    #[arg(long, conflicts_with_all = ["rate", "end_to_end"])]
    pub client: bool,
}

impl Load {
    pub fn new(size: u32, seconds: f64) -> Self {
        Self {
            size,
            partitions: 4,
            keys: false,
            key_count: None,
            connections: 2,
            window: 16_384,
            seconds,
            messages: None,
            rate: None,
            due_ms: None,
            spread_ms: 0,
            end_to_end: false,
            client: false,
        }
    }

    pub fn is_over(&self, sent: u64, now_ns: u64) -> bool {
        self.messages.map_or(now_ns as f64 >= self.seconds * 1e9, |messages| sent >= messages)
    }
}

struct Writer {
    link: Link,
    id: u64,
    keys: Option<fastrand::Rng>,
    sent: u64,
    answered: u64,
    /// For each write, its last seq and the time from which its latency counts.
    timestamps: VecDeque<(u64, u64)>,
}

impl Writer {
    fn send(&mut self, load: &Load, topic_id: u16, value: &mut [u8], count: u64, due_ns: u64) {
        if let Some(timestamp) = value.first_chunk_mut() {
            *timestamp = due_ns.to_le_bytes();
        }
        let (partition, producer_id) = (ANY_PARTITION, self.id);
        for producer_seq in self.sent + 1..=self.sent + count {
            let delay = |due_ms: u64| {
                due_ms.saturating_sub(due_ns / 1_000_000).max(1) + fastrand::u64(..=load.spread_ms)
            };
            let options = PublishOptions::NONE.delay_ms(load.due_ms.map_or(0, delay));
            let key = self
                .keys
                .as_mut()
                .map(|keys| keys.u64(..load.key_count.unwrap_or(u64::MAX)).to_le_bytes());
            let key = key.as_ref().map_or(&[][..], |key| key);
            Publish { topic_id, partition, producer_id, producer_seq, key, value, options }
                .encode(&mut self.link.output);
        }
        self.sent += count;
        self.timestamps.push_back((self.sent, due_ns));
    }

    fn receive(&mut self, watch: &Stopwatch<'_>, latencies: &mut Latencies) -> Result<bool> {
        if self.answered == self.sent || !self.link.read()? {
            return Ok(false);
        }
        let (mut answered, now_ns) = (self.answered, watch.ns());
        while let Some((response, _)) = self.link.next()? {
            ensure!(
                matches!(response, Response::Ok(Reply::Published(receipt)) if !receipt.options.deduplicated),
                "{response:?}"
            );
            answered += 1;
        }
        while let Some(&(last, due_ns)) =
            self.timestamps.front().filter(|_| self.answered < answered)
        {
            latencies.record(now_ns.saturating_sub(due_ns), last.min(answered) - self.answered);
            self.answered = last.min(answered);
            self.timestamps.pop_front_if(|_| last <= answered);
        }
        Ok(true)
    }
}

pub fn run(target: &Target, load: &Load) -> Result<Measurement> {
    let mut control = Link::open(target)?;
    let topic_id = control.declare(&target.topic, load.partitions, DeclareOptions::NONE)?.topic_id;
    let figure = |name| Link::open(target)?.figure("topics", &[("name", &target.topic)], name);
    let produced = || {
        // In this order, one that falls due in between is not missed.
        let scheduled = load.due_ms.map_or(Ok(0), |_| figure("scheduled"))?;
        figure("produced").map(|produced| scheduled + produced)
    };
    let before = produced()?;
    let measurement = if load.client {
        crate::via_client::publish(target, load)?
    } else {
        generate(target, load, topic_id)?
    };
    let stored = produced()? - before;
    ensure!(
        stored >= measurement.messages,
        "{} messages were acknowledged, but {stored} are stored",
        measurement.messages
    );
    Ok(measurement)
}

fn generate(target: &Target, load: &Load, topic_id: u16) -> Result<Measurement> {
    ensure!(
        !load.end_to_end || load.size >= 8,
        "--end-to-end needs 8 bytes of each value for the time"
    );
    let writer = |_| {
        Ok(Writer {
            link: Link::open(target)?,
            id: fastrand::u64(1..),
            keys: load.keys.then(fastrand::Rng::new),
            sent: 0,
            answered: 0,
            timestamps: VecDeque::new(),
        })
    };
    let mut writers = (0..load.connections).map(writer).collect::<Result<Vec<_>>>()?;
    let group = Drain { group: format!("perf-{}", fastrand::u32(..)), ..Drain::new(u16::MAX) };
    let mut reader =
        load.end_to_end.then(|| Reader::open(target, &group, Start::Latest)).transpose()?;
    let mut value: Vec<u8> =
        std::iter::repeat_with(|| fastrand::u8(..)).take(load.size as usize).collect();
    let frames_in = |bytes: usize| (bytes / (value.len() + 33)).max(1) as u64;
    let (window, per_write) =
        (frames_in(WINDOW_BYTES).min(load.window.into()), frames_in(WRITE_BYTES));
    let (mut latencies, mut end_to_end, watch) =
        (Latencies::default(), Latencies::default(), Stopwatch::start(&target.pids));
    let (mut sent, mut moved_ns) = (0, 0);
    loop {
        let now_ns = watch.ns();
        // At a fixed rate, everything that fell due in time is sent, however late.
        let due_ns = |sent: u64| {
            load.rate
                .map_or(now_ns, |rate| (u128::from(sent) * 1_000_000_000 / u128::from(rate)) as u64)
        };
        let due = load.rate.map_or(u64::MAX, |rate| {
            (u128::from(now_ns) * u128::from(rate) / 1_000_000_000) as u64 + 1
        });
        let (mut busy, before) = (false, sent);
        for writer in &mut writers {
            let room = (window - (writer.sent - writer.answered)).min(per_write);
            let count = room.min(due.min(load.messages.unwrap_or(u64::MAX)) - sent);
            if count > 0 && writer.link.is_flushed() && !load.is_over(sent, due_ns(sent)) {
                writer.send(load, topic_id, &mut value, count, due_ns(sent));
                (sent, busy) = (sent + count, busy || (count == per_write && room > 1));
            }
            writer.link.write()?;
            busy |= window > 1 && writer.receive(&watch, &mut latencies)?;
        }
        // At a fixed rate the first takes all that is due, so each must be first in turn.
        writers.rotate_left(usize::from(sent > before && load.rate.is_some()));
        if let Some(reader) = &mut reader {
            busy |= reader.turn(&watch, Some(&mut end_to_end))?;
        }
        let answered: u64 = writers.iter().map(|writer| writer.answered).sum();
        if load.is_over(sent, due_ns(sent))
            && answered == sent
            && reader.as_ref().is_none_or(|reader| reader.settled >= sent)
        {
            break;
        }
        if !busy {
            let pause = load.rate.map_or(Duration::from_millis(100), |_| {
                Duration::from_nanos(due_ns(sent).saturating_sub(now_ns)).max(PACE)
            });
            wait(
                writers
                    .iter()
                    .map(|writer| &writer.link)
                    .chain(reader.as_ref().map(|reader| &reader.link)),
                pause,
            )?;
        }
        for writer in writers.iter_mut().filter(|_| window == 1) {
            busy |= writer.receive(&watch, &mut latencies)?;
        }
        moved_ns = if busy || answered == sent && reader.is_none() { now_ns } else { moved_ns };
        ensure!(Duration::from_nanos(now_ns - moved_ns) < PATIENCE, "the broker stopped answering");
    }
    let measurement = watch.stop(sent, sent * u64::from(load.size), &latencies);
    if reader.take().is_some() {
        Link::open(target)?.admin(&serde_json::json!({
            "command": "groups delete",
            "topic": target.topic,
            "group": group.group,
        }))?;
    }
    Ok(Measurement { end_to_end: end_to_end.quantiles(), ..measurement })
}

/// Bisects between nothing and the highest rate at any latency.
pub fn capacity(target: &Target, load: &Load, p99_us: u64) -> Result<Measurement> {
    let (mut low, mut high, mut best) =
        (0, run(target, &Load { rate: None, ..load.clone() })?.rate as u64, None);
    for _ in 0..6 {
        let rate = u64::midpoint(low, high).max(1);
        let measurement = run(target, &Load { rate: Some(rate), ..load.clone() })?;
        match measurement.end_to_end.or(measurement.latency) {
            Some(latency) if latency.p99_us <= p99_us => (low, best) = (rate, Some(measurement)),
            _ => high = rate,
        }
    }
    best.ok_or_else(|| {
        anyhow::anyhow!("even {high} messages a second miss that p99; raise --p99-us")
    })
}

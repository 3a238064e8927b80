//! The workloads of the Kafka listener.

pub mod admin;
pub mod pipeline;
pub mod wire;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use mortarmq::protocol::DeclareOptions;

pub use self::wire::Codec;
use self::wire::{Fetcher, Writer, batch, call, connect, receive, send};
use crate::broker::{Broker, Rig};
use crate::link::Link;
use crate::measure::Measurement;
use crate::{crowd, host};

/// As many as fill Java's default batch of 16 KiB.
const RECORDS: usize = 150;
const SIZE: usize = 100;
const CROWD: u32 = 1000;

/// A broker with a Kafka listener, and its one topic.
pub struct Kafka {
    pub broker: Arc<Broker>,
    port: u16,
}

impl Kafka {
    pub fn start(rig: &Rig, partitions: u16) -> Result<Self> {
        let port = host::free_ports(1)?[0];
        let broker = Broker::start(rig, &[&format!("listen_kafka=127.0.0.1:{port}")])?;
        Self::on(Arc::new(broker), port, partitions)
    }

    pub fn on(broker: Arc<Broker>, port: u16, partitions: u16) -> Result<Self> {
        Link::open(&broker.target)?.declare(
            &broker.target.topic,
            partitions,
            DeclareOptions::NONE,
        )?;
        Ok(Self { broker, port })
    }

    fn topic(&self) -> &str {
        &self.broker.target.topic
    }

    fn crowd<C: crowd::Client>(
        &self,
        count: u32,
        client: impl Fn(u32) -> C,
        seconds: f64,
    ) -> Result<Measurement> {
        let clients = (0..count).map(|number| Ok((connect(self.port)?, client(number))));
        crowd::run(clients.collect::<Result<_>>()?, &self.broker.target.pids, seconds)
    }

    /// Records a second, from 64 producers that each fill a batch for all 4 partitions.
    pub fn produce(&self, codec: Codec, seconds: f64) -> Result<f64> {
        let batch = batch(RECORDS, SIZE, codec)?;
        let requests = self.crowd(64, |_| Writer::new(self.topic(), 0..4, &batch), seconds)?;
        Ok(requests.rate * 4.0 * RECORDS as f64)
    }

    /// Each connection has one record in flight.
    pub fn produce_singly(&self, seconds: f64) -> Result<Measurement> {
        let batch = batch(1, SIZE, Codec::None)?;
        self.crowd(
            CROWD,
            |number| Writer::new(self.topic(), number % 4..number % 4 + 1, &batch),
            seconds,
        )
    }

    /// Records a second for one consumer, from the start until `wait_ms` brings no more.
    pub fn fetch(&self, wait_ms: u32) -> Result<f64> {
        let (socket, mut fetcher) =
            (connect(self.port)?, Fetcher::new(self.topic(), 0..4, wait_ms));
        let (mut buffer, started, mut seconds) = (Vec::new(), Instant::now(), 0.0);
        loop {
            let before = fetcher.records();
            call(&socket, &mut fetcher, &mut buffer)?;
            if fetcher.records() == before {
                return Ok(before as f64 / seconds);
            }
            seconds = started.elapsed().as_secs_f64();
        }
    }

    /// Produces ten times a second, and fetches each record back. Returns their number.
    pub fn flow(&self, seconds: f64) -> Result<u64> {
        let (socket, started, mut buffer) = (connect(self.port)?, Instant::now(), Vec::new());
        let mut writer = Writer::new(self.topic(), 0..4, &batch(RECORDS, SIZE, Codec::Lz4)?);
        let (mut fetcher, mut produced) = (Fetcher::new(self.topic(), 0..4, 0), 0);
        while started.elapsed().as_secs_f64() < seconds {
            call(&socket, &mut writer, &mut buffer)?;
            produced += 4 * RECORDS as u64;
            call(&socket, &mut fetcher, &mut buffer)?;
            ensure!(fetcher.records() == produced, "a fetch lacks records that have their receipt");
            std::thread::sleep(Duration::from_millis(100));
        }
        Ok(produced)
    }

    /// Consumers that each wait on a partition of their own, for the 500 ms that clients default
    /// to.
    pub fn wait(&self, seconds: f64) -> Result<Measurement> {
        self.crowd(CROWD, |number| Fetcher::new(self.topic(), number..number + 1, 500), seconds)
    }

    /// The median time from a producer's receipt until the one of those consumers has the record.
    pub fn wake_us(&self) -> Result<f64> {
        let (producer, batch, mut buffer) =
            (connect(self.port)?, batch(1, SIZE, Codec::None)?, Vec::new());
        let waiting = (0..CROWD).map(|number| {
            let (socket, mut fetcher) =
                (connect(self.port)?, Fetcher::new(self.topic(), number..number + 1, 60_000));
            send(&socket, &mut fetcher).map(|()| (number, socket, fetcher))
        });
        let mut times_us = Vec::new();
        for (number, socket, mut fetcher) in waiting.collect::<Result<Vec<_>>>()? {
            let mut writer = Writer::new(self.topic(), number..number + 1, &batch);
            call(&producer, &mut writer, &mut buffer)?;
            let stored = Instant::now();
            receive(&socket, &mut fetcher, &mut buffer)?;
            times_us.push(stored.elapsed().as_secs_f64() * 1e6);
        }
        times_us.sort_by(f64::total_cmp);
        Ok(times_us[times_us.len() / 2])
    }
}

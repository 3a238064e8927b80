//! Default producers that send at a fixed rate, and time each receipt.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{ChildStdin, ChildStdout, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use mortarmq::client::{Client, Message, Producer};
use tokio::task::JoinSet;

use super::cluster::{Cluster, PARTITIONS, TOPIC};
use crate::host::Process;

/// How long the load runs before an event, and after it, so that its late effects count too.
const MARGIN: Duration = Duration::from_secs(1);
/// The JVM compiles its hot paths meanwhile.
const JAVA_WARM_UP: Duration = Duration::from_secs(5);

pub trait SteadyProducer {
    /// The longest time from a send to its receipt during an event. A failed send is an error.
    fn longest_wait_ms(&mut self, event: impl FnOnce() -> Result<()> + Send) -> Result<f64>;
}

pub struct JavaProducer {
    _process: Process,
    input: ChildStdin,
    output: BufReader<ChildStdout>,
}

impl JavaProducer {
    pub fn start(launcher: &Path, cluster: &Cluster, rate: u32) -> Result<Self> {
        let source = cluster.dir.path().join("SteadyProducer.java");
        std::fs::write(&source, include_str!("SteadyProducer.java"))?;
        let mut command = Command::new(launcher);
        command.arg("java").arg(source).args([&cluster.kafka.join(","), TOPIC]);
        command.args([PARTITIONS.to_string(), rate.to_string()]);
        let (process, input, output) = Process::piped(&mut command)?;
        let mut producer = Self { _process: process, input, output: BufReader::new(output) };
        producer.take_longest_ms()?;
        std::thread::sleep(JAVA_WARM_UP);
        Ok(producer)
    }

    /// Since the last call. It first waits for the receipts that are due.
    fn take_longest_ms(&mut self) -> Result<f64> {
        let mut line = String::new();
        writeln!(self.input).and_then(|()| self.output.read_line(&mut line))?;
        line.trim().parse().context("Java's producer has failed")
    }
}

impl SteadyProducer for JavaProducer {
    fn longest_wait_ms(&mut self, event: impl FnOnce() -> Result<()> + Send) -> Result<f64> {
        std::thread::sleep(MARGIN);
        self.take_longest_ms()?;
        event()?;
        std::thread::sleep(MARGIN);
        self.take_longest_ms()
    }
}

pub struct RustProducer {
    pub servers: String,
    pub rate: u32,
    /// With none, the keys go round them all.
    pub partition: Option<u16>,
}

impl RustProducer {
    /// Sends until `is_over`, and returns the longest wait.
    async fn send(&self, producer: &Producer, is_over: impl Fn() -> bool) -> Result<Duration> {
        let mut ticks = tokio::time::interval(Duration::from_secs(1) / self.rate);
        let mut waits = JoinSet::new();
        for key in (0..=u8::MAX).cycle().take_while(|_| !is_over()) {
            ticks.tick().await;
            let (key, sent) = ([key], Instant::now());
            let message = Message::new(&[7; 100]);
            let message = self.partition.map_or(message.key(&key), |at| message.partition(at));
            let receipt = producer.send(message).await?;
            waits.spawn(async move { receipt.await.map(|_| sent.elapsed()) });
        }
        let waits = waits.join_all().await.into_iter().collect::<Result<Vec<_>, _>>()?;
        waits.into_iter().max().context("nothing was sent")
    }
}

impl SteadyProducer for RustProducer {
    fn longest_wait_ms(&mut self, event: impl FnOnce() -> Result<()> + Send) -> Result<f64> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (_client, producer) = runtime.block_on(async {
            let client = Client::connect(&self.servers).await?;
            client.declare(TOPIC, PARTITIONS).await?;
            let (producer, started) = (client.producer(TOPIC).await?, Instant::now());
            self.send(&producer, || started.elapsed() > MARGIN).await?;
            anyhow::Ok((client, producer))
        })?;
        std::thread::scope(|scope| {
            let event = scope.spawn(|| event().map(|()| std::thread::sleep(MARGIN)));
            let longest = runtime.block_on(self.send(&producer, || event.is_finished()));
            event.join().expect("an event does not panic")?;
            Ok(longest?.as_secs_f64() * 1000.0)
        })
    }
}

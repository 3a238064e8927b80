//! The longest wait for a receipt under a steady load, while something happens to one of three
//! nodes.

mod cluster;
mod producers;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use nix::sys::signal::Signal;
use serde_json::json;

use self::cluster::{Cluster, NODES};
use self::producers::{JavaProducer, RustProducer, SteadyProducer};
use crate::broker::Rig;
use crate::measure::median;
use crate::peers::apache_kafka::Launcher;
use crate::{host, report};

/// A backup that ends sooner than this has not waited for the frozen node.
const STALLED_MIN: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct Restarts {
    #[command(flatten)]
    rig: Rig,
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    runs: u16,
    /// Messages of 100 bytes a second
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    rate: u32,
    /// Only these parts; by default, all
    #[arg(long, value_delimiter = ',')]
    only: Vec<Part>,
    #[command(flatten)]
    launcher: Launcher,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// Java's default producer on MortarMQ
    Java,
    /// Java's default producer on Apache Kafka
    Kafka,
    /// The Rust client
    Rust,
    /// The Rust client, on a shard that a stalled backup has no need to hold up
    Backup,
}

/// An event, and its longest wait in each run.
type Waits = (&'static str, Vec<f64>);

impl Restarts {
    pub fn run(&self, json: bool) -> Result<String> {
        let mut rows = Vec::new();
        for part in if self.only.is_empty() { Part::value_variants() } else { &self.only } {
            let (broker, client) = match part {
                Part::Java => ("MortarMQ", "Java"),
                Part::Kafka => ("Apache Kafka", "Java"),
                Part::Rust | Part::Backup => ("MortarMQ", "Rust"),
            };
            eprintln!("{broker}, {client}");
            rows.extend(self.measure(*part)?.into_iter().map(|waits| (broker, client, waits)));
        }
        let median_ms = |runs: &[f64]| median(runs.to_vec());
        if json {
            let objects = rows.iter().map(|(broker, client, (event, runs))| {
                json!({ "broker": broker, "client": client, "event": event,
                        "median_ms": median_ms(runs), "runs_ms": runs })
            });
            return Ok(format!("{}\n", objects.collect::<serde_json::Value>()));
        }
        let cells = rows.iter().map(|(broker, client, (event, runs))| {
            let worst_ms = runs.iter().copied().fold(0.0, f64::max);
            let figures = [median_ms(runs), worst_ms].map(|ms| format!("{ms:.0}"));
            [broker, client, event]
                .map(|name| name.to_string())
                .into_iter()
                .chain(figures)
                .collect()
        });
        let header = ["broker", "client", "event", "longest wait, median ms", "worst run ms"];
        Ok(report::table(&header, &cells.collect::<Vec<_>>()))
    }

    fn measure(&self, part: Part) -> Result<Vec<Waits>> {
        let mut cluster = match part {
            Part::Kafka => Cluster::apache_kafka(&self.rig, &self.launcher)?,
            Part::Java | Part::Rust | Part::Backup => Cluster::mortarmq(&self.rig)?,
        };
        match part {
            Part::Java | Part::Kafka => {
                let mut producer = JavaProducer::start(&self.launcher.script, &cluster, self.rate)?;
                self.restart_and_kill(&mut cluster, &mut producer)
            }
            Part::Rust => {
                let servers = cluster.native.join(",");
                let mut producer = RustProducer { servers, rate: self.rate, partition: None };
                self.restart_and_kill(&mut cluster, &mut producer)
            }
            Part::Backup => self.stall_backups(&mut cluster),
        }
    }

    fn restart_and_kill(
        &self,
        cluster: &mut Cluster,
        producer: &mut impl SteadyProducer,
    ) -> Result<Vec<Waits>> {
        let (mut calm, mut rolling, mut killed) = (Vec::new(), Vec::new(), Vec::new());
        for run in 0..usize::from(self.runs) {
            cluster.wait()?;
            calm.push(producer.longest_wait_ms(|| Ok(()))?);
            rolling.push(producer.longest_wait_ms(|| {
                (0..NODES).try_for_each(|node| {
                    cluster.nodes[node].end(Signal::SIGTERM)?;
                    cluster.start(node)
                })
            })?);
            let victim = run % NODES;
            killed.push(producer.longest_wait_ms(|| cluster.nodes[victim].end(Signal::SIGKILL))?);
            cluster.start(victim)?;
        }
        Ok(vec![("nothing", calm), ("a rolling restart", rolling), ("kill -9 of a leader", killed)])
    }

    /// A frozen node's shards answer nothing until they have new leaders. The bystander's shard is
    /// led by the catalog's leader, and has a majority without that node.
    fn stall_backups(&self, cluster: &mut Cluster) -> Result<Vec<Waits>> {
        let (mut alone, mut with_backup) = (Vec::new(), Vec::new());
        for _ in 0..self.runs {
            for (waits, takes_backup) in [(&mut alone, false), (&mut with_backup, true)] {
                let (leader, partition) = cluster.catalog_leader_and_its_partition()?;
                let (slow, to) = (&cluster.nodes[(leader + 1) % NODES], self.rig.scratch()?);
                let mut backup = std::process::Command::new(self.rig.binary()?);
                backup.args(["--server", &cluster.native[leader], "backup", "create"]);
                backup.arg(to.path());
                let (servers, partition) = (cluster.native[leader].clone(), Some(partition));
                let mut producer = RustProducer { servers, rate: self.rate, partition };
                waits.push(producer.longest_wait_ms(|| {
                    slow.signal(Signal::SIGSTOP)?;
                    if takes_backup {
                        let started = Instant::now();
                        host::output(&mut backup).context("the backup failed")?;
                        ensure!(started.elapsed() > STALLED_MIN, "the backup was not held up");
                    }
                    Ok(())
                })?);
                slow.signal(Signal::SIGCONT)?;
                cluster.wait()?;
            }
        }
        Ok(vec![("another node freezes", alone), ("a backup waits for that node", with_backup)])
    }
}

//! How throughput grows with the nodes when each one's outgoing link is the limit.

mod load;
mod network;
mod nodes;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Args;

use self::load::{Pace, Receipts, VALUE_BYTES};
use self::nodes::Nodes;
use crate::broker::Rig;
use crate::measure::median;
use crate::publish::{self, Load};
use crate::report::{self, Row};
use crate::{host, plot};

/// The shards, and each topic's partitions. It divides among 3, 6 and 9 leaders.
const SHARDS: u16 = 18;
const TOPIC: &str = "perf";
/// Unanswered messages of each partition, for each leader. They fill a link for a tenth of a
/// second.
const WINDOW: usize = 32;
const IDLE_SHARDS: u16 = 64;

#[derive(Args)]
pub struct Spread {
    /// Each node gets one of --broker-cpus, in turn
    #[command(flatten)]
    rig: Rig,
    /// What may leave each node, in Mbit/s
    #[arg(long, default_value_t = 100)]
    mbit: u32,
    /// The length of one measurement
    #[arg(long, default_value_t = 2)]
    seconds: u64,
    /// A rate is the median of so many
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// Where the plot goes
    #[arg(long, default_value = "bench-results")]
    out: PathBuf,
}

impl Spread {
    pub fn run(&self, json: bool) -> Result<String> {
        network::enter()?;
        let nodes = &mut Nodes::found(&self.rig, SHARDS)?;
        let mut rates = vec![self.saturate(nodes, 1)?];
        nodes.cli("cluster configure --replicas 3 --leaders spread")?;
        nodes.settle()?;
        rates.push(self.saturate(nodes, 3)?);
        let forwarding = [self.forward(nodes)?];
        let kills = (1..=3).map(|id| self.kill(nodes, id)).collect::<Result<Vec<_>>>()?;
        let growth = [self.grow(nodes)?];
        rates.push(self.saturate(nodes, 6)?);
        nodes.grow(9, self.mbit)?;
        rates.push(self.saturate(nodes, 9)?);
        let idle = [self.idle(nodes)?];
        std::fs::create_dir_all(&self.out)?;
        let plotted: Vec<_> = rates.iter().map(|row| row[..2].to_vec()).collect();
        plot::columns(&self.out.join("spread.svg"), &plotted)?;
        Ok([&rates[..], &forwarding, &kills, &growth, &idle]
            .map(|rows| report::rows(rows, json))
            .join("\n"))
    }

    /// Publishes to a new topic over limited links, and audits it over free ones.
    fn audited<T>(
        &self,
        nodes: &mut Nodes,
        pace: Pace,
        meanwhile: impl FnOnce(&mut Nodes) -> Result<T>,
    ) -> Result<(Receipts, T)> {
        nodes.cli(&format!("topics create {TOPIC} --partitions {SHARDS}"))?;
        nodes.limit(Some(self.mbit))?;
        let target = nodes.target(TOPIC, 3);
        let (receipts, outcome) = load::during(&target, SHARDS, pace, || meanwhile(nodes))?;
        nodes.limit(None)?;
        nodes.settle()?;
        eprintln!("audited {} messages on {} nodes", receipts.audit(&target)?, nodes.len());
        nodes.cli(&format!("topics delete {TOPIC} --yes"))?;
        Ok((receipts, outcome))
    }

    fn saturate(&self, nodes: &mut Nodes, leaders: usize) -> Result<Row> {
        let (pace, length) = (
            Pace { window: WINDOW * leaders, pause: Duration::ZERO },
            Duration::from_secs(self.seconds),
        );
        let (receipts, (start, cores)) = self.audited(nodes, pace, |nodes| {
            Ok((Instant::now(), cores_used(nodes, length * self.runs).iter().sum()))
        })?;
        let rate =
            median((0..self.runs).map(|run| receipts.rate(start + length * run, length)).collect());
        Ok(vec![
            ("leaders", leaders as f64),
            ("msgs/s", rate),
            ("nodes", nodes.len() as f64),
            ("cores busy", cores),
        ])
    }

    /// A client that knows no routes, as the first release's, and sends everything to one node.
    fn forward(&self, nodes: &Nodes) -> Result<Row> {
        let load = Load {
            partitions: SHARDS,
            window: 1024,
            ..Load::new(VALUE_BYTES as u32, self.seconds as f64)
        };
        let measure = |mbit, client| {
            nodes.limit(mbit)?;
            let run = |_| {
                Ok(publish::run(&nodes.target(TOPIC, 1), &Load { client, ..load.clone() })?.rate)
            };
            Ok::<_, anyhow::Error>(median((0..self.runs).map(run).collect::<Result<_>>()?))
        };
        let row = vec![
            ("through one node", measure(Some(self.mbit), false)?),
            ("routed", measure(Some(self.mbit), true)?),
            ("through one, no limit", measure(None, false)?),
            ("routed, no limit", measure(None, true)?),
        ];
        nodes.cli(&format!("topics delete {TOPIC} --yes")).map(|_| row)
    }

    fn kill(&self, nodes: &mut Nodes, id: usize) -> Result<Row> {
        let pace = Pace { window: 1, pause: Duration::from_millis(5) };
        let (receipts, led) = self.audited(nodes, pace, |nodes| {
            let led = nodes.led_by(id, TOPIC)?;
            nodes.kill(id);
            std::thread::sleep(Duration::from_secs(2));
            nodes.start(id).and_then(|()| nodes.settle()).map(|()| led)
        })?;
        Ok(vec![
            ("killed node", id as f64),
            ("longest pause of its shards, ms", receipts.longest_pause_ms(|number| led[number])),
            ("of the others, ms", receipts.longest_pause_ms(|number| !led[number])),
        ])
    }

    fn grow(&self, nodes: &mut Nodes) -> Result<Row> {
        let pace = Pace { window: 8, pause: Duration::from_millis(3) };
        let (receipts, (start, length)) = self.audited(nodes, pace, |nodes| {
            std::thread::sleep(Duration::from_secs(5));
            let start = Instant::now();
            nodes.grow(6, self.mbit).map(|()| (start, start.elapsed()))
        })?;
        nodes.check_shares()?;
        Ok(vec![
            ("seconds from 3 nodes to 6", length.as_secs_f64()),
            ("msgs/s meanwhile", receipts.rate(start, length)),
            ("longest pause, ms", receipts.longest_pause_ms(|_| true)),
        ])
    }

    fn idle(&self, nodes: &Nodes) -> Result<Row> {
        nodes.cli(&format!("cluster configure --shards {IDLE_SHARDS}"))?;
        nodes.settle()?;
        nodes.check_shares()?;
        // The new shards first write their spare segments.
        std::thread::sleep(Duration::from_secs(15));
        let percents: Vec<_> =
            cores_used(nodes, Duration::from_secs(5)).iter().map(|cores| cores * 100.0).collect();
        Ok(vec![
            ("idle shards", IDLE_SHARDS.into()),
            ("% of a core, busiest node", percents.iter().copied().fold(0.0, f64::max)),
            ("median node", median(percents)),
        ])
    }
}

/// Waits, and says how much of a core each node has used meanwhile.
fn cores_used(nodes: &Nodes, length: Duration) -> Vec<f64> {
    let pids = nodes.target(TOPIC, 1).pids;
    let times = || pids.iter().map(|pid| host::cpu_time(&[*pid]));
    let before: Vec<_> = times().collect();
    std::thread::sleep(length);
    times()
        .zip(before)
        .map(|(after, before)| after.saturating_sub(before).div_duration_f64(length))
        .collect()
}

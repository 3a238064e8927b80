//! Every workload in turn, several times over, with the peers in the same rounds.

mod kafka;
mod sqs;
mod steps;
mod table;

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};

use self::steps::STEPS;
use crate::broker::{Broker, Rig};
use crate::measure::Measurement;
use crate::peers::nats;
use crate::publish::{self, Load};
use crate::{Variable, host, plot};

#[derive(Args, Clone)]
pub struct Suite {
    #[command(flatten)]
    rig: Rig,
    /// Another build of the broker, to run beside it
    #[arg(long)]
    baseline: Option<PathBuf>,
    /// The CPU of the load
    #[arg(long, default_value_t = 1)]
    load_cpu: usize,
    /// Each figure is the median of this many
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u64).range(1..))]
    runs: u64,
    /// The length of one measurement
    #[arg(long, default_value_t = 2.0)]
    seconds: f64,
    /// Run only these steps, each with its peers
    #[arg(long, value_delimiter = ',', value_parser = STEPS.map(|(name, _)| name))]
    only: Vec<String>,
    /// Where the results go
    #[arg(long, default_value = "bench-results")]
    out: PathBuf,
}

/// Each figure's value in each run.
#[derive(Default)]
pub struct Figures(pub BTreeMap<String, Vec<f64>>);

impl Figures {
    fn add(&mut self, name: &str, value: f64) {
        self.0.entry(name.to_owned()).or_default().push(value);
    }

    fn add_run(&mut self, name: &str, measurement: &Measurement) {
        let latency = measurement.end_to_end.or(measurement.latency);
        let parts = [
            ("rate", Some(measurement.rate)),
            ("mb_per_s", Some(measurement.mb_per_s)),
            ("p50_us", latency.map(|latency| latency.p50_us as f64)),
            ("p99_us", latency.map(|latency| latency.p99_us as f64)),
            ("receipt_p99_us", measurement.latency.map(|latency| latency.p99_us as f64)),
            (
                "cpu_percent",
                measurement.broker_cpu_ns_per_message.map(|ns| ns * measurement.rate / 1e7),
            ),
            ("cpu_ns", measurement.broker_cpu_ns_per_message),
            ("rss_mib", measurement.broker_peak_rss_mib),
            ("generator_busy", Some(measurement.generator_busy)),
        ];
        for (part, value) in parts {
            if let Some(value) = value {
                self.add(&format!("{name}.{part}"), value);
            }
        }
    }

    pub fn median(&self, name: &str) -> Option<f64> {
        let mut values = self.0.get(name)?.clone();
        values.sort_by(f64::total_cmp);
        Some(f64::midpoint(values[(values.len() - 1) / 2], values[values.len() / 2]))
    }
}

pub const SWEEPS: [(Variable, &str, [u32; 4]); 4] = [
    (Variable::Size, "size", [16, 256, 4096, 65_536]),
    (Variable::Partitions, "partitions", [1, 16, 256, 4096]),
    (Variable::Connections, "connections", [1, 4, 32, 256]),
    (Variable::Shards, "shards", [1, 2, 4, 8]),
];

impl Suite {
    pub fn run(&self) -> Result<String> {
        host::pin(self.load_cpu)?;
        let steps: Vec<_> = STEPS
            .iter()
            .filter(|(name, _)| {
                let name = name.trim_end_matches("-peers");
                self.only.is_empty() || self.only.iter().any(|only| only == name)
            })
            .collect();
        let bar = ProgressBar::new(self.runs * steps.len() as u64)
            .with_style(ProgressStyle::with_template("{wide_bar} {pos}/{len} {msg}")?);
        let (mut figures, mut before) = (Figures::default(), Figures::default());
        let baseline =
            Self { rig: Rig { binary: self.baseline.clone(), ..self.rig.clone() }, ..self.clone() };
        for (run, (name, step)) in
            (1..=self.runs).flat_map(|run| steps.iter().map(move |step| (run, step)))
        {
            bar.set_message(*name);
            if bar.is_hidden() {
                eprintln!("run {run} of {}: {name}", self.runs);
            }
            step(self, &mut figures).with_context(|| format!("in step {name}"))?;
            // What an older build cannot do is left out of its column.
            if self.baseline.is_some()
                && !name.ends_with("peers")
                && !["spaced", "jobs"].contains(name)
                && let Err(error) = step(&baseline, &mut before)
            {
                bar.suspend(|| eprintln!("the baseline failed step {name}: {error:#}"));
            }
            bar.inc(1);
        }
        bar.finish_and_clear();
        std::fs::create_dir_all(&self.out)?;
        let nats = nats::version().map_or(String::new(), |version| {
            format!(
                "NATS {version} JetStream ({})",
                if nats::syncs(&version) { "sync always" } else { "acknowledges before it syncs" }
            )
        });
        let table = table::render(&figures, &before, &nats);
        figures
            .0
            .extend(before.0.into_iter().map(|(name, runs)| (format!("baseline.{name}"), runs)));
        std::fs::write(self.out.join("results.json"), serde_json::to_string_pretty(&figures.0)?)?;
        std::fs::write(self.out.join("results.md"), &table)?;
        plot::draw(&self.out, &figures, &nats)?;
        Ok(table)
    }
}

pub fn sweep_point(rig: &Rig, load: &Load, variable: Variable, value: u32) -> Result<Measurement> {
    let (mut rig, mut load, mut settings) = (rig.clone(), load.clone(), Vec::new());
    match variable {
        Variable::Size => load.size = value,
        Variable::Partitions => load.partitions = value.try_into()?,
        Variable::Connections => load.connections = value,
        Variable::Cores => {
            rig.broker_cpus = rig
                .broker_cpus
                .get(..value as usize)
                .context("--broker-cpus lists too few")?
                .to_vec()
        }
        Variable::Shards => settings.push(format!("shards={value}")),
    }
    let broker = Broker::start(&rig, &settings.iter().map(String::as_str).collect::<Vec<_>>())?;
    publish::run(&broker.target, &load)
}

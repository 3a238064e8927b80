//! Every workload in turn, several times over, with the peers in the same rounds.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};

use crate::broker::{Broker, Rig};
use crate::drain::{
    Drain, {self},
};
use crate::measure::Measurement;
use crate::peers::redis::Redis;
use crate::peers::{fio, nats};
use crate::publish::{
    Load, {self},
};
use crate::{Variable, host, plot, report};

#[derive(Args)]
pub struct Suite {
    #[command(flatten)]
    rig: Rig,
    /// The CPU of the load
    #[arg(long, default_value_t = 1)]
    load_cpu: usize,
    /// Each figure is the median of this many
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u64).range(1..))]
    runs: u64,
    /// The length of one measurement
    #[arg(long, default_value_t = 2.0)]
    seconds: f64,
    /// Run only these steps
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
            ("cpu_ns", measurement.broker_cpu_ns_per_message),
            ("rss_mib", measurement.broker_peak_rss_mib),
            ("generator_busy", Some(measurement.generator_busy)),
        ];
        for (part, value) in parts {
            value.into_iter().for_each(|value| self.add(&format!("{name}.{part}"), value));
        }
    }

    pub fn median(&self, name: &str) -> Option<f64> {
        let mut values = self.0.get(name)?.clone();
        values.sort_by(f64::total_cmp);
        Some(f64::midpoint(values[(values.len() - 1) / 2], values[values.len() / 2]))
    }
}

type Step = fn(&Suite, &mut Figures) -> Result<()>;

const STEPS: [(&str, Step); 10] = [
    ("peers", Suite::peers),
    ("small", Suite::small),
    ("large", Suite::large),
    ("single", Suite::single),
    ("delivery", Suite::delivery),
    ("client", Suite::client),
    ("cluster", Suite::cluster),
    ("cores", Suite::cores),
    ("idle", Suite::idle),
    ("sweeps", Suite::sweeps),
];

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
            .filter(|(name, _)| self.only.is_empty() || self.only.iter().any(|only| only == name))
            .collect();
        let bar = ProgressBar::new(self.runs * steps.len() as u64)
            .with_style(ProgressStyle::with_template("{wide_bar} {pos}/{len} {msg}")?);
        let mut figures = Figures::default();
        for (run, (name, step)) in
            (1..=self.runs).flat_map(|run| steps.iter().map(move |step| (run, step)))
        {
            bar.set_message(*name);
            if bar.is_hidden() {
                eprintln!("run {run} of {}: {name}", self.runs);
            }
            step(self, &mut figures).with_context(|| format!("in step {name}"))?;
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
        let table = report::targets(&figures, &nats);
        std::fs::write(self.out.join("results.json"), serde_json::to_string_pretty(&figures.0)?)?;
        std::fs::write(self.out.join("results.md"), &table)?;
        plot::draw(&self.out, &figures, &nats)?;
        Ok(table)
    }

    fn load(&self, size: u32) -> Load {
        Load::new(size, self.seconds)
    }

    fn publish(&self, name: &str, load: &Load, figures: &mut Figures) -> Result<Broker> {
        let broker = Broker::start(&self.rig, &[])?;
        figures.add_run(name, &publish::run(&broker.target, load)?);
        Ok(broker)
    }

    fn peers(&self, figures: &mut Figures) -> Result<()> {
        let redis = Redis::start(&self.rig)?;
        figures.add(
            "redis.publish",
            redis.publish(100, 32, 250, (self.seconds * 400_000.0) as u64)?.0,
        );
        figures.add("redis.drain", redis.drain()?);
        drop(redis);
        figures.add("nats.publish", nats::publish(&self.rig, 100, self.seconds)?);
        Ok(())
    }

    fn small(&self, figures: &mut Figures) -> Result<()> {
        let broker = self.publish("publish", &self.load(100), figures)?;
        figures.add_run("drain", &drain::run(&broker.target, &Drain::new(16_384))?);
        let each = Drain {
            group: "each".to_owned(),
            ack_each: true,
            seconds: Some(self.seconds),
            ..Drain::new(0)
        };
        figures.add_run("drain_each", &drain::run(&broker.target, &each)?);
        drop(broker);
        self.publish("scattered", &Load { partitions: 1000, ..self.load(100) }, figures).map(drop)
    }

    fn large(&self, figures: &mut Figures) -> Result<()> {
        self.publish("publish_1k", &self.load(1024), figures)?;
        figures.add("fio.mb_per_s", fio::mb_per_s(&self.rig, self.seconds)?);
        self.publish("publish_64k", &self.load(65_536), figures).map(drop)
    }

    fn single(&self, figures: &mut Figures) -> Result<()> {
        let messages = (self.seconds * 4000.0) as u64;
        let (_, p50_us, p99_us) = Redis::start(&self.rig)?.publish(100, 1, 1, messages)?;
        figures.add("redis.p50_us", p50_us);
        figures.add("redis.p99_us", p99_us);
        self.publish(
            "single",
            &Load { connections: 1, window: 1, messages: Some(messages), ..self.load(100) },
            figures,
        )
        .map(drop)
    }

    /// Capacity here is that of publishing and delivering together.
    fn delivery(&self, figures: &mut Figures) -> Result<()> {
        let (p50_us, p999_us) = fio::latency_64k_us(&self.rig, self.seconds)?;
        figures.add("fio.64k_us", p50_us);
        figures.add("fio.64k_p999_us", p999_us);
        let (broker, load) =
            (Broker::start(&self.rig, &[])?, Load { end_to_end: true, ..self.load(100) });
        publish::run(
            &broker.on_topic("old"),
            &Load { seconds: 2.0 * self.seconds, ..self.load(100) },
        )?;
        let capacity = publish::run(&broker.target, &load)?;
        figures.add_run("delivery_capacity", &capacity);
        let half = Load { rate: Some(capacity.rate as u64 / 2), ..load };
        figures.add_run("delivery", &publish::run(&broker.target, &half)?);
        std::thread::scope(|scope| {
            let old = scope.spawn(|| {
                drain::run(
                    &broker.on_topic("old"),
                    &Drain { seconds: Some(self.seconds), ..Drain::new(0) },
                )
            });
            figures.add_run("delivery_disturbed", &publish::run(&broker.target, &half)?);
            figures.add_run(
                "delivery_backlog",
                &old.join().ok().context("the backlog's reader panicked")??,
            );
            Ok(())
        })
    }

    fn client(&self, figures: &mut Figures) -> Result<()> {
        let broker =
            self.publish("client_publish", &Load { client: true, ..self.load(100) }, figures)?;
        figures.add_run(
            "client_drain",
            &drain::run(&broker.target, &Drain { client: true, ..Drain::new(16_384) })?,
        );
        Ok(())
    }

    /// The first node leads, on the servers' CPUs. The followers share the load's.
    fn three_nodes(&self) -> Result<Broker> {
        Broker::cluster(
            &self.rig,
            &[self.rig.broker_cpus.clone(), vec![self.load_cpu], vec![self.load_cpu]],
            &[],
        )
    }

    fn cluster(&self, figures: &mut Figures) -> Result<()> {
        figures.add_run("cluster", &publish::run(&self.three_nodes()?.target, &self.load(100))?);
        Ok(())
    }

    /// One shard on two executors, and one connection. The kernel chooses which executor accepts
    /// it, so this tries until it has seen both, and tells them apart by the second one's CPU time.
    fn cores(&self, figures: &mut Figures) -> Result<()> {
        let rig =
            Rig { broker_cpus: vec![self.rig.broker_cpus[0], self.load_cpu], ..self.rig.clone() };
        let (broker, load) = (
            Broker::start(&rig, &["shards=1"])?,
            Load { connections: 1, ..Load::new(100, self.seconds / 2.0) },
        );
        let (pid, thread) = (broker.target.pids[0], format!("mortarmq-{}", self.load_cpu));
        let (mut unseen, mut others) = (vec!["same_core", "other_core"], Vec::new());
        for _ in 0..12 {
            let before = host::thread_time(pid, &thread)?;
            let measurement = publish::run(&broker.target, &load)?;
            let crossed = (host::thread_time(pid, &thread)? - before).as_secs_f64()
                > 0.03 * measurement.seconds;
            let seen = unseen.extract_if(.., |name| (*name == "other_core") == crossed);
            seen.for_each(|name| figures.add_run(name, &measurement));
            if unseen.is_empty() {
                break;
            }
            others.push(crate::link::Link::open(&broker.target)?);
        }
        Ok(())
    }

    fn idle(&self, figures: &mut Figures) -> Result<()> {
        let brokers =
            [("idle.one", Broker::start(&self.rig, &[])?), ("idle.three", self.three_nodes()?)];
        let (before, started) = (
            brokers.each_ref().map(|(_, broker)| host::cpu_time(&broker.target.pids)),
            Instant::now(),
        );
        std::thread::sleep(Duration::from_secs_f64(self.seconds));
        for ((name, broker), before) in brokers.iter().zip(before) {
            figures.add(
                name,
                100.0
                    * (host::cpu_time(&broker.target.pids) - before)
                        .div_duration_f64(started.elapsed()),
            );
        }
        Ok(())
    }

    fn sweeps(&self, figures: &mut Figures) -> Result<()> {
        for (variable, name, values) in SWEEPS {
            let load = Load { partitions: 8, ..Load::new(100, self.seconds / 2.0) };
            for value in values {
                figures.add_run(
                    &format!("sweep.{name}.{value}"),
                    &sweep_point(&self.rig, &load, variable, value)?,
                );
            }
        }
        Ok(())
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

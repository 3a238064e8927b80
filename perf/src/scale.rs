//! Throughput and p99 against the number of pinned cores.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;

use crate::broker::{Broker, Rig};
use crate::publish::{self, Load};
use crate::report::Row;
use crate::{Target, host, plot};

#[derive(Args)]
pub struct Scale {
    /// Without --broker-cpus, the broker gets the first half of the CPUs. The load gets the rest
    #[command(flatten)]
    rig: Rig,
    #[arg(long, default_value_t = 100)]
    size: u32,
    /// The length of one measurement
    #[arg(long, default_value_t = 3.0)]
    seconds: f64,
    /// Where the plot goes
    #[arg(long, default_value = "bench-results")]
    out: PathBuf,
}

impl Scale {
    pub fn run(&self) -> Result<Vec<Row>> {
        let mut load_cpus = host::allowed_cpus()?;
        let broker_cpus = match self.rig.broker_cpus[..] {
            [0] => load_cpus[..load_cpus.len() / 2].to_vec(),
            _ => self.rig.broker_cpus.clone(),
        };
        load_cpus.retain(|cpu| !broker_cpus.contains(cpu));
        ensure!(!load_cpus.is_empty() && !broker_cpus.is_empty(), "leave a CPU for the load");
        let doubled = (0..).map(|power| 1 << power).take_while(|count| *count < broker_cpus.len());
        let mut rows = Vec::new();
        for cores in doubled.chain([broker_cpus.len()]) {
            let rig = Rig { broker_cpus: broker_cpus[..cores].to_vec(), ..self.rig.clone() };
            let broker = Broker::start(&rig, &[])?;
            let cpus = &load_cpus[..cores.min(load_cpus.len())];
            let load = Load { partitions: 4 * cores as u16, ..Load::new(self.size, self.seconds) };
            let (rate, _) = together(&broker.target, &load, cpus)?;
            let half = Load { rate: Some((rate as u64 / 2 / cpus.len() as u64).max(1)), ..load };
            let (_, p99_us) = together(&broker.target, &half, cpus)?;
            rows.push(vec![("cores", cores as f64), ("msgs/s", rate), ("p99 us at half", p99_us)]);
        }
        std::fs::create_dir_all(&self.out)?;
        plot::columns(&self.out.join("cores.svg"), &rows)?;
        Ok(rows)
    }
}

/// A generator on each CPU. Returns their total rate, and the worst p99.
fn together(target: &Target, load: &Load, cpus: &[usize]) -> Result<(f64, f64)> {
    std::thread::scope(|scope| {
        let start =
            |&cpu| scope.spawn(move || host::pin(cpu).and_then(|()| publish::run(target, load)));
        let threads: Vec<_> = cpus.iter().map(start).collect();
        threads.into_iter().try_fold((0.0, 0.0), |(rate, p99_us), thread| {
            let measured = thread.join().ok().context("a generator panicked")??;
            let own_p99_us = measured.latency.map_or(0.0, |latency| latency.p99_us as f64);
            Ok((rate + measured.rate, own_p99_us.max(p99_us)))
        })
    })
}

//! What compaction leaves on the disk, and what it costs in writes, memory and others' latency.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde_json::json;

use crate::broker::{Broker, Rig};
use crate::host;
use crate::link::Link;
use crate::measure::median;
use crate::publish::{self, Load};
use crate::report::Row;

/// It has settled once so many of the foreground's runs in a row have read no more than the scrub
/// does.
const QUIET_RUNS: usize = 5;
const QUIET_BYTES: u64 = 24 << 20;
const PATIENCE: Duration = Duration::from_secs(900);
const KEY_BYTES: f64 = 8.0;
const MIB: f64 = (1 << 20) as f64;

#[derive(Args)]
pub struct Compaction {
    #[command(flatten)]
    rig: Rig,
    /// How much to publish
    #[arg(long, default_value_t = 20)]
    gib: u64,
    /// Each message gets one of so many keys, at random
    #[arg(long, default_value_t = 1_000_000, value_parser = clap::value_parser!(u64).range(1..))]
    keys: u64,
    /// Bytes in each value
    #[arg(long, default_value_t = 1024, value_parser = clap::value_parser!(u32).range(1..))]
    size: u32,
}

/// `read_bytes` or `write_bytes` of a process.
fn moved(pid: u32, field: &str) -> Result<u64> {
    let text = std::fs::read_to_string(format!("/proc/{pid}/io"))?;
    let value = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(": "));
    Ok(value.context("the kernel does not count a process's I/O")?.parse()?)
}

impl Compaction {
    pub fn run(&self) -> Result<Row> {
        let broker = Broker::start(&self.rig, &[])?;
        let (pid, messages) = (broker.target.pids[0], (self.gib << 30) / u64::from(self.size));
        let foreground = || {
            let load = Load { rate: Some(1000), ..Load::new(100, 2.0) };
            let measured = publish::run(&broker.on_topic("foreground"), &load)?;
            Ok::<_, anyhow::Error>(measured.latency.context("nothing was published")?.p99_us as f64)
        };
        let mut link = Link::open(&broker.target)?;
        link.admin(&json!({ "command": "topics create", "topic": "perf", "partitions": 4 }))?;
        link.admin(&json!({ "command": "topics configure", "topic": "perf", "compact": true }))?;
        let before = moved(pid, "write_bytes")?;
        let mut alone = (0..3).map(|_| foreground()).collect::<Result<Vec<_>>>()?;
        let (start, each_run) =
            (moved(pid, "write_bytes")?, (moved(pid, "write_bytes")? - before) / 3);

        let load = Load {
            keys: true,
            key_count: Some(self.keys),
            messages: Some(messages),
            ..Load::new(self.size, 0.0)
        };
        let (rate, ended) = (publish::run(&broker.target, &load)?.rate, Instant::now());
        let (mut meanwhile, mut quiet, mut seconds, mut runs) = (Vec::new(), Vec::new(), 0.0, 0);
        while quiet.len() < QUIET_RUNS {
            ensure!(ended.elapsed() < PATIENCE, "compaction does not end");
            let (read, p99_us) = (moved(pid, "read_bytes")?, foreground()?);
            runs += 1;
            if moved(pid, "read_bytes")? - read < QUIET_BYTES {
                quiet.push(p99_us);
            } else {
                meanwhile.push(p99_us);
                (quiet, seconds) = (Vec::new(), ended.elapsed().as_secs_f64());
            }
        }
        alone.append(&mut quiet);
        // As many keys as random draws can be expected to hit.
        let keys = self.keys as f64 * (1.0 - (-(messages as f64) / self.keys as f64).exp());
        let (live, published) =
            [keys, messages as f64].map(|count| count * (f64::from(self.size) + KEY_BYTES)).into();
        let held =
            Link::open(&broker.target)?.figure("topics", &[("name", "perf")], "disk_bytes")?;
        let files =
            host::output(std::process::Command::new("du").arg("-sB1").arg(broker.dir.path()))?;
        let files: f64 = files.split_whitespace().next().unwrap_or_default().parse()?;
        let written = (moved(pid, "write_bytes")? - start).saturating_sub(runs * each_run);
        Ok(vec![
            ("msgs/s", rate),
            ("settled after s", seconds),
            ("live MiB", live / MIB),
            ("topic MiB", held as f64 / MIB),
            ("data_dir MiB", files / MIB),
            ("peak RSS MiB", host::memory_mib(pid, "VmHWM").context("the broker is gone")?),
            ("written per byte", written as f64 / published),
            ("p99 us alone", median(alone)),
            ("p99 us meanwhile", median(meanwhile)),
        ])
    }
}

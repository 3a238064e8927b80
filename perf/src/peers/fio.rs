//! The disk's own limit: io_uring, `O_DIRECT` and `O_DSYNC`, to a fresh file.

use anyhow::{Context, Result};
use serde_json::Value;

use crate::broker::Rig;
use crate::host;

fn write(rig: &Rig, block: &str, depth: u32, seconds: f64) -> Result<Value> {
    let dir = rig.scratch()?;
    let mut command = host::pinned(&rig.broker_cpus, "fio");
    command.args("--name=limit --ioengine=io_uring --direct=1 --sync=dsync --rw=write --size=2G --output-format=json".split(' '));
    command.args([
        format!("--bs={block}"),
        format!("--iodepth={depth}"),
        format!("--runtime={}ms", (seconds * 1000.0) as u64),
    ]);
    let report: Value =
        serde_json::from_str(&host::output(command.arg("--directory").arg(dir.path()))?)?;
    Ok(report["jobs"][0]["write"].clone())
}

/// The better of two depths: as many writes in flight as a shard has at most, and far more.
pub fn mb_per_s(rig: &Rig, seconds: f64) -> Result<f64> {
    let at = |depth| {
        write(rig, "1M", depth, seconds)?["bw_bytes"].as_f64().context("fio gave no bandwidth")
    };
    Ok(at(4)?.max(at(16)?) / 1e6)
}

/// The p50, and the p99.9. A stall is one write in thousands, but delays every message behind it.
pub fn latency_64k_us(rig: &Rig, seconds: f64) -> Result<(f64, f64)> {
    let percentiles = &write(rig, "64k", 1, seconds)?["clat_ns"]["percentile"];
    let us = |name: &str| {
        percentiles[name].as_f64().map(|ns| ns / 1000.0).context("fio gave no latency")
    };
    Ok((us("50.000000")?, us("99.900000")?))
}

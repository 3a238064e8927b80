//! The disk's own limit: io_uring, `O_DIRECT` and `O_DSYNC`, to a fresh file.

use anyhow::{Context, Result};
use serde_json::Value;

use crate::broker::Rig;
use crate::host;

fn write(rig: &Rig, block: &str, depth: u32, seconds: f64) -> Result<Value> {
    let dir = rig.scratch()?;
    let mut command = host::pinned(&rig.broker_cpus, "fio");
    command.args("--name=limit --ioengine=io_uring --direct=1 --sync=dsync --rw=write --size=4G --output-format=json".split(' '));
    command.args([
        format!("--bs={block}"),
        format!("--iodepth={depth}"),
        format!("--runtime={}ms", (seconds * 1000.0) as u64),
    ]);
    let report: Value =
        serde_json::from_str(&host::output(command.arg("--directory").arg(dir.path()))?)?;
    Ok(report["jobs"][0]["write"].clone())
}

/// With as many writes in flight as a shard has at most.
pub fn mb_per_s(rig: &Rig, seconds: f64) -> Result<f64> {
    Ok(write(rig, "1M", 4, seconds)?["bw_bytes"].as_f64().context("fio gave no bandwidth")? / 1e6)
}

pub fn median_64k_us(rig: &Rig) -> Result<f64> {
    Ok(write(rig, "64k", 1, 1.0)?["clat_ns"]["percentile"]["50.000000"]
        .as_f64()
        .context("fio gave no latency")?
        / 1000.0)
}

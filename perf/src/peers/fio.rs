//! The disk's own limit: synced direct writes over a file that has been written before.

use anyhow::{Context, Result};
use serde_json::Value;
use tempfile::TempDir;

use crate::broker::Rig;
use crate::host;

pub struct Fio<'a> {
    rig: &'a Rig,
    dir: TempDir,
    size: &'static str,
}

impl<'a> Fio<'a> {
    /// Writes the file once, so that no measurement pays for allocating it.
    pub fn new(rig: &'a Rig, size: &'static str) -> Result<Self> {
        let fio = Self { rig, dir: rig.scratch()?, size };
        fio.write("--ioengine=io_uring --bs=1M --iodepth=8 --end_fsync=1")?;
        Ok(fio)
    }

    fn write(&self, options: &str) -> Result<Value> {
        self.run("write", options)
    }

    fn run(&self, direction: &str, options: &str) -> Result<Value> {
        let mut command = host::pinned(&self.rig.broker_cpus, "fio");
        command.args("--name=limit --direct=1 --output-format=json".split(' '));
        command.args(options.split(' ')).args([
            "--rw",
            direction,
            "--size",
            self.size,
            "--directory",
        ]);
        let report: Value = serde_json::from_str(&host::output(command.arg(self.dir.path()))?)?;
        Ok(report["jobs"][0][direction].clone())
    }

    fn timed(&self, options: &str, seconds: f64) -> Result<Value> {
        let ms = (seconds * 1000.0) as u64;
        self.write(&format!("{options} --sync=dsync --time_based --runtime={ms}ms"))
    }

    /// At the best of three depths.
    pub fn mb_per_s(&self, seconds: f64) -> Result<f64> {
        [2, 8, 32].into_iter().try_fold(0.0, |best, depth| {
            let options = format!("--ioengine=io_uring --bs=1M --iodepth={depth}");
            let bytes = self.timed(&options, seconds / 2.0)?["bw_bytes"].as_f64();
            Ok(f64::max(best, bytes.context("fio gave no bandwidth")? / 1e6))
        })
    }

    /// Of the whole file, once.
    pub fn read_mb_per_s(&self) -> Result<f64> {
        let bytes =
            self.run("read", "--ioengine=io_uring --bs=1M --iodepth=8")?["bw_bytes"].as_f64();
        Ok(bytes.context("fio gave no bandwidth")? / 1e6)
    }

    /// Of synced writes to a new file, while another is read from the same disk. That is what a
    /// copy can reach.
    pub fn copy_mb_per_s(&self) -> Result<f64> {
        let mut command = host::pinned(&self.rig.broker_cpus, "fio");
        command.args(
            "--output-format=json --direct=1 --ioengine=io_uring --bs=1M --iodepth=8".split(' '),
        );
        command.args(["--size", self.size, "--directory"]).arg(self.dir.path());
        command.args(
            "--name=limit --rw=read --name=copy --rw=write --sync=dsync --fallocate=none"
                .split(' '),
        );
        let report: Value = serde_json::from_str(&host::output(&mut command)?)?;
        Ok(report["jobs"][1]["write"]["bw_bytes"].as_f64().context("fio gave no bandwidth")? / 1e6)
    }

    /// The p99 and p99.9 of one write at a time, at the pace that so many 100-byte messages a
    /// second need.
    pub fn tail_us(&self, rate: u64, seconds: f64) -> Result<[f64; 2]> {
        let block = (rate * 103 / 2000).next_multiple_of(4096);
        let options = format!("--ioengine=psync --bs={block} --rate={}", rate * 103);
        let percentiles = &self.timed(&options, seconds)?["clat_ns"]["percentile"];
        let us =
            |name| percentiles[name].as_f64().map(|ns| ns / 1000.0).context("fio gave no latency");
        Ok([us("99.000000")?, us("99.900000")?])
    }
}

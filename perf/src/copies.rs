//! How fast a node's data is copied, to a new member or to a backup, and what that costs its
//! clients.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Args;

use crate::Target;
use crate::broker::{Rig, serve};
use crate::host::{self, Process};
use crate::link::Link;
use crate::peers::fio::Fio;
use crate::publish::{self, Load};
use crate::report::Row;

#[derive(Args)]
pub struct Copies {
    #[command(flatten)]
    rig: Rig,
    /// The backlog of 1 KiB messages
    #[arg(long, default_value_t = 2)]
    gib: u64,
    #[arg(long, default_value_t = 4)]
    partitions: u16,
    /// The CPUs of the new member, and of the backup's command
    #[arg(long, value_delimiter = ',', default_value = "1")]
    other_cpus: Vec<usize>,
    #[arg(long, default_value_t = 3)]
    runs: u64,
}

/// A node that takes peers.
struct Node {
    process: Process,
    target: Target,
    peer: String,
}

impl Copies {
    fn start(&self, dir: &Path, id: u64, join: Option<&Node>) -> Result<Node> {
        let ports = host::free_ports(2)?;
        let [server, peer] = [ports[0], ports[1]].map(|port| format!("127.0.0.1:{port}"));
        let settings = [
            format!("node_id={id}"),
            format!("data_dir={}", dir.display()),
            format!("listen_client={server}"),
            format!("listen_peer={peer}"),
            format!("join={:?}", Vec::from_iter(join.map(|first| &first.peer))),
            "peer_secret=benchmark".to_owned(),
        ];
        let cpus = if join.is_some() { &self.other_cpus } else { &self.rig.broker_cpus };
        let process = Process::spawn(&mut serve(
            &self.rig.binary()?,
            cpus,
            settings.iter().map(String::as_str),
        ))?;
        let target =
            Target { server, token: String::new(), topic: "perf".to_owned(), pids: Vec::new() };
        host::eventually(|| Link::open(&target))?;
        Ok(Node { process, target, peer })
    }

    fn cli(&self, node: &Node, words: &str) -> Result<Command> {
        let mut command = host::pinned(&self.other_cpus, self.rig.binary()?);
        command.args(["--server", &node.target.server]).args(words.split(' '));
        Ok(command)
    }

    fn fill(&self, dir: &Path) -> Result<Node> {
        let node = self.start(dir, 1, None)?;
        host::output(&mut self.cli(&node, "cluster wait")?)?;
        publish::run(
            &node.target,
            &Load {
                messages: Some(self.gib << 20),
                partitions: self.partitions,
                ..Load::new(1024, 0.0)
            },
        )?;
        Ok(node)
    }

    fn mb_per_s(&self, seconds: f64) -> f64 {
        (self.gib << 30) as f64 / 1e6 / seconds
    }

    /// Runs a command to its end. Returns how long it took, and the last peak of its memory that
    /// was seen.
    fn watch(mut command: Command) -> Result<(f64, f64)> {
        let (started, mut child, mut peak) =
            (Instant::now(), command.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?, 0.0);
        loop {
            peak = host::memory_mib(child.id(), "VmHWM").unwrap_or(peak);
            if let Some(status) = child.try_wait()? {
                ensure!(status.success(), "{command:?} failed");
                return Ok((started.elapsed().as_secs_f64(), peak));
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    fn back_up(&self, node: &Node, to: &Path) -> Result<(f64, f64)> {
        let mut command = self.cli(node, "backup create")?;
        command.arg(to);
        Self::watch(command)
    }

    pub fn backup(&self) -> Result<Vec<Row>> {
        let dir = self.rig.scratch()?;
        let node = self.fill(&dir.path().join("data"))?;
        let run = |_| {
            let fio = Fio::new(&self.rig, "1G")?;
            let (read, copy, to) =
                (fio.read_mb_per_s()?, fio.copy_mb_per_s()?, self.rig.scratch()?);
            let (seconds, rss_mib) = self.back_up(&node, to.path())?;
            publish::run(
                &node.target,
                &Load {
                    messages: Some(10_000),
                    partitions: self.partitions,
                    ..Load::new(1024, 0.0)
                },
            )?;
            Ok(vec![
                ("backup_mb_s", self.mb_per_s(seconds)),
                ("fio_read_mb_s", read),
                ("fio_copy_mb_s", copy),
                ("command_rss_mib", rss_mib),
                (
                    "broker_rss_mib",
                    host::memory_mib(node.process.pid(), "VmHWM").context("the broker is gone")?,
                ),
                ("ms_for_10_mb_more", self.back_up(&node, to.path())?.0 * 1000.0),
            ])
        };
        (0..self.runs).map(run).collect()
    }

    pub fn catch_up(&self) -> Result<Vec<Row>> {
        let dir = self.rig.scratch()?;
        let node = self.fill(dir.path())?;
        let run = |run: u64| {
            let fio = Fio::new(&self.rig, "1G")?;
            let (write, copy) = (fio.mb_per_s(1.0)?, fio.copy_mb_per_s()?);
            let (seconds, _) = self
                .join(&node, 2 * run + 2, || host::output(&mut self.cli(&node, "cluster wait")?))?;
            Ok(vec![
                ("catch_up_mb_s", self.mb_per_s(seconds)),
                ("fio_write_mb_s", write),
                ("fio_copy_mb_s", copy),
                ("p99_us", Self::p99_us(&node)?),
                ("p99_meanwhile_us", self.join(&node, 2 * run + 3, || Self::p99_us(&node))?.1),
            ])
        };
        (0..self.runs).map(run).collect()
    }

    /// Adds a member, times what is done `meanwhile`, and removes the member again.
    fn join<T>(
        &self,
        first: &Node,
        id: u64,
        meanwhile: impl FnOnce() -> Result<T>,
    ) -> Result<(f64, T)> {
        let dir = self.rig.scratch()?;
        let (new, started) = (self.start(dir.path(), id, Some(first))?, Instant::now());
        host::output(&mut self.cli(
            first,
            &format!("cluster add {id} --peer {} --client {}", new.peer, new.target.server),
        )?)?;
        let outcome = meanwhile().map(|result| (started.elapsed().as_secs_f64(), result));
        host::output(&mut self.cli(first, &format!("cluster remove {id}"))?)?;
        outcome
    }

    fn p99_us(node: &Node) -> Result<f64> {
        let target = Target { topic: "foreground".to_owned(), ..node.target.clone() };
        let measured = publish::run(&target, &Load { rate: Some(2000), ..Load::new(100, 4.0) })?;
        Ok(measured.latency.context("nothing was published")?.p99_us as f64)
    }
}

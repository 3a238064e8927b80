//! Starts brokers of the benchmark's own, on loopback and pinned.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde_json::json;
use tempfile::TempDir;

use crate::Target;
use crate::host::{self, Process};
use crate::link::Link;

/// Where servers run.
#[derive(Args, Clone, Debug)]
pub struct Rig {
    /// The broker; by default, the one beside this program
    #[arg(long)]
    pub binary: Option<PathBuf>,
    /// A directory on the disk to measure
    #[arg(long, default_value = ".")]
    pub dir: PathBuf,
    /// The CPUs of every server
    #[arg(long, value_delimiter = ',', default_value = "0")]
    pub broker_cpus: Vec<usize>,
}

impl Rig {
    pub fn binary(&self) -> Result<PathBuf> {
        let beside = || std::env::current_exe().map(|exe| exe.with_file_name("mortarmq"));
        let binary = self.binary.clone().map_or_else(beside, Ok)?;
        ensure!(binary.exists(), "{} is not there; build it, or give --binary", binary.display());
        Ok(binary)
    }

    /// It first lets the file system finish with the last run's files, which would slow the next.
    pub fn scratch(&self) -> Result<TempDir> {
        nix::unistd::sync();
        tempfile::Builder::new()
            .prefix("bench-")
            .tempdir_in(&self.dir)
            .with_context(|| format!("cannot write in {}", self.dir.display()))
    }
}

pub fn serve<'a>(
    binary: &Path,
    cpus: &[usize],
    settings: impl Iterator<Item = &'a str>,
) -> std::process::Command {
    let (mut command, usual) =
        (host::pinned(cpus, binary), ["listen_admin=127.0.0.1:0", "log_level=error"]);
    command
        .arg("serve")
        .args(usual.into_iter().chain(settings).flat_map(|setting| ["--set", setting]));
    command
}

/// The command of a node on each set of CPUs, and the nodes' client ports.
pub fn cluster_commands(
    rig: &Rig,
    dir: &Path,
    cpus: &[Vec<usize>],
    settings: &[&str],
) -> Result<(Vec<std::process::Command>, Vec<u16>)> {
    let (binary, mut ports) = (rig.binary()?, host::free_ports(2 * cpus.len())?);
    let peer_ports = ports.split_off(cpus.len());
    let peer = |at: usize| {
        format!(
            "{{node_id={},peer='127.0.0.1:{}',client='127.0.0.1:{}'}}",
            at + 1,
            peer_ports[at],
            ports[at]
        )
    };
    let peers: Vec<_> = (0..cpus.len()).filter(|_| cpus.len() > 1).map(peer).collect();
    let command = |(at, cpus): (usize, &Vec<usize>)| {
        let fixed = [
            format!("node_id={}", at + 1),
            format!("data_dir={}", dir.join(at.to_string()).display()),
            format!("listen_client=127.0.0.1:{}", ports[at]),
            format!("peers=[{}]", peers.join(",")),
            format!("peer_secret=s{}", ports[0]),
        ];
        serve(&binary, cpus, settings.iter().copied().chain(fixed.iter().map(String::as_str)))
    };
    Ok((cpus.iter().enumerate().map(command).collect(), ports))
}

/// One node, or a cluster.
pub struct Broker {
    nodes: Vec<Process>,
    commands: Vec<std::process::Command>,
    ports: Vec<u16>,
    pub target: Target,
    pub dir: TempDir,
}

impl Broker {
    pub fn start(rig: &Rig, settings: &[&str]) -> Result<Self> {
        Self::cluster(rig, std::slice::from_ref(&rig.broker_cpus), settings)
    }

    /// A node on each set of CPUs.
    pub fn cluster(rig: &Rig, cpus: &[Vec<usize>], settings: &[&str]) -> Result<Self> {
        let dir = rig.scratch()?;
        let (commands, ports) = cluster_commands(rig, dir.path(), cpus, settings)?;
        let target = Target {
            server: String::new(),
            token: String::new(),
            topic: "perf".to_owned(),
            pids: Vec::new(),
        };
        let mut broker = Self { nodes: Vec::new(), commands, ports, target, dir };
        broker.restart()?;
        Ok(broker)
    }

    /// Kills every node, starts them, and waits until the leader is healthy.
    pub fn restart(&mut self) -> Result<()> {
        self.nodes.clear();
        self.nodes = self.commands.iter_mut().map(Process::spawn).collect::<Result<_>>()?;
        self.target.pids = self.nodes.iter().map(Process::pid).collect();
        self.target.server = format!("127.0.0.1:{}", self.ports[0]);
        host::eventually(|| {
            let leader = Link::open(&self.target)?.admin(&json!({ "command": "leader get" }))?;
            let server = format!(
                "127.0.0.1:{}",
                self.ports[leader["leader_id"].as_u64().context("no leader")? as usize - 1]
            );
            ensure!(
                std::mem::replace(&mut self.target.server, server) == self.target.server
                    && leader["quorum_state"] == 0,
                "not healthy"
            );
            Ok(())
        })
    }

    pub fn on_topic(&self, topic: &str) -> Target {
        Target { topic: topic.to_owned(), ..self.target.clone() }
    }
}

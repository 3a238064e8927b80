//! Three nodes of either broker, which can be ended and started one at a time.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tempfile::TempDir;

use crate::Target;
use crate::broker::{Rig, cluster_commands};
use crate::host::{self, Process};
use crate::link::Link;
use crate::peers::apache_kafka::{Launcher, Prepared};

pub const NODES: usize = 3;
pub const TOPIC: &str = "steady";
/// One for each shard, so that every node leads some.
pub const PARTITIONS: u16 = 9;

pub struct Cluster {
    pub nodes: Vec<Process>,
    /// Each node's address for Kafka's clients.
    pub kafka: Vec<String>,
    /// And for ours, if it takes them.
    pub native: Vec<String>,
    commands: Vec<Command>,
    /// Ends when every node is in sync, and leads its share.
    wait: Command,
    pub dir: TempDir,
}

fn addresses(ports: &[u16]) -> Vec<String> {
    ports.iter().map(|port| format!("127.0.0.1:{port}")).collect()
}

impl Cluster {
    pub fn mortarmq(rig: &Rig) -> Result<Self> {
        let (dir, cpus) = (rig.scratch()?, vec![rig.broker_cpus.clone(); NODES]);
        let shards = format!("shards={PARTITIONS}");
        let (mut commands, ports) = cluster_commands(rig, dir.path(), &cpus, &[&shards])?;
        let (native, kafka) = (addresses(&ports), addresses(&host::free_ports(NODES)?));
        for (command, address) in commands.iter_mut().zip(&kafka) {
            command.args(["--set", &format!("listen_kafka={address}")]);
        }
        let mut wait = Command::new(rig.binary()?);
        wait.args(["--server", &native.join(","), "cluster", "wait", "--timeout", "60s"]);
        Self { nodes: Vec::new(), kafka, native, commands, wait, dir }.start_all()
    }

    pub fn apache_kafka(rig: &Rig, launcher: &Launcher) -> Result<Self> {
        let dir = rig.scratch()?;
        let Prepared { ports, commands, wait } =
            launcher.prepare(dir.path(), NODES, &rig.broker_cpus, &[])?;
        let (nodes, native) = (Vec::new(), Vec::new());
        Self { nodes, kafka: addresses(&ports), native, commands, wait, dir }.start_all()
    }

    fn start_all(mut self) -> Result<Self> {
        self.nodes = self.commands.iter_mut().map(Process::spawn).collect::<Result<_>>()?;
        self.wait()?;
        Ok(self)
    }

    /// Starts a node that has ended, and waits until it has its share back.
    pub fn start(&mut self, node: usize) -> Result<()> {
        self.nodes[node] = Process::spawn(&mut self.commands[node])?;
        self.wait()
    }

    pub fn wait(&mut self) -> Result<()> {
        host::output(&mut self.wait).map(drop)
    }

    /// The node that leads the catalog, and a partition that it leads.
    pub fn catalog_leader_and_its_partition(&self) -> Result<(usize, u16)> {
        let (server, topic) = (self.native[0].clone(), TOPIC.to_owned());
        let mut link =
            Link::open(&Target { server, token: String::new(), topic, pids: Vec::new() })?;
        link.admin(
            &json!({ "command": "topics create", "topic": TOPIC, "partitions": PARTITIONS }),
        )?;
        let leader = link.admin(&json!({ "command": "leader get" }))?["leader_id"].as_u64();
        let leader = leader.context("no node leads the catalog")? as usize - 1;
        let routes = link.admin(&json!({ "command": "topics routes", "topic": TOPIC }))?;
        let leaders = routes["leaders"].as_array().context("the topic has no routes")?;
        let led_by = |node: &String| leaders.iter().position(|address| address == node);
        ensure!(self.native.iter().all(|node| led_by(node).is_some()), "a node leads nothing");
        Ok((leader, led_by(&self.native[leader]).expect("each leads one") as u16))
    }
}

//! A cluster whose nodes each have a network namespace.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::network::Namespace;
use crate::Target;
use crate::broker::{Rig, serve};
use crate::host::{self, Process};
use crate::link::Link;

const FOUNDERS: usize = 3;

struct Node {
    process: Option<Process>,
    command: Command,
    namespace: Namespace,
}

pub struct Nodes {
    all: Vec<Node>,
    rig: Rig,
    dir: TempDir,
    shards: u16,
}

impl Nodes {
    pub fn found(rig: &Rig, shards: u16) -> Result<Self> {
        let mut nodes = Self { all: Vec::new(), rig: rig.clone(), dir: rig.scratch()?, shards };
        (0..FOUNDERS).try_for_each(|_| nodes.launch())?;
        host::eventually(|| Link::open(&nodes.target("", 1)))?;
        nodes.settle().map(|()| nodes)
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    fn launch(&mut self) -> Result<()> {
        let id = self.len() + 1;
        let namespace = Namespace::new(id)?;
        let founder =
            |id| format!("{{node_id={id},peer='10.0.0.{id}:7189',client='10.0.0.{id}:7188'}}");
        let settings = [
            format!("node_id={id}"),
            format!("data_dir={}", self.dir.path().join(id.to_string()).display()),
            format!("listen_client={}:7188", namespace.address),
            format!("listen_peer={}:7189", namespace.address),
            format!("shards={}", self.shards),
            "leaders=single".to_owned(),
            "segment_max_bytes=16MiB".to_owned(),
            "peer_secret=benchmark".to_owned(),
            "allow_anonymous=true".to_owned(),
            match id > FOUNDERS {
                true => "join=['10.0.0.1:7189']".to_owned(),
                false => {
                    format!("peers=[{}]", (1..=FOUNDERS).map(founder).collect::<Vec<_>>().join(","))
                }
            },
        ];
        let cpu = self.rig.broker_cpus[id % self.rig.broker_cpus.len()];
        let command = namespace.wrap(&serve(
            &self.rig.binary()?,
            &[cpu],
            settings.iter().map(String::as_str),
        ));
        self.all.push(Node { process: None, command, namespace });
        self.start(id)
    }

    pub fn start(&mut self, id: usize) -> Result<()> {
        let node = &mut self.all[id - 1];
        node.process = Some(Process::spawn(&mut node.command)?);
        Ok(())
    }

    pub fn kill(&mut self, id: usize) {
        self.all[id - 1].process = None;
    }

    /// Adds nodes with such links until there are `count`, and waits for every move.
    pub fn grow(&mut self, count: usize, mbit: u32) -> Result<()> {
        for id in self.len() + 1..=count {
            self.launch()?;
            self.all[id - 1].namespace.limit(Some(mbit))?;
            let add = format!("cluster add {id} --peer 10.0.0.{id}:7189 --client 10.0.0.{id}:7188");
            host::eventually(|| self.cli(&add))?;
        }
        self.settle()
    }

    pub fn limit(&self, mbit: Option<u32>) -> Result<()> {
        self.all.iter().try_for_each(|node| node.namespace.limit(mbit))
    }

    pub fn settle(&self) -> Result<()> {
        self.cli("cluster wait --timeout 5m").map(drop)
    }

    pub fn cli(&self, words: &str) -> Result<String> {
        let servers = self.target("", FOUNDERS).server;
        host::output(
            Command::new(self.rig.binary()?).args(["--server", &servers]).args(words.split(' ')),
        )
    }

    /// A topic, through so many of the first nodes.
    pub fn target(&self, topic: &str, nodes: usize) -> Target {
        let servers: Vec<_> = (1..=nodes).map(|id| format!("10.0.0.{id}:7188")).collect();
        let pids = self.all.iter().filter_map(|node| Some(node.process.as_ref()?.pid())).collect();
        Target { server: servers.join(","), token: String::new(), topic: topic.to_owned(), pids }
    }

    /// Whether a node leads each partition of a topic.
    pub fn led_by(&self, id: usize, topic: &str) -> Result<Vec<bool>> {
        let command = json!({ "command": "topics routes", "topic": topic });
        let routes = Link::open(&self.target(topic, 1))?.admin(&command)?;
        let address = format!("10.0.0.{id}:7188");
        let leads = |shard: &Value| Some(routes["leaders"][shard.as_u64()? as usize] == *address);
        routes["shards"]
            .as_array()
            .into_iter()
            .flatten()
            .map(leads)
            .collect::<Option<_>>()
            .context("no routes")
    }

    /// Fails unless no node holds or leads two shards more than another.
    pub fn check_shares(&self) -> Result<()> {
        let status: Value = serde_json::from_str(&self.cli("cluster status --json")?)?;
        for figure in ["shards", "leads"] {
            let all = status["members"]
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(|member| member[figure].as_u64());
            ensure!(
                all.clone().max().zip(all.min()).is_some_and(|(most, least)| most - least <= 1),
                "uneven: {status}"
            );
        }
        Ok(())
    }
}

use std::collections::BTreeSet;
use std::net::TcpListener;
use std::sync::atomic::{AtomicU16, Ordering};

use serde_json::Value;

use super::{Node, Ran, run, until, until_some};

/// A free port below the range that the kernel hands out, so that none takes it during a restart.
pub fn free_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let next = || {
        10_000 + (std::process::id() % 40) as u16 * 500 + NEXT.fetch_add(1, Ordering::Relaxed) % 500
    };
    std::iter::repeat_with(next)
        .take(500)
        .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .unwrap()
}

/// The setting for a test in which the node that leads the catalog has to lead every shard.
pub const SINGLE: &str = "leaders=single";

pub struct Cluster {
    pub nodes: Vec<Node>,
    pub servers: String,
    /// The address of each node's peer listener.
    pub peers: Vec<String>,
}

impl Cluster {
    /// Nodes that are not started yet.
    pub fn new(count: usize, settings: &[&str]) -> Self {
        let addresses: Vec<_> =
            (0..count).map(|_| [(); 2].map(|()| format!("127.0.0.1:{}", free_port()))).collect();
        let entry = |(id, [client, peer]): (usize, &[String; 2])| {
            format!("{{node_id={id},peer='{peer}',client='{client}'}}")
        };
        let peers =
            format!("peers=[{}]", (1..).zip(&addresses).map(entry).collect::<Vec<_>>().join(","));
        let node = |(id, [client, _]): (usize, &[String; 2])| {
            let node_settings = [
                &format!("node_id={id}"),
                &format!("listen_client={client}"),
                &peers,
                "peer_secret=between-nodes",
            ];
            Node::new(&[&node_settings, settings].concat())
        };
        let servers =
            addresses.iter().map(|[client, _]| client.as_str()).collect::<Vec<_>>().join(",");
        let nodes = (1..).zip(&addresses).map(node).collect();
        Self { nodes, servers, peers: addresses.into_iter().map(|[_, peer]| peer).collect() }
    }

    /// One node that others can join, running.
    pub fn single(settings: &[&str]) -> Self {
        let mut cluster = Self { nodes: Vec::new(), servers: String::new(), peers: Vec::new() };
        cluster.recruit(settings);
        cluster.heal();
        cluster
    }

    /// Makes a node with the next id, which is to join the others, and returns the command that
    /// admits it.
    pub fn recruit(&mut self, settings: &[&str]) -> String {
        let ([client, peer], id) =
            ([(); 2].map(|()| format!("127.0.0.1:{}", free_port())), self.nodes.len() + 1);
        let node_settings = [
            format!("node_id={id}"),
            format!("listen_client={client}"),
            format!("listen_peer={peer}"),
            format!("join={:?}", self.peers),
            "peer_secret=between-nodes".to_owned(),
        ];
        self.nodes
            .push(Node::new(&[&node_settings.each_ref().map(String::as_str), settings].concat()));
        self.servers = [&self.servers, &*client].join(",").trim_start_matches(',').to_owned();
        self.peers.push(peer.clone());
        format!("cluster add {id} --peer {peer} --client {client}")
    }

    /// Adds a node as the manual says.
    pub fn grow(&mut self, settings: &[&str]) {
        let add = self.recruit(settings);
        self.nodes.last_mut().unwrap().launch();
        assert_eq!(self.ok(&add), "added\n");
        self.settle();
    }

    #[track_caller]
    pub fn settle(&self) {
        self.ok("cluster wait --timeout 60s");
    }

    /// Each member's id and state.
    pub fn members(&self) -> String {
        let row = |row: &str| row.split('\t').step_by(3).take(2).collect::<Vec<_>>().join(" ");
        self.ok("cluster status").lines().map(row).collect::<Vec<_>>().join(", ")
    }

    pub fn start(settings: &[&str]) -> Self {
        let mut cluster = Self::new(3, settings);
        cluster.heal();
        cluster
    }

    /// Starts whatever is stopped, waits until all are healthy and lead their shares, and returns
    /// the leader.
    pub fn heal(&mut self) -> usize {
        self.nodes.iter_mut().filter(|node| !node.is_running()).for_each(Node::launch);
        until("every node is healthy, and leads its share", || {
            self.is_balanced()
                && self.nodes.iter().all(|node| node.json("/healthz")["quorum_state"] == 0)
                && !self.has_leaders_to_move()
        });
        self.leader()
    }

    /// Whether the nodes that ask for producers lead every shard, in even shares.
    fn is_balanced(&self) -> bool {
        let mut all = BTreeSet::new();
        let share = |node: &Node| {
            let stats = node.json("/stats?shard=all");
            let shards = stats["shards"].as_array().into_iter().flatten();
            all.extend(shards.clone().map(|shard| shard["shard"].as_u64()));
            (
                node.http("/healthz?for=writes").0 == 200,
                shards.filter(|shard| shard["role"] == "leader").count(),
            )
        };
        let (writers, others): (Vec<_>, Vec<_>) =
            self.nodes.iter().map(share).partition(|(writes, _)| *writes);
        others.iter().all(|(_, leads)| *leads == 0)
            && writers.iter().map(|(_, leads)| leads).sum::<usize>() == all.len()
            && writers.iter().all(|(_, most)| writers.iter().all(|(_, least)| *most <= least + 1))
    }

    /// Shares can be even while a node that has come back still waits for its shard. Only the CLI
    /// shows that, so a cluster that wants a token or TLS is judged by its shares alone.
    fn has_leaders_to_move(&self) -> bool {
        let is_guard =
            |setting: &String| ["tokens_", "tls_"].iter().any(|key| setting.starts_with(key));
        if self.nodes[0].settings.iter().any(is_guard) {
            return false;
        }
        let status = self.nodes[0].cli("cluster status --json --retry-for 0s", b"");
        let Ok(status) = serde_json::from_slice::<Value>(&status.stdout) else { return true };
        status["waits"].to_string().contains("leader")
    }

    /// The node that leads the catalog, once it takes writes.
    pub fn leader(&self) -> usize {
        until_some("a node leads, and takes writes", || {
            self.nodes.iter().position(|node| {
                node.is_running()
                    && node.http("/healthz?for=writes").0 == 200
                    && node.json("/healthz")["role"] == "leader"
            })
        })
    }

    pub fn cli(&self, command: &str, input: &[u8]) -> Ran {
        run(&command.split(' ').chain(["--server", &self.servers]).collect::<Vec<_>>(), input)
    }

    #[track_caller]
    pub fn ok(&self, command: &str) -> String {
        self.cli(command, b"").ok()
    }
}

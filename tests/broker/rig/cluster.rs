use std::net::TcpListener;
use std::sync::atomic::{AtomicU16, Ordering};

use super::{Node, Ran, run, until, until_some};

/// A free port below the range that the kernel hands out, so that none takes it during a restart.
fn free_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let next = || {
        10_000 + (std::process::id() % 40) as u16 * 500 + NEXT.fetch_add(1, Ordering::Relaxed) % 500
    };
    std::iter::repeat_with(next)
        .take(500)
        .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .unwrap()
}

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
            let own = [
                &format!("node_id={id}"),
                &format!("listen_client={client}"),
                &peers,
                "peer_secret=between-nodes",
            ];
            Node::new(&[&own, settings].concat())
        };
        let servers =
            addresses.iter().map(|[client, _]| client.as_str()).collect::<Vec<_>>().join(",");
        let nodes = (1..).zip(&addresses).map(node).collect();
        Self { nodes, servers, peers: addresses.into_iter().map(|[_, peer]| peer).collect() }
    }

    pub fn start(settings: &[&str]) -> Self {
        let mut cluster = Self::new(3, settings);
        cluster.heal();
        cluster
    }

    /// Starts whatever is stopped, waits until all are healthy, and returns the leader.
    pub fn heal(&mut self) -> usize {
        self.nodes.iter_mut().filter(|node| !node.is_running()).for_each(Node::launch);
        until("every node is healthy", || {
            self.nodes.iter().all(|node| node.json("/healthz")["quorum_state"] == 0)
        });
        self.leader()
    }

    pub fn leader(&self) -> usize {
        until_some("a node takes writes", || {
            self.nodes
                .iter()
                .position(|node| node.is_running() && node.http("/healthz?for=writes").0 == 200)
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

//! Where each node of the cluster is reached, for redirections and `cluster status`.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use super::settings::Config;

/// Keyed by node id. It includes this node.
pub type Addresses = Arc<BTreeMap<u64, NodeAddresses>>;

pub struct NodeAddresses {
    pub client: String,
    /// A single node has none.
    pub peer: Option<String>,
}

/// The addresses in `peers`. A single node lists none, and is known by the address that it `bound`.
pub fn addresses(config: &Config, bound: SocketAddr) -> Addresses {
    let own = (config.node_id, NodeAddresses { client: bound.to_string(), peer: None });
    let listed = config.peers.iter().map(|entry| {
        (
            entry.node_id,
            NodeAddresses { client: entry.client.clone(), peer: Some(entry.peer.clone()) },
        )
    });
    Arc::new([own].into_iter().chain(listed).collect())
}

/// Where Kafka's clients are told to connect, given the address that the listener has `bound`.
pub fn kafka_address(config: &Config, bound: SocketAddr) -> String {
    let own = config.peers.iter().find(|entry| entry.node_id == config.node_id);
    let listed = own.and_then(|entry| Some(entry.client.rsplit_once(':')?.0));
    let ip = [bound.ip(), config.listen_client.ip()].into_iter().find(|ip| !ip.is_unspecified());
    config.advertise_kafka.clone().unwrap_or_else(|| match (listed, ip) {
        (Some(host), _) => format!("{host}:{}", bound.port()),
        (None, Some(ip)) => SocketAddr::new(ip, bound.port()).to_string(),
        (None, None) => {
            let name = nix::unistd::gethostname().unwrap_or_else(|_| "localhost".into());
            format!("{}:{}", name.display(), bound.port())
        }
    })
}

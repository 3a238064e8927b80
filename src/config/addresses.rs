//! Where each node of the cluster is reached, for clients and `cluster status`.

use std::net::SocketAddr;
use std::sync::Arc;

use mortarmq_shards::cluster::{Member, Members};
use mortarmq_shards::runtime::MemberList;

use super::settings::Config;

/// Where each member is reached now. It includes this node.
pub type Addresses = Arc<MemberList>;

/// The addresses in `peers`. A node that has none is known by the addresses that it has bound.
pub fn addresses(config: &Config, client: SocketAddr, peer: Option<SocketAddr>) -> Addresses {
    let member = |peer, client| Member { peer, client, ..Member::default() };
    let (mut listed, mut bound) = (Members::default(), Members::default());
    for entry in &config.peers {
        listed.nodes.insert(entry.node_id, member(Some(entry.peer.clone()), entry.client.clone()));
    }
    let peer = peer.map(|address| address.to_string());
    bound.nodes.insert(config.node_id, member(peer, client.to_string()));
    Arc::new(MemberList::new(listed, bound))
}

/// Where Kafka's clients are told to connect, given the address that the listener has `bound`.
pub fn kafka_address(config: &Config, bound: SocketAddr) -> String {
    let listed = config.own_entry().and_then(|entry| Some(entry.client.rsplit_once(':')?.0));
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

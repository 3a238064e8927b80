//! What the operator chose, already validated.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use futures_lite::future::BoxedLocal;
use futures_lite::{AsyncRead, AsyncWrite};

use super::descriptors::Descriptors;
use super::member_list::MemberList;
use super::peers::Secrets;
use super::random::random;
use crate::cluster::Identity;
use crate::model::Policy;

pub struct NodeSettings {
    /// From 1.
    pub node_id: u64,
    /// The CPUs of the shard executors: at least one, none twice.
    pub cores: Vec<usize>,
    /// The CPU of the admin core. If it is in `cores`, it shares that executor.
    pub admin_core: usize,
    /// The count of shards that the operator has set, which the data must agree with.
    pub shards: Option<u16>,
    /// How many shards a cluster gets that this node forms.
    pub first_shards: u16,
    /// Whether such a cluster spreads its leaders.
    pub spreads_leaders: bool,
    /// The size at which a segment is sealed.
    pub segment_max_bytes: u64,
    pub policy: Policy,
    /// The nodes of its cluster, which the node keeps up to date.
    pub members: Arc<MemberList>,
    pub peering: Option<Peering>,
    /// Where Kafka's clients reach this node, if it takes them.
    pub kafka_address: Option<String>,
    pub descriptors: Descriptors,
    /// The node may give up the entries that it can neither read nor get from a peer.
    pub salvage: bool,
    /// Its data is to become a new cluster of one.
    pub force_new_cluster: bool,
}

impl NodeSettings {
    pub(super) fn new_identity(&self) -> Identity {
        let (shards, spreads_leaders) = (self.first_shards, self.spreads_leaders);
        Identity { cluster_id: random(), shards, spreads_leaders }
    }

    pub(crate) fn join(&self) -> &[String] {
        self.peering.as_ref().map_or(&[], |peering| &peering.join)
    }

    pub(super) fn peer_address(&self) -> Option<SocketAddr> {
        self.peering.as_ref()?.listener.local_addr().ok()
    }

    /// Whether it would form a cluster alone, were its data lost.
    pub(crate) fn lacks_join(&self) -> bool {
        self.join().is_empty() && self.members.configured.nodes.is_empty()
    }
}

/// How to reach and trust the other nodes.
pub struct Peering {
    /// Peer addresses at which to ask for the cluster. With any, the node never forms one.
    pub join: Vec<String>,
    pub secrets: Arc<Secrets>,
    pub listener: Arc<TcpListener>,
    pub tls: Option<Arc<dyn Tls>>,
}

/// A connection, plain or encrypted.
pub type BoxedStream = Box<dyn ByteStream>;

pub trait ByteStream: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> ByteStream for T {}

/// Encrypts links.
pub trait Tls: Send + Sync {
    /// Starts TLS as the client of `address`.
    fn connect(&self, address: &str, stream: BoxedStream) -> BoxedLocal<io::Result<BoxedStream>>;
    fn accept(&self, stream: BoxedStream) -> BoxedLocal<io::Result<BoxedStream>>;
}

//! What the operator chose, already validated.

use std::io;
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::Arc;

use futures_lite::future::BoxedLocal;
use futures_lite::{AsyncRead, AsyncWrite};

use crate::model::Policy;
use crate::runtime::Secrets;
use crate::runtime::descriptors::Descriptors;

/// Where a node runs and keeps its data.
#[derive(Clone)]
pub struct Settings {
    /// This node, from 1.
    pub node_id: u64,
    /// The directory that the node locks and owns.
    pub data_dir: PathBuf,
    /// The CPUs of the shard executors: at least one, none twice.
    pub cores: Vec<usize>,
    /// The CPU of the admin core. If it is in `cores`, it shares that executor.
    pub admin_core: usize,
    /// How many shards a new node gets. `None` is one per shard executor.
    pub shards: Option<u16>,
    /// The size at which a segment is sealed.
    pub segment_max_bytes: u64,
    /// How the state machines behave.
    pub policy: Policy,
    /// The other nodes, if there are any.
    pub cluster: Option<Cluster>,
    /// Where Kafka's clients reach this node, if it takes them.
    pub kafka_address: Option<String>,
    /// How the process's descriptors are shared out.
    pub descriptors: Descriptors,
    /// The node may give up the entries that it can neither read nor get from a peer.
    pub salvage: bool,
}

impl Settings {
    /// All the nodes, in order.
    pub(crate) fn voters(&self) -> Vec<u64> {
        let mut voters: Vec<_> =
            self.peers().map(|peer| peer.node_id).chain([self.node_id]).collect();
        voters.sort_unstable();
        voters
    }

    pub(crate) fn peers(&self) -> impl Iterator<Item = &Peer> {
        self.cluster.iter().flat_map(|cluster| &cluster.peers)
    }
}

/// How to reach and trust the other nodes.
#[derive(Clone)]
pub struct Cluster {
    /// The other nodes, in the order of their ids.
    pub peers: Vec<Peer>,
    /// What every node knows, and nobody else.
    pub secrets: Arc<Secrets>,
    /// The `HOST:PORT` that `peers` has for this node.
    pub address: String,
    /// Where they call this one.
    pub listener: Arc<TcpListener>,
    /// What encrypts the links, if anything.
    pub tls: Option<Arc<dyn Tls>>,
}

/// Another node.
#[derive(Clone, Debug)]
pub struct Peer {
    /// Its id.
    pub node_id: u64,
    /// The `HOST:PORT` of its peer listener.
    pub address: String,
}

/// A connection, plain or encrypted.
pub type Stream = Box<dyn Duplex>;

/// Something to read from and write to.
pub trait Duplex: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> Duplex for T {}

/// Encrypts links.
pub trait Tls: Send + Sync {
    /// As the caller of `address`.
    fn connect(&self, address: &str, stream: Stream) -> BoxedLocal<io::Result<Stream>>;
    /// As the answerer.
    fn accept(&self, stream: Stream) -> BoxedLocal<io::Result<Stream>>;
}

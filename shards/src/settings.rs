//! What the operator chose, already validated.

use std::io;
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::Arc;

use futures_lite::future::BoxedLocal;
use futures_lite::{AsyncRead, AsyncWrite};

use crate::mail::GroupRules;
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
    pub secret: Vec<u8>,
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

/// The most shards that a node can have.
pub const MAX_SHARDS: u16 = 256;

/// A backoff grows no further than this. Only a group's own can start above it.
pub(crate) const BACKOFF_MAX_MS: u64 = 30_000;

/// The rules that a leader decides by. Applying an entry never reads them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Policy {
    /// How long a settled message stays replayable.
    pub retention_ms: u64,
    /// How long a silent producer is remembered.
    pub dedup_retention_ms: u64,
    /// A cap on the data directory.
    pub disk_max_bytes: Option<u64>,
    /// The budget for the node's buffers and caches.
    pub memory_max_bytes: u64,
    /// The partitions of a topic declared with none.
    pub partition_default_count: u16,
    /// How long a delivery may stay unsettled.
    pub delivery_lease_ms: u64,
    /// The attempt whose failure dead-letters a message.
    pub delivery_max_attempts: u16,
    /// The wait before the first retry.
    pub delivery_backoff_ms: u64,
    /// Whether the time from append to ACK is measured.
    pub e2e_latency_enabled: bool,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            retention_ms: 86_400_000,
            dedup_retention_ms: 900_000,
            disk_max_bytes: None,
            memory_max_bytes: 512 << 20,
            partition_default_count: 4,
            delivery_lease_ms: 30_000,
            delivery_max_attempts: 5,
            delivery_backoff_ms: 1000,
            e2e_latency_enabled: false,
        }
    }
}

impl Policy {
    /// A group's rules, with the node's own where it sets none.
    pub fn rules(&self, own: GroupRules) -> GroupRules {
        GroupRules {
            lease_ms: own.lease_ms.or(Some(self.delivery_lease_ms)),
            max_attempts: own.max_attempts.or(Some(self.delivery_max_attempts)),
            backoff_ms: own.backoff_ms.or(Some(self.delivery_backoff_ms.min(BACKOFF_MAX_MS))),
            ..own
        }
    }

    /// One shard's share of the memory budget for each of: the tail cache, read-ahead, entries for
    /// followers, and dedup windows.
    pub fn shard_bytes(&self, shards: u16) -> u64 {
        (self.memory_max_bytes - self.connection_bytes()) / 4 / u64::from(shards)
    }

    /// The share of the memory budget for all connections' input and output. The shards' caches
    /// and dedup windows have the rest.
    pub fn connection_bytes(&self) -> u64 {
        self.memory_max_bytes / 2
    }
}

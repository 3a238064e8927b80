//! The settings of a node, with their defaults.

use std::net::SocketAddr;
use std::path::PathBuf;

use mortarmq_shards::model::{MAX_SHARDS, Policy};
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use tracing::level_filters::LevelFilter;

use super::value::PeerEntry;

/// With this many CPUs, one is set aside for the admin core.
const DEDICATED_FROM: usize = 4;
/// A new cluster has a shard for each node to lead even once it is this many times as large.
const GROWTH: usize = 3;
/// Each shard takes descriptors and a share of the caches.
const DEFAULT_SHARDS_MAX: usize = 64;
pub(super) const SHARD_DISK_MIN_BYTES: u64 = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogFormat {
    Text,
    Json,
}

/// It has no `Debug`, so that its secret cannot reach a log.
#[derive(Clone, PartialEq, smart_default::SmartDefault)]
pub struct Config {
    #[default(1)]
    pub node_id: u64,
    pub peers: Vec<PeerEntry>,
    pub join: Vec<String>,
    pub peer_secret: Option<String>,
    pub peer_secret_file: Option<PathBuf>,
    #[default("./data")]
    pub data_dir: PathBuf,
    #[default(([127, 0, 0, 1], 7188).into())]
    pub listen_client: SocketAddr,
    pub listen_peer: Option<SocketAddr>,
    #[default(([127, 0, 0, 1], 7190).into())]
    pub listen_admin: SocketAddr,
    pub listen_health: Option<SocketAddr>,
    pub listen_ws: Option<SocketAddr>,
    pub listen_kafka: Option<SocketAddr>,
    pub listen_sqs: Option<SocketAddr>,
    pub advertise_kafka: Option<String>,
    #[default(true)]
    pub kafka_auto_create: bool,
    pub ws_origins: Vec<String>,
    pub allow_anonymous: bool,
    pub tokens_file: Option<PathBuf>,
    pub tls_cert_file: Option<PathBuf>,
    pub tls_key_file: Option<PathBuf>,
    pub tls_ca_file: Option<PathBuf>,
    pub cores: Option<Vec<usize>>,
    pub admin_core: Option<usize>,
    pub shards: Option<u16>,
    #[default(true)]
    pub spreads_leaders: bool,
    #[default(64 << 20)]
    pub segment_max_bytes: u64,
    pub policy: Policy,
    #[default(256)]
    pub credit_initial_count: u16,
    #[default(5000)]
    pub poll_max_wait_ms: u64,
    #[default(10_000)]
    pub max_connections: usize,
    #[default(true)]
    pub metrics_enabled: bool,
    #[default(LevelFilter::INFO)]
    pub log_level: LevelFilter,
    #[default(LogFormat::Text)]
    pub log_format: LogFormat,
}

impl Config {
    /// This node's entry in `peers`.
    pub fn own_entry(&self) -> Option<&PeerEntry> {
        self.peers.iter().find(|peer| peer.node_id == self.node_id)
    }

    /// Where it listens for other nodes, if it does.
    pub fn peer_listener(&self) -> Option<SocketAddr> {
        self.listen_peer.filter(|_| self.peer_secret.is_some())
    }

    /// How many shards a cluster gets that this node forms.
    pub fn first_shards(&self, cores: usize) -> u16 {
        // A shard is what moves, so spare ones let more nodes share the topics that exist. A node
        // that leads everything would only pay for them, in smaller commits.
        let founders = self.peers.len();
        let shared = match self.spreads_leaders && founders > 1 {
            true => (founders * cores.max(GROWTH)).min(DEFAULT_SHARDS_MAX),
            false => 0,
        };
        let fitting = self.policy.disk_max_bytes.map_or(u64::MAX, |cap| cap / SHARD_DISK_MIN_BYTES);
        self.shards.unwrap_or(fitting.min(shared as u64).max(cores as u64) as u16)
    }

    /// The CPUs of the shard executors, and of the admin core, on this host.
    pub fn cpus(&self) -> (Vec<usize>, usize) {
        self.layout(&allowed_cpus(), cpu_quota())
    }

    /// Unless `cores` is set, no more of the `allowed` CPUs are used than `quota` can keep busy.
    pub(super) fn layout(&self, allowed: &[usize], quota: usize) -> (Vec<usize>, usize) {
        let usable = if self.cores.is_some() { allowed.len() } else { quota.min(allowed.len()) };
        let allowed = &allowed[..usable];
        let mut cores = self.cores.clone().unwrap_or_else(|| allowed.to_vec());
        let dedicated = allowed.len() >= DEDICATED_FROM;
        // On a small host the admin core shares the first of `cores`: the other CPUs may be
        // reserved for other programs.
        let admin = self.admin_core.unwrap_or(if dedicated { allowed[0] } else { cores[0] });
        if dedicated && cores.len() > 1 {
            cores.retain(|cpu| *cpu != admin);
        }
        cores.truncate(MAX_SHARDS.into());
        (cores, admin)
    }
}

/// The CPUs that the kernel lets this process use.
pub(super) fn allowed_cpus() -> Vec<usize> {
    let allowed = sched_getaffinity(Pid::from_raw(0));
    allowed.map_or(vec![0], |set| {
        (0..CpuSet::count()).filter(|cpu| set.is_set(*cpu) == Ok(true)).collect()
    })
}

/// How many CPUs' worth of time the process may use, which a container's quota can limit.
pub fn cpu_quota() -> usize {
    std::thread::available_parallelism().map_or(usize::MAX, usize::from)
}

//! Starts a node: checks the host, binds the sockets, and hands the executors their work.

use std::sync::Arc;
use std::time::{Duration, Instant};

use mortarmq_shards::cluster::Health;
use mortarmq_shards::runtime::descriptors::Descriptors;
use mortarmq_shards::runtime::{
    Core, NodeError, NodeSettings, Peering, RunningNode, Secrets, Tls, host, sleep,
};
use mortarmq_shards::stored::superblock::Superblock;
use nix::sys::resource::Resource;

use super::listeners::{Listeners, bind};
use super::reload::{self, Reloader, warn_of_near_misses};
use crate::auth::{Credentials, ReplaceableTls};
use crate::config::{Config, addresses, kafka_address};
use crate::listener::{ConnectionTable, Shared};
use crate::observe::Endpoints;

// The flags of `serve` that accept a loss.
#[derive(Clone, Copy, clap::Args)]
pub struct Rescue {
    /// Give up the log entries that are damaged here and that no peer can supply
    #[arg(long)]
    pub salvage: bool,
    /// The last resort: make this node's data a new cluster of one; stop the old members first
    #[arg(long)]
    pub force_new_cluster: bool,
}

pub fn start(config: &Config, rescue: Rescue) -> Result<(RunningNode, Reloader), NodeError> {
    let credentials = Credentials::read(config).map_err(NodeError::Mismatch)?;
    reload::warn_about(&credentials);
    let tls = credentials.certificate.map(|certificate| Arc::new(ReplaceableTls::new(certificate)));
    let peer_secrets = Arc::new(Secrets::new(credentials.peer_secrets));
    let (cores, admin_core) = config.cpus();
    let first_shards = config.first_shards(cores.len());
    let data_dir = host::prepare(&config.data_dir)?;
    let (descriptors, shards) = descriptors(config)?;
    descriptors.check(shards).map_err(NodeError::Host)?;
    let room = descriptors.shares(shards).connections;
    let (version, node_id, path) =
        (env!("CARGO_PKG_VERSION"), config.node_id, config.data_dir.display());
    tracing::info!(version, node_id, data_dir = %path, ?cores, admin_core, "starting");
    if cores.contains(&admin_core) {
        tracing::info!("the admin core shares CPU {admin_core} with a shard executor");
    }
    if room < config.max_connections {
        tracing::warn!(
            "{} descriptors leave room for {room} connections, below max_connections; raise \
             `ulimit -n`",
            descriptors.limit
        );
    }
    if !config.listen_admin.ip().is_loopback() {
        tracing::warn!(
            "listen_admin is beyond loopback, and shows topics and figures to anyone; probes can \
             use listen_health instead"
        );
    }

    let listeners = Arc::new(Listeners::bind(config)?);
    let peer_listener = config.peer_listener().map(|address| bind("peer", address)).transpose()?;
    // The kernel has chosen any port that was 0.
    let client = listeners.native.local_addr().unwrap_or(config.listen_client);
    let peer = peer_listener.as_ref().and_then(|listener| listener.local_addr().ok());
    let kafka = listeners.kafka.as_ref().and_then(|listener| listener.local_addr().ok());
    let peering = peer_listener.map(|listener| Peering {
        join: config.join.clone(),
        secrets: peer_secrets.clone(),
        listener,
        tls: tls.clone().map(|tls| tls as Arc<dyn Tls>),
    });
    let shared = Arc::new(Shared {
        node_id: config.node_id,
        addresses: addresses(config, client, peer),
        tokens: credentials.tokens.map(tokio::sync::watch::Sender::new),
        tls,
        credit_initial_count: config.credit_initial_count,
        poll_max_wait_ms: config.poll_max_wait_ms,
        kafka_auto_create: config.kafka_auto_create,
        policy: config.policy,
        connections: ConnectionTable::new(cores.len(), config.max_connections.min(room)),
    });
    let reloader = Reloader { config: config.clone(), listeners: shared.clone(), peer_secrets };
    let endpoints = Arc::new(Endpoints {
        health: config.listen_health.map(|address| bind("health", address)).transpose()?,
        admin: bind("admin", config.listen_admin)?,
        max_connections: descriptors.shares(shards).per_listener,
        metrics_enabled: config.metrics_enabled,
        facts: {
            let (shared, started) = (shared.clone(), Instant::now());
            Arc::new(move |health| shared.facts(health, started.elapsed().as_secs()))
        },
    });
    let kafka_address = kafka.map(|bound| kafka_address(config, bound));
    if let Some(address) = &kafka_address {
        tracing::info!("Kafka's clients are sent to {address}; advertise_kafka changes that");
    }
    let settings = NodeSettings {
        node_id: config.node_id,
        cores,
        admin_core,
        shards: config.shards,
        first_shards,
        spreads_leaders: config.spreads_leaders,
        segment_max_bytes: config.segment_max_bytes,
        policy: config.policy,
        members: shared.addresses.clone(),
        peering,
        kafka_address,
        descriptors,
        salvage: rescue.salvage,
        force_new_cluster: rescue.force_new_cluster,
    };
    let node = RunningNode::start(settings, data_dir, move |core| {
        if core.is_admin() {
            endpoints.serve(&core);
            glommio::spawn_local(notify_ready(core.clone())).detach();
            glommio::spawn_local(warn_of_near_misses(core.clone(), shared.clone())).detach();
        }
        listeners.clone().serve(shared.clone(), core)
    })?;
    Ok((node, reloader))
}

/// Raises the limit on descriptors as far as it goes. Returns that budget, and the number of shards
/// that must fit in it.
pub fn descriptors(config: &Config) -> Result<(Descriptors, u16), NodeError> {
    let (cores, admin_core) = config.cpus();
    let superblock = Superblock::read(&config.data_dir)?.map(|(superblock, _)| superblock);
    let identity = superblock.as_ref().and_then(|superblock| superblock.phase.identity());
    // A node that takes peers is likely to have two soon.
    let least = if config.peer_listener().is_some() { 3 } else { 1 };
    let members =
        superblock.map_or(config.peers.len(), |superblock| superblock.member_count()).max(least);
    let shards = identity.map_or(config.first_shards(cores.len()), |identity| identity.shards);
    let descriptors = Descriptors {
        limit: host::raise_limit(Resource::RLIMIT_NOFILE),
        executors: cores.len() as u64 + u64::from(!cores.contains(&admin_core)),
        peers: members as u64 - 1,
    };
    Ok((descriptors, shards))
}

/// Tells systemd once the node has recovered. A cluster's node is ready as soon as it can meet its
/// peers, since those may be started only after it.
async fn notify_ready(core: Core) {
    while !core.is_clustered() && core.health().tier == Health::STARTING.tier {
        sleep(Duration::from_millis(10)).await;
    }
    _ = sd_notify::notify(false, &[sd_notify::NotifyState::Ready]);
}

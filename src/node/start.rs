//! Starts a node: checks the host, binds the sockets, and hands the executors their work.

use std::sync::Arc;
use std::time::{Duration, Instant};

use mortarmq_shards::model::Health;
use mortarmq_shards::runtime::{Cluster, Core, Node, NodeError, Peer, Settings, Tls, host};

use super::descriptors::descriptors;
use super::listeners::{Listeners, bind};
use crate::auth::{Tokens, tls};
use crate::config::{Config, addresses, allowed_cpus};
use crate::listener::{ConnectionTable, Shared};
use crate::observe::Endpoints;

pub fn start(config: &Config, salvage: bool) -> Result<Node, NodeError> {
    let tokens = load_tokens(config).map_err(NodeError::Mismatch)?;
    let tls = tls::load(config).map_err(NodeError::Mismatch)?;
    let (cores, admin_core) = config.layout(&allowed_cpus());
    let data_dir = host::prepare(&config.data_dir)?;
    let (descriptors, shards) = descriptors(config)?;
    descriptors.check(shards).map_err(NodeError::Host)?;
    let room = descriptors.connections(shards);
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
    let shared = Arc::new(Shared {
        node_id: config.node_id,
        started: Instant::now(),
        addresses: addresses(config, listeners.native_address().unwrap_or(config.listen_client)),
        tokens,
        tls: tls.clone(),
        credit_initial_count: config.credit_initial_count,
        poll_max_wait_ms: config.poll_max_wait_ms,
        buffer_bytes: config.policy.connection_bytes() as usize,
        connections: ConnectionTable::new(cores.len(), config.max_connections.min(room)),
    });
    let cluster = cluster(config, tls)?;
    let endpoints = Arc::new(Endpoints {
        health: config.listen_health.map(|address| bind("health", address)).transpose()?,
        admin: bind("admin", config.listen_admin)?,
        max_connections: descriptors.per_listener(shards),
        metrics_enabled: config.metrics_enabled,
        facts: {
            let shared = shared.clone();
            Arc::new(move |health| shared.facts(health))
        },
    });
    let settings = Settings {
        node_id: config.node_id,
        data_dir: config.data_dir.clone(),
        cores,
        admin_core,
        shards: config.shards,
        segment_max_bytes: config.segment_max_bytes,
        policy: config.policy,
        cluster,
        descriptors,
        salvage,
    };
    Node::start(settings, data_dir, move |core| {
        if core.is_admin() {
            endpoints.serve(&core);
            glommio::spawn_local(notify_ready(core.clone())).detach();
        }
        listeners.clone().serve(shared.clone(), core)
    })
}

fn load_tokens(config: &Config) -> Result<Option<Tokens>, String> {
    let Some(file) = &config.tokens_file else { return Ok(None) };
    let tokens = Tokens::load(file).map_err(|problem| format!("tokens_file: {problem}"))?;
    if config.peer_secret.as_ref().is_some_and(|secret| tokens.find(secret.as_bytes()).is_some()) {
        let problem = "peer_secret is also a client token; give the nodes a secret of their own";
        return Err(problem.to_owned());
    }
    Ok(Some(tokens))
}

/// Binds the peer listener, unless this is a single node.
fn cluster(config: &Config, tls: Option<Arc<dyn Tls>>) -> Result<Option<Cluster>, NodeError> {
    let others = config.peers.iter().filter(|peer| peer.node_id != config.node_id);
    let peers: Vec<_> =
        others.map(|peer| Peer { node_id: peer.node_id, address: peer.peer.clone() }).collect();
    Ok(match (config.listen_peer, &config.peer_secret) {
        (Some(address), Some(secret)) if !peers.is_empty() => Some(Cluster {
            peers,
            secret: secret.clone().into(),
            listener: bind("peer", address)?,
            tls,
        }),
        _ => None,
    })
}

/// Tells systemd once the node has recovered. A cluster's node is ready as soon as it can meet its
/// peers, since those may be started only after it.
async fn notify_ready(core: Core) {
    while !core.is_clustered() && core.health().tier == Health::STARTING.tier {
        glommio::timer::sleep(Duration::from_millis(10)).await;
    }
    _ = sd_notify::notify(false, &[sd_notify::NotifyState::Ready]);
}

//! `mortarmq serve`: from a configuration to a running node, and to its exit code.

pub mod tls;

use std::io::IsTerminal;
use std::net::{SocketAddr, TcpListener};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mortarmq_shards::runtime::descriptors::Descriptors;
use mortarmq_shards::runtime::{Cluster, Node, NodeError, Peer, Settings, Stamp, host, sockets};
use nix::sys::resource::Resource;
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::access::Tokens;
use crate::admin::http::Endpoints;
use crate::config::{Config, LogFormat, allowed_cpus};
use crate::server::{
    Addresses, Server, Table, {self},
};

/// How long a clean stop may take. Cutting it short loses nothing that was acknowledged.
const STOP: Duration = Duration::from_secs(20);

/// Runs a node until it is told to stop, or fails.
pub fn run(config: Config, salvage: bool) -> ExitCode {
    start_log(&config);
    match start(&config, salvage).and_then(wait) {
        Ok(()) => {
            tracing::info!("stopped cleanly");
            ExitCode::SUCCESS
        }
        Err(error) => {
            tracing::error!("{error}");
            ExitCode::from(if error.is_misconfiguration() { 2 } else { 1 })
        }
    }
}

fn start_log(config: &Config) {
    use tracing_subscriber::prelude::*;
    let own = tracing_subscriber::filter::Targets::new().with_target("mortarmq", config.log_level);
    let layer = tracing_subscriber::fmt::layer()
        .with_target(false)
        .log_internal_errors(false)
        .with_writer(std::io::stderr);
    let registry = tracing_subscriber::registry().with(own);
    match config.log_format {
        LogFormat::Text => registry.with(layer).init(),
        LogFormat::Json => registry.with(layer.json().flatten_event(true)).init(),
    }
}

fn bind(name: &str, address: SocketAddr) -> Result<Arc<TcpListener>, NodeError> {
    let listener = sockets::bind(address).map_err(|error| {
        let fix = match error.kind() {
            std::io::ErrorKind::AddrInUse => "stop whatever uses that port, or choose another",
            _ => "choose an address of this host, and a port that this user may bind",
        };
        NodeError::Host(format!("cannot listen on {address} (listen_{name}): {error}; {fix}"))
    })?;
    let address = listener.local_addr().unwrap_or(address);
    tracing::info!(listener = %name, %address, "listening");
    Ok(Arc::new(listener))
}

/// Raises the limit on descriptors as far as it goes, and shares it out. Also returns the shards
/// that it has to do for.
pub fn descriptors(config: &Config) -> Result<(Descriptors, u16), NodeError> {
    let (cores, admin_core) = config.layout(&allowed_cpus());
    let stamped = Stamp::read(&config.data_dir)?.and_then(|(stamp, _)| stamp.phase.identity());
    let shards = stamped.map(|own| own.shards).or(config.shards).unwrap_or(cores.len() as u16);
    let descriptors = Descriptors {
        limit: host::raise_limit(Resource::RLIMIT_NOFILE),
        executors: cores.len() as u64 + u64::from(!cores.contains(&admin_core)),
        peers: config.peers.len().saturating_sub(1) as u64,
    };
    Ok((descriptors, shards))
}

fn start(
    config: &Config,
    salvage: bool,
) -> Result<(Node, signal_hook::iterator::Signals), NodeError> {
    let signals = signal_hook::iterator::Signals::new([SIGTERM, SIGINT]);
    let signals =
        signals.map_err(|error| NodeError::Host(format!("cannot handle signals: {error}")))?;
    let tokens = config.tokens_file.as_deref().map(Tokens::load).transpose();
    let tokens =
        tokens.map_err(|problem| NodeError::Mismatch(format!("tokens_file: {problem}")))?;
    let tls = tls::load(config).map_err(NodeError::Mismatch)?;
    if config
        .peer_secret
        .as_ref()
        .zip(tokens.as_ref())
        .is_some_and(|(secret, tokens)| tokens.find(secret.as_bytes()).is_some())
    {
        return Err(NodeError::Mismatch(
            "peer_secret is also a client token; give the nodes a secret of their own".to_owned(),
        ));
    }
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

    let client_listener = bind("client", config.listen_client)?;
    let listed = config.peers.iter().map(|own| {
        (own.node_id, Addresses { client: own.client.clone(), peer: Some(own.peer.clone()) })
    });
    let client = client_listener.local_addr().unwrap_or(config.listen_client).to_string();
    let addresses = [(config.node_id, Addresses { client, peer: None })].into_iter().chain(listed);
    let server = Arc::new(Server {
        node_id: config.node_id,
        started: Instant::now(),
        client_listener,
        ws_listener: config.listen_ws.map(|address| bind("ws", address)).transpose()?,
        ws_origins: config.ws_origins.clone(),
        tokens,
        tls: tls.clone(),
        addresses: Arc::new(addresses.collect()),
        max_connections: config.max_connections.min(room),
        credit_initial_count: config.credit_initial_count,
        poll_max_wait_ms: config.poll_max_wait_ms,
        buffer_bytes: config.policy.connection_bytes() as usize,
        table: Table::new(cores.len()),
    });
    let others = config.peers.iter().filter(|peer| peer.node_id != config.node_id);
    let peers: Vec<_> =
        others.map(|peer| Peer { node_id: peer.node_id, address: peer.peer.clone() }).collect();
    let cluster = match (config.listen_peer, &config.peer_secret) {
        (Some(address), Some(secret)) if !peers.is_empty() => Some(Cluster {
            peers,
            secret: secret.clone().into(),
            listener: bind("peer", address)?,
            tls,
        }),
        _ => None,
    };
    let endpoints = Arc::new(Endpoints {
        health: config.listen_health.map(|address| bind("health", address)).transpose()?,
        admin: bind("admin", config.listen_admin)?,
        max_connections: descriptors.per_listener(shards),
        metrics_enabled: config.metrics_enabled,
        server: server.clone(),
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
    let node = Node::start(settings, data_dir, move |core| {
        if core.is_admin() {
            endpoints.serve(&core);
            glommio::spawn_local(notify_ready(core.clone())).detach();
        }
        server::serve(server.clone(), core)
    })?;
    Ok((node, signals))
}

/// Tells systemd once the node has recovered. A cluster's node is ready as soon as it can meet its
/// peers, since those may be started only after it.
async fn notify_ready(core: mortarmq_shards::runtime::Core) {
    while !core.is_clustered()
        && core.health().tier == mortarmq_shards::model::Health::STARTING.tier
    {
        glommio::timer::sleep(Duration::from_millis(10)).await;
    }
    _ = sd_notify::notify(false, &[sd_notify::NotifyState::Ready]);
}

fn wait((node, mut signals): (Node, signal_hook::iterator::Signals)) -> Result<(), NodeError> {
    let stop = node.stopper();
    std::thread::spawn(move || {
        signals.forever().next();
        tracing::info!("draining");
        _ = sd_notify::notify(false, &[sd_notify::NotifyState::Stopping]);
        stop();
        let started = Instant::now();
        // At a terminal, a second Ctrl-C means now.
        while started.elapsed() < STOP
            && !(signals.pending().any(|signal| signal == SIGINT)
                && std::io::stderr().is_terminal())
        {
            std::thread::sleep(Duration::from_millis(50));
        }
        tracing::error!("stopping without a checkpoint; the next start replays the log");
        std::process::exit(1);
    });
    node.wait()
}

//! Checks that the keys fit each other and the host.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use super::settings::{Config, SHARD_DISK_MIN_BYTES, allowed_cpus};
use super::{text, value};

/// The key at fault, and what is wrong with it.
type Problem = (&'static str, String);

fn require(holds: bool, key: &'static str, otherwise: impl Into<String>) -> Result<(), Problem> {
    if holds { Ok(()) } else { Err((key, otherwise.into())) }
}

/// Also fills in `peer_secret` and `listen_peer`, where other keys imply them.
pub fn check(config: &mut Config) -> Result<(), Problem> {
    check_cpus(config, &allowed_cpus())?;
    check_cluster(config)?;
    let is_guarded = config.tokens_file.is_some() || config.allow_anonymous;
    let open = "is beyond loopback, where anyone could connect; set tokens_file, or \
                allow_anonymous = true";
    let is_safe = |address: SocketAddr| is_guarded || address.ip().to_canonical().is_loopback();
    require(is_safe(config.listen_client), "listen_client", open)?;
    require(config.listen_ws.is_none_or(is_safe), "listen_ws", open)?;
    require(config.listen_kafka.is_none_or(is_safe), "listen_kafka", open)?;
    require(config.listen_sqs.is_none_or(is_safe), "listen_sqs", open)?;
    let mut ids = config.peers.iter().map(|peer| peer.node_id).chain([config.node_id]);
    let ids_fit = config.listen_kafka.is_none() || ids.all(|id| i32::try_from(id).is_ok());
    require(
        ids_fit,
        "listen_kafka",
        "Kafka's protocol needs every node_id to be below 2147483648",
    )?;
    let (cert, key) = (config.tls_cert_file.is_some(), config.tls_key_file.is_some());
    let authority = config.tls_ca_file.is_some();
    require(key || !cert, "tls_cert_file", "needs tls_key_file too")?;
    require(cert || !key, "tls_key_file", "needs tls_cert_file too")?;
    require(cert || !authority, "tls_ca_file", "needs tls_cert_file and tls_key_file too")?;
    let shards = config.shards.map_or(config.cpus().0.len() as u64, u64::from);
    let roomy = config.policy.disk_max_bytes.is_none_or(|cap| cap >= shards * SHARD_DISK_MIN_BYTES);
    let least = format!("must be at least 4 MiB for each of the {shards} shards");
    require(roomy, "disk_max_bytes", least)
}

fn check_cpus(config: &Config, allowed: &[usize]) -> Result<(), Problem> {
    let foreign = format!("this process may only use CPUs {allowed:?}; choose among them");
    require(config.admin_core.is_none_or(|cpu| allowed.contains(&cpu)), "admin_core", &foreign)?;
    let Some(cores) = &config.cores else { return Ok(()) };
    require(!cores.is_empty(), "cores", "list at least one CPU, or remove the key")?;
    require(cores.iter().all(|cpu| allowed.contains(cpu)), "cores", foreign)?;
    require(BTreeSet::from_iter(cores).len() == cores.len(), "cores", "list each CPU once")
}

fn check_cluster(config: &mut Config) -> Result<(), Problem> {
    if let Some(file) = &config.peer_secret_file {
        let key = "peer_secret_file";
        require(config.peer_secret.is_none(), key, "peer_secret is set too; keep one of them")?;
        let secret = text::read(file).map_err(|problem| (key, problem))?.trim().to_owned();
        require(!secret.is_empty(), key, "the file is empty; put a long random secret in it")?;
        config.peer_secret = Some(secret);
    }
    let no_secret = "needs peer_secret or peer_secret_file, the same on every node";
    if !config.join.is_empty() {
        let listens = config.listen_peer.is_some() || !config.peers.is_empty();
        require(config.peer_secret.is_some(), "join", no_secret)?;
        require(listens, "join", "needs listen_peer, where the members reach this node")?;
    }
    if config.peers.is_empty() {
        return Ok(());
    }
    require(config.peer_secret.is_some(), "peers", no_secret)?;
    let unlisted = format!("peers has no entry for node {}; list this node too", config.node_id);
    let listed = &config.own_entry().ok_or(("node_id", unlisted))?.peer;
    if config.listen_peer.is_none() {
        let unresolved =
            |_| ("peers", format!("cannot resolve {listed:?}; fix it, or set listen_peer"));
        config.listen_peer = Some(value::address(&listed.as_str().into()).map_err(unresolved)?);
    }
    Ok(())
}

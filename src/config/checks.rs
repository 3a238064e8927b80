//! What no single key can tell: whether the keys fit each other and the host.

use std::net::SocketAddr;

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

use super::{Config, text, value};

/// The key at fault, and what is wrong with it.
type Problem = (&'static str, String);

/// With this many CPUs, one is set aside for the admin core.
const DEDICATED_FROM: usize = 4;

/// The CPUs that this process may run on.
pub fn allowed_cpus() -> Vec<usize> {
    let allowed = sched_getaffinity(Pid::from_raw(0));
    allowed.map_or(vec![0], |set| {
        (0..CpuSet::count()).filter(|cpu| set.is_set(*cpu) == Ok(true)).collect()
    })
}

fn require(holds: bool, key: &'static str, otherwise: impl Into<String>) -> Result<(), Problem> {
    if holds { Ok(()) } else { Err((key, otherwise.into())) }
}

impl Config {
    pub(super) fn check(&mut self) -> Result<(), Problem> {
        self.check_cpus(&allowed_cpus())?;
        self.check_cluster()?;
        let open = "is beyond loopback, where anyone could connect; set tokens_file, or \
                    allow_anonymous = true";
        let is_safe = |address: SocketAddr| {
            address.ip().to_canonical().is_loopback()
                || self.tokens_file.is_some()
                || self.allow_anonymous
        };
        require(is_safe(self.listen_client), "listen_client", open)?;
        require(self.listen_ws.is_none_or(is_safe), "listen_ws", open)?;
        let (cert, key) = (self.tls_cert_file.is_some(), self.tls_key_file.is_some());
        require(key || !cert, "tls_cert_file", "needs tls_key_file too")?;
        require(cert || !key, "tls_key_file", "needs tls_cert_file too")?;
        require(
            cert || self.tls_ca_file.is_none(),
            "tls_ca_file",
            "needs tls_cert_file and tls_key_file too",
        )?;
        let shards = self.shards.map_or(self.layout(&allowed_cpus()).0.len() as u64, u64::from);
        let roomy = self.policy.disk_max_bytes.is_none_or(|cap| cap >= shards * (4 << 20));
        require(
            roomy,
            "disk_max_bytes",
            format!("must be at least 4 MiB for each of the {shards} shards"),
        )
    }

    fn check_cpus(&self, allowed: &[usize]) -> Result<(), Problem> {
        let foreign = format!("this process may only use CPUs {allowed:?}; choose among them");
        require(self.admin_core.is_none_or(|cpu| allowed.contains(&cpu)), "admin_core", &foreign)?;
        let Some(cores) = &self.cores else { return Ok(()) };
        require(!cores.is_empty(), "cores", "list at least one CPU, or remove the key")?;
        require(cores.iter().all(|cpu| allowed.contains(cpu)), "cores", foreign)?;
        require(
            cores.iter().enumerate().all(|(at, cpu)| !cores[..at].contains(cpu)),
            "cores",
            "list each CPU once",
        )
    }

    fn check_cluster(&mut self) -> Result<(), Problem> {
        if let Some(file) = &self.peer_secret_file {
            require(
                self.peer_secret.is_none(),
                "peer_secret_file",
                "peer_secret is set too; keep one of them",
            )?;
            let secret = text::read(file).map_err(|problem| ("peer_secret_file", problem))?;
            require(
                !secret.trim().is_empty(),
                "peer_secret_file",
                "the file is empty; put a long random secret in it",
            )?;
            self.peer_secret = Some(secret.trim().to_owned());
        }
        if self.peers.is_empty() {
            return Ok(());
        }
        require(
            self.peer_secret.is_some(),
            "peers",
            "needs peer_secret or peer_secret_file, the same on every node",
        )?;
        let own = self.peers.iter().find(|peer| peer.node_id == self.node_id);
        let own = own.ok_or((
            "node_id",
            format!("peers has no entry for node {}; list this node too", self.node_id),
        ))?;
        if self.listen_peer.is_none() {
            let unresolved =
                |_| ("peers", format!("cannot resolve {:?}; fix it, or set listen_peer", own.peer));
            self.listen_peer = Some(value::address(&own.peer.as_str().into()).map_err(unresolved)?);
        }
        Ok(())
    }

    /// The CPUs of the shard executors, and of the admin core.
    pub fn layout(&self, allowed: &[usize]) -> (Vec<usize>, usize) {
        let mut cores = self.cores.clone().unwrap_or_else(|| allowed.to_vec());
        let dedicated = allowed.len() >= DEDICATED_FROM;
        // On a small host, an admin core that was not asked for stays off the CPUs left to others.
        let admin = self.admin_core.unwrap_or(if dedicated { allowed[0] } else { cores[0] });
        if dedicated && cores.len() > 1 {
            cores.retain(|cpu| *cpu != admin);
        }
        cores.truncate(mortarmq_shards::model::MAX_SHARDS.into());
        (cores, admin)
    }
}

//! Tells a node that is slow from one that has been replaced.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use super::connection::Connection;
use super::dialer::{Dialer, LEADER_GET, SUSPICION};
use super::error::Error;
use crate::protocol::{Reply, Request};

/// After this much silence a connection is given up, even if no other node knows of a new leader.
pub(super) const SILENCE: Duration = Duration::from_secs(15);

pub(super) struct Watchdog {
    dialer: Arc<Dialer>,
    /// The node that it watches.
    node_id: Option<u64>,
    /// How long it stays with a node that the others still hear, once they have a later leader.
    pub grace: Duration,
    heard: Instant,
    /// When the node last answered while it knew of a leader.
    trusted: Instant,
    /// One task for each server, which ends when that server knows of a later leader, or has
    /// given the node up.
    probes: Option<JoinSet<()>>,
}

impl Watchdog {
    pub fn new(dialer: Arc<Dialer>, connection: &Connection) -> Self {
        let (node_id, grace) = (connection.node_id, Duration::ZERO);
        Self {
            dialer,
            node_id,
            grace,
            heard: Instant::now(),
            trusted: Instant::now(),
            probes: None,
        }
    }

    /// Call it when the node has answered, or no answer is awaited. If the node knows of no leader,
    /// the other servers are still asked for one.
    pub fn reset(&mut self, epoch: Option<u64>) {
        self.heard = Instant::now();
        if epoch.is_some() {
            (self.trusted, self.probes) = (self.heard, None);
        }
    }

    /// Returns once the connection should be given up. Dropping it loses nothing.
    pub async fn expired(&mut self, epoch: Option<u64>) -> Error {
        if self.probes.is_none() {
            sleep_until(self.trusted + SUSPICION).await;
        }
        let watched = (self.node_id, self.trusted + self.grace);
        let probe = |address| await_leader(self.dialer.clone(), address, epoch, watched);
        let probes = self
            .probes
            .get_or_insert_with(|| self.dialer.servers().into_iter().map(probe).collect());
        Error::Unreachable(match timeout_at(self.heard + SILENCE, probes.join_next()).await {
            Ok(_) => "another node has taken over".to_owned(),
            Err(_) => "the broker stopped answering; check its log and its host".to_owned(),
        })
    }
}

/// Returns once the node at `address` follows a later leader than `epoch`, or has a leader and no
/// longer hears the `watched` node.
async fn await_leader(
    dialer: Arc<Dialer>,
    address: String,
    epoch: Option<u64>,
    (watched, grace_end): (Option<u64>, Instant),
) {
    let is_replaced = |other: &Connection| {
        (other.epoch > epoch && Instant::now() >= grace_end)
            || (other.epoch.is_some() && watched.is_some_and(|id| other.unheard.contains(&id)))
    };
    while poll_for_leader(&dialer, &address, is_replaced).await.is_none() {
        sleep(SUSPICION / 4).await;
    }
}

/// As [`await_leader`], over one connection. Returns `None` if that fails first.
async fn poll_for_leader(
    dialer: &Dialer,
    address: &str,
    is_replaced: impl Fn(&Connection) -> bool,
) -> Option<()> {
    let mut connection = timeout(SUSPICION, dialer.open(address.to_owned())).await.ok()?.ok()?;
    while !is_replaced(&connection) {
        sleep(SUSPICION / 8).await;
        let answer = timeout(SUSPICION, connection.admin(LEADER_GET)).await.ok()?.ok()?;
        connection.learn(&answer);
    }
    Some(())
}

/// Sends a request and waits for its answer, unless the node falls silent or is replaced. One that
/// is not `repeatable` gains nothing by moving to a new leader, which it may itself have chosen.
pub(super) async fn watched_call<T>(
    dialer: &Arc<Dialer>,
    connection: &mut Connection,
    request: Request<'_>,
    repeatable: bool,
    take: fn(Reply<'_>) -> Option<T>,
) -> Result<T, Error> {
    let (mut watchdog, epoch) = (Watchdog::new(dialer.clone(), connection), connection.epoch);
    if !repeatable {
        watchdog.trusted += SILENCE / 3;
    }
    let outcome = tokio::select! {
        biased;
        outcome = connection.call(request, take) => outcome,
        error = watchdog.expired(epoch) => Err(error),
    };
    outcome.map_err(|error| error.unless_stale(epoch))
}

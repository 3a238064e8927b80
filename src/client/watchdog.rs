//! Tells a node that is slow from one that has been replaced.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::dialer::{Dialer, SUSPICION};
use super::error::Error;

/// After this much silence a connection is given up, even if no other node knows of a new leader.
pub(super) const SILENCE: Duration = Duration::from_secs(15);

pub(super) struct Watchdog {
    dialer: Arc<Dialer>,
    heard: Instant,
    /// When the node last answered while it knew of a leader.
    trusted: Instant,
    /// One task for each server, which ends when that server knows of a later leader.
    probes: Option<JoinSet<()>>,
}

impl Watchdog {
    pub fn new(dialer: Arc<Dialer>) -> Self {
        Self { dialer, heard: Instant::now(), trusted: Instant::now(), probes: None }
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
        let probe = |address: &String| {
            let (dialer, address) = (self.dialer.clone(), address.clone());
            async move { dialer.await_leader(address, epoch).await }
        };
        let probes =
            self.probes.get_or_insert_with(|| self.dialer.servers().iter().map(probe).collect());
        Error::Unreachable(match timeout_at(self.heard + SILENCE, probes.join_next()).await {
            Ok(_) => "another node has taken over".to_owned(),
            Err(_) => "the broker stopped answering; check its log and its host".to_owned(),
        })
    }
}

/// Waits for an answer, unless the node falls silent or is replaced. A request that is not
/// `repeatable` gains nothing by moving to a new leader, which it may itself have chosen.
pub(super) async fn watched<T>(
    dialer: &Arc<Dialer>,
    epoch: Option<u64>,
    repeatable: bool,
    answer: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let mut watchdog = Watchdog::new(dialer.clone());
    if !repeatable {
        watchdog.trusted += SILENCE / 3;
    }
    let outcome = tokio::select! {
        biased;
        outcome = answer => outcome,
        error = watchdog.expired(epoch) => Err(error),
    };
    outcome.map_err(|error| error.unless_stale(epoch)).inspect_err(|error| dialer.learn(error))
}

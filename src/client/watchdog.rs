//! Tells a node that is slow from one that has been replaced.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::Error;
use super::dialer::Dialer;

/// After this much silence the other nodes are asked whether there is a new leader.
pub(super) const SUSPICION: Duration = Duration::from_millis(400);
/// After this much, the connection is given up whatever they say.
pub(super) const SILENCE: Duration = Duration::from_secs(15);

pub(super) struct Watchdog {
    dialer: Arc<Dialer>,
    heard: Instant,
    /// When it was last heard to have a leader.
    trusted: Instant,
    /// One for each node, which ends when that knows of a later leader.
    scouts: Option<JoinSet<()>>,
}

impl Watchdog {
    pub fn new(dialer: Arc<Dialer>) -> Self {
        Self { dialer, heard: Instant::now(), trusted: Instant::now(), scouts: None }
    }

    /// The node has answered, or owes no answer. If it has no leader, the search goes on.
    pub fn reset(&mut self, epoch: Option<u64>) {
        self.heard = Instant::now();
        if epoch.is_some() {
            (self.trusted, self.scouts) = (self.heard, None);
        }
    }

    /// Returns once the connection should be given up. Dropping it loses nothing.
    pub async fn bark(&mut self, epoch: Option<u64>) -> Error {
        if self.scouts.is_none() {
            sleep_until(self.trusted + SUSPICION).await;
        }
        let scout = |address: &String| {
            let (dialer, address) = (self.dialer.clone(), address.clone());
            async move { dialer.await_leader(address, epoch).await }
        };
        let scouts = self
            .scouts
            .get_or_insert_with(|| self.dialer.options.servers.iter().map(scout).collect());
        Error::Unreachable(match timeout_at(self.heard + SILENCE, scouts.join_next()).await {
            Ok(_) => "another node has taken over".to_owned(),
            Err(_) => "the broker stopped answering; check its log and its host".to_owned(),
        })
    }
}

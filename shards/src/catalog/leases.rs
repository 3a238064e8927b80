//! The leases under which nodes serve requests from their own snapshots of the catalog.
//!
//! The catalog's leader answers a change once each node has handed it to all its executors, or has
//! let its lease run out. So no request that is sent after the answer meets an older snapshot.

use std::collections::BTreeMap;

use itertools::Itertools;

use crate::replication::{CatalogLease, Following};

/// How long a lease lasts at most, and so how long a change waits for a node that has died.
pub const LEASE_MS: u64 = 2000;
/// A leader grants nothing unless a majority has followed it within this time.
const MAJORITY_MS: u64 = 500;
/// Allows for clocks that run at different rates.
const DRIFT_MS: u64 = 20;

#[derive(Debug, Default)]
pub struct CatalogLeases {
    /// The last entry that each node's executors are known to have. Followers keep this too, so
    /// that a new leader need not wait for the old one's lease if nothing has changed.
    installed: BTreeMap<u64, u64>,
    /// The term in which this node leads, and since when.
    leading: Option<(u64, u64)>,
    holders: BTreeMap<u64, LeaseHolder>,
}

/// A node that has asked in this term. Its times are by the leader's clock.
#[derive(Debug, Default)]
struct LeaseHolder {
    /// The index and the end of its last lease.
    index: u64,
    until_ms: u64,
    /// It still followed this leader after this time.
    followed_ms: Option<u64>,
    has_stopped: bool,
}

impl CatalogLeases {
    /// Says in which term this node leads, if it does.
    pub fn set_term(&mut self, term: Option<u64>, now_ms: u64) {
        if self.leading.map(|(term, _)| term) != term {
            (self.leading, self.holders) = (term.map(|term| (term, now_ms)), BTreeMap::new());
        }
    }

    /// Takes a node's report. If this node leads, returns its term and its answer. `changed` is the
    /// index of the last change, and `voters` are the catalog's voters besides the leader.
    pub fn hear(
        &mut self,
        from: u64,
        following: Following,
        changed: u64,
        voters: &[u64],
        now_ms: u64,
    ) -> Option<(u64, CatalogLease)> {
        let has_stopped = following.installed == u64::MAX;
        if !has_stopped {
            self.installed.insert(from, following.installed);
        }
        let (term, _) = self.leading?;
        let holder = self.holders.entry(from).or_default();
        let echo = following.echo.filter(|(echoed_term, _)| *echoed_term == term);
        holder.followed_ms = holder.followed_ms.max(echo.map(|(_, sent_ms)| sent_ms));
        holder.has_stopped = has_stopped;

        // No other leader was elected before this time, and each waits a lease from its election.
        let led_ms = self.majority_followed_ms(voters, now_ms);
        let Some(led_ms) = led_ms.filter(|led_ms| now_ms <= led_ms + MAJORITY_MS) else {
            return Some((term, CatalogLease::Unsure));
        };
        let holder = self.holders.entry(from).or_default();
        // Otherwise a node that cannot keep up would hold up every change, and not just one.
        if following.installed < holder.index {
            return Some((term, CatalogLease::Behind));
        }
        (holder.index, holder.until_ms) = (changed, led_ms + LEASE_MS);
        let until_ms = following.asked_ms + holder.until_ms - now_ms - DRIFT_MS;
        Some((term, CatalogLease::Granted { index: changed, until_ms }))
    }

    fn majority_followed_ms(&self, voters: &[u64], now_ms: u64) -> Option<u64> {
        let followed = voters.iter().filter_map(|id| self.holders.get(id)?.followed_ms);
        followed.chain([now_ms]).sorted().nth_back(voters.len().div_ceil(2))
    }

    pub fn has_installed(&self, node_id: u64, index: u64) -> bool {
        self.installed.get(&node_id).copied().unwrap_or(0) >= index
    }

    /// Whether a node is known to hold no lease, from this leader or an earlier one.
    pub fn has_run_out(&self, node_id: u64, now_ms: u64) -> bool {
        let Some((_, since_ms)) = self.leading else { return false };
        let holder = self.holders.get(&node_id);
        holder.is_some_and(|holder| holder.has_stopped)
            || now_ms >= holder.map_or(0, |holder| holder.until_ms).max(since_ms + LEASE_MS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TERM: u64 = 7;

    /// Node 1 has led nodes 2 and 3 since time 0.
    fn leader() -> CatalogLeases {
        let mut leases = CatalogLeases::default();
        leases.set_term(Some(TERM), 0);
        leases
    }

    /// The answer to a node whose clock agrees, when entry 5 was the last change.
    fn ask(
        leases: &mut CatalogLeases,
        from: u64,
        installed: u64,
        echo_ms: u64,
        now_ms: u64,
    ) -> CatalogLease {
        let following = Following { installed, asked_ms: now_ms, echo: Some((TERM, echo_ms)) };
        leases.hear(from, following, 5, &[2, 3], now_ms).unwrap().1
    }

    #[test]
    fn a_lease_ends_at_its_node_before_the_leader_counts_it_out() {
        let mut leases = leader();
        let granted = CatalogLease::Granted { index: 5, until_ms: 9000 + LEASE_MS - DRIFT_MS };
        assert_eq!(ask(&mut leases, 2, 4, 9000, 9200), granted);
        assert!(!leases.has_installed(2, 5) && !leases.has_run_out(2, 8999 + LEASE_MS));
        assert!(leases.has_run_out(2, 9000 + LEASE_MS));
    }

    #[test]
    fn a_leader_that_was_frozen_grants_nothing_on_old_reports() {
        assert_eq!(ask(&mut leader(), 2, 5, 1000, 9000), CatalogLease::Unsure);
    }

    #[test]
    fn a_node_that_lags_is_not_renewed_until_it_has_caught_up() {
        let mut leases = leader();
        ask(&mut leases, 2, 4, 100, 200);
        assert_eq!(ask(&mut leases, 2, 4, 200, 400), CatalogLease::Behind);
        assert!(matches!(ask(&mut leases, 2, 5, 400, 600), CatalogLease::Granted { .. }));
    }

    #[test]
    fn a_new_leader_waits_out_the_leases_of_the_last_unless_their_nodes_have_stopped() {
        let mut leases = leader();
        ask(&mut leases, 2, u64::MAX, 0, 100);
        assert!(leases.has_run_out(2, 100) && !leases.has_run_out(3, LEASE_MS - 1));
        assert!(leases.has_run_out(3, LEASE_MS));
    }
}

//! Hands each state of the catalog to the node's executors, and says until when they may trust it.

use std::collections::BTreeMap;

use super::leases::LEASE_MS;
use super::snapshot::CatalogSnapshot;
use super::state::Catalog;
use crate::model::TICK_MS;
use crate::replication::{CatalogLease, Following};

const RENEW_TICKS: u64 = 200 / TICK_MS;
/// A node that has had no sure answer for this long serves what it has. That is less than a lease,
/// so that reads do not pause when the majority is lost.
const SILENT_TICKS: u64 = 1200 / TICK_MS;
/// One that hears the leader, but has failed to catch up for this long, *withholds* its catalog: its
/// executors get an empty one, so requests get an error that clients retry. What it has could let a
/// former owner in, since changes are being answered without it.
const BEHIND_TICKS: u64 = 10_000 / TICK_MS;

pub struct SnapshotFacts {
    pub cluster_id: u64,
    pub kafka_addresses: BTreeMap<u64, String>,
    pub has_started: bool,
    pub is_recovered: bool,
    pub is_claimed: bool,
}

/// It counts in ticks, so that a node that was frozen asks again before it gives up.
#[derive(Debug, Default)]
pub struct CatalogFeed {
    handed: CatalogSnapshot,
    /// The last entry that all executors have.
    installed: u64,
    /// The index and the end of a lease that waits for that entry.
    offered: Option<(u64, u64)>,
    confirmed_until_ms: u64,
    given_up_until_ms: u64,
    echo: Option<(u64, u64)>,
    ticks: u64,
    silent_ticks: u64,
    behind_ticks: u64,
    pub is_withheld: bool,
}

impl CatalogFeed {
    /// Says whether it is time to report.
    pub fn tick(&mut self, now_ms: u64) -> bool {
        let is_confirmed = now_ms < self.confirmed_until_ms;
        (self.ticks, self.silent_ticks) = (self.ticks + 1, self.silent_ticks + 1);
        let is_silent = self.silent_ticks >= SILENT_TICKS;
        self.behind_ticks = if is_confirmed || is_silent { 0 } else { self.behind_ticks + 1 };
        if !is_silent && self.behind_ticks < BEHIND_TICKS {
            self.given_up_until_ms = 0;
        } else if self.given_up_until_ms < now_ms + LEASE_MS / 2 {
            self.given_up_until_ms = now_ms + LEASE_MS;
        }
        self.ticks.is_multiple_of(RENEW_TICKS) || !(is_confirmed || is_silent)
    }

    /// The report of a node whose replica is in `term`, and has applied the entry at `applied`.
    pub fn following(&self, term: u64, applied: u64, now_ms: u64) -> Following {
        let echo = self.echo.filter(|(leaders_term, _)| *leaders_term == term);
        // No executor serves from an older entry then, and the leader would never renew without it.
        let installed = if self.is_withheld { applied } else { self.installed };
        Following { installed, asked_ms: now_ms, echo }
    }

    /// Every executor has the entry at `index`. Says whether that is news.
    pub fn on_installed(&mut self, index: u64) -> bool {
        // Two of these can overtake each other, and a salvage can take the catalog back.
        let installed = self.installed.max(index).min(self.handed.index);
        std::mem::replace(&mut self.installed, installed) != installed
    }

    pub fn on_lease(&mut self, term: u64, sent_ms: u64, lease: CatalogLease) {
        self.echo = Some((term, sent_ms));
        match lease {
            CatalogLease::Granted { index, until_ms } => {
                (self.offered, self.silent_ticks) = (Some((index, until_ms)), 0)
            }
            CatalogLease::Behind => self.silent_ticks = 0,
            CatalogLease::Unsure => {}
        }
    }

    /// The next snapshot, if anything in it has changed. `index` is the last applied entry.
    pub fn poll(
        &mut self,
        (catalog, index): (&mut Catalog, u64),
        is_alone: bool,
        node: SnapshotFacts,
    ) -> Option<CatalogSnapshot> {
        if let Some((_, until_ms)) = self.offered.take_if(|(needed, _)| *needed <= index) {
            self.confirmed_until_ms = self.confirmed_until_ms.max(until_ms);
        }
        self.is_withheld = self.behind_ticks >= BEHIND_TICKS && !is_alone;
        let times = match (node.has_started, is_alone) {
            (false, _) => (0, 0),
            (true, true) => (u64::MAX, u64::MAX),
            _ if self.is_withheld => (0, self.given_up_until_ms),
            _ => (self.confirmed_until_ms, self.confirmed_until_ms.max(self.given_up_until_ms)),
        };
        let (catalog, index, is_recovered) = match self.is_withheld {
            true => (&mut Catalog::default(), 0, false),
            false => (catalog, index, node.is_recovered),
        };
        let last = &mut self.handed;
        if last.index != index || last.cluster_id != node.cluster_id {
            last.set_catalog(catalog, index);
        } else if (last.confirmed_until_ms, last.usable_until_ms) == times
            && (last.is_recovered, last.is_claimed) == (is_recovered, node.is_claimed)
            && last.kafka_addresses == node.kafka_addresses
        {
            return None;
        }
        (last.confirmed_until_ms, last.usable_until_ms) = times;
        (last.is_recovered, last.is_claimed) = (is_recovered, node.is_claimed);
        last.cluster_id = node.cluster_id;
        last.kafka_addresses.clone_from(&node.kafka_addresses);
        Some(last.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Until when the executors' snapshot is confirmed, and usable, once entry `index` is applied.
    fn times(feed: &mut CatalogFeed, index: u64) -> (u64, u64) {
        let node = SnapshotFacts {
            cluster_id: 0,
            kafka_addresses: BTreeMap::new(),
            has_started: true,
            is_recovered: true,
            is_claimed: false,
        };
        feed.poll((&mut Catalog::default(), index), false, node);
        (feed.handed.confirmed_until_ms, feed.handed.usable_until_ms)
    }

    #[test]
    fn a_lease_counts_only_once_its_entry_is_applied() {
        let mut feed = CatalogFeed::default();
        feed.on_lease(1, 0, CatalogLease::Granted { index: 5, until_ms: 2000 });
        assert_eq!([4, 5].map(|index| times(&mut feed, index)), [(0, 0), (2000, 2000)]);
    }

    #[test]
    fn reads_do_not_pause_when_the_leader_falls_silent() {
        let mut feed = CatalogFeed::default();
        feed.on_lease(1, 0, CatalogLease::Granted { index: 1, until_ms: 1500 });
        for now_ms in (0..60_000).step_by(TICK_MS as usize) {
            feed.tick(now_ms);
            let (confirmed_until_ms, usable_until_ms) = times(&mut feed, 1);
            assert!(confirmed_until_ms == 1500 && usable_until_ms > now_ms + TICK_MS, "{now_ms}");
        }
    }

    #[test]
    fn a_node_that_hears_the_leader_but_lags_never_serves_its_old_catalog() {
        let mut feed = CatalogFeed::default();
        for now_ms in (0..20_000).step_by(TICK_MS as usize) {
            feed.on_lease(1, now_ms, CatalogLease::Behind);
            feed.tick(now_ms);
            let (_, usable_until_ms) = times(&mut feed, 4);
            assert!(usable_until_ms <= now_ms || feed.handed.index == 0, "{now_ms}");
        }
        // Requests are refused rather than held, until it has caught up.
        assert!(feed.handed.usable_until_ms > 20_000 && !feed.handed.is_recovered);
        assert_eq!(feed.following(1, 5, 20_000).installed, 5);
        feed.on_lease(1, 20_000, CatalogLease::Granted { index: 5, until_ms: 22_000 });
        assert_eq!(times(&mut feed, 5).0, 0, "an empty catalog is never confirmed");
        feed.tick(20_000);
        assert_eq!((times(&mut feed, 5), feed.handed.index), ((22_000, 22_000), 5));
    }

    #[test]
    fn a_node_that_was_frozen_waits_for_a_new_lease() {
        let mut feed = CatalogFeed::default();
        feed.on_lease(1, 0, CatalogLease::Granted { index: 1, until_ms: 2000 });
        assert!(feed.tick(60_000));
        assert_eq!(times(&mut feed, 1), (2000, 2000));
    }
}

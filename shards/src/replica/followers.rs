//! What a leader knows of its followers, and how it feeds those that are behind.

use raft::StateRole;

use super::snapshot::Offered;
use super::{Machine, Replica};
use crate::model::Now;
use crate::model::report::FollowerReport;

/// A follower is in sync if it has all that the leader had this long ago.
const LAG_MAX_MS: u64 = 1000;
/// Entries are kept on disk for a follower that has been away no longer than this.
const AWAY_MAX_MS: u64 = 60_000;
const SNAPSHOT_MIN_BYTES: u64 = 32 << 20;
const SNAPSHOT_STREAMS_MAX: usize = 64;

pub(super) struct Follower {
    pub heard_ms: u64,
    /// The latest time by which it is known to have had all of the leader's entries.
    synced_ms: Option<u64>,
    /// The leader's last index, and when that was sampled. Once the follower has that entry, it
    /// counts as in sync as of that time.
    mark: (u64, u64),
    pub admission: Option<Admission>,
    pub offered: Option<Offered>,
}

/// How far a follower that lost its log has come in being admitted again.
#[derive(Clone, Copy)]
pub(super) struct Admission {
    pub nonce: u64,
    /// The entry that has to commit without it.
    pub index: u64,
    pub granted: bool,
}

impl Follower {
    pub fn awaits_admission(&self) -> bool {
        self.admission.is_some_and(|admission| !admission.granted)
    }

    pub fn is_in_sync(&self, now: Now) -> bool {
        self.synced_ms.is_some_and(|synced_ms| now.ms() - synced_ms <= LAG_MAX_MS)
    }

    pub fn forget_progress(&mut self) {
        (self.synced_ms, self.offered) = (None, None);
    }
}

impl Replica {
    /// Whether it leads, and some voter is away or behind.
    pub fn has_laggard(&self) -> bool {
        self.followers
            .iter()
            .any(|(id, follower)| !follower.is_in_sync(self.now) && self.is_voter(*id))
    }

    /// Whether it leads, and this follower is in sync.
    pub fn is_in_sync(&self, id: u64) -> bool {
        self.followers.get(&id).is_some_and(|follower| follower.is_in_sync(self.now))
    }

    /// Whether it leads, and has just heard from this follower.
    pub fn hears(&self, id: u64) -> bool {
        self.followers
            .get(&id)
            .is_some_and(|follower| self.now.ms() - follower.heard_ms <= LAG_MAX_MS)
    }

    /// Whether it leads, and has heard from this follower after some time.
    pub fn has_heard_since(&self, id: u64, since_ms: u64) -> bool {
        self.followers.get(&id).is_some_and(|follower| follower.heard_ms > since_ms)
    }

    /// How far behind each follower is.
    pub fn follower_reports(&self) -> Vec<FollowerReport> {
        let report = |(&node_id, follower): (_, &Follower)| FollowerReport {
            node_id,
            lag_entries: self.last_index() - self.matched(node_id),
            lag_ms: self.now.ms() - follower.synced_ms.unwrap_or(follower.mark.1),
        };
        self.followers.iter().map(report).collect()
    }

    pub(super) fn matched(&self, id: u64) -> u64 {
        self.node.raft.prs().get(id).map_or(0, |progress| progress.matched)
    }

    /// The last entry that every follower has.
    pub(super) fn replicated(&self) -> u64 {
        self.followers.keys().map(|id| self.matched(*id)).min().unwrap_or(u64::MAX)
    }

    /// The first entry that a follower is likely to ask for.
    pub(super) fn needed_from(&self) -> u64 {
        let needs = self.followers.iter().filter_map(|(id, follower)| match &follower.offered {
            Some(offered) => Some(offered.index + 1),
            None => {
                (self.now.ms() - follower.heard_ms < AWAY_MAX_MS).then(|| self.matched(*id) + 1)
            }
        });
        needs.min().unwrap_or(u64::MAX)
    }

    /// Starts or stops keeping track of followers, as leadership comes and goes.
    pub(super) fn track_leadership(&mut self) {
        let term = if self.node.raft.state == StateRole::Leader { self.term() } else { 0 };
        if std::mem::replace(&mut self.leader_term, term) != term {
            self.followers.clear();
            self.reconfigured_at = Some(0);
            self.track_configuration();
        }
    }

    /// Makes `followers` match the other voters and learners, or empties it if this replica does
    /// not lead.
    pub(super) fn track_configuration(&mut self) {
        let (heard_ms, mark) = (self.now.ms(), (self.last_index(), self.now.ms()));
        let new = || Follower { heard_ms, synced_ms: None, mark, admission: None, offered: None };
        let others = self
            .configuration
            .all()
            .filter(|id| *id != self.options.node_id && self.leader_term != 0);
        self.followers =
            others.map(|id| (id, self.followers.remove(&id).unwrap_or_else(new))).collect();
    }

    pub(super) fn heard_from(&mut self, id: u64) {
        self.track_leadership();
        let (now_ms, last, matched) = (self.now.ms(), self.last_index(), self.matched(id));
        let Some(follower) = self.followers.get_mut(&id) else { return };
        follower.heard_ms = now_ms;
        if matched >= follower.mark.0.max(follower.admission.map_or(0, |a| a.index)) {
            follower.synced_ms = Some(if matched >= last { now_ms } else { follower.mark.1 });
            follower.mark = (last, now_ms);
        }
        follower.offered.take_if(|offered| matched >= offered.index);
        if let Some(progress) = self.node.raft.mut_prs().get_mut(id) {
            // raft-rs 0.7 can step below what has matched, on a rejection that arrives late.
            progress.next_idx = progress.next_idx.max(matched + 1);
        }
    }

    pub(super) fn tick_followers(&mut self) {
        let now = self.now;
        for follower in self.followers.values_mut() {
            follower.offered.take_if(|offered| offered.is_abandoned(now));
        }
        self.pinned.retain(|_, pinned| !pinned.is_abandoned(now));
    }

    /// Acts on what Raft asked of the store, and on admissions that are due.
    pub(super) fn lead_followers(&mut self, machine: &impl Machine) {
        self.track_leadership();
        self.grant_admissions();

        if self.node.store().wanted.borrow().contains(&1) && self.prefers_snapshot() {
            let store = self.node.store();
            let is_blank = |id: &u64| {
                self.node.raft.prs().get(*id).is_some_and(|progress| progress.next_idx == 1)
            };
            store.wanted.borrow_mut().remove(&1);
            store.stranded.borrow_mut().extend(self.followers.keys().copied().filter(is_blank));
        }
        for id in self.node.store().stranded.take() {
            self.offer(id, machine);
        }
    }

    /// Whether an empty follower should get a snapshot rather than every entry. A snapshot leaves
    /// out what has been trimmed, and comes in smaller pieces. But it is read a partition at a
    /// time, which is slow if there are many.
    fn prefers_snapshot(&self) -> bool {
        self.log.held_bytes() >= SNAPSHOT_MIN_BYTES
            && self.log.ranges().iter().filter(|range| range.count() > 0).count()
                <= SNAPSHOT_STREAMS_MAX
    }

    /// Sends entries that were read from disk to the followers that wait for them.
    pub(super) fn forward(&mut self, low: u64, entries: Vec<mortarmq_storage::Entry>) {
        let end = (low + entries.len() as u64).min(self.last_index());
        self.node.mut_store().fetched = entries;
        for id in self.followers.keys().copied().collect::<Vec<_>>() {
            // Going on until Raft asks for more starts the next read while these are on their way.
            let mut sent = None;
            while let Some(next) = self.node.raft.prs().get(id).map(|progress| progress.next_idx)
                && (low..=end).contains(&next)
                && sent.replace(next) != Some(next)
            {
                self.node.raft.send_append(id);
            }
        }
        self.node.mut_store().fetched = Vec::new();
    }
}

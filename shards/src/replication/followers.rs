//! What a leader knows of its followers, and how it takes back one that is behind or has lost its
//! log.

use std::collections::BTreeMap;

use bytes::Bytes;
use itertools::Itertools;
use mortarmq_storage::{Entry, Log};

use super::machine::Machine;
use super::node::{Packets, RaftNode};
use super::offer::Offered;
use super::packet::PeerMessage;
use crate::cluster::MemberPhase;
use crate::model::Now;
use crate::reports::FollowerReport;

/// A follower is in sync if it has all that the leader had this long ago.
const LAG_MAX_MS: u64 = 1000;
/// The same, for one that is close behind.
const CLOSE_MS: u64 = 30;
/// Entries are kept on disk for a follower that has been away no longer than this.
const AWAY_MAX_MS: u64 = 60_000;
/// A follower counts as waiting for room for this long after it has said so.
const NO_ROOM_MS: u64 = 1000;
const SNAPSHOT_MIN_BYTES: u64 = 32 << 20;
const SNAPSHOT_STREAMS_MAX: usize = 64;

#[derive(Default)]
pub(super) struct Followers {
    /// The term in which the replica leads. If it is 0, there are no followers.
    term: u64,
    all: BTreeMap<u64, Follower>,
}

struct Follower {
    heard_ms: u64,
    /// The latest time by which it is known to have had all of the leader's entries.
    synced_ms: Option<u64>,
    /// The leader's last index, and when that was sampled. Once the follower has that entry, it
    /// counts as in sync as of that time.
    mark: (u64, u64),
    admission: Option<Readmission>,
    offered: Option<Offered>,
    /// While it waits for room: how many bytes of messages it could hold, and when it said so.
    fitting: Option<(u64, u64)>,
}

/// How far a follower that lost its log has come in being admitted again.
#[derive(Clone, Copy)]
struct Readmission {
    nonce: u64,
    /// The entry that has to commit without it.
    index: u64,
    granted: bool,
}

impl Followers {
    pub fn awaits_admission(&self, id: u64) -> bool {
        let admission = self.all.get(&id).and_then(|follower| follower.admission);
        admission.is_some_and(|admission| !admission.granted)
    }

    pub fn is_in_sync(&self, id: u64, now: Now) -> bool {
        let synced_ms = self.all.get(&id).and_then(|follower| follower.synced_ms);
        synced_ms.is_some_and(|synced_ms| now.ms() - synced_ms <= LAG_MAX_MS)
    }

    pub fn is_close_behind(&self, id: u64, node: &RaftNode) -> bool {
        let synced_ms = self.all.get(&id).and_then(|follower| follower.synced_ms);
        node.matched(id) >= node.last_index()
            || synced_ms.is_some_and(|synced_ms| node.now.ms() - synced_ms <= CLOSE_MS)
    }

    pub fn has_laggard(&self, node: &RaftNode) -> bool {
        self.all.keys().any(|id| !self.is_in_sync(*id, node.now) && node.is_voter(*id))
    }

    pub fn heard_ms(&self, id: u64) -> Option<u64> {
        Some(self.all.get(&id)?.heard_ms)
    }

    pub fn hears(&self, id: u64, now: Now) -> bool {
        self.heard_ms(id).is_some_and(|heard_ms| now.ms() - heard_ms <= LAG_MAX_MS)
    }

    pub fn reports(&self, node: &RaftNode) -> Vec<FollowerReport> {
        let report = |(&node_id, follower): (_, &Follower)| FollowerReport {
            node_id,
            lag_entries: node.last_index() - node.matched(node_id),
            lacks_room: follower.fitting.is_some(),
            lag_ms: node.now.ms() - follower.synced_ms.unwrap_or(follower.mark.1),
        };
        self.all.iter().map(report).collect()
    }

    pub fn successors(&self, node: &RaftNode) -> impl Iterator<Item = u64> + use<> {
        let is_ready = |id: &u64| node.is_voter(*id) && self.is_in_sync(*id, node.now);
        let is_active = |id| node.options.members.phase(id) == Some(MemberPhase::Active);
        let ready = self.all.keys().copied().filter(is_ready);
        ready.sorted_by_key(|id| (is_active(*id), node.matched(*id))).rev()
    }

    /// The last entry that every follower has.
    pub fn replicated(&self, node: &RaftNode) -> u64 {
        self.all.keys().map(|id| node.matched(*id)).min().unwrap_or(u64::MAX)
    }

    /// The first entry that a follower is likely to ask for.
    pub fn needed_from(&self, node: &RaftNode) -> u64 {
        let needs = self.all.iter().filter_map(|(id, follower)| match &follower.offered {
            Some(offered) => Some(offered.head.index + 1),
            None if follower.fitting.is_some() => None,
            None => {
                (node.now.ms() - follower.heard_ms < AWAY_MAX_MS).then(|| node.matched(*id) + 1)
            }
        });
        needs.min().unwrap_or(u64::MAX)
    }

    pub fn offered(&mut self, id: u64) -> Option<&mut Offered> {
        self.all.get_mut(&id)?.offered.as_mut()
    }

    pub fn offered_bytes(&self) -> usize {
        let offered = self.all.values().flat_map(|follower| &follower.offered);
        offered.map(|offered| offered.head.state_bytes).sum()
    }

    /// How many bytes of messages it has beyond what a voter that waits for room could hold.
    pub fn excess_bytes(&self, node: &RaftNode) -> u64 {
        let voters = self.all.iter().filter(|(id, _)| node.is_voter(**id));
        let least = voters.filter_map(|(_, follower)| follower.fitting).min();
        least.map_or(0, |(fitting_bytes, _)| node.log().held_bytes().saturating_sub(fitting_bytes))
    }

    /// A follower has no room for what it lacks. It is offered a snapshot once one would fit.
    pub fn handle_no_room(&mut self, id: u64, fitting_bytes: u64, node: &RaftNode) {
        let Some(follower) = self.all.get_mut(&id) else { return };
        follower.heard_ms = node.now.ms();
        follower.fitting = Some((fitting_bytes, node.now.ms()));
        follower.offered.take_if(|offered| offered.head.message_bytes > fitting_bytes);
        if follower.offered.is_some() || node.log().held_bytes() <= fitting_bytes {
            node.raw.store().stranded.borrow_mut().insert(id);
        }
    }

    /// Starts afresh if leadership has come or gone, and returns whether it has.
    pub fn track_leadership(&mut self, node: &RaftNode) -> bool {
        let term = if node.is_leader() { node.term() } else { 0 };
        let has_changed = self.term != term;
        if has_changed {
            *self = Self { term, all: BTreeMap::new() };
            self.track_configuration(node);
        }
        has_changed
    }

    /// Makes the followers match the other voters and learners.
    pub fn track_configuration(&mut self, node: &RaftNode) {
        let (heard_ms, mark) = (node.now.ms(), (node.last_index(), node.now.ms()));
        let new = || Follower {
            heard_ms,
            synced_ms: None,
            mark,
            admission: None,
            offered: None,
            fitting: None,
        };
        let others =
            node.configuration.all().filter(|id| *id != node.options.node_id && self.term != 0);
        self.all = others.map(|id| (id, self.all.remove(&id).unwrap_or_else(new))).collect();
    }

    /// Raft has taken a message from this node.
    pub fn heard_from(&mut self, id: u64, node: &mut RaftNode) {
        let (now_ms, last, matched) = (node.now.ms(), node.last_index(), node.matched(id));
        let Some(follower) = self.all.get_mut(&id) else { return };
        follower.heard_ms = now_ms;
        let admitted_at = follower.admission.map_or(0, |admission| admission.index);
        if matched >= follower.mark.0.max(admitted_at) {
            follower.synced_ms = Some(if matched >= last { now_ms } else { follower.mark.1 });
            follower.mark = (last, now_ms);
        }
        follower.offered.take_if(|offered| matched >= offered.head.index);
        if let Some(progress) = node.progress_mut(id) {
            // raft-rs 0.7 can step below what has matched, on a rejection that arrives late.
            progress.next_idx = progress.next_idx.max(matched + 1);
        }
    }

    /// A long frame is on its way to or from this node. Raft is not given a message for that, or it
    /// would send the frame again.
    pub fn mark_alive(&mut self, id: u64, node: &mut RaftNode) {
        if !self.awaits_admission(id)
            && let Some(follower) = self.all.get_mut(&id)
        {
            follower.heard_ms = node.now.ms();
            if let Some(progress) = node.progress_mut(id) {
                progress.recent_active = true;
            }
        }
    }

    pub fn tick(&mut self, now: Now) {
        for follower in self.all.values_mut() {
            follower.offered.take_if(|offered| offered.is_abandoned(now));
            follower.fitting.take_if(|(_, said_ms)| now.ms() > *said_ms + NO_ROOM_MS);
        }
    }

    /// A follower has lost its log. It is admitted once a fresh entry has committed without it.
    pub fn handle_rejoin(&mut self, id: u64, nonce: u64, node: &mut RaftNode, out: &mut Packets) {
        let Some(follower) = self.all.get_mut(&id) else { return };
        match follower.admission.filter(|admission| admission.nonce == nonce) {
            Some(Readmission { granted: true, index, .. }) => {
                out.push((id, PeerMessage::Admit { nonce, term: node.term(), index }.into()))
            }
            Some(_) => {}
            None => {
                node.raw.raft.abort_leader_transfer();
                forget_progress(id, node);
                let index = node.propose(Bytes::new());
                (follower.synced_ms, follower.offered) = (None, None);
                follower.admission = Some(Readmission { nonce, index, granted: false });
            }
        }
    }

    pub fn grant_admissions(&mut self, node: &mut RaftNode, out: &mut Packets) {
        for (&id, follower) in &mut self.all {
            if let Some(Readmission { nonce, index, granted: granted @ false }) =
                &mut follower.admission
                && *index <= node.raw.raft.raft_log.committed
            {
                *granted = true;
                // Messages that were made before the reset still acknowledge entries that it has
                // dropped.
                node.raw.raft.msgs.retain(|message| message.to != id);
                forget_progress(id, node);
                let (nonce, term, index) = (*nonce, node.term(), *index);
                out.push((id, PeerMessage::Admit { nonce, term, index }.into()));
            }
        }
    }

    /// Offers a snapshot to each follower that Raft has no entries for.
    pub fn offer_snapshots(&mut self, node: &RaftNode, machine: &impl Machine, out: &mut Packets) {
        let store = node.raw.store();
        let mut stranded = store.stranded.take();
        if store.wanted.borrow().contains(&1) && prefers_snapshot(node.log()) {
            store.wanted.borrow_mut().remove(&1);
            stranded.extend(self.all.keys().filter(|id| node.next_index(**id) == Some(1)));
        }
        for id in stranded {
            if !self.awaits_admission(id)
                && let Some(follower) = self.all.get_mut(&id)
                && (follower.offered.is_some()
                    || follower.fitting.is_none_or(|(bytes, _)| node.log().held_bytes() <= bytes))
            {
                let offered = follower.offered.get_or_insert_with(|| Offered::new(node, machine));
                out.extend(offered.poll_packet(node.term(), node.now).map(|packet| (id, packet)));
            }
        }
    }

    /// Sends entries that were read from disk to the followers that wait for them.
    pub fn forward(&self, low: u64, entries: Vec<Entry>, node: &mut RaftNode) {
        let end = (low + entries.len() as u64).min(node.last_index());
        node.raw.mut_store().fetched = entries;
        for &id in self.all.keys() {
            // Going on until Raft asks for more starts the next read while these are on their way.
            let mut sent = None;
            while let Some(next) = node.next_index(id)
                && (low..=end).contains(&next)
                && sent.replace(next) != Some(next)
            {
                node.raw.raft.send_append(id);
            }
        }
        node.raw.mut_store().fetched = Vec::new();
    }
}

fn forget_progress(id: u64, node: &mut RaftNode) {
    let next = node.last_index() + 1;
    if let Some(progress) = node.progress_mut(id) {
        progress.matched = 0;
        progress.become_probe();
        (progress.next_idx, progress.committed_index) = (next, 0);
    }
}

/// Whether an empty follower should get a snapshot rather than every entry. A snapshot leaves out
/// what has been trimmed, and comes in smaller pieces. But it is read a partition at a time, which
/// is slow if there are many.
fn prefers_snapshot(log: &Log) -> bool {
    log.held_bytes() >= SNAPSHOT_MIN_BYTES
        && log.ranges().iter().filter(|range| range.count() > 0).count() <= SNAPSHOT_STREAMS_MAX
}

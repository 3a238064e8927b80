//! Knows which release each member runs, and raises the cluster's level.
//!
//! A raised stamp spreads from node to node by itself, and the leader switches the logs once every
//! member has one. So an upgrade that has begun ends whatever fails meanwhile.

use std::collections::BTreeMap;

use super::Controller;
use crate::mail::internal::Envelope;
use crate::mail::{ClusterStatus, MemberStatus};
use crate::model::{Level, Refusal, Role};
use crate::state::Command;
use crate::state::catalog::Edit;
use crate::stored::hello::Release;
use crate::stored::peer::{Packet, PeerMessage};

pub(super) struct Levels {
    /// The level of this node's stamp.
    stamped: Level,
    /// The level that it has asked its stamp to be raised to.
    asked: Level,
    /// What each peer last ran, and whether it is linked now.
    peers: BTreeMap<u64, (Release, bool)>,
}

impl Levels {
    pub fn new(stamped: Level) -> Self {
        Self { stamped, asked: stamped, peers: BTreeMap::new() }
    }

    pub fn linked(&mut self, peer: u64, release: Option<Release>) {
        match release {
            Some(release) => _ = self.peers.insert(peer, (release, true)),
            None => _ = self.peers.entry(peer).and_modify(|(_, linked)| *linked = false),
        }
    }

    pub fn peer_stamped(&mut self, peer: u64, level: Level) {
        self.peers.entry(peer).and_modify(|(release, _)| release.stamped = level);
    }

    /// The highest level that a linked peer knows.
    pub fn known_by(&self, peer: u64) -> Option<Level> {
        self.release(peer).map(|release| release.known)
    }

    fn release(&self, peer: u64) -> Option<&Release> {
        self.peers.get(&peer).filter(|(_, linked)| *linked).map(|(release, _)| release)
    }

    pub fn tell_peers(&self, outbox: &mut Vec<(u64, Packet)>) {
        let message = PeerMessage::Stamped(self.stamped);
        let knows = |peer: &&u64| self.known_by(**peer) >= Some(self.stamped);
        let told = self.peers.keys().filter(knows).filter(|_| self.stamped > Level::FIRST);
        outbox.extend(told.map(|peer| (*peer, message.clone().into())));
    }
}

impl Controller {
    /// The level that the catalog and every shard have switched to.
    pub(super) fn level_in_force(&self) -> Level {
        let mut unswitched = self.catalog.queues.iter().flat_map(|(shard, queue)| {
            queue.pending.iter().filter(|(serial, _)| !self.has_obeyed(*shard, *serial))
        });
        let is_switching = unswitched.any(|(_, command)| matches!(command, Command::Level(_)));
        Level(self.catalog.level.0 - u32::from(is_switching))
    }

    /// The level that every member's stamp is known to have.
    fn level_of_stamps(&self) -> Level {
        let stamped = |peer| self.levels.release(peer).map_or(Level::FIRST, |own| own.stamped);
        self.replica.peers().map(stamped).fold(self.levels.stamped, Level::min)
    }

    /// Whether the level is about to rise, with nothing left to wait for but commits.
    pub(super) fn is_switching(&self) -> bool {
        self.level_of_stamps() > self.level_in_force()
    }

    fn is_up(&self, peer: u64) -> bool {
        self.levels.release(peer).is_some()
            && (self.health.role != Role::Leader || self.replica.hears(peer))
    }

    pub(super) fn begin_upgrade(&mut self) -> Result<(), Refusal> {
        for peer in self.replica.peers().filter(|_| self.catalog.level < Level::KNOWN) {
            if !self.is_up(peer) {
                return Err(Refusal::MemberDown(peer));
            } else if self.levels.known_by(peer) < Some(Level::KNOWN) {
                return Err(Refusal::MemberTooOld(peer));
            }
        }
        self.raise_stamp(Level::KNOWN);
        Ok(())
    }

    fn raise_stamp(&mut self, level: Level) {
        if level > self.levels.asked && level <= Level::KNOWN {
            self.levels.asked = level;
            self.outbox.push(Envelope::Stamp(level));
        }
    }

    pub(super) fn on_stamped(&mut self, level: Level) {
        self.levels.stamped = level;
        self.tell_peers();
    }

    /// Takes an upgrade one step further, if one is under way.
    pub(super) fn raise_level(&mut self) {
        let stamps = self.levels.peers.values().map(|(release, _)| release.stamped);
        self.raise_stamp(stamps.fold(self.catalog.level, Level::max));
        let level = self.level_of_stamps();
        if level > self.catalog.level && self.may_edit() {
            tracing::info!(%level, "every member has the new stamp; switching the logs");
            self.propose(&[Edit::Level { level, shards: self.options.shards }]);
        }
    }

    pub(super) fn cluster_status(&self) -> ClusterStatus {
        let own = (self.options.node_id, Some(Release::own(self.levels.stamped).version));
        let version = |peer| self.levels.peers.get(&peer).map(|(own, _)| own.version.clone());
        let versions: BTreeMap<_, _> =
            self.replica.peers().map(|peer| (peer, version(peer))).chain([own]).collect();
        let member = |(node_id, version)| {
            let pulses = self.shards.iter().filter_map(|watch| watch.pulse);
            let leads = pulses.filter(|pulse| pulse.leader_id == Some(node_id)).count();
            let up = node_id == self.options.node_id || self.is_up(node_id);
            MemberStatus { node_id, up, version, leads: if up { leads } else { 0 } }
        };
        let counts = |peer: &u64| match self.health.role {
            Role::Leader => self.replica.is_in_sync(*peer),
            Role::Follower => self.is_up(*peer),
            Role::Candidate => false,
        };
        ClusterStatus {
            level: self.level_in_force(),
            shards: self.options.shards,
            may_fail: self
                .replica
                .peers()
                .filter(counts)
                .count()
                .saturating_sub(self.options.voters / 2),
            members: versions.into_iter().map(member).collect(),
        }
    }
}

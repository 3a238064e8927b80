//! Knows which release each member runs, and raises the cluster's level.
//!
//! A raised stamp spreads from node to node by itself, and the leader switches the logs once every
//! member has one. So an upgrade that has begun ends whatever fails meanwhile.

use std::collections::BTreeMap;

use super::shard_views::ShardViews;
use crate::model::{Level, Refusal};
use crate::state::Command;
use crate::state::catalog::Catalog;
use crate::stored::hello::Release;
use crate::stored::peer::{Packet, PeerMessage};

#[derive(Debug)]
pub struct Levels {
    /// The level of this node's stamp.
    stamped: Level,
    /// The level that an operator has asked for.
    wanted: Level,
    /// The level that it has asked its stamp to be raised to.
    asked: Level,
    /// What each peer last ran, and whether it is linked now.
    peers: BTreeMap<u64, (Release, bool)>,
}

impl Levels {
    pub fn new(stamped: Level) -> Self {
        Self { stamped, wanted: stamped, asked: stamped, peers: BTreeMap::new() }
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

    /// The release that a peer last ran.
    pub fn version_of(&self, peer: u64) -> Option<String> {
        self.peers.get(&peer).map(|(release, _)| release.version.clone())
    }

    pub fn own_version(&self) -> String {
        Release::own(self.stamped).version
    }

    /// Begins an upgrade, if each of the peers, given with whether it is up, can follow.
    pub fn upgrade(&mut self, peers: &[(u64, bool)]) -> Result<(), Refusal> {
        for &(peer, is_up) in peers {
            if !is_up {
                return Err(Refusal::MemberDown(peer));
            } else if self.known_by(peer) < Some(Level::KNOWN) {
                return Err(Refusal::MemberTooOld(peer));
            }
        }
        self.wanted = Level::KNOWN;
        Ok(())
    }

    /// The level to raise this node's stamp to, once, if the operator, the catalog or a peer has a
    /// higher one.
    pub fn poll_stamp(&mut self, catalog: Level) -> Option<Level> {
        let stamps = self.peers.values().map(|(release, _)| release.stamped);
        let level = stamps.fold(catalog.max(self.wanted), Level::max);
        (level > self.asked && level <= Level::KNOWN).then(|| {
            self.asked = level;
            level
        })
    }

    pub fn on_stamped(&mut self, level: Level) {
        assert!(level >= self.stamped, "a stamp is never lowered");
        self.stamped = level;
    }

    /// The level that this node's stamp and all those of `peers` are known to have.
    pub fn common_stamp(&self, peers: impl Iterator<Item = u64>) -> Level {
        let stamped = |peer| self.release(peer).map_or(Level::FIRST, |own| own.stamped);
        peers.map(stamped).fold(self.stamped, Level::min)
    }
}

/// The level that the catalog and every shard have switched to.
pub fn level_in_force(catalog: &Catalog, shards: &ShardViews) -> Level {
    let mut unapplied = catalog.queues.iter().flat_map(|(shard, queue)| {
        queue.pending.iter().filter(|(serial, _)| !shards.has_applied(*shard, *serial))
    });
    let is_switching = unapplied.any(|(_, command)| matches!(command, Command::Level(_)));
    Level(catalog.level.0 - u32::from(is_switching))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_upgrade_needs_every_member_up_and_new() {
        let mut levels = Levels::new(Level::FIRST);
        levels.linked(2, Some(Release::default()));
        assert_eq!(levels.upgrade(&[(2, false)]), Err(Refusal::MemberDown(2)));
        assert_eq!(levels.upgrade(&[(2, true)]), Err(Refusal::MemberTooOld(2)));
        assert_eq!(levels.poll_stamp(Level::FIRST), None);
        levels.linked(2, Some(Release::own(Level::FIRST)));
        assert_eq!(levels.upgrade(&[(2, true)]), Ok(()));
        assert_eq!([(); 2].map(|()| levels.poll_stamp(Level::FIRST)), [Some(Level::KNOWN), None]);
    }

    #[test]
    fn a_raised_stamp_spreads_and_counts_once_every_member_has_it() {
        let mut levels = Levels::new(Level::FIRST);
        levels.linked(2, Some(Release::own(Level::KNOWN)));
        assert_eq!(levels.poll_stamp(Level::FIRST), Some(Level::KNOWN));
        assert_eq!(levels.common_stamp([2].into_iter()), Level::FIRST);
        levels.on_stamped(Level::KNOWN);
        assert_eq!(levels.common_stamp([2].into_iter()), Level::KNOWN);
        assert_eq!(levels.common_stamp([2, 3].into_iter()), Level::FIRST);
    }
}

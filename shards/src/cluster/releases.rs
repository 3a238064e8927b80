//! Which peers are linked, and which release each of them last ran.

use std::collections::{BTreeMap, BTreeSet};

use super::hello::Release;

#[derive(Debug, Default)]
pub struct Releases {
    last: BTreeMap<u64, Release>,
    linked: BTreeSet<u64>,
}

impl Releases {
    /// There is a new link to a peer that runs this release, or there is none any more.
    pub fn on_link(&mut self, peer: u64, release: Option<Release>) {
        match release {
            Some(release) => {
                self.last.insert(peer, release);
                self.linked.insert(peer);
            }
            None => _ = self.linked.remove(&peer),
        }
    }

    pub fn is_linked(&self, peer: u64) -> bool {
        self.linked.contains(&peer)
    }

    pub fn last_of(&self, peer: u64) -> Option<Release> {
        self.last.get(&peer).cloned()
    }
}

//! The far end of the links from one executor of each other node.

use std::collections::{BTreeMap, BTreeSet};
use std::task::Context;

use mortarmq_storage::Result;

use super::NEVER_MS;
use super::post::Postbag;
use crate::mail::driver::{Driver, Outbox};
use crate::mail::internal::ShardMail;
use crate::mail::relayed::{Letter, Reply};
use crate::mail::{Severance, ToController};
use crate::model::{ConnectionId, Now, ShardId};
use crate::stored::hello::Release;
use crate::stored::peer::Packet;

pub struct Gate {
    /// The number that those executors have on their nodes.
    core: u16,
    /// The nodes that are linked, each with the shards that it has sent mail to.
    callers: BTreeMap<u64, BTreeSet<ShardId>>,
    bag: Postbag,
}

impl Gate {
    pub fn new(node_id: u64, core: u16) -> Self {
        Self { core, callers: BTreeMap::new(), bag: Postbag::new(node_id) }
    }
}

impl Driver for Gate {
    type Mail = (ConnectionId, Reply);

    fn handle(&mut self, mail: Self::Mail, _: Now) {
        if self.callers.contains_key(&mail.0.node_id) {
            self.bag.pack(mail.0.node_id, &mail);
        }
    }

    fn receive(&mut self, from: u64, packet: Packet, _: Now) {
        let Some(shards) = self.callers.get_mut(&from) else { return };
        for letter in self.bag.unpack::<Letter>(from, packet) {
            if let Letter::Shard(shard, _) = letter {
                shards.insert(shard);
            }
            self.bag.push(letter.into());
        }
    }

    /// A new link ends the one before.
    fn linked(&mut self, peer: u64, release: Option<Release>, _: Now) {
        if let Some(shards) = self.callers.remove(&peer) {
            let severance = Severance { node_id: peer, core: self.core, circuit: None };
            let letters =
                shards.into_iter().map(|own| Letter::Shard(own, ShardMail::Severed(severance)));
            let last = Letter::Controller(ToController::Severed(severance));
            letters.chain([last]).for_each(|letter| self.bag.push(letter.into()));
            self.bag.discard(peer);
        }
        self.callers.extend(release.map(|_| (peer, BTreeSet::new())));
    }

    fn poll(&mut self, _: &mut Context<'_>, _: Now, outbox: &mut Outbox) -> Result<()> {
        self.bag.empty_into(outbox)
    }

    fn due_ms(&self) -> u64 {
        NEVER_MS
    }
}

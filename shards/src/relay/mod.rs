//! Carries mail to the leaders of a spread cluster, on whichever node they are.
//!
//! Each executor has a [`Relay`], with a link of its own to a [`Gate`] on each other node. So mail
//! never shares a link with Raft's heartbeats. A relay keeps one *circuit* to each Raft group's leader,
//! which ends when that leader or its link does. It then gives every answer that was owed, so that
//! nobody waits for ever, and tells the old leader to forget its connections.
//!
//! Neither end ever waits for the other before it reads, so two nodes cannot deadlock.

mod circuit;
mod debts;
mod gate;
mod post;
#[cfg(test)]
mod tests;
mod wire;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::task::Context;

use fnv::FnvHashMap;
use mortarmq_storage::Result;

use self::circuit::{Circuit, Line};
pub use self::gate::Gate;
use self::post::{Post, Postbag};
pub use self::wire::parse_untrusted;
use crate::mail::driver::{Driver, Outbox};
use crate::mail::internal::{ControllerMail, Envelope};
use crate::mail::relayed::{RelayMail, Reply};
use crate::mail::{AdminRequest, ToConnection, ToController};
use crate::model::{ConnectionId, GroupName, Map, Now};
use crate::stored::hello::Release;
use crate::stored::peer::Packet;

/// The key under which the controller's own mail travels. No connection has it.
const OVERSEER: usize = usize::MAX - 2;
/// The time of a driver that has nothing to do.
const NEVER_MS: u64 = u64::MAX / 1000;

pub struct Relay {
    node_id: u64,
    core: u16,
    map: Arc<Map>,
    /// The nodes that it has a link to.
    linked: BTreeSet<u64>,
    circuits: BTreeMap<GroupName, Circuit>,
    /// Those that are open, by their numbers.
    numbers: FnvHashMap<u32, GroupName>,
    last_number: u32,
    /// Those that hold mail back.
    holding: BTreeSet<GroupName>,
    /// The connections that have asked to join a group.
    subscribers: BTreeSet<ConnectionId>,
    /// Whether the controller sends its mail through this relay.
    is_admin: bool,
    bag: Postbag,
    now_ms: u64,
}

impl Relay {
    /// Circuits are numbered from `seed`, so that an answer from before a restart matches none.
    pub fn new(node_id: u64, (core, is_admin): (u16, bool), seed: u64) -> Self {
        let (map, linked, circuits, numbers, holding, subscribers) = Default::default();
        let (last_number, bag) = (seed as u32, Postbag::new(node_id));
        Self {
            node_id,
            core,
            map,
            linked,
            circuits,
            numbers,
            last_number,
            holding,
            subscribers,
            is_admin,
            bag,
            now_ms: 0,
        }
    }

    fn send(&mut self, group: GroupName, from: ConnectionId, post: Post) {
        let circuit =
            self.circuits.entry(group).or_insert_with(|| Circuit::new(group, self.now_ms));
        if circuit.send(from, post, self.now_ms, &mut self.bag) {
            self.holding.insert(group);
        }
    }

    fn on_reply(&mut self, to: ConnectionId, reply: Reply) {
        match (self.numbers.get(&to.circuit), reply) {
            // These answer nothing, and are addressed as the controller knows the member.
            (
                _,
                Reply::Client(
                    mail @ (ToConnection::Ready { .. }
                    | ToConnection::Called { .. }
                    | ToConnection::Notice(_)
                    | ToConnection::Expelled(_)),
                ),
            ) => self.bag.deliver(to.at_home(), mail),
            (Some(group), reply) => {
                let circuit = self.circuits.get_mut(group).expect("an open circuit is listed");
                circuit.on_reply(to.at_home(), reply, &mut self.bag);
            }
            (None, _) => {}
        }
    }

    /// Ends the circuits whose leader or link is gone, and opens those that can be.
    fn reroute(&mut self) {
        for group in self.map.groups() {
            self.circuits.entry(group).or_insert_with(|| Circuit::new(group, self.now_ms));
        }
        for (&group, circuit) in &mut self.circuits {
            let is_reached = |node_id| node_id == self.node_id || self.linked.contains(&node_id);
            let lead = self.map.get(group).filter(|lead| is_reached(lead.node_id));
            if circuit.line().map(|own| (own.node_id, own.era))
                == lead.map(|own| (own.node_id, own.era))
            {
                continue;
            }
            let shard = if let GroupName::Shard(shard) = group { Some(shard) } else { None };
            let tell = |bag: &mut Postbag, news: &dyn Fn() -> ToConnection| {
                self.subscribers.iter().for_each(|own| bag.deliver(*own, news()));
            };
            if let Some(line) = circuit.close(self.core, is_reached, self.now_ms, &mut self.bag) {
                self.numbers.remove(&line.number);
                self.holding.insert(group);
                tell(&mut self.bag, &|| {
                    shard.map_or(ToConnection::Forgotten(None), |own| {
                        ToConnection::Lost(own, line.era)
                    })
                });
            }
            if let Some(lead) = lead {
                self.last_number = self.last_number.wrapping_add(1);
                self.numbers.insert(self.last_number, group);
                let line = Line { node_id: lead.node_id, era: lead.era, number: self.last_number };
                // A new leader is told of every member. The same one has dropped those that it served.
                match (shard, circuit.open(line, &mut self.bag) == Some(lead.node_id)) {
                    (Some(_), true) => tell(&mut self.bag, &|| ToConnection::Forgotten(shard)),
                    (Some(shard), false) => tell(&mut self.bag, &|| ToConnection::Reached(shard)),
                    (None, _) => {}
                }
            }
            if let Some(shard) = shard.filter(|_| self.is_admin) {
                self.bag.push(Envelope::Controller(ControllerMail::Rerouted(shard)));
            }
        }
    }
}

impl Driver for Relay {
    type Mail = RelayMail;

    fn handle(&mut self, mail: RelayMail, now: Now) {
        self.now_ms = now.ms();
        match mail {
            RelayMail::Shard(from, shard, mail) => {
                self.send(GroupName::Shard(shard), from, Post::Shard(mail))
            }
            RelayMail::Controller(from, mail) => {
                match mail {
                    ToController::Ask(_, ref request)
                        if matches!(request.bare(), AdminRequest::Join { .. }) =>
                    {
                        _ = self.subscribers.insert(from)
                    }
                    ToController::Closed(_) => _ = self.subscribers.remove(&from),
                    _ => {}
                }
                self.send(GroupName::Catalog, from, Post::Controller(mail));
            }
            RelayMail::Order(shard, term, mail) => {
                let from = ConnectionId::new(self.core, OVERSEER);
                self.send(GroupName::Shard(shard), from, Post::Order(term, mail));
            }
            RelayMail::Reply(to, reply) => self.on_reply(to, reply),
            RelayMail::Map(map) => {
                if std::mem::replace(&mut self.map, map).shards.is_empty() {
                    self.circuits
                        .values_mut()
                        .for_each(|circuit| circuit.expect_leader(self.now_ms));
                }
                self.reroute();
            }
        }
    }

    fn receive(&mut self, from: u64, packet: Packet, _: Now) {
        for (to, reply) in self.bag.unpack(from, packet) {
            self.on_reply(to, reply);
        }
    }

    fn linked(&mut self, peer: u64, release: Option<Release>, now: Now) {
        self.now_ms = now.ms();
        self.bag.discard(peer);
        self.linked.remove(&peer);
        self.reroute();
        self.linked.extend(release.map(|_| peer));
        self.reroute();
    }

    fn poll(&mut self, _: &mut Context<'_>, now: Now, outbox: &mut Outbox) -> Result<()> {
        self.holding.retain(|group| {
            self.circuits
                .get_mut(group)
                .is_some_and(|circuit| circuit.release(now.ms(), &mut self.bag))
        });
        self.bag.empty_into(outbox)
    }

    fn due_ms(&self) -> u64 {
        self.holding
            .iter()
            .filter_map(|group| self.circuits[group].due_ms())
            .fold(NEVER_MS, u64::min)
    }
}

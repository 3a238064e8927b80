//! What the runtime and the simulator need of a shard, the controller, an RPC client or an RPC
//! server in order to run it.

use std::task::Context;

use mortarmq_storage::Result;

use super::internal::Envelope;
use crate::cluster::Release;
use crate::model::Now;
use crate::replication::Packet;

/// The due time of a driver that has nothing to do.
pub const NEVER_MS: u64 = u64::MAX / 1000;

#[derive(Debug, Default)]
pub struct Outbox {
    /// To its own node.
    pub envelopes: Vec<Envelope>,
    /// To its counterparts on other nodes.
    pub packets: Vec<(u64, Packet)>,
}

/// What comes from a link to a peer. Each is told to the [`Driver`] by a method of its own.
pub enum Arrival {
    Packet(Packet),
    Part,
    Lost,
    Linked(Option<Release>),
}

/// A state machine that has links to other nodes. Poll it after any input.
pub trait Driver {
    /// What its own node sends it.
    type Message;

    fn handle(&mut self, message: Self::Message, now: Now);
    fn receive(&mut self, from: u64, packet: Packet, now: Now);
    /// Part of a long packet has come from a peer.
    fn receiving(&mut self, _from: u64, _now: Now) {}
    /// What was sent to a peer may be lost.
    fn link_lost(&mut self, _peer: u64) {}
    /// There is a new link to a peer that runs this release; or there is none any more.
    fn linked(&mut self, _peer: u64, _release: Option<Release>, _now: Now) {}
    /// Does all that can be done without waiting. An error is a failed disk, and ends the node.
    fn poll(&mut self, context: &mut Context<'_>, now: Now, outbox: &mut Outbox) -> Result<()>;
    /// When to poll it again, at the latest.
    fn due_ms(&self) -> u64;
    /// Whether it has ended cleanly.
    fn is_stopped(&self) -> bool {
        false
    }

    fn arrive(&mut self, peer: u64, arrival: Arrival, now: Now) {
        match arrival {
            Arrival::Packet(packet) => self.receive(peer, packet, now),
            Arrival::Part => self.receiving(peer, now),
            Arrival::Lost => self.link_lost(peer),
            Arrival::Linked(release) => self.linked(peer, release, now),
        }
    }
}

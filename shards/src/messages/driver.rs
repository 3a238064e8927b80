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

/// What comes from a link to a peer.
pub enum Arrival {
    Packet(Packet),
    /// Part of a long packet has come.
    Part,
    /// What was sent may be lost.
    Lost,
    /// There is a new link to a peer that runs this release; or there is none any more.
    Linked(Option<Release>),
}

/// A state machine that has links to other nodes. Poll it after any input.
pub trait Driver {
    /// What its own node sends it.
    type Message;

    fn handle(&mut self, message: Self::Message, now: Now);
    fn arrive(&mut self, peer: u64, arrival: Arrival, now: Now);
    /// Does all that can be done without waiting. An error is a failed disk, and ends the node.
    fn poll(&mut self, context: &mut Context<'_>, now: Now, outbox: &mut Outbox) -> Result<()>;
    /// When to poll it again, at the latest.
    fn due_ms(&self) -> u64;
    /// Whether it has ended cleanly.
    fn is_stopped(&self) -> bool {
        false
    }
}

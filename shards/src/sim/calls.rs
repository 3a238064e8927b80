//! The links from RPC clients to RPC servers. Like a TCP connection, a link can stall or end, but
//! never skips a packet.

use std::collections::{BTreeMap, VecDeque};

use crate::replication::Packet;

/// One end of the link between a node and a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum End {
    RpcClient,
    RpcServer,
}

pub struct OpenCall {
    /// Unique to this call.
    pub number: u64,
    /// The packets on their way to each end, each with its arrival time.
    queues: [VecDeque<(u64, Packet)>; 2],
}

#[derive(Default)]
pub struct Calls {
    /// Keyed by the RPC client's node id and the RPC server's.
    open: BTreeMap<(u64, u64), OpenCall>,
    last_number: u64,
}

impl End {
    fn key(self, node: u64, peer: u64) -> (u64, u64) {
        if self == Self::RpcClient { (node, peer) } else { (peer, node) }
    }
}

impl OpenCall {
    pub fn send(&mut self, from: End, packet: Packet, due_ms: u64) {
        self.queues[1 - from as usize].push_back((due_ms, packet));
    }

    pub fn arrival(&mut self, at: End, ms: u64) -> Option<Packet> {
        self.queues[at as usize].pop_front_if(|(due_ms, _)| *due_ms <= ms).map(|(_, packet)| packet)
    }
}

impl Calls {
    pub fn dial(&mut self, caller: u64, callee: u64) {
        self.open.entry((caller, callee)).or_insert_with(|| {
            self.last_number += 1;
            OpenCall { number: self.last_number, queues: Default::default() }
        });
    }

    pub fn get(&mut self, end: End, node: u64, peer: u64) -> Option<&mut OpenCall> {
        self.open.get_mut(&end.key(node, peer))
    }

    pub fn hang_up(&mut self, end: End, node: u64, peer: u64) {
        self.open.remove(&end.key(node, peer));
    }

    pub fn reset(&mut self, node: u64) {
        self.open.retain(|(caller, callee), _| ![*caller, *callee].contains(&node));
    }

    pub fn len(&self) -> usize {
        self.open.len()
    }
}

//! The drivers of a simulated node while it runs, and the packets that they get and send.

use std::collections::BTreeMap;

use mortarmq_storage::Result;

use super::calls::End;
use super::network::Network;
use super::replica::SimReplica;
use super::slot::DriverSlot;
use crate::cluster::Release;
use crate::controller::Controller;
use crate::messages::driver::Arrival;
use crate::messages::internal::Envelope;
use crate::model::{GroupName, Now, ShardId};
use crate::rpc::{RpcClient, RpcServer};

/// The node, the moment, and the outside world.
pub struct Turn<'a> {
    pub id: u64,
    pub ms: u64,
    pub now: Now,
    pub network: &'a mut Network,
    pub rng: &'a mut fastrand::Rng,
}

pub struct Drivers {
    pub controller: DriverSlot<Controller>,
    pub replicas: BTreeMap<ShardId, SimReplica>,
    pub rpc_client: DriverSlot<RpcClient>,
    pub rpc_server: DriverSlot<RpcServer>,
    /// The number of each call that this node believes to be open.
    calls: BTreeMap<(End, u64), u64>,
}

impl Drivers {
    pub fn new(controller: Controller, id: u64, seed: u64) -> Self {
        Self {
            controller: DriverSlot::new(controller),
            replicas: BTreeMap::new(),
            rpc_client: DriverSlot::new(RpcClient::new(id, (0, true), 1, seed)),
            rpc_server: DriverSlot::new(RpcServer::new(id, 0)),
            calls: BTreeMap::new(),
        }
    }

    pub fn receive(&mut self, from: u64, group: GroupName, arrival: Arrival, turn: &mut Turn<'_>) {
        let GroupName::Shard(shard) = group else {
            return self.controller.arrive(from, arrival, turn.now);
        };
        match (self.replicas.get_mut(&shard).and_then(SimReplica::running), arrival) {
            (Some(slot), arrival) => slot.arrive(from, arrival, turn.now),
            (None, Arrival::Packet(_)) => turn.network.lose((from, turn.id, group), turn.ms),
            (None, _) => {}
        }
    }

    /// Notices that a call has begun or ended, and receives its packets. Does nothing while the
    /// link from the peer is broken.
    pub fn attend(&mut self, end: End, peer: u64, turn: &mut Turn<'_>) {
        if turn.network.cut.contains(&(peer, turn.id)) {
            return;
        }
        let mut call = turn.network.calls.get(end, turn.id, peer);
        self.set_call(end, peer, call.as_ref().map(|call| call.number), turn.now);
        while let Some(packet) = call.as_mut().and_then(|call| call.arrival(end, turn.ms)) {
            self.arrive(end, peer, Arrival::Packet(packet), turn.now);
        }
    }

    fn arrive(&mut self, end: End, peer: u64, arrival: Arrival, now: Now) {
        match end {
            End::RpcClient => self.rpc_client.arrive(peer, arrival, now),
            End::RpcServer => self.rpc_server.arrive(peer, arrival, now),
        }
    }

    pub fn set_call(&mut self, end: End, peer: u64, number: Option<u64>, now: Now) {
        if self.calls.get(&(end, peer)).copied() == number {
            return;
        }
        self.calls.remove(&(end, peer));
        self.calls.extend(number.map(|number| ((end, peer), number)));
        self.arrive(end, peer, Arrival::Linked(number.map(|_| Release::own())), now);
    }

    /// Returns the messages for this node, each with whether its sender could commit at the time.
    pub fn step(&mut self, turn: &mut Turn<'_>) -> Result<Vec<(Envelope, bool)>> {
        let mut outboxes = Vec::new();
        // Cores do not run in step.
        for (&id, replica) in self.replicas.iter_mut().filter(|_| turn.rng.u8(..8) > 0) {
            let leader_epoch = |replica: &SimReplica| replica.shard()?.shard.serving();
            // What a shard held back while frozen for a backup can date from any time since it
            // froze.
            let is_frozen = replica.shard().is_some_and(|shard| shard.is_frozen());
            let before = leader_epoch(replica).filter(|_| !is_frozen);
            let outbox = replica.step(id, turn.now)?;
            let committing = before.is_some() && before == leader_epoch(replica);
            outboxes.push((GroupName::Shard(id), outbox, committing));
        }
        if turn.rng.u8(..8) > 0 {
            outboxes.push((GroupName::Catalog, self.controller.step(turn.now)?, true));
        }
        let mut envelopes = Vec::new();
        for (group, outbox, committing) in outboxes {
            for (to, packet) in outbox.packets {
                turn.network.send((turn.id, to, group), packet, turn.ms, turn.rng);
            }
            envelopes.extend(outbox.envelopes.into_iter().map(|envelope| (envelope, committing)));
        }
        for (end, outbox) in [
            (End::RpcClient, self.rpc_client.step(turn.now)?),
            (End::RpcServer, self.rpc_server.step(turn.now)?),
        ] {
            for (to, packet) in outbox.packets {
                let number = self.calls[&(end, to)];
                turn.network.send_message((end, turn.id, to), number, &packet, turn.ms, turn.rng);
            }
            envelopes.extend(outbox.envelopes.into_iter().map(|envelope| (envelope, true)));
        }
        Ok(envelopes)
    }
}

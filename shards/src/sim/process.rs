//! A simulated node while it runs: its drivers, and the packets that they get and send.

use std::collections::BTreeMap;

use mortarmq_storage::Result;

use super::berth::Berth;
use super::calls::End;
use super::network::{Arrival, Network};
use super::slot::Slot;
use crate::controller::Controller;
use crate::mail::internal::Envelope;
use crate::model::{GroupName, Now, ShardId};
use crate::relay::{Gate, Relay};
use crate::stored::hello::Release;

/// The node, the moment, and the outside world.
pub struct Turn<'a> {
    pub id: u64,
    pub ms: u64,
    pub now: Now,
    pub network: &'a mut Network,
    pub rng: &'a mut fastrand::Rng,
}

pub struct Process {
    pub controller: Slot<Controller>,
    pub berths: BTreeMap<ShardId, Berth>,
    pub relay: Slot<Relay>,
    pub gate: Slot<Gate>,
    /// The number of each call that it takes to be open.
    calls: BTreeMap<(End, u64), u64>,
}

impl Process {
    pub fn new(controller: Controller, id: u64, seed: u64) -> Self {
        Self {
            controller: Slot::new(controller),
            berths: BTreeMap::new(),
            relay: Slot::new(Relay::new(id, (0, true), seed)),
            gate: Slot::new(Gate::new(id, 0)),
            calls: BTreeMap::new(),
        }
    }

    pub fn receive(&mut self, from: u64, group: GroupName, arrival: Arrival, turn: &mut Turn<'_>) {
        let GroupName::Shard(shard) = group else {
            return self.controller.receive(from, arrival, turn.now);
        };
        match (self.berths.get_mut(&shard).and_then(Berth::slot), arrival) {
            (Some(slot), arrival) => slot.receive(from, arrival, turn.now),
            (None, Arrival::Packet(_)) => turn.network.lose((from, turn.id, group), turn.ms),
            (None, _) => {}
        }
    }

    /// Learns of calls that have begun or ended, and takes their mail. Over a cut it learns nothing.
    pub fn attend(&mut self, end: End, peer: u64, turn: &mut Turn<'_>) {
        if turn.network.cut.contains(&(peer, turn.id)) {
            return;
        }
        let mut call = turn.network.calls.get(end, turn.id, peer);
        self.set_call(end, peer, call.as_ref().map(|call| call.number), turn.now);
        while let Some(packet) = call.as_mut().and_then(|call| call.arrival(end, turn.ms)) {
            match end {
                End::Relay => self.relay.receive(peer, Arrival::Packet(packet), turn.now),
                End::Gate => self.gate.receive(peer, Arrival::Packet(packet), turn.now),
            }
        }
    }

    pub fn set_call(&mut self, end: End, peer: u64, number: Option<u64>, now: Now) {
        if self.calls.get(&(end, peer)).copied() == number {
            return;
        }
        self.calls.remove(&(end, peer));
        self.calls.extend(number.map(|number| ((end, peer), number)));
        let release = number.map(|_| Release::own());
        match end {
            End::Relay => self.relay.link(peer, release, now),
            End::Gate => self.gate.link(peer, release, now),
        }
    }

    /// Returns the mail for its own node, each with whether its sender could commit at the time.
    pub fn step(&mut self, turn: &mut Turn<'_>) -> Result<Vec<(Envelope, bool)>> {
        let mut outboxes = Vec::new();
        // Cores do not run in step.
        for (&id, berth) in self.berths.iter_mut().filter(|_| turn.rng.u8(..8) > 0) {
            let era = |berth: &Berth| berth.shard()?.parts().1.serving();
            // What it held back for a backup can be from any time since.
            let before = era(berth).filter(|_| berth.shard().is_some_and(|own| !own.is_frozen()));
            let outbox = berth.step(id, turn.now)?;
            outboxes.push((GroupName::Shard(id), outbox, before.is_some() && before == era(berth)));
        }
        if turn.rng.u8(..8) > 0 {
            outboxes.push((GroupName::Catalog, self.controller.step(turn.now)?, true));
        }
        let mut mail = Vec::new();
        for (group, outbox, committing) in outboxes {
            for (to, packet) in outbox.packets {
                turn.network.send((turn.id, to, group), packet, turn.ms, turn.rng);
            }
            mail.extend(outbox.mail.into_iter().map(|envelope| (envelope, committing)));
        }
        for (end, outbox) in
            [(End::Relay, self.relay.step(turn.now)?), (End::Gate, self.gate.step(turn.now)?)]
        {
            for (to, packet) in outbox.packets {
                let number = self.calls[&(end, to)];
                turn.network.send_mail((end, turn.id, to), number, &packet, turn.ms, turn.rng);
            }
            mail.extend(outbox.mail.into_iter().map(|envelope| (envelope, true)));
        }
        Ok(mail)
    }
}

//! Links that delay, lose and break, but, like TCP, never reorder.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::replica::wire::Packet;

/// From a node, to a node, for a Raft group.
type Link = (u64, u64, usize);

#[derive(Default)]
pub struct Network {
    /// By receiver. `None` tells it that the link broke.
    flights: BTreeMap<Link, VecDeque<(u64, Option<Packet>)>>,
    /// One direction each.
    pub cut: BTreeSet<(u64, u64)>,
    pub max_delay_ms: u64,
    /// One packet in this many is lost; 0 is none.
    pub loss: u64,
}

impl Network {
    pub fn send(
        &mut self,
        (from, to, group): Link,
        packet: Packet,
        ms: u64,
        rng: &mut fastrand::Rng,
    ) {
        if self.cut.contains(&(from, to)) {
            return;
        }
        let (link, packet) = if self.loss > 0 && rng.u64(..self.loss) == 0 {
            ((from, to, group), None)
        } else {
            ((to, from, group), Some(packet))
        };
        self.flights
            .entry(link)
            .or_default()
            .push_back((ms + rng.u64(..=self.max_delay_ms), packet));
    }

    /// What has reached a node: the sender, the group and the packet.
    pub fn arrivals(&mut self, to: u64, ms: u64) -> Vec<(u64, usize, Option<Packet>)> {
        let mut arrived = Vec::new();
        for (&(_, from, group), queue) in self.flights.range_mut((to, 0, 0)..(to + 1, 0, 0)) {
            while let Some((_, packet)) = queue.pop_front_if(|(due_ms, _)| *due_ms <= ms) {
                arrived.push((from, group, packet));
            }
        }
        arrived
    }

    /// A node went down. What it had sent may still arrive, before anything from its next life.
    pub fn reset(&mut self, node: u64, ms: u64) {
        for (&(to, from, _), queue) in &mut self.flights {
            if to == node {
                queue.clear();
            } else if from == node {
                queue.push_back((ms, None));
            }
        }
    }
}

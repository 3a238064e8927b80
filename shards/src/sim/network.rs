//! Links that delay, lose, crawl and break, but, like TCP, never reorder.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use fastrand::Rng;

use super::calls::{Calls, End};
use crate::messages::driver::Arrival;
use crate::model::GroupName;
use crate::replication::Packet;

/// From a node, to a node, for a Raft group.
type GroupLink = (u64, u64, GroupName);

/// How often a receiver hears that a long packet is still arriving.
const PROGRESS_MS: u64 = 100;

#[derive(Default)]
pub struct Network {
    /// Keyed by receiver first. Each arrival has its due time.
    queues: BTreeMap<GroupLink, VecDeque<(u64, Arrival)>>,
    /// The broken links, as (from, to). An entry blocks one direction only.
    pub cut: BTreeSet<(u64, u64)>,
    pub max_delay_ms: u64,
    /// One packet in this many is lost; 0 is none.
    pub loss: u64,
    /// The bandwidth of each link, if that is limited.
    pub bytes_per_ms: Option<u64>,
    pub calls: Calls,
    /// How many packets have been sent, and their bytes.
    pub sent: (u64, u64),
}

impl Network {
    pub fn isolate(&mut self, node: u64, last_id: u64) {
        self.cut.extend((1..=last_id).flat_map(|other| [(node, other), (other, node)]));
    }

    pub fn send(&mut self, (from, to, group): GroupLink, packet: Packet, ms: u64, rng: &mut Rng) {
        if self.cut.contains(&(from, to)) {
            return;
        }
        let mut due_ms = ms + rng.u64(..=self.max_delay_ms);
        if self.loss > 0 && rng.u64(..self.loss) == 0 {
            return self.lose((from, to, group), due_ms);
        }
        let packet = self.carry(&packet);
        let queue = self.queues.entry((to, from, group)).or_default();
        if let Some(rate) = self.bytes_per_ms {
            let start_ms = queue.back().map_or(due_ms, |(last_ms, _)| due_ms.max(*last_ms));
            due_ms = start_ms + packet.blob_bytes() as u64 / rate;
            let parts = (start_ms + PROGRESS_MS..due_ms).step_by(PROGRESS_MS as usize);
            queue.extend(parts.map(|part_ms| (part_ms, Arrival::Part)));
        }

        queue.push_back((due_ms, Arrival::Packet(packet)));
    }

    /// Tells the sender that what it sent did not arrive.
    pub fn lose(&mut self, link: GroupLink, ms: u64) {
        self.queues.entry(link).or_default().push_back((ms, Arrival::Lost));
    }

    /// Sends an RPC packet over the call with this number, unless that call has ended.
    pub fn send_message(
        &mut self,
        (end, node, peer): (End, u64, u64),
        number: u64,
        packet: &Packet,
        ms: u64,
        rng: &mut Rng,
    ) {
        if self.loss > 0 && rng.u64(..10 * self.loss) == 0 {
            return self.calls.hang_up(end, node, peer);
        }
        let packet = self.carry(packet);
        if let Some(call) = self.calls.get(end, node, peer).filter(|call| call.number == number) {
            call.send(end, packet, ms + rng.u64(..=self.max_delay_ms));
        }
    }

    fn carry(&mut self, packet: &Packet) -> Packet {
        let frame = [&packet.head()[4..], &packet.blobs.concat()].concat();
        self.sent = (self.sent.0 + 1, self.sent.1 + 4 + frame.len() as u64);
        Packet::decode(frame.into()).expect("every packet survives its encoding")
    }

    /// How many pairs of nodes have spoken in each Raft group, added up.
    pub fn group_links(&self) -> usize {
        let pairs =
            self.queues.keys().map(|&(from, to, group)| (from.min(to), from.max(to), group));
        BTreeSet::from_iter(pairs).len()
    }

    /// Forgets the links that carry nothing now, and what has been sent.
    pub fn start_counting(&mut self) {
        self.queues.retain(|_, queue| !queue.is_empty());
        self.sent = (0, 0);
    }

    /// What has reached a node, each with its sender and group.
    pub fn arrivals(&mut self, to: u64, ms: u64) -> Vec<(u64, GroupName, Arrival)> {
        let mut arrived = Vec::new();
        for (&(_, from, group), queue) in
            self.queues.range_mut((to, 0, GroupName::Catalog)..(to + 1, 0, GroupName::Catalog))
        {
            while let Some((_, arrival)) = queue.pop_front_if(|(due_ms, _)| *due_ms <= ms) {
                arrived.push((from, group, arrival));
            }
        }
        arrived
    }

    /// Ends every fault. What is on its way arrives at once.
    pub fn heal(&mut self) {
        let Self { queues, calls, .. } = std::mem::take(self);
        *self = Self { queues, calls, ..Self::default() };
        self.queues.values_mut().flatten().for_each(|(due_ms, _)| *due_ms = 0);
    }

    /// A node went down. What it had sent may still arrive, before anything from its next life.
    pub fn reset(&mut self, node: u64, ms: u64) {
        self.calls.reset(node);
        for (&(to, from, _), queue) in &mut self.queues {
            if to == node {
                queue.clear();
            } else if from == node {
                queue.push_back((ms, Arrival::Lost));
            }
        }
    }
}

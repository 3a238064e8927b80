//! The nodes of a cluster, and the orders that change them.

use std::collections::{BTreeMap, BTreeSet};

use mortarmq_storage::layout;
use serde::{Deserialize, Serialize};

use super::scale::{MemberPhase, ReplicaAssignments, Scale};
use crate::model::RequestError;

/// The most ids that a cluster can retire.
const REMOVED_MAX: usize = 4096;
const FORMER_MAX: usize = 8;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Members {
    /// Rises with each change. At 0 it is the list that the cluster was formed with.
    pub revision: u64,
    pub nodes: BTreeMap<u64, Member>,
    /// The ids that are never used again.
    pub removed: BTreeSet<u64>,
    pub scale: Scale,
    pub shards: u16,
    /// The first voters of each further shard, while they make its log.
    pub planned: Vec<BTreeSet<u64>>,
    /// Where each Raft group is. A list that format 2 stored may need `Members::completed`.
    pub assignments: ReplicaAssignments,
}

layout! {
    struct Members {
        revision: u64,
        nodes: BTreeMap<u64, Member>,
        removed: BTreeSet<u64>,
        scale: Scale,
        shards: u16,
        planned: Vec<BTreeSet<u64>>,
        assignments: ReplicaAssignments as Option<ReplicaAssignments>,
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Member {
    /// Where the other nodes reach it. A single node may have no such address.
    pub peer: Option<String>,
    /// Where clients reach it.
    pub client: String,
    /// The operator's name for what fails together with it.
    pub zone: Option<String>,
    pub phase: MemberPhase,
    /// The addresses that an order has replaced. A config file that still has one is out of date.
    pub former: Vec<String>,
}

layout! {
    struct Member {
        peer: Option<String>,
        client: String,
        zone: Option<String>,
        phase: MemberPhase,
        former: Vec<String>,
    }
}

/// What an operator wants done to a member.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Order {
    Add { peer: String, client: String, zone: Option<String> },
    Remove,
    SetAddress { peer: Option<String>, client: Option<String> },
}

impl Member {
    fn addresses(&self) -> impl Iterator<Item = &String> {
        self.peer.iter().chain([&self.client])
    }

    /// Remembers that these are no longer its addresses.
    fn leave_behind<'a>(&mut self, addresses: impl IntoIterator<Item = &'a String>) {
        for address in addresses {
            self.former.retain(|former| former != address);
            self.former.push(address.clone());
        }
        self.former.drain(..self.former.len().saturating_sub(FORMER_MAX));
    }
}

impl Members {
    /// The nodes that vote, or did when they were told to leave.
    pub fn voters(&self) -> Vec<u64> {
        let voters = self.nodes.iter().filter(|(_, member)| member.phase != MemberPhase::Joining);
        voters.map(|(id, _)| *id).collect()
    }

    /// Whether a node is to be a first voter of a new shard, and so cannot leave until it is
    /// replaced there.
    pub fn is_planned_on(&self, node_id: u64) -> bool {
        self.planned.iter().any(|voters| voters.contains(&node_id))
    }

    pub fn phase(&self, id: u64) -> Option<MemberPhase> {
        self.nodes.get(&id).map(|member| member.phase)
    }

    /// The list with the addresses that a node's `peers` gives, unless an order has replaced those.
    pub fn overridden(&self, configured: &Self) -> Self {
        let mut members = self.clone();
        for (id, member) in &mut members.nodes {
            let Some(given) = configured.nodes.get(id) else { continue };
            let holds = |address: &String| !member.former.contains(address);
            member.peer = given.peer.clone().filter(holds).or(member.peer.take());
            if holds(&given.client) {
                member.client.clone_from(&given.client);
            }
        }
        members
    }

    pub(crate) fn revised(&self, change: impl FnOnce(&mut Self)) -> Self {
        let mut next = Self { revision: self.revision + 1, ..self.clone() };
        change(&mut next);
        next.assignments.revise(&self.assignments, next.revision);
        if !next.nodes.keys().eq(self.nodes.keys()) {
            next.assignments.catalog.revision = next.revision;
        }
        next
    }

    pub(crate) fn retire(&mut self, id: u64) {
        self.nodes.remove(&id);
        self.removed.insert(id);
    }

    /// The list after an order for node `id`, or `None` if that has been carried out already.
    pub(crate) fn after(
        &self,
        id: u64,
        order: &Order,
        configured: &Self,
    ) -> Result<Option<Self>, RequestError> {
        let (existing, given) = (self.nodes.get(&id), configured.nodes.get(&id));
        let member = match (order.clone(), existing) {
            (Order::Remove, None) if self.removed.contains(&id) => return Ok(None),
            (_, None) if self.removed.contains(&id) => return Err(RequestError::IdRetired(id)),
            (Order::Remove | Order::SetAddress { .. }, None) => {
                return Err(RequestError::UnknownMember(id));
            }
            (Order::Remove, Some(_)) if self.nodes.len() == 1 => {
                return Err(RequestError::LastMember(id));
            }
            (Order::Remove, Some(existing)) => {
                Member { phase: MemberPhase::Leaving, ..existing.clone() }
            }
            (Order::Add { peer, client, zone }, Some(existing)) => {
                if (&existing.peer, &existing.client) != (&Some(peer), &client)
                    || existing.phase == MemberPhase::Leaving
                {
                    return Err(RequestError::IdInUse(id));
                }
                Member { zone: zone.or(existing.zone.clone()), ..existing.clone() }
            }
            (Order::Add { .. }, None)
                if self.nodes.len() >= self.scale.members_max()
                    || self.removed.len() >= REMOVED_MAX =>
            {
                return Err(RequestError::TooManyMembers);
            }
            (Order::Add { peer, client, zone }, None) => {
                let (peer, phase) = (Some(peer), MemberPhase::Joining);
                let mut new = Member { peer, client, zone, phase, former: Vec::new() };
                // After a forced cluster, `peers` can list an old node that had this id.
                let stale = given.into_iter().flat_map(Member::addresses);
                let stale: Vec<_> =
                    stale.filter(|old| new.addresses().all(|address| address != *old)).collect();
                new.leave_behind(stale);
                new
            }
            (Order::SetAddress { peer, client }, Some(existing)) => {
                let mut moved = existing.clone();
                for before in given.into_iter().chain([existing]) {
                    let peers = before.peer.iter().zip(&peer);
                    let clients = client.iter().map(|new| (&before.client, new));
                    let changed = peers.chain(clients).filter(|(old, new)| old != new);
                    moved.leave_behind(changed.map(|(old, _)| old));
                }
                moved.peer = peer.or(moved.peer);
                moved.client = client.unwrap_or(moved.client);
                moved
            }
        };
        let shares =
            |other: &Member| other.addresses().any(|address| Some(address) == member.peer.as_ref());
        match self.nodes.iter().find(|(other_id, other)| **other_id != id && shares(other)) {
            Some((other_id, _)) => Err(RequestError::AddressInUse(*other_id)),
            None if existing == Some(&member) => Ok(None),
            None => Ok(Some(self.revised(|next| _ = next.nodes.insert(id, member)))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pair() -> Members {
        let member = |id| Member {
            peer: Some(format!("p{id}")),
            client: format!("c{id}"),
            ..Member::default()
        };
        Members {
            revision: 3,
            nodes: [1, 2].map(|id| (id, member(id))).into(),
            removed: [9].into(),
            ..Members::default()
        }
    }

    fn add(peer: &str, client: &str) -> Order {
        Order::Add { peer: peer.into(), client: client.into(), zone: None }
    }

    #[test]
    fn a_repeated_order_changes_nothing_and_a_wrong_one_is_refused() {
        for (id, order, expected) in [
            (2, add("p2", "c2"), Ok(None)),
            (9, Order::Remove, Ok(None)),
            (2, Order::SetAddress { peer: Some("p2".into()), client: None }, Ok(None)),
            (2, add("p5", "c2"), Err(RequestError::IdInUse(2))),
            (9, add("p9", "c9"), Err(RequestError::IdRetired(9))),
            (3, add("p1", "c3"), Err(RequestError::AddressInUse(1))),
            (3, Order::Remove, Err(RequestError::UnknownMember(3))),
        ] {
            assert_eq!(pair().after(id, &order, &pair()), expected, "{id}: {order:?}");
        }
    }

    #[test]
    fn an_address_in_peers_counts_until_an_order_replaces_it() {
        let order = Order::SetAddress { peer: Some("moved".into()), client: None };
        let (moved, mut edited) = (pair().after(2, &order, &pair()).unwrap().unwrap(), pair());
        assert_eq!(moved.overridden(&pair()).nodes[&2].peer.as_deref(), Some("moved"));
        edited.nodes.get_mut(&2).unwrap().peer = Some("edited".into());
        assert_eq!(moved.overridden(&edited).nodes[&2].peer.as_deref(), Some("edited"));
    }
}

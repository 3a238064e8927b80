//! The members of each group, and which partitions they own. None of it outlives a leader.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::catalog::{GroupKey, Joined};
use crate::controller::Outgoing;
use crate::messages::{Assignment, ShardMessage, Subscriber};
use crate::model::{ConnectionId, GroupId, MemberId, Principal, RequestError, Route, ShardId};
use crate::partition::deliver::Window;
use crate::reports::MemberReport;

const MEMBERS_MAX: usize = 1024;

/// A client that asks to join a group.
#[derive(Debug)]
pub struct Applicant {
    pub group: GroupId,
    pub address: String,
    pub window: Window,
    /// Who it is, and its group's name, unless the node lets everyone in.
    pub principal: Option<(Arc<Principal>, GroupKey)>,
}

#[derive(Debug)]
struct Membership {
    route: Route,
    /// Oldest first.
    members: Vec<(Subscriber, MemberReport)>,
    owners: Vec<Option<Subscriber>>,
    /// The membership epoch and the assignment epoch.
    epochs: (u32, u32),
}

#[derive(Debug, Default)]
pub struct Memberships {
    groups: BTreeMap<GroupId, Membership>,
    members: BTreeMap<MemberId, (GroupId, ConnectionId)>,
    connections: BTreeMap<ConnectionId, Vec<MemberId>>,
    principals: BTreeMap<MemberId, (Arc<Principal>, GroupKey)>,
    last_member: u64,
}

impl Memberships {
    /// Its members' ids are above `first_id`.
    pub fn new(first_id: u64) -> Self {
        Self { last_member: first_id, ..Self::default() }
    }

    /// Adds a member. Each of the topic's shards will answer with `correlation_id` once it has the
    /// member's partitions.
    pub fn join(
        &mut self,
        connection: ConnectionId,
        Applicant { group, address, window, principal }: Applicant,
        route: Route,
        correlation_id: u64,
        out: &mut Outgoing,
    ) -> Result<Joined, RequestError> {
        let membership = self.groups.entry(group).or_insert_with(|| Membership {
            route: route.clone(),
            members: Vec::new(),
            owners: vec![None; route.shards.len()],
            epochs: (0, 0),
        });
        if membership.members.len() >= MEMBERS_MAX {
            return Err(RequestError::GroupFull);
        }
        self.last_member += 1;
        let member = MemberId(self.last_member);
        let report = MemberReport { id: member, address, window };
        membership.members.push((Subscriber { member, connection }, report));
        assert!(self.members.insert(member, (group, connection)).is_none(), "ids are not reused");
        self.connections.entry(connection).or_default().push(member);
        self.principals.extend(principal.map(|principal| (member, principal)));
        membership.rebalance(group, member, correlation_id, out);
        let (membership_epoch, assignment_epoch) = membership.epochs;
        let group_wire_id = ((group.0 - 1) % u64::from(u16::MAX)) as u16 + 1;
        Ok(Joined { member, group, group_wire_id, route, membership_epoch, assignment_epoch })
    }

    pub fn leave(&mut self, member: MemberId, out: &mut Outgoing) {
        if let Some((group, membership)) = self.remove(member) {
            membership.rebalance(group, member, 0, out);
        }
    }

    pub fn close(&mut self, connection: ConnectionId, out: &mut Outgoing) {
        let members = self.connections.get(&connection).cloned().unwrap_or_default();
        members.into_iter().for_each(|member| self.leave(member, out));
    }

    fn remove(&mut self, member: MemberId) -> Option<(GroupId, &mut Membership)> {
        let (group, connection) = self.members.remove(&member)?;
        self.principals.remove(&member);
        let members =
            self.connections.get_mut(&connection).expect("a member's connection is listed");
        members.retain(|other| *other != member);
        if members.is_empty() {
            self.connections.remove(&connection);
        }
        let membership = self.groups.get_mut(&group).expect("a member's group is listed");
        membership.members.retain(|(subscriber, _)| subscriber.member != member);
        Some((group, membership))
    }

    pub fn set_window(&mut self, member: MemberId, window: Window) {
        let group = self.members.get(&member).and_then(|(group, _)| self.groups.get_mut(group));
        let mut members = group.into_iter().flat_map(|membership| &mut membership.members);
        if let Some((_, report)) = members.find(|(subscriber, _)| subscriber.member == member) {
            report.window = window;
        }
    }

    /// A group's assignment epoch, and its members, oldest first.
    pub fn report(&self, group: GroupId) -> (u32, Vec<MemberReport>) {
        let Some(membership) = self.groups.get(&group) else { return Default::default() };
        (membership.epochs.1, membership.members.iter().map(|(_, report)| report.clone()).collect())
    }

    /// Removes the groups that `gone` picks, and returns their members.
    pub fn dissolve(&mut self, gone: impl Fn(GroupId, &Route) -> bool) -> Vec<Subscriber> {
        let memberships =
            self.groups.iter().filter(|(id, membership)| gone(**id, &membership.route));
        let members = memberships.flat_map(|(_, membership)| &membership.members);
        let subscribers: Vec<_> = members.map(|(subscriber, _)| *subscriber).collect();
        subscribers.iter().for_each(|subscriber| _ = self.remove(subscriber.member));
        self.groups.retain(|id, membership| !gone(*id, &membership.route));
        subscribers
    }

    /// Returns, once, each member that may no longer use its group. It stays until it leaves, which
    /// gives back what it has in flight.
    pub fn bar(&mut self, may_stay: impl Fn(&Principal, &GroupKey) -> bool) -> Vec<Subscriber> {
        let barred =
            self.principals.extract_if(.., |_, (principal, key)| !may_stay(principal, key));
        barred
            .map(|(member, _)| Subscriber { member, connection: self.members[&member].1 })
            .collect()
    }

    /// The connections that have members.
    pub fn connections(&self) -> impl Iterator<Item = ConnectionId> {
        self.connections.keys().copied()
    }

    /// The members whose topics have partitions on a shard.
    pub fn roll(&self, shard: ShardId) -> BTreeSet<MemberId> {
        let concerned =
            self.groups.values().filter(|membership| membership.route.shards.contains(&shard));
        concerned
            .flat_map(|membership| &membership.members)
            .map(|(subscriber, _)| subscriber.member)
            .collect()
    }

    /// Who owns each of a shard's partitions, in every group that has members.
    pub fn assignments(&self, shard: ShardId) -> impl Iterator<Item = Assignment> {
        let active = self.groups.iter().filter(|(_, membership)| !membership.members.is_empty());
        active.map(move |(&group, Membership { route, members, owners, epochs })| {
            let subscriber = |number| (route.topic.partition(number), owners[usize::from(number)]);
            Assignment {
                correlation_id: 0,
                group,
                epochs: *epochs,
                subscribers: route.numbers_on(shard).map(subscriber).collect(),
                joined: members.iter().map(|(subscriber, _)| *subscriber).collect(),
                left: None,
            }
        })
    }
}

impl Membership {
    /// Divides the partitions afresh after `member` has joined or left.
    fn rebalance(
        &mut self,
        group: GroupId,
        member: MemberId,
        correlation_id: u64,
        out: &mut Outgoing,
    ) {
        let subscribers: Vec<_> = self.members.iter().map(|(subscriber, _)| *subscriber).collect();
        let moved = balance(&mut self.owners, &subscribers);
        self.epochs.0 = self.epochs.0.wrapping_add(1);
        self.epochs.1 = self.epochs.1.wrapping_add((!moved.is_empty()).into());
        let joined = subscribers.last().filter(|last| last.member == member).copied();
        // Every shard hears of it, since in a shared group a member is served without owning
        // anything.
        let shards = self.route.distinct_shards().into_iter();
        let mut by_shard: BTreeMap<_, _> = shards.map(|shard| (shard, Vec::new())).collect();
        for number in moved {
            let owned = (self.route.topic.partition(number as u16), self.owners[number]);
            by_shard.entry(self.route.shards[number]).or_default().push(owned);
        }
        for (shard, subscribers) in by_shard {
            let (joined, left) = (Vec::from_iter(joined), joined.is_none().then_some(member));
            let assignment = Assignment {
                correlation_id,
                group,
                epochs: self.epochs,
                subscribers,
                joined,
                left,
            };
            out.tell_shard(shard, ShardMessage::Assign(assignment));
        }
    }
}

/// Evens out the owners by moving as few partitions as possible, and returns those.
fn balance(owners: &mut [Option<Subscriber>], subscribers: &[Subscriber]) -> Vec<usize> {
    let mut room: BTreeMap<_, usize> =
        subscribers.iter().map(|subscriber| (subscriber.member, 0)).collect();
    owners
        .iter()
        .flatten()
        .for_each(|owner| _ = room.entry(owner.member).and_modify(|owned| *owned += 1));
    // The larger shares go to those who own most already.
    let mut ranked = subscribers.to_vec();
    ranked.sort_by_key(|subscriber| std::cmp::Reverse(room[&subscriber.member]));
    for (rank, subscriber) in ranked.iter().enumerate() {
        room.insert(
            subscriber.member,
            owners.len() / subscribers.len() + usize::from(rank < owners.len() % subscribers.len()),
        );
    }
    let mut take = |subscriber: &Subscriber| {
        room.get_mut(&subscriber.member).filter(|room| **room > 0).map(|room| *room -= 1).is_some()
    };
    let moved: Vec<_> =
        (0..owners.len()).filter(|at| !owners[*at].as_ref().is_some_and(&mut take)).collect();
    let mut candidates = subscribers.iter().peekable();
    for &number in &moved {
        while candidates.next_if(|subscriber| !take(subscriber)).is_some() {}
        owners[number] = candidates.peek().map(|subscriber| **subscriber);
    }
    moved
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn owners_differ_by_one_and_the_fewest_partitions_move() {
        let mut rng = fastrand::Rng::with_seed(1);
        for partitions in [1, 4, 16, 37] {
            let (mut owners, mut subscribers) = (vec![None; partitions], Vec::new());
            let owned = |owners: &[Option<Subscriber>], subscriber: &Subscriber| {
                owners.iter().filter(|o| **o == Some(*subscriber)).count()
            };
            for member in 0..300 {
                let fewest = if subscribers.len() > 1 && rng.bool() {
                    owned(&owners, &subscribers.remove(rng.usize(..subscribers.len())))
                } else {
                    subscribers.push(Subscriber {
                        member: MemberId(member),
                        connection: ConnectionId::new(0, 0),
                    });
                    partitions / subscribers.len()
                };
                assert_eq!(balance(&mut owners, &subscribers).len(), fewest);
                let shares: Vec<_> =
                    subscribers.iter().map(|subscriber| owned(&owners, subscriber)).collect();
                assert_eq!(shares.iter().sum::<usize>(), partitions);
                assert!(shares.iter().max().unwrap() - shares.iter().min().unwrap() <= 1);
            }
        }
    }
}

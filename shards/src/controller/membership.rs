//! The members of each group, and which partitions they own. None of it outlives a leader.

use std::collections::BTreeMap;

use crate::mail::internal::{Assignment, Subscriber};
use crate::model::report::MemberReport;
use crate::model::{ConnectionId, GroupId, MemberId, Refusal, Route, ShardId};

const MEMBERS_MAX: usize = 1024;

#[derive(Debug)]
pub struct Membership {
    pub route: Route,
    /// Oldest first.
    pub members: Vec<(Subscriber, MemberReport)>,
    owners: Vec<Option<Subscriber>>,
    /// The membership epoch and the assignment epoch.
    pub epochs: (u32, u32),
}

#[derive(Debug, Default)]
pub struct Memberships {
    pub groups: BTreeMap<GroupId, Membership>,
    members: BTreeMap<MemberId, (GroupId, ConnectionId)>,
    connections: BTreeMap<ConnectionId, Vec<MemberId>>,
}

impl Memberships {
    pub fn join(
        &mut self,
        group: GroupId,
        route: &Route,
        subscriber: Subscriber,
        report: MemberReport,
    ) -> Result<(), Refusal> {
        let membership = self.groups.entry(group).or_insert_with(|| Membership {
            route: route.clone(),
            members: Vec::new(),
            owners: vec![None; route.shards.len()],
            epochs: (0, 0),
        });
        if membership.members.len() >= MEMBERS_MAX {
            return Err(Refusal::GroupFull);
        }
        membership.members.push((subscriber, report));
        self.members.insert(subscriber.member, (group, subscriber.connection));
        self.connections.entry(subscriber.connection).or_default().push(subscriber.member);
        Ok(())
    }

    /// Removes a member, and returns its group.
    pub fn leave(&mut self, member: MemberId) -> Option<GroupId> {
        let (group, connection) = self.members.remove(&member)?;
        self.groups.get_mut(&group)?.members.retain(|(subscriber, _)| subscriber.member != member);
        let own = self.connections.get_mut(&connection)?;
        own.retain(|other| *other != member);
        if own.is_empty() {
            self.connections.remove(&connection);
        }
        Some(group)
    }

    pub fn members_of(&self, connection: ConnectionId) -> Vec<MemberId> {
        self.connections.get(&connection).cloned().unwrap_or_default()
    }

    pub fn report_mut(&mut self, member: MemberId) -> Option<&mut MemberReport> {
        let membership = self.groups.get_mut(&self.members.get(&member)?.0)?;
        membership.members.iter_mut().map(|(_, report)| report).find(|report| report.id == member)
    }

    /// Removes the groups that `gone` picks, and returns their members.
    pub fn dissolve(&mut self, gone: impl Fn(GroupId, &Route) -> bool) -> Vec<Subscriber> {
        let memberships =
            self.groups.iter().filter(|(id, membership)| gone(**id, &membership.route));
        let subscribers: Vec<_> = memberships
            .flat_map(|(_, membership)| &membership.members)
            .map(|(subscriber, _)| *subscriber)
            .collect();
        subscribers.iter().for_each(|subscriber| _ = self.leave(subscriber.member));
        self.groups.retain(|id, membership| !gone(*id, &membership.route));
        subscribers
    }

    /// Who owns each of a shard's partitions, in every group that has members.
    pub fn assignments(&self, shard: ShardId) -> impl Iterator<Item = Assignment> {
        let manned = self.groups.iter().filter(|(_, membership)| !membership.members.is_empty());
        manned.map(move |(&group, Membership { route, owners, epochs, .. })| {
            let subscriber = |number| (route.topic.partition(number), owners[usize::from(number)]);
            Assignment {
                ticket: 0,
                group,
                epochs: *epochs,
                subscribers: route.numbers_on(shard).map(subscriber).collect(),
            }
        })
    }

    /// Rebalances a group after a join or a leave, and returns what its shards have to hear.
    pub fn rebalance(&mut self, group: GroupId, ticket: u64) -> Vec<(ShardId, Assignment)> {
        let Some(membership) = self.groups.get_mut(&group) else { return Vec::new() };
        let subscribers: Vec<_> =
            membership.members.iter().map(|(subscriber, _)| *subscriber).collect();
        let moved = balance(&mut membership.owners, &subscribers);
        let epochs = (
            membership.epochs.0.wrapping_add(1),
            membership.epochs.1.wrapping_add((!moved.is_empty()).into()),
        );
        membership.epochs = epochs;
        let mut assignments = BTreeMap::new();
        for number in moved {
            let empty = || Assignment { ticket, group, epochs, subscribers: Vec::new() };
            let assignment =
                assignments.entry(membership.route.shards[number]).or_insert_with(empty);
            assignment
                .subscribers
                .push((membership.route.topic.partition(number as u16), membership.owners[number]));
        }
        assignments.into_iter().collect()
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
    let mut takers = subscribers.iter().peekable();
    for &number in &moved {
        while takers.next_if(|subscriber| !take(subscriber)).is_some() {}
        owners[number] = takers.peek().map(|subscriber| **subscriber);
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
                        connection: ConnectionId { core: 0, key: 0 },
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

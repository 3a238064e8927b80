//! The members of each group, and which partitions they own.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::catalog::{GroupKey, Joined, Registration};
use crate::controller::Envelopes;
use crate::messages::{Assignment, ShardMessage, Subscriber};
use crate::model::{ConnectionId, GroupId, MemberId, Principal, RequestError, Route, ShardId};
use crate::partition::deliver::Window;
use crate::reports::MemberReport;

const MEMBERS_MAX: usize = 1024;

/// A client that asks to join a group.
#[derive(Debug)]
pub struct Applicant {
    pub route: Route,
    pub group: GroupId,
    pub address: String,
    pub window: Window,
    /// Who it is, and its group's name, unless the node lets everyone in.
    pub principal: Option<(Arc<Principal>, GroupKey)>,
}

#[derive(Debug)]
struct NativeGroup {
    route: Route,
    /// Oldest first.
    subscribers: Vec<Subscriber>,
    owners: Vec<Option<Subscriber>>,
    /// The membership epoch and the assignment epoch.
    epochs: (u32, u32),
}

#[derive(Debug, Default)]
pub struct Memberships {
    groups: BTreeMap<GroupId, NativeGroup>,
    /// Each with what it joined with, and its latest window.
    members: BTreeMap<MemberId, (ConnectionId, Applicant)>,
    by_connection: BTreeSet<(ConnectionId, MemberId)>,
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
        applicant: Applicant,
        correlation_id: u64,
        out: &mut Envelopes,
    ) -> Result<Joined, RequestError> {
        let (group, route) = (applicant.group, applicant.route.clone());
        let membership = self.groups.entry(group).or_insert_with(|| NativeGroup::new(&route));
        if membership.subscribers.len() >= MEMBERS_MAX {
            return Err(RequestError::GroupFull);
        }
        // A salvage can take the term back, and with it the ids.
        let mut ids = (self.last_member + 1..).map(MemberId);
        let member = ids.find(|id| !self.members.contains_key(id)).expect("most ids are free");
        self.last_member = member.0;
        membership.subscribers.push(Subscriber { member, connection });
        self.members.insert(member, (connection, applicant));
        self.by_connection.insert((connection, member));
        membership.rebalance(group, member, correlation_id, out);
        let (membership_epoch, assignment_epoch) = membership.epochs;
        let group_wire_id = ((group.0 - 1) % u64::from(u16::MAX)) as u16 + 1;
        Ok(Joined { member, group, group_wire_id, route, membership_epoch, assignment_epoch })
    }

    /// Takes over the members of the last leader, oldest first. Each keeps its partitions, as far as
    /// that is even. The shards hear of them from [`Memberships::assignments`].
    pub fn restore(&mut self, all: impl IntoIterator<Item = (ConnectionId, Registration)>) {
        let mut claims = Vec::new();
        for (connection, known) in all {
            let Registration { joined, group_name, address, window, principal, owned } = known;
            let Joined { member, group, route, membership_epoch, assignment_epoch, .. } = joined;
            let subscriber = Subscriber { member, connection };
            let NativeGroup { subscribers, epochs, .. } =
                self.groups.entry(group).or_insert_with(|| NativeGroup::new(&route));
            subscribers.push(subscriber);
            *epochs = (epochs.0.max(membership_epoch), epochs.1.max(assignment_epoch));
            claims.extend(
                owned.into_iter().map(|(number, epoch)| (epoch, group, number, subscriber)),
            );
            let principal = principal.map(|who| (who, GroupKey::native(route.topic, &group_name)));
            let applicant = Applicant { route, group, address, window, principal };
            self.members.insert(member, (connection, applicant));
            self.by_connection.insert((connection, member));
        }
        // Of two that claim a partition, the later has it.
        claims.sort_by_key(|(epoch, ..)| *epoch);
        for (_, group, number, subscriber) in claims {
            let owners = self.groups.get_mut(&group).map(|known| &mut known.owners);
            if let Some(owner) = owners.and_then(|owners| owners.get_mut(usize::from(number))) {
                *owner = Some(subscriber);
            }
        }
        for NativeGroup { subscribers, owners, epochs, .. } in self.groups.values_mut() {
            // A shared group's members are told of no partition.
            let is_claimed = owners.iter().any(Option::is_some);
            let has_moved = !balance(owners, subscribers).is_empty();
            epochs.1 = epochs.1.wrapping_add((is_claimed && has_moved).into());
        }
    }

    pub fn leave(&mut self, member: MemberId, out: &mut Envelopes) {
        let Some((connection, Applicant { group, .. })) = self.members.remove(&member) else {
            return;
        };
        self.by_connection.remove(&(connection, member));
        let membership = self.groups.get_mut(&group).expect("a member's group is listed");
        membership.subscribers.retain(|subscriber| subscriber.member != member);
        membership.rebalance(group, member, 0, out);
    }

    pub fn close(&mut self, connection: ConnectionId, out: &mut Envelopes) {
        let all = (connection, MemberId(0))..=(connection, MemberId(u64::MAX));
        while let Some(&(_, member)) = self.by_connection.range(all.clone()).next() {
            self.leave(member, out);
        }
    }

    pub fn set_window(&mut self, member: MemberId, window: Window) {
        self.members.entry(member).and_modify(|(_, applicant)| applicant.window = window);
    }

    /// A group's assignment epoch, and its members, oldest first.
    pub fn report(&self, group: GroupId) -> (u32, Vec<MemberReport>) {
        let Some(membership) = self.groups.get(&group) else { return Default::default() };
        let report = |&Subscriber { member: id, .. }| {
            let (_, Applicant { address, window, .. }) = &self.members[&id];
            MemberReport { id, address: address.clone(), window: *window }
        };
        (membership.epochs.1, membership.subscribers.iter().map(report).collect())
    }

    /// Removes the groups that `gone` picks, and returns their members.
    pub fn dissolve(&mut self, gone: impl Fn(GroupId, &Route) -> bool) -> Vec<Subscriber> {
        let groups = self.groups.extract_if(.., |id, membership| gone(*id, &membership.route));
        let subscribers: Vec<_> =
            groups.flat_map(|(_, membership)| membership.subscribers).collect();
        for &Subscriber { member, connection } in &subscribers {
            self.members.remove(&member);
            self.by_connection.remove(&(connection, member));
        }
        subscribers
    }

    /// Returns, once, each member that may no longer use its group. It stays until it leaves, which
    /// gives back what it has in flight.
    pub fn bar(&mut self, may_stay: impl Fn(&Principal, &GroupKey) -> bool) -> Vec<Subscriber> {
        let barred = self.members.iter_mut().filter_map(|(&member, (connection, applicant))| {
            applicant.principal.take_if(|(principal, key)| !may_stay(principal, key))?;
            Some(Subscriber { member, connection: *connection })
        });
        barred.collect()
    }

    /// Each member's connection.
    pub fn connections(&self) -> impl Iterator<Item = ConnectionId> {
        self.by_connection.iter().map(|(connection, _)| *connection)
    }

    /// The members whose topics have partitions on a shard.
    pub fn members_on(&self, shard: ShardId) -> BTreeSet<MemberId> {
        let concerned = self.groups.values().filter(|group| group.route.shards.contains(&shard));
        let subscribers = concerned.flat_map(|group| &group.subscribers);
        subscribers.map(|subscriber| subscriber.member).collect()
    }

    /// Who owns each of a shard's partitions, in every group that has members.
    pub fn assignments(&self, shard: ShardId) -> impl Iterator<Item = Assignment> {
        let active =
            self.groups.iter().filter(|(_, membership)| !membership.subscribers.is_empty());
        active.map(move |(&group, NativeGroup { route, subscribers, owners, epochs })| {
            let subscriber = |number| (route.topic.partition(number), owners[usize::from(number)]);
            Assignment {
                correlation_id: 0,
                group,
                epochs: *epochs,
                subscribers: route.numbers_on(shard).map(subscriber).collect(),
                joined: subscribers.clone(),
                left: None,
            }
        })
    }
}

impl NativeGroup {
    fn new(route: &Route) -> Self {
        let owners = vec![None; route.shards.len()];
        Self { route: route.clone(), subscribers: Vec::new(), owners, epochs: (0, 0) }
    }

    /// Divides the partitions afresh after `member` has joined or left.
    fn rebalance(
        &mut self,
        group: GroupId,
        member: MemberId,
        correlation_id: u64,
        out: &mut Envelopes,
    ) {
        let moved = balance(&mut self.owners, &self.subscribers);
        self.epochs.0 = self.epochs.0.wrapping_add(1);
        self.epochs.1 = self.epochs.1.wrapping_add((!moved.is_empty()).into());
        let joined = self.subscribers.last().filter(|last| last.member == member).copied();
        // Every shard hears of it, since in a shared group a member is served without owning
        // anything.
        let shards = self.route.distinct_shards().into_iter();
        let mut by_shard: BTreeMap<_, _> = shards.map(|shard| (shard, Vec::new())).collect();
        for number in moved {
            let owned = (self.route.topic.partition(number as u16), self.owners[number]);
            by_shard.entry(self.route.shards[number]).or_default().push(owned);
        }
        let (epochs, left) = (self.epochs, joined.is_none().then_some(member));
        for (shard, subscribers) in by_shard {
            let joined = Vec::from_iter(joined);
            let assignment =
                Assignment { correlation_id, group, epochs, subscribers, joined, left };
            out.tell_shard(shard, ShardMessage::Assign(assignment));
        }
    }
}

/// Evens out the owners by moving as few partitions as possible, and returns those.
fn balance(owners: &mut [Option<Subscriber>], subscribers: &[Subscriber]) -> Vec<usize> {
    let mut room: BTreeMap<_, usize> =
        subscribers.iter().map(|subscriber| (subscriber.member, 0)).collect();
    for owner in owners.iter().flatten() {
        room.entry(owner.member).and_modify(|owned| *owned += 1);
    }
    // The larger shares go to those who own most already.
    let mut ranked = subscribers.to_vec();
    ranked.sort_by_key(|subscriber| std::cmp::Reverse(room[&subscriber.member]));
    for (rank, subscriber) in ranked.iter().enumerate() {
        let (share, spare) = (owners.len() / ranked.len(), owners.len() % ranked.len());
        room.insert(subscriber.member, share + usize::from(rank < spare));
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

//! The members of each group, and which partitions they own. None of it outlives a leader.

use std::collections::BTreeMap;

use crate::ids::{ConnectionId, GroupId, MemberId, ShardId};
use crate::mail::internal::{Assignment, Seat};
use crate::mail::{Refusal, Route};
use crate::report::MemberReport;

const MEMBERS_MAX: usize = 1024;

#[derive(Debug)]
pub struct Roster {
    pub route: Route,
    /// Oldest first.
    pub members: Vec<(Seat, MemberReport)>,
    owners: Vec<Option<Seat>>,
    /// The membership epoch and the assignment epoch.
    pub epochs: (u32, u32),
}

#[derive(Debug, Default)]
pub struct Rosters {
    pub groups: BTreeMap<GroupId, Roster>,
    members: BTreeMap<MemberId, (GroupId, ConnectionId)>,
    connections: BTreeMap<ConnectionId, Vec<MemberId>>,
}

impl Rosters {
    pub fn join(
        &mut self,
        group: GroupId,
        route: &Route,
        seat: Seat,
        report: MemberReport,
    ) -> Result<(), Refusal> {
        let roster = self.groups.entry(group).or_insert_with(|| Roster {
            route: route.clone(),
            members: Vec::new(),
            owners: vec![None; route.shards.len()],
            epochs: (0, 0),
        });
        if roster.members.len() >= MEMBERS_MAX {
            return Err(Refusal::GroupFull);
        }
        roster.members.push((seat, report));
        self.members.insert(seat.member, (group, seat.connection));
        self.connections.entry(seat.connection).or_default().push(seat.member);
        Ok(())
    }

    /// Removes a member, and returns its group.
    pub fn leave(&mut self, member: MemberId) -> Option<GroupId> {
        let (group, connection) = self.members.remove(&member)?;
        self.groups.get_mut(&group)?.members.retain(|(seat, _)| seat.member != member);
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
        let roster = self.groups.get_mut(&self.members.get(&member)?.0)?;
        roster.members.iter_mut().map(|(_, report)| report).find(|report| report.id == member)
    }

    /// Removes the groups that `gone` picks, and returns their members.
    pub fn dissolve(&mut self, gone: impl Fn(GroupId, &Route) -> bool) -> Vec<Seat> {
        let rosters = self.groups.iter().filter(|(id, roster)| gone(**id, &roster.route));
        let seats: Vec<_> =
            rosters.flat_map(|(_, roster)| &roster.members).map(|(seat, _)| *seat).collect();
        seats.iter().for_each(|seat| _ = self.leave(seat.member));
        self.groups.retain(|id, roster| !gone(*id, &roster.route));
        seats
    }

    /// Who owns each of a shard's partitions, in every group that has members.
    pub fn assignments(&self, shard: ShardId) -> impl Iterator<Item = Assignment> {
        let manned = self.groups.iter().filter(|(_, roster)| !roster.members.is_empty());
        manned.map(move |(&group, Roster { route, owners, epochs, .. })| {
            let seat = |number| (route.topic.partition(number), owners[usize::from(number)]);
            Assignment {
                ticket: 0,
                group,
                epochs: *epochs,
                seats: route.numbers_on(shard).map(seat).collect(),
            }
        })
    }

    /// Rebalances a group after a join or a leave, and returns what its shards have to hear.
    pub fn rebalance(&mut self, group: GroupId, ticket: u64) -> Vec<(ShardId, Assignment)> {
        let Some(roster) = self.groups.get_mut(&group) else { return Vec::new() };
        let seats: Vec<_> = roster.members.iter().map(|(seat, _)| *seat).collect();
        let moved = balance(&mut roster.owners, &seats);
        let epochs = (
            roster.epochs.0.wrapping_add(1),
            roster.epochs.1.wrapping_add((!moved.is_empty()).into()),
        );
        roster.epochs = epochs;
        let mut assignments = BTreeMap::new();
        for number in moved {
            let empty = || Assignment { ticket, group, epochs, seats: Vec::new() };
            let assignment = assignments.entry(roster.route.shards[number]).or_insert_with(empty);
            assignment
                .seats
                .push((roster.route.topic.partition(number as u16), roster.owners[number]));
        }
        assignments.into_iter().collect()
    }
}

/// Evens out the owners by moving as few partitions as possible, and returns those.
fn balance(owners: &mut [Option<Seat>], seats: &[Seat]) -> Vec<usize> {
    let mut room: BTreeMap<_, usize> = seats.iter().map(|seat| (seat.member, 0)).collect();
    owners
        .iter()
        .flatten()
        .for_each(|owner| _ = room.entry(owner.member).and_modify(|owned| *owned += 1));
    // The larger shares go to those who own most already.
    let mut ranked = seats.to_vec();
    ranked.sort_by_key(|seat| std::cmp::Reverse(room[&seat.member]));
    for (rank, seat) in ranked.iter().enumerate() {
        room.insert(
            seat.member,
            owners.len() / seats.len() + usize::from(rank < owners.len() % seats.len()),
        );
    }
    let mut take = |seat: &Seat| {
        room.get_mut(&seat.member).filter(|room| **room > 0).map(|room| *room -= 1).is_some()
    };
    let moved: Vec<_> =
        (0..owners.len()).filter(|at| !owners[*at].as_ref().is_some_and(&mut take)).collect();
    let mut takers = seats.iter().peekable();
    for &number in &moved {
        while takers.next_if(|seat| !take(seat)).is_some() {}
        owners[number] = takers.peek().map(|seat| **seat);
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
            let (mut owners, mut seats) = (vec![None; partitions], Vec::new());
            let owned = |owners: &[Option<Seat>], seat: &Seat| {
                owners.iter().filter(|o| **o == Some(*seat)).count()
            };
            for member in 0..300 {
                let fewest = if seats.len() > 1 && rng.bool() {
                    owned(&owners, &seats.remove(rng.usize(..seats.len())))
                } else {
                    seats.push(Seat {
                        member: MemberId(member),
                        connection: ConnectionId { core: 0, key: 0 },
                    });
                    partitions / seats.len()
                };
                assert_eq!(balance(&mut owners, &seats).len(), fewest);
                let shares: Vec<_> = seats.iter().map(|seat| owned(&owners, seat)).collect();
                assert_eq!(shares.iter().sum::<usize>(), partitions);
                assert!(shares.iter().max().unwrap() - shares.iter().min().unwrap() <= 1);
            }
        }
    }
}

//! The members of the cluster as this node sees them, and what its leader may do about them.

use super::catalog_log::CatalogLog;
use super::levels::{Levels, level_in_force};
use super::nodes::Nodes;
use super::shard_views::ShardViews;
use crate::mail::{ClusterStatus, MemberStatus, Wait};
use crate::model::{Level, MemberPhase, Members, Order, Refusal, Role, Seating};
use crate::stored::peer::Progress;

/// A view of the parts that know something of the members.
pub struct Cluster<'a> {
    pub node_id: u64,
    pub role: Role,
    pub log: &'a CatalogLog,
    pub levels: &'a Levels,
    pub shards: &'a ShardViews,
    pub nodes: &'a Nodes,
}

impl Cluster<'_> {
    /// Whether a peer is linked; and, since only a leader expects answers, whether it gives them.
    pub fn is_up(&self, id: u64) -> bool {
        let answers = self.role != Role::Leader || self.log.replica().hears(id);
        id == self.node_id || (self.levels.known_by(id).is_some() && answers)
    }

    /// Whether the level is about to rise, with nothing left to wait for but commits.
    pub fn is_switching(&self) -> bool {
        self.levels.common_stamp(self.log.replica().peers())
            > level_in_force(self.log.catalog(), self.shards)
    }

    /// Whether this node leads every Raft group, and none is in the middle of a change of seats.
    pub fn is_seated(&self) -> bool {
        self.seatings().is_some()
    }

    /// Whether each member that counts as in sync has shown after some time that it is there. One that
    /// has just stopped would count for another second.
    pub fn is_confirmed(&self, since_ms: u64) -> bool {
        let mut in_sync = self.seatings().into_iter().flatten().flat_map(|own| own.in_sync);
        in_sync.all(|id| id == self.node_id || self.log.replica().has_heard_since(id, since_ms))
    }

    fn members(&self) -> &Members {
        self.nodes.newest(self.log.catalog())
    }

    fn seatings(&self) -> Option<Vec<Seating>> {
        self.shards
            .seatings()
            .map(|own| own.cloned())
            .chain([self.log.replica().seating()])
            .collect()
    }

    fn report(&self, id: u64) -> Option<Progress> {
        match id == self.node_id {
            true => Some(self.nodes.own_report(self.log.replica(), self.shards)),
            false => self.nodes.report(id),
        }
    }

    /// The list after an order, or `None` if that has been carried out already.
    pub fn after(&self, id: u64, order: &Order) -> Result<Option<Members>, Refusal> {
        let members = self.members();
        if level_in_force(self.log.catalog(), self.shards) < Level::MEMBERS {
            return Err(Refusal::LevelTooLow);
        }
        let Some(mut next) = members.after(id, order, &self.nodes.options.configured)? else {
            return Ok(None);
        };
        let goes = |other| next.phase(other) != Some(MemberPhase::Active);
        match order {
            Order::Add { .. } if self.nodes.options.own_peer.is_none() => {
                return Err(Refusal::NotJoinable);
            }
            // It may have had no peer listener when the list was first written.
            Order::Add { .. } => {
                let listening = self.nodes.options.own_peer.as_ref();
                next.nodes
                    .entry(self.node_id)
                    .and_modify(|own| own.peer = own.peer.take().or(listening.cloned()));
            }
            Order::Remove => {
                let seatings = self.seatings().ok_or(Refusal::Busy)?;
                let is_needed =
                    |own: &Seating| own.seats.voters.contains(&id) && own.margin_without(goes) < 0;
                if seatings.iter().any(is_needed) {
                    return Err(Refusal::NeededVote(id));
                }
            }
            Order::SetAddress { .. } => {}
        }
        Ok(Some(next))
    }

    /// The list that takes a joining or a leaving member one step further, if one is ready for that.
    pub fn next_step(&self) -> Option<Members> {
        let members = self.members();
        if members.revision > self.log.catalog().members.as_ref().map_or(0, |own| own.revision) {
            // A salvage has lost it.
            return Some(members.clone());
        }
        members.nodes.values().find(|own| own.phase != MemberPhase::Active)?;
        let seatings = self
            .seatings()
            .filter(|all| all.iter().all(|own| own.seats.revision >= members.revision))?;
        let is_repairing = |id| self.report(id).is_some_and(|own| own.is_repairing);
        members.nodes.iter().find_map(|(&id, member)| match member.phase {
            MemberPhase::Joining => {
                let is_ready = self.report(id)?.is_whole
                    && seatings.iter().all(|own| own.in_sync.contains(&id));
                is_ready.then(|| members.with_phase(id, MemberPhase::Active))
            }
            MemberPhase::Leaving if seatings.iter().any(|own| own.seats.voters.contains(&id)) => {
                None
            }
            // It may have the last good copy.
            MemberPhase::Leaving
                if self.is_up(id)
                    && members.nodes.keys().any(|other| *other != id && is_repairing(*other)) =>
            {
                None
            }
            MemberPhase::Leaving => Some(members.revised(|next| {
                next.nodes.remove(&id);
                next.removed.insert(id);
            })),
            MemberPhase::Active => None,
        })
    }

    /// Whom to hand over to, if this node leads and is leaving.
    pub fn heir(&self) -> Option<u64> {
        let members = self.nodes.known();
        members.phase(self.node_id).filter(|own| *own == MemberPhase::Leaving)?;
        let is_fit = |id: &u64| {
            let can_lead =
                |own: &Seating| own.in_sync.contains(id) && own.seats.voters.contains(id);
            members.phase(*id) == Some(MemberPhase::Active)
                && self.report(*id).is_some_and(|own| own.is_whole)
                && self.shards.seatings().flatten().all(can_lead)
        };
        self.log.replica().successors().filter(is_fit).min()
    }

    pub fn status(&self) -> ClusterStatus {
        let seatings = self.seatings();
        let everywhere = |holds: &dyn Fn(&Seating) -> bool| {
            seatings.as_ref().is_some_and(|all| all.iter().all(holds))
        };
        let mut waits = Vec::from_iter(seatings.is_none().then_some(Wait::Leader));
        let mut members = Vec::new();
        for (&node_id, member) in &self.members().nodes {
            let (up, report) = (self.is_up(node_id), self.report(node_id));
            let votes = |own: &Seating| own.seats.voters.contains(&node_id);
            let phase = match member.phase {
                MemberPhase::Active if seatings.is_some() && !everywhere(&votes) => {
                    MemberPhase::Joining
                }
                phase => phase,
            };
            let in_sync = up
                && everywhere(&|own| own.in_sync.contains(&node_id))
                && report.is_none_or(|own| own.is_whole);
            waits.extend(match phase {
                MemberPhase::Leaving => Some(Wait::Leaving(node_id)),
                MemberPhase::Joining if !up => Some(Wait::Absent(node_id)),
                MemberPhase::Active if !up => Some(Wait::Down(node_id)),
                _ if phase == MemberPhase::Joining || (seatings.is_some() && !in_sync) => {
                    Some(Wait::Behind(node_id))
                }
                _ => report.filter(|own| own.is_repairing).map(|_| Wait::Repairing(node_id)),
            });
            let is_spare = |own: &Seating| {
                !votes(own)
                    || own.margin_without(|_| false) >= i64::from(own.in_sync.contains(&node_id))
            };
            let leads = self
                .shards
                .statuses()
                .flatten()
                .filter(|shard| up && shard.leader_id == Some(node_id));
            members.push(MemberStatus {
                node_id,
                phase,
                up,
                in_sync,
                may_stop: everywhere(&is_spare),
                lacks_join: report.is_some_and(|own| own.lacks_join),
                held_bytes: report.map(|own| own.held_bytes),
                version: match node_id == self.node_id {
                    true => Some(self.levels.own_version()),
                    false => self.levels.version_of(node_id),
                },
                leads: leads.count(),
            });
        }
        let may_fail = match (&seatings, self.role) {
            (Some(all), _) => all
                .iter()
                .map(|own| own.margin_without(|_| false).max(0) as usize)
                .min()
                .unwrap_or(0),
            // Its leader runs the first release, and cannot say.
            (None, Role::Follower) => {
                members.iter().filter(|own| own.up).count().saturating_sub(members.len() / 2 + 1)
            }
            (None, _) => 0,
        };
        ClusterStatus {
            level: level_in_force(self.log.catalog(), self.shards),
            shards: self.shards.count(),
            may_fail,
            held_bytes: self.report(self.node_id).map_or(0, |own| own.held_bytes),
            members,
            waits,
        }
    }
}

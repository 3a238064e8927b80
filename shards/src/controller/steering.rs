//! Keeps the node's health, its leadership and its shards in step.

use super::Controller;
use super::requests::ELECTION_MS;
use super::tier::{Signs, tier};
use crate::mail::internal::{Broadcast, Envelope, NodeStatus, ShardMail, ShardStatus};
use crate::model::{ElectionPolicy, Health, Role, ShardId, TICK_MS};
use crate::replica::STALLED_MS;
use crate::state::catalog::Edit;
use crate::stored::peer::{PeerMessage, Room};

/// A leader that cannot lead every shard for this long hands the catalog over.
const UNFIT_MS: u64 = 3000;

/// What the controller knows of a shard.
#[derive(Debug, Default)]
pub(super) struct Watch {
    pub pulse: Option<ShardStatus>,
    /// Counted in ticks, so that a pause of the whole process makes no shard look silent.
    pub silent_ticks: u64,
    pub applied: u64,
    /// The era that commands were last sent to, and the last of them.
    sent: (u64, u64),
    steer: Option<NodeStatus>,
    pub stopped: bool,
}

impl Watch {
    fn fresh(&self) -> Option<ShardStatus> {
        self.pulse.filter(|_| self.silent_ticks < STALLED_MS / TICK_MS)
    }

    pub fn is_heard(&self) -> bool {
        self.fresh().is_some()
    }
}

impl Controller {
    /// Whether this node can commit to the catalog and to every shard.
    pub(super) fn is_able(&self) -> bool {
        self.unable_since_ms.is_none()
    }

    /// Whether it is too early to say that this node is cut off.
    pub(super) fn is_electing(&self) -> bool {
        self.unable_since_ms.is_some_and(|since_ms| self.now.ms() - since_ms < ELECTION_MS)
            && self.health.role != Role::Follower
    }

    pub(super) fn has_started(&self) -> bool {
        self.started
    }

    pub(super) fn has_obeyed(&self, shard: ShardId, serial: u64) -> bool {
        self.shards[usize::from(shard.0)].applied >= serial
    }

    pub(super) fn steer(&mut self) {
        let pulses: Vec<_> = self.shards.iter().map(Watch::fresh).collect();
        let room = self.room();
        let was_full = self.watermark.is_full;
        self.watermark.update(room, self.now.ms());
        if self.watermark.is_full && !was_full {
            let full = self.rooms().filter(|(_, room)| room.headroom_bytes <= 0);
            for (node_id, _) in full {
                tracing::warn!(
                    node_id,
                    "node {node_id} is at its high watermark, so publishes are refused; free some of \
                     its disk, raise its disk_max_bytes, or consume or delete messages"
                );
            }
        }
        self.update_health(&pulses);
        self.replica.set_election_policy(self.election_policy(&pulses));

        let count = self.shards.len() as u64;
        let election_policy = match (self.health.role, self.health.leader_id) {
            (Role::Leader, _) => ElectionPolicy::Lead,
            (Role::Follower, Some(leader)) => ElectionPolicy::Favour(leader),
            _ => ElectionPolicy::Any,
        };
        for (shard, watch) in (0..).map(ShardId).zip(&mut self.shards) {
            let Some(pulse) = watch.pulse else { continue };
            let disk_limit_bytes = match room.headroom_bytes {
                ..=0 => 0,
                headroom => pulse.disk_bytes + (headroom as u64).div_ceil(count),
            };
            let steer = NodeStatus {
                health: self.health,
                election_policy,
                disk_limit_bytes,
                early_trim_bytes: room.early_trim_bytes,
            };
            if watch.steer.replace(steer) != Some(steer) {
                self.outbox.push(Envelope::Shard(shard, ShardMail::NodeStatus(steer)));
            }
        }
        if self.announced.replace(self.health) != Some(self.health) {
            self.outbox.push(Envelope::Cores(Broadcast::Health(self.health)));
            self.tell_peers();
        }
        self.send_commands();
    }

    fn update_health(&mut self, pulses: &[Option<ShardStatus>]) {
        let leader_id = self.replica.leader();
        let role = match leader_id {
            _ if self.replica.leading().is_some() => Role::Leader,
            Some(leader) if leader != self.options.node_id => Role::Follower,
            _ => Role::Candidate,
        };
        let all = |test: fn(&ShardStatus) -> bool| {
            pulses.iter().all(|pulse| pulse.as_ref().is_some_and(test))
        };
        let recovered = self.shards.iter().all(|watch| watch.pulse.is_some());
        let able = role == Role::Leader && all(|pulse| pulse.serving.is_some() && !pulse.stalled);
        let restarts_clock = !recovered
            || role == Role::Follower
            || (role, self.health.role) == (Role::Leader, Role::Candidate);
        self.unable_since_ms = (!able)
            .then(|| self.unable_since_ms.filter(|_| !restarts_clock).unwrap_or(self.now.ms()));

        let whole = !self.replica.is_rejoining() && all(|pulse| !pulse.rejoining);
        self.current = whole && self.replica.is_current() && all(|pulse| pulse.current)
            || (self.current && whole_or_silent(pulses));
        let alone = self.options.voters == 1;
        self.started |= (able && self.reconciler.is_done())
            || (recovered && !alone && (role == Role::Follower || (whole && !self.is_electing())));
        let signs = Signs {
            started: self.started,
            role,
            leaders_tier: self
                .leaders_tier
                .filter(|(from, _)| Some(*from) == leader_id)
                .map(|(_, tier)| tier),
            shards: pulses,
            catalog_lagging: self.replica.has_laggard(),
            catalog_stalled: self.replica.stalled_ms() >= STALLED_MS,
            storage_full: self.watermark.is_full,
        };
        let leader_id = leader_id.filter(|_| role != Role::Candidate);
        let health =
            Health { tier: tier(&signs), role, leader_id, leader_epoch: self.replica.term() };
        if (health.tier, health.leader_id) != (self.health.tier, self.health.leader_id) {
            let (state, reason, leader_epoch) =
                (health.tier.name(), health.tier.reason(), health.leader_epoch);
            tracing::info!(%state, reason, role = %role.name(), leader_id, leader_epoch, "health changed");
        }
        self.health = health;
    }

    fn election_policy(&self, pulses: &[Option<ShardStatus>]) -> ElectionPolicy {
        let unfit = |pulse: &Option<ShardStatus>| {
            pulse.is_none_or(|pulse| pulse.stalled || pulse.rejoining)
        };
        let unfit = pulses.iter().any(unfit) || self.replica.stalled_ms() >= STALLED_MS;
        let unable_ms = self.unable_since_ms.map_or(0, |since_ms| self.now.ms() - since_ms);
        // A stall has already lasted a while by the time that it shows.
        let patience_ms = if unfit { UNFIT_MS - STALLED_MS } else { UNFIT_MS };
        match self.agenda.successor() {
            _ if self.options.voters == 1 => ElectionPolicy::Any,
            _ if self.stopping_since_ms.is_some() => ElectionPolicy::Abstain,
            Some(successor) => ElectionPolicy::Favour(successor),
            None if self.health.role == Role::Leader && unable_ms >= patience_ms => {
                ElectionPolicy::Abstain
            }
            None if self.health.role != Role::Leader && unfit => ElectionPolicy::Abstain,
            None => ElectionPolicy::Any,
        }
    }

    pub(super) fn own_room(&self) -> Room {
        let pulses = || self.shards.iter().filter_map(|watch| watch.pulse);
        let used_bytes =
            pulses().map(|pulse| pulse.disk_bytes).sum::<u64>() + self.replica.log().disk_bytes();
        let free_bytes = pulses().map(|pulse| pulse.disk_free_bytes).min().unwrap_or(1 << 60);
        self.options.disk.room(used_bytes, free_bytes, pulses().any(|pulse| pulse.reclaiming))
    }

    /// The room on each node that a write has to reach.
    fn rooms(&self) -> impl Iterator<Item = (u64, Room)> {
        let theirs = self.rooms.iter().filter(|(id, _)| self.replica.is_in_sync(**id));
        theirs.map(|(id, room)| (*id, *room)).chain([(self.options.node_id, self.own_room())])
    }

    /// The room on the tightest of those.
    fn room(&self) -> Room {
        self.rooms().fold(self.own_room(), |tightest, (_, room)| Room {
            headroom_bytes: tightest.headroom_bytes.min(room.headroom_bytes),
            early_trim_bytes: tightest.early_trim_bytes.max(room.early_trim_bytes),
            reclaiming: tightest.reclaiming || room.reclaiming,
        })
    }

    pub(super) fn tell_peers(&mut self) {
        self.levels.tell_peers(&mut self.replica.outbox);
        match (self.health.role, self.health.leader_id) {
            (Role::Leader, _) => {
                let tier = PeerMessage::Tier(self.health.tier);
                self.replica
                    .outbox
                    .extend(self.replica.peers().map(|peer| (peer, tier.clone().into())));
            }
            (_, Some(leader)) => {
                self.replica.outbox.push((leader, PeerMessage::Room(self.own_room()).into()))
            }
            _ => {}
        }
    }

    fn send_commands(&mut self) {
        for (&shard, queue) in
            self.catalog.queues.iter().filter(|_| self.health.role == Role::Leader)
        {
            let watch = &mut self.shards[usize::from(shard.0)];
            let Some(era) = watch.pulse.and_then(|pulse| pulse.serving) else { continue };
            let is_new = watch.sent.0 != era;
            watch.sent = (era, watch.applied.max(if is_new { 0 } else { watch.sent.1 }));
            let after = watch.sent.1;
            let commands: Vec<_> =
                queue.pending.iter().filter(|(serial, _)| *serial > after).cloned().collect();
            if let Some(&(last, _)) = commands.last() {
                watch.sent = (era, last);
                self.outbox.push(Envelope::Shard(shard, ShardMail::Commands(era, commands)));
            }
            // While the node was cut off, a member could join a group that the shard did not have.
            if is_new {
                let assignments = self.memberships.assignments(shard).map(ShardMail::Assign);
                self.outbox.extend(assignments.map(|mail| Envelope::Shard(shard, mail)));
            }
        }
    }

    /// Drops the commands that the shards have committed from the catalog.
    pub(super) fn prune_commands(&mut self) {
        let applied = self.catalog.queues.iter().filter_map(|(&shard, queue)| {
            let (oldest, _) = queue.pending.front()?;
            self.has_obeyed(shard, *oldest)
                .then(|| (shard, self.shards[usize::from(shard.0)].applied))
        });
        let applied: Vec<_> = applied.collect();
        if !applied.is_empty() && self.may_edit() {
            self.propose(&[Edit::Applied(applied)]);
        }
    }
}

/// A node that was current stays so, unless a shard finds that it has lost entries.
fn whole_or_silent(pulses: &[Option<ShardStatus>]) -> bool {
    pulses.iter().flatten().all(|pulse| !pulse.rejoining)
}

//! Tells members when there is something for them, and spends their loans fairly among lanes.

use std::collections::{BTreeSet, VecDeque};

use super::{Shard, post};
use crate::ids::{GroupId, MemberId, PartitionId, ShardId};
use crate::lane::{Round, Stop};
use crate::mail::internal::{Envelope, Seat};
use crate::mail::{Loan, Next, ToConnection};
use crate::state::LaneKey;

/// A lane's turn is at least this many messages, so that its ACKs can be cumulative.
const SHARE_MIN: u32 = 8;
/// A loan starts no more reads than this, so that what they bring is used before it is evicted.
const LOADS_PER_LOAN: usize = 8;
/// Verdicts that waited unread get this long to arrive.
const UNREAD_GRACE_MS: u64 = 100;

/// A member that owns some of the shard's lanes.
#[derive(Debug)]
pub struct Member {
    pub seat: Seat,
    pub group: GroupId,
    pub lanes: BTreeSet<PartitionId>,
    /// The lanes that have work, in the order of their turns.
    pub queue: VecDeque<PartitionId>,
    /// Whether its connection knows that there is work.
    announced: bool,
    /// Whether its connection was promised a `Ready`.
    pub awaits_ready: bool,
    /// Its verdicts may be waiting unread until this time.
    excused_until_ms: u64,
}

impl Member {
    /// The mail that tells its connection to lend.
    pub fn announce(&mut self, shard: ShardId) -> Envelope {
        (self.announced, self.awaits_ready) = (true, false);
        post(self.seat.connection, ToConnection::Ready { member: self.seat.member, shard })
    }

    pub fn new(seat: Seat, group: GroupId) -> Self {
        let (lanes, queue) = Default::default();
        Self {
            seat,
            group,
            lanes,
            queue,
            announced: false,
            awaits_ready: false,
            excused_until_ms: 0,
        }
    }
}

impl Shard {
    pub(super) fn lend(&mut self, loan: Loan) {
        let mut round = Round { loan, runs: Vec::new(), alone: false };
        let next = self.spend(&mut round);
        let (member, Round { runs, alone, .. }) = (loan.member, round);
        self.send(
            loan.connection,
            ToConnection::Delivered { member, shard: self.id, runs, alone, next },
        );
    }

    fn spend(&mut self, round: &mut Round) -> Next {
        let Some(member) = self.members.get_mut(&round.loan.member) else { return Next::Idle };
        let (mut loads, mut blocked) = (0, None);
        while !round.is_spent() && loads < LOADS_PER_LOAN && blocked.is_none() {
            let share = round.loan.count.div_ceil(member.queue.len().max(1) as u32).max(SHARE_MIN);
            let Some(partition) = member.queue.pop_front() else { break };
            let key = LaneKey { partition, group: member.group };
            let (Some(lane), Some(state)) =
                (self.lanes.get_mut(&key), self.state.partitions.get(&partition))
            else {
                continue;
            };
            let cached = |sequence| self.tail.find(partition, sequence).cloned();
            let stop = lane.deliver(round, share, state.last, cached, &mut self.desk);
            lane.status.used_ms = self.desk.now.ms();
            lane.status.queued = !matches!(stop, Stop::Idle | Stop::Load(_));
            match stop {
                Stop::Idle => {}
                Stop::More => member.queue.push_back(partition),
                Stop::Load(sequence) => {
                    self.loading.request(lane, sequence);
                    loads += 1;
                }
                // It keeps its turn, or a large message would never get one.
                Stop::Wants(_) | Stop::Alone => {
                    member.queue.push_front(partition);
                    blocked = Some(if let Stop::Wants(bytes) = stop {
                        Next::Wants(bytes)
                    } else {
                        Next::Alone
                    });
                }
            }
            let ahead = lane
                .prefetch()
                .filter(|next| *next <= state.last && self.tail.find(partition, *next).is_none());
            ahead.into_iter().for_each(|next| self.loading.request(lane, next));
            lane.touch(&mut self.touched);
        }
        let is_loading = |&partition: &PartitionId| {
            self.lanes
                .get(&LaneKey { partition, group: member.group })
                .is_some_and(|lane| lane.status.loading)
        };
        let next = match blocked {
            Some(blocked) => blocked,
            None if !member.queue.is_empty() && loads < LOADS_PER_LOAN => Next::More,
            None if loads > 0
                || (self.loading.is_busy() && member.lanes.iter().any(is_loading)) =>
            {
                Next::Loading
            }
            None => Next::Idle,
        };
        member.announced = !matches!(next, Next::Idle | Next::Loading);
        member.awaits_ready = next == Next::Loading;
        next
    }

    pub(super) fn set_unread(&mut self, member: MemberId, stopped: bool) {
        let until_ms = if stopped { u64::MAX } else { self.desk.now.ms() + UNREAD_GRACE_MS };
        self.members.entry(member).and_modify(|member| member.excused_until_ms = until_ms);
    }

    pub(super) fn touch(&mut self, key: LaneKey) {
        if let Some(lane) = self.lanes.get_mut(&key) {
            lane.touch(&mut self.touched);
        }
    }

    pub(super) fn fire_timers(&mut self) {
        let now_ms = self.desk.now.ms();
        while let Some(&(_, key)) = self.timers.first().filter(|(due_ms, _)| *due_ms <= now_ms) {
            self.timers.pop_first();
            let Some(lane) = self.lanes.get_mut(&key) else { continue };
            let member = lane.owner.and_then(|owner| self.members.get(&owner.seat.member));
            let held = |member: &Member| {
                self.held.iter().any(|held| held.connection == member.seat.connection)
            };
            lane.status.armed_ms = None;
            lane.expire(
                member.is_some_and(|m| m.excused_until_ms > now_ms || held(m)),
                &mut self.desk,
            );
            self.touch(key);
        }
    }

    /// Draws the consequences of whatever happened to the lanes that were touched.
    pub(super) fn review_lanes(&mut self) {
        if self.is_waiting() {
            return;
        }
        let mut ended: Option<(Seat, u32, u64)> = None;
        let mut touched = std::mem::take(&mut self.touched);
        for key in touched.drain(..) {
            let Some(lane) = self.lanes.get_mut(&key) else { continue };
            if let (Some(owner), (count @ 1.., bytes)) =
                (lane.owner, std::mem::take(&mut lane.flights.ended))
            {
                match &mut ended {
                    Some(sum) if sum.0 == owner.seat => {
                        *sum = (sum.0, sum.1 + count, sum.2 + bytes)
                    }
                    other => {
                        self.outbox.extend(other.replace((owner.seat, count, bytes)).map(credit))
                    }
                }
            }
            let moves = lane.owner.map(|owner| (owner.seat, owner.revoked))
                != lane.target.0.map(|seat| (seat, false));
            if !lane.doomed.is_empty() {
                self.move_dead_letters(key);
            }
            if moves {
                self.hand_over(key);
            }
            self.requeue(key);
        }
        self.touched = touched;
        self.outbox.extend(ended.map(credit));
    }

    fn requeue(&mut self, key: LaneKey) {
        let Some(lane) = self.lanes.get_mut(&key) else { return };
        lane.status.touched = false;
        if lane.has_acks() && !std::mem::replace(&mut lane.status.has_acks, true) {
            self.with_acks.push(key);
        }
        if let Some(due_ms) =
            lane.due_ms().filter(|due_ms| lane.status.armed_ms.is_none_or(|armed| *due_ms < armed))
        {
            lane.status
                .armed_ms
                .replace(due_ms)
                .map(|armed_ms| self.timers.remove(&(armed_ms, key)));
            self.timers.insert((due_ms, key));
        }
        self.loading.account(lane);

        let waits = lane.status.loading || lane.status.blocked_until_ms.is_some();
        let Some(member) = lane.owner.and_then(|owner| self.members.get_mut(&owner.seat.member))
        else {
            return;
        };
        let last = self.state.partitions.get(&key.partition).map_or(0, |partition| partition.last);
        let arrived = !lane.status.queued && !waits && lane.has_work(last);
        if arrived {
            lane.status.queued = true;
            // What was just read is used first, before it can be evicted.
            match std::mem::take(&mut lane.status.loaded) {
                true => member.queue.push_front(key.partition),
                false => member.queue.push_back(key.partition),
            }
        }
        if !member.announced
            && (arrived || (member.awaits_ready && !lane.status.loading && !lane.status.queued))
        {
            self.outbox.push(member.announce(self.id));
        }
    }
}

fn credit((seat, count, value_bytes): (Seat, u32, u64)) -> Envelope {
    post(seat.connection, ToConnection::Ended { member: seat.member, count, value_bytes })
}

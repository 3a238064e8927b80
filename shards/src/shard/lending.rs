//! Tells members when there is something for them, and spends their loans fairly among lanes.

use std::collections::{BTreeSet, VecDeque};

use super::{Shard, post};
use crate::mail::internal::{Envelope, Subscriber};
use crate::mail::{Loan, Next, ToConnection};
use crate::model::{GroupId, MemberId, PartitionId, ShardId};
use crate::shard::lane::{Round, Stop};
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
    pub subscriber: Subscriber,
    pub group: GroupId,
    pub lanes: BTreeSet<PartitionId>,
    /// The lanes that have work, in the order of their turns.
    pub queue: VecDeque<PartitionId>,
    /// Whether its connection knows that there is work.
    pub announced: bool,
    /// Whether its connection was promised a `Ready`.
    pub awaits_ready: bool,
    /// Its verdicts may be waiting unread until this time.
    pub excused_until_ms: u64,
}

impl Member {
    /// The mail that tells its connection to lend.
    pub fn announce(&mut self, shard: ShardId) -> Envelope {
        (self.announced, self.awaits_ready) = (true, false);
        post(
            self.subscriber.connection,
            ToConnection::Ready { member: self.subscriber.member, shard },
        )
    }

    pub fn new(subscriber: Subscriber, group: GroupId) -> Self {
        let (lanes, queue) = Default::default();
        Self {
            subscriber,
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
            // Other lanes may have taken the room that this one was last told of.
            self.holding.account(lane);
            let stop = lane.deliver(round, share, state.last, cached, &mut self.context);
            self.holding.account(lane);
            lane.status.used_ms = self.context.now.ms();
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
        let until_ms = if stopped { u64::MAX } else { self.context.now.ms() + UNREAD_GRACE_MS };
        self.members.entry(member).and_modify(|member| member.excused_until_ms = until_ms);
    }
}

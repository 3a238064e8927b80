//! A client of two queues, the second of which gets the first's dead letters. Its leases belong to
//! no connection: it settles them later, on any connection and under any leader, or never.

use std::collections::{BTreeMap, BTreeSet};

use super::clients::{Client, Link};
use crate::content::message::Content;
use crate::messages::{
    AckKind, AdminAnswer, AdminRequest, Disposition, Next, Op, Outcome, Publish, Queue,
    QueueChange, QueueRequest, Requests, Take, Taken, ToConnection, ToShard,
};
use crate::model::{
    GroupId, LEADER_EPOCH_SHIFT, MemberId, Origin, PartitionId, QueueName, RequestError,
    RulesChange, ShardId,
};

pub const QUEUED: &str = "queued";
/// The dead-letter queue. It is a group of the same topic, so it gets each message, and then the
/// source queue's dead letters too.
const TARGET: &str = "dead";
const SOURCE: &str = "live";
const LEASE_MS: u64 = 300;

type Position = (GroupId, PartitionId, u64);

/// What all pollers have been told.
#[derive(Default)]
pub struct Handles {
    /// The deliveries that nobody has settled yet, each with its shard.
    open: Vec<(ShardId, Disposition)>,
    /// The id of each message's last delivery, and a time before which that lease cannot end.
    leased: BTreeMap<Position, (u64, u64)>,
    /// The leader epoch in which each deletion was confirmed, and when.
    deleted: BTreeMap<Position, (u64, u64)>,
    /// The position of each message's dead letter.
    letters: BTreeMap<u64, Position>,
    /// The messages that have a receipt, and that the source has neither delivered nor
    /// dead-lettered.
    undelivered: BTreeSet<u64>,
    seen: BTreeSet<u64>,
    last_number: u64,
}

enum Asked {
    Setup,
    Send(u64),
    /// When it was sent, and to which shard for which group.
    Take(u64, ShardId, GroupId),
    Settle(Disposition),
}

#[derive(Default)]
pub struct Poller {
    /// How many of the four setup requests have been answered.
    steps: usize,
    queues: Vec<Queue>,
    asked: Option<Asked>,
    /// The shards that have promised to say when they have something for a group.
    resting: BTreeSet<(ShardId, GroupId)>,
    is_idle: bool,
}

impl Poller {
    fn setup(&self) -> QueueRequest {
        let name = |group: &str| QueueName { topic: QUEUED.to_owned(), group: group.to_owned() };
        let change = |attempts, target| {
            let rules =
                RulesChange { max_attempts: Some(Some(attempts)), ..RulesChange::default() };
            Box::new(QueueChange { rules, target, ..QueueChange::default() })
        };
        match self.steps {
            0 => QueueRequest::Create(name(TARGET), change(0, None)),
            1 => QueueRequest::Create(name(SOURCE), change(2, Some(Some(name(TARGET))))),
            2 => QueueRequest::Find(name(SOURCE)),
            _ => QueueRequest::Find(name(TARGET)),
        }
    }

    fn request(link: &mut Link<'_>, shard: ShardId, op: Op, contents: Vec<u8>) {
        link.send(
            shard,
            ToShard::Requests(Requests { connection: link.id, ops: vec![op], contents }),
        );
    }

    fn send(link: &mut Link<'_>) -> Asked {
        link.world.oracle.handles.last_number += 1;
        let (number, mut contents) = (link.world.oracle.handles.last_number, Vec::new());
        let content_bytes =
            Content::new(QUEUED.as_bytes(), &[], &number.to_le_bytes()).encode(&mut contents);
        let at = number as usize % link.route.shards.len();
        let publish = Publish {
            partition: link.route.topic.partition(at as u16),
            origin: Origin::default(),
            content_bytes,
        };
        Self::request(link, link.route.shards[at], Op::Publish(publish), contents);
        Asked::Send(number)
    }

    fn settle(link: &mut Link<'_>) -> Option<Asked> {
        let (open, rng) = (link.world.oracle.handles.open.len(), &mut link.world.rng);
        let (at, draw) = (rng.usize(..open.max(1)), rng.u8(..8));
        let (shard, mut settle) =
            (open > 0).then(|| link.world.oracle.handles.open.swap_remove(at))?;
        settle.ack_kind = match draw {
            _ if !link.world.is_stormy() => AckKind::Ack { cumulative: false },
            0 | 1 => return None,
            2 | 3 => AckKind::Hold(0),
            4 => AckKind::Hold(2 * LEASE_MS as u32),
            5 => AckKind::Release,
            _ => AckKind::Ack { cumulative: false },
        };
        if matches!(settle.ack_kind, AckKind::Hold(0) | AckKind::Release) {
            link.world.oracle.handles.leased.remove(&(
                settle.group,
                settle.partition,
                settle.sequence,
            ));
        }
        Self::request(link, shard, Op::Disposition(settle), Vec::new());
        Some(Asked::Settle(settle))
    }

    /// Polls a shard. It skips those that have promised a wake-up, so a lost wake-up shows as work
    /// left undone.
    fn take(&mut self, link: &mut Link<'_>) -> Option<Asked> {
        let sources = self.queues.iter().flat_map(|queue| &queue.sources);
        let all = sources.flat_map(|(route, group)| {
            route.distinct_shards().into_iter().map(|shard| (shard, *group, route.topic))
        });
        let awake: Vec<_> =
            all.filter(|(shard, group, _)| !self.resting.contains(&(*shard, *group))).collect();
        let (shard, group, topic) = link.world.rng.choice(awake)?;
        let take = Take {
            connection: link.id,
            topic,
            group,
            count: 3,
            bytes: 4000,
            takes_any: true,
            lease_ms: LEASE_MS,
            waits: true,
            retry_id: None,
        };
        link.send(shard, ToShard::Take(take));
        Some(Asked::Take(link.world.ms, shard, group))
    }

    fn on_taken(
        &self,
        taken: &Taken,
        (asked_ms, shard, group): (u64, ShardId, GroupId),
        link: &mut Link<'_>,
    ) {
        for run in &taken.runs {
            link.world.count(if run.partition.topic().is_dlq() {
                "taken dead letter"
            } else {
                "taken"
            });
            let (now_ms, is_ruined, handles) =
                (link.world.ms, link.world.oracle.is_ruined, &mut link.world.oracle.handles);
            for ((delivery_id, sequence), message) in run.deliveries().zip(run.messages()) {
                let (partition, leader_epoch) = (run.partition, delivery_id >> LEADER_EPOCH_SHIFT);
                let (position, number) = (
                    (group, partition, sequence),
                    u64::from_le_bytes(
                        *message.content.value.first_chunk().expect("it is a number"),
                    ),
                );
                let before = handles.leased.get(&position).copied();
                // An earlier delivery can take longer on its way.
                let lease = (delivery_id, asked_ms + LEASE_MS);
                handles.leased.insert(position, before.map_or(lease, |earlier| earlier.max(lease)));
                if !is_ruined {
                    assert!(
                        before.is_none_or(|(earlier_id, until_ms)| earlier_id
                            >> LEADER_EPOCH_SHIFT
                            != leader_epoch
                            || earlier_id > delivery_id
                            || until_ms <= now_ms),
                        "{position:?} was taken during its lease"
                    );
                    // A leader that is cut off may repeat what it does not know to be deleted.
                    assert!(
                        handles
                            .deleted
                            .get(&position)
                            .is_none_or(|&(deleted_epoch, at_ms)| leader_epoch < deleted_epoch
                                || asked_ms <= at_ms),
                        "{position:?} came after its deletion"
                    );
                    let is_letter = partition.topic().is_dlq();
                    assert!(
                        !is_letter
                            || *handles.letters.entry(number).or_insert(position) == position,
                        "{number} was dead-lettered twice"
                    );
                    if is_letter || group == self.queues[0].sources[0].1 {
                        assert!(is_letter || run.attempt <= 2, "{number} had too many attempts");
                        handles.undelivered.remove(&number);
                        handles.seen.insert(number);
                    }
                }
                let (member, ack_kind) = (MemberId::NOBODY, AckKind::Release);
                handles.open.push((
                    shard,
                    Disposition {
                        member,
                        group,
                        partition,
                        sequence,
                        delivery_id,
                        ownership_epoch: 0,
                        ack_kind,
                    },
                ));
            }
        }
    }
}

impl Client for Poller {
    fn topic(&self) -> String {
        QUEUED.to_owned()
    }

    fn connected(&mut self, _: &mut Link<'_>) {
        *self = Self::default();
    }

    fn on_message(&mut self, message: ToConnection, link: &mut Link<'_>) {
        if let ToConnection::Available(shard, group) = message {
            self.resting.remove(&(shard, group));
            return;
        }
        let handles = &mut link.world.oracle.handles;
        match (self.asked.take().expect("every answer has its request"), message) {
            (_, ToConnection::Answer(Err(_))) => link.hang_up = true,
            (_, ToConnection::Answer(Ok(answer))) => {
                self.steps += 1;
                if let AdminAnswer::Queue(queue) = answer {
                    self.queues.push(*queue);
                }
            }
            (Asked::Take(asked_ms, shard, group), ToConnection::Taken(Ok(taken))) => {
                if taken.next == Next::Loading
                    || (taken.next == Next::Idle && taken.runs.is_empty())
                {
                    self.resting.insert((shard, group));
                }
                self.on_taken(&taken, (asked_ms, shard, group), link);
            }
            (asked, ToConnection::Answers { shard, outcomes }) => match (asked, outcomes[0]) {
                (Asked::Send(number), Outcome::Stored { .. })
                    if !handles.seen.contains(&number) =>
                {
                    _ = handles.undelivered.insert(number)
                }
                (Asked::Settle(disposition), Outcome::Recorded)
                    if matches!(disposition.ack_kind, AckKind::Ack { .. }) =>
                {
                    let when = (link.leader_epoch(shard), link.world.ms);
                    link.world
                        .oracle
                        .handles
                        .deleted
                        .entry((disposition.group, disposition.partition, disposition.sequence))
                        .or_insert(when);
                    link.world.count("deleted by its handle");
                }
                (_, Outcome::Refused(error)) => {
                    link.hang_up = error != RequestError::UnknownDelivery
                }
                _ => {}
            },
            _ => link.hang_up = true,
        }
    }

    fn act(&mut self, link: &mut Link<'_>) {
        let oracle = &link.world.oracle;
        self.is_idle = oracle.is_ruined
            || (oracle.handles.undelivered.is_empty() && oracle.handles.open.is_empty());
        if self.asked.is_some() {
            return;
        }
        self.asked = match link.world.rng.u8(..8) {
            _ if self.steps < 4 => {
                link.ask(AdminRequest::Queue(self.setup()));
                Some(Asked::Setup)
            }
            0 if link.world.is_stormy() => Some(Self::send(link)),
            0..5 => Self::settle(link),
            _ => self.take(link),
        };
    }

    fn is_waiting(&self) -> bool {
        self.asked.is_some()
    }

    fn is_done(&self) -> bool {
        self.is_idle
    }
}

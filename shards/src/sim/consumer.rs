//! A group member that acknowledges, fails, releases or just holds its deliveries.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::clients::{Client, Link};
use crate::messages::{
    AckKind, AdminAnswer, AdminRequest, CreditGrant, Disposition, Joined, Next, Op, Outcome,
    Requests, ToConnection, ToShard,
};
use crate::model::{Origin, ShardId, Start, Window};

/// The first only reads. The second is ordered, and never gives up. The operator meddles with the
/// third.
pub const GROUPS: [&str; 3] = ["audit", "ordered", "meddled"];

pub struct Consumer {
    group: &'static str,
    joined: Option<Joined>,
    ready: BTreeSet<ShardId>,
    credit_grants: usize,
    holding: Vec<(Disposition, Origin)>,
    /// What a cumulative ACK may still settle.
    unsettled: Vec<(Disposition, Origin)>,
    sent: BTreeMap<ShardId, VecDeque<Disposition>>,
}

impl Consumer {
    pub fn new(group: &'static str) -> Self {
        Self {
            group,
            joined: None,
            ready: BTreeSet::new(),
            credit_grants: 0,
            holding: Vec::new(),
            unsettled: Vec::new(),
            sent: BTreeMap::new(),
        }
    }

    fn ack_kind(&self, link: &mut Link<'_>) -> Option<AckKind> {
        Some(match link.world.rng.u8(..if link.world.is_stormy() { 16 } else { 10 }) {
            0 => AckKind::Ack { cumulative: true },
            1..10 => AckKind::Ack { cumulative: false },
            10 | 11 => AckKind::Retry { delay_ms: None },
            12 => AckKind::Release,
            13 | 14 if self.group == GROUPS[2] => AckKind::Reject { poison: false },
            _ => return None,
        })
    }
}

impl Client for Consumer {
    fn connected(&mut self, link: &mut Link<'_>) {
        *self = Self::new(self.group);
        let (group, topic) = (self.group.to_owned(), link.route.wire_id);
        link.ask(AdminRequest::Join {
            group,
            topic,
            start: Start::Earliest,
            address: String::new(),
            window: Window::default(),
            shared: false,
        });
    }

    fn on_message(&mut self, message: ToConnection, link: &mut Link<'_>) {
        match message {
            ToConnection::Answer(Ok(AdminAnswer::Joined(joined))) => self.joined = Some(joined),
            ToConnection::Answer(_) => link.hang_up = true,
            ToConnection::Ready { shard, .. } => _ = self.ready.insert(shard),
            ToConnection::Called { member, shard } => {
                link.world.count("called in a shared group");
                self.ready.insert(shard);
                if link.world.one_in(4) {
                    link.send(shard, ToShard::Pass(member));
                }
            }
            ToConnection::Delivered { member, shard, runs, next, .. } => {
                self.credit_grants -= 1;
                self.ready.extend((!matches!(next, Next::Idle | Next::Loading)).then_some(shard));
                let group = self.joined.as_ref().expect("only a member grants credit").group;
                for run in &runs {
                    for (delivery_id, message) in (run.first_delivery_id..).zip(run.messages()) {
                        let (partition, sequence, ownership_epoch) =
                            (run.partition, message.sequence, run.ownership_epoch);
                        let settle = Disposition {
                            member,
                            group,
                            partition,
                            sequence,
                            delivery_id,
                            ownership_epoch,
                            ack_kind: AckKind::Release,
                        };
                        link.world.oracle.delivered(self.group, &settle, &message);
                        link.world.count(if self.group == GROUPS[1] {
                            "ordered delivery"
                        } else {
                            "delivery"
                        });
                        self.holding.push((settle, message.origin));
                        self.unsettled.push((settle, message.origin));
                    }
                }
            }
            ToConnection::Answers { shard, outcomes } => {
                let settle = self
                    .sent
                    .entry(shard)
                    .or_default()
                    .pop_front()
                    .expect("every answer has its request");
                if outcomes == [Outcome::Recorded] && matches!(settle.ack_kind, AckKind::Ack { .. })
                {
                    link.world.oracle.acknowledged(self.group, &settle);
                }
            }
            ToConnection::Expelled(_) | ToConnection::Forgotten(_) => link.hang_up = true,
            ToConnection::Lost(..) => link.world.count("lost a shard's leader"),
            ToConnection::Reached(shard) => {
                self.ready.extend(link.route.shards.contains(&shard).then_some(shard))
            }
            ToConnection::Ended { .. } | ToConnection::Notice(_) => {}
            other => unreachable!("it has asked for no {other:?}"),
        }
    }

    fn act(&mut self, link: &mut Link<'_>) {
        let Some(member) = self.joined.as_ref().map(|joined| joined.member) else { return };
        link.world.rng.shuffle(&mut self.holding);
        for (settle, origin) in self.holding.split_off(self.holding.len() / 2) {
            let Some(ack_kind) = self.ack_kind(link) else { continue };
            let cumulative = ack_kind == AckKind::Ack { cumulative: true };
            let ended = self.unsettled.extract_if(.., |(other, _)| {
                let is_earlier = cumulative && other.delivery_id < settle.delivery_id;
                other.partition == settle.partition
                    && (is_earlier || other.delivery_id == settle.delivery_id)
            });
            let ended: Vec<_> = ended.map(|(_, origin)| origin).chain([origin]).collect();
            if matches!(ack_kind, AckKind::Ack { .. }) {
                link.world.count(if cumulative { "cumulative ACK" } else { "ACK" });
                for origin in ended {
                    link.world.oracle.handled(self.group, origin);
                }
            }
            let (settle, shard) = (
                Disposition { ack_kind, ..settle },
                link.route.shards[usize::from(settle.partition.number())],
            );
            let fails = matches!(ack_kind, AckKind::Retry { .. } | AckKind::Reject { .. });
            let detail = if fails { b"why".to_vec() } else { Vec::new() };
            self.sent.entry(shard).or_default().push_back(settle);
            link.send(
                shard,
                ToShard::Requests(Requests {
                    connection: link.id,
                    ops: vec![if detail.is_empty() {
                        Op::Disposition(settle)
                    } else {
                        Op::Failure(settle, 3)
                    }],
                    contents: detail,
                }),
            );
        }
        for shard in std::mem::take(&mut self.ready) {
            let (count, value_bytes) = (link.world.rng.u32(1..20), 1 << 20);
            let credit_grant = CreditGrant {
                connection: link.id,
                member,
                count,
                value_bytes,
                first_bytes: value_bytes,
                idle: true,
                stored_bytes: 4000,
            };
            self.credit_grants += 1;
            link.send(shard, ToShard::GrantCredit(credit_grant));
        }
    }

    fn is_waiting(&self) -> bool {
        self.joined.is_none()
            || self.credit_grants > 0
            || self.sent.values().any(|sent| !sent.is_empty())
    }

    fn is_done(&self) -> bool {
        true
    }

    fn farewell(&mut self) -> Option<ToShard> {
        Some(ToShard::Detach { member: self.joined.as_ref()?.member, lost: true })
    }
}

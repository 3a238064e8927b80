//! The requests and the mail that concern a connection's subscriptions.

use std::collections::BTreeMap;

use fnv::FnvHashMap;
use mortarmq::protocol::{
    CreditMode, DeliveryRef, ErrorCode, MemberState, NackReason, Op, Reply, Request, Response,
    Subscribed, {self},
};
use mortarmq_shards::mail::{
    Disposition, Joined, Notice, NoticeKind, ToConnection, ToController, ToShard, Verdict, {self},
};
use mortarmq_shards::model::{MemberId, Refusal, Window};

use super::asking::Asked;
use super::credit::{Credit, window};
use super::desk::{Desk, Post};
use super::session::{Barrier, Session};
use super::subscription::Subscription;

/// How many unanswered notices a connection can still answer.
const NOTICES_MAX: usize = 8192;

/// A shorter pause in reading excuses no lease, or a busy consumer's would never cost an attempt.
const UNREAD_MS: u64 = 100;

#[derive(Default)]
pub struct Consuming {
    pub has_joined: bool,
    /// How often the node had become a follower when the oldest subscription was asked for.
    pub demotions: u64,
    members: FnvHashMap<MemberId, u16>,
    last_subscription: u16,
    pub last_borrower: u16,
    /// Mail for a member whose SUB has yet to be answered.
    early: Vec<ToConnection>,
    notices: BTreeMap<u64, (u16, Notice)>,
    last_notice: u64,
    /// Since when the broker has not been reading, and whether the shards have been told.
    unread: Option<(u64, bool)>,
}

impl Consuming {
    /// Whether the broker has stopped reading the connection.
    pub fn is_unread(&self) -> bool {
        self.unread.is_some()
    }

    /// When the shards have to be told of that.
    pub fn unread_due_ms(&self) -> Option<u64> {
        self.unread.filter(|_| !self.members.is_empty()).map(|(since_ms, _)| since_ms + UNREAD_MS)
    }
}

impl Session {
    pub(super) fn joined(&mut self, joined: Joined, stream: bool, window: Window, desk: &mut Desk) {
        let ids = (self.consuming.last_subscription..=u16::MAX).skip(1).chain(1..);
        let id = ids
            .into_iter()
            .find(|id| !self.subscriptions.contains_key(id))
            .expect("subscriptions are capped");
        let Joined { member, membership_epoch, assignment_epoch, .. } = joined;
        self.reply(Reply::Subscribed(Subscribed {
            subscription_id: id,
            member_id: member.0,
            membership_epoch,
            assignment_epoch,
        }));
        self.consuming.last_subscription = id;
        self.consuming.members.insert(member, id);
        self.subscriptions.insert(id, Subscription::new(joined, stream, Credit::new(window)));
        std::mem::take(&mut self.consuming.early)
            .into_iter()
            .for_each(|mail| self.on_member_mail(mail, desk));
    }

    pub(super) fn leave(&mut self, id: u16, lost: bool, desk: &mut Desk) {
        let Some(Subscription { joined: Joined { member, .. }, shards, .. }) =
            self.subscriptions.remove(&id)
        else {
            return;
        };
        self.consuming.members.remove(&member);
        self.consuming.notices.retain(|_, (subscription, _)| *subscription != id);
        desk.post_drafts(self.id, &mut self.answers);
        desk.posts.extend(
            shards.into_iter().map(|shard| Post::Shard(shard, ToShard::Detach { member, lost })),
        );
        desk.posts.push(Post::Admin(ToController::Leave(member)));
    }

    #[inline]
    pub(super) fn consume(&mut self, request: Request<'_>, desk: &mut Desk) {
        let op = request.op();
        let done = match request {
            Request::Ack(ack) => {
                let cumulative = ack.options.cumulative;
                let verdict = match ack.options.earlier {
                    0 if ack.options.progress => Verdict::Progress { cumulative },
                    0 => Verdict::Ack { cumulative },
                    earlier => Verdict::AckSpan(earlier),
                };
                self.settle(op, &ack.delivery, verdict, desk)
            }
            Request::Nack(nack) => {
                let verdict = match nack.reason {
                    _ if nack.options.release => Verdict::Release,
                    NackReason::Retry => Verdict::Retry { delay_ms: nack.options.delay_ms },
                    reason => Verdict::Reject { poison: reason == NackReason::Poison },
                };
                self.settle(op, &nack.delivery, verdict, desk)
            }
            Request::Pull(pull) => self.pull(&pull, desk),
            Request::Heartbeat(heartbeat) => {
                self.subscriptions.contains_key(&heartbeat.member.subscription_id).then(|| {
                    if heartbeat.state == MemberState::Leave {
                        self.leave(heartbeat.member.subscription_id, false, desk);
                    }
                    self.reply(Reply::Empty(op));
                })
            }
            Request::Credit(credit) => self.resize(&credit, desk),
            Request::ControlAck(answer) => return self.control_ack(answer.notice_id, desk),
            _ => unreachable!("{op:?} concerns no subscription"),
        };
        if done.is_none() {
            let message =
                "there is no such subscription, or its topic or group was deleted; subscribe again";
            self.reject(ErrorCode::UNKNOWN_MEMBER, op, message);
        }
    }

    #[inline]
    fn settle(
        &mut self,
        op: Op,
        delivery: &DeliveryRef,
        verdict: Verdict,
        desk: &mut Desk,
    ) -> Option<()> {
        let Joined { member, group, ref route, .. } =
            self.subscriptions.get(&delivery.subscription_id)?.joined;
        match route.shards.get(usize::from(delivery.partition)) {
            _ if delivery.topic_id != route.wire_id => {
                self.refuse(op, Refusal::UnknownDelivery, desk)
            }
            None => self.refuse(op, Refusal::UnknownPartition, desk),
            Some(&shard) => {
                let DeliveryRef { sequence, delivery_id, ownership_epoch, .. } = *delivery;
                let partition = route.topic.partition(delivery.partition);
                let settle = Disposition {
                    member,
                    group,
                    partition,
                    sequence,
                    delivery_id,
                    ownership_epoch,
                    verdict,
                };
                desk.drafts.to(shard).ops.push(mail::Op::Disposition(settle));
                self.answers.expect(shard, op);
            }
        }
        Some(())
    }

    fn resize(&mut self, request: &protocol::Credit, desk: &mut Desk) -> Option<()> {
        let subscription = self.subscriptions.get_mut(&request.subscription_id)?;
        let old = subscription.credit.window();
        let new = match request.mode {
            CreditMode::Set => {
                window(request.count, request.bytes, desk.server.credit_initial_count)
            }
            _ => Window {
                count: old.count.saturating_add(request.count),
                bytes: old.bytes.saturating_add(request.bytes),
            },
        };
        desk.posts.push(Post::Admin(ToController::Resized(subscription.joined.member, new)));
        let result = subscription.credit.resize(new);
        self.reply(Reply::Credit(result));
        Some(())
    }

    fn control_ack(&mut self, notice_id: u64, desk: &mut Desk) {
        let Some((id, Notice { member, kind, partition, ownership_epoch, .. })) =
            self.consuming.notices.remove(&notice_id)
        else {
            return self.reject(
                ErrorCode::STALE_GENERATION,
                Op::ControlAck,
                "no such notice is open; answer each notice at most once",
            );
        };
        if let Some(subscription) =
            self.subscriptions.get(&id).filter(|_| kind == NoticeKind::Revoke)
        {
            let shard = subscription.joined.route.shards[usize::from(partition.number())];
            desk.post_drafts(self.id, &mut self.answers);
            desk.posts
                .push(Post::Shard(shard, ToShard::Yield { member, partition, ownership_epoch }));
        }
        self.reply(Reply::Empty(Op::ControlAck));
    }

    pub(super) fn on_member_mail(&mut self, mail: ToConnection, desk: &mut Desk) {
        let (ToConnection::Ready { member, .. }
        | ToConnection::Delivered { member, .. }
        | ToConnection::Ended { member, .. }
        | ToConnection::Notice(Notice { member, .. })
        | ToConnection::Expelled(member)) = mail
        else {
            return;
        };
        let found = self
            .consuming
            .members
            .get(&member)
            .and_then(|id| Some((*id, self.subscriptions.get_mut(id)?)));
        let Some((id, subscription)) = found else {
            if matches!(self.barrier, Some(Barrier::Asked(Asked::Join { .. }))) {
                self.consuming.early.push(mail);
            }
            return;
        };
        match mail {
            ToConnection::Ready { shard, .. } => subscription.on_ready(shard),
            ToConnection::Delivered { shard, runs, alone, next, .. } => {
                subscription.on_delivered(shard, &runs, alone, next);
                runs.iter()
                    .for_each(|run| subscription.frame(id, run, self.extended, &mut self.output));
            }
            ToConnection::Ended { count, value_bytes, .. } => {
                subscription.credit.end(count, value_bytes, desk.now_ms);
                subscription.unblock();
            }
            ToConnection::Notice(notice) => {
                subscription.unblock();
                self.consuming.last_notice += 1;
                let frame = protocol::Notice {
                    notice_id: self.consuming.last_notice,
                    kind: if notice.kind == NoticeKind::Assign {
                        protocol::NoticeKind::Assign
                    } else {
                        protocol::NoticeKind::Revoke
                    },
                    group_id: subscription.joined.group_wire_id,
                    membership_epoch: notice.membership_epoch,
                    assignment_epoch: notice.assignment_epoch,
                    ownership_epoch: notice.ownership_epoch,
                    topic_id: subscription.joined.route.wire_id,
                    partition: notice.partition.number(),
                    member_id: member.0,
                };
                Response::Notice(frame).encode(&mut self.output);
                self.consuming.notices.insert(frame.notice_id, (id, notice));
                if self.consuming.notices.len() > NOTICES_MAX {
                    self.consuming.notices.pop_first();
                }
            }
            _ => self.leave(id, false, desk),
        }
    }

    /// Tells the shards when the broker stops or resumes reading the members' verdicts.
    pub(super) fn note_reading(&mut self, reading: bool, desk: &mut Desk) {
        let (since_ms, told) = self.consuming.unread.unwrap_or((desk.now_ms, false));
        let tells = !reading && desk.now_ms - since_ms >= UNREAD_MS;
        self.consuming.unread = (!reading).then_some((since_ms, tells));
        if told != tells {
            for Subscription { joined, shards, .. } in self.subscriptions.values() {
                let unread = |shard: &_| {
                    Post::Shard(
                        *shard,
                        ToShard::Unread { member: joined.member, stopped: !reading },
                    )
                };
                desk.posts.extend(shards.iter().map(unread));
            }
        }
    }
}

//! One subscription: grants its credit to the shards that have messages, and encodes what they
//! deliver as MSG frames.
//!
//! A shard says that it is ready, is granted credit, and answers at once with deliveries. Only one
//! credit grant is out at a time, so the window cannot be overspent.

use std::collections::{BTreeMap, VecDeque};

use fnv::FnvHashMap;
use mortarmq::protocol::{
    self, Ack, CreditMode, CreditWindow, DeliveryRef, Headers, Msg, MsgOptions, Nack, NackReason,
    Response,
};
use mortarmq_shards::catalog::Joined;
use mortarmq_shards::messages::{ToController, ToShard};
use mortarmq_shards::model::{ConnectionId, Origin, PartitionId, RequestError, ShardId};
use mortarmq_shards::partition::deliver::{
    CreditGrant, Next, Notice, NoticeKind, Resume, Run, Window,
};
use mortarmq_shards::partition::publish::{AckKind, Disposition};

use super::credit::{WindowCredit, window};
use super::notices::Notices;
use crate::listener::session::{Account, Context, Outbox};

/// The usual size of a credit grant. A larger value is delivered only after its shard has announced
/// it. This is several socket reads' worth, so that a consumer outruns its producers and is served
/// from the cache.
pub const CREDIT_GRANT_BYTES: u64 = 1 << 20;
/// The size of a credit grant while the memory budget is spent.
const SMALL_CREDIT_GRANT_BYTES: u64 = 16 << 10;
/// The free credit is split among the ready shards, but into credit grants of at least this many
/// messages.
const CREDIT_GRANT_MIN_COUNT: u32 = 8;

#[derive(Clone, Copy, Debug, Default)]
pub struct Requested {
    /// The first window. CREDIT can change it.
    pub window: Window,
    /// Messages are pushed, with no PULL.
    pub stream: bool,
    /// MSG frames carry headers and timestamps.
    pub extended: bool,
}

#[derive(Debug, Default)]
pub struct Subscription {
    connection: ConnectionId,
    id: u16,
    pub joined: Joined,
    /// The shards that have partitions of the topic.
    pub shards: Vec<ShardId>,
    pub requested: Requested,
    pub credit: WindowCredit,
    /// The shards that have messages, in the order in which they get credit grants.
    ready: VecDeque<ShardId>,
    /// The ready shards that wait to hear whether this member can grant credit now.
    calling: Vec<ShardId>,
    /// What the first ready shard needs before it can deliver.
    blocked: Option<Next>,
    /// The shards that are reading messages from disk.
    loading: Vec<ShardId>,
    /// The memory that is set aside for the outstanding credit grant, if there is one.
    pub granted_bytes: Option<usize>,
    /// A message that may crash its consumer is in flight, so nothing else is delivered.
    alone: bool,
    /// Set while a PULL is held.
    pub demand: Option<Demand>,
    /// The messages and bytes that each shard has in flight, for when its leader is lost.
    out: FnvHashMap<ShardId, (u32, u64)>,
    /// For a shard whose leader was lost, the leader epoch up to which its deliveries are void.
    void_epochs: FnvHashMap<ShardId, u64>,
    /// The partitions that it owns, each with the notice that assigned it.
    owned: BTreeMap<PartitionId, Notice>,
}

/// How much may still be delivered.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    count: u32,
    value_bytes: u64,
    /// Whether the PULL has been given any message.
    served: bool,
}

/// Whether a credit grant is out, or why not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GrantState {
    Granted,
    NoMessages,
    NoCredit,
    NoDemand,
    NoMemory,
}

#[derive(Clone, Copy, Debug)]
pub struct PullState {
    pub granting: GrantState,
    /// Whether it has been given any message.
    pub served: bool,
    /// Whether a shard is reading messages from disk for it.
    pub loading: bool,
}

impl Subscription {
    pub fn new(connection: ConnectionId, id: u16, joined: Joined, requested: Requested) -> Self {
        Self {
            connection,
            id,
            shards: joined.route.distinct_shards(),
            joined,
            requested,
            credit: WindowCredit::new(requested.window),
            ..Self::default()
        }
    }

    /// Starts serving a PULL. A limit of 0 means none.
    pub fn begin_pull(&mut self, max_msgs: u16, max_bytes: u32) {
        assert!(self.demand.is_none(), "nothing is parsed while a PULL is held");
        let limit = |limit: u32| if limit == 0 { u32::MAX } else { limit };
        let (count, value_bytes) = (limit(max_msgs.into()), limit(max_bytes).into());
        self.demand = Some(Demand { count, value_bytes, served: false });
        // Try every shard, since a shard's `Ready` may still be on its way.
        (0..self.shards.len()).for_each(|at| self.handle_ready(self.shards[at]));
    }

    pub fn pull_state(&self, granting: GrantState) -> Option<PullState> {
        let loading = !self.loading.is_empty();
        self.demand.map(|demand| PullState { granting, served: demand.served, loading })
    }

    /// Grants credit to the first ready shard, if there is credit, demand and memory.
    pub fn grant_credit(&mut self, account: &mut Account, context: &mut Context) -> GrantState {
        assert!(self.granted_bytes.is_none(), "two grants could spend the same credit");
        self.credit.return_if_due(context.now_ms);
        if context.health.is_stopping {
            return GrantState::NoDemand;
        }
        let idle = self.credit.is_idle();
        if (idle && (self.alone || self.blocked.is_some())) || self.demand.is_some() {
            self.credit.return_now();
        }
        self.alone &= !idle;
        let (count, bytes) = self.credit.free();
        let wanted = match self.blocked {
            Some(Next::Wants(wanted)) => wanted.into(),
            _ => 0,
        };
        // With nothing in flight any message may go, even one that is larger than the window.
        let covered = idle || (self.blocked != Some(Next::Alone) && wanted <= bytes);
        if self.alone || count == 0 || bytes == 0 || !covered {
            return GrantState::NoCredit;
        }
        let whole_window = Demand { count, value_bytes: bytes, served: false };
        let is_unmet = |demand: &Demand| {
            demand.count > 0 && !(demand.served && demand.value_bytes < wanted.max(1))
        };
        let demand = self.demand.or(self.requested.stream.then_some(whole_window));
        let Some(demand) = demand.filter(is_unmet) else { return GrantState::NoDemand };
        let Some(&shard) = self.ready.front() else { return GrantState::NoMessages };
        let usual =
            if context.budget.has_room() { CREDIT_GRANT_BYTES } else { SMALL_CREDIT_GRANT_BYTES };
        if wanted > usual && !context.budget.grant(account) {
            return GrantState::NoMemory;
        }
        let most = wanted.max(usual);
        let value_bytes = bytes.min(demand.value_bytes).min(most);
        let share = count.div_ceil(self.ready.len() as u32).max(CREDIT_GRANT_MIN_COUNT);
        let credit_grant = CreditGrant {
            connection: self.connection,
            member: self.joined.member,
            count: share.min(count).min(demand.count),
            value_bytes,
            first_bytes: if demand.served { value_bytes } else { bytes.min(most) },
            idle: idle && !demand.served && self.blocked.is_some(),
            stored_bytes: usual,
        };
        self.ready.pop_front();
        self.calling.retain(|calling| *calling != shard);
        (self.granted_bytes, self.blocked) = (Some(most as usize), None);
        context.outbox.tell_shard(shard, ToShard::GrantCredit(credit_grant));
        GrantState::Granted
    }

    /// A shard has messages for this member.
    pub fn handle_ready(&mut self, shard: ShardId) {
        self.loading.retain(|loading| *loading != shard);
        if !self.ready.contains(&shard) {
            self.ready.push_back(shard);
        }
    }

    /// A shard of a shared group has messages for whichever member can take them.
    pub fn handle_called(&mut self, shard: ShardId) {
        self.handle_ready(shard);
        self.calling.push(shard);
    }

    /// Tells the shards that called, and got no credit grant, to try another member.
    #[inline]
    pub fn pass(&mut self, outbox: &mut Outbox) {
        for shard in self.calling.drain(..) {
            outbox.tell_shard(shard, ToShard::Pass(self.joined.member));
        }
    }

    /// Ends the credit grant: spends credit on its deliveries, and appends their MSG frames to
    /// `output`.
    pub fn handle_delivered(
        &mut self,
        shard: ShardId,
        runs: &[Run],
        alone: bool,
        next: Next,
        output: &mut Vec<u8>,
    ) {
        debug_assert!(self.granted_bytes.is_some(), "a shard delivers only against a credit grant");
        (self.granted_bytes, self.alone) = (None, self.alone || alone);
        for run in runs {
            self.credit.spend(run.count, run.value_bytes);
            let out = self.out.entry(shard).or_default();
            *out = (out.0 + run.count, out.1 + run.value_bytes);
            if let Some(demand) = &mut self.demand {
                let value_bytes = demand.value_bytes.saturating_sub(run.value_bytes);
                *demand = Demand { count: demand.count - run.count, value_bytes, served: true };
            }
            self.encode_run(run, output);
        }
        self.loading.retain(|loading| *loading != shard);
        match next {
            Next::Idle => {}
            Next::Loading => self.loading.push(shard),
            Next::More => self.handle_ready(shard),
            // It has just delivered, so the other shards go first. Its next credit grant will tell
            // us again what it needs.
            Next::Wants(_) | Next::Alone if !runs.is_empty() && !self.ready.is_empty() => {
                self.handle_ready(shard)
            }
            // It stays first in line, or small messages elsewhere could starve it of credit.
            Next::Wants(_) | Next::Alone => {
                self.ready.retain(|ready| *ready != shard);
                self.ready.push_front(shard);
                self.blocked = Some(next);
            }
        }
    }

    /// Deliveries have ended, so their credit can be returned.
    pub fn handle_ended(&mut self, shard: ShardId, count: u32, value_bytes: u64, now_ms: u64) {
        let out = self.out.entry(shard).or_default();
        *out = (out.0 - count, out.1 - value_bytes);
        self.credit.end(count, value_bytes, now_ms);
        // The blocked shard's next message may now be a retry, which needs something else.
        self.blocked = None;
    }

    /// A shard's leader is gone, with its deliveries. Returns the notices that it can no longer
    /// send.
    pub fn handle_lost(&mut self, shard: ShardId, leader_epoch: u64, now_ms: u64) -> Vec<Notice> {
        self.set_in_flight(shard, 0, 0, now_ms);
        self.loading.retain(|loading| *loading != shard);
        let void_epoch = self.void_epochs.entry(shard).or_default();
        *void_epoch = leader_epoch.max(*void_epoch);
        let void = self.owned_on(shard).filter(|notice| notice.leader_epoch() <= leader_epoch);
        void.map(Notice::revoked).collect()
    }

    /// A shard has a new leader, which is asked to go on with what the member has.
    pub fn handle_reached(&mut self, shard: ShardId, leader_epoch: u64, outbox: &mut Outbox) {
        let resume = Resume {
            connection: self.connection,
            member: self.joined.member,
            group: self.joined.group,
            leader_epoch,
            void_epoch: self.void_epochs.get(&shard).copied().unwrap_or(0),
            claims: self.owned_on(shard).collect(),
        };
        outbox.tell_shard(shard, ToShard::Resume(resume.into()));
        self.handle_ready(shard);
    }

    /// Takes a new leader's word for what is in flight from its shard.
    pub fn set_in_flight(&mut self, shard: ShardId, count: u32, value_bytes: u64, now_ms: u64) {
        let before = self.out.insert(shard, (count, value_bytes)).unwrap_or_default();
        self.credit.spend(count, value_bytes);
        self.credit.end(before.0, before.1, now_ms);
        self.blocked = None;
    }

    /// Whether it has a partition by this very notice.
    pub fn owns(&self, notice: &Notice) -> bool {
        self.owned.get(&notice.partition) == Some(notice)
    }

    fn owned_on(&self, shard: ShardId) -> impl Iterator<Item = Notice> {
        let shard_of =
            |notice: &Notice| self.joined.route.shards[usize::from(notice.partition.number())];
        self.owned.values().copied().filter(move |notice| shard_of(notice) == shard)
    }

    /// Whether it has nothing to do until a shard or its client says more.
    pub fn is_resting(&self) -> bool {
        self.ready.is_empty()
            && self.granted_bytes.is_none()
            && self.demand.is_none()
            && self.credit.due_ms().is_none()
    }

    /// Whether it has nothing in flight, and nothing on its way.
    pub fn is_idle(&self) -> bool {
        self.credit.is_idle() && self.granted_bytes.is_none()
    }

    /// Records that a partition is assigned or revoked, and appends the NOTICE frame to `output`.
    pub fn handle_notice(&mut self, notice: Notice, notices: &mut Notices, output: &mut Vec<u8>) {
        // The previous leader may never have sent the revocation that must precede an assignment.
        if let (NoticeKind::Assign, Some(owned)) = (notice.kind, self.owned.get(&notice.partition))
        {
            self.handle_notice(owned.revoked(), notices, output);
        }
        // The message that blocked a shard may be in the partition that is going.
        self.blocked = None;
        let kind = if notice.kind == NoticeKind::Assign {
            self.owned.insert(notice.partition, notice);
            protocol::NoticeKind::Assign
        } else {
            self.owned.remove(&notice.partition);
            protocol::NoticeKind::Revoke
        };
        Response::Notice(protocol::Notice {
            notice_id: notices.open(self.id, notice),
            kind,
            group_id: self.joined.group_wire_id,
            membership_epoch: notice.membership_epoch,
            assignment_epoch: notice.assignment_epoch,
            ownership_epoch: notice.ownership_epoch,
            topic_id: self.joined.route.wire_id,
            partition: notice.partition.number(),
            member_id: notice.member.0,
        })
        .encode(output);
    }

    /// If the notice revokes a partition, the request that returns its deliveries to its shard.
    pub fn give_back(&self, notice: &Notice) -> Option<(ShardId, ToShard)> {
        let &Notice { member, kind, partition, ownership_epoch, .. } = notice;
        (kind == NoticeKind::Revoke).then(|| {
            let shard = self.joined.route.shards[usize::from(partition.number())];
            (shard, ToShard::Yield { member, partition, ownership_epoch })
        })
    }

    /// Adds an ACK or NACK to a shard's batch, and returns that shard.
    #[inline]
    pub fn settle(
        &self,
        delivery: &DeliveryRef,
        ack_kind: AckKind,
        detail: Option<&[u8]>,
        outbox: &mut Outbox,
    ) -> Result<ShardId, RequestError> {
        let Joined { member, group, ref route, .. } = self.joined;
        let DeliveryRef { topic_id, partition, sequence, delivery_id, ownership_epoch, .. } =
            *delivery;
        if topic_id != route.wire_id {
            return Err(RequestError::UnknownDelivery);
        }
        let shard =
            *route.shards.get(usize::from(partition)).ok_or(RequestError::UnknownPartition)?;
        let partition = route.topic.partition(partition);
        let disposition = Disposition {
            member,
            group,
            partition,
            sequence,
            delivery_id,
            ownership_epoch,
            ack_kind,
        };
        outbox.settle(shard, disposition, detail);
        Ok(shard)
    }

    /// Handles CREDIT, and returns its result.
    pub fn resize(&mut self, request: &protocol::Credit, context: &mut Context) -> CreditWindow {
        let old = self.credit.window;
        let new = match request.mode {
            CreditMode::Set => {
                window(request.count, request.bytes, context.shared.credit_initial_count)
            }
            _ => Window {
                count: old.count.saturating_add(request.count),
                bytes: old.bytes.saturating_add(request.bytes),
            },
        };
        context.outbox.tell_controller(ToController::Resized(self.joined.member, new));
        self.credit.resize(new)
    }

    /// Tells the shards that the broker has paused or resumed reading this member's acks and nacks.
    pub fn report_reading(&self, reading: bool, outbox: &mut Outbox) {
        for &shard in &self.shards {
            outbox.tell_shard(
                shard,
                ToShard::Unread { member: self.joined.member, stopped: !reading },
            );
        }
    }

    pub fn leave(self, lost: bool, outbox: &mut Outbox) {
        for &shard in &self.shards {
            outbox.tell_shard(shard, ToShard::Detach { member: self.joined.member, lost });
        }
        outbox.tell_controller(ToController::Leave(self.joined.member));
    }

    fn encode_run(&self, run: &Run, output: &mut Vec<u8>) {
        output.reserve(run.value_bytes as usize + 70 * run.count as usize);
        let appended_us = self.requested.extended.then_some(run.batch.header.appended_us);
        let timestamp = MsgOptions::NONE.appended_unix_us(appended_us);
        for (delivery_id, message) in (run.first_delivery_id..).zip(run.messages()) {
            let content = message.content;
            let options = match self.requested.extended && !content.headers.is_empty() {
                true => timestamp.headers(Headers::parse(content.headers).unwrap_or_default()),
                false => timestamp,
            };
            let delivery = DeliveryRef {
                subscription_id: self.id,
                topic_id: self.joined.route.wire_id,
                partition: run.partition.number(),
                sequence: message.sequence,
                delivery_id,
                ownership_epoch: run.ownership_epoch,
            };
            let Origin { producer: producer_id, seq: producer_seq } = message.origin.shown();
            let (key, value) = (content.key, content.value);
            Msg { delivery, attempt: run.attempt, producer_id, producer_seq, key, value, options }
                .encode(output);
        }
    }
}

#[inline]
pub fn of_ack(&Ack { options, .. }: &Ack) -> AckKind {
    match options.earlier {
        0 if options.progress => AckKind::Progress { cumulative: options.cumulative },
        0 => AckKind::Ack { cumulative: options.cumulative },
        earlier => AckKind::AckSpan(earlier),
    }
}

pub fn of_nack(nack: &Nack) -> AckKind {
    match nack.reason {
        _ if nack.options.release => AckKind::Release,
        NackReason::Retry => AckKind::Retry { delay_ms: nack.options.delay_ms },
        reason => AckKind::Reject { poison: reason == NackReason::Poison },
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::listener::native::fixtures::{ID, context, joined};
    use crate::listener::session::Outbound;

    /// A subscription with a window of 100 messages and 1000 bytes, and both shards ready.
    fn ready(stream: bool) -> Subscription {
        let options =
            Requested { window: Window { count: 100, bytes: 1000 }, stream, extended: true };
        let mut subscription = Subscription::new(ID, 1, joined(), options);
        [0, 1].into_iter().for_each(|shard| subscription.handle_ready(ShardId(shard)));
        subscription
    }

    fn grant_credit(subscription: &mut Subscription) -> Result<(u16, CreditGrant), GrantState> {
        let mut context = context();
        let state = subscription.grant_credit(&mut Account::new(ID), &mut context);
        match context.outbox.drain().next() {
            Some(Outbound::Shard(shard, ToShard::GrantCredit(credit_grant))) => {
                Ok((shard.0, credit_grant))
            }
            _ => Err(state),
        }
    }

    fn deliver_nothing(subscription: &mut Subscription, shard: u16, next: Next) {
        subscription.handle_delivered(ShardId(shard), &[], false, next, &mut Vec::new());
    }

    #[test]
    fn ready_shards_take_turns_and_share_the_window() {
        let subscription = &mut ready(true);
        for (expected, next) in
            [((0, 50), Next::More), ((1, 50), Next::Idle), ((0, 100), Next::Idle)]
        {
            let (shard, credit_grant) = grant_credit(subscription).unwrap();
            assert_eq!((shard, credit_grant.count), expected);
            deliver_nothing(subscription, shard, next);
        }
        assert_eq!(grant_credit(subscription).err(), Some(GrantState::NoMessages));
    }

    #[test]
    fn without_stream_only_a_pull_grants_credit_and_within_its_limits() {
        let subscription = &mut ready(false);
        assert_eq!(grant_credit(subscription).err(), Some(GrantState::NoDemand));
        subscription.begin_pull(3, 10);
        let (_, credit_grant) = grant_credit(subscription).unwrap();
        assert_eq!(
            (credit_grant.count, credit_grant.value_bytes, credit_grant.first_bytes),
            (3, 10, 1000)
        );
    }

    #[test]
    fn a_value_over_the_window_goes_once_nothing_is_in_flight() {
        let subscription = &mut ready(true);
        subscription.credit.spend(1, 10);
        subscription.out.insert(ShardId(0), (1, 10));
        grant_credit(subscription).unwrap();
        deliver_nothing(subscription, 0, Next::Wants(5000));
        assert_eq!(grant_credit(subscription).err(), Some(GrantState::NoCredit));

        subscription.handle_ended(ShardId(0), 1, 10, 0);
        grant_credit(subscription).unwrap();
        deliver_nothing(subscription, 0, Next::Wants(5000));
        assert!(matches!(grant_credit(subscription), Ok((0, CreditGrant { idle: true, .. }))));
    }
}

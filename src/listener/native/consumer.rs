//! The subscriptions of one connection. It routes requests and the shards' messages to the right
//! one, and shares the connection's output fairly among them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Included, Unbounded};

use fnv::FnvHashMap;
use mortarmq::protocol::{self, ErrorCode, Op, Pull, Reply, Subscribe, Subscribed, validate_group};
use mortarmq_shards::catalog::{AdminAnswer, AdminRequest};
use mortarmq_shards::messages::{ToConnection, ToController};
use mortarmq_shards::model::{ConnectionId, MemberId, RequestError};
use mortarmq_shards::partition::deliver::{Notice, Start};

use super::credit::{WindowCredit, window};
use super::notices::Notices;
use super::pull::HeldPull;
use super::read_pause::ReadPause;
use super::replies::Replies;
use super::subscription::{CREDIT_GRANT_BYTES, GrantState, PullState, Requested, Subscription};
use crate::auth::{Grant, Token};
use crate::commands::Rejected;
use crate::listener::session::{Account, Context, Outbox};

const SUBSCRIPTIONS_MAX: usize = 4096;

#[derive(Default)]
pub struct SessionConsumer {
    /// Whether the client accepts headers and timestamps in MSG.
    pub is_extended: bool,
    subscriptions: BTreeMap<u16, Subscription>,
    /// Those that may have something to do. No turn of the connection looks at the others.
    active: BTreeSet<u16>,
    /// The id of each member's subscription.
    members: FnvHashMap<MemberId, u16>,
    last_id: u16,
    /// The subscription that last granted credit.
    last_granter: u16,
    joining: Option<Joining>,
    /// Whether the controller has ever been sent a SUB of this connection.
    pub has_subscribed: bool,
    /// Whether it subscribed when the node was stopping already.
    came_late: bool,
    notices: Notices,
    pub read_pause: ReadPause,
    /// A leader has forgotten one of its members.
    is_forgotten: bool,
}

/// A SUB that the controller has not answered yet.
struct Joining {
    options: Requested,
    /// Messages from shards for the new member, which can overtake the controller's answer.
    early_messages: Vec<ToConnection>,
}

impl SessionConsumer {
    /// Checks a SUB, and returns the request that the controller must be sent.
    pub fn begin_join(
        &mut self,
        subscribe: &Subscribe<'_>,
        token: &Token,
        address: &str,
        context: &mut Context,
    ) -> Result<AdminRequest, Rejected> {
        assert!(self.joining.is_none(), "nothing is parsed while a SUB waits");
        let route = &context.destinations.get(subscribe.topic_id, context.now_ms)?.route;
        let group = validate_group(subscribe.group).map_err(|error| {
            Rejected::invalid(ErrorCode::INVALID_TOPIC, format!("group: {error}"))
        })?;
        token.check(Grant::Consume, &route.name)?;
        if self.subscriptions.len() >= SUBSCRIPTIONS_MAX {
            let message = "a connection holds at most 4096 subscriptions; open another";
            return Err(Rejected::invalid(ErrorCode::QUOTA_EXCEEDED, message));
        }
        self.has_subscribed = true;
        self.came_late |= context.health.is_stopping;
        let default_count = context.shared.credit_initial_count;
        let window = window(subscribe.credit_count, subscribe.credit_bytes, default_count);
        let options =
            Requested { window, stream: subscribe.options.stream, extended: self.is_extended };
        self.joining = Some(Joining { options, early_messages: Vec::new() });
        let is_latest = subscribe.start == protocol::Start::Latest;
        Ok(AdminRequest::Join {
            group: group.to_owned(),
            topic: subscribe.topic_id,
            start: if is_latest { Start::Latest } else { Start::Earliest },
            address: address.to_owned(),
            window,
            shared: subscribe.options.shared,
        })
    }

    /// Takes the controller's answer to a SUB, and replies.
    pub fn finish_join(
        &mut self,
        answer: Result<AdminAnswer, RequestError>,
        replies: &mut Replies,
        context: &mut Context,
    ) {
        let Joining { options, early_messages } = self.joining.take().expect("a SUB is waiting");
        let joined = match answer {
            Ok(AdminAnswer::Joined(joined)) => joined,
            Ok(other) => unreachable!("{other:?} does not answer a join"),
            Err(error) => return replies.reject(Op::Subscribe, error.into()),
        };
        // Ids are reused as late as possible, so that a stale ACK finds no subscription.
        let mut ids = (self.last_id..=u16::MAX).skip(1).chain(1..);
        let id = ids.find(|id| !self.subscriptions.contains_key(id)).expect("most ids are free");
        replies.ok(Reply::Subscribed(Subscribed {
            subscription_id: id,
            member_id: joined.member.0,
            membership_epoch: joined.membership_epoch,
            assignment_epoch: joined.assignment_epoch,
        }));
        self.last_id = id;
        self.members.insert(joined.member, id);
        self.subscriptions.insert(id, Subscription::new(replies.connection, id, joined, options));
        debug_assert_eq!(self.members.len(), self.subscriptions.len(), "a member joins once");
        for message in early_messages {
            self.handle_message(message, replies, context);
        }
    }

    /// Returns the PULL if it has to wait. The caller then replies to it later.
    pub fn pull(
        &mut self,
        pull: &Pull<'_>,
        context: &Context,
    ) -> Result<Option<HeldPull>, Rejected> {
        let subscription_id = pull.member.subscription_id;
        let subscription = self.wake(subscription_id)?;
        if subscription.requested.stream {
            return Ok(None);
        }
        subscription.begin_pull(pull.max_msgs, pull.max_bytes);
        let wait_ms = context.shared.poll_max_wait_ms.min(pull.wait_ms.into());
        Ok(Some(HeldPull { subscription_id, since_ms: context.now_ms, wait_ms }))
    }

    /// Handles a message that is addressed to a member. One for a member that has left is dropped.
    pub fn handle_message(
        &mut self,
        message: ToConnection,
        replies: &mut Replies,
        context: &mut Context,
    ) {
        let (ToConnection::Ready { member, .. }
        | ToConnection::Called { member, .. }
        | ToConnection::Delivered { member, .. }
        | ToConnection::Ended { member, .. }
        | ToConnection::Resumed { member, .. }
        | ToConnection::Notice(Notice { member, .. })
        | ToConnection::Expelled(member)) = message
        else {
            return self.handle_news(message, replies, context);
        };
        let Some(&id) = self.members.get(&member) else {
            if let Some(joining) = &mut self.joining {
                joining.early_messages.push(message);
            }
            return;
        };
        let subscription = self.subscriptions.get_mut(&id).expect("a member has a subscription");
        self.active.insert(id);
        match message {
            ToConnection::Ready { shard, .. } => subscription.handle_ready(shard),
            ToConnection::Called { shard, .. } => subscription.handle_called(shard),
            ToConnection::Delivered { shard, runs, alone, next, .. } => {
                subscription.handle_delivered(shard, &runs, alone, next, replies.output.end());
            }
            ToConnection::Ended { shard, count, value_bytes, .. } => {
                subscription.handle_ended(shard, count, value_bytes, context.now_ms);
            }
            ToConnection::Notice(notice) => {
                subscription.handle_notice(notice, &mut self.notices, replies.output.end());
            }
            ToConnection::Resumed { shard, count, value_bytes, void, .. } => {
                subscription.set_in_flight(shard, count, value_bytes, context.now_ms);
                for notice in void {
                    if subscription.owns(&notice) {
                        subscription.handle_notice(
                            notice.revoked(),
                            &mut self.notices,
                            replies.output.end(),
                        );
                    }
                }
            }
            // Expelled: the topic or the group was deleted, or the group was handed over.
            _ => self.leave(id, false, replies, &mut context.outbox),
        }
    }

    /// Handles the RPC client's news of a leader, which concerns every subscription that it serves.
    fn handle_news(&mut self, message: ToConnection, replies: &mut Replies, context: &mut Context) {
        self.active.extend(self.subscriptions.keys());
        for subscription in self.subscriptions.values_mut() {
            match message {
                ToConnection::Lost(shard, leader_epoch) => {
                    for notice in subscription.handle_lost(shard, leader_epoch, context.now_ms) {
                        subscription.handle_notice(notice, &mut self.notices, replies.output.end());
                    }
                }
                ToConnection::Reached(shard, leader_epoch)
                    if subscription.shards.contains(&shard) =>
                {
                    subscription.handle_reached(shard, leader_epoch, &mut context.outbox)
                }
                ToConnection::Forgotten(shard) => {
                    self.is_forgotten |=
                        shard.is_none_or(|shard| subscription.shards.contains(&shard))
                }
                _ => {}
            }
        }
        // A member that is still joining has granted no credit, but may have missed that a shard is
        // ready.
        let Some(Joining { early_messages, .. }) = &mut self.joining else { return };
        match message {
            ToConnection::Reached(..) => early_messages.push(message),
            ToConnection::Forgotten(Some(shard)) => {
                let leader_epoch = context.map.lead(shard).map_or(0, |lead| lead.leader_epoch);
                early_messages.push(ToConnection::Reached(shard, leader_epoch));
            }
            _ => {}
        }
    }

    /// Grants credit to the shards, as long as the client keeps up with its output. Returns the
    /// state of the subscription that has a PULL, if any.
    pub fn grant_credit(
        &mut self,
        unsent_bytes: usize,
        account: &mut Account,
        context: &mut Context,
    ) -> Option<PullState> {
        // With the budget spent, a credit grant goes out only when nothing else is on its way.
        let limit = if context.budget.has_room() { 2 * CREDIT_GRANT_BYTES as usize } else { 1 };
        let (mut promised, mut pull) = (self.granted_bytes() + unsent_bytes, None);
        // Starting after the last one that granted keeps a subscription from starving the others.
        let last = self.last_granter;
        for ids in [(Excluded(last), Unbounded), (Unbounded, Included(last))] {
            for &id in self.active.range(ids) {
                let subscription = self.subscriptions.get_mut(&id).expect("it has not left");
                let mut state = GrantState::Granted;
                if promised < limit && subscription.granted_bytes.is_none() {
                    state = subscription.grant_credit(account, context);
                    if let Some(bytes) = subscription.granted_bytes {
                        (promised, self.last_granter) = (promised + bytes, id);
                    }
                }
                subscription.pass(&mut context.outbox);
                pull = pull.or(subscription.pull_state(state));
            }
        }
        self.active.retain(|id| !self.subscriptions[id].is_resting());
        pull
    }

    pub fn end_pull(&mut self, pull: &HeldPull) {
        if let Some(subscription) = self.subscriptions.get_mut(&pull.subscription_id) {
            subscription.demand = None;
        }
    }

    /// Records whether the broker is reading the connection, and tells the shards of a long pause.
    pub fn set_reading(&mut self, reading: bool, context: &mut Context) {
        if self.read_pause.update(reading, context.now_ms) {
            for subscription in self.subscriptions.values() {
                subscription.report_reading(reading, &mut context.outbox);
            }
        }
    }

    /// The memory that is set aside for what the outstanding credit grants may bring.
    pub fn granted_bytes(&self) -> usize {
        self.each_active().filter_map(|subscription| subscription.granted_bytes).sum()
    }

    fn each_active(&self) -> impl Iterator<Item = &Subscription> {
        self.active.iter().map(|id| &self.subscriptions[id])
    }

    /// The times at which a read pause must be reported, or credit returned.
    pub fn deadlines(&self) -> impl Iterator<Item = u64> {
        let pause = self.read_pause.due_ms().filter(|_| !self.subscriptions.is_empty());
        let credits = self.each_active().map(|subscription| &subscription.credit);
        credits.filter_map(WindowCredit::due_ms).chain(pause)
    }

    /// Whether its subscriptions have ended with a change of leader, so that the client must make
    /// them again.
    pub fn is_forgotten(&self) -> bool {
        self.is_forgotten && !self.subscriptions.is_empty()
    }

    /// Whether no subscription has anything in flight.
    pub fn is_idle(&self) -> bool {
        self.subscriptions.values().all(Subscription::is_idle)
    }

    /// Whether to send the client to another node, before this stopping one has to. One that has
    /// come back would only do so again.
    pub fn may_move(&self) -> bool {
        !self.subscriptions.is_empty() && !self.came_late && self.is_idle()
    }

    /// Ends every subscription. With `lost`, their deliveries in flight each spend an attempt.
    pub fn leave_all(&mut self, lost: bool, replies: &mut Replies, outbox: &mut Outbox) {
        while let Some(&id) = self.subscriptions.keys().next() {
            self.leave(id, lost, replies, outbox);
        }
    }

    /// Tells the controller that the connection is gone, which also cancels an unanswered SUB.
    pub fn end(&self, connection: ConnectionId, outbox: &mut Outbox) {
        assert!(self.subscriptions.is_empty(), "the shards would keep these members attached");
        if self.has_subscribed {
            outbox.tell_controller(ToController::Closed(connection));
        }
    }

    #[inline]
    pub fn get(&self, id: u16) -> Result<&Subscription, Rejected> {
        let message = "there is no such subscription, or its group was deleted or handed over; subscribe again";
        let unknown = || Rejected::invalid(ErrorCode::UNKNOWN_MEMBER, message);
        self.subscriptions.get(&id).ok_or_else(unknown)
    }

    /// A subscription that is about to be changed.
    pub fn wake(&mut self, id: u16) -> Result<&mut Subscription, Rejected> {
        self.get(id)?;
        self.active.insert(id);
        Ok(self.subscriptions.get_mut(&id).expect("it has just been found"))
    }

    pub fn control_ack(
        &mut self,
        notice_id: u64,
        replies: &mut Replies,
        outbox: &mut Outbox,
    ) -> Result<(), Rejected> {
        let message = "no such notice is open; answer each notice at most once";
        let stale = || Rejected::invalid(ErrorCode::STALE_GENERATION, message);
        let (id, notice) = self.notices.answer(notice_id).ok_or_else(stale)?;
        if let Some((shard, message)) = self.get(id)?.give_back(&notice) {
            // Earlier ACKs must reach the shard first, or their messages would be delivered again.
            replies.seal_batches(outbox);
            outbox.tell_shard(shard, message);
        }
        Ok(())
    }

    pub fn leave(&mut self, id: u16, lost: bool, replies: &mut Replies, outbox: &mut Outbox) {
        let subscription = self.subscriptions.remove(&id).expect("the caller checked the id");
        self.active.remove(&id);
        self.members.remove(&subscription.joined.member);
        self.notices.forget_subscription(id);
        // Earlier ACKs must reach the shards while the member is still attached.
        replies.seal_batches(outbox);
        subscription.leave(lost, outbox);
    }
}

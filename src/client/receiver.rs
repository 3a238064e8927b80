//! A consumer's task: fills its buffer, sends its ACKs and NACKs, and keeps its subscription alive.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::acks::{AckAction, fold};
use super::connection::{Connection, json_of, responses};
use super::consumer::Consumer;
use super::consumer_state::{ConsumerShared, Received, State};
use super::dialer::{Dialer, LEADER_GET};
use super::error::Error;
use super::options::ConsumerOptions;
use super::retry::Retry;
use super::topic::reach;
use super::watchdog::{Watchdog, watched_call};
use crate::protocol::{
    Credit, CreditMode, DeliveryRef, ErrorCode, Heartbeat, MemberState, NoticeKind, Op, Reply,
    Request, Response, Subscribe, SubscribeOptions, Subscribed,
};

/// How often it checks that the node, the subscription and the lease are as they were.
const CHECK: Duration = Duration::from_millis(500);
/// How often it asks a node that knew of no leader, as any does for a moment in an election.
const RECHECK: Duration = Duration::from_millis(50);
/// A sound node can hold a request for a moment in a failover, and leaving it would cost attempts.
const FAILOVER_GRACE: Duration = Duration::from_secs(5);
const RULES_EVERY_CHECKS: u32 = 10;
/// How long it waits to leave a node that has been replaced.
const LEAVE_WAIT: Duration = Duration::from_millis(50);

struct Receiver {
    shared: Arc<ConsumerShared>,
    dialer: Arc<Dialer>,
    topic: String,
    group: String,
    options: ConsumerOptions,
    topic_id: Option<u16>,
    generation: u32,
}

/// The request that an expected answer belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Awaited {
    /// A request whose answer confirms this many ACKs or NACKs.
    Acks(u64),
    Resize,
    /// A heartbeat that was sent at this time.
    Heartbeat(Instant),
    Leader,
    Rules,
    Leave,
}

/// One subscription on one connection.
struct GroupSession {
    connection: Connection,
    member: Subscribed,
    since: Instant,
    awaited: VecDeque<Awaited>,
    /// How many ACKs and NACKs the awaited answers will confirm.
    acks_in_flight: u64,
    lease: Option<Duration>,
    renewed: Instant,
    checks: u32,
    left: bool,
    /// Why each delivery failed whose NACK is being sent.
    details: HashMap<DeliveryRef, String>,
}

impl GroupSession {
    fn send(&mut self, request: Request<'_>, awaited: Awaited) {
        request.encode(&mut self.connection.output);
        self.awaited.push_back(awaited);
    }

    fn send_acks(&mut self, acks: impl IntoIterator<Item = (DeliveryRef, AckAction)>) {
        fold(acks, |request, count| {
            if let Request::Nack(nack) = request
                && let Some(text) = self.details.remove(&nack.delivery)
            {
                Request::NackWithDetail(nack, text.as_bytes()).encode(&mut self.connection.output);
            } else {
                request.encode(&mut self.connection.output);
            }
            self.awaited.push_back(Awaited::Acks(count));
            self.acks_in_flight += count;
        });
    }

    fn heartbeat(&mut self, state: MemberState, awaited: Awaited) {
        self.send(Request::Heartbeat(Heartbeat { member: self.member, state }), awaited);
    }
}

/// Joins a group, and spawns the new consumer's task.
pub(super) async fn start(
    dialer: Arc<Dialer>,
    topic: &str,
    group: &str,
    options: ConsumerOptions,
) -> Result<Consumer, Error> {
    let (shared, topic, group) = (Arc::default(), topic.to_owned(), group.to_owned());
    let mut receiver =
        Receiver { shared, dialer, topic, group, options, topic_id: None, generation: 0 };
    let session = receiver.subscribe().await?;
    let consumer = Consumer::new(receiver.shared.clone());
    tokio::spawn(receiver.run(session));
    Ok(consumer)
}

impl Receiver {
    async fn subscribe(&mut self) -> Result<GroupSession, Error> {
        let mut retry = Retry::new(self.dialer.options.retry_for);
        loop {
            match self.try_subscribe().await {
                Err(error) if !self.shared.state.lock().closing => retry.after(error).await?,
                outcome => return outcome,
            }
        }
    }

    async fn try_subscribe(&mut self) -> Result<GroupSession, Error> {
        let (mut connection, topic) = reach(&self.dialer, &self.topic, self.topic_id).await?;
        let request = Request::Subscribe(Subscribe {
            group: self.group.as_bytes(),
            topic_id: topic.id,
            start: self.options.start,
            credit_count: self.options.window,
            credit_bytes: self.options.window_bytes,
            options: SubscribeOptions::NONE.stream(true).shared(self.options.shared),
        });
        let take = |reply: Reply<'_>| {
            if let Reply::Subscribed(member) = reply { Some(member) } else { None }
        };
        let member = watched_call(&self.dialer, &mut connection, request, true, take).await?;
        (self.topic_id, self.generation) = (Some(topic.id), self.generation + 1);
        Ok(GroupSession {
            connection,
            member,
            since: Instant::now(),
            awaited: VecDeque::new(),
            acks_in_flight: 0,
            lease: None,
            renewed: Instant::now(),
            checks: 0,
            left: false,
            details: HashMap::new(),
        })
    }

    async fn run(mut self, mut session: GroupSession) {
        let ended = loop {
            let Err(error) = self.run_connection(&mut session).await else {
                break Error::runtime_gone();
            };
            {
                let mut state = self.shared.state.lock();
                state.buffer.clear();
                state.unconfirmed += session.acks_in_flight;
                state.busy = false;
            }
            drop(session);
            self.shared.answered.notify_waiters();
            if !error.is_transient() || self.shared.state.lock().closing {
                break error;
            }
            match self.subscribe().await {
                Ok(next) => session = next,
                Err(error) => break error,
            }
        };
        self.shared.state.lock().ended = Some(ended);
    }

    /// Returns once it has left the group.
    async fn run_connection(&mut self, session: &mut GroupSession) -> Result<(), Error> {
        let (mut watchdog, shared) =
            (Watchdog::new(self.dialer.clone(), &session.connection), self.shared.clone());
        watchdog.grace = FAILOVER_GRACE;
        let [mut check, mut recheck] = [CHECK, RECHECK].map(|period| {
            let mut interval = tokio::time::interval(period);
            interval.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
            interval
        });
        let (mut closing, mut acks) = (false, Vec::new());
        self.read(session)?;
        while !session.left {
            if session.awaited.is_empty() {
                watchdog.reset(session.connection.epoch);
            }
            self.send_queued_acks(session, &mut acks, &mut closing);
            let (epoch, renews) = (session.connection.epoch, session.lease.is_some() && !closing);
            let renew_at = session.renewed + session.lease.unwrap_or_default() / 4;
            tokio::select! {
                biased;
                _ = check.tick(), if !closing => self.check(session),
                _ = recheck.tick(), if !closing && epoch.is_none() => {
                    session.send(Request::Admin(LEADER_GET), Awaited::Leader)
                }
                () = tokio::time::sleep_until(renew_at), if renews => self.renew(session),
                // A node that knows of no leader is given up soon after another knows of one, even
                // if it still answers.
                error = watchdog.expired(epoch), if !session.awaited.is_empty() || epoch.is_none() => {
                    // Leave first: if the node is alive, a dropped connection would cost each
                    // delivery an attempt.
                    _ = tokio::time::timeout(LEAVE_WAIT, self.leave(session)).await;
                    return Err(error);
                }
                exchanged = session.connection.exchange() => {
                    exchanged?;
                    self.read(session)?;
                    watchdog.reset(session.connection.epoch);
                }
                () = shared.wake_receiver.notified() => {}
            }
        }
        Ok(())
    }

    async fn leave(&self, session: &mut GroupSession) -> Result<(), Error> {
        session.heartbeat(MemberState::Leave, Awaited::Leave);
        while !session.left {
            session.connection.exchange().await?;
            self.read(session)?;
        }
        Ok(())
    }

    fn send_queued_acks(
        &mut self,
        session: &mut GroupSession,
        acks: &mut Vec<(DeliveryRef, u32, AckAction)>,
        closing: &mut bool,
    ) {
        let leaves = {
            let mut state = self.shared.state.lock();
            if !*closing {
                std::mem::swap(&mut state.acks, acks);
                session.details = std::mem::take(&mut state.details);
            }
            if let Some(count) = state.window.take() {
                self.options.window = count;
                let credit = Credit {
                    subscription_id: session.member.subscription_id,
                    membership_epoch: 0,
                    ownership_epoch: 0,
                    mode: CreditMode::Set,
                    count,
                    bytes: self.options.window_bytes,
                };
                session.send(Request::Credit(credit), Awaited::Resize);
            }
            let stale = |(_, generation, kind): &&(_, u32, AckAction)| {
                *generation != self.generation && kind.needs_confirmation()
            };
            state.unconfirmed += acks.iter().filter(stale).count() as u64;
            state.busy |= !acks.is_empty();
            if std::mem::take(&mut state.probe) && !*closing {
                session.heartbeat(MemberState::Active, Awaited::Heartbeat(Instant::now()));
            }
            let may_leave = session.details.is_empty();
            state.closing && may_leave && !std::mem::replace(closing, true)
        };
        let current = acks.drain(..).filter(|(_, generation, _)| *generation == self.generation);
        session.send_acks(current.map(|(delivery, _, kind)| (delivery, kind)));
        session.details.clear();
        if leaves {
            session.heartbeat(MemberState::Leave, Awaited::Leave);
        }
        if session.acks_in_flight == 0 {
            self.shared.state.lock().busy = false;
            self.shared.answered.notify_waiters();
        }
    }

    fn check(&self, session: &mut GroupSession) {
        if session.checks.is_multiple_of(RULES_EVERY_CHECKS) {
            let rules = serde_json::json!({
                "command": "groups rules",
                "topic": self.topic,
                "group": self.group,
            });
            session.send(Request::Admin(rules.to_string().as_bytes()), Awaited::Rules);
        }
        session.send(Request::Admin(LEADER_GET), Awaited::Leader);
        session.heartbeat(MemberState::Active, Awaited::Heartbeat(Instant::now()));
        session.checks += 1;
    }

    /// Only what waits in the buffer is renewed, so that a handler that hangs still loses its
    /// lease.
    fn renew(&self, session: &mut GroupSession) {
        session.renewed = Instant::now();
        let buffer = &self.shared.state.lock().buffer;
        session.send_acks(buffer.iter().map(|received| (received.reference, AckAction::Progress)));
    }

    fn read(&self, session: &mut GroupSession) -> Result<(), Error> {
        let frames = session.connection.frames()?;
        let mut state = self.shared.state.lock();
        for response in responses(&frames) {
            match response? {
                Response::Msg(msg) => {
                    state.buffer.push_back(Received::new(&msg, &frames, self.generation));
                }
                // Release the partition's buffered messages. It moves to its new owner once the
                // application has settled the ones that it holds.
                Response::Notice(notice) if notice.kind == NoticeKind::Revoke => {
                    let is_revoked =
                        |delivery: &DeliveryRef| delivery.partition == notice.partition;
                    let buffered = state.buffer.iter().map(|received| received.reference);
                    let revoked = buffered.filter(is_revoked);
                    session.send_acks(revoked.map(|delivery| (delivery, AckAction::Release)));
                    state.buffer.retain(|received| !is_revoked(&received.reference));
                }
                Response::Ok(reply) => self.answered(session, &mut state, Ok(reply))?,
                Response::Err(refusal) if refusal.request_op == Op::Err => {
                    return Err(Error::answered(refusal));
                }
                Response::Err(refusal) => {
                    self.answered(session, &mut state, Err(Error::answered(refusal)))?
                }
                Response::Notice(_) => {}
            }
        }
        let waker = if state.buffer.is_empty() { None } else { state.waker.take() };
        drop(state);
        if let Some(waker) = waker {
            waker.wake();
        }
        Ok(())
    }

    fn answered(
        &self,
        session: &mut GroupSession,
        state: &mut State,
        answer: Result<Reply<'_>, Error>,
    ) -> Result<(), Error> {
        match (session.awaited.pop_front().ok_or_else(Error::unexpected)?, answer) {
            (Awaited::Leave, _) => session.left = true,
            (_, Err(error)) if error.code() == Some(ErrorCode::UNKNOWN_MEMBER) => {
                return Err(error);
            }
            (Awaited::Acks(count), answer) => {
                session.acks_in_flight -= count;
                state.unconfirmed += if answer.is_ok() { 0 } else { count };
            }
            (Awaited::Heartbeat(sent), Ok(_)) => state.subscribed = Some(session.since..sent),
            (Awaited::Leader, Ok(reply)) => {
                let answer = json_of(reply).unwrap_or_default();
                self.dialer.members.lock().learn(&answer);
                session.connection.learn(&answer);
                // The node closes the connection once the application has settled what it holds.
                if session.connection.is_stopping {
                    let unseen = state.buffer.drain(..);
                    session
                        .send_acks(unseen.map(|received| (received.reference, AckAction::Release)));
                }
            }
            (Awaited::Rules, Ok(reply)) => {
                let lease_ms = json_of(reply).and_then(|rules| rules["lease_ms"].as_u64());
                session.lease = lease_ms.map(|lease_ms| Duration::from_millis(lease_ms.max(20)));
            }
            _ => {}
        }
        Ok(())
    }
}

/// However the task ends, this wakes the consumer so that nothing waits for ever.
impl Drop for Receiver {
    fn drop(&mut self) {
        let mut state = self.shared.state.lock();
        state.ended.get_or_insert_with(Error::runtime_gone);
        state.buffer.clear();
        if let Some(waker) = state.waker.take() {
            waker.wake();
        }
        self.shared.answered.notify_waiters();
    }
}

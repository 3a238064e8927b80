//! Drives a whole session with bytes and messages, in virtual time.

use mortarmq::protocol::{
    Ack, AckOptions, Connect, ConnectOptions, ControlAck, ControlResult, Declare, DeclareOptions,
    DeliveryRef, Heartbeat, MemberState, NoticeKind, Pull, Request, Start, Subscribe,
    SubscribeOptions, Subscribed, VERSION,
};
use mortarmq_shards::catalog::{AdminAnswer, Catalog, CatalogSnapshot};
use mortarmq_shards::messages::{ToConnection, ToController, ToShard};
use mortarmq_shards::model::ShardId;
use mortarmq_shards::partition::deliver::Next;

use super::fixtures::{
    ID, MEMBER, catalog, context, describe, joined, publish, revoke, route, snapshot, stored,
};
use super::session::NativeSession;
use crate::listener::session::{Context, Outbound, SCRATCH_BYTES, Session};

const NOTHING: [&str; 0] = [];
const SUBSCRIBED: Subscribed =
    Subscribed { subscription_id: 1, member_id: 9, membership_epoch: 1, assignment_epoch: 1 };
const ACK: Request<'_> = Request::Ack(Ack {
    delivery: DeliveryRef {
        subscription_id: 1,
        topic_id: 1,
        partition: 0,
        sequence: 1,
        delivery_id: 1,
        ownership_epoch: 1,
    },
    options: AckOptions::NONE,
});

struct Rig {
    session: NativeSession,
    context: Context,
}

impl Rig {
    fn new() -> Self {
        let context = context();
        Self { session: NativeSession::new(ID, String::new(), &context), context }
    }

    fn connected() -> Self {
        let (mut rig, options) = (Self::new(), ConnectOptions::NONE);
        rig.send(&[Request::Connect(Connect { version: VERSION, token: b"", options })]);
        assert_eq!(rig.frames(), ["Connect"]);
        rig
    }

    /// A session whose SUB waits for the controller.
    fn joining(stream: bool) -> Self {
        let mut rig = Self::connected();
        rig.send(&[Request::Subscribe(Subscribe {
            group: b"g",
            topic_id: 1,
            start: Start::Earliest,
            credit_count: 0,
            credit_bytes: 0,
            options: SubscribeOptions::NONE.stream(stream),
        })]);
        assert_eq!(rig.outgoing(), ["ask"]);
        rig
    }

    fn subscribed(stream: bool) -> Self {
        let mut rig = Self::joining(stream);
        rig.deliver(ToConnection::Answer(Ok(AdminAnswer::Joined(joined()))));
        assert_eq!(rig.frames(), ["Subscribe"]);
        rig
    }

    /// Gives the session these requests in one read.
    fn send(&mut self, requests: &[Request<'_>]) {
        assert!(self.session.read_limit(&mut self.context) > 0, "the session is not reading");
        let mut scratch = vec![0; SCRATCH_BYTES];
        let prefilled = self.session.prefill(&mut scratch);
        scratch.truncate(prefilled);
        requests.iter().for_each(|request| request.encode(&mut scratch));
        self.session.handle_bytes(&scratch, prefilled, &mut self.context);
        self.session.advance(&mut self.context);
    }

    fn deliver(&mut self, message: ToConnection) {
        self.session.handle_message(message, &mut self.context);
        self.session.advance(&mut self.context);
    }

    /// Moves the clock to when the session wants to be woken, and returns that time.
    fn sleep(&mut self) -> u64 {
        self.context.now_ms = self.session.due_ms(self.context.now_ms);
        self.session.advance(&mut self.context);
        self.context.now_ms
    }

    fn frames(&mut self) -> Vec<String> {
        let frames = describe(self.session.unsent());
        self.session.handle_sent(self.session.unsent().len(), self.context.now_ms);
        frames
    }

    fn outgoing(&mut self) -> Vec<String> {
        outgoing(&mut self.context)
    }
}

fn outgoing(context: &mut Context) -> Vec<String> {
    let describe = |message| match message {
        Outbound::Shard(ShardId(shard), message) => match message {
            ToShard::Requests(_) => format!("batch {shard}"),
            ToShard::GrantCredit(_) => format!("lend {shard}"),
            ToShard::Yield { .. } => format!("yield {shard}"),
            ToShard::Detach { lost: true, .. } => format!("lost {shard}"),
            ToShard::Detach { .. } => format!("detach {shard}"),
            other => format!("{other:?}"),
        },
        Outbound::Controller(ToController::Leave(_)) => "leave".to_owned(),
        Outbound::Controller(ToController::Closed(_)) => "closed".to_owned(),
        Outbound::Controller(_) | Outbound::Listing(..) => "ask".to_owned(),
    };
    context.outbox.drain().map(describe).collect()
}

#[test]
fn a_client_that_never_connects_is_closed_after_ten_seconds() {
    let mut rig = Rig::new();
    assert_eq!(rig.sleep(), 10_000);
    assert!(!rig.session.is_over(10_000));
    assert_eq!(rig.frames(), ["AUTH_TIMEOUT"]);
    assert!(rig.session.is_over(10_000));
}

#[test]
fn a_publish_waits_while_the_catalog_may_be_behind_and_later_requests_wait_behind_it() {
    let mut rig = Rig::connected();
    rig.context.catalog.install(CatalogSnapshot::default(), 0);
    rig.send(&[Request::Publish(publish(2)), Request::Ping]);
    assert_eq!(rig.outgoing(), NOTHING);
    assert_eq!(rig.session.read_limit(&mut rig.context), 0);

    rig.context.catalog.install(snapshot(catalog(), 1), 0);
    rig.session.advance(&mut rig.context);
    assert_eq!(rig.outgoing(), ["batch 0"]);
    assert_eq!(rig.frames(), NOTHING);

    rig.deliver(ToConnection::Answers { shard: ShardId(0), outcomes: vec![stored(1)] });
    assert_eq!(rig.frames(), ["stored 1", "Ping"]);
}

#[test]
fn a_publish_refused_for_want_of_a_route_cannot_be_overtaken() {
    let mut rig = Rig::connected();
    let mut unconfirmed = snapshot(Catalog::default(), 0);
    unconfirmed.confirmed_until_ms = 0;
    for (seq, snapshot) in [(1, unconfirmed), (2, snapshot(catalog(), 1))] {
        rig.context.catalog.install(snapshot, 0);
        rig.send(&[Request::Publish(publish(seq))]);
    }
    assert_eq!(rig.frames(), ["READ_ONLY_DEGRADED", "BACKPRESSURE"]);
    assert_eq!(rig.outgoing(), NOTHING);
}

#[test]
fn a_declare_goes_to_the_controller_only_after_earlier_publishes_are_answered() {
    let mut rig = Rig::connected();
    let delete = Declare { topic: b"t", partitions: 0, options: DeclareOptions::NONE.delete(true) };
    rig.send(&[Request::Publish(publish(1)), Request::Declare(delete)]);
    assert_eq!(rig.outgoing(), ["batch 1"]);
    rig.deliver(ToConnection::Answers { shard: ShardId(1), outcomes: vec![stored(1)] });
    assert_eq!(rig.outgoing(), ["ask"]);
    rig.deliver(ToConnection::Answer(Ok(AdminAnswer::Topic { route: route(), existed: true })));
    assert_eq!(rig.frames(), ["stored 1", "Declare"]);
}

#[test]
fn a_message_that_overtakes_the_answer_to_sub_is_not_lost() {
    let mut rig = Rig::joining(true);
    rig.deliver(ToConnection::Notice(revoke()));
    rig.deliver(ToConnection::Ready { member: MEMBER, shard: ShardId(1) });
    rig.deliver(ToConnection::Answer(Ok(AdminAnswer::Joined(joined()))));
    assert_eq!(rig.frames(), ["Subscribe", "Notice"]);
    assert_eq!(rig.outgoing(), ["lend 1"]);
}

#[test]
fn an_empty_pull_asks_every_shard_and_then_waits_its_time() {
    let mut rig = Rig::subscribed(false);
    rig.send(&[Request::Pull(Pull {
        member: SUBSCRIBED,
        ownership_epochs: &[],
        max_msgs: 0,
        max_bytes: 0,
        wait_ms: 300,
        min_bytes: 0,
    })]);
    for shard in [0, 1] {
        assert_eq!(rig.outgoing(), [format!("lend {shard}")]);
        let (shard, runs, next) = (ShardId(shard), Vec::new(), Next::Idle);
        rig.deliver(ToConnection::Delivered { member: MEMBER, shard, runs, alone: false, next });
    }
    assert_eq!(rig.frames(), NOTHING);
    assert_eq!(rig.sleep(), 300);
    assert_eq!(rig.frames(), ["Pull"]);
}

#[test]
fn acks_reach_the_shard_before_the_member_yields_or_leaves() {
    let mut rig = Rig::subscribed(true);
    rig.deliver(ToConnection::Notice(revoke()));
    let answer = Request::ControlAck(ControlAck {
        notice_id: 1,
        kind: NoticeKind::Revoke,
        group_id: 1,
        membership_epoch: 1,
        assignment_epoch: 1,
        ownership_epoch: 1,
        result: ControlResult::Ok,
    });
    let leave = Request::Heartbeat(Heartbeat { member: SUBSCRIBED, state: MemberState::Leave });
    rig.send(&[ACK, answer, ACK, leave]);
    assert_eq!(rig.outgoing(), ["batch 0", "yield 0", "batch 0", "detach 0", "detach 1", "leave"]);
}

#[test]
fn a_new_catalog_leader_closes_a_consumer_at_no_cost_in_attempts() {
    let mut rig = Rig::subscribed(true);
    rig.session.handle_message(ToConnection::Forgotten(None), &mut rig.context);
    rig.session.advance(&mut rig.context);
    assert_eq!(rig.frames(), ["READ_ONLY_DEGRADED"]);
    assert_eq!(rig.outgoing(), ["detach 0", "detach 1", "leave"]);
    assert!(rig.session.is_over(0));
}

#[test]
fn a_lost_connection_spends_attempts_and_leaves_its_groups() {
    let Rig { mut session, mut context } = Rig::subscribed(true);
    session.end(&mut context);
    assert_eq!(outgoing(&mut context), ["lost 0", "lost 1", "leave", "closed"]);
}

#[test]
fn a_stopping_node_answers_what_it_has_read_first() {
    let mut rig = Rig::connected();
    rig.send(&[Request::Publish(publish(2))]);
    rig.session.handle_stop(&mut rig.context);
    assert!(!rig.session.is_over(0));
    rig.deliver(ToConnection::Answers { shard: ShardId(0), outcomes: vec![stored(1)] });
    assert_eq!(rig.frames(), ["stored 1"]);
    assert!(rig.session.is_over(0));
}

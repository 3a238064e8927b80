//! What an async handler uses to reach the shards, the controller and the clock.
//!
//! Its session polls a handler after every event, so nothing here needs a waker. The session
//! carries the messages in and out.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{self, Poll, Wake, Waker};

use futures_util::FutureExt;
use mortarmq_shards::catalog::{AdminAnswer, AdminRequest, CatalogSnapshot, Topic};
use mortarmq_shards::cluster::{Health, Map};
use mortarmq_shards::messages::{
    ReplyTo, ShardAnswer, ShardRequest, ToConnection, ToController, ToShard,
};
use mortarmq_shards::model::{ConnectionId, PartitionId, RequestError, Route, ShardId, TopicId};
use mortarmq_shards::partition::query::{Query, QueryAnswer};
use mortarmq_shards::reports::{Filter, Report};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::budget::Account;
use super::catalog::LocalCatalog;
use super::context::Context;
use super::outbox::{ListingRequest, Outbound, Outbox};
use super::random::Random;
use super::shared::Shared;
use crate::auth::Token;

/// The longest wait for a shard to read from its disk, or to commit, for a query.
const QUERY_MS: u64 = 10_000;
const ELECTION_MS: u64 = 300;
/// A listing of more things than this waits for its turn. It is expected to take so much for each.
const SHORT_LISTING: usize = 500;
const LISTED_BYTES: usize = 100;
/// An answer up to this size needs no reservation.
const SMALL_ANSWER_BYTES: usize = 32 << 10;
/// How many queries of one handler are under way at once.
const QUERIES_MAX: usize = 4096;
const PERMIT_RETRY_MS: u64 = 5;

pub struct Port {
    pub id: ConnectionId,
    pub address: String,
    pub shared: Arc<Shared>,
    pub key_samplers: Rc<Semaphore>,
    listers: Rc<Semaphore>,
    pub expanders: Rc<Semaphore>,
    pub unreserved: Rc<Semaphore>,
    pub token: RefCell<Arc<Token>>,
    pub now_ms: Cell<u64>,
    pub unix_ns: Cell<u64>,
    pub random: Rc<Random>,
    pub health: Cell<Health>,
    pub map: RefCell<Arc<Map>>,
    /// Whether the connection is about to be closed, so that no handler should wait for messages.
    pub is_closing: Cell<bool>,
    /// The memory that the handler holds.
    pub held_bytes: Cell<usize>,
    /// See [`super::budget::Budget::is_tight`].
    pub is_tight: Cell<bool>,
    /// Picks the partition to begin with. It starts at random.
    pub turn: Cell<usize>,
    /// The shards' messages that the handler has not taken yet.
    pub inbox: RefCell<Vec<ToConnection>>,
    catalog: Rc<LocalCatalog>,
    /// When the handler has to be polled, if no message comes first.
    due_ms: Cell<u64>,
    /// The memory that the handler waits for, and whether the budget has already denied it.
    wanted_bytes: Cell<usize>,
    is_denied: Cell<bool>,
    awaits_catalog: Cell<bool>,
    woken: Arc<Woken>,
    outgoing: RefCell<Vec<Outbound>>,
    /// The shards that have to hear of the connection's end.
    told: RefCell<BTreeSet<ShardId>>,
    answer: Cell<Option<Result<AdminAnswer, RequestError>>>,
    /// Where the answer to each request to a shard is to be left, by correlation id.
    asked: RefCell<BTreeMap<u64, AnswerSlot>>,
    /// It starts at random, so that an answer to an earlier port of the connection matches nothing.
    last_correlation_id: Cell<u64>,
}

type AnswerSlot = Rc<Cell<Option<Result<ShardAnswer, RequestError>>>>;

/// Set by a handler that has yielded.
#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

pub async fn until<T>(mut poll: impl FnMut() -> Option<T>) -> T {
    std::future::poll_fn(|_| poll().map_or(Poll::Pending, Poll::Ready)).await
}

/// The same query for each shard of a topic, addressed to one of its partitions there.
pub fn for_each_shard(route: &Route, query: Query) -> Vec<(PartitionId, Query)> {
    let firsts =
        route.distinct_shards().into_iter().filter_map(|shard| route.numbers_on(shard).next());
    firsts.map(|number| (route.topic.partition(number), query.clone())).collect()
}

/// The session's side.
impl Port {
    pub fn new(id: ConnectionId, address: String, context: &Context) -> Self {
        Self {
            id,
            address,
            shared: context.shared.clone(),
            key_samplers: context.key_samplers.clone(),
            listers: context.listers.clone(),
            expanders: context.expanders.clone(),
            unreserved: context.unreserved.clone(),
            token: RefCell::default(),
            now_ms: context.now_ms.into(),
            unix_ns: context.unix_ns.into(),
            random: context.random.clone(),
            health: context.health.into(),
            map: context.map.clone().into(),
            is_closing: Cell::default(),
            held_bytes: Cell::default(),
            is_tight: Cell::default(),
            turn: context.random.cheap().usize(..1 << 30).into(),
            inbox: RefCell::default(),
            catalog: context.catalog.clone(),
            due_ms: u64::MAX.into(),
            wanted_bytes: Cell::default(),
            is_denied: Cell::default(),
            awaits_catalog: Cell::default(),
            woken: Arc::default(),
            outgoing: RefCell::default(),
            told: RefCell::default(),
            answer: Cell::default(),
            asked: RefCell::default(),
            last_correlation_id: context.random.cheap().u64(..1 << 47).into(),
        }
    }

    /// Takes the time, the node's health and the leaders.
    pub fn follow(&self, context: &Context) {
        self.now_ms.set(context.now_ms);
        self.unix_ns.set(context.unix_ns);
        self.health.set(context.health);
        if !Arc::ptr_eq(&self.map.borrow(), &context.map) {
            self.map.replace(context.map.clone());
        }
    }

    pub fn receive(&self, message: ToConnection) {
        match message {
            ToConnection::Answer(answer) => self.answer.set(Some(answer)),
            ToConnection::ShardAnswer(correlation_id, answer) => {
                if let Some(slot) = self.asked.borrow_mut().remove(&correlation_id) {
                    slot.set(Some(answer));
                }
            }
            other => self.inbox.borrow_mut().push(other),
        }
    }

    /// Polls a handler until it ends or has to wait, and queues its messages for sending. It is
    /// granted the memory that it asks for, if the budget allows.
    pub fn run<T>(
        &self,
        mut work: Pin<&mut dyn Future<Output = T>>,
        account: &mut Account,
        context: &mut Context,
    ) -> Option<T> {
        self.follow(context);
        self.is_tight.set(context.budget.is_tight());
        let waker = Waker::from(self.woken.clone());
        let done = loop {
            self.woken.0.store(false, Relaxed);
            match work.as_mut().poll(&mut task::Context::from_waker(&waker)) {
                Poll::Ready(done) => break Some(done),
                Poll::Pending if self.wanted_bytes.get() == 0 => break None,
                Poll::Pending if context.budget.grant(account) => {
                    self.held_bytes.set(self.wanted_bytes.take())
                }
                Poll::Pending if self.is_denied.replace(true) => break None,
                Poll::Pending => {}
            }
        };
        self.flush(&mut context.outbox);
        done
    }

    pub fn has_yielded(&self) -> bool {
        self.woken.0.load(Relaxed)
    }

    /// When the handler has to be run again.
    pub fn due_ms(&self, now_ms: u64) -> u64 {
        let has_catalog = self.awaits_catalog.get() && self.catalog.is_usable(now_ms);
        if self.has_yielded() || has_catalog { now_ms } else { self.due_ms.get() }
    }

    pub fn flush(&self, outbox: &mut Outbox) {
        outbox.extend(self.outgoing.borrow_mut().drain(..));
    }

    pub fn close(&self, outbox: &mut Outbox) {
        self.flush(outbox);
        for shard in self.told.take() {
            outbox.tell_shard(shard, ToShard::Closed(self.id));
        }
    }
}

/// The handler's side.
impl Port {
    pub fn unix_ms(&self) -> u64 {
        self.unix_ns.get() / 1_000_000
    }

    pub fn timestamp(&self) -> jiff::Timestamp {
        jiff::Timestamp::from_nanosecond(self.unix_ns.get().into()).expect("every u64 is in range")
    }

    /// The catalog, with every change that was answered before now.
    pub async fn catalog(&self) -> Rc<CatalogSnapshot> {
        self.awaits_catalog.set(true);
        let catalog = until(|| self.catalog_at_once()).await;
        self.awaits_catalog.set(false);
        catalog
    }

    pub fn token(&self) -> Arc<Token> {
        self.token.borrow().clone()
    }

    pub fn tell_shard(&self, shard: ShardId, message: ToShard) {
        self.told.borrow_mut().insert(shard);
        self.outgoing.borrow_mut().push(Outbound::Shard(shard, message));
    }

    /// Waits for the oldest message that `is_wanted`. The others stay in the inbox.
    pub async fn next_message(&self, is_wanted: impl Fn(&ToConnection) -> bool) -> ToConnection {
        until(|| self.inbox.borrow_mut().extract_if(.., |message| is_wanted(message)).next()).await
    }

    /// Waits until `holds` is true. Returns `false` if the deadline comes first.
    pub async fn wait(&self, deadline_ms: u64, holds: impl Fn() -> bool) -> bool {
        self.due_ms.set(deadline_ms);
        until(|| (holds() || self.now_ms.get() >= deadline_ms).then_some(())).await;
        self.due_ms.set(u64::MAX);
        holds()
    }

    /// Waits a moment for each of these shards to have a leader, if it may be electing one. A client
    /// that is told of none takes far longer to ask again.
    pub async fn await_leaders(&self, shards: impl Iterator<Item = ShardId> + Clone) {
        let until_ms = self.now_ms.get() + ELECTION_MS;
        let is_electing = || shards.clone().any(|shard| self.map.borrow().is_electing(shard));
        while self.now_ms.get() < until_ms && is_electing() {
            self.wait(self.now_ms.get() + 2, || false).await;
        }
    }

    /// Asks a shard's leader. The request goes at once, so ask several before awaiting the first.
    pub fn ask_shard(
        &self,
        shard: ShardId,
        request: ShardRequest,
    ) -> impl Future<Output = Result<ShardAnswer, RequestError>> + use<> {
        self.last_correlation_id.update(|last| last + 1);
        let (correlation_id, slot) = (self.last_correlation_id.get(), AnswerSlot::default());
        self.asked.borrow_mut().insert(correlation_id, slot.clone());
        let reply_to = ReplyTo { connection: self.id, correlation_id };
        self.tell_shard(shard, ToShard::Ask(reply_to, request));
        until(move || slot.take())
    }

    /// Asks the catalog's leader.
    pub async fn ask(&self, request: AdminRequest) -> Result<AdminAnswer, RequestError> {
        let ask = ToController::Ask(self.id, request.by(&self.token().principal));
        self.outgoing.borrow_mut().push(Outbound::Controller(ask));
        until(|| self.answer.take()).await
    }

    /// Puts each query to its partition's shard. The answers come in the same order.
    pub async fn query(
        &self,
        queries: impl IntoIterator<Item = (PartitionId, Query)>,
    ) -> Result<Vec<QueryAnswer>, RequestError> {
        let (mut queries, mut answers) = (queries.into_iter().peekable(), Vec::new());
        while queries.peek().is_some() {
            answers.append(&mut self.query_at_once(queries.by_ref().take(QUERIES_MAX)).await?);
        }
        Ok(answers)
    }

    async fn query_at_once(
        &self,
        queries: impl Iterator<Item = (PartitionId, Query)>,
    ) -> Result<Vec<QueryAnswer>, RequestError> {
        let (catalog, mut asked) = (self.catalog().await, Vec::new());
        for (partition, query) in queries {
            let topic = catalog.topics.get(&partition.topic()).ok_or(RequestError::UnknownTopic)?;
            let shard = topic.route.shards.get(usize::from(partition.number()));
            let shard = shard.ok_or(RequestError::UnknownPartition)?;
            asked.push(self.ask_shard(*shard, ShardRequest::Query(partition, query)));
        }
        let gather = async {
            let mut answers = Vec::new();
            for answer in asked {
                match answer.await? {
                    ShardAnswer::Query(answer) => answers.push(answer),
                    other => unreachable!("{other:?} does not answer a query"),
                }
            }
            Ok(answers)
        };
        let give_up = async {
            self.wait(self.now_ms.get() + QUERY_MS, || false).await;
            Err(RequestError::Busy)
        };
        let answers = futures_lite::future::or(gather, give_up).await;
        self.due_ms.set(u64::MAX);
        answers
    }

    /// As [`Port::catalog`], or `None` if that would have to wait.
    pub fn catalog_at_once(&self) -> Option<Rc<CatalogSnapshot>> {
        self.catalog.is_usable(self.now_ms.get()).then(|| self.catalog.get())
    }

    /// A topic or a dead-letter topic, once its shards have it too.
    pub async fn topic(&self, name: &str) -> Result<Topic, RequestError> {
        let catalog = self.catalog().await;
        let topic =
            catalog.named(name).map_err(|unknown| catalog.miss(unknown, self.now_ms.get()))?;
        self.await_shards(&catalog, topic.route.topic).await;
        Ok(topic.clone())
    }

    /// The route of a topic that must have so many partitions, or any number if that is 0.
    pub async fn existing(&self, name: &str, partitions: u16) -> Result<Route, RequestError> {
        let route = self.topic(name).await?.route;
        route.check_partitions(partitions).map(|()| route)
    }

    /// A topic or a group is in the catalog a moment before its shards have it, and they would call it
    /// unknown. If the catalog's leader cannot tell, the request goes on, as reads must.
    pub async fn await_shards(&self, catalog: &CatalogSnapshot, topic: TopicId) {
        if catalog.is_being_created(topic) && self.now_ms.get() < catalog.confirmed_until_ms {
            _ = self.ask(AdminRequest::AwaitShards(topic)).await;
        }
    }

    /// Has a report gathered, and a reply written from it. That can be very long, so it is done on
    /// the background task queue.
    pub async fn write_listing<E: 'static, F: Future<Output = Result<Vec<u8>, E>>>(
        &self,
        filter: Filter,
        write: impl FnOnce(Arc<Report>) -> F + 'static,
    ) -> Result<Result<Vec<u8>, E>, RequestError> {
        let written = Rc::new(Cell::new(None));
        let slot = written.clone();
        let write = async move |report| {
            let reply = write(report).await;
            let bytes = reply.as_ref().map_or(0, Vec::len);
            slot.set(Some(reply));
            bytes
        };
        let write = Box::new(|report| write(report).boxed_local());
        let request = ListingRequest { connection: self.id, write };
        self.outgoing.borrow_mut().push(Outbound::Listing(filter, request));
        until(|| self.answer.take()).await?;
        Ok(written.take().expect("the reply is written before the answer is sent"))
    }

    /// Waits until the handler may list so many things. An executor writes one long listing at a
    /// time, while the permit is kept, and only once it has memory for the answer.
    pub async fn begin_listing(&self, count: usize) -> Option<SemaphorePermit<'_>> {
        if count <= SHORT_LISTING {
            return None;
        }
        self.make_room(count * LISTED_BYTES).await;
        Some(self.await_turn().await)
    }

    /// Waits until the handler may do one long step, which has other tasks run before it.
    pub async fn await_turn(&self) -> SemaphorePermit<'_> {
        let permit = self.acquire(&self.listers).await;
        futures_lite::future::yield_now().await;
        permit
    }

    /// Waits until the handler may hold so much more, for as long as it runs.
    pub async fn make_room(&self, bytes: usize) {
        match self.held_bytes.get() + bytes {
            all @ ..=SMALL_ANSWER_BYTES => self.held_bytes.set(all),
            all => _ = self.reserve(all, u64::MAX).await,
        }
    }

    /// Waits for a permit. Nothing wakes a handler when one is returned, so it asks again and again.
    pub async fn acquire<'a>(&self, permits: &'a Semaphore) -> SemaphorePermit<'a> {
        loop {
            match permits.try_acquire() {
                Ok(permit) => return permit,
                Err(_) => self.wait(self.now_ms.get() + PERMIT_RETRY_MS, || false).await,
            };
        }
    }

    /// Waits for the memory budget to grant `bytes`. Returns `false` if the deadline comes first.
    pub async fn reserve(&self, bytes: usize, deadline_ms: u64) -> bool {
        self.wanted_bytes.set(bytes);
        self.is_denied.set(false);
        until(|| (self.wanted_bytes.get() == 0 || self.is_denied.get()).then_some(())).await;
        self.wait(deadline_ms, || self.wanted_bytes.get() == 0).await;
        self.wanted_bytes.take() == 0
    }
}

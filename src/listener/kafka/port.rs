//! What a request's handler uses to reach the shards, the controller and the clock.
//!
//! A handler is an async function that its session polls after every event, so nothing here needs a
//! waker. The session carries the mail in and out.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;

use mortarmq_shards::mail::{
    AdminAnswer, AdminRequest, Directory, Fetch, Listed, Query, QueryAnswer, Slice, Slices,
    ToConnection, ToController, ToShard,
};
use mortarmq_shards::model::{ConnectionId, Health, PartitionId, Refusal, ShardId};

use super::codec::ByTopic;
use super::fault::{Code, Fault, Outcome};
use crate::auth::{Grant, Token};
use crate::listener::session::budget::RESERVE_BYTES;
use crate::listener::session::context::Context;
use crate::listener::session::outbox::Outbox;
use crate::listener::session::shared::Shared;
use crate::listener::session::topic_cache::TopicCache;

/// A partition, and the shard that has it.
pub type Place = (ShardId, PartitionId);

pub struct Port {
    pub id: ConnectionId,
    pub address: String,
    pub shared: Arc<Shared>,
    pub topics: Rc<TopicCache>,
    pub token: RefCell<Arc<Token>>,
    pub now_ms: Cell<u64>,
    pub health: Cell<Health>,
    /// When the handler has to be polled, if no mail comes first.
    pub due_ms: Cell<u64>,
    /// The memory that the handler waits for, and what it holds.
    pub wanted_bytes: Cell<usize>,
    pub held_bytes: Cell<usize>,
    /// Whether the budget has been asked for what it waits for, in vain.
    pub is_denied: Cell<bool>,
    /// How many fetches there have been.
    pub fetches: Cell<usize>,
    to_shards: RefCell<Vec<(ShardId, ToShard)>>,
    to_controller: RefCell<Vec<ToController>>,
    /// The shards that have to hear of the connection's end.
    told: RefCell<BTreeSet<ShardId>>,
    answer: Cell<Option<Result<AdminAnswer, Refusal>>>,
    fetched: RefCell<Vec<Slices>>,
    has_news: Cell<bool>,
}

/// The topics that a request names, as far as they exist.
pub struct Found<'a> {
    topics: Result<BTreeMap<&'a str, Rc<Listed>>, Refusal>,
    token: Arc<Token>,
}

impl Found<'_> {
    pub fn topic(&self, name: &str, grant: Grant) -> Outcome<&Listed> {
        self.token.check(grant, name)?;
        let topics = self.topics.as_ref().map_err(|refusal| Fault::of_partition(*refusal))?;
        topics.get(name).map(Rc::as_ref).ok_or_else(|| Fault::of_partition(Refusal::UnknownTopic))
    }

    pub fn place(&self, name: &str, number: i32, grant: Grant) -> Outcome<Place> {
        let route = &self.topic(name, grant)?.route;
        let shard = usize::try_from(number).ok().and_then(|at| route.shards.get(at));
        Ok((*shard.ok_or(Code::UnknownTopicOrPartition)?, route.topic.partition(number as u16)))
    }
}

/// Drops the batches that do not fit, and returns the size of the rest.
fn keep_within<'a>(slices: impl Iterator<Item = &'a mut Slice>, room: usize) -> usize {
    let mut kept = 0;
    for slice in slices {
        let fitting = slice.batches.iter().take_while(|batch| {
            let fits = kept + batch.record().len() <= room;
            kept += if fits { batch.record().len() } else { 0 };
            fits
        });
        slice.batches.truncate(fitting.count());
    }
    kept
}

async fn until<T>(mut poll: impl FnMut() -> Option<T>) -> T {
    std::future::poll_fn(|_| poll().map_or(Poll::Pending, Poll::Ready)).await
}

/// The session's side.
impl Port {
    pub fn new(id: ConnectionId, address: String, context: &Context) -> Self {
        Self {
            id,
            address,
            shared: context.shared.clone(),
            topics: context.topics.clone(),
            token: RefCell::default(),
            now_ms: context.now_ms.into(),
            health: context.leadership.health().into(),
            due_ms: u64::MAX.into(),
            wanted_bytes: Cell::default(),
            held_bytes: Cell::default(),
            is_denied: Cell::default(),
            fetches: Cell::default(),
            to_shards: RefCell::default(),
            to_controller: RefCell::default(),
            told: RefCell::default(),
            answer: Cell::default(),
            fetched: RefCell::default(),
            has_news: Cell::default(),
        }
    }

    pub fn receive(&self, mail: ToConnection) {
        match mail {
            ToConnection::Answer(answer) => self.answer.set(Some(answer)),
            ToConnection::Fetched(slices) => self.fetched.borrow_mut().push(slices),
            ToConnection::Appended => self.has_news.set(true),
            other => unreachable!("a Kafka client has asked for no {other:?}"),
        }
    }

    pub fn flush(&self, outbox: &mut Outbox) {
        self.to_shards
            .borrow_mut()
            .drain(..)
            .for_each(|(shard, mail)| outbox.tell_shard(shard, mail));
        self.to_controller.borrow_mut().drain(..).for_each(|mail| outbox.tell_controller(mail));
    }

    pub fn close(&self, outbox: &mut Outbox) {
        self.flush(outbox);
        self.told
            .take()
            .into_iter()
            .for_each(|shard| outbox.tell_shard(shard, ToShard::Closed(self.id)));
    }
}

/// The handler's side.
impl Port {
    pub fn token(&self) -> Arc<Token> {
        self.token.borrow().clone()
    }

    pub fn tell_shard(&self, shard: ShardId, mail: ToShard) {
        self.told.borrow_mut().insert(shard);
        self.to_shards.borrow_mut().push((shard, mail));
    }

    pub fn tell_controller(&self, mail: ToController) {
        self.to_controller.borrow_mut().push(mail);
    }

    pub async fn ask(&self, request: AdminRequest) -> Result<AdminAnswer, Refusal> {
        self.tell_controller(ToController::Ask(self.id, request));
        until(|| self.answer.take()).await
    }

    pub async fn query(&self, request: AdminRequest) -> Result<Vec<QueryAnswer>, Refusal> {
        match self.ask(request).await? {
            AdminAnswer::QueryAnswers(answers) => Ok(answers),
            other => unreachable!("{other:?} does not answer a query"),
        }
    }

    /// Proves that these partitions' shards still lead. One that was frozen may not know otherwise.
    pub async fn confirm(&self, places: impl IntoIterator<Item = Place>) -> Result<(), Refusal> {
        let one_each: BTreeMap<_, _> = places.into_iter().collect();
        self.query(AdminRequest::Query(
            one_each.into_values().map(|id| (id, Query::Confirm)).collect(),
        ))
        .await
        .map(drop)
    }

    pub async fn directory(&self, names: Option<BTreeSet<&str>>) -> Result<Directory, Refusal> {
        let names = names.map(|names| names.into_iter().map(str::to_owned).collect());
        match self.ask(AdminRequest::Directory(names)).await? {
            AdminAnswer::Directory(directory) => Ok(directory),
            other => unreachable!("{other:?} is no directory"),
        }
    }

    /// It does not wait if all are cached.
    pub async fn find<'a, T>(&self, topics: &[(&'a str, T)]) -> Found<'a> {
        let (mut known, mut missing) = (BTreeMap::new(), BTreeSet::new());
        for (name, _) in topics {
            match self.topics.get(name, self.now_ms.get()) {
                Some(topic) => _ = known.insert(*name, topic),
                None => _ = missing.insert(*name),
            }
        }
        let listed = if missing.is_empty() {
            Ok(Directory::default())
        } else {
            self.directory(Some(missing.clone())).await
        };
        let topics = listed.map(|directory| {
            for topic in directory.topics.into_iter().map(Rc::new) {
                self.topics.insert(topic.clone(), self.now_ms.get());
                known.extend(missing.get(&*topic.route.name).map(|name| (*name, topic.clone())));
            }
            known
        });
        Found { topics, token: self.token() }
    }

    /// Finds each partition that a request names.
    pub async fn place<'a, T>(
        &self,
        topics: ByTopic<'a, T>,
        grant: Grant,
    ) -> ByTopic<'a, Outcome<(Place, T)>> {
        let found = self.find(&topics).await;
        let place = |name, (number, own)| {
            (number, found.place(name, number, grant).map(|place| (place, own)))
        };
        topics
            .into_iter()
            .map(|(name, all)| (name, all.into_iter().map(|own| place(name, own)).collect()))
            .collect()
    }

    /// Says whether the memory budget had room by the deadline.
    async fn reserve(&self, bytes: usize, deadline_ms: u64) -> bool {
        self.wanted_bytes.set(bytes);
        self.is_denied.set(false);
        self.due_ms.set(deadline_ms);
        let is_late = || self.is_denied.get() && self.now_ms.get() >= deadline_ms;
        until(|| (self.wanted_bytes.get() == 0 || is_late()).then_some(())).await;
        self.due_ms.set(u64::MAX);
        self.wanted_bytes.take() == 0
    }

    /// Reads partitions, each from a sequence and up to a size. While the memory budget is spent it
    /// reads little, and a batch that is larger than that waits for room until the deadline.
    pub async fn read(
        &self,
        wanted: impl IntoIterator<Item = (Place, u64, usize)>,
        max_bytes: usize,
        deadline_ms: u64,
    ) -> BTreeMap<PartitionId, Result<Slice, Refusal>> {
        let mut by_shard: BTreeMap<_, Vec<_>> = BTreeMap::new();
        wanted.into_iter().for_each(|((shard, id), from, bytes)| {
            by_shard.entry(shard).or_default().push((id, from, bytes))
        });
        let mut room = if self.reserve(max_bytes, 0).await { max_bytes } else { RESERVE_BYTES };
        loop {
            for (&shard, partitions) in &by_shard {
                let (partitions, max_bytes) =
                    (partitions.clone(), room.min(max_bytes).div_ceil(by_shard.len()));
                self.tell_shard(
                    shard,
                    ToShard::Fetch(Fetch { connection: self.id, partitions, max_bytes }),
                );
            }
            until(|| (self.fetched.borrow().len() == by_shard.len()).then_some(())).await;
            let mut slices: BTreeMap<_, _> = self.fetched.take().into_iter().flatten().collect();
            let batches = slices.values().flatten().flat_map(|slice| &slice.batches);
            let bytes = batches.map(|batch| batch.record().len()).sum();
            if bytes <= room || self.reserve(bytes, 0).await {
                self.held_bytes.set(bytes);
                return slices;
            }
            let kept = keep_within(slices.values_mut().flatten(), room);
            self.held_bytes.set(kept);
            if kept > 0 || !self.reserve(bytes, deadline_ms).await {
                return slices;
            }
            room = bytes;
        }
    }

    /// Says whether any partition has passed its sequence before the deadline.
    pub async fn watch(
        &self,
        seen: impl IntoIterator<Item = (Place, u64)>,
        deadline_ms: u64,
    ) -> bool {
        let mut by_shard: BTreeMap<_, Vec<_>> = BTreeMap::new();
        seen.into_iter()
            .for_each(|((shard, id), last)| by_shard.entry(shard).or_default().push((id, last)));
        by_shard
            .into_iter()
            .for_each(|(shard, own)| self.tell_shard(shard, ToShard::Watch(self.id, own)));
        self.has_news.set(false);
        self.due_ms.set(deadline_ms);
        until(|| (self.has_news.get() || self.now_ms.get() >= deadline_ms).then_some(())).await;
        self.due_ms.set(u64::MAX);
        self.has_news.take()
    }

    /// The epoch that this node gives out for every partition.
    pub fn leader_epoch(&self) -> i32 {
        self.health.get().leader_epoch.try_into().unwrap_or(i32::MAX)
    }
}

/// What was found of a request's partitions.
pub fn placed<'a, T>(topics: &'a ByTopic<'_, Outcome<T>>) -> impl Iterator<Item = &'a T> {
    topics.iter().flat_map(|(_, partitions)| partitions).flat_map(|(_, own)| own)
}

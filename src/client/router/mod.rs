//! A producer's task in a spread cluster, which sends each message straight to its shard's leader.
//!
//! A shard's messages are on one connection at a time, and so stay in order. While its leader is
//! unknown or out of reach they go to any node, which passes them on. Until the topic's key hash is
//! known, so is no key's shard, and all messages travel as one shard's.

mod chunks;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, mpsc};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep_until};

use self::chunks::{Chunks, Slot};
use super::Error;
use super::connection::Connection;
use super::dialer::{Dialer, SUSPICION};
use super::lock::lock;
use super::members::REFRESH;
use super::pipeline::{self, Event, Frames};
use super::producer::Shared;
use super::retry::Retry;
use super::routes::{self, Routes};
use super::sender::Sent;
use crate::protocol::KeyHash;

/// How often it looks at the time, while anything is unanswered.
const TICK: Duration = Duration::from_millis(20);

/// The messages of one shard.
struct Stream {
    waiting: VecDeque<Slot>,
    /// The pipeline that has some of them in flight, and how many.
    pipeline: u64,
    in_flight: usize,
    /// Those to send again before the others, once none is in flight, and why.
    again: Vec<Slot>,
    failure: Option<Error>,
    retry: Retry,
    not_before: Instant,
}

struct Pipeline {
    /// Without one, it goes to any node.
    address: Option<String>,
    is_connected: bool,
    /// It may have a retry fence, so it takes nothing more.
    is_spent: bool,
    sent: VecDeque<Slot>,
    unwritten: (Vec<u8>, usize),
    heard: Instant,
    input: mpsc::UnboundedSender<Frames>,
    task: AbortHandle,
}

pub(super) struct Router {
    dialer: Arc<Dialer>,
    chunks: Chunks,
    routes: Routes,
    /// The hash by which the unanswered messages were put in their streams.
    key_hash: Option<KeyHash>,
    asked: Instant,
    wanted: Arc<Notify>,
    /// By shard.
    streams: BTreeMap<u16, Stream>,
    pipelines: BTreeMap<u64, Pipeline>,
    last_pipeline: u64,
    /// The leaders whose connections have failed, each with when to call it again.
    shunned: BTreeMap<String, Instant>,
    events: (mpsc::UnboundedSender<Event>, mpsc::UnboundedReceiver<Event>),
    tasks: JoinSet<()>,
}

impl Router {
    pub fn new(
        (shared, dialer): (Arc<Shared>, Arc<Dialer>),
        topic: String,
        routes: Routes,
        first: Connection,
    ) -> Self {
        let (wanted, streams, pipelines, shunned, tasks) = Default::default();
        let (chunks, asked, events) =
            (Chunks::new(shared), Instant::now(), mpsc::unbounded_channel());
        let mut this = Self {
            dialer,
            chunks,
            key_hash: Some(routes.key_hash.unwrap_or_default()),
            routes,
            asked,
            wanted,
            streams,
            pipelines,
            last_pipeline: 0,
            shunned,
            events,
            tasks,
        };
        this.tasks.spawn(routes::follow(
            this.dialer.clone(),
            topic,
            this.wanted.clone(),
            this.events.0.clone(),
        ));
        this.open(None, async { Ok(first) });
        this
    }

    /// Returns once the producer is dropped and everything has its result.
    pub async fn run(mut self, mut new: VecDeque<Sent>) {
        let shared = self.chunks.shared.clone();
        loop {
            let ends = {
                let queue = &mut *lock(&shared.queue);
                new.extend(queue.chunks.drain(..).map(Sent::new));
                queue.handles == 0
            };
            while let Some(chunk) = new.pop_front_if(|chunk| self.prepare_for(chunk)) {
                self.add(chunk);
            }
            if ends && self.chunks.is_empty() {
                return;
            }
            let now = Instant::now();
            self.review(now);
            self.dispatch(now);
            tokio::select! {
                biased;
                Some(event) = self.events.1.recv() => self.handle(event),
                () = shared.queued.notified() => {}
                () = sleep_until(now + TICK), if !self.chunks.is_empty() => {}
            }
            while let Ok(event) = self.events.1.try_recv() {
                self.handle(event);
            }
        }
    }

    /// Says whether a chunk can be added now. The hash changes only while nothing is unanswered,
    /// or a partition's messages could be in two streams, and overtake each other.
    fn prepare_for(&mut self, chunk: &Sent) -> bool {
        let wanted = self.routes.key_hash.or(self.key_hash.filter(|_| !chunk.has_keys));
        if self.chunks.is_empty() {
            self.key_hash = wanted;
        }
        self.key_hash == wanted
    }

    fn add(&mut self, chunk: Sent) {
        let stream = || {
            let (waiting, again, retry, not_before) =
                (VecDeque::new(), Vec::new(), self.dialer.retry(), Instant::now());
            Stream { waiting, pipeline: 0, in_flight: 0, again, failure: None, retry, not_before }
        };
        self.chunks.add(chunk, (&self.routes.shards, self.key_hash), |slot| {
            self.streams.entry(slot.shard).or_insert_with(stream).waiting.push_back(slot);
        });
    }

    fn open(
        &mut self,
        address: Option<String>,
        connect: impl Future<Output = Result<Connection, Error>> + Send + 'static,
    ) -> u64 {
        while self.tasks.try_join_next().is_some() {}
        self.last_pipeline += 1;
        let ((input, frames), name) =
            (mpsc::unbounded_channel(), (self.last_pipeline, self.dialer.clone()));
        let task = self.tasks.spawn(pipeline::run(name, connect, frames, self.events.0.clone()));
        let (sent, unwritten, heard) = (VecDeque::new(), Default::default(), Instant::now());
        let pipeline = Pipeline {
            address,
            is_connected: false,
            is_spent: false,
            sent,
            unwritten,
            heard,
            input,
            task,
        };
        self.pipelines.insert(self.last_pipeline, pipeline);
        self.last_pipeline
    }

    /// The pipeline for a shard's next messages. If that does not go to the shard's leader yet, the
    /// leader is dialled meanwhile.
    fn choose(&mut self, shard: u16, now: Instant) -> u64 {
        let find = |pipelines: &BTreeMap<u64, Pipeline>, address: Option<&String>| {
            let usable = pipelines
                .iter()
                .find(|(_, pipeline)| !pipeline.is_spent && pipeline.address.as_ref() == address);
            usable.map(|(number, pipeline)| (*number, pipeline.is_connected))
        };
        if let Some(address) = self.routes.leader(shard.into()) {
            match find(&self.pipelines, Some(address)) {
                Some((number, true)) => return number,
                None if self.shunned.get(address).is_none_or(|until| *until <= now) => {
                    let (dialer, address) = (self.dialer.clone(), address.clone());
                    self.open(Some(address.clone()), async move { dialer.open(address).await });
                }
                _ => {}
            }
        }
        match find(&self.pipelines, None) {
            Some((number, _)) => number,
            None => {
                let dialer = self.dialer.clone();
                self.open(None, async move { dialer.dial().await })
            }
        }
    }

    fn dispatch(&mut self, now: Instant) {
        let is_due = |stream: &Stream| {
            !stream.waiting.is_empty() && stream.failure.is_none() && stream.not_before <= now
        };
        let due: Vec<_> = self
            .streams
            .iter()
            .filter(|(_, stream)| is_due(stream))
            .map(|(shard, _)| *shard)
            .collect();
        for shard in due {
            let number = self.choose(shard, now);
            let (Some(stream), Some(pipeline)) =
                (self.streams.get_mut(&shard), self.pipelines.get_mut(&number))
            else {
                continue;
            };
            if stream.in_flight == 0 || stream.pipeline == number {
                (stream.pipeline, stream.in_flight) =
                    (number, stream.in_flight + stream.waiting.len());
                stream.waiting.iter().for_each(|slot| {
                    pipeline.unwritten.0.extend_from_slice(self.chunks.frame(slot))
                });
                pipeline.unwritten.1 += stream.waiting.len();
                pipeline.heard = if pipeline.sent.is_empty() { now } else { pipeline.heard };
                pipeline.sent.append(&mut stream.waiting);
            }
        }
        for pipeline in self.pipelines.values_mut().filter(|pipeline| pipeline.unwritten.1 > 0) {
            let (frames, count) = std::mem::take(&mut pipeline.unwritten);
            _ = pipeline.input.send((frames.into(), count));
        }
    }

    /// Gives up the nodes that have fallen silent and been replaced, and readies what is to go
    /// again.
    fn review(&mut self, now: Instant) {
        let (mut is_unsure, mut replaced) = (false, Vec::new());
        for (&shard, stream) in self.streams.iter().filter(|(_, stream)| stream.in_flight > 0) {
            let (pipeline, leader) =
                (&self.pipelines[&stream.pipeline], self.routes.leader(shard.into()));
            // A node that passes messages on may hold them for as long as an election takes.
            let patience = if pipeline.address.is_some() { SUSPICION } else { 5 * SUSPICION };
            is_unsure |= now - pipeline.heard >= SUSPICION || leader.is_none();
            if now - pipeline.heard >= patience
                && leader.is_some_and(|leader| {
                    Some(leader) != pipeline.address.as_ref() && !self.shunned.contains_key(leader)
                })
            {
                replaced.push(stream.pipeline);
            }
        }
        for pipeline in replaced {
            self.fail(pipeline, Error::Unreachable("another node has taken over".to_owned()));
        }
        for stream in self.streams.values_mut().filter(|stream| stream.in_flight == 0) {
            let Some(error) = stream.failure.take() else { continue };
            stream.again.drain(..).rev().for_each(|slot| stream.waiting.push_front(slot));
            is_unsure = true;
            match stream.retry.pause_after(error) {
                Ok(pause) => stream.not_before = now + pause,
                Err(error) => {
                    let error = Box::new(error.doubted());
                    stream
                        .waiting
                        .drain(..)
                        .for_each(|slot| self.chunks.answer(&slot, Err(error.clone())));
                }
            }
        }
        self.pipelines.retain(|_, pipeline| !pipeline.is_spent || !pipeline.sent.is_empty());
        if is_unsure || (now - self.asked >= REFRESH && !self.chunks.is_empty()) {
            self.asked = now;
            self.wanted.notify_one();
        }
    }

    fn handle(&mut self, event: Event) {
        match event {
            // A topic that was made again has other partitions, and refuses this producer anyway.
            Event::Routes(routes) if routes.shards != self.routes.shards => {}
            Event::Routes(routes) => self.routes = routes,
            Event::Connected(number) => {
                if let Some(pipeline) = self.pipelines.get_mut(&number) {
                    pipeline.is_connected = true;
                    pipeline.address.as_ref().map(|address| self.shunned.remove(address));
                }
            }
            Event::Failed(number, error) => self.fail(number, error),
            Event::Answers(number, answers) => {
                let Some(pipeline) = self.pipelines.get_mut(&number) else { return };
                pipeline.heard = Instant::now();
                for (slot, answer) in pipeline.sent.drain(..answers.len()).zip(answers) {
                    let Some(stream) = self.streams.get_mut(&slot.shard) else {
                        continue;
                    };
                    stream.in_flight -= 1;
                    match answer {
                        Err(error) if error.is_transient() => {
                            if stream.failure.is_none() {
                                self.dialer.learn(&error);
                                stream.failure = Some(*error);
                            }
                            stream.again.push(slot);
                            pipeline.is_spent = true;
                        }
                        answer => {
                            stream.retry.succeeded();
                            self.chunks.answer(&slot, answer);
                        }
                    }
                }
            }
        }
    }

    fn fail(&mut self, number: u64, error: Error) {
        let Some(pipeline) = self.pipelines.remove(&number) else { return };
        pipeline.task.abort();
        self.dialer.learn(&error);
        self.shunned.extend(pipeline.address.map(|address| (address, Instant::now() + REFRESH)));
        for slot in pipeline.sent {
            let Some(stream) = self.streams.get_mut(&slot.shard) else {
                continue;
            };
            stream.in_flight -= 1;
            stream.failure.get_or_insert_with(|| error.clone());
            stream.again.push(slot);
        }
    }
}

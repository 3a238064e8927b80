//! A producer's task, which sends each message straight to its shard's leader.
//!
//! A shard's messages are on one connection at a time, and so stay in order. While its leader is
//! unknown or out of reach they go to any node, which passes them on. All messages travel as one
//! stream to a single node, and to a cluster until the topic's routes and key hash are known.

mod chunks;
mod pipeline;
mod routes;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, mpsc};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep_until};

use self::chunks::{MessageRun, OpenChunks};
use self::pipeline::Frames;
use self::routes::{RouterEvent, Routes};
use super::Error;
use super::dialer::{Dialer, SUSPICION};
use super::members::REFRESH;
use super::producer::{Chunk, Producer};
use super::retry::Retry;
use super::topic::{Topic, reach};
use crate::protocol::KeyHash;

/// How often it looks at the time, while anything is unanswered.
const TICK: Duration = Duration::from_millis(20);

/// An idle connection is given up before the broker would close it, which could cost a message a try.
const IDLE: Duration = Duration::from_secs(30);

/// The messages of one shard.
struct ShardStream {
    waiting: VecDeque<MessageRun>,
    /// The pipeline that has some of them in flight, and how many.
    pipeline: u64,
    in_flight: usize,
    /// Those to send again before the others, once none is in flight, and why.
    again: Vec<MessageRun>,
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
    sent: VecDeque<MessageRun>,
    unwritten: (Vec<u8>, usize),
    heard: Instant,
    input: mpsc::UnboundedSender<Frames>,
    task: AbortHandle,
}

struct Router {
    dialer: Arc<Dialer>,
    /// The topic's name and id.
    topic: (String, u16),
    chunks: OpenChunks,
    routes: Option<Routes>,
    /// The hash by which the unanswered messages were put in their streams, unless they are in one.
    key_hash: Option<KeyHash>,
    has_had_keys: bool,
    asked: Instant,
    wanted: Arc<Notify>,
    /// By shard.
    streams: BTreeMap<Option<u16>, ShardStream>,
    pipelines: BTreeMap<u64, Pipeline>,
    last_pipeline: u64,
    /// The leaders whose connections have failed, each with when to call it again.
    shunned: BTreeMap<String, Instant>,
    events: (mpsc::UnboundedSender<RouterEvent>, mpsc::UnboundedReceiver<RouterEvent>),
    tasks: JoinSet<()>,
}

/// Makes a producer, and spawns its task.
pub(super) fn start(dialer: Arc<Dialer>, name: String, topic: Topic) -> Result<Producer, Error> {
    let producer = Producer::new(topic)?;
    let mut router = Router {
        dialer: dialer.clone(),
        topic: (name.clone(), topic.id),
        chunks: OpenChunks::new(producer.shared.clone(), topic.partitions),
        routes: None,
        key_hash: None,
        has_had_keys: false,
        asked: Instant::now(),
        wanted: Arc::default(),
        streams: BTreeMap::new(),
        pipelines: BTreeMap::new(),
        last_pipeline: 0,
        shunned: BTreeMap::new(),
        events: mpsc::unbounded_channel(),
        tasks: JoinSet::new(),
    };
    let (wanted, events) = (router.wanted.clone(), router.events.0.clone());
    router.tasks.spawn(routes::follow(dialer, name, wanted, events));
    tokio::spawn(router.run());
    Ok(producer)
}

impl Router {
    /// Returns once the producer is dropped and everything has its result.
    async fn run(mut self) {
        let shared = self.chunks.shared.clone();
        loop {
            let (ends, queued) = {
                let queue = shared.queue.lock();
                (queue.handles == 0, queue.chunks.len())
            };
            for _ in 0..queued {
                let next = shared.queue.lock().chunks.pop_front_if(|chunk| self.prepare_for(chunk));
                let Some(chunk) = next else { break };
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
    fn prepare_for(&mut self, chunk: &Chunk) -> bool {
        self.has_had_keys |= chunk.has_keys;
        let usual = (!self.has_had_keys).then(KeyHash::default);
        let wanted = self.routes.as_ref().and_then(|routes| routes.key_hash.or(usual));
        if self.chunks.is_empty() {
            self.key_hash = wanted;
        }
        self.key_hash == wanted
    }

    fn add(&mut self, chunk: Chunk) {
        let stream = || ShardStream {
            waiting: VecDeque::new(),
            pipeline: 0,
            in_flight: 0,
            again: Vec::new(),
            failure: None,
            retry: Retry::new(self.dialer.options.retry_for),
            not_before: Instant::now(),
        };
        let split = self.routes.as_ref().map(|routes| &routes.shards[..]).zip(self.key_hash);
        self.chunks.add(chunk, split, |run| {
            self.streams.entry(run.shard).or_insert_with(stream).waiting.push_back(run);
        });
    }

    /// The address of a stream's leader, if it is known. A single stream follows partition 0.
    fn leader(&self, shard: Option<u16>) -> Option<&String> {
        let routes = self.routes.as_ref()?;
        routes.leader(shard.or(routes.shards.first().copied())?.into())
    }

    /// Starts a pipeline to this address, or to any node that has the topic.
    fn open(&mut self, address: Option<String>) -> u64 {
        while self.tasks.try_join_next().is_some() {}
        self.last_pipeline += 1;
        let (number, dialer, (name, id)) =
            (self.last_pipeline, self.dialer.clone(), self.topic.clone());
        let target = address.clone();
        let connect = async move {
            match target {
                Some(address) => dialer.open(address).await,
                None => Ok(reach(&dialer, &name, Some(id)).await?.0),
            }
        };
        let (input, frames) = mpsc::unbounded_channel();
        let run =
            pipeline::run(number, self.dialer.clone(), connect, frames, self.events.0.clone());
        let pipeline = Pipeline {
            address,
            is_connected: false,
            is_spent: false,
            sent: VecDeque::new(),
            unwritten: Default::default(),
            heard: Instant::now(),
            input,
            task: self.tasks.spawn(run),
        };
        self.pipelines.insert(number, pipeline);
        number
    }

    /// The number of a pipeline to this address that still takes messages.
    fn usable(&self, address: Option<&String>) -> Option<u64> {
        let fits = |pipeline: &Pipeline| !pipeline.is_spent && pipeline.address.as_ref() == address;
        self.pipelines.iter().find(|(_, pipeline)| fits(pipeline)).map(|(number, _)| *number)
    }

    /// The pipeline for a shard's next messages. If that does not go to the shard's leader yet, the
    /// leader is dialled meanwhile.
    fn choose(&mut self, shard: Option<u16>, now: Instant) -> u64 {
        if let Some(address) = self.leader(shard) {
            match self.usable(Some(address)) {
                Some(number) if self.pipelines[&number].is_connected => return number,
                None if self.shunned.get(address).is_none_or(|until| *until <= now) => {
                    self.open(Some(address.clone()));
                }
                _ => {}
            }
        }
        self.usable(None).unwrap_or_else(|| self.open(None))
    }

    fn dispatch(&mut self, now: Instant) {
        let is_due = |stream: &ShardStream| {
            !stream.waiting.is_empty() && stream.failure.is_none() && stream.not_before <= now
        };
        let due = self.streams.iter().filter(|(_, stream)| is_due(stream));
        for shard in Vec::from_iter(due.map(|(shard, _)| *shard)) {
            let number = self.choose(shard, now);
            let stream = self.streams.get_mut(&shard).expect("a stream never ends");
            let pipeline = self.pipelines.get_mut(&number).expect("it was just chosen");
            if stream.in_flight == 0 || stream.pipeline == number {
                stream.pipeline = number;
                for run in &stream.waiting {
                    let (frames, place) = self.chunks.frames(run);
                    stream.in_flight += run.len();
                    // A single stream's runs are whole chunks, which are not worth copying.
                    if shard.is_none() {
                        _ = pipeline.input.send((frames.slice(place), run.len()));
                    } else {
                        pipeline.unwritten.0.extend_from_slice(&frames[place]);
                        pipeline.unwritten.1 += run.len();
                    }
                }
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
            let (pipeline, leader) = (&self.pipelines[&stream.pipeline], self.leader(shard));
            // A node that passes messages on may hold them for as long as an election takes.
            let patience = if pipeline.address.is_some() { SUSPICION } else { 5 * SUSPICION };
            is_unsure |= now - pipeline.heard >= SUSPICION || leader.is_none();
            let has_successor = leader.is_some_and(|leader| {
                Some(leader) != pipeline.address.as_ref() && !self.shunned.contains_key(leader)
            });
            if has_successor && now - pipeline.heard >= patience {
                replaced.push(stream.pipeline);
            }
        }
        for pipeline in replaced {
            self.fail(pipeline, Error::Unreachable("another node has taken over".to_owned()));
        }
        for stream in self.streams.values_mut().filter(|stream| stream.in_flight == 0) {
            let Some(error) = stream.failure.take() else { continue };
            stream.again.drain(..).rev().for_each(|run| stream.waiting.push_front(run));
            is_unsure = true;
            match stream.retry.pause_after(error) {
                Ok(pause) => stream.not_before = now + pause,
                Err(error) => {
                    let error = error.doubted();
                    stream.waiting.drain(..).for_each(|run| self.chunks.answer(run, Err(&error)));
                }
            }
        }
        self.pipelines.retain(|_, pipeline| {
            !pipeline.sent.is_empty() || (!pipeline.is_spent && now - pipeline.heard < IDLE)
        });
        if is_unsure || (now - self.asked >= REFRESH && !self.chunks.is_empty()) {
            self.asked = now;
            self.wanted.notify_one();
        }
    }

    fn handle(&mut self, event: RouterEvent) {
        match event {
            // A topic that was made again has other partitions, and refuses this producer anyway.
            RouterEvent::Routes(routes)
                if self.routes.as_ref().is_some_and(|known| known.shards != routes.shards) => {}
            RouterEvent::Routes(routes) => self.routes = Some(routes),
            RouterEvent::Connected(number) => {
                if let Some(pipeline) = self.pipelines.get_mut(&number) {
                    pipeline.is_connected = true;
                    pipeline.address.as_ref().map(|address| self.shunned.remove(address));
                }
            }
            RouterEvent::Failed(number, error) => self.fail(number, error),
            RouterEvent::Answers(number, answers) => {
                let Some(pipeline) = self.pipelines.get_mut(&number) else { return };
                pipeline.heard = Instant::now();
                for answer in answers {
                    let Some(run) = pipeline.sent.front_mut().and_then(MessageRun::pop) else {
                        return;
                    };
                    pipeline.sent.pop_front_if(|rest| rest.len() == 0);
                    let stream = self.streams.get_mut(&run.shard).expect("a stream never ends");
                    stream.in_flight -= 1;
                    match answer {
                        Err(error) if error.is_transient() => {
                            stream.failure.get_or_insert(*error);
                            stream.again.push(run);
                            pipeline.is_spent = true;
                        }
                        answer => {
                            stream.retry.succeeded();
                            self.chunks.answer(run, answer.as_ref().copied().map_err(Box::as_ref));
                        }
                    }
                }
            }
        }
    }

    fn fail(&mut self, number: u64, error: Error) {
        let Some(pipeline) = self.pipelines.remove(&number) else { return };
        pipeline.task.abort();
        self.shunned.extend(pipeline.address.map(|address| (address, Instant::now() + REFRESH)));
        for run in pipeline.sent {
            let stream = self.streams.get_mut(&run.shard).expect("a stream never ends");
            stream.in_flight -= run.len();
            stream.failure.get_or_insert_with(|| error.clone());
            stream.again.push(run);
        }
    }
}

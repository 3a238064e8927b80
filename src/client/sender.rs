//! A producer's task: writes its chunks, matches the answers, and resends in order.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, timeout};

use super::connection::{Connection, json_of, responses};
use super::dialer::{Dialer, LEADER_GET};
use super::error::Error;
use super::lock::lock;
use super::members::REFRESH;
use super::producer::{Answer, Chunk, Producer, Receipt, Results, Shared};
use super::retry::Retry;
use super::router::Router;
use super::routes::Routes;
use super::topic::{Topic, reach};
use super::watchdog::{Watchdog, watched};
use crate::protocol::{Frame, KeyHash, Op, Published, Reply, Request, Response};

/// An idle connection is closed before the broker would do so, and opened again when needed.
const IDLE: Duration = Duration::from_secs(30);

/// A chunk that does not have all its answers yet.
pub(super) struct Sent {
    pub frames: Bytes,
    pub partitions: Vec<u16>,
    pub has_keys: bool,
    pub results: Arc<Results>,
    pub answers: Vec<Answer>,
    /// How many frames have been walked over, and their size.
    walked: (usize, usize),
}

impl Sent {
    pub fn new(Chunk { frames, partitions, has_keys, results }: Chunk) -> Self {
        Self {
            frames: frames.into(),
            answers: Vec::with_capacity(partitions.len()),
            partitions,
            has_keys,
            results,
            walked: (0, 0),
        }
    }

    fn finish(self, shared: &Shared) {
        self.results.resolve(self.answers);
        shared.finish(&self.results, self.frames.len());
    }

    fn unanswered(&mut self) -> Bytes {
        let (count, bytes) = &mut self.walked;
        while *count < self.answers.len() {
            let frame = Frame::split(&self.frames[*bytes..], usize::MAX).ok().flatten();
            (*count, *bytes) = (*count + 1, *bytes + frame.map_or(0, |frame| frame.wire_bytes()));
        }
        self.frames.slice(*bytes..)
    }

    /// That of the first message that has no answer yet.
    fn receipt(&mut self, published: Published, shared: &Shared) -> Receipt {
        let (usual, hash) = (self.partitions[self.answers.len()], published.options.key_hash);
        let partition = match hash {
            KeyHash::Fnv1a32 => usual,
            _ => shared.partition(&self.unanswered(), usual, hash),
        };
        Receipt::new(partition, published)
    }
}

struct Sender {
    shared: Arc<Shared>,
    dialer: Arc<Dialer>,
    name: String,
    topic_id: u16,
    sent: VecDeque<Sent>,
    retry: Retry,
}

/// Makes a producer, and spawns its task.
pub(super) fn start(dialer: Arc<Dialer>, name: String, topic: Topic) -> Result<Producer, Error> {
    let (producer, shared) = Producer::new(topic)?;
    tokio::spawn(run(Sender::new(shared, dialer, name, topic.id)));
    Ok(producer)
}

async fn run(mut sender: Sender) {
    loop {
        while sender.take_chunks() == 0 && sender.sent.is_empty() {
            if lock(&sender.shared.queue).handles == 0 && sender.take_chunks() == 0 {
                return;
            } else if sender.sent.is_empty() {
                sender.rest().await;
            }
        }
        // A new connection has no retry fence, and resending from the first unanswered seq means
        // that nothing can overtake.
        if let Err(error) = sender.run_connection().await {
            sender.dialer.learn(&error);
            if let Err(error) = sender.retry.after(error).await {
                sender.fail_all(&error.doubted());
            }
        }
    }
}

impl Sender {
    fn new(shared: Arc<Shared>, dialer: Arc<Dialer>, name: String, topic_id: u16) -> Self {
        Self { retry: dialer.retry(), shared, dialer, name, topic_id, sent: VecDeque::new() }
    }

    /// Moves the queued chunks to `sent`, and returns how many there were.
    fn take_chunks(&mut self) -> usize {
        let chunks = std::mem::take(&mut lock(&self.shared.queue).chunks);
        let count = chunks.len();
        self.sent.extend(chunks.into_iter().map(Sent::new));
        count
    }

    /// Waits for a message, with no connection. Meanwhile it keeps up with the members, if there
    /// are any.
    async fn rest(&self) {
        let refresh = async {
            tokio::time::sleep(5 * REFRESH).await;
            if lock(&self.dialer.members).take_turn(5 * REFRESH) {
                _ = timeout(REFRESH, self.dialer.dial()).await;
            }
        };
        tokio::select! {
            () = self.shared.queued.notified() => {}
            () = refresh => {}
        }
    }

    /// Uses one connection until it is idle or fails. In a spread cluster, a router takes over for
    /// good.
    async fn run_connection(&mut self) -> Result<(), Error> {
        let (mut connection, _) = reach(&self.dialer, &self.name, Some(self.topic_id)).await?;
        if connection.is_spread {
            let routes =
                watched(&self.dialer, connection.epoch, Routes::ask(&mut connection, &self.name))
                    .await?;
            let router = Router::new(
                (self.shared.clone(), self.dialer.clone()),
                self.name.clone(),
                routes,
                connection,
            );
            router.run(std::mem::take(&mut self.sent)).await;
            return Ok(());
        }
        connection.bulk.extend(self.sent.iter_mut().map(Sent::unanswered));
        let (mut watchdog, shared) = (Watchdog::new(self.dialer.clone()), self.shared.clone());
        let mut used = Instant::now();
        loop {
            if lock(&self.dialer.members).take_turn(REFRESH) {
                let mut frame = Vec::new();
                Request::Admin(LEADER_GET).encode(&mut frame);
                connection.bulk.push_back(frame.into());
            }
            let (was_idle, taken) = (self.sent.is_empty(), self.take_chunks());
            let first_new = self.sent.len() - taken;
            connection.bulk.extend(self.sent.range_mut(first_new..).map(Sent::unanswered));
            if self.sent.is_empty() {
                let ends = lock(&shared.queue).handles == 0;
                tokio::select! {
                    biased;
                    () = std::future::ready(()), if ends => return Ok(()),
                    exchanged = connection.exchange() => match exchanged.and_then(|()| self.read(&mut connection)) {
                        Ok(()) => continue,
                        Err(_) => return Ok(()),
                    },
                    () = shared.queued.notified() => continue,
                    () = tokio::time::sleep(REFRESH) => match used.elapsed() < IDLE {
                        true => continue,
                        false => return Ok(()),
                    },
                }
            } else if was_idle {
                watchdog.reset(connection.epoch);
            }
            used = Instant::now();
            let epoch = connection.epoch;
            tokio::select! {
                biased;
                exchanged = connection.exchange() => {
                    exchanged?;
                    self.read(&mut connection)?;
                    watchdog.reset(connection.epoch);
                }
                () = shared.queued.notified() => {}
                error = watchdog.expired(epoch) => return Err(error),
            }
        }
    }

    fn read(&mut self, connection: &mut Connection) -> Result<(), Error> {
        for response in responses(&connection.frames()?) {
            let (response, mut sent) = (response?, self.sent.front_mut());
            let answer = match (response, &mut sent) {
                (Response::Ok(Reply::Published(published)), Some(sent)) => {
                    Ok(sent.receipt(published, &self.shared))
                }
                (Response::Ok(reply @ Reply::Admin(_)), _) => {
                    json_of(reply)
                        .iter()
                        .for_each(|answer| lock(&self.dialer.members).learn(answer));
                    continue;
                }
                (Response::Err(refusal), _) => match Error::answered(refusal) {
                    error
                        if error.is_transient()
                            || refusal.code.closes()
                            || refusal.request_op != Op::Publish =>
                    {
                        return Err(error);
                    }
                    error => Err(Box::new(error)),
                },
                _ => return Err(Error::unexpected()),
            };
            sent.ok_or_else(Error::unexpected)?.answers.push(answer);
            self.retry.succeeded();
            if let Some(done) =
                self.sent.pop_front_if(|sent| sent.answers.len() == sent.partitions.len())
            {
                done.finish(&self.shared);
            }
        }
        Ok(())
    }

    /// Fails every unanswered message. Any of them may have been stored all the same, by an earlier
    /// try or by a shard whose answer never came.
    fn fail_all(&mut self, error: &Error) {
        self.take_chunks();
        for mut sent in self.sent.drain(..) {
            sent.answers.resize(sent.partitions.len(), Err(Box::new(error.clone())));
            sent.finish(&self.shared);
        }
    }
}

/// If the runtime shuts down first, this fails the pending receipts so that nothing waits for ever.
impl Drop for Sender {
    fn drop(&mut self) {
        lock(&self.shared.queue).ended = true;
        self.fail_all(&Error::runtime_gone());
    }
}

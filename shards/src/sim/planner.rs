//! A client that schedules bursts of messages with mixed delays, repeats itself by seq and by dedup
//! id, and cancels some.

use std::collections::{BTreeMap, BTreeSet};

use super::clients::{Client, Link};
use crate::content::message::Content;
use crate::messages::{
    AdminAnswer, AdminRequest, Extras, Op, Outcome, Publish, Query, QueryAnswer, Requests,
    ToConnection, ToShard,
};
use crate::model::{DedupId, Origin, ShardId};
use crate::state::Partition;

/// Nobody reads this topic, so it keeps every message that has come due.
pub const TIMED: &str = "timed";
/// The messages with this key are due long after any run has ended, or cancelled before that.
const DOOMED: &[u8] = b"doomed";
const DELAYS_MS: [u64; 5] = [0, 1, 90, 700, 2500];
const BURST_MAX: u64 = 8;

#[derive(Clone, Copy, Debug)]
struct Job {
    partition: u16,
    delay_ms: u64,
    /// When it was first sent, plus its delay.
    earliest_ms: u64,
    has_receipt: bool,
}

/// What was scheduled, by the number that is its value.
#[derive(Default)]
pub struct Plans(BTreeMap<u64, Job>);

impl Plans {
    pub fn check_not_early(&self, number: u16, partition: &Partition, now_ms: u64) {
        let due =
            self.0.values().filter(|job| job.partition == number && job.earliest_ms <= now_ms);
        assert!(partition.last <= due.count() as u64, "a scheduled message came early, or twice");
    }

    /// Checks the values that a partition holds, in order, once nothing is scheduled any more.
    pub fn check_arrived(&self, number: u16, arrived: &[u64]) {
        for delay_ms in DELAYS_MS {
            let has_this_delay = |job: &Job| (job.partition, job.delay_ms) == (number, delay_ms);
            let sent = self.0.iter().filter(|(at, job)| {
                has_this_delay(job) && (job.has_receipt || arrived.contains(at))
            });
            let came = arrived.iter().filter(|at| has_this_delay(&self.0[*at]));
            assert!(
                sent.map(|(at, _)| at).eq(came),
                "delay {delay_ms} in partition {number}: {arrived:?}"
            );
        }
    }
}

/// Half of the jobs are deduplicated by their seq, and half by their dedup id.
fn has_seq(number: u64) -> bool {
    number % 2 == 1
}

#[derive(Default)]
pub struct Planner {
    last: u64,
    /// The jobs that it sends until they have receipts.
    unanswered: BTreeSet<u64>,
    /// The jobs that each shard has yet to answer for. A doomed one has the number 0.
    sent: BTreeMap<ShardId, Vec<u64>>,
    is_cancelling: bool,
    /// Whether a doomed message may be scheduled.
    has_doomed: bool,
}

impl Planner {
    /// Sends each shard all its jobs at once, so that one entry takes them to several buckets.
    fn send(&mut self, jobs: Vec<(u64, Job)>, link: &mut Link<'_>) {
        let mut by_shard = BTreeMap::new();
        for (number, job) in jobs {
            let shard = link.route.shards[usize::from(job.partition)];
            let empty = || Requests { connection: link.id, ops: Vec::new(), contents: Vec::new() };
            let requests = by_shard.entry(shard).or_insert_with(empty);
            let key = if number == 0 { DOOMED } else { TIMED.as_bytes() };
            let value = &number.to_le_bytes();
            let content_bytes = Content::new(key, &[], value).encode(&mut requests.contents);
            let (origin, id) = match has_seq(number) {
                true => (Origin { producer: 9, seq: number }, None),
                false => (Origin::default(), (number > 0).then(|| DedupId::of(value))),
            };
            let partition = link.route.topic.partition(job.partition);
            let extras = Extras { delay_ms: job.delay_ms, id, ..Extras::default() };
            requests.ops.push(Op::Job(Publish { partition, origin, content_bytes }, extras));
            self.sent.entry(shard).or_default().push(number);
        }
        for (shard, requests) in by_shard {
            link.send(shard, ToShard::Requests(requests));
        }
    }

    fn send_planned(&mut self, numbers: Vec<u64>, link: &mut Link<'_>) {
        let plans = &link.world.oracle.plans.0;
        self.send(numbers.into_iter().map(|number| (number, plans[&number])).collect(), link);
    }

    fn on_outcome(&mut self, number: u64, outcome: Outcome, link: &mut Link<'_>) {
        let oracle = &mut link.world.oracle;
        match outcome {
            Outcome::Refused(error) if error.is_fencing() => return link.hang_up = true,
            Outcome::Stored { deduplicated, .. } | Outcome::Scheduled { deduplicated } => {
                let job = oracle.plans.0.get_mut(&number);
                let is_repeat =
                    job.is_some_and(|job| std::mem::replace(&mut job.has_receipt, true));
                assert!(
                    deduplicated || !is_repeat || oracle.is_ruined,
                    "job {number} is stored twice"
                );
                link.world.count(if is_repeat { "scheduled again" } else { "scheduled" });
            }
            other => assert!(oracle.is_ruined, "job {number} got {other:?}"),
        }
        self.unanswered.remove(&number);
    }
}

fn random_job(link: &mut Link<'_>) -> Job {
    let partition = link.world.rng.u16(..link.route.shards.len() as u16);
    let delay_ms = DELAYS_MS[link.world.rng.usize(..DELAYS_MS.len())];
    Job { partition, delay_ms, earliest_ms: link.world.ms + delay_ms, has_receipt: false }
}

impl Client for Planner {
    fn topic(&self) -> String {
        TIMED.to_owned()
    }

    fn connected(&mut self, _: &mut Link<'_>) {
        self.sent.clear();
        self.is_cancelling = false;
    }

    fn on_message(&mut self, message: ToConnection, link: &mut Link<'_>) {
        self.is_cancelling = false;
        match message {
            ToConnection::Answers { shard, outcomes } => {
                let numbers = self.sent.remove(&shard).expect("every answer has its request");
                for (number, outcome) in numbers.into_iter().zip(outcomes) {
                    self.on_outcome(number, outcome, link);
                }
            }
            ToConnection::Answer(Ok(AdminAnswer::QueryAnswers(answers))) => {
                self.has_doomed = link.world.is_stormy();
                if answers.iter().any(|answer| matches!(answer, QueryAnswer::Cancelled(1..))) {
                    link.world.count("cancelled");
                }
            }
            _ => {}
        }
    }

    fn act(&mut self, link: &mut Link<'_>) {
        if self.is_waiting() || !link.world.one_in(6) {
            return;
        }
        if !self.unanswered.is_empty() {
            return self.send_planned(self.unanswered.iter().copied().collect(), link);
        }
        let is_stormy = link.world.is_stormy();
        match link.world.rng.u8(..10) {
            draw if self.has_doomed && (draw == 0 || !is_stormy) => {
                let cancel =
                    |number| (link.route.topic.partition(number), Query::Cancel(DOOMED.to_vec()));
                let partitions = 0..link.route.shards.len() as u16;
                link.ask(AdminRequest::Query(partitions.map(cancel).collect()));
                self.is_cancelling = true;
            }
            _ if !is_stormy => {}
            1 => {
                self.has_doomed = true;
                let job = Job { delay_ms: Extras::DELAY_MAX_MS, ..random_job(link) };
                self.send(vec![(0, job)], link);
            }
            // As a client would that has lost its receipts.
            2 | 3 => {
                let recent = self.last.saturating_sub(2 * BURST_MAX) + 1..=self.last;
                self.send_planned(recent.filter(|number| has_seq(*number)).collect(), link);
            }
            _ => {
                for _ in 0..link.world.rng.u64(1..=BURST_MAX) {
                    let job = random_job(link);
                    self.last += 1;
                    link.world.oracle.plans.0.insert(self.last, job);
                    self.unanswered.insert(self.last);
                }
                self.send_planned(self.unanswered.iter().copied().collect(), link);
            }
        }
    }

    fn is_waiting(&self) -> bool {
        self.is_cancelling || !self.sent.is_empty()
    }

    fn is_done(&self) -> bool {
        self.unanswered.is_empty() && !self.has_doomed
    }
}

//! A client that schedules messages, repeats itself by seq and by dedup id, and cancels some.

use std::collections::BTreeMap;

use super::clients::{Client, Link};
use crate::content::message::Content;
use crate::mail::{
    AdminAnswer, AdminRequest, Extras, Op, Outcome, Publish, Query, QueryAnswer, Requests,
    ToConnection, ToShard,
};
use crate::model::{DedupId, Origin};
use crate::state::Partition;

/// Nobody reads it, so it keeps all that has come due.
pub const TIMED: &str = "timed";
/// The messages with this key are due long after any run has ended, or cancelled before that.
const DOOMED: &[u8] = b"doomed";
const DELAYS_MS: [u64; 5] = [0, 1, 90, 700, 2500];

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

    /// Takes the values of a partition, in order, once nothing waits any more.
    pub fn check_arrived(&self, number: u16, arrived: &[u64]) {
        for delay_ms in DELAYS_MS {
            let own = |job: &Job| (job.partition, job.delay_ms) == (number, delay_ms);
            let sent = self
                .0
                .iter()
                .filter(|(at, job)| own(job) && (job.has_receipt || arrived.contains(at)));
            let came = arrived.iter().filter(|at| own(&self.0[*at]));
            assert!(
                sent.map(|(at, _)| at).eq(came),
                "delay {delay_ms} in partition {number}: {arrived:?}"
            );
        }
    }
}

#[derive(Default)]
pub struct Planner {
    last: u64,
    /// The job that it sends until that has a receipt.
    unanswered: Option<u64>,
    waiting: bool,
    /// Whether a doomed message may be scheduled.
    has_doomed: bool,
}

impl Planner {
    fn send(&mut self, (number, job): (u64, Job), key: &[u8], link: &mut Link<'_>) {
        let (mut contents, value) = (Vec::new(), &number.to_le_bytes());
        let content_bytes = Content::new(key, &[], value).encode(&mut contents);
        // Half are known again by their seq, and half by their id.
        let (origin, id) = match number % 2 {
            1 => (Origin { producer: 9, seq: number }, None),
            _ => (Origin::default(), (number > 0).then(|| DedupId::of(value))),
        };
        let publish =
            Publish { partition: link.route.topic.partition(job.partition), origin, content_bytes };
        let ops = vec![Op::Job(publish, Extras { delay_ms: job.delay_ms, id, queue: None })];
        let shard = link.route.shards[usize::from(job.partition)];
        link.send(shard, ToShard::Requests(Requests { connection: link.id, ops, contents }));
        self.waiting = true;
    }
}

impl Client for Planner {
    fn topic(&self) -> String {
        TIMED.to_owned()
    }

    fn connected(&mut self, _: &mut Link<'_>) {
        self.waiting = false;
    }

    fn on_mail(&mut self, mail: ToConnection, link: &mut Link<'_>) {
        self.waiting = false;
        match mail {
            ToConnection::Answers { outcomes, .. } => match outcomes[0] {
                Outcome::Refused(refusal) if refusal.is_fencing() => link.hang_up = true,
                Outcome::Refused(refusal) => {
                    assert!(link.world.oracle.is_ruined, "{refusal:?}");
                    self.unanswered = None;
                }
                _ => {
                    link.world.count("scheduled");
                    let job = self
                        .unanswered
                        .take()
                        .and_then(|at| link.world.oracle.plans.0.get_mut(&at));
                    job.into_iter().for_each(|job| job.has_receipt = true);
                }
            },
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
        let (is_stormy, partitions) = (link.world.is_stormy(), link.route.shards.len() as u16);
        let (partition, delay_ms) =
            (link.world.rng.u16(..partitions), DELAYS_MS[link.world.rng.usize(..5)]);
        let job =
            Job { partition, delay_ms, earliest_ms: link.world.ms + delay_ms, has_receipt: false };
        if self.waiting || !link.world.one_in(4) {
            return;
        }
        match (self.unanswered, link.world.rng.u8(..10)) {
            (Some(number), _) => {
                self.send((number, link.world.oracle.plans.0[&number]), TIMED.as_bytes(), link)
            }
            (None, draw) if self.has_doomed && (draw == 0 || !is_stormy) => {
                let cancel =
                    |number| (link.route.topic.partition(number), Query::Cancel(DOOMED.to_vec()));
                link.ask(AdminRequest::Query((0..partitions).map(cancel).collect()));
                self.waiting = true;
            }
            (None, 1) if is_stormy => {
                self.has_doomed = true;
                self.send((0, Job { delay_ms: Extras::DELAY_MAX_MS, ..job }), DOOMED, link);
            }
            (None, _) if is_stormy => {
                self.last += 1;
                link.world.oracle.plans.0.insert(*self.unanswered.insert(self.last), job);
            }
            _ => {}
        }
    }

    fn is_waiting(&self) -> bool {
        self.waiting
    }

    fn is_done(&self) -> bool {
        self.unanswered.is_none() && !self.has_doomed
    }
}

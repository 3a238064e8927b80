//! The scheduler, with a state and the batches of its buckets, but no log.

use mortarmq_storage::record::{Batch, Record, records};

use super::*;
use crate::content::message::{Content, origins};
use crate::model::{ShardId, StreamKind};
use crate::partition::query::Query;
use crate::replication::fixtures::at;
use crate::shard::fixtures::{CONNECTION, TOPIC, state};
use crate::stored::decode;

const HOUR_MS: u64 = 3_600_000;

struct Rig {
    scheduler: Scheduler,
    state: ShardState,
    proposal: Proposal,
    in_buckets: Vec<Batch>,
    /// The keys of the messages that have joined their partition.
    arrived: Vec<u8>,
}

fn scheduler() -> Scheduler {
    let mut scheduler = Scheduler::new(0);
    scheduler.set_budget(1 << 20);
    scheduler
}

impl Rig {
    /// Each message has a key of one byte, and a delay.
    fn with(messages: &[(u8, u64)]) -> Self {
        let (proposal, in_buckets, arrived) = Default::default();
        let mut rig =
            Self { scheduler: scheduler(), state: state(), proposal, in_buckets, arrived };
        for &(key, delay_ms) in messages {
            let (mut content, due_ms) = (Vec::new(), at(delay_ms).unix_ms());
            Content { key: &[key], ..Content::default() }.encode(&mut content);
            let envelope = Delayed {
                partition: 0,
                due_ms,
                is_idempotent: false,
                serial: 0,
                content: &content,
            };
            let slot = Slot::first(delay_ms, due_ms);
            rig.scheduler.schedule(TOPIC, slot, Origin::default(), &envelope, &mut rig.proposal);
        }
        rig
    }

    fn commit(&mut self) {
        for record in records(&self.proposal.seal(0)) {
            match record.unwrap() {
                Record::Control(bytes) => {
                    _ = self.state.apply(decode(&bytes).unwrap(), &mut Vec::new())
                }
                Record::Batch(batch)
                    if let StreamKind::Bucket(id) = StreamKind::of(batch.header.stream) =>
                {
                    self.state.append_scheduled(id, &batch).unwrap();
                    self.in_buckets.push(batch);
                }
                Record::Batch(batch) => {
                    self.state.append(&batch, origins(&batch));
                    self.arrived.extend(Messages::of(&batch).map(|message| message.content.key[0]));
                }
            }
        }
    }

    fn finish(&mut self, read: Read, result: ReadResult, now_ms: u64) {
        let proposal = Some(&mut self.proposal);
        match read.purpose {
            Purpose::Drain(topic, id, step_downs) => self.scheduler.drain(
                (topic, id, step_downs),
                result,
                &self.state,
                proposal,
                at(now_ms),
            ),
            Purpose::Search(reply_to, id) => {
                self.scheduler.searched((reply_to, id), result, proposal)
            }
            other => panic!("the scheduler does not read for {other:?}"),
        }
    }

    /// Does all that is due from this time to a few milliseconds later, and returns what has arrived.
    fn run(&mut self, from_ms: u64) -> &[u8] {
        for now_ms in from_ms..from_ms + 10 {
            self.commit();
            while let Some(read) = self.scheduler.poll_read(&self.state, at(now_ms)) {
                let is_wanted = |batch: &&Batch| {
                    batch.header.stream == read.stream && batch.header.last() >= read.from
                };
                let batches = self.in_buckets.iter().filter(is_wanted).cloned().collect();
                self.finish(read, Ok(batches), now_ms);
                self.commit();
            }
        }
        &self.arrived
    }

    fn ask(&mut self, query: Query) -> QueryAnswer {
        self.scheduler.search(ReplyTo::new(CONNECTION, 1), TOPIC, query, ShardId(0), 0);
        self.run(0);
        self.scheduler.poll_ended().unwrap().1.unwrap()
    }
}

#[test]
fn a_message_arrives_once_and_not_early_however_far_off_it_was() {
    for delay_ms in [20, 5000, HOUR_MS, 400 * 24 * HOUR_MS] {
        let mut rig = Rig::with(&[(1, delay_ms)]);
        assert_eq!(rig.run(delay_ms - 10), [0; 0], "{delay_ms}");
        assert_eq!(rig.run(delay_ms + 32), [1], "{delay_ms}");
        assert_eq!((rig.state.schedule.totals(TOPIC), rig.scheduler.due_ms(at(0))), ((0, 0), None));
    }
}

#[test]
fn messages_that_are_all_overdue_arrive_in_the_order_of_their_times() {
    let mut rig = Rig::with(&[(4, HOUR_MS), (2, 5000), (1, 100), (3, 5000)]);
    assert_eq!(rig.run(2 * HOUR_MS), [1, 2, 3, 4]);
}

#[test]
fn a_bucket_is_not_read_before_it_is_committed() {
    let mut rig = Rig::with(&[(1, 100)]);
    assert!(rig.scheduler.poll_read(&rig.state, at(200)).is_none());
    assert_eq!(rig.run(201), [1]);
}

#[test]
fn a_read_that_failed_is_tried_again_after_a_pause() {
    let mut rig = Rig::with(&[(1, 100)]);
    rig.commit();
    let read = rig.scheduler.poll_read(&rig.state, at(200)).unwrap();
    rig.finish(read, Err(RequestError::Busy), 200);
    assert_eq!(rig.run(200 + RETRY_MS - 10), [0; 0]);
    assert_eq!(rig.run(200 + RETRY_MS), [1]);
}

#[test]
fn a_new_leader_goes_on_from_the_state_alone() {
    let mut rig = Rig::with(&[(1, 100), (2, HOUR_MS)]);
    rig.run(200);
    rig.scheduler = scheduler();
    rig.scheduler.start_serving(&rig.state);
    assert_eq!(rig.run(2 * HOUR_MS), [1, 2]);
}

#[test]
fn a_cancel_takes_every_message_of_its_key_and_no_other() {
    let mut rig = Rig::with(&[(1, 100), (2, 100), (1, HOUR_MS), (3, HOUR_MS)]);
    assert!(matches!(rig.ask(Query::Cancel(vec![1])), QueryAnswer::Cancelled(2)));
    assert_eq!(rig.run(2 * HOUR_MS), [2, 3]);
}

#[test]
fn a_listing_gives_the_soonest_first_and_goes_on_from_where_it_ended() {
    let (mut rig, mut after, mut pages) =
        (Rig::with(&[(3, HOUR_MS), (2, 5000), (1, 100)]), [0; 4], Vec::new());
    for _ in 0..2 {
        let QueryAnswer::Scheduled(page) = rig.ask(Query::Scheduled { key: None, after, limit: 2 })
        else {
            panic!("a listing is answered with one");
        };
        after = page.last().unwrap().rank;
        pages.push(Vec::from_iter(page.iter().map(|message| message.key[0])));
    }
    assert_eq!(pages, [vec![1, 2], vec![3]]);
}

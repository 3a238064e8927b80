//! Scheduled messages come once, through retries, slow reads and restarts.

use futures_lite::future::{block_on, poll_once};
use mortarmq_storage::disk::SimDisk;

use super::*;
use crate::content::message::Messages;
use crate::model::Origin;
use crate::partition::publish::{Extras, Op, Publish, Requests};
use crate::replication::fixtures::at;
use crate::shard::fixtures::{CONNECTION, FROM, content, log_on};
use crate::shard::record::ControlRecord;

const REPEAT: Outcome = Outcome::Scheduled { deduplicated: true };

impl Rig {
    /// Sends one producer's seqs at once, each with its delay. A value is its seq, `bytes` times.
    fn schedule(&mut self, jobs: &[(u8, u64)], bytes: usize) -> Vec<Outcome> {
        let mut requests = Requests { connection: CONNECTION, ops: vec![], contents: vec![] };
        for &(seq, delay_ms) in jobs {
            let (content, origin) =
                (content(&vec![seq; bytes]), Origin { producer: 7, seq: seq.into() });
            let publish =
                Publish { partition: PARTITION, origin, content_bytes: content.len() as u32 };
            requests.ops.push(Op::Job(publish, Extras { delay_ms, id: None, ..Extras::default() }));
            requests.contents.extend(content);
        }
        self.shard.handle(ShardMessage::Client(FROM, ToShard::Requests(requests)));
        self.commit()
    }

    /// Carries out the shard's next read, if it wants one.
    fn read(&mut self) -> bool {
        let Some((read, _)) = self.shard.poll_read() else { return false };
        let batches = block_on(self.log.read(read.stream, read.from, read.max_bytes));
        self.shard.loaded(read, Ok(batches.unwrap()));
        true
    }

    /// Lets everything fall due, and returns the seqs that the partition then has.
    fn arrivals(&mut self) -> Vec<u8> {
        for ms in (10_000..10_020).step_by(2) {
            self.shard.set_time(at(ms), 0);
            while self.read() {
                self.commit();
            }
        }
        let mut seqs = Vec::new();
        while (seqs.len() as u64) < self.log.last(PARTITION.stream()) {
            let read = self.log.read(PARTITION.stream(), seqs.len() as u64 + 1, 0);
            let batches = block_on(read).unwrap();
            seqs.extend(Messages::of(&batches[0]).map(|message| message.content.value[0]));
        }
        seqs
    }
}

fn rig_on(disk: &SimDisk) -> Rig {
    let mut rig = Rig::serving_on(log_on(disk));
    rig.shard.set_time(at(0), 0);
    rig
}

#[test]
fn seqs_that_one_entry_takes_to_several_buckets_are_all_known_again() {
    let mut rig = rig_on(&SimDisk::new(0));
    let jobs = [(1, 100), (2, 1000), (3, 2500), (4, 100), (5, 0), (6, 1000)];
    rig.schedule(&jobs, 1);
    rig.shard.step_down();
    rig.shard.lead(2);
    rig.commit();
    let plain = Outcome::Stored { sequence: 1, commit_sequence: 1, deduplicated: true };
    assert_eq!(rig.schedule(&jobs, 1), [REPEAT, REPEAT, REPEAT, REPEAT, plain, REPEAT]);
    assert_eq!(rig.arrivals(), [5, 1, 4, 2, 6, 3]);
}

#[test]
fn a_producer_that_still_publishes_keeps_its_scheduled_seqs() {
    let mut rig = rig_on(&SimDisk::new(0));
    rig.schedule(&[(1, 100)], 1);
    rig.shard.set_time(at(50), 0);
    rig.schedule(&[(2, 0)], 1);
    rig.shard.decide([ControlRecord::ForgetProducers(at(25).unix_ms())]);
    rig.commit();
    assert_eq!(rig.schedule(&[(1, 100)], 1), [REPEAT]);
}

#[test]
fn a_read_that_outlasts_a_step_down_and_an_election_loses_nothing() {
    let disk = SimDisk::new(0);
    let mut rig = rig_on(&disk);
    // Each takes a read of its own.
    rig.schedule(&[(1, 10), (2, 10), (3, 10)], 150_000);
    rig.shard.set_time(at(100), 0);
    assert!(rig.read());
    disk.set_faults(|faults| faults.hold_next_read = true);
    let (read, _) = rig.shard.poll_read().unwrap();
    let mut held = Box::pin(rig.log.read(read.stream, read.from, read.max_bytes));
    assert!((0..100).all(|_| block_on(poll_once(&mut held)).is_none()));

    // The move of the first message was never proposed, and so is undone.
    rig.shard.step_down();
    rig.shard.lead(2);
    rig.commit();
    disk.set_faults(|faults| faults.holds_read = false);
    rig.shard.loaded(read, Ok(block_on(held).unwrap()));
    assert_eq!(rig.arrivals(), [1, 2, 3]);
}

#[test]
fn a_saved_state_has_the_time_of_its_last_message() {
    let mut rig = rig_on(&SimDisk::new(0));
    rig.shard.set_time(at(700), 0);
    rig.schedule(&[(1, 100)], 1);
    let mut restarted = Shard::new(ShardId(0), Policy::default(), 0);
    restarted.restore(&rig.shard.save()).unwrap();
    assert_eq!(restarted.state().clock.last.time_us, at(700).unix_us);
}

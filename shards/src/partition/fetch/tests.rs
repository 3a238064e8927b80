//! Fetches of a backlog that lies in a log, with and without sweeps.

use futures_lite::future::block_on;
use mortarmq_storage::Log;

use super::{Fetch, FetchContext, Fetches, Slices};
use crate::messages::ToConnection;
use crate::model::{Origin, RequestError, ShardId};
use crate::partition::cache::{Purpose, Sweeps, Tail};
use crate::partition::publish::Proposal;
use crate::shard::fixtures::{
    CONNECTION, TOPIC, append, commit, content, empty_log, to_connections,
};
use crate::shard::{Command, ControlRecord, Outgoing, ShardState};

const PARTITIONS: u16 = 40;

struct Rig {
    state: ShardState,
    log: Log,
    fetches: Fetches,
    sweeps: Sweeps,
    out: Outgoing,
    error: Option<RequestError>,
    /// Where the reader is in each partition.
    next: Vec<u64>,
    /// How often a partition has been read by itself.
    reads: usize,
}

impl Rig {
    /// The first partition has a third of the messages, and the others are chosen at random.
    fn new(seed: u64) -> Self {
        let (mut state, log, mut proposal) =
            (ShardState::default(), empty_log(), Proposal::default());
        let numbers = (0..PARTITIONS).collect();
        let create = Command::CreateTopic { topic: TOPIC, numbers, total: PARTITIONS };
        state.apply(ControlRecord::Command(1, create), &mut Vec::new());
        let mut random = fastrand::Rng::with_seed(seed);
        for index in 1..=400 {
            for at in 0..30 {
                let number = if at % 3 == 0 { 0 } else { random.u16(1..PARTITIONS) };
                let mut appender = proposal.appender(TOPIC.partition(number), &state).unwrap();
                appender.push(Origin::default(), &content(&[7; 200]));
            }
            commit(&mut state, &append(&log, index, proposal.seal(index)).payload);
        }
        let mut sweeps = Sweeps::default();
        sweeps.set_budget(1 << 20);
        let (fetches, out, next) =
            (Fetches::default(), Outgoing::new(ShardId(0)), vec![1; PARTITIONS.into()]);
        Self { state, log, fetches, sweeps, out, error: None, next, reads: 0 }
    }

    fn act(&mut self, act: impl FnOnce(&mut Fetches, &mut FetchContext<'_>, &mut Outgoing)) {
        let Self { state, sweeps, .. } = self;
        let tail = &Tail::default();
        let mut context = FetchContext { state, tail, sweeps, error: self.error, ahead_us: 0 };
        act(&mut self.fetches, &mut context, &mut self.out);
    }

    fn begin(&mut self, each_bytes: usize, max_bytes: usize) {
        let wanted =
            (0..).zip(&self.next).map(|(at, from)| (TOPIC.partition(at), *from, each_bytes));
        let fetch = Fetch {
            connection: CONNECTION,
            client: Some(1),
            partitions: wanted.collect(),
            max_bytes,
        };
        self.act(|fetches, on, out| fetches.begin(0, fetch, on, out));
    }

    /// Does the disk's work, and returns the answer.
    fn finish(&mut self) -> Slices {
        for _ in 0..1000 {
            while let Some((id, work)) = self.sweeps.poll_work(0) {
                self.sweeps.finish(id, block_on(work.run(self.log.clone())).unwrap(), 0);
            }
            self.act(Fetches::resume);
            while let Some(read) = self.fetches.poll_read() {
                let Purpose::Fetch(connection, at) = read.purpose else { unreachable!() };
                let batches = block_on(self.log.read(read.stream, read.from, read.max_bytes));
                self.fetches.loaded(
                    (connection, at),
                    Ok(batches.unwrap()),
                    &self.state,
                    &mut self.out,
                );
                self.reads += 1;
            }
            if let Some(ToConnection::Fetched(slices)) = to_connections(self.out.drain()).next() {
                return slices;
            }
        }
        panic!("the fetch is never answered");
    }

    /// Returns whether it brought anything.
    fn fetch(&mut self, each_bytes: usize, max_bytes: usize) -> bool {
        self.begin(each_bytes, max_bytes);
        let (slices, before) = (self.finish(), self.next.clone());
        for ((id, slice), next) in slices.into_iter().zip(&mut self.next) {
            for batch in slice.unwrap().batches {
                assert_eq!((batch.header.stream, batch.header.first), (id.stream(), *next));
                *next = batch.header.last() + 1;
            }
        }
        self.next != before
    }

    #[track_caller]
    fn read_to_the_end(&mut self, each_bytes: usize, max_bytes: usize) {
        (0..10_000).find(|_| !self.fetch(each_bytes, max_bytes)).expect("it ends");
        let ends = (0..PARTITIONS).map(|at| self.state.last_of(TOPIC.partition(at)).unwrap() + 1);
        assert_eq!(self.next, Vec::from_iter(ends));
    }
}

#[test]
fn uneven_partitions_stay_abreast_so_that_none_is_read_by_itself() {
    for (seed, (each_bytes, max_bytes)) in
        (0..).zip([(1 << 20, 1 << 20), (1, 1 << 20), (4000, 50_000)])
    {
        let mut rig = Rig::new(seed);
        rig.read_to_the_end(each_bytes, max_bytes);
        assert_eq!(rig.reads, 0);
    }
}

#[test]
fn a_reader_gets_everything_though_it_jumps_back_and_its_sweep_loses_its_memory() {
    let mut rig = Rig::new(9);
    (0..20).for_each(|_| assert!(rig.fetch(1 << 20, 50_000)));
    rig.next[5] = 1;
    (0..5).for_each(|_| assert!(rig.fetch(1 << 20, 100_000)));
    assert!(rig.next[5] > 1, "one that is behind the sweep does not wait for its end");
    rig.sweeps.set_budget(0);
    rig.read_to_the_end(1 << 20, 100_000);
}

#[test]
fn a_fetch_that_waits_for_a_sweep_is_refused_when_the_leader_steps_down() {
    let mut rig = Rig::new(0);
    rig.begin(1 << 20, 1 << 20);
    assert_eq!(rig.out.drain().count(), 0);
    rig.sweeps.clear();
    rig.error = Some(RequestError::ReadOnly);
    assert!(rig.finish().iter().all(|(_, slice)| matches!(slice, Err(RequestError::ReadOnly))));
}

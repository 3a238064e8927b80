//! The log's promises, on the simulated disk.

mod crashes;
mod damage;
mod growing;
mod reclaiming;
mod sweeping;

use std::rc::Rc;
use std::task::{Context, Waker};

use bytes::Bytes;
use futures_lite::future::block_on;
use mortarmq_storage::disk::SimDisk;
use mortarmq_storage::record::{BatchHeader, PayloadWriter, StreamId};
use mortarmq_storage::{Entry, HardState, Log, OnDamage, Options, Recovered, Result};

const OPTIONS: Options = Options {
    segment_bytes: 64 << 10,
    salt: 0x5eed,
    on_damage: OnDamage::Refuse,
    open_files: 8,
    read_only: false,
};

fn open(disk: &SimDisk) -> Result<(Log, Recovered)> {
    block_on(Log::open(Rc::new(disk.clone()), OPTIONS))
}

fn body(stream: u64, sequence: u64, bytes: usize) -> Vec<u8> {
    format!("<{stream}:{sequence}>").bytes().cycle().take(bytes).collect()
}

/// An entry with one item, whose sequence is the entry's index, for each stream and size.
fn entry(index: u64, term: u64, items: &[(u64, usize)]) -> Entry {
    let mut payload = PayloadWriter::default();
    for &(stream, bytes) in items {
        let header =
            BatchHeader { stream: StreamId(stream), first: index, count: 1, appended_us: index };
        payload.batch(header, |out| out.extend(body(stream, index, bytes)));
    }
    payload.control(&format!("note {index} of term {term}"));
    Entry { index, term, payload: payload.finish() }
}

fn poll(log: &Log) -> Result<usize> {
    log.poll_durable(&mut Context::from_waker(Waker::noop()))
}

fn commit(log: &Log, entries: Vec<Entry>) {
    log.append(entries, HardState::default());
    for _ in 0..200 {
        poll(log).unwrap();
    }
    assert_eq!(log.pending_appends(), 0);
}

fn checkpoint(log: &Log) {
    block_on(log.checkpoint(Bytes::from_static(b"state"))).unwrap();
}

/// The sequences that a stream gives, each with the body that it was written with.
fn sequences(log: &Log, stream: u64) -> Result<Vec<u64>> {
    let mut found: Vec<u64> = Vec::new();
    loop {
        let from = found.last().map_or(1, |last| last + 1);
        let batches = block_on(log.read(StreamId(stream), from, 20_000))?;
        if batches.is_empty() {
            return Ok(found);
        }
        for batch in batches {
            assert_eq!(batch.body(), body(stream, batch.header.first, batch.body().len()));
            found.push(batch.header.first);
        }
    }
}

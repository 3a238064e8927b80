//! Reading the batches of many streams in the order in which they were written.

use mortarmq_storage::Error;

use super::*;

const STREAMS: u64 = 20;
const ENTRIES: u64 = 100;
const STEP_BYTES: usize = 16 << 10;

/// Each entry has an item of every stream, and they fill many segments.
fn filled(disk: &SimDisk, item_bytes: usize) -> Log {
    let (log, _) = open(disk).unwrap();
    let items = Vec::from_iter((1..=STREAMS).map(|stream| (stream, item_bytes)));
    (1..=ENTRIES).for_each(|index| commit(&log, vec![entry(index, 1, &items)]));
    log.apply(ENTRIES);
    checkpoint(&log);
    log
}

/// The streams and sequences that a sweep comes to, or `None` if it would not pay.
fn sweep(log: &Log, wanted: &[(u64, u64)]) -> Result<Option<Vec<(u64, u64)>>> {
    let wanted = wanted.iter().map(|&(stream, from)| (StreamId(stream), from)).collect();
    let Some((mut sweep, _)) = block_on(log.plan_sweep(wanted, STEP_BYTES))? else {
        return Ok(None);
    };
    let mut found = Vec::new();
    while let Some(step) = block_on(sweep.step())? {
        for batch in step.batches {
            let (stream, sequence) = (batch.header.stream.0, batch.header.first);
            assert_eq!(batch.body(), body(stream, sequence, batch.body().len()));
            found.push((stream, sequence));
        }
    }
    Ok(Some(found))
}

fn all_from(sequence: u64) -> Vec<(u64, u64)> {
    (1..=STREAMS).map(|stream| (stream, sequence)).collect()
}

#[test]
fn a_sweep_begins_where_most_streams_are_wanted_and_leaves_out_what_is_given_up() {
    let disk = SimDisk::new(0);
    drop(filled(&disk, 300));
    let (log, _) = open(&disk).unwrap();
    log.trim(StreamId(3), 70);
    log.remove_stream(StreamId(4));
    let mut wanted = all_from(45);
    // One is a little behind the others, and one is in a much earlier segment.
    (wanted[10].1, wanted[11].1) = (44, 1);
    let expected = (44..=ENTRIES).flat_map(all_from);
    let expected = expected.filter(|item| !matches!(item, (3, ..=70) | (4, _)));
    assert_eq!(sweep(&log, &wanted).unwrap(), Some(expected.collect()));
}

#[test]
fn a_few_streams_of_large_items_and_the_last_few_entries_are_not_swept() {
    let log = filled(&SimDisk::new(0), 2500);
    assert_eq!(sweep(&log, &all_from(1)[..3]).unwrap(), None);
    assert_eq!(sweep(&log, &all_from(ENTRIES)).unwrap(), None);
    assert_eq!(sweep(&log, &all_from(1)).unwrap().unwrap().len() as u64, STREAMS * ENTRIES);
}

#[test]
fn a_sweep_passes_on_no_damaged_item() {
    let disk = SimDisk::new(0);
    let log = filled(&disk, 300);
    for name in disk.names().iter().filter(|name| name.ends_with(".seg")) {
        disk.tamper(name, |bytes| {
            if let Some(at) = bytes.windows(6).position(|window| window == b"<7:50>") {
                bytes[at] ^= 1;
            }
        });
    }
    assert!(matches!(sweep(&log, &all_from(1)), Err(Error::Corrupt(_))));
}

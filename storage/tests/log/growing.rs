use mortarmq_storage::Reclaim;

use super::*;

const MIB: u64 = 1 << 20;
const LARGE: Options = Options { segment_bytes: 8 * MIB, ..OPTIONS };

fn open_large(disk: &SimDisk) -> (Log, Recovered) {
    block_on(Log::open(Rc::new(disk.clone()), LARGE)).unwrap()
}

/// The size of each segment, oldest first.
fn segment_sizes(disk: &SimDisk) -> Vec<u64> {
    let mut sizes = Vec::new();
    for name in disk.names().iter().filter(|name| name.ends_with(".seg")) {
        disk.tamper(name, |bytes| sizes.push(bytes.len() as u64));
    }
    sizes
}

/// Writes a little to stream 1, and 200 KB to stream 2.
fn write(log: &Log, index: u64) {
    commit(log, vec![entry(index, 1, &[(1, 10), (2, 200_000)])]);
    log.apply(index);
}

#[test]
fn segments_start_small_and_grow_through_power_cuts() {
    let disk = SimDisk::new(1);
    let (mut log, _) = open_large(&disk);
    write(&log, 1);
    assert_eq!(segment_sizes(&disk), [MIB, MIB]);
    for index in 2..=60 {
        write(&log, index);
        if index % 7 == 0 {
            drop(log);
            disk.power_cut();
            let recovered;
            (log, recovered) = open_large(&disk);
            assert_eq!((recovered.damage, recovered.entries.len() as u64), (vec![], index));
        }
    }
    assert_eq!(sequences(&log, 2).unwrap().len(), 60);
    let sizes = segment_sizes(&disk);
    assert!(sizes.len() < 8 && sizes.ends_with(&[8 * MIB; 2]), "{sizes:?}");
}

#[test]
fn a_log_that_has_gone_quiet_gives_its_room_back() {
    let reclaim = Reclaim { keep_index: u64::MAX, urgent: false, keep_incomplete: false };
    let disk = SimDisk::new(1);
    let (log, _) = open_large(&disk);
    (1..=60).for_each(|index| write(&log, index));
    log.trim(StreamId(2), 60);
    assert!(log.disk_bytes() > 16 * MIB);
    for minute in 0..12 {
        log.tick(minute * 60_000);
        if log.is_oversized() {
            commit(&log, Vec::new());
        }
        block_on(log.repack(log.plan_repack(reclaim))).unwrap();
        log.retire_dead(reclaim);
        checkpoint(&log);
    }
    assert!(segment_sizes(&disk).iter().sum::<u64>() <= 3 * MIB, "{:?}", segment_sizes(&disk));
    assert_eq!(sequences(&open_large(&disk).0, 1).unwrap().len(), 60);
}

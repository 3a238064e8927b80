use mortarmq_storage::{Boundary, Damage, Error, Range};

use super::*;

/// Forty entries over three segments, of which the first thirty are below a checkpoint.
fn written() -> SimDisk {
    let disk = SimDisk::new(1);
    let (log, _) = open(&disk).unwrap();
    for index in 1..=40 {
        commit(&log, vec![entry(index, 1, &[(1, 100), (2, 100)])]);
        log.apply(index);
        if index == 30 {
            checkpoint(&log);
        }
    }
    commit(&log, Vec::new());
    disk
}

fn flip_at(disk: &SimDisk, text: &str, shift: isize) {
    let mut flipped = 0;
    for name in disk.names() {
        disk.tamper(&name, |bytes| {
            if let Some(at) = bytes.windows(text.len()).position(|found| found == text.as_bytes()) {
                bytes[at.strict_add_signed(shift)] ^= 1;
                flipped += 1;
            }
        });
    }
    assert_eq!(flipped, 1);
}

fn lost(result: Result<Vec<u64>>) -> (u64, u64) {
    match result {
        Err(Error::Corrupt(Damage { items: Some(Range { first, last, .. }), .. })) => (first, last),
        other => panic!("no damage: {other:?}"),
    }
}

#[test]
fn a_damaged_batch_is_named_and_spares_its_neighbours() {
    for sequence in [5, 35, 40] {
        let disk = written();
        flip_at(&disk, &format!("<1:{sequence}>"), 0);
        let (log, recovered) = open(&disk).unwrap();
        assert_eq!(recovered.damage.len(), usize::from(sequence > 30));
        log.apply(40);
        assert_eq!(lost(sequences(&log, 1)), (sequence, sequence));
        assert_eq!(sequences(&log, 2).unwrap().len(), 40);
    }
}

#[test]
fn a_lost_entry_is_never_trimmed_in_silence() {
    for (text, shift) in [("note 35 ", 0), ("<1:35>", -18), ("note 40 ", 0)] {
        let disk = written();
        flip_at(&disk, text, shift);
        assert!(matches!(open(&disk), Err(Error::Corrupt(_))), "{text}");
        let salvage = Options { on_damage: OnDamage::Skip, ..OPTIONS };
        let (log, recovered) = block_on(Log::open(Rc::new(disk.clone()), salvage)).unwrap();
        assert_eq!(recovered.entries.len(), 9);
        log.apply(recovered.entries[8].index);
        checkpoint(&log);
        assert_eq!(open(&disk).unwrap().1.damage, []);
    }
}

#[test]
fn a_torn_tail_is_trimmed() {
    let disk = written();
    commit(&open(&disk).unwrap().0, vec![entry(41, 1, &[(1, 100)])]);
    flip_at(&disk, "<1:41>", 0);
    let (_, recovered) = open(&disk).unwrap();
    assert_eq!((recovered.entries.len(), recovered.damage.len()), (10, 0));
}

#[test]
fn any_index_or_copy_of_the_checkpoint_can_be_lost() {
    let names = written().names().into_iter().filter(|name| !name.ends_with(".seg"));
    for (name, remove) in names.flat_map(|name| [(name.clone(), true), (name, false)]) {
        let disk = written();
        if remove {
            disk.lose(&name);
        } else {
            disk.tamper(&name, |bytes| bytes[25] ^= 4);
        }
        let (log, recovered) = open(&disk).unwrap();
        log.apply(40);
        assert_eq!((recovered.applied, sequences(&log, 1).unwrap().len()), (30, 40), "{name}");
    }
}

#[test]
fn a_missing_or_truncated_segment_is_noticed() {
    let disk = written();
    disk.lose("000000000001.seg");
    assert_eq!(lost(sequences(&open(&disk).unwrap().0, 1)), (1, 15));

    let disk = written();
    disk.lose("000000000003.seg");
    assert!(matches!(open(&disk), Err(Error::Corrupt(_))));

    for length in [0, 1, 4096, 5 * 4096] {
        let disk = written();
        disk.tamper("000000000003.seg", |bytes| bytes.truncate(length));
        assert!(matches!(open(&disk), Err(Error::Corrupt(_))), "{length}");
    }
}

#[test]
fn no_boundary_rests_on_a_gap() {
    let disk = written();
    ["000000000001.seg", "000000000001.seg.idx"].iter().for_each(|name| disk.lose(name));
    let (log, _) = open(&disk).unwrap();
    log.apply(40);
    let (stream, before) =
        (StreamId(1), |time_us| block_on(log.before(StreamId(1), time_us, 99)).unwrap());
    let gap = Range { stream, first: 1, last: 15 };
    assert_eq!(before(3), Boundary { last: 0, unknown: Some(gap) });
    assert_eq!(before(18), Boundary { last: 17, unknown: None });
    assert_eq!(block_on(log.last_beyond(stream, 1 << 20)).unwrap(), 0);
    assert!(log.missing().iter().any(|damage| damage.items == Some(gap)));
}

#[test]
fn a_batch_from_the_future_hides_none_behind_it() {
    let (log, _) = open(&SimDisk::new(1)).unwrap();
    for (index, appended_us) in [(1, 10), (2, 9000), (3, 30), (4, 40)] {
        let mut payload = PayloadWriter::default();
        payload.batch(
            BatchHeader { stream: StreamId(1), first: index, count: 1, appended_us },
            |_| (),
        );
        commit(&log, vec![Entry { index, term: 1, payload: payload.finish() }]);
        log.apply(index);
    }
    let lasts =
        [20, 35, 45].map(|time_us| block_on(log.before(StreamId(1), time_us, 50)).unwrap().last);
    assert_eq!(lasts, [1, 3, 4]);
}

#[test]
fn a_log_that_has_peers_keeps_any_damage_in_sight_until_it_is_repaired() {
    let (disk, last) = (written(), entry(41, 1, &[(1, 100)]));
    commit(&open(&disk).unwrap().0, vec![last.clone()]);
    flip_at(&disk, "note 41 ", 0);
    for _ in 0..2 {
        let keep = Options { on_damage: OnDamage::Keep, ..OPTIONS };
        let (log, recovered) = block_on(Log::open(Rc::new(disk.clone()), keep)).unwrap();
        let mut remains = recovered.remains.unwrap();
        assert_eq!(
            (remains.is_open_ended(), remains.written, remains.suspects()),
            (true, (1, 40), vec![41])
        );
        remains.identify(&entry(41, 2, &[(1, 100)]));
        assert!(remains.is_open_ended());
        remains.identify(&last);
        assert_eq!(
            (remains.is_open_ended(), remains.runs().last().unwrap().end()),
            (false, (1, 41))
        );
        commit(&log, Vec::new());
        checkpoint(&log);
    }
}

#[test]
fn a_damaged_head_does_not_part_the_entries_around_it() {
    let ends_after_flips = |offsets: &[usize]| {
        let disk = SimDisk::new(1);
        let (log, _) = open(&disk).unwrap();
        (1..=3).for_each(|index| commit(&log, vec![entry(index, index, &[(1, 100)])]));
        for offset in offsets {
            disk.tamper("000000000001.seg", |bytes| bytes[2 * 4096 + offset] ^= 1);
        }
        let keep = Options { on_damage: OnDamage::Keep, ..OPTIONS };
        let (_, recovered) = block_on(Log::open(Rc::new(disk), keep)).unwrap();
        recovered.remains.unwrap().runs().iter().map(|run| run.last).collect::<Vec<_>>()
    };
    for offset in 0..57 {
        assert_eq!(ends_after_flips(&[offset]), [3], "{offset}");
        assert_eq!(ends_after_flips(&[offset, 60]), [1, 3], "{offset}, and its entry");
    }
}

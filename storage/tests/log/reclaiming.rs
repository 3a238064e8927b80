use futures_lite::future::poll_once;
use mortarmq_storage::Reclaim;
use mortarmq_storage::disk::Disk;

use super::*;

const RECLAIM: Reclaim = Reclaim { keep_index: u64::MAX, urgent: false, keep_incomplete: false };

fn reclaim(log: &Log) {
    block_on(log.repack(log.plan_repack(RECLAIM))).unwrap();
    log.retire_dead(RECLAIM);
    checkpoint(log);
}

#[test]
fn a_stalled_stream_does_not_pin_its_neighbours() {
    let disk = SimDisk::new(1);
    let (log, _) = open(&disk).unwrap();
    for index in 1..=600 {
        commit(&log, vec![entry(index, 1, &[(1, 20), (2, 11_000)])]);
        log.apply(index);
        log.trim(StreamId(2), index);
        reclaim(&log);
    }
    assert!(log.disk_bytes() < 600 << 10, "{} bytes", log.disk_bytes());
    assert!(disk.names().len() < 30, "{:?}", disk.names());
    assert_eq!(sequences(&open(&disk).unwrap().0, 1).unwrap().len(), 600);
}

#[test]
fn packs_outlive_the_loss_of_both_checkpoints() {
    let disk = SimDisk::new(1);
    let (log, _) = open(&disk).unwrap();
    commit(&log, vec![entry(1, 1, &[(1, 10)])]);
    log.apply(1);
    checkpoint(&log);
    let mut pack = log.pack();
    block_on(pack.add(&block_on(log.read(StreamId(1), 1, 1)).unwrap()[0])).unwrap();
    let _written = block_on(pack.finish()).unwrap();
    let named = |part: &str| disk.names().into_iter().filter(|name| name.contains(part)).collect();
    let (checkpoints, packs): (Vec<_>, Vec<_>) = (named("checkpoint"), named(".pack"));
    checkpoints.iter().for_each(|name| disk.lose(name));
    let salvage = Options { on_damage: OnDamage::Skip, ..OPTIONS };
    block_on(Log::open(Rc::new(disk.clone()), salvage)).unwrap();
    let aside: Vec<_> = named("aside-");
    let mut packs = packs.iter().filter(|name| name.ends_with(".pack")).peekable();
    assert!(packs.peek().is_some());
    assert!(packs.all(|pack| aside.iter().any(|name| name.contains(pack))), "{aside:?}");
}

#[test]
fn a_view_can_be_copied_while_its_files_are_reclaimed() {
    let (source, _) = open(&SimDisk::new(1)).unwrap();
    (1..=50).for_each(|index| commit(&source, vec![entry(index, 1, &[(1, 5000)])]));
    source.apply(50);
    let view = source.view();
    source.trim(StreamId(1), 50);
    (0..3).for_each(|_| reclaim(&source));

    let disk = SimDisk::new(2);
    let (target, _) = open(&disk).unwrap();
    commit(&target, vec![entry(1, 1, &[(9, 10)])]);
    target.apply(1);
    let mut pack = target.pack();
    for sequence in 1..=50 {
        block_on(pack.add(&block_on(view.read(StreamId(1), sequence, 1)).unwrap()[0])).unwrap();
    }
    target.install(50, 1, &view.ranges(), block_on(pack.finish()).unwrap(), HardState::default());
    checkpoint(&target);
    commit(&target, vec![entry(51, 2, &[(1, 10)])]);

    let (target, recovered) = open(&disk).unwrap();
    assert_eq!((recovered.applied, recovered.terms.at(50), target.first_index()), (50, 1, 51));
    target.apply(51);
    assert_eq!(
        (sequences(&target, 1).unwrap().len(), sequences(&target, 9).unwrap()),
        (51, vec![])
    );
}

#[test]
fn items_are_found_by_time_and_by_size() {
    let (log, _) = open(&SimDisk::new(1)).unwrap();
    (1..=50).for_each(|index| commit(&log, vec![entry(index, 1, &[(1, 980)])]));
    log.apply(50);
    checkpoint(&log);
    for (time_us, last) in [(0, 0), (1, 0), (20, 19), (50, 49), (99, 50)] {
        assert_eq!(block_on(log.before(StreamId(1), time_us, 99)).unwrap().last, last);
    }
    for (bytes, last) in [(99_000, 0), (50_000, 0), (10_500, 40), (0, 50)] {
        assert_eq!(block_on(log.last_beyond(StreamId(1), bytes)).unwrap(), last);
    }
}

#[test]
fn packs_that_are_given_up_ask_for_the_checkpoint_that_removes_them() {
    let disk = SimDisk::new(1);
    let (log, _) = open(&disk).unwrap();
    commit(&log, vec![entry(1, 1, &[(1, 10)])]);
    log.apply(1);
    checkpoint(&log);
    let (before, mut pack) = (disk.names(), log.pack());
    block_on(pack.add(&block_on(log.read(StreamId(1), 1, 1)).unwrap()[0])).unwrap();
    drop(block_on(pack.finish()).unwrap());
    assert!(log.checkpoint_frees_room());
    checkpoint(&log);
    assert_eq!((disk.names(), log.checkpoint_frees_room()), (before, false));
}

#[test]
fn a_snapshot_needs_only_what_is_missing_and_frees_the_rest_first() {
    let items = [(1, 3000), (2, 3000), (3, 3000)];
    let (source, _) = open(&SimDisk::new(1)).unwrap();
    (1..=60).for_each(|index| commit(&source, vec![entry(index, 1, &items)]));
    source.apply(60);
    source.trim(StreamId(2), 55);
    source.remove_stream(StreamId(3));

    let disk = SimDisk::new(2);
    let (target, _) = open(&disk).unwrap();
    (1..=42).for_each(|index| commit(&target, vec![entry(index, 1, &items)]));
    target.apply(42);
    commit(&target, vec![entry(43, 1, &[(1, 1)])]);
    let missing = target.prepare_snapshot(&source.ranges());
    let plain: Vec<_> = missing.iter().map(|gap| (gap.stream.0, gap.first, gap.last)).collect();
    assert_eq!(plain, [(1, 41, 60), (2, 56, 60)]);
    assert_eq!([2, 3].map(|stream| target.stream_bytes(StreamId(stream))), [0, 0]);

    let mut pack = target.pack();
    for range in missing {
        for sequence in range.first..=range.last {
            let batches = block_on(source.read(range.stream, sequence, 1)).unwrap();
            block_on(pack.add(&batches[0])).unwrap();
        }
    }
    target.install(60, 2, &source.ranges(), block_on(pack.finish()).unwrap(), HardState::default());
    commit(&target, vec![entry(61, 2, &[(1, 3000)])]);
    target.apply(61);
    checkpoint(&target);
    let indexes = disk.names().into_iter().filter(|name| name.ends_with(".idx"));
    indexes.for_each(|name| block_on(disk.remove(&name)).unwrap());
    let (target, _) = open(&disk).unwrap();
    assert_eq!([1, 2, 3].map(|stream| sequences(&target, stream).unwrap().len()), [61, 5, 0]);
    assert_eq!(block_on(target.read(StreamId(1), 43, 1)).unwrap()[0].body().len(), 3000);
}

#[test]
fn a_repack_that_outlasts_a_reset_does_not_bring_the_old_items_back() {
    let disk = SimDisk::new(1);
    let (log, _) = open(&disk).unwrap();
    commit(&log, vec![entry(1, 1, &[(1, 10)])]);
    log.apply(1);
    disk.set_faults(|faults| faults.hold_next_read = true);
    let mut repack = Box::pin(log.repack(log.ranges()));
    assert!((0..100).all(|_| block_on(poll_once(&mut repack)).is_none()));

    log.forget_all();
    log.install(1, 2, &[], log.no_packs(), HardState::default());
    commit(&log, vec![Entry { index: 2, ..entry(1, 2, &[(1, 30)]) }]);
    log.apply(2);
    disk.set_faults(|faults| faults.holds_read = false);
    block_on(repack).unwrap();
    assert_eq!(block_on(log.read(StreamId(1), 1, 1)).unwrap()[0].body().len(), 30);
}

use std::collections::VecDeque;

use futures_lite::FutureExt;
use mortarmq_storage::Reclaim;
use mortarmq_storage::disk::Pending;
use quickcheck::{Gen, QuickCheck};

use super::*;

/// Appends, supersedes, applies, trims, repacks and checkpoints at random, with power cuts between.
fn survives(seed: u64) {
    let (disk, mut rng) = (SimDisk::new(seed), fastrand::Rng::with_seed(seed));
    // The log as of the last durable commit, and as of each one issued since.
    let mut versions = VecDeque::from([Vec::<Entry>::new()]);
    let (mut term, mut committed, mut trimmed) = (1, 0, 0);
    for _ in 0..8 {
        let (log, recovered) = open(&disk).unwrap();
        assert_eq!(recovered.damage, []);
        let mut applied = recovered.applied as usize;
        let kept =
            versions.iter().find(|version| version.get(applied..) == Some(&recovered.entries));
        versions = [kept.expect("the log is as one of its commits left it").clone()].into();
        assert!(applied <= committed && committed <= versions[0].len());

        log.apply(committed as u64);
        applied = committed;
        assert_eq!(sequences(&log, 1).unwrap(), Vec::from_iter(1..=committed as u64));
        assert!(
            sequences(&log, 2).unwrap().ends_with(&Vec::from_iter(trimmed + 1..=applied as u64))
        );
        for index in log.first_index()..=applied as u64 {
            let read = block_on(log.read_entries(index, 1)).unwrap();
            assert_eq!(read, [versions[0][index as usize - 1].clone()]);
        }

        let mut chore: Option<Pending<()>> = None;
        for _ in 0..rng.usize(..400) {
            match rng.u8(..12) {
                0 | 1 if log.pending_appends() < 4 => {
                    let mut next = versions[versions.len() - 1].clone();
                    if rng.u8(..6) == 0 {
                        term += 1;
                        next.truncate(rng.usize(committed..=next.len()));
                    }
                    let from = next.len();
                    for _ in 0..rng.u8(1..3) {
                        let large = if rng.u8(..40) == 0 { 90_000 } else { 9000 };
                        let items = [(1, rng.usize(..100)), (2, rng.usize(..large))];
                        next.push(entry(next.len() as u64 + 1, term, &items));
                    }
                    log.append(next[from..].to_vec(), HardState { term, ..HardState::default() });
                    versions.push_back(next);
                }
                2 => {
                    let agreed =
                        |at: &usize| versions.iter().all(|v| v.get(*at) == versions[0].get(*at));
                    let most = (0..versions[0].len()).take_while(agreed).count();
                    committed = rng.usize(committed..=most);
                    log.apply(committed as u64);
                }
                3 if chore.is_none() => {
                    trimmed = rng.u64(trimmed..=committed as u64);
                    log.trim(StreamId(2), trimmed);
                    let (log, reclaim) = (
                        log.clone(),
                        Reclaim { keep_index: u64::MAX, urgent: true, keep_incomplete: false },
                    );
                    chore = Some(Box::pin(async move {
                        log.repack(log.plan_repack(reclaim)).await?;
                        log.retire_dead(reclaim);
                        log.checkpoint(Bytes::new()).await
                    }));
                }
                _ => {
                    versions.drain(..poll(&log).unwrap());
                    let mut context = Context::from_waker(Waker::noop());
                    chore.take_if(|chore| chore.poll(&mut context).map(Result::unwrap).is_ready());
                }
            }
        }
        drop((chore, log));
        disk.power_cut();
    }
}

#[test]
fn durable_commits_survive_power_cuts() {
    QuickCheck::new()
        .rng(Gen::from_size_and_seed(100, 1))
        .tests(150)
        .quickcheck(survives as fn(u64));
}

#[test]
fn a_failed_write_is_never_reported_durable() {
    let disk = SimDisk::new(1);
    let (log, _) = open(&disk).unwrap();
    commit(&log, vec![entry(1, 1, &[(1, 10)])]);
    disk.set_faults(|faults| faults.fail_next_write = true);
    log.append(vec![entry(2, 1, &[(1, 10)])], HardState::default());
    let outcome = (0..100).map(|_| poll(&log)).find(|outcome| !matches!(outcome, Ok(0)));
    assert!(matches!(outcome, Some(Err(_))), "{outcome:?}");
}

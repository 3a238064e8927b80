//! Random operations through all three protocols on the same few topics, checked against a plain
//! map of each reader's backlog. `MODEL_SEEDS=100..200` runs those seeds, and `MODEL_SEEDS=7` one.

mod backlog;
mod check;
mod operation;
mod readers;
mod run;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use self::operation::Operation;
use self::run::Run;

const USUAL_SEEDS: Range<u64> = 0..4;
const OPERATIONS: usize = 100;
/// A run mostly waits, so several go at once.
const THREADS: usize = 4;

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("MODEL_SEEDS") else { return USUAL_SEEDS };
    let number = |text: &str| text.parse().expect("MODEL_SEEDS is a number, or FIRST..END");
    match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    }
}

fn passes(seed: u64) -> bool {
    let (mut random, mut history) = (fastrand::Rng::with_seed(seed), Vec::new());
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        let mut run = Run::start();
        for _ in 0..OPERATIONS {
            let operation = Operation::choose(&mut random, &run.topics);
            history.push(format!("{operation:?}"));
            run.apply(operation);
        }
        for operation in Operation::read_everything(&run.topics) {
            history.push(format!("{operation:?}"));
            run.apply(operation);
        }
        run.check_nothing_is_left();
    }));
    let Err(panic) = outcome else { return true };
    let why = panic.downcast_ref::<String>().map_or("see above", String::as_str);
    eprintln!(
        "MODEL_SEEDS={seed} failed: {why}\nat the last of these:\n  {}",
        history.join("\n  ")
    );
    false
}

#[test]
fn every_reader_gets_its_backlog_and_nothing_else() {
    let seeds = Mutex::new(seeds());
    let work = || {
        let share = std::iter::from_fn(|| seeds.lock().unwrap().next());
        share.filter(|seed| !passes(*seed)).collect::<Vec<_>>()
    };
    let failed = std::thread::scope(|scope| {
        let threads = [(); THREADS].map(|()| scope.spawn(work));
        threads.map(|thread| thread.join().unwrap()).concat()
    });
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}

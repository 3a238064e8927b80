//! Runs the simulator on the seeds from the first argument up to the second. A single seed also
//! prints its faults and the nodes' logs. `--census NODES SHARDS` counts the costs of an idle cluster.

use std::process::ExitCode;

use mortarmq_shards::sim::{Tally, census, run};

fn main() -> ExitCode {
    let mut arguments = std::env::args().skip(1).peekable();
    let is_census = arguments.next_if_eq("--census").is_some();
    let numbers: Result<Vec<u64>, _> = arguments.map(|argument| argument.parse()).collect();
    let Ok(&[first, end]) = numbers.as_deref() else {
        eprintln!("usage: simulate FIRST_SEED END_SEED, or simulate --census NODES SHARDS");
        return ExitCode::from(2);
    };
    if is_census {
        println!("{:#?}", census(first, end as u16));
        return ExitCode::SUCCESS;
    }
    if end == first + 1 {
        tracing_subscriber::fmt().without_time().with_target(false).init();
    }
    let (mut total, mut failed) = (Tally::new(), Vec::new());
    for seed in first..end {
        match std::panic::catch_unwind(|| run(seed)) {
            Ok(tally) => {
                tally.into_iter().for_each(|(what, count)| *total.entry(what).or_default() += count)
            }
            Err(_) => {
                eprintln!(
                    "seed {seed} failed; replay it with `scripts/simulate.sh {seed} {}`",
                    seed + 1
                );
                failed.push(seed);
            }
        }
        if (seed + 1).is_multiple_of(500) {
            eprintln!("{} seeds run, {} failed", seed + 1 - first, failed.len());
        }
    }
    println!("{total:#?}\nseeds {first}..{end}: {} failed {failed:?}", failed.len());
    if failed.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

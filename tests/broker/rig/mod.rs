//! Brokers to test, and ways to talk to them.

mod clock;
mod cluster;
pub mod disk;
mod fields;
pub mod kafka;
mod node;
mod secrets;
pub mod sqs;
mod teams;
mod traffic;
mod wire;

use std::time::{Duration, Instant};

pub use clock::{DAY_S, pass_time, set_clock, with_clock};
pub use cluster::{Cluster, SINGLE, free_port};
pub use kafka::Kafka;
pub use node::{Node, Ran, binary, extract, run, scratch};
pub use secrets::{new_certificate, new_token};
pub use sqs::Sqs;
pub use teams::Teams;
pub use traffic::Traffic;
pub use wire::{Answer, Wire, message};

pub const PATIENCE: Duration = Duration::from_secs(30);

/// Polls until there is a value.
#[track_caller]
pub fn until_some<T>(what: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        match poll() {
            Some(value) => return value,
            None => assert!(started.elapsed() < PATIENCE, "timed out waiting until {what}"),
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    until_some(what, || holds().then_some(()));
}

/// Runs a future that must end in good time.
pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(4 * PATIENCE, work).await.expect("timed out") })
}

pub fn lines(count: usize, line: impl Fn(usize) -> String) -> String {
    (0..count).map(|number| line(number) + "\n").collect()
}

//! Reloads the node on SIGHUP, and stops it on SIGTERM or SIGINT.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use mortarmq_shards::runtime::{NodeError, RunningNode};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::reload::Reloader;

/// How long a clean stop may take. Cutting it short loses nothing that was acknowledged.
const STOP: Duration = Duration::from_secs(20);

pub fn catch() -> Result<Signals, NodeError> {
    let signals = Signals::new([SIGHUP, SIGTERM, SIGINT]);
    signals.map_err(|error| NodeError::Host(format!("cannot handle signals: {error}")))
}

/// Starts a thread that acts on the signals. It ends the process if a stop takes too long.
pub fn forward(mut signals: Signals, node: &RunningNode, reloader: Reloader) {
    let stop = node.stopper();
    std::thread::spawn(move || {
        signals.forever().take_while(|signal| *signal == SIGHUP).for_each(|_| reloader.reload());
        tracing::info!("draining");
        _ = sd_notify::notify(false, &[sd_notify::NotifyState::Stopping]);
        stop();
        let (started, is_terminal) = (Instant::now(), std::io::stderr().is_terminal());
        // At a terminal, a second Ctrl-C ends the wait.
        let mut is_interrupted = || is_terminal && signals.pending().any(|signal| signal == SIGINT);
        while started.elapsed() < STOP && !is_interrupted() {
            std::thread::sleep(Duration::from_millis(50));
        }
        tracing::error!("stopping without a checkpoint; the next start replays the log");
        std::process::exit(1);
    });
}

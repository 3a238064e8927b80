//! `mortarmq serve`: puts the parts of a node together, and runs it until it stops.

mod descriptors;
mod listeners;
mod logging;
mod start;
mod stop;

use std::process::ExitCode;

use mortarmq_shards::runtime::NodeError;

pub use self::descriptors::descriptors;
use self::stop::StopSignals;
use crate::config::Config;

/// Runs a node until it is told to stop, or fails.
pub fn run(config: Config, salvage: bool) -> ExitCode {
    logging::start(&config);
    match start_and_wait(&config, salvage) {
        Ok(()) => {
            tracing::info!("stopped cleanly");
            ExitCode::SUCCESS
        }
        Err(error) => {
            tracing::error!("{error}");
            ExitCode::from(if error.is_misconfiguration() { 2 } else { 1 })
        }
    }
}

fn start_and_wait(config: &Config, salvage: bool) -> Result<(), NodeError> {
    // Catch signals first, so that one that comes during the start stops the node cleanly.
    let signals = StopSignals::catch()?;
    let node = start::start(config, salvage)?;
    signals.forward_to(&node);
    node.wait()
}

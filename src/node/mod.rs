//! `mortarmq serve`: puts the parts of a node together, and runs it until it stops.

mod descriptors;
mod grants;
mod listeners;
mod logging;
mod reload;
mod signals;
mod start;

use std::process::ExitCode;

use mortarmq_shards::runtime::NodeError;

pub use self::descriptors::descriptors;
use self::signals::NodeSignals;
pub use self::start::Rescue;
use crate::config::Config;

/// Runs a node until it is told to stop, or fails.
pub fn run(config: Config, rescue: Rescue) -> ExitCode {
    logging::start(&config);
    match start_and_wait(&config, rescue) {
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

fn start_and_wait(config: &Config, rescue: Rescue) -> Result<(), NodeError> {
    // Catch signals first, so that one that comes during the start stops the node cleanly.
    let signals = NodeSignals::catch()?;
    let (node, reloader) = start::start(config, rescue)?;
    signals.forward_to(&node, reloader);
    node.wait()
}

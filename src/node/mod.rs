//! `mortarmq serve`: puts the parts of a node together, and runs it until it stops.

mod allocator;
mod listeners;
mod reload;
mod signals;
mod start;

use std::process::ExitCode;

use mortarmq_shards::runtime::NodeError;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

pub use self::start::{Rescue, descriptors};
use crate::config::{Config, LogFormat};

/// Runs a node until it is told to stop, or fails.
pub fn run(config: Config, rescue: Rescue) -> ExitCode {
    start_logging(&config);
    match start_and_wait(&config, rescue) {
        Ok(()) => {
            tracing::info!("stopped cleanly");
            ExitCode::SUCCESS
        }
        Err(error) => {
            tracing::error!("{error}");
            ExitCode::from(if matches!(error, NodeError::Mismatch(_)) { 2 } else { 1 })
        }
    }
}

fn start_and_wait(config: &Config, rescue: Rescue) -> Result<(), NodeError> {
    // Catch signals first, so that one that comes during the start stops the node cleanly.
    let signals = signals::catch()?;
    if let Err(error) = allocator::watch(config.policy.memory_max_bytes) {
        tracing::warn!("cannot watch its own memory, so it may take more: {error}; mount /proc");
    }
    let (node, reloader) = start::start(config, rescue)?;
    signals::forward(signals, &node, reloader);
    node.wait()
}

/// Sends the node's log to standard error, as text or JSON.
fn start_logging(config: &Config) {
    let filter = Targets::new().with_target("mortarmq", config.log_level);
    let layer = tracing_subscriber::fmt::layer()
        .with_target(false)
        .log_internal_errors(false)
        .with_writer(std::io::stderr);
    let registry = tracing_subscriber::registry().with(filter);
    match config.log_format {
        LogFormat::Text => registry.with(layer).init(),
        LogFormat::Json => registry.with(layer.json().flatten_event(true)).init(),
    }
}

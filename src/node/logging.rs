//! Sends the node's log to standard error, as text or JSON.

use tracing_subscriber::prelude::*;

use crate::config::{Config, LogFormat};

pub fn start(config: &Config) {
    let filter =
        tracing_subscriber::filter::Targets::new().with_target("mortarmq", config.log_level);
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

//! What operators see of a node: the HTTP endpoints, and the commands of the ADMIN op.

pub mod commands;
mod healthz;
pub mod http;
mod metrics;
#[cfg(test)]
mod samples;
mod stats;
mod words;

//! What operators see of a node: the HTTP endpoints, and the commands of the ADMIN op.

mod bodies;
pub mod commands;
mod healthz;
pub mod http;
mod metrics;
mod object;
pub mod rounds;
#[cfg(test)]
mod samples;
mod scrapes;
mod stats;
mod text;
mod words;

//! What operators see of a node: the HTTP endpoints, and the commands of the ADMIN op.

pub mod commands;
#[cfg(test)]
mod samples;
mod words;

//! The JSON commands of the ADMIN op, one for each CLI verb.
//!
//! Each is an async function that reaches the rest of the broker through its connection's port. A
//! new command needs a variant in `grammar.rs`, and an arm in `permission.rs` and in `dispatch.rs`.
//! If its fields are just its flags, one struct in `flags.rs` serves the CLI too.

mod backup;
mod cluster;
mod dispatch;
mod explain;
pub mod flags;
pub mod grammar;
mod groups;
mod keys;
mod listing;
pub mod message_json;
mod peek;
mod permission;
mod query;
mod rejected;
mod replay;
mod replies;
mod scheduled;
mod setting;
#[cfg(test)]
mod tests;
mod topics;
pub mod unread;

pub use self::dispatch::run;
pub use self::rejected::Rejected;
pub use self::topics::declare;

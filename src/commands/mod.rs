//! The JSON commands of the ADMIN op, one for each CLI verb.
//!
//! Nothing here waits. A command that needs the controller hands its connection a request to send,
//! and is resumed with the answer. A new command needs a variant in `grammar.rs`, and an arm in
//! `permission.rs` and in `dispatch.rs`.

mod backup;
mod cluster;
mod dispatch;
mod explain;
mod grammar;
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
mod step;
#[cfg(test)]
mod tests;
mod topics;
pub mod unread;

pub use self::dispatch::begin;
pub use self::rejected::Rejected;
pub use self::replies::connections;
pub use self::step::{Listing, Outcome, Pending, Step};

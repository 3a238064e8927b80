//! The connections between nodes. Each Raft group has its own link to each peer, and the lower node
//! of a pair calls the higher. Each executor also calls every peer for RPC.

mod answering;
mod calling;
mod connection;
mod contact;
mod handshake;
mod link;
mod meeting;
mod secrets;

pub use self::answering::{answer, listen};
pub use self::calling::{dial_all, inquire, keep_in_touch, probe};
pub use self::contact::{Contact, Contacts};
pub use self::link::{LinkKind, Links};
pub use self::meeting::stop_writes;
pub use self::secrets::{Secret, Secrets};

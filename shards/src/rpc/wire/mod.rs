//! The bytes of messages between nodes, which are part of a format like any other peer message.
//!
//! An RPC client sends an [`RpcRequest`] in each blob, and an RPC server an address and a
//! [`Reply`].

mod admin;
mod catalog_leaders;
mod clients;
mod forms;
mod reports;

use crate::messages::remote::{Reply, RpcRequest};
use crate::model::ConnectionId;
use crate::stored::decode;

/// Reads a blob as either end would. For fuzzing.
pub fn parse_untrusted(blob: &[u8]) {
    _ = (decode::<RpcRequest>(blob), decode::<(ConnectionId, Reply)>(blob));
}

//! The bytes of mail between nodes, which are part of a format like any other peer message.
//!
//! A relay sends a [`Letter`] in each blob, and a gate an address and a [`Reply`].

mod admin;
mod clients;
mod forms;
mod overseers;
mod reports;

use crate::mail::relayed::{Letter, Reply};
use crate::model::ConnectionId;
use crate::stored::decode;

/// Reads a blob as either end would. For fuzzing.
pub fn parse_untrusted(blob: &[u8]) {
    _ = (decode::<Letter>(blob), decode::<(ConnectionId, Reply)>(blob));
}

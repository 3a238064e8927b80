//! The MortarMQ wire protocol and client.

pub mod protocol;

//! The MortarMQ wire protocol and client.

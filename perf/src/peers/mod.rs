//! The systems that MortarMQ is measured beside.

pub mod fio;
pub mod nats;
pub mod redis;

//! The systems that MortarMQ is measured beside.

pub mod apache_kafka;
pub mod fio;
pub mod nats;
pub mod redis;

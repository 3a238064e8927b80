//! Partitions, delivery, the catalog and their replication, and the executors that run them.
//!
//! Everything outside [`runtime`] is a state machine: mail and the time go in, effects come out.

pub mod health;
pub mod ids;
pub mod mail;
pub mod message;
pub mod report;
pub mod settings;

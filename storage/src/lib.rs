//! The segmented direct-I/O log of one shard.

pub mod record;

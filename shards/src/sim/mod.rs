//! A deterministic simulator: the real shard, catalog, replication and log code, on a simulated
//! clock, network and disk. One seed replays one history exactly, and a broken promise panics.
//! Its clients are in the broker's crate, with the sessions that they speak to.

// What everything here agrees on.
mod settings;
pub mod workload;

// The network, and a node.
mod calls;
mod network;
mod node;
mod process;
mod replica_slot;
mod slot;

// What clients were told, and the checks against it.
mod membership;
mod oracle;
mod plans;
mod streams;
mod writes;

// The cluster, and what happens to it.
mod backup;
mod damage;
mod faults;
mod history;
mod limp;
mod world;

pub use self::backup::Backup;
pub use self::history::History;
pub use self::node::Node;
pub use self::settings::{SHARDS, peer_address, policy};
pub use self::world::{Recruitment, Tally, World};

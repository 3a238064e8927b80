//! A deterministic simulator: the real shard, catalog, replication and log code, on a simulated
//! clock, network and disk. One seed replays one history exactly, and a broken promise panics.
//! Its clients are in the broker's crate, with the sessions that they speak to.

mod backup;
mod calls;
mod damage;
mod faults;
mod history;
mod limp;
mod network;
mod node;
mod oracle;
mod plans;
mod process;
mod replica;
mod settings;
mod slot;
mod streams;
pub mod workload;
mod world;
mod writes;

pub use self::backup::Backup;
pub use self::history::History;
pub use self::node::Node;
pub use self::settings::{SHARDS, peer_address, policy};
pub use self::world::{EventCounts, Recruitment, World};

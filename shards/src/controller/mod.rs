//! The controller: the state machine on the admin core, which runs the node as a whole.
//!
//! `machine` drives three things. The first is the catalog.
//!
//! | Part | Job |
//! |---|---|
//! | `catalog_log` | The replicated list of topics and groups |
//! | `catalog_feed` | Hands snapshots of it to the executors |
//! | `leases` | Which nodes may still serve from an older snapshot |
//!
//! The `agent` runs on every node.
//!
//! | Part | Job |
//! |---|---|
//! | `replicas` | The replicas that this node runs |
//! | `leader_table` | Who leads what, and who stands in without a majority |
//! | `health` | The node's role and tier, and whether it should lead |
//! | `disk_space` | The high watermark |
//! | `nodes` | The cluster's members, and how far each has come |
//! | `releases` | Which peers are linked, and which release each runs |
//! | `directory` | Where Kafka's clients reach each node |
//! | `remote_stats` | Adapts the catalog leader's report to this node |
//!
//! The `catalog_leader` exists only while the node leads the catalog, or stands in.
//!
//! | Part | Job |
//! |---|---|
//! | `requests` | Sees each admin request through to its answer |
//! | `membership` | The members of each group, and which partitions they own |
//! | `shard_views` | What each shard has reported, and the commands that it has been sent |
//! | `cluster`, `status` | Which changes to the members are safe, and each member's status |
//! | `balancer` | Adds shards, and moves replicas and leaders to where they belong |
//! | `snapshots` | Takes the snapshot for a backup, and serves it |
//! | `quota_usage` | What each topic that has a quota holds, over all shards |
//! | `reconcile` | Makes the catalog and the shards agree after a salvage |
//! | `collector` | Gathers the shards' figures into reports |

mod agent;
mod balancer;
mod catalog_feed;
mod catalog_leader;
mod catalog_log;
mod cluster;
mod collector;
mod directory;
mod disk_space;
#[cfg(test)]
mod fixtures;
mod health;
mod leader_table;
mod leases;
mod machine;
mod membership;
mod nodes;
mod outgoing;
mod owners;
mod quota_usage;
mod reconcile;
mod releases;
mod remote_stats;
mod replicas;
mod requests;
mod shard_views;
mod snapshots;
mod status;

pub use self::disk_space::DiskLimits;
pub use self::machine::Controller;
pub use self::nodes::NodeOptions;

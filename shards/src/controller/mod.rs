//! The controller: the state machine on the admin core, which runs the node as a whole.
//!
//! `machine` drives the catalog's log, the `agent` and the `catalog_leader`. The agent runs on every
//! node, and most of its parts are in [`crate::cluster`]. The catalog's leader exists only while the
//! node leads the catalog, or stands in. Its parts are these, the balancer, and those that
//! [`crate::groups`], [`crate::reports`] and [`crate::backup`] have for it.
//!
//! | Part | Job |
//! |---|---|
//! | `requests` | Sees each admin request through to its answer |
//! | `shard_views` | What each shard has reported, and the commands that it has been sent |
//! | `quota_usage` | What each topic that has a quota holds, over all shards |

mod agent;
mod catalog_leader;
mod envelopes;
#[cfg(test)]
pub(crate) mod fixtures;
mod machine;
mod quota_usage;
mod requests;
mod shard_views;

pub use self::agent::Agent;
pub use self::envelopes::Envelopes;
pub use self::machine::Controller;
pub use self::requests::{log_ended_default_limits, log_split_keys};
pub use self::shard_views::ShardViews;

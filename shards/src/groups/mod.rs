//! Who is in each group, and who owns it.
//!
//! The catalog's leader keeps the `membership` of native groups, which a new one learns by a
//! `roll_call`, and checks groups' `owners`. A Kafka group has its coordinator in a shard, whose log
//! holds all that the members were told, so a new leader goes on in the same generation.
//!
//! | File | Job |
//! |---|---|
//! | `slots` | Which shard coordinates a name |
//! | `messages` | What a coordinator is asked, answers and reports |
//! | `state`, `stored` | What is replicated of a group, and how it is stored |
//! | `group` | One group's sessions and rebalances, on the shard's leader |
//! | `coordinator` | All groups of a shard: their memory, and answers that wait for a commit |
//! | `fences` | Refuses, at a partition, a commit that a later generation's has overtaken |
//! | `table` | What the catalog's leader knows of every group |
//! | `idle` | Since when a group has not used a topic |
//!
//! Offsets are not here. They stay with their partitions, in the ack states.

pub(crate) mod coordinator;
pub(crate) mod fences;
mod group;
pub(crate) mod idle;
mod membership;
pub mod messages;
pub(crate) mod offset_budget;
mod owners;
mod roll_call;
pub mod slots;
pub(crate) mod state;
mod stored;
pub(crate) mod table;
#[cfg(test)]
mod tests;

pub(crate) use self::membership::{Applicant, Memberships};
pub(crate) use self::owners::Owners;
pub(crate) use self::roll_call::RollCall;

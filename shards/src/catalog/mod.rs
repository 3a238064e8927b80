//! The replicated list of topics, groups and members, which is one more Raft group.
//!
//! | File | Job |
//! |---|---|
//! | `state`, `dlqs`, `stored` | The list, its edits, and their bytes |
//! | `groups`, `group_index` | Finds groups by name and by id, and limits their number |
//! | `settings` | What can be set on a topic |
//! | `messages` | The requests that its leader answers |
//! | `log` | The list together with its Raft group |
//! | `feed`, `snapshot` | Hands each state of it to the executors |
//! | `leases` | Which nodes may still serve from an older snapshot |
//! | `reconcile` | Makes it agree with the shards again after a salvage |

mod dlqs;
mod feed;
mod group_index;
mod groups;
mod leases;
mod log;
mod messages;
mod reconcile;
pub mod settings;
mod snapshot;
pub(crate) mod state;
mod stored;

pub(crate) use self::feed::SnapshotFacts;
pub(crate) use self::log::CatalogLog;
pub use self::messages::{
    AdminAnswer, AdminRequest, Definition, Joined, OwnerRequest, Registration,
};
pub(crate) use self::reconcile::Reconciler;
pub use self::snapshot::CatalogSnapshot;
pub use self::state::{Catalog, Group, GroupKey, Topic};
pub(crate) use self::state::{CommandQueue, Edit};

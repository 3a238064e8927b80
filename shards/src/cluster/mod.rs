//! The cluster's nodes: who they are, what each one runs and leads, and how healthy that is.
//!
//! | File | Job |
//! |---|---|
//! | `members`, `assignments`, `scale`, `stored` | The list of members, and where each Raft group is |
//! | `bootstrap`, `hello` | How blank nodes become a cluster, and how two nodes meet |
//! | `nodes` | What each member has said of itself |
//! | `placement`, `balancer` | Where replicas and leaders belong, and the next step towards that |
//! | `replicas` | The replicas that this node runs |
//! | `leader_table`, `map` | Who leads what, and who stands in without a majority |
//! | `health`, `monitor`, `disk_space` | The node's role and tier |
//! | `view`, `messages` | Which changes are safe, and what `cluster status` says |

mod assignments;
mod balancer;
mod bootstrap;
mod disk_space;
mod health;
mod hello;
mod leader_table;
mod map;
mod members;
mod messages;
mod monitor;
mod nodes;
pub(crate) mod placement;
mod replicas;
mod scale;
mod stored;
mod view;

pub(crate) use self::balancer::Balancer;
pub(crate) use self::bootstrap::{Identity, Phase, next};
pub(crate) use self::disk_space::{DiskLimits, DiskSpace};
pub use self::health::{Health, Reason, Role, Tier};
pub(crate) use self::hello::{Hello, Lineage, Process, Release};
pub(crate) use self::leader_table::LeaderTable;
pub use self::map::{Heartbeat, Lead, Map};
pub use self::members::{Member, Members, Order};
pub use self::messages::{BackupRequest, ClusterStatus, MemberStatus, Wait};
pub(crate) use self::monitor::{CatalogStatus, HealthMonitor, Observation};
pub(crate) use self::nodes::{NodeOptions, Nodes};
pub(crate) use self::replicas::Replicas;
pub use self::scale::{MemberPhase, ReplicaAssignment, ReplicaAssignments, Scale, ScaleChange};
pub(crate) use self::view::{ClusterView, Outlook};

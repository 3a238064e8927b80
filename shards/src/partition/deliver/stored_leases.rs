//! What the log holds of a cursor's leases, so that they outlive their leader.

use mortarmq_storage::layout;

use crate::model::{DedupId, MemberId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StoredLease {
    /// The id of its delivery.
    pub id: u64,
    pub holder: StoredHolder,
    pub appended_us: u64,
    pub value_bytes: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoredHolder {
    /// Its renewals are not written, so a new leader starts the lease afresh.
    Member(MemberId),
    /// Whoever has the receipt handle.
    Handle {
        /// When the lease ends, by the shard's clock.
        until_ms: u64,
        /// When the message was first taken, by the wall clock.
        first_taken_ms: u64,
        retry_id: Option<DedupId>,
    },
}

/// The owner of a cursor, or [`MemberId::NOBODY`] in a shared group, with its ownership epoch.
pub type StoredOwner = (MemberId, u64);

/// What has changed in a cursor since its last such record.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LeaseChanges {
    /// Another one ends the leases of all members.
    pub owner: Option<StoredOwner>,
    /// By sequence. `None` for one that was given back untried.
    pub leases: Vec<(u64, Option<StoredLease>)>,
}

layout! { struct StoredLease { id: u64, holder: StoredHolder, appended_us: u64, value_bytes: u32 } }
layout! { enum StoredHolder {
    0 => Member(member: MemberId),
    1 => Handle { until_ms: u64, first_taken_ms: u64, retry_id: Option<DedupId> },
} }
layout! { struct LeaseChanges { owner: Option<StoredOwner>, leases: Vec<(u64, Option<StoredLease>)> } }

//! What a cursor has told the log of its leases, and has yet to.

use std::collections::{BTreeMap, BTreeSet};

use crate::partition::deliver::stored_leases::{StoredLease, StoredOwner};

#[derive(Debug, Default)]
pub struct LeaseLog {
    /// For the next record, by sequence.
    pub changes: BTreeMap<u64, Option<StoredLease>>,
    /// Members' leases up to this id are in the log, or among the changes.
    pub written_id: u64,
    pub written_owner: Option<StoredOwner>,
    pub has_new_owner: bool,
    /// The unsettled messages whose leases came from the log. First deliveries pass over them.
    pub restored: BTreeSet<u64>,
}

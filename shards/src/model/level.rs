//! Levels: which stored records and peer messages the nodes of a cluster may use.

use std::fmt;

/// A level.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Level(pub u32);

impl Level {
    /// That of the first release.
    pub const FIRST: Self = Self(1);
    /// Logs record their clock.
    pub const CLOCK: Self = Self(2);
    /// A topic can refuse publishes when it is full.
    pub const QUOTAS: Self = Self(2);
    /// Dedup windows are stored packed, and can leave their older part to the disk.
    pub const SHORT_WINDOWS: Self = Self(2);
    /// Shared groups, scheduled messages, dedup ids and the details of failures.
    pub const JOBS: Self = Self(2);
    /// Kafka's batches, groups and topic settings.
    pub const KAFKA: Self = Self(2);
    /// The members can change.
    pub const MEMBERS: Self = Self(2);
    /// Groups can be queues.
    pub const QUEUES: Self = Self(2);
    /// The highest that this release knows.
    pub const KNOWN: Self = Self(mortarmq_storage::FORMAT);
}

impl Default for Level {
    fn default() -> Self {
        Self::FIRST
    }
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

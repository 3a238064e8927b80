//! A topic's settings for keeping only the last message of each key.

use mortarmq_storage::layout;

/// A consumer that keeps up has this long to see a message that is superseded at once.
const GRACE_MS: u64 = 5000;

/// How a topic gets rid of messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Cleanup {
    /// By their age or the topic's size, or once they are settled.
    #[default]
    Delete,
    /// Only once a later message has the same key.
    Compact,
    /// Also by their age or the topic's size.
    #[strum(serialize = "compact,delete")]
    Both,
}

layout! { enum Cleanup { 0 => Delete, 1 => Compact, 2 => Both } }

/// When compaction may act. These settings are kept even while the topic is not compacted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Lags {
    /// No younger message is removed.
    pub min_ms: u64,
    /// A message this old is compacted, however little that gains.
    pub max_ms: Option<u64>,
    /// How long a tombstone stays after the earlier messages of its key have gone.
    pub tombstone_ms: Option<u64>,
}

layout! { struct Lags { min_ms: u64, max_ms: Option<u64>, tombstone_ms: Option<u64> } }

impl Cleanup {
    /// The policy that compacts or not, and if so also deletes or not.
    pub fn new(compacts: bool, deletes: bool) -> Self {
        match (compacts, deletes) {
            (false, _) => Self::Delete,
            (true, false) => Self::Compact,
            (true, true) => Self::Both,
        }
    }

    /// Whether superseded messages are removed, and no others merely for being settled.
    pub fn compacts(self) -> bool {
        self != Self::Delete
    }

    /// Whether the limits on age and size act.
    pub fn deletes(self) -> bool {
        self != Self::Compact
    }

    /// Its name in commands and reports.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

impl Lags {
    pub(crate) const TOMBSTONE_MS: u64 = 86_400_000;

    /// How long a tombstone stays, which is a day unless it is set.
    pub fn tombstone_ms(&self) -> u64 {
        self.tombstone_ms.unwrap_or(Self::TOMBSTONE_MS)
    }

    /// The age from which a message may be removed.
    pub(crate) fn ripe_ms(&self) -> u64 {
        self.min_ms.max(GRACE_MS.min(self.max_ms.unwrap_or(u64::MAX)))
    }
}

//! How long a topic keeps a message, given what was set on it and the default that it was made
//! with.

use std::fmt;

use super::TopicLimits;

/// Kafka's default for how long a topic keeps its records.
pub const DEFAULT_AGE_MS: u64 = 7 * 86_400_000;

/// The property that marks a queue's maximum age as a default, so that the topic's limit may be
/// shorter.
pub const AGE_IS_DEFAULT: &str = "age.is.default";

/// What [`DEFAULT_AGE_MS`] means for a topic. An explicit setting takes precedence over it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DefaultAge {
    /// It does not apply.
    #[default]
    None,
    /// Older messages are deleted, settled or not. Only Kafka's clients expect that.
    Limit,
    /// Older messages are deleted once they are settled.
    Retention,
}

impl TopicLimits {
    /// Whether unsettled messages are deleted at the default age, since no limit is set.
    pub fn has_default_limit(&self) -> bool {
        self.default_age == DefaultAge::Limit
            && self.cleanup.deletes()
            && self.max_age_ms.is_none()
            && self.retention_ms.is_none_or(|retention_ms| retention_ms <= DEFAULT_AGE_MS)
    }

    /// These limits, with the default age deleting only settled messages.
    pub fn without_default_limit(self) -> Self {
        match self.default_age {
            DefaultAge::Limit => Self { default_age: DefaultAge::Retention, ..self },
            DefaultAge::None | DefaultAge::Retention => self,
        }
    }

    /// The age at which a message is deleted, settled or not.
    pub fn age_limit_ms(&self) -> Option<u64> {
        self.acting().max_age_ms.or(self.has_default_limit().then_some(DEFAULT_AGE_MS))
    }

    /// How long a settled message stays even when disk space is low, unless the node's default
    /// holds.
    pub fn firm_retention_ms(&self) -> Option<u64> {
        let default_ms = (self.default_age != DefaultAge::None).then_some(DEFAULT_AGE_MS);
        Some(self.retention_ms.or(default_ms)?.min(self.age_limit_ms().unwrap_or(u64::MAX)))
    }

    /// The age at which a group loses a message, given its own maximum.
    pub fn group_age_ms(&self, max_age_ms: Option<u64>) -> Option<u64> {
        max_age_ms.into_iter().chain(self.acting().max_age_ms).min()
    }
}

/// Milliseconds, shown as the command line takes them.
pub(super) struct Age(pub u64);

impl fmt::Display for Age {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(86_400_000, "d"), (3_600_000, "h"), (60_000, "m"), (1000, "s")];
        let whole = units.into_iter().find(|(unit_ms, _)| self.0.is_multiple_of(*unit_ms));
        let (unit_ms, unit) = whole.unwrap_or((1, "ms"));
        write!(f, "{}{unit}", self.0 / unit_ms)
    }
}

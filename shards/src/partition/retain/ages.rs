//! The age that a topic gets by default, and how ages are shown.

use std::fmt;

use mortarmq_storage::layout;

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

layout! { enum DefaultAge { 0 => None, 1 => Limit, 2 => Retention } }

/// Milliseconds, shown as the command line takes them.
pub(crate) struct Age(pub u64);

impl fmt::Display for Age {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(86_400_000, "d"), (3_600_000, "h"), (60_000, "m"), (1000, "s")];
        let whole = units.into_iter().find(|(unit_ms, _)| self.0.is_multiple_of(*unit_ms));
        let (unit_ms, unit) = whole.unwrap_or((1, "ms"));
        write!(f, "{}{unit}", self.0 / unit_ms)
    }
}

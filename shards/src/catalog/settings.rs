//! A topic's settings. Each has a field in [`TopicLimits`] and a row in [`ALL`]. Its stored bytes,
//! its JSON, its flag in the CLI and its name in Kafka's protocol all follow from that row.

use std::collections::BTreeMap;

use mortarmq_storage::layout;
use serde::{Deserialize, Serialize};

use crate::partition::compact::{Cleanup, Lags};
use crate::partition::retain::{DEFAULT_AGE_MS, DefaultAge};

const DEDUP_WINDOW_MS: u64 = 300_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TopicLimits {
    /// Replaces the node's `retention_ms`, and holds even when disk space is low.
    pub retention_ms: Option<u64>,
    /// Older messages are deleted, settled or not.
    pub max_age_ms: Option<u64>,
    /// The size at which the topic is full.
    pub max_bytes: Option<u64>,
    pub when_full: WhenFull,
    pub dedup_window_ms: Option<u64>,
    /// Whether Kafka's default of seven days applies while no age is set, and to which messages.
    pub default_age: DefaultAge,
    /// When a full topic drops messages, `max_bytes` is a floor on what it keeps, not a cap.
    pub keeps_max_bytes: bool,
    pub cleanup: Cleanup,
    /// When compaction may act.
    pub lags: Lags,
}

impl TopicLimits {
    /// How long a dedup id is remembered, which is five minutes unless it is set.
    pub fn dedup_ms(&self) -> u64 {
        self.dedup_window_ms.unwrap_or(DEDUP_WINDOW_MS)
    }

    /// The limits in effect. A topic that only compacts ignores those that would delete messages.
    pub fn effective(self) -> Self {
        match self.cleanup.deletes() {
            true => self,
            false => Self { max_age_ms: None, max_bytes: self.quota_bytes(), ..self }
                .without_default_limit(),
        }
    }

    /// The size of unsettled messages at which publishes are refused, if there is one.
    pub fn quota_bytes(&self) -> Option<u64> {
        self.max_bytes.filter(|_| self.when_full == WhenFull::Refuse)
    }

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
        self.effective().max_age_ms.or(self.has_default_limit().then_some(DEFAULT_AGE_MS))
    }

    /// How long a settled message stays even when disk space is low, unless the node's default
    /// holds.
    pub fn guaranteed_retention_ms(&self) -> Option<u64> {
        let default_ms = (self.default_age != DefaultAge::None).then_some(DEFAULT_AGE_MS);
        Some(self.retention_ms.or(default_ms)?.min(self.age_limit_ms().unwrap_or(u64::MAX)))
    }

    /// The age at which a group loses a message, given its own maximum.
    pub fn group_age_ms(&self, max_age_ms: Option<u64>) -> Option<u64> {
        max_age_ms.into_iter().chain(self.effective().max_age_ms).min()
    }
}

/// What a topic does at its `max_bytes`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WhenFull {
    /// The oldest messages are deleted, settled or not, when a partition exceeds its share.
    #[default]
    Drop,
    /// Publishes are refused while the unsettled messages of all partitions take that much.
    Refuse,
}

layout! { enum WhenFull { 0 => Drop, 1 => Refuse } }

/// Every setting, in the order of their numbers. A new one goes last.
pub const ALL: &[Setting] =
    &[RETENTION, MAX_AGE, MAX_BYTES, WHEN_FULL, DEDUP_WINDOW, MIN_LAG, MAX_LAG, TOMBSTONE];

/// One setting of a topic. Its value is a number, or `None` while it is not set.
#[derive(Clone, Copy)]
pub struct Setting {
    /// Its position in [`ALL`]. It is stored, so it never changes.
    pub number: u8,
    /// Its name in JSON commands and reports.
    pub name: &'static str,
    /// Its flag in `topics configure`.
    pub flag: &'static str,
    pub help: &'static str,
    /// Its name among Kafka's topic settings, if one of those means just the same.
    pub kafka_name: Option<&'static str>,
    pub unit: Unit,
    pub minimum: u64,
    /// What is shown while it is not set.
    pub default: Option<u64>,
    pub get: fn(&TopicLimits) -> Option<u64>,
    pub set: fn(&mut TopicLimits, Option<u64>),
}

#[derive(Clone, Copy)]
pub enum Unit {
    Milliseconds,
    Bytes,
    Count,
    /// The position of one of these words.
    Words(&'static [&'static str]),
}

pub const RETENTION: Setting = Setting {
    number: 0,
    name: "retention_ms",
    flag: "retention",
    help: "How long a settled message stays replayable",
    kafka_name: None,
    unit: Unit::Milliseconds,
    minimum: 0,
    default: None,
    get: |limits| limits.retention_ms,
    set: |limits, ms| limits.retention_ms = ms,
};

pub const MAX_AGE: Setting = Setting {
    number: 1,
    name: "max_age_ms",
    flag: "max-age",
    help: "Drop older messages, settled or not",
    kafka_name: None,
    unit: Unit::Milliseconds,
    minimum: 1,
    default: None,
    get: |limits| limits.max_age_ms,
    set: |limits, ms| limits.max_age_ms = ms,
};

pub const MAX_BYTES: Setting = Setting {
    number: 2,
    name: "max_bytes",
    flag: "max-bytes",
    help: "The size at which the topic is full",
    kafka_name: None,
    unit: Unit::Bytes,
    minimum: 1,
    default: None,
    get: |limits| limits.max_bytes,
    set: |limits, bytes| limits.max_bytes = bytes,
};

pub const WHEN_FULL: Setting = Setting {
    number: 3,
    name: "when_full",
    flag: "when-full",
    help: "Whether a full topic drops its oldest messages, settled or not, or refuses publishes",
    kafka_name: None,
    unit: Unit::Words(&["drop", "refuse"]),
    minimum: 0,
    default: Some(0),
    get: |limits| (limits.when_full == WhenFull::Refuse).then_some(1),
    set: |limits, word| {
        limits.when_full = if word == Some(1) { WhenFull::Refuse } else { WhenFull::Drop }
    },
};

const DEDUP_WINDOW: Setting = Setting {
    number: 4,
    name: "dedup_window_ms",
    flag: "dedup-window",
    help: "How long a dedup id is remembered",
    kafka_name: None,
    unit: Unit::Milliseconds,
    minimum: 1,
    default: Some(DEDUP_WINDOW_MS),
    get: |limits| limits.dedup_window_ms,
    set: |limits, ms| limits.dedup_window_ms = ms,
};

pub const MIN_LAG: Setting = Setting {
    number: 5,
    name: "min_compaction_lag_ms",
    flag: "min-compaction-lag",
    help: "Compaction removes no younger message",
    kafka_name: Some("min.compaction.lag.ms"),
    unit: Unit::Milliseconds,
    minimum: 0,
    default: Some(0),
    get: |limits| Some(limits.lags.min_ms).filter(|ms| *ms > 0),
    set: |limits, ms| limits.lags.min_ms = ms.unwrap_or(0),
};

pub const MAX_LAG: Setting = Setting {
    number: 6,
    name: "max_compaction_lag_ms",
    flag: "max-compaction-lag",
    help: "Compact a message this old, however little that gains",
    kafka_name: Some("max.compaction.lag.ms"),
    unit: Unit::Milliseconds,
    minimum: 0,
    default: None,
    get: |limits| limits.lags.max_ms,
    set: |limits, ms| limits.lags.max_ms = ms,
};

const TOMBSTONE: Setting = Setting {
    number: 7,
    name: "tombstone_retention_ms",
    flag: "tombstone-retention",
    help: "How long a compacted topic keeps the empty value that deletes a key",
    kafka_name: Some("delete.retention.ms"),
    unit: Unit::Milliseconds,
    minimum: 0,
    default: Some(Lags::TOMBSTONE_MS),
    get: |limits| limits.lags.tombstone_ms,
    set: |limits, ms| limits.lags.tombstone_ms = ms,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LimitsChange {
    /// By the settings' numbers. `None` goes back to the default.
    pub values: BTreeMap<u8, Option<u64>>,
    pub default_age: Option<DefaultAge>,
    /// Applies only if `max_bytes` changes too.
    pub keeps_max_bytes: bool,
    pub compacts: Option<bool>,
    /// If it is `None`, a compacted topic deletes for as long as it has a limit that drops.
    pub deletes: Option<bool>,
}

impl LimitsChange {
    /// What it makes of a setting, if it changes that.
    pub fn get(&self, setting: Setting) -> Option<Option<u64>> {
        self.values.get(&setting.number).copied()
    }

    pub fn set(&mut self, setting: Setting, value: Option<u64>) {
        self.values.insert(setting.number, value);
    }

    /// Whether it sets a minimum lag above the maximum lag.
    pub fn has_crossed_lags(&self) -> bool {
        let (min, max) = (self.get(MIN_LAG).flatten(), self.get(MAX_LAG).flatten());
        min.zip(max).is_some_and(|(min, max)| min > max)
    }

    pub(crate) fn applied_to(&self, old: TopicLimits) -> TopicLimits {
        let compacts = self.compacts.unwrap_or(old.cleanup.compacts());
        if let Some(deletes) = self.deletes {
            return self.written_over(old, Cleanup::new(compacts, deletes));
        }
        // Turning compaction on clears the limits that delete. A limit that has been inactive must
        // never start deleting unless the change asks for it.
        let is_new = compacts && !old.cleanup.compacts();
        let effective =
            TopicLimits { cleanup: if is_new { Cleanup::Compact } else { old.cleanup }, ..old }
                .effective();
        let outlasts_default = self.get(RETENTION).flatten().is_some_and(|ms| ms > DEFAULT_AGE_MS);
        let effective = match self.get(MAX_AGE).is_some() || outlasts_default {
            true => effective.without_default_limit(),
            false => effective,
        };
        let new = self.written_over(effective, Cleanup::new(compacts, true));
        let drops = new.age_limit_ms().is_some() || new.max_bytes != new.quota_bytes();
        let is_given =
            [MAX_AGE, MAX_BYTES, WHEN_FULL].iter().any(|limit| self.get(*limit).is_some());
        let stays = old.cleanup == Cleanup::Both && !is_given;
        TopicLimits { cleanup: Cleanup::new(compacts, drops || stays), ..new }
    }

    fn written_over(&self, old: TopicLimits, cleanup: Cleanup) -> TopicLimits {
        let default_age = self.default_age.unwrap_or(old.default_age);
        let keeps_max_bytes =
            self.get(MAX_BYTES).map_or(old.keeps_max_bytes, |_| self.keeps_max_bytes);
        let mut new = TopicLimits { cleanup, default_age, keeps_max_bytes, ..old };
        for setting in ALL {
            if let Some(value) = self.get(*setting) {
                (setting.set)(&mut new, value);
            }
        }
        new
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_row_has_its_own_number_and_its_own_field() {
        for (position, setting) in ALL.iter().enumerate() {
            assert_eq!(usize::from(setting.number), position, "{}", setting.name);
            let mut limits = TopicLimits::default();
            (setting.set)(&mut limits, Some(1));
            let set = ALL.iter().filter(|other| (other.get)(&limits).is_some());
            assert_eq!(Vec::from_iter(set.map(|other| other.name)), [setting.name]);
        }
    }
}

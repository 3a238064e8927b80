//! Kafka's topic settings: which ones act, which are only stored, and which are refused.

use mortarmq_shards::content::kafka::BATCH_MAX_BYTES;
use mortarmq_shards::messages::{Definition, Listed};
use mortarmq_shards::model::{Cleanup, DefaultAge, Policy, TopicLimits, WhenFull};

use crate::config::DURATION_MAX_MS;
use crate::listener::kafka::fault::{Code, Outcome};

pub const CLEANUP: &str = "cleanup.policy";
const TOMBSTONE_MS: &str = "delete.retention.ms";
const MIN_LAG_MS: &str = "min.compaction.lag.ms";
const MAX_LAG_MS: &str = "max.compaction.lag.ms";
const RETENTION_MS: &str = "retention.ms";
const RETENTION_BYTES: &str = "retention.bytes";
const MESSAGE_BYTES: &str = "max.message.bytes";
const IN_SYNC: &str = "min.insync.replicas";
const UNLIMITED: &str = "9223372036854775807";
pub const MESSAGE_DEFAULT_BYTES: usize = 1_048_588;

/// The values that a setting takes.
#[derive(Clone, Copy)]
pub enum Takes {
    Number,
    Words(&'static [&'static str]),
    /// Only its default. The text says why.
    Only(&'static str),
    Text,
}

use Takes::{Number, Only, Text, Words};

/// Each setting with its default. Those that have no constant above have no effect, and are only
/// stored.
const SETTINGS: &[(&str, &str, Takes)] = &[
    (CLEANUP, "delete", Text),
    (
        "compression.type",
        "producer",
        Words(&["producer", "uncompressed", "gzip", "snappy", "lz4", "zstd"]),
    ),
    (TOMBSTONE_MS, "86400000", Number),
    ("file.delete.delay.ms", "60000", Number),
    ("flush.messages", "1", Number),
    ("flush.ms", "0", Number),
    ("follower.replication.throttled.replicas", "", Text),
    ("index.interval.bytes", "4096", Number),
    ("leader.replication.throttled.replicas", "", Text),
    (MAX_LAG_MS, UNLIMITED, Number),
    (MESSAGE_BYTES, "1048588", Number),
    ("message.downconversion.enable", "false", Words(&["true", "false"])),
    ("message.format.version", "3.0-IV1", Text),
    ("message.timestamp.after.max.ms", UNLIMITED, Only("timestamps are not checked")),
    ("message.timestamp.before.max.ms", UNLIMITED, Only("timestamps are not checked")),
    ("message.timestamp.type", "CreateTime", Only("records keep their producers' timestamps")),
    ("min.cleanable.dirty.ratio", "0.5", Text),
    (MIN_LAG_MS, "0", Number),
    (IN_SYNC, "", Number),
    ("preallocate", "false", Words(&["true", "false"])),
    ("remote.storage.enable", "false", Only("there is no remote storage")),
    (RETENTION_BYTES, "-1", Number),
    (RETENTION_MS, "604800000", Number),
    ("segment.bytes", "1073741824", Number),
    ("segment.index.bytes", "10485760", Number),
    ("segment.jitter.ms", "0", Number),
    ("segment.ms", "604800000", Number),
    (
        "unclean.leader.election.enable",
        "false",
        Only("a leader always has every acknowledged record"),
    ),
];

pub struct Shown {
    pub name: &'static str,
    pub value: String,
    pub is_default: bool,
    pub takes: Takes,
}

/// The settings that AlterConfigs resets unless it names them. Those that say when records are
/// removed are not among them, or a tool that changes one setting could remove a topic's records.
pub fn reset_unless_given() -> impl Iterator<Item = &'static str> {
    let kept = [CLEANUP, TOMBSTONE_MS, MIN_LAG_MS, MAX_LAG_MS, RETENTION_MS, RETENTION_BYTES];
    SETTINGS.iter().map(|(name, ..)| *name).filter(move |name| !kept.contains(name))
}

pub fn null_value(name: &str) -> String {
    format!("Null value not supported for {name}; give a value, or delete the setting")
}

pub fn message_max_bytes(topic: &Listed) -> usize {
    topic
        .properties
        .get(MESSAGE_BYTES)
        .and_then(|text| text.parse().ok())
        .unwrap_or(MESSAGE_DEFAULT_BYTES)
}

/// What `retention.ms` shows while the policy deletes, unless it is the node's default: the topic's
/// retention, or else its limit.
fn topic_age_ms(limits: &TopicLimits) -> Option<u64> {
    let deleting = TopicLimits { cleanup: Cleanup::Both, ..*limits };
    deleting.firm_retention_ms().or(deleting.age_limit_ms())
}

fn shown_age(limits: &TopicLimits, policy: &Policy) -> String {
    match topic_age_ms(limits).unwrap_or(policy.retention_ms) {
        DURATION_MAX_MS.. => "-1".to_owned(),
        age_ms => age_ms.to_string(),
    }
}

/// Whether one of a request's `count` settings merely repeats the `retention.ms` that was shown.
/// Applying it would turn a plain retention, or Kafka's default, into an age limit.
pub fn is_written_back(
    (name, value): (&str, &str),
    count: usize,
    is_incremental: bool,
    limits: &TopicLimits,
    policy: &Policy,
) -> bool {
    // AlterConfigs has to repeat those of the topic's own settings that are to stay.
    let repeats = count > SETTINGS.len() / 2 || (!is_incremental && topic_age_ms(limits).is_some());
    repeats && name == RETENTION_MS && value.trim() == shown_age(limits, policy)
}

pub fn show(
    Listed { route, limits, properties, .. }: &Listed,
    policy: &Policy,
    nodes: usize,
) -> Vec<Shown> {
    let share = limits
        .max_bytes
        .filter(|_| limits.when_full == WhenFull::Drop)
        .map(|all| all / route.shards.len() as u64);
    let show = |&(name, default, takes): &(&'static str, &str, Takes)| {
        let value = match name {
            CLEANUP => limits.cleanup.name().to_owned(),
            TOMBSTONE_MS => limits.lags.tombstone_ms().to_string(),
            MIN_LAG_MS => limits.lags.min_ms.to_string(),
            MAX_LAG_MS if let Some(ms) = limits.lags.max_ms => ms.to_string(),
            RETENTION_MS => shown_age(limits, policy),
            RETENTION_BYTES => share.map_or(default.to_owned(), |bytes| bytes.to_string()),
            _ if let Some(stored) = properties.get(name) => stored.clone(),
            IN_SYNC => (nodes / 2 + 1).to_string(),
            _ => default.to_owned(),
        };
        let is_default = match name {
            RETENTION_MS => limits.retention_ms.or(limits.max_age_ms).is_none(),
            _ => !properties.contains_key(name) && (value == default || name == IN_SYNC),
        };
        Shown { name, is_default, value, takes }
    };
    SETTINGS.iter().map(show).collect()
}

/// Changes the definition of a topic, given what it has so far.
pub struct Editor {
    pub definition: Definition,
    pub partitions: u64,
    pub nodes: usize,
    /// Its policy, with the changes so far.
    pub cleanup: Cleanup,
    /// Whether the topic's `max_bytes` is a quota, which Kafka's settings do not cover.
    pub has_quota: bool,
    /// Its limits before the changes.
    pub before: TopicLimits,
}

impl Editor {
    /// With no value, the setting goes back to its default.
    pub fn set(&mut self, name: &str, value: Option<&str>) -> Outcome {
        let refuse = |why: &str| Err(Code::InvalidConfig.because(format!("{name}: {why}")));
        let Some(&(name, default, takes)) = SETTINGS.iter().find(|(known, ..)| *known == name)
        else {
            return refuse("MortarMQ has no such topic setting");
        };
        let value = value.map(str::trim);
        let number = value.and_then(|text| text.parse::<i64>().ok());
        let limits = &mut self.definition.limits;
        limits.deletes = Some(self.cleanup == Cleanup::Both);
        match (name, takes, value, number) {
            (_, Number, Some(_), None | Some(..-1)) => return refuse("expected a whole number"),
            (_, Words(words), Some(given), _) if !words.contains(&given) => {
                return refuse(&format!("expected one of {}", words.join(", ")));
            }
            (_, Only(why), Some(given), _) if given != default => {
                return refuse(&format!("{why}, so it can only be {default}"));
            }
            (_, Text, Some(given), _) if given.len() > 1024 => {
                return refuse("the value is over 1024 bytes");
            }
            (MESSAGE_BYTES, _, _, Some(bytes))
                if !(0..=BATCH_MAX_BYTES as i64).contains(&bytes) =>
            {
                return refuse(&format!("it can be at most {BATCH_MAX_BYTES}"));
            }
            (CLEANUP, ..) => {
                let words: Vec<_> = value.unwrap_or(default).split(',').map(str::trim).collect();
                if words.iter().any(|word| !["compact", "delete"].contains(word)) {
                    return refuse("expected compact, delete or both");
                } else if words.contains(&"compact") && self.definition.name.ends_with(".dlq") {
                    return refuse("a dead-letter topic cannot be compacted");
                }
                self.cleanup = Cleanup::new(words.contains(&"compact"), words.contains(&"delete"));
                (limits.compacts, limits.deletes) =
                    (Some(self.cleanup.compacts()), Some(self.cleanup.deletes()));
            }
            (TOMBSTONE_MS | MIN_LAG_MS | MAX_LAG_MS, _, _, Some(-1)) => {
                return refuse("it cannot be negative");
            }
            (TOMBSTONE_MS, ..) => limits.tombstone_ms = Some(number.map(|ms| ms as u64)),
            (MIN_LAG_MS, ..) => limits.min_lag_ms = Some(number.unwrap_or(0) as u64),
            (MAX_LAG_MS, ..) => {
                limits.max_lag_ms = Some(number.filter(|ms| *ms < i64::MAX).map(|ms| ms as u64))
            }
            (IN_SYNC, _, _, Some(count)) if count > self.nodes as i64 / 2 + 1 => {
                return refuse("a write waits for a majority of the nodes, and for no more");
            }
            (RETENTION_MS, _, _, Some(ms)) => {
                let age_ms = u64::try_from(ms).ok().filter(|age_ms| *age_ms < DURATION_MAX_MS);
                limits.max_age_ms = Some(age_ms);
                limits.retention_ms = Some(age_ms.or(Some(DURATION_MAX_MS)));
            }
            (RETENTION_MS, ..) => {
                limits.max_age_ms = Some(None);
                // Keep a `--retention` that cannot have come from `retention.ms`.
                if self.before.retention_ms == self.before.max_age_ms.or(Some(DURATION_MAX_MS)) {
                    limits.retention_ms = Some(None);
                    if self.before.default_age == DefaultAge::None {
                        limits.default_age = Some(DefaultAge::Retention);
                    }
                }
            }
            (RETENTION_BYTES, _, _, Some(bytes @ 0..)) => {
                limits.max_bytes =
                    Some(Some((bytes as u64).saturating_mul(self.partitions).min(1 << 62)));
                (limits.when_full, limits.keeps_max_bytes) = (Some(WhenFull::Drop), true);
            }
            (RETENTION_BYTES, ..) => limits.max_bytes = (!self.has_quota).then_some(None),
            _ => self.definition.properties.push((name.to_owned(), value.map(str::to_owned))),
        }
        match self.definition.limits.has_crossed_lags() {
            true => refuse(&format!("{MIN_LAG_MS} cannot be above {MAX_LAG_MS}")),
            false => Ok(()),
        }
    }
}

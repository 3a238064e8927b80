//! Kafka's topic settings: which ones act, which are only stored, and which are refused.

use itertools::Itertools;
use mortarmq_shards::catalog::settings::{Setting, TopicLimits, Unit, WhenFull};
use mortarmq_shards::catalog::{Definition, Topic, settings as native};
use mortarmq_shards::content::kafka::BATCH_MAX_BYTES;
use mortarmq_shards::model::Policy;
use mortarmq_shards::model::names::DLQ_SUFFIX;
use mortarmq_shards::partition::compact::Cleanup;
use mortarmq_shards::partition::retain::DefaultAge;

use crate::config::DURATION_MAX_MS;
use crate::listener::kafka::codec::Writer;
use crate::listener::kafka::fault::{Code, Outcome};
use crate::listener::session::Shared;

pub const CLEANUP: &str = "cleanup.policy";
pub const RETENTION_MS: &str = "retention.ms";
const RETENTION_BYTES: &str = "retention.bytes";
const MESSAGE_BYTES: &str = "max.message.bytes";
const IN_SYNC: &str = "min.insync.replicas";
const UNLIMITED: &str = "9223372036854775807";
pub const MESSAGE_DEFAULT_BYTES: usize = 1_048_588;

#[derive(Clone, Copy)]
pub enum Takes {
    Number,
    Words(&'static [&'static str]),
    /// Only its default. The text says why.
    Only(&'static str),
    Text,
}

use Takes::{Number, Only, Text, Words};

/// The settings that are not simply one of the broker's own, each with its default. Those that have
/// no constant above have no effect, and are only stored.
const SETTINGS: &[(&str, &str, Takes)] = &[
    (CLEANUP, "delete", Text),
    (
        "compression.type",
        "producer",
        Words(&["producer", "uncompressed", "gzip", "snappy", "lz4", "zstd"]),
    ),
    ("file.delete.delay.ms", "60000", Number),
    ("flush.messages", "1", Number),
    ("flush.ms", "0", Number),
    ("follower.replication.throttled.replicas", "", Text),
    ("index.interval.bytes", "4096", Number),
    ("leader.replication.throttled.replicas", "", Text),
    (MESSAGE_BYTES, "1048588", Number),
    ("message.downconversion.enable", "false", Words(&["true", "false"])),
    ("message.format.version", "3.0-IV1", Text),
    ("message.timestamp.after.max.ms", UNLIMITED, Only("timestamps are not checked")),
    ("message.timestamp.before.max.ms", UNLIMITED, Only("timestamps are not checked")),
    ("message.timestamp.type", "CreateTime", Only("records keep their producers' timestamps")),
    ("min.cleanable.dirty.ratio", "0.5", Text),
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

/// The broker's own settings that Kafka has a name for.
fn native_settings() -> impl Iterator<Item = (&'static str, Setting)> {
    native::ALL.iter().filter_map(|setting| Some((setting.kafka_name?, *setting)))
}

pub struct Shown {
    pub name: &'static str,
    pub value: String,
    pub is_default: bool,
    pub takes: Takes,
}

impl Shown {
    /// Kafka's number for where the value comes from.
    pub fn source(&self) -> i8 {
        if self.is_default { 5 } else { 1 }
    }

    pub fn write<'w>(&self, w: &'w mut Writer, is_read_only: bool) -> &'w mut Writer {
        w.string(self.name).string(&self.value).bool(is_read_only).i8(self.source()).bool(false)
    }
}

/// The settings that AlterConfigs resets unless it names them. Those that say when records are
/// removed are not among them, or a tool that changes one setting could remove a topic's records.
pub fn reset_unless_given() -> impl Iterator<Item = &'static str> {
    let kept = [CLEANUP, RETENTION_MS, RETENTION_BYTES];
    SETTINGS.iter().map(|(name, ..)| *name).filter(move |name| !kept.contains(name))
}

pub fn null_value(name: &str) -> String {
    format!("Null value not supported for {name}; give a value, or delete the setting")
}

pub fn message_max_bytes(topic: &Topic) -> usize {
    let stored = topic.properties.get(MESSAGE_BYTES);
    stored.and_then(|text| text.parse().ok()).unwrap_or(MESSAGE_DEFAULT_BYTES)
}

/// What `retention.ms` shows while the policy deletes, unless it is the node's default: the topic's
/// retention, or else its limit.
fn topic_age_ms(limits: &TopicLimits) -> Option<u64> {
    let deleting = TopicLimits { cleanup: Cleanup::Both, ..*limits };
    deleting.guaranteed_retention_ms().or(deleting.age_limit_ms())
}

fn shown_age(limits: &TopicLimits, policy: &Policy) -> String {
    match topic_age_ms(limits).unwrap_or(policy.retention_ms) {
        DURATION_MAX_MS.. => "-1".to_owned(),
        age_ms => age_ms.to_string(),
    }
}

/// The `retention.ms` that was shown, if a request of `count` settings may merely repeat it.
/// Applying it would turn a plain retention, or Kafka's default, into an age limit.
pub fn repeatable_age(
    count: usize,
    is_incremental: bool,
    limits: &TopicLimits,
    policy: &Policy,
) -> Option<String> {
    // AlterConfigs has to repeat those of the topic's own settings that are to stay.
    let repeats = count > (SETTINGS.len() + native_settings().count()) / 2
        || (!is_incremental && topic_age_ms(limits).is_some());
    repeats.then(|| shown_age(limits, policy))
}

pub fn show(Topic { route, limits, properties, .. }: &Topic, shared: &Shared) -> Vec<Shown> {
    let share = limits
        .max_bytes
        .filter(|_| limits.when_full == WhenFull::Drop)
        .map(|all| all / route.shards.len() as u64);
    let show = |&(name, default, takes): &(&'static str, &str, Takes)| {
        let value = match name {
            CLEANUP => limits.cleanup.name().to_owned(),
            RETENTION_MS => shown_age(limits, &shared.policy),
            RETENTION_BYTES => share.map_or(default.to_owned(), |bytes| bytes.to_string()),
            _ if let Some(stored) = properties.get(name) => stored.clone(),
            IN_SYNC => (shared.node_count() / 2 + 1).to_string(),
            _ => default.to_owned(),
        };
        let is_default = match name {
            RETENTION_MS => limits.retention_ms.or(limits.max_age_ms).is_none(),
            _ => !properties.contains_key(name) && (value == default || name == IN_SYNC),
        };
        Shown { name, is_default, value, takes }
    };
    let show_native = |(name, setting): (_, Setting)| {
        let number = (setting.get)(limits).or(setting.default);
        let (value, takes) = match setting.unit {
            Unit::Words(words) => {
                (words.get(number.unwrap_or(0) as usize).unwrap_or(&"").to_string(), Words(words))
            }
            _ => (number.map_or(UNLIMITED.to_owned(), |number| number.to_string()), Number),
        };
        Shown { name, value, is_default: number == setting.default, takes }
    };
    let all = SETTINGS.iter().map(show).chain(native_settings().map(show_native));
    all.sorted_by_key(|shown| shown.name).collect()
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
        let value = value.map(str::trim);
        let number = value.and_then(|text| text.parse::<i64>().ok());
        let limits = &mut self.definition.limits;
        limits.deletes = Some(self.cleanup == Cleanup::Both);
        if let Some((_, setting)) = native_settings().find(|(known, _)| *known == name) {
            match value.map_or(Ok(None), |text| parse_native(setting, text)) {
                Ok(number) => limits.set(setting, number),
                Err(why) => return refuse(&why),
            }
            return match limits.has_crossed_lags() {
                true => refuse("min.compaction.lag.ms cannot be above max.compaction.lag.ms"),
                false => Ok(()),
            };
        }
        let Some(&(name, default, takes)) = SETTINGS.iter().find(|(known, ..)| *known == name)
        else {
            return refuse("MortarMQ has no such topic setting");
        };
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
                } else if words.contains(&"compact") && self.definition.name.ends_with(DLQ_SUFFIX) {
                    return refuse("a dead-letter topic cannot be compacted");
                }
                self.cleanup = Cleanup::new(words.contains(&"compact"), words.contains(&"delete"));
                (limits.compacts, limits.deletes) =
                    (Some(self.cleanup.compacts()), Some(self.cleanup.deletes()));
            }
            (IN_SYNC, _, _, Some(count)) if count > self.nodes as i64 / 2 + 1 => {
                return refuse("a write waits for a majority of the nodes, and for no more");
            }
            (RETENTION_MS, _, _, Some(ms)) => {
                let age_ms = u64::try_from(ms).ok().filter(|age_ms| *age_ms < DURATION_MAX_MS);
                limits.set(native::MAX_AGE, age_ms);
                limits.set(native::RETENTION, age_ms.or(Some(DURATION_MAX_MS)));
            }
            (RETENTION_MS, ..) => {
                limits.set(native::MAX_AGE, None);
                // Keep a `--retention` that cannot have come from `retention.ms`.
                if self.before.retention_ms == self.before.max_age_ms.or(Some(DURATION_MAX_MS)) {
                    limits.set(native::RETENTION, None);
                    if self.before.default_age == DefaultAge::None {
                        limits.default_age = Some(DefaultAge::Retention);
                    }
                }
            }
            (RETENTION_BYTES, _, _, Some(bytes @ 0..)) => {
                let all_bytes = (bytes as u64).saturating_mul(self.partitions).min(1 << 62);
                limits.set(native::MAX_BYTES, Some(all_bytes));
                limits.set(native::WHEN_FULL, Some(WhenFull::Drop as u64));
                limits.keeps_max_bytes = true;
            }
            (RETENTION_BYTES, ..) if self.has_quota => {}
            (RETENTION_BYTES, ..) => limits.set(native::MAX_BYTES, None),
            _ => self.definition.properties.push((name.to_owned(), value.map(str::to_owned))),
        }
        Ok(())
    }
}

fn parse_native(setting: Setting, text: &str) -> Result<Option<u64>, String> {
    if let Unit::Words(words) = setting.unit {
        let position = words.iter().position(|word| *word == text).map(|at| at as u64);
        return position.map(Some).ok_or(format!("expected one of {}", words.join(", ")));
    }
    match text.parse::<i64>() {
        Ok(i64::MAX) if setting.default.is_none() => Ok(None),
        Ok(number @ 0..) if number as u64 >= setting.minimum => Ok(Some(number as u64)),
        _ => Err(format!("expected a whole number, of at least {}", setting.minimum)),
    }
}

//! The commands' fields. The names must not change.

use base64::prelude::{BASE64_STANDARD, Engine};
use mortarmq::protocol::{ErrorCode, KeyHash, validate_existing, validate_group};
use mortarmq_shards::catalog::settings::{self, LimitsChange, Unit, WhenFull};
use mortarmq_shards::cluster::ScaleChange;
use mortarmq_shards::partition::deliver::RulesChange;
use mortarmq_shards::partition::query::Rank;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::rejected::Rejected;
use crate::config::DURATION_MAX_MS;

const REQUEST_MAX_BYTES: usize = 256 << 10;
const MOVE_RATE_MIN: u64 = 1000;

#[derive(Debug, Deserialize)]
#[serde(tag = "command", deny_unknown_fields)]
pub enum Command {
    #[serde(rename = "topics create")]
    TopicsCreate { topic: String, partitions: Option<u64> },
    #[serde(rename = "topics delete")]
    TopicsDelete { topic: String },
    #[serde(rename = "topics purge")]
    TopicsPurge {
        topic: String,
        #[serde(default)]
        unread: bool,
    },
    #[serde(rename = "topics salvage")]
    TopicsSalvage { topic: String },
    #[serde(rename = "topics configure")]
    TopicsConfigure(ConfigureTopic),
    #[serde(rename = "topics describe")]
    TopicsDescribe { topic: String },
    #[serde(rename = "topics routes")]
    TopicsRoutes { topic: String },
    #[serde(rename = "topics list")]
    TopicsList {},
    #[serde(rename = "groups create")]
    GroupsCreate(CreateGroup),
    #[serde(rename = "groups list")]
    GroupsList { topic: Option<String> },
    #[serde(rename = "groups describe")]
    GroupsDescribe { group: String, topic: Option<String> },
    #[serde(rename = "groups delete")]
    GroupsDelete { group: String, topic: String },
    #[serde(rename = "groups rules")]
    GroupsRules { group: String, topic: String },
    #[serde(rename = "groups pause")]
    GroupsPause { group: String, topic: String },
    #[serde(rename = "groups resume")]
    GroupsResume { group: String, topic: String },
    #[serde(rename = "groups configure")]
    GroupsConfigure(ConfigureGroup),
    #[serde(rename = "groups seek")]
    GroupsSeek(SeekGroup),
    #[serde(rename = "peek")]
    Peek(Peek),
    #[serde(rename = "explain group")]
    ExplainGroup { topic: String, group: Option<String> },
    #[serde(rename = "explain message")]
    ExplainMessage { topic: String, partition: u16, sequence: u64 },
    #[serde(rename = "dlq list")]
    DlqList(Peek),
    #[serde(rename = "dlq redrive")]
    DlqRedrive(Redrive),
    #[serde(rename = "scheduled list")]
    ScheduledList(Scheduled),
    #[serde(rename = "scheduled cancel")]
    ScheduledCancel { topic: String, key: Option<String>, key_base64: Option<String> },
    #[serde(rename = "leader get")]
    LeaderGet {},
    #[serde(rename = "leader transfer")]
    LeaderTransfer { node_id: Option<u64> },
    #[serde(rename = "cluster status")]
    ClusterStatus {},
    #[serde(rename = "cluster upgrade")]
    ClusterUpgrade {},
    #[serde(rename = "cluster add")]
    ClusterAdd { node_id: u64, peer: String, client: String, zone: Option<String> },
    #[serde(rename = "cluster remove")]
    ClusterRemove { node_id: u64 },
    #[serde(rename = "cluster set-address")]
    ClusterSetAddress { node_id: u64, peer: Option<String>, client: Option<String> },
    #[serde(rename = "cluster safe-to-stop")]
    ClusterSafeToStop { node_id: u64 },
    #[serde(rename = "cluster configure")]
    ClusterConfigure(ConfigureCluster),
    #[serde(rename = "backup begin")]
    BackupBegin {},
    #[serde(rename = "backup image")]
    BackupImage { cut: u64, from: usize },
    #[serde(rename = "backup read")]
    BackupRead { cut: u64, shard: u16, ranges: Vec<[u64; 3]>, bytes: usize },
    #[serde(rename = "backup end")]
    BackupEnd { cut: u64 },
    #[serde(rename = "broker status")]
    BrokerStatus {},
    #[serde(rename = "connections list")]
    ConnectionsList {},
    #[serde(rename = "top")]
    Top {},
}

/// A field that is absent stays as it is, and `null` goes back to the default.
pub type Setting<T> = Option<Option<T>>;

pub fn setting<'de, T: Deserialize<'de>, D: Deserializer<'de>>(
    input: D,
) -> Result<Setting<T>, D::Error> {
    Option::deserialize(input).map(Some)
}

pub fn bounded(
    name: &str,
    value: Setting<u64>,
    least: u64,
    most: u64,
) -> Result<Setting<u64>, Rejected> {
    match value {
        Some(Some(value)) if !(least..=most).contains(&value) => Err(Rejected::invalid(
            ErrorCode::INVALID_REQUEST,
            format!("{name} is out of range; give {least} to {most}, or null (`none` in the CLI)"),
        )),
        _ => Ok(value),
    }
}

#[derive(Debug, Deserialize)]
pub struct ConfigureTopic {
    pub topic: String,
    compact: Option<bool>,
    pub key_hash: Option<KeyHash>,
    /// The rows of [`settings::ALL`], by name.
    #[serde(flatten)]
    settings: serde_json::Map<String, Value>,
}

/// The number that a JSON value stands for in one of a topic's settings.
fn topic_setting(setting: &settings::Setting, given: &Value) -> Result<Setting<u64>, Rejected> {
    let (number, most, expected) = match setting.unit {
        Unit::Words(words) => {
            let position = words.iter().position(|word| given == word);
            (position.map(|at| at as u64), u64::MAX, words.join(" or "))
        }
        Unit::Milliseconds => (given.as_u64(), DURATION_MAX_MS, "milliseconds".to_owned()),
        Unit::Bytes | Unit::Count => (given.as_u64(), 1 << 62, "a whole number".to_owned()),
    };
    match (number, setting.unit) {
        (None, _) if !given.is_null() => {
            let message = format!("{} is not valid; give {expected}", setting.name);
            Err(Rejected::invalid(ErrorCode::INVALID_REQUEST, message))
        }
        // A word has no `none`, so `null` leaves it as it is.
        (None, Unit::Words(_)) => Ok(None),
        _ => bounded(setting.name, Some(number), setting.least, most),
    }
}

impl ConfigureTopic {
    pub fn change(&self) -> Result<LimitsChange, Rejected> {
        let mut change = LimitsChange { compacts: self.compact, ..LimitsChange::default() };
        for (name, given) in &self.settings {
            let Some(setting) = settings::ALL.iter().find(|setting| setting.name == name) else {
                let known = Vec::from_iter(settings::ALL.iter().map(|setting| setting.name));
                let message = format!("unknown field `{name:.64}`; give {}", known.join(", "));
                return Err(Rejected::invalid(ErrorCode::INVALID_REQUEST, message));
            };
            if let Some(value) = topic_setting(setting, given)? {
                change.set(*setting, value);
            }
        }
        let refuses = change.get(settings::WHEN_FULL) == Some(Some(WhenFull::Refuse as u64));
        if refuses && self.topic.ends_with(".dlq") {
            let message = "a dead-letter topic cannot refuse, or its topic's groups would stall; \
                           give it max_bytes alone";
            return Err(Rejected::invalid(ErrorCode::INVALID_REQUEST, message));
        }
        if self.compact == Some(true) && self.topic.ends_with(".dlq") {
            let message =
                "a dead-letter topic cannot be compacted; give it max_age_ms or max_bytes";
            return Err(Rejected::invalid(ErrorCode::INVALID_REQUEST, message));
        }
        if self.key_hash.is_some() && self.topic.ends_with(".dlq") {
            let message =
                "a dead letter keeps its message's partition; set the key hash of its topic";
            return Err(Rejected::invalid(ErrorCode::INVALID_REQUEST, message));
        }
        if change.has_crossed_lags() {
            let message = "min_compaction_lag_ms is above max_compaction_lag_ms; lower it";
            return Err(Rejected::invalid(ErrorCode::INVALID_REQUEST, message));
        }
        Ok(change)
    }
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CreateGroup {
    pub topic: String,
    pub group: String,
    pub from: Option<End>,
    pub owner: Option<String>,
    #[serde(default)]
    pub kafka: bool,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ConfigureGroup {
    pub topic: String,
    pub group: String,
    #[serde(default, deserialize_with = "setting")]
    pub owner: Setting<String>,
    #[serde(default, deserialize_with = "setting")]
    lease_ms: Setting<u64>,
    #[serde(default, deserialize_with = "setting")]
    max_attempts: Setting<u64>,
    #[serde(default, deserialize_with = "setting")]
    backoff_ms: Setting<u64>,
    #[serde(default, deserialize_with = "setting")]
    max_backoff_ms: Setting<u64>,
    ordered: Option<bool>,
    shared: Option<bool>,
}

impl ConfigureGroup {
    pub fn sets_rules(&self) -> bool {
        let numbers = [self.lease_ms, self.max_attempts, self.backoff_ms, self.max_backoff_ms];
        numbers.iter().any(Option::is_some) || self.ordered.or(self.shared).is_some()
    }

    pub fn change(&self) -> Result<RulesChange, Rejected> {
        let max_attempts = bounded("max_attempts", self.max_attempts, 1, u16::MAX.into())?;
        Ok(RulesChange {
            lease_ms: bounded("lease_ms", self.lease_ms, 1, DURATION_MAX_MS)?,
            max_attempts: max_attempts.map(|set| set.map(|attempts| attempts as u16)),
            backoff_ms: bounded("backoff_ms", self.backoff_ms, 0, DURATION_MAX_MS)?,
            ordered: self.ordered,
            paused: None,
            shared: self.shared,
            max_backoff_ms: bounded("max_backoff_ms", self.max_backoff_ms, 0, DURATION_MAX_MS)?,
        })
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Point {
    Earliest,
    Latest,
    Sequence(u64),
    UnixUs(u64),
}

/// Where a new group starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum End {
    Earliest,
    Latest,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SeekGroup {
    pub topic: String,
    pub group: String,
    pub to: Point,
    pub partition: Option<u16>,
    #[serde(default)]
    pub dry_run: bool,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Peek {
    pub topic: String,
    pub partition: u16,
    pub from: Option<Point>,
    pub until_unix_us: Option<u64>,
    pub limit: Option<usize>,
    pub key: Option<String>,
    pub key_base64: Option<String>,
    /// Only messages whose last header of each name has this value.
    #[serde(default)]
    pub headers: std::collections::BTreeMap<String, String>,
    #[serde(default)]
    pub omit_values: bool,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Redrive {
    pub topic: String,
    pub partition: u16,
    /// Sequences in the dead-letter topic.
    pub sequences: Vec<u64>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scheduled {
    pub topic: String,
    pub key: Option<String>,
    pub key_base64: Option<String>,
    /// The `next` of the page before.
    pub after: Option<Rank>,
    pub limit: Option<usize>,
}

/// A key that is given as text, or in base64.
pub fn key(text: Option<&str>, base64: Option<&str>) -> Result<Option<Vec<u8>>, Rejected> {
    let Some(encoded) = base64 else { return Ok(text.map(Vec::from)) };
    let message = "key_base64 is not base64; encode it with padding";
    BASE64_STANDARD
        .decode(encoded)
        .map(Some)
        .map_err(|_| Rejected::invalid(ErrorCode::INVALID_REQUEST, message))
}

impl Command {
    /// The topic that it names.
    pub fn topic(&self) -> Option<&str> {
        self.names().0
    }

    /// The topic that it names, and the group.
    fn names(&self) -> (Option<&str>, Option<&String>) {
        match self {
            Self::TopicsCreate { topic, .. }
            | Self::TopicsDelete { topic }
            | Self::ScheduledCancel { topic, .. }
            | Self::DlqList(Peek { topic, .. })
            | Self::DlqRedrive(Redrive { topic, .. })
            | Self::TopicsPurge { topic, .. }
            | Self::TopicsSalvage { topic }
            | Self::TopicsDescribe { topic }
            | Self::TopicsRoutes { topic }
            | Self::ScheduledList(Scheduled { topic, .. })
            | Self::TopicsConfigure(ConfigureTopic { topic, .. })
            | Self::Peek(Peek { topic, .. })
            | Self::ExplainMessage { topic, .. } => (Some(topic), None),
            Self::GroupsCreate(CreateGroup { topic, group, .. })
            | Self::GroupsDelete { topic, group }
            | Self::GroupsRules { topic, group }
            | Self::GroupsPause { topic, group }
            | Self::GroupsResume { topic, group }
            | Self::GroupsConfigure(ConfigureGroup { topic, group, .. })
            | Self::GroupsSeek(SeekGroup { topic, group, .. }) => (Some(topic), Some(group)),
            Self::ExplainGroup { topic, group } => (Some(topic), group.as_ref()),
            Self::GroupsList { topic } => (topic.as_deref(), None),
            Self::GroupsDescribe { topic, group } => (topic.as_deref(), Some(group)),
            Self::TopicsList {}
            | Self::LeaderGet {}
            | Self::LeaderTransfer { .. }
            | Self::ClusterStatus {}
            | Self::ClusterUpgrade {}
            | Self::ClusterConfigure(_)
            | Self::ClusterAdd { .. }
            | Self::ClusterRemove { .. }
            | Self::ClusterSetAddress { .. }
            | Self::ClusterSafeToStop { .. }
            | Self::BackupBegin {}
            | Self::BackupImage { .. }
            | Self::BackupRead { .. }
            | Self::BackupEnd { .. }
            | Self::BrokerStatus {}
            | Self::ConnectionsList {}
            | Self::Top {} => (None, None),
        }
    }
}

pub fn parse(json: &[u8]) -> Result<Command, Rejected> {
    let invalid = |cause: &str| {
        // The cause can quote the request, and an ERR's message has room for 512 bytes.
        let cause = &cause[..cause.floor_char_boundary(400)];
        let fix = r#"send a JSON object such as {"command":"topics list"}"#;
        Rejected::invalid(ErrorCode::INVALID_REQUEST, format!("{cause}; {fix}"))
    };
    if json.len() > REQUEST_MAX_BYTES {
        return Err(invalid("the request is over 256 KiB"));
    }
    // Serde would also take an array, with the fields by position.
    if !json.trim_ascii_start().starts_with(b"{") {
        return Err(invalid("the request is not an object"));
    }
    let command: Command = serde_json::from_slice(json).map_err(|error| {
        invalid(&error.to_string().replacen("unknown variant", "unknown command or word", 1))
    })?;
    let misnamed = |field| {
        move |error| Rejected::invalid(ErrorCode::INVALID_TOPIC, format!("{field}: {error}"))
    };
    let (topic, group) = command.names();
    topic.map(|name| validate_existing(name.as_bytes())).transpose().map_err(misnamed("topic"))?;
    group.map(|name| validate_group(name.as_bytes())).transpose().map_err(misnamed("group"))?;
    Ok(command)
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ConfigureCluster {
    replicas: Option<Value>,
    leaders: Option<Leaders>,
    shards: Option<u64>,
    #[serde(default, deserialize_with = "setting")]
    move_rate: Setting<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Leaders {
    Single,
    Spread,
}

impl ConfigureCluster {
    pub fn change(&self) -> Result<ScaleChange, Rejected> {
        let replicas = |given: &Value| match given.to_string().trim_matches('"') {
            "all" => Ok(None),
            "3" => Ok(Some(3)),
            "5" => Ok(Some(5)),
            _ => Err(Rejected::invalid(
                ErrorCode::INVALID_REQUEST,
                "replicas is out of range; give \"all\", 3 or 5",
            )),
        };
        Ok(ScaleChange {
            replicas: self.replicas.as_ref().map(replicas).transpose()?,
            spreads_leaders: self.leaders.map(|leaders| leaders == Leaders::Spread),
            shards: self.shards.map(|count| count.try_into().unwrap_or(u16::MAX)),
            move_rate: bounded("move_rate", self.move_rate, MOVE_RATE_MIN, 1 << 62)?,
        })
    }
}

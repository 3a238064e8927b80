//! The commands' fields, as the CLI writes them and the broker reads them. The names must not change.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use mortarmq::protocol::{ErrorCode, validate_existing, validate_group};
use mortarmq_shards::model::names::DLQ_SUFFIX;
use mortarmq_shards::partition::query::Rank;
use serde::{Deserialize, Serialize};

use super::flags::{ConfigureCluster, ConfigureGroup, ConfigureTopic, CreateGroup, GroupRef};
use super::rejected::{Outcome, Rejected};

const REQUEST_MAX_BYTES: usize = 256 << 10;

#[derive(Serialize, Deserialize)]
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
    GroupsDelete(GroupRef),
    #[serde(rename = "groups rules")]
    GroupsRules(GroupRef),
    #[serde(rename = "groups pause")]
    GroupsPause(GroupRef),
    #[serde(rename = "groups resume")]
    GroupsResume(GroupRef),
    #[serde(rename = "groups configure")]
    GroupsConfigure(ConfigureGroup),
    #[serde(rename = "groups seek")]
    GroupsSeek(SeekGroup),
    #[serde(rename = "peek")]
    Peek(ReadPage),
    #[serde(rename = "explain group")]
    ExplainGroup { topic: String, group: Option<String> },
    #[serde(rename = "explain message")]
    ExplainMessage { topic: String, partition: u16, sequence: u64 },
    #[serde(rename = "dlq list")]
    DlqList(ReadPage),
    /// The sequences are those in the dead-letter topic.
    #[serde(rename = "dlq redrive")]
    DlqRedrive { topic: String, partition: u16, sequences: Vec<u64> },
    #[serde(rename = "scheduled list")]
    ScheduledList(ListScheduled),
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
    #[serde(rename = "backup state")]
    BackupState { cut: u64, shard: u16, from: usize },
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

/// A position in a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Point {
    Earliest,
    Latest,
    Sequence(u64),
    UnixUs(u64),
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SeekGroup {
    pub topic: String,
    pub group: String,
    pub to: Point,
    pub partition: Option<u16>,
    #[serde(default)]
    pub dry_run: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ReadPage {
    pub topic: String,
    pub partition: u16,
    pub from: Option<Point>,
    pub until_unix_us: Option<u64>,
    pub limit: Option<usize>,
    pub key: Option<String>,
    pub key_base64: Option<String>,
    /// Only messages whose last header of each name has this value.
    #[serde(default)]
    pub headers: BTreeMap<String, String>,
    #[serde(default)]
    pub omit_values: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ListScheduled {
    pub topic: String,
    pub key: Option<String>,
    pub key_base64: Option<String>,
    /// The `next` of the page before.
    pub after: Option<Rank>,
    pub limit: Option<usize>,
}

/// A key that is given as text, or in base64.
pub fn key(text: &Option<String>, base64: &Option<String>) -> Outcome<Option<Vec<u8>>> {
    let Some(encoded) = base64 else { return Ok(text.as_deref().map(Vec::from)) };
    let message = "key_base64 is not base64; encode it with padding";
    BASE64_STANDARD.decode(encoded).map(Some).map_err(|_| Rejected::bad_request(message))
}

/// The fields that mean the same in every command that has them.
#[derive(Deserialize)]
struct Names {
    topic: Option<String>,
    group: Option<String>,
}

/// Also gives the topic that the command acts on, which for `dlq list` is the dead-letter topic.
pub fn parse(json: &[u8]) -> Outcome<(Command, Option<String>)> {
    let invalid = |cause: &str| {
        // The cause can quote the request, and an ERR's message has room for 512 bytes.
        let cause = &cause[..cause.floor_char_boundary(400)];
        let fix = r#"send a JSON object such as {"command":"topics list"}"#;
        Rejected::bad_request(format!("{cause}; {fix}"))
    };
    if json.len() > REQUEST_MAX_BYTES {
        return Err(invalid("the request is over 256 KiB"));
    }
    // Serde would also take an array, with the fields by position.
    if !json.trim_ascii_start().starts_with(b"{") {
        return Err(invalid("the request is not an object"));
    }
    let unreadable = |error: serde_json::Error| {
        invalid(&error.to_string().replacen("unknown variant", "unknown command or word", 1))
    };
    let mut command = serde_json::from_slice(json).map_err(unreadable)?;
    let Names { mut topic, group } = serde_json::from_slice(json).map_err(unreadable)?;
    let misnamed =
        |field, error| Rejected::invalid(ErrorCode::INVALID_TOPIC, format!("{field}: {error}"));
    if let Some(name) = &topic {
        validate_existing(name.as_bytes()).map_err(|error| misnamed("topic", error))?;
    }
    if let Some(name) = &group {
        validate_group(name.as_bytes()).map_err(|error| misnamed("group", error))?;
    }
    if let Command::DlqList(page) = &mut command {
        page.topic += DLQ_SUFFIX;
        topic = Some(page.topic.clone());
    }
    Ok((command, topic))
}

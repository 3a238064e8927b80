//! The commands whose fields in JSON are their flags in the CLI. A field's comment is its help.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Arg, ArgMatches, Args, FromArgMatches, ValueEnum};
use mortarmq::protocol::KeyHash;
use mortarmq_shards::catalog::settings::{self, Unit};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value, json};

use super::setting::{self, Override, present};

#[derive(Args, Serialize, Deserialize)]
pub struct ConfigureTopic {
    /// The topic
    #[arg(value_name = "NAME")]
    pub topic: String,
    #[command(flatten)]
    #[serde(flatten)]
    pub settings: TopicSettings,
    /// Keep only the last message of each key; `--compact=false` ends that
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    pub compact: Option<bool>,
    /// What gives a key its partition; by default, the first keys decide. Stored messages stay where they are
    #[arg(long, ignore_case = true)]
    #[arg(value_parser = word(&["fnv1a32", "murmur2", "crc32", "sarama"]).try_map(KeyHash::deserialize))]
    pub key_hash: Option<KeyHash>,
}

#[derive(Args, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GroupRef {
    /// The consumer group
    pub group: String,
    /// The topic
    #[arg(long)]
    pub topic: String,
}

/// Where a new group starts.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GroupStart {
    Earliest,
    Latest,
}

#[derive(Args, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CreateGroup {
    /// The consumer group
    pub group: String,
    /// The topic
    #[arg(long)]
    pub topic: String,
    /// Where it starts
    #[arg(long, default_value = "earliest", ignore_case = true)]
    pub from: Option<GroupStart>,
    /// The name of the token that it belongs to; by default, the first that consumes in it
    #[arg(long, value_name = "NAME")]
    pub owner: Option<String>,
    /// Make it a group for Kafka's clients
    #[arg(long, conflicts_with = "from")]
    #[serde(default)]
    pub kafka: bool,
}

#[derive(Args, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ConfigureGroup {
    /// The consumer group
    pub group: String,
    /// The topic
    #[arg(long)]
    pub topic: String,
    /// How long a delivery may stay unsettled
    #[arg(long = "lease", value_name = "DURATION", value_parser = setting::duration)]
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub lease_ms: Option<Override>,
    /// The attempt whose failure dead-letters a message
    #[arg(long, alias = "attempts", value_name = "N", value_parser = setting::number)]
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub max_attempts: Option<Override>,
    /// The wait before the first retry; it doubles, by default up to 30s
    #[arg(long = "backoff", value_name = "DURATION", value_parser = setting::duration)]
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub backoff_ms: Option<Override>,
    /// Keep each key in order through retries; `--ordered false` ends that
    #[arg(long, num_args = 0..=1, default_missing_value = "true", value_name = "BOOL")]
    pub ordered: Option<bool>,
    /// Let any member take the next message of any partition; `--shared=false` ends that
    #[arg(long, num_args = 0..=1, default_missing_value = "true", value_name = "BOOL")]
    pub shared: Option<bool>,
    /// The longest that the wait before a retry grows to
    #[arg(long = "max-backoff", value_name = "DURATION", value_parser = setting::duration)]
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub max_backoff_ms: Option<Override>,
    /// Hand it to the token of this name; with '', to the next that consumes in it
    #[arg(long, value_name = "NAME")]
    #[serde(default, deserialize_with = "null_as_empty", skip_serializing_if = "Option::is_none")]
    pub owner: Option<String>,
}

fn null_as_empty<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    Ok(Some(Option::<String>::deserialize(input)?.unwrap_or_default()))
}

#[derive(Args, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ConfigureCluster {
    /// How many members hold each shard; fewer than all spreads the leaders too
    #[arg(long, value_parser = word(&["all", "3", "5"]), ignore_case = true)]
    pub replicas: Option<Value>,
    /// Whether one member leads every shard, or each leads its share
    #[arg(long, ignore_case = true)]
    pub leaders: Option<Leaders>,
    /// Raise the number of shards, up to 256; only new topics use the new ones
    #[arg(long, value_name = "N")]
    pub shards: Option<u64>,
    /// The most that all moves together copy in a second, or `none`
    #[arg(long, value_name = "SIZE", value_parser = setting::rate)]
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub move_rate: Option<Override>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Leaders {
    Single,
    Spread,
}

/// Reads one of these words, as the JSON string that it stands for.
fn word(words: &'static [&'static str]) -> impl TypedValueParser<Value = Value> {
    PossibleValuesParser::new(words).map(|word| json!(word.to_lowercase()))
}

/// Those rows of [`settings::ALL`] that are given, by their names in JSON.
#[derive(Serialize, Deserialize)]
#[serde(transparent)]
pub struct TopicSettings(pub Map<String, Value>);

type ParseSetting = fn(&str) -> Result<Override, String>;

fn flag(row: &settings::Setting) -> Arg {
    let flag = Arg::new(row.flag).long(row.flag).help(row.help);
    let (value_name, parse): (_, ParseSetting) = match row.unit {
        Unit::Milliseconds => ("DURATION", setting::duration),
        Unit::Bytes => ("SIZE", setting::size),
        Unit::Count => ("N", setting::number),
        Unit::Words(words) => {
            return flag.value_name("WORD").ignore_case(true).value_parser(word(words));
        }
    };
    flag.value_name(value_name).value_parser(parse.map(Value::from))
}

impl Args for TopicSettings {
    fn augment_args(command: clap::Command) -> clap::Command {
        command.args(settings::ALL.iter().map(flag))
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for TopicSettings {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |row: &settings::Setting| {
            Some((row.name.to_owned(), matches.get_one::<Value>(row.flag)?.clone()))
        };
        Ok(Self(settings::ALL.iter().filter_map(given).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|given| *self = given)
    }
}

//! One entry of `tokens_file`, as it is written there and as `tokens new` takes it.

use std::num::NonZeroU32;

use clap::Args;
use mortarmq::protocol::MAX_NAME_BYTES;
use mortarmq_shards::model::Principal;
use serde::{Deserialize, Deserializer, Serialize};

use super::token::Token;

#[derive(Debug, Args, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TokenEntry {
    /// Its name in tokens_file. Tokens with one name own the same groups
    pub name: String,
    #[arg(skip)]
    pub sha256: String,
    /// May publish to this topic; may be repeated
    #[arg(long, value_name = "TOPIC")]
    #[serde(default)]
    pub publish: Vec<String>,
    /// May consume it, and read its messages
    #[arg(long, value_name = "TOPIC")]
    #[serde(default)]
    pub consume: Vec<String>,
    /// May create, change and delete it and its groups
    #[arg(long, value_name = "TOPIC")]
    #[serde(default)]
    pub admin: Vec<String>,
    /// May use this group, though another token owns it
    #[arg(long, value_name = "GROUP")]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub group: Vec<String>,
    /// Slow its publishes to this much a second, on each node
    #[arg(long, value_name = "SIZE", value_parser = parse_rate)]
    #[serde(default, deserialize_with = "rate")]
    pub publish_rate: Option<u64>,
    /// Refuse its connections beyond this many, on each node
    #[arg(long, value_name = "N")]
    pub max_connections: Option<NonZeroU32>,
    #[arg(skip)]
    pub sqs_access_key_id: Option<String>,
    #[arg(skip)]
    pub sqs_secret_access_key: Option<String>,
}

/// Reads a size, which may end in `/s`.
fn parse_rate(text: &str) -> Result<u64, String> {
    crate::config::size(&text.trim().trim_end_matches("/s").into(), 1..=1 << 62)
}

fn rate<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    let value = toml::Value::deserialize(input)?;
    let expected = "publish_rate must be a size above 0, such as '10 MiB'";
    let rate = parse_rate(value.as_str().unwrap_or(&value.to_string()));
    rate.map(Some).map_err(|_| serde::de::Error::custom(expected))
}

/// The catalog stores a token's name with each group that it owns.
pub fn check_name(name: &str) -> Result<(), String> {
    match name.len() {
        ..=MAX_NAME_BYTES => Ok(()),
        _ => Err(format!("a token's name has at most {MAX_NAME_BYTES} bytes; choose another")),
    }
}

impl From<TokenEntry> for Token {
    fn from(entry: TokenEntry) -> Self {
        let TokenEntry { name, publish, consume, admin, group, .. } = entry;
        let principal = Principal { name: Some(name), publish, consume, admin, groups: group };
        Self {
            principal: principal.into(),
            publish_rate: entry.publish_rate,
            max_connections: entry.max_connections,
            sqs_access_key_id: entry.sqs_access_key_id,
            sqs_secret_access_key: entry.sqs_secret_access_key,
            usage: Default::default(),
        }
    }
}

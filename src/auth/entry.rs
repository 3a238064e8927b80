//! One entry of `tokens_file`, as it is written.

use std::num::NonZeroU32;

use mortarmq::protocol::MAX_NAME_BYTES;
use mortarmq_shards::model::Principal;
use serde::{Deserialize, Deserializer, Serialize};

use super::token::Token;

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TokenEntry {
    pub name: String,
    pub sha256: String,
    #[serde(default)]
    pub publish: Vec<String>,
    #[serde(default)]
    pub consume: Vec<String>,
    #[serde(default)]
    pub admin: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub group: Vec<String>,
    #[serde(default, deserialize_with = "rate", skip_serializing_if = "Option::is_none")]
    pub publish_rate: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_connections: Option<NonZeroU32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sqs_access_key_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sqs_secret_access_key: Option<String>,
}

fn rate<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    let expected =
        |_| serde::de::Error::custom("publish_rate must be a size above 0, such as '10 MiB'");
    Token::parse_rate(&toml::Value::deserialize(input)?).map(Some).map_err(expected)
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
        Self {
            principal: Principal { name: Some(name), publish, consume, admin, groups: group }
                .into(),
            publish_rate: entry.publish_rate,
            max_connections: entry.max_connections,
            sqs_access_key_id: entry.sqs_access_key_id,
            sqs_secret_access_key: entry.sqs_secret_access_key,
            usage: Default::default(),
        }
    }
}

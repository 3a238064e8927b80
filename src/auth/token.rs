//! A client token, and what it may do.

use std::num::NonZeroU32;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize};

use super::usage::Usage;

/// What a token may do with a topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grant {
    /// Know that it exists, and see its figures. Any other grant includes this.
    See,
    Publish,
    /// Subscribe, and read stored messages.
    Consume,
    /// Create, change and delete. It includes reading stored messages, but not subscribing.
    Admin,
}

/// One entry of `tokens_file`. Each list holds prefixes of topic names; `""` covers all.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Token {
    pub name: String,
    pub sha256: String,
    #[serde(default)]
    pub publish: Vec<String>,
    #[serde(default)]
    pub consume: Vec<String>,
    #[serde(default)]
    pub admin: Vec<String>,
    /// In bytes a second, on each node.
    #[serde(default, deserialize_with = "rate", skip_serializing_if = "Option::is_none")]
    pub publish_rate: Option<u64>,
    /// On each node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_connections: Option<NonZeroU32>,
    /// The key pair that signs its SQS requests. A signature can be checked only with the secret itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sqs_access_key_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sqs_secret_access_key: Option<String>,
    #[serde(skip)]
    pub usage: Arc<Usage>,
}

fn rate<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    let expected =
        |_| serde::de::Error::custom("publish_rate must be a size above 0, such as '10 MiB'");
    Token::parse_rate(&toml::Value::deserialize(input)?).map(Some).map_err(expected)
}

/// A token lacks the grant that a request needs.
#[derive(Debug, thiserror::Error)]
#[error("this token lacks {0} for the topic; add it in tokens_file, or use another token")]
pub struct Denied(&'static str);

impl Token {
    /// The token of every client when there is no `tokens_file`.
    pub fn anonymous() -> Arc<Self> {
        let all = || vec![String::new()];
        Arc::new(Self {
            name: "anonymous".to_owned(),
            publish: all(),
            consume: all(),
            admin: all(),
            ..Self::default()
        })
    }

    /// Reads a size, which may end in `/s`.
    pub fn parse_rate(value: &toml::Value) -> Result<u64, String> {
        let size = value.as_str().map(|text| text.trim().trim_end_matches("/s").into());
        crate::config::size(size.as_ref().unwrap_or(value), 1..=1 << 62)
    }

    /// Whether it may do all that `other` may.
    pub fn includes(&self, other: &Self) -> bool {
        let all = |grant, prefixes: &[String]| prefixes.iter().all(|each| self.allows(grant, each));
        all(Grant::Publish, &other.publish)
            && all(Grant::Consume, &other.consume)
            && all(Grant::Admin, &other.admin)
    }

    pub fn allows(&self, grant: Grant, topic: &str) -> bool {
        let covers = |prefixes: &[String]| prefixes.iter().any(|prefix| topic.starts_with(prefix));
        match grant {
            Grant::See => covers(&self.publish) || covers(&self.consume) || covers(&self.admin),
            Grant::Publish => covers(&self.publish),
            Grant::Consume => covers(&self.consume),
            Grant::Admin => covers(&self.admin),
        }
    }

    /// As [`Token::allows`], with an error to show to the client.
    pub fn check(&self, grant: Grant, topic: &str) -> Result<(), Denied> {
        let wanted = match grant {
            _ if self.allows(grant, topic) => return Ok(()),
            Grant::See => "any grant",
            Grant::Publish => "the publish grant",
            Grant::Consume => "the consume grant",
            Grant::Admin if topic.is_empty() => "the admin grant for all topics, and not only",
            Grant::Admin => "the admin grant",
        };
        Err(Denied(wanted))
    }
}

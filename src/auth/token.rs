//! A client token, and what it may do.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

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
            sha256: String::new(),
        })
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

//! A client token: the principal that it stands for, and its quotas.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use mortarmq_shards::model::{Denied, Grant, Principal};

/// The default one may do nothing.
#[derive(Clone, Debug, Default)]
pub struct Token {
    pub principal: Arc<Principal>,
    /// In bytes a second, on each node.
    pub publish_rate: Option<u64>,
    /// On each node.
    pub max_connections: Option<NonZeroU32>,
    /// The key pair that signs its SQS requests. A signature can be checked only with the secret
    /// itself.
    pub sqs_access_key_id: Option<String>,
    pub sqs_secret_access_key: Option<String>,
    pub usage: Arc<Usage>,
}

/// What all the connections of one token have used. It outlives a reload.
#[derive(Debug, Default)]
pub struct Usage {
    pub(super) connections: AtomicU64,
    /// The time by which the token's rate will have paid for all that it has published.
    pub(super) paid_until_ns: AtomicU64,
}

impl Token {
    /// The token of every client when there is no `tokens_file`.
    pub fn anonymous() -> Arc<Self> {
        Arc::new(Self { principal: Principal::anonymous().into(), ..Self::default() })
    }

    pub fn name(&self) -> &str {
        self.principal.name.as_deref().unwrap_or("anonymous")
    }

    pub fn allows(&self, grant: Grant, topic: &str) -> bool {
        self.principal.allows(grant, topic)
    }

    pub fn check(&self, grant: Grant, topic: &str) -> Result<(), Denied> {
        self.principal.check(grant, topic)
    }
}

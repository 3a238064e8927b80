//! Remembers the members that a cluster has named, so that a client outlives those that it was
//! given.

use std::time::Duration;

use serde_json::Value;
use tokio::time::Instant;

/// How often a connected client asks again.
pub(super) const REFRESH: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct KnownMembers {
    cluster_id: Option<String>,
    servers: Vec<String>,
    asked: Option<Instant>,
}

impl KnownMembers {
    pub fn servers(&self) -> &[String] {
        &self.servers
    }

    /// Takes an answer to `leader get`. A node that knows of no leader may have an old list.
    pub fn learn(&mut self, answer: &Value) {
        if let Some(servers) = answer["servers"].as_array().filter(|_| answer["leader_id"].is_u64())
        {
            self.servers = servers.iter().filter_map(Value::as_str).map(str::to_owned).collect();
            self.cluster_id = answer["cluster_id"].as_str().map(str::to_owned);
            self.asked = Some(Instant::now());
        }
    }

    /// Whether an answer is from the same cluster. A former member's address may serve another by
    /// now.
    pub fn is_from_member(&self, answer: &Value) -> bool {
        answer["cluster_id"].as_str() == self.cluster_id.as_deref()
    }

    /// Whether the broker has named members, and it is time to ask again. The caller then does.
    pub fn take_turn(&mut self) -> bool {
        let is_due = self.asked.is_some_and(|asked| asked.elapsed() >= REFRESH);
        if is_due {
            self.asked = Some(Instant::now());
        }
        is_due
    }
}

//! The settings and the connection table that the listeners of all executors share.

use std::sync::Arc;

use mortarmq_shards::cluster::Health;
use mortarmq_shards::model::Policy;
use tokio::sync::watch;

use super::table::ConnectionTable;
use crate::auth::{ReplaceableTls, Token, Tokens};
use crate::config::Addresses;
use crate::observe::NodeFacts;

pub struct Shared {
    pub node_id: u64,
    pub addresses: Addresses,
    /// Each executor watches it, and has its sessions look at their tokens again after a reload.
    pub tokens: Option<watch::Sender<Tokens>>,
    pub tls: Option<Arc<ReplaceableTls>>,
    pub credit_initial_count: u16,
    pub poll_max_wait_ms: u64,
    pub kafka_auto_create: bool,
    pub policy: Policy,
    pub connections: ConnectionTable,
}

impl Shared {
    /// The token that has this secret. Without a `tokens_file`, any secret may do anything.
    pub fn authenticate(&self, secret: &[u8]) -> Option<Arc<Token>> {
        let Some(tokens) = &self.tokens else { return Some(Token::anonymous()) };
        tokens.borrow().find(secret)
    }

    /// The token as the last reload left it, unless it is revoked.
    pub fn renewed(&self, token: &Arc<Token>) -> Option<Arc<Token>> {
        let Some(tokens) = &self.tokens else { return Some(token.clone()) };
        tokens.borrow().successor(token)
    }

    pub fn replace_tokens(&self, mut new: Tokens) {
        let Some(tokens) = &self.tokens else { return };
        new.carry_usage_from(&tokens.borrow());
        tokens.send_replace(new);
    }

    pub fn node_count(&self) -> usize {
        self.addresses.get().nodes.len()
    }

    pub fn facts(&self, health: Health, uptime_s: u64) -> NodeFacts {
        NodeFacts {
            node_id: self.node_id,
            uptime_s,
            connections: self.connections.count() as u64,
            certificate_expires_unix_s: self.tls.as_ref().map(|tls| tls.expires_unix_s()),
            health,
        }
    }
}

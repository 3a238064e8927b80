//! Puts new credentials in force: tokens, the certificate and the peer secrets. It warns of what
//! looks wrong in them, at the start too.

use std::sync::Arc;
use std::time::Duration;

use mortarmq_shards::reports::Filter;
use mortarmq_shards::runtime::{Core, Secrets, sleep};

use crate::auth::{Credentials, near_misses};
use crate::config::Config;
use crate::listener::Shared;

/// How often to look whether the node has recovered its topics.
const RETRY: Duration = Duration::from_millis(100);

pub struct Reloader {
    /// As it was at the start. Only the files that it names are read again.
    pub config: Config,
    pub listeners: Arc<Shared>,
    pub peer_secrets: Arc<Secrets>,
}

impl Reloader {
    /// If any file is at fault, nothing changes.
    pub fn reload(&self) {
        let credentials = match Credentials::read(&self.config) {
            Ok(credentials) => credentials,
            Err(problem) => {
                return tracing::error!("reload failed, and changed nothing: {problem}");
            }
        };
        warn_about(&credentials);
        let Credentials { tokens, certificate, peer_secrets } = credentials;
        let count = tokens.as_ref().map(|tokens| tokens.iter().count());
        let expires = certificate.as_ref().map(|certificate| certificate.expires.to_string());
        if let Some(tokens) = tokens {
            self.listeners.replace_tokens(tokens);
        }
        if let Some((tls, certificate)) = self.listeners.tls.as_ref().zip(certificate) {
            tls.replace(certificate);
        }
        self.peer_secrets.replace(peer_secrets);
        tracing::info!(tokens = count, certificate_expires = expires, "reloaded");
    }
}

pub fn warn_about(credentials: &Credentials) {
    let Some(certificate) = &credentials.certificate else { return };
    if let Some(objection) = &certificate.objection {
        tracing::warn!("clients may refuse this node: {objection}");
    }
    if certificate.expires_soon() {
        tracing::warn!("the certificate expires at {}; renew it, and reload", certificate.expires);
    }
}

/// Logs the topics that a grant only seems to cover, now and after each reload.
pub async fn warn_of_near_misses(core: Core, shared: Arc<Shared>) {
    let Some(mut tokens) = shared.tokens.as_ref().map(|tokens| tokens.subscribe()) else { return };
    loop {
        let report = core.report(Filter::default()).await;
        if !report.current {
            sleep(RETRY).await;
            continue;
        }
        let topics = report.topics.iter().map(|topic| topic.name.clone()).collect();
        let misses = near_misses(&tokens.borrow_and_update(), &topics);
        drop((report, topics));
        for miss in misses {
            tracing::warn!("{miss}");
        }
        if tokens.changed().await.is_err() {
            return;
        }
    }
}

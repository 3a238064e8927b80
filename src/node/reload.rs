//! Reads the tokens, the certificate and the peer secrets again, and puts them in force.

use std::sync::Arc;

use mortarmq_shards::runtime::Secrets;

use crate::auth::Credentials;
use crate::config::Config;
use crate::listener::Shared;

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

//! All that the configuration's files hold about who is who, read and checked together. `serve`
//! reads it at the start and on SIGHUP, and `doctor` checks it.

use mortarmq_shards::runtime::Secret;

use super::certificate::Certificate;
use super::peer_secrets;
use super::tokens_file::Tokens;
use crate::config::{Config, text};

pub struct Credentials {
    pub tokens: Option<Tokens>,
    pub certificate: Option<Certificate>,
    pub peer_secrets: Vec<Secret>,
}

impl Credentials {
    /// The error names the key whose file is at fault.
    pub fn read(config: &Config) -> Result<Self, String> {
        let tokens = config.tokens_file.as_deref().map(Tokens::load).transpose();
        let tokens = tokens.map_err(|problem| format!("tokens_file: {problem}"))?;
        let peer_secrets = read_peer_secrets(config)?;
        let is_token = |secret: &Secret| tokens.as_ref().and_then(|all| all.find(secret)).is_some();
        if peer_secrets.iter().any(is_token) {
            let problem =
                "peer_secret is also a client token; give the nodes a secret of their own";
            return Err(problem.to_owned());
        }
        Ok(Self { tokens, certificate: Certificate::load(config)?, peer_secrets })
    }
}

fn read_peer_secrets(config: &Config) -> Result<Vec<Secret>, String> {
    let Some(file) = &config.peer_secret_file else {
        return Ok(config.peer_secret.iter().map(|secret| secret.as_bytes().into()).collect());
    };
    let secrets = text::read(file).and_then(|text| peer_secrets::parse(&text));
    let secrets = secrets.map_err(|problem| format!("peer_secret_file: {problem}"))?;
    Ok(secrets.iter().map(|secret| secret.as_bytes().into()).collect())
}

//! Reads `tokens_file`, and finds the token for a client's secret.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use subtle::{ConditionallySelectable, ConstantTimeEq};
use toml::Spanned;

use super::entry::{TokenEntry, check_name};
use super::token::Token;
use crate::config::text;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TokensFile<T> {
    #[serde(default = "Vec::new")]
    pub tokens: Vec<T>,
}

/// The tokens that a node accepts.
#[derive(Debug)]
pub struct Tokens(Vec<([u8; 32], Arc<Token>)>);

pub fn digest(secret: &[u8]) -> [u8; 32] {
    Sha256::digest(secret).into()
}

impl Tokens {
    pub fn load(path: &Path) -> Result<Self, String> {
        let source = text::read(path)?;
        let at = |offset| format!("{}, line {}", path.display(), text::line_of(&source, offset));
        let unreadable = |error: toml::de::Error| {
            // Only the cause is shown: the line itself could hold a secret that was pasted by
            // mistake.
            let cause = error.message().split(['"', ':']).next().unwrap_or_default();
            let location = at(error.span().map_or(0, |span| span.start));
            format!("{location}: {cause}; `mortarmq tokens new` prints a valid entry")
        };
        let file: TokensFile<Spanned<TokenEntry>> = toml::from_str(&source).map_err(unreadable)?;
        if file.tokens.is_empty() {
            let path = path.display();
            return Err(format!("{path} lists no token; add one with `mortarmq tokens new`"));
        }
        let mut tokens = Self(Vec::new());
        for entry in file.tokens {
            let start = entry.span().start;
            tokens
                .add(entry.into_inner())
                .map_err(|problem| format!("{}: {problem}", at(start)))?;
        }
        Ok(tokens)
    }

    fn add(&mut self, entry: TokenEntry) -> Result<(), String> {
        check_name(&entry.name)?;
        let mut digest = [0; 32];
        hex::decode_to_slice(entry.sha256.trim(), &mut digest)
            .map_err(|_| "sha256 must be the 64 hex digits of the token's digest, not the token")?;
        if let Some((_, other)) = self.0.iter().find(|(other, _)| *other == digest) {
            let name = other.name();
            return Err(format!("this is the same token as {name:?}; merge the two entries"));
        }
        let (key_id, secret) = (&entry.sqs_access_key_id, &entry.sqs_secret_access_key);
        if key_id.is_some() != secret.as_ref().is_some_and(|secret| !secret.is_empty()) {
            return Err("give both sqs_access_key_id and sqs_secret_access_key, or neither".into());
        } else if key_id.is_some()
            && let Some(other) = self.iter().find(|other| other.sqs_access_key_id == *key_id)
        {
            let name = other.name();
            return Err(format!(
                "{name:?} has this sqs_access_key_id too; give each token its own"
            ));
        }
        self.0.push((digest, Arc::new(entry.into())));
        Ok(())
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Token>> {
        self.0.iter().map(|(_, token)| token)
    }

    /// Keeps each token's connection count and rate from before a reload.
    pub fn carry_usage_from(&mut self, earlier: &Self) {
        let earlier: HashMap<_, _> =
            earlier.0.iter().map(|(digest, token)| (digest, token)).collect();
        for (digest, token) in &mut self.0 {
            let Some(old) = earlier.get(digest) else { continue };
            Arc::make_mut(token).usage = old.usage.clone();
            // What was published at a rate that no longer holds is forgotten.
            if old.publish_rate != token.publish_rate {
                old.usage.paid_until_ns.store(0, Relaxed);
            }
        }
    }

    /// What has become of a token of an earlier reading. One that was revoked in between is gone,
    /// even if it is listed again.
    pub fn successor(&self, old: &Token) -> Option<Arc<Token>> {
        self.iter().find(|token| Arc::ptr_eq(&token.usage, &old.usage)).cloned()
    }

    /// Takes the same time whichever entry matches, if any does.
    pub fn find(&self, secret: &[u8]) -> Option<Arc<Token>> {
        let (digest, mut matched) = (digest(secret), u32::MAX);
        for (at, (known, _)) in (0..).zip(&self.0) {
            matched.conditional_assign(&at, known.ct_eq(&digest));
        }
        self.0.get(matched as usize).map(|(_, token)| token.clone())
    }
}

#[cfg(test)]
mod fixtures {
    use super::*;

    impl Tokens {
        /// Tokens by their secrets.
        pub fn of(all: impl IntoIterator<Item = (&'static str, Token)>) -> Self {
            let entry = |(secret, token): (&str, Token)| (digest(secret.as_bytes()), token.into());
            Self(all.into_iter().map(entry).collect())
        }
    }
}

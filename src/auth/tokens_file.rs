//! Reads `tokens_file`, and finds the token for a client's secret.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use subtle::{ConditionallySelectable, ConstantTimeEq};

use super::entry::{TokenEntry, check_name};
use super::token::Token;
use crate::config::text;

/// The layout of `tokens_file`.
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
        let file: TokensFile<toml::Spanned<TokenEntry>> =
            toml::from_str(&source).map_err(|error| {
                // Only the cause is shown: the line itself could hold a secret that was pasted by
                // mistake.
                let cause = error.message().split(['"', ':']).next().unwrap_or_default();
                format!(
                    "{}: {cause}; `mortarmq tokens new` prints a valid entry",
                    at(error.span().map_or(0, |span| span.start))
                )
            })?;
        let mut tokens: Vec<([u8; 32], Arc<Token>)> = Vec::new();
        for token in file.tokens {
            let (location, token, mut digest) =
                (at(token.span().start), token.into_inner(), [0; 32]);
            check_name(&token.name).map_err(|problem| format!("{location}: {problem}"))?;
            if hex::decode_to_slice(token.sha256.trim(), &mut digest).is_err() {
                return Err(format!(
                    "{location}: sha256 must be the 64 hex digits of the token's digest, not the token"
                ));
            }
            if let Some((_, other)) = tokens.iter().find(|(other, _)| *other == digest) {
                return Err(format!(
                    "{location}: this is the same token as {:?}; merge the two entries",
                    other.name()
                ));
            }
            let key_id = &token.sqs_access_key_id;
            if key_id.is_some()
                != token.sqs_secret_access_key.as_ref().is_some_and(|secret| !secret.is_empty())
            {
                return Err(format!(
                    "{location}: give both sqs_access_key_id and sqs_secret_access_key, or neither"
                ));
            } else if key_id.is_some()
                && let Some((_, other)) =
                    tokens.iter().find(|(_, other)| other.sqs_access_key_id == *key_id)
            {
                return Err(format!(
                    "{location}: {:?} has this sqs_access_key_id too; give each token its own",
                    other.name()
                ));
            }
            tokens.push((digest, Arc::new(token.into())));
        }
        if tokens.is_empty() {
            return Err(format!(
                "{} lists no token; add one with `mortarmq tokens new`",
                path.display()
            ));
        }
        Ok(Self(tokens))
    }

    /// Tokens by their secrets.
    #[cfg(test)]
    pub fn of(all: impl IntoIterator<Item = (&'static str, Token)>) -> Self {
        Self(
            all.into_iter()
                .map(|(secret, token)| (digest(secret.as_bytes()), token.into()))
                .collect(),
        )
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Token>> {
        self.0.iter().map(|(_, token)| token)
    }

    /// Has each token that `earlier` has too go on with what it has used.
    pub fn carry_usage_from(&mut self, earlier: &Self) {
        let earlier: HashMap<_, _> =
            earlier.0.iter().map(|(digest, token)| (digest, token)).collect();
        for (digest, token) in &mut self.0 {
            let Some(old) = earlier.get(digest) else { continue };
            Arc::make_mut(token).usage = old.usage.clone();
            if old.publish_rate != token.publish_rate {
                old.usage.forgive();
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

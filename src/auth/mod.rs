//! Who may connect and what they may do: client tokens, and TLS.

pub mod tls;
mod token;
mod tokens_file;

pub use self::token::{Denied, Grant, Token};
pub use self::tokens_file::{Tokens, TokensFile, digest};

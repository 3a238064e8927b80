//! Who may connect and what they may do: client tokens, peer secrets, and TLS.

mod certificate;
mod credentials;
mod peer_secrets;
mod tls;
mod token;
mod tokens_file;
mod usage;

pub use self::credentials::Credentials;
pub use self::tls::ReplaceableTls;
pub use self::token::{Denied, Grant, Token};
pub use self::tokens_file::{Tokens, TokensFile, digest};
pub use self::usage::{Holder, Reservation};

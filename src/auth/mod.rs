//! Who may connect and what they may do: client tokens, peer secrets, and TLS.

mod certificate;
mod credentials;
mod entry;
mod near_misses;
mod peer_secrets;
mod tls;
mod token;
mod tokens_file;
mod usage;

pub use mortarmq_shards::model::{Denied, Grant};

pub use self::credentials::Credentials;
pub use self::entry::{TokenEntry, check_name};
pub use self::near_misses::near_misses;
pub use self::tls::ReplaceableTls;
pub use self::token::Token;
pub use self::tokens_file::{Tokens, TokensFile, digest};
pub use self::usage::{Reservation, TokenHolder};

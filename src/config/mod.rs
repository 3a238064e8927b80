//! The configuration, from a TOML file and `--set`.
//!
//! A new key needs a field in `settings.rs` and a row in `keys.rs`. A test then checks that the
//! example file and the manual list it.

mod addresses;
mod checks;
mod keys;
mod load;
mod settings;
#[cfg(test)]
mod tests;
pub mod text;
mod units;
mod value;

pub use self::addresses::{Addresses, addresses, kafka_address};
pub use self::load::{load, tokens_file};
pub use self::settings::{Config, LogFormat, cpu_quota};
pub use self::units::{DURATION_MAX_MS, is_ambiguous_duration, parse_duration, parse_size};
pub use self::value::{host_of, is_unspecified, origin, reachable, size};

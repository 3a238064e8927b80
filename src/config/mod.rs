//! The configuration, from a TOML file and `--set`.
//!
//! A new key needs a field in `settings.rs` and a row in `keys.rs`. A test then checks that the
//! example file and the manual list it.

mod addresses;
mod checks;
mod cpus;
mod keys;
mod load;
mod settings;
mod size;
#[cfg(test)]
mod tests;
pub mod text;
mod value;

pub use self::addresses::{Addresses, addresses};
pub use self::cpus::allowed_cpus;
pub use self::load::load;
pub use self::settings::{Config, DURATION_MAX_MS, LogFormat};
pub use self::size::parse_size;
pub use self::value::origin;

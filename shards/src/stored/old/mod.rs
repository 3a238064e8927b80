//! Reads what formats 1 and 2 stored, as today's values. The types here never change.
//!
//! A state of format 2 is that of format 1, the number 2, and a *tail* with all that format 2
//! added.

mod catalog;
mod settings;
mod shard;
mod window;

use serde::de::DeserializeOwned;

pub use self::catalog::{catalog_state, create_with_quota, level_edit};
pub use self::settings::{configure_group, configure_topic, limit_topic, rule_group, rules};
pub use self::shard::{level_command, shard_state};
use super::decode;

fn head_and_tail<Head, Tail>(bytes: &[u8]) -> Option<(Head, Tail)>
where
    Head: DeserializeOwned,
    Tail: DeserializeOwned + Default,
{
    match postcard::take_from_bytes(bytes).ok()? {
        (head, []) => Some((head, Tail::default())),
        (head, [2, tail @ ..]) => Some((head, decode(tail)?)),
        _ => None,
    }
}

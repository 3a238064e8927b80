//! Reading by offset with no group, as Kafka's consumers do.

mod fetches;
mod messages;
mod readers;
#[cfg(test)]
mod tests;
mod watchers;

pub(crate) use self::fetches::{FetchContext, Fetches};
pub use self::messages::{Fetch, Slice, Slices};

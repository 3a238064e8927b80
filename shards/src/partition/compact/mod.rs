//! Keeps only the last message of each key. The leader's `compactor` copies what is to stay into new
//! `layers`, one `pass` at a time.

mod allowance;
mod compactor;
mod keys;
mod layers;
mod pass;
mod settings;

pub(crate) use self::compactor::{Compactor, PassResult};
#[cfg(test)]
pub(crate) use self::layers::Layer;
pub(crate) use self::layers::{Layers, Step};
pub use self::settings::{Cleanup, Lags};

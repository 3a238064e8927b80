//! The node's only source of randomness.

#[expect(clippy::disallowed_methods, reason = "it gives the state machines their seeds")]
pub(crate) fn random() -> u64 {
    getrandom::u64().expect("Linux has a random source")
}

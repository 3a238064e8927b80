//! The rules for topic and group names.

use super::limits::{DLQ_SUFFIX, MAX_NAME_BYTES};

/// Why a name is refused. On the wire this is `INVALID_TOPIC`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum NameError {
    /// The name has no bytes.
    #[error("the name is empty; give one such as `orders.created`")]
    Empty,
    /// The name is over 255 bytes.
    #[error("the name is over 255 bytes; shorten it")]
    TooLong,
    /// The name is not UTF-8.
    #[error("the name is not valid UTF-8; encode it as UTF-8")]
    NotUtf8,
    /// The name has a leading, trailing or doubled dot.
    #[error("the name has an empty token; remove the leading, trailing or doubled dot")]
    EmptyToken,
    /// The name holds `*`, `>`, `#` or `+`.
    #[error("the name holds the wildcard `{0}`; remove it")]
    Wildcard(char),
    /// The name holds a control character.
    #[error("the name holds the control character {0:?}; remove it")]
    Control(char),
    /// The name starts with `$`.
    #[error("a leading `$` is reserved; start the name with another character")]
    Reserved,
    /// The name ends in `.dlq`, as only that of a dead-letter topic may.
    #[error(
        "a trailing `.dlq` is reserved for dead-letter topics; name the topic itself, or choose \
         another ending"
    )]
    Twin,
}

/// Checks the name of a topic to create, and gives it back as text.
///
/// # Errors
///
/// The first rule that the name breaks.
pub fn validate_topic(name: &[u8]) -> Result<&str, NameError> {
    if name.len() > MAX_NAME_BYTES {
        return Err(NameError::TooLong);
    }
    let name = str::from_utf8(name).map_err(|_| NameError::NotUtf8)?;
    if name.is_empty() {
        Err(NameError::Empty)
    } else if let Some(control) = name.chars().find(|c| c.is_control()) {
        Err(NameError::Control(control))
    } else if let Some(wildcard) = name.chars().find(|c| matches!(c, '*' | '>' | '#' | '+')) {
        Err(NameError::Wildcard(wildcard))
    } else if name.split('.').any(str::is_empty) {
        Err(NameError::EmptyToken)
    } else if name.starts_with('$') {
        Err(NameError::Reserved)
    } else if name.ends_with(DLQ_SUFFIX) {
        Err(NameError::Twin)
    } else {
        Ok(name)
    }
}

/// Checks a name that DECLARE could have created, or that of such a topic's dead-letter topic.
///
/// # Errors
///
/// The first rule that the name breaks, after one trailing `.dlq` is set aside.
pub fn validate_lookup(name: &[u8]) -> Result<&str, NameError> {
    validate_topic(name.strip_suffix(DLQ_SUFFIX.as_bytes()).unwrap_or(name))?;
    str::from_utf8(name).map_err(|_| NameError::NotUtf8)
}

/// Whether Kafka would create a topic of this name.
pub fn is_kafka_name(name: &[u8]) -> bool {
    (1..=249).contains(&name.len())
        && !matches!(name, b"." | b"..")
        && name.iter().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(byte))
}

/// Checks the name of a topic to use, whichever protocol has created it.
///
/// # Errors
///
/// That of [`validate_lookup`], if Kafka does not take the name either.
pub fn validate_existing(name: &[u8]) -> Result<&str, NameError> {
    let stem = name.strip_suffix(DLQ_SUFFIX.as_bytes()).unwrap_or(name);
    match str::from_utf8(name) {
        Ok(text) if is_kafka_name(name) || is_kafka_name(stem) => Ok(text),
        _ => validate_lookup(name),
    }
}

/// Checks a group's name, by the same rules as a topic's.
///
/// # Errors
///
/// The first rule that the name breaks.
pub fn validate_group(name: &[u8]) -> Result<&str, NameError> {
    validate_topic(name)
}

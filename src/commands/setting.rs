//! The numbers that the `configure` commands set, as JSON and as flags give them.

use serde::{Deserialize, Deserializer};

use super::rejected::{Outcome, Rejected};
use crate::config::{parse_duration, parse_size};

/// A number, or `None` to go back to the default. A setting that is not given stays as it is.
pub type Override = Option<u64>;

/// Reads a field that is present, so that `null` differs from its absence.
pub fn present<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Override>, D::Error> {
    Option::deserialize(input).map(Some)
}

pub fn bounded(
    name: &str,
    given: Option<Override>,
    least: u64,
    most: u64,
) -> Outcome<Option<Override>> {
    if given.flatten().is_some_and(|number| !(least..=most).contains(&number)) {
        let fix = format!("give {least} to {most}, or null (`none` in the CLI)");
        return Err(Rejected::bad_request(format!("{name} is out of range; {fix}")));
    }
    Ok(given)
}

fn unless_default(text: &str, number: Result<u64, String>) -> Result<Override, String> {
    match text.to_ascii_lowercase().as_str() {
        "none" | "default" => Ok(None),
        _ => number.map(Some),
    }
}

pub fn duration(text: &str) -> Result<Override, String> {
    unless_default(text, parse_duration(text).map(|duration| duration.as_millis() as u64))
}

pub fn size(text: &str) -> Result<Override, String> {
    unless_default(text, parse_size(text))
}

pub fn rate(text: &str) -> Result<Override, String> {
    size(text.strip_suffix("/s").unwrap_or(text))
}

pub fn number(text: &str) -> Result<Override, String> {
    unless_default(text, text.parse().map_err(|_| "expected a whole number".to_owned()))
}

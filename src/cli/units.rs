//! The values that flags take. An error says what was expected.

use std::ffi::OsString;

pub use crate::config::parse_duration as duration;

/// A value, or `None` to go back to the default.
#[derive(Clone, Copy, Debug)]
pub struct Setting(pub Option<u64>);

pub fn servers(text: &str) -> Result<String, String> {
    text.split(',')
        .all(|server| crate::config::host_of(server.trim()).is_some())
        .then(|| text.to_owned())
        .ok_or_else(|| "expected HOST:PORT, such as 127.0.0.1:7188".to_owned())
}

/// The shell takes an empty command for a success, which would acknowledge every message.
pub fn command(text: OsString) -> Result<OsString, &'static str> {
    match text.as_encoded_bytes().trim_ascii() {
        [] => Err("the command is empty; is a variable unset?"),
        _ => Ok(text),
    }
}

pub fn rate(text: &str) -> Result<u64, String> {
    crate::auth::Token::parse_rate(&text.into())
}

fn setting(text: &str, parse: impl FnOnce() -> Result<u64, String>) -> Result<Setting, String> {
    if ["none", "default"].contains(&text.to_ascii_lowercase().as_str()) {
        Ok(Setting(None))
    } else {
        parse().map(|value| Setting(Some(value)))
    }
}

pub fn duration_setting(text: &str) -> Result<Setting, String> {
    setting(text, || duration(text).map(|duration| duration.as_millis() as u64))
}

pub fn size_setting(text: &str) -> Result<Setting, String> {
    setting(text, || crate::config::parse_size(text))
}

pub fn move_rate(text: &str) -> Result<Setting, String> {
    size_setting(text.strip_suffix("/s").unwrap_or(text))
}

pub fn number_setting(text: &str) -> Result<Setting, String> {
    setting(text, || text.parse().map_err(|_| "expected a whole number".to_owned()))
}

pub fn header(text: &str) -> Result<(String, String), String> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

pub fn separator(text: &str) -> Result<String, String> {
    match text {
        "" => Err("expected at least one character".to_owned()),
        "\\t" => Ok("\t".to_owned()),
        _ => Ok(text.to_owned()),
    }
}

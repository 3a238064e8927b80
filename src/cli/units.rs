//! The values that flags take. An error says what was expected.

use std::ffi::OsString;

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

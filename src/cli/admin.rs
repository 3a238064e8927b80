//! Sends ADMIN commands, and reads their replies. A missing field reads as empty, since a broker of
//! another release may lack it.

use mortarmq::client::{Client, Error};
use serde_json::{Value, json};

use crate::commands::flags::GroupRef;
use crate::commands::grammar::Command;

/// Retries through failovers, so the command must be safe to repeat.
pub async fn ask(client: &Client, command: Command) -> Result<Value, Error> {
    client.admin_retrying(&json!(command)).await
}

pub async fn ask_once(client: &Client, command: Command) -> Result<Value, Error> {
    client.admin(&json!(command)).await
}

/// The command that shows a group's rules, and fails if the topic has no such group.
pub fn rules_of(topic: &str, group: &str) -> Command {
    Command::GroupsRules(GroupRef { group: group.to_owned(), topic: topic.to_owned() })
}

/// The items of a JSON array, or none.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn texts(list: &Value) -> impl Iterator<Item = &str> {
    items(list).iter().filter_map(Value::as_str)
}

pub fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or(0)
}

//! `mortarmq scheduled`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use mortarmq::client::Client;
use serde_json::{Value, json};

use super::args::Scheduled;
use super::failure::Outcome;
use super::json::{items, number};
use super::output::{Style, Table, tell};
use super::times::show_time;
use crate::commands::message_json::field;

fn request(verb: &str, topic: &str, key: Option<&OsStr>) -> Value {
    let mut request = json!({ "command": format!("scheduled {verb}"), "topic": topic });
    if let Some((name, key)) = key.map(|key| field("key", key.as_bytes())) {
        request[name] = key;
    }
    request
}

pub async fn run(client: &Client, command: Scheduled, style: Style) -> Outcome {
    match command {
        Scheduled::List { topic, key, count } => {
            let mut table = Table::new(style, &["partition", "due", "key", "value"]);
            list(client, &topic, key.as_deref(), count.unwrap_or(u64::MAX), |page| {
                if page.iter().any(|message| message["value_cut"] == true) {
                    tell("mortarmq: only the first 2 KiB of a value are shown");
                }
                Ok(table.write(&mut std::io::stdout().lock(), &page)?)
            })
            .await
        }
        Scheduled::Cancel { topic, key } => {
            let answer = client.admin_retrying(&request("cancel", &topic, Some(&key))).await?;
            Ok(style.print(&answer, std::slice::from_ref(&answer), &["cancelled"])?)
        }
    }
}

/// Gives `take` one page after another, of `count` messages in all.
pub async fn list(
    client: &Client,
    topic: &str,
    key: Option<&OsStr>,
    mut count: u64,
    mut take: impl FnMut(Vec<Value>) -> Outcome,
) -> Outcome {
    let mut request = request("list", topic, key);
    while count > 0 {
        request["limit"] = json!(count);
        let answer = client.admin_retrying(&request).await?;
        let mut page = items(&answer["messages"]).to_vec();
        for message in &mut page {
            message["due"] = show_time(number(&message["due_unix_ms"]) * 1000).into();
        }
        count = if answer["next"].is_null() { 0 } else { count - page.len() as u64 };
        request["after"] = answer["next"].clone();
        take(page)?;
    }
    Ok(())
}

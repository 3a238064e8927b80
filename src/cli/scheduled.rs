//! `mortarmq scheduled`.

use std::ffi::OsStr;

use mortarmq::client::Client;
use serde::Deserialize;
use serde_json::Value;

use super::admin::{ask, items, number};
use super::args::ScheduledVerb;
use super::failure::Outcome;
use super::output::{Style, Table, tell};
use super::scan::encode_key;
use super::times::show_time;
use crate::commands::grammar::{Command, ListScheduled};

pub async fn run(client: &Client, verb: ScheduledVerb, style: Style) -> Outcome {
    match verb {
        ScheduledVerb::List { topic, key, count } => {
            let mut table = Table::new(style, &["partition", "due", "key", "value"]);
            let print = |page: Vec<Value>| {
                if page.iter().any(|message| message["value_cut"] == true) {
                    tell("mortarmq: only the first 2 KiB of a value are shown");
                }
                table.print(&page)
            };
            list(client, &topic, key.as_deref(), count.unwrap_or(u64::MAX), print).await
        }
        ScheduledVerb::Cancel { topic, key } => {
            let key_base64 = Some(encode_key(&key));
            let cancel = Command::ScheduledCancel { topic, key: None, key_base64 };
            style.print_row(&ask(client, cancel).await?, &["cancelled"])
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
    let mut after = None;
    while count > 0 {
        let (topic, key_base64, limit) =
            (topic.to_owned(), key.map(encode_key), Some(count as usize));
        let request = ListScheduled { topic, key: None, key_base64, after, limit };
        let answer = ask(client, Command::ScheduledList(request)).await?;
        let mut page = items(&answer["messages"]).to_vec();
        for message in &mut page {
            message["due"] = show_time(number(&message["due_unix_ms"]) * 1000).into();
        }
        after = Deserialize::deserialize(&answer["next"]).ok();
        count = if after.is_none() { 0 } else { count - page.len() as u64 };
        take(page)?;
    }
    Ok(())
}

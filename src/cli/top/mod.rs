//! `mortarmq top`: interactive on a terminal, and a series of tables or JSON objects elsewhere.

mod screen;
mod sections;
mod terminal;

use std::io::{self, Write};
use std::time::{Duration, Instant};

use mortarmq::client::{Client, Error};
use serde_json::{Value, json};

use self::sections::{SECTIONS, SUMMARY, add_followers, add_members, add_rates};
use super::failure::Outcome;
use super::json::items;
use super::output::{Style, Table};

/// Asks the broker again and again, and works out the rates between two answers.
struct Watch<'a> {
    client: &'a Client,
    interval: Duration,
    before: (Value, Instant),
}

impl Watch<'_> {
    async fn next(&mut self) -> Result<Value, Error> {
        tokio::time::sleep(self.interval).await;
        let (mut now, at) = ask(self.client).await?;
        add_rates(&mut now, &self.before.0, at - self.before.1);
        add_followers(&mut now);
        sections::add_leaders(&mut now);
        add_members(&mut now);
        self.before = (now.clone(), at);
        Ok(now)
    }
}

async fn ask(client: &Client) -> Result<(Value, Instant), Error> {
    Ok((client.admin_retrying(&json!({ "command": "top" })).await?, Instant::now()))
}

pub async fn run(client: &Client, interval: Duration, count: Option<u64>, style: Style) -> Outcome {
    let interval = interval.max(Duration::from_millis(50));
    let mut watch = Watch { client, interval, before: ask(client).await? };
    if style == Style::Aligned && count.is_none() {
        return terminal::run(watch).await;
    }
    for _ in 0..count.unwrap_or(u64::MAX) {
        print(&watch.next().await?, style)?;
    }
    Ok(())
}

fn print(now: &Value, style: Style) -> io::Result<()> {
    let mut out = io::stdout().lock();
    if style == Style::Json {
        return writeln!(out, "{now}");
    }
    Table::new(style, SUMMARY).write(&mut out, std::slice::from_ref(now))?;
    let later = sections::LATER_SECTIONS.iter().filter(|_| style == Style::Aligned);
    for section in SECTIONS.iter().chain(later) {
        writeln!(out)?;
        Table::new(style, section.columns).write(&mut out, items(&now[section.list]))?;
    }
    Ok(())
}

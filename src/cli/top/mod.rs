//! `mortarmq top`: interactive on a terminal, and a series of tables or JSON objects elsewhere.

mod screen;
mod sections;
mod terminal;
mod watch;

use std::io::{self, Write};
use std::time::Duration;

use mortarmq::client::Client;
use serde_json::Value;

use self::sections::{SECTIONS, SUMMARY};
use self::watch::Watch;
use super::failure::Outcome;
use super::json::items;
use super::output::{Style, Table};

pub async fn run(client: &Client, interval: Duration, count: Option<u64>, style: Style) -> Outcome {
    let interval = interval.max(Duration::from_millis(50));
    let mut watch = Watch::new(client, interval).await?;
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

//! `mortarmq top`: interactive on a terminal, and a series of tables or JSON objects elsewhere.

mod screen;
mod sections;
mod terminal;
mod watch;

use std::io::{self, Write};
use std::time::Duration;

use mortarmq::client::Client;
use serde_json::Value;

use self::sections::{PIPED_SECTIONS, SECTIONS, SUMMARY};
use self::watch::Watch;
use super::admin::items;
use super::failure::Outcome;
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

fn print(now: &Value, style: Style) -> Outcome {
    style.print_row(now, SUMMARY)?;
    let sections = match style {
        Style::Json => &[][..],
        Style::Tsv => &SECTIONS[..PIPED_SECTIONS],
        Style::Aligned => &SECTIONS[..],
    };
    for section in sections {
        writeln!(io::stdout())?;
        Table::new(style, section.columns).print(items(&now[section.list]))?;
    }
    Ok(())
}

//! `mortarmq topics describe`.

use std::io::{self, Write};
use std::slice;

use mortarmq::client::Client;
use mortarmq_shards::catalog::settings;

use super::admin::{ask, items};
use super::failure::Outcome;
use super::output::{Style, Table, printable, tell};
use crate::commands::grammar::Command;

/// `topics configure` prints these too, and in a pipe only the first three.
pub const LIMITS: &[&str] =
    &["retention_ms", "max_age_ms", "max_bytes", "when_full", "dedup_window_ms", "cleanup"];
const LAGS: &[&str] = &["min_compaction_lag_ms", "max_compaction_lag_ms", "tombstone_retention_ms"];
const SIZES: &[&str] =
    &["name", "state", "depth", "scheduled", "unsettled_bytes", "disk_bytes", "full"];
const COUNTS: &[&str] = &["produced", "delivered", "dlq", "dropped"];
const PARTITIONS: &[&str] = &["partition", "shard", "first_seq", "last_seq", "ack_floor", "depth"];
const KEYS: &[&str] = &["key_hash", "key_hash_set", "misplaced_keys"];
const GROUPS: &[&str] = &["group", "state", "backlog", "in_flight", "oldest_unsettled_ms"];

pub async fn run(client: &Client, topic: String, style: Style) -> Outcome {
    let mut answer = ask(client, Command::TopicsDescribe { topic }).await?;
    if style == Style::Json {
        return style.print_row(&answer, &[]);
    }
    for group in answer["groups"].as_array_mut().into_iter().flatten() {
        group["group"] = group["name"].clone();
    }
    let topic = &answer["topic"];
    style.print_row(topic, &[SIZES, COUNTS].concat())?;
    let compacts = topic["limits"]["cleanup"].as_str().is_some_and(|cleanup| cleanup != "delete");
    let limits = [LIMITS, if compacts { LAGS } else { &[] }].concat();
    let names = settings::ALL.iter().map(|setting| setting.name);
    let others =
        Vec::from_iter(names.filter(|name| !LIMITS.contains(name) && !LAGS.contains(name)));
    for (columns, rows) in [
        (&style.columns(&limits, &others)[..], slice::from_ref(&topic["limits"])),
        (PARTITIONS, items(&topic["partitions"])),
        (&style.columns(GROUPS, &["owner"]), items(&answer["groups"])),
        (KEYS, slice::from_ref(topic)),
    ] {
        writeln!(io::stdout())?;
        Table::new(style, columns).print(rows)?;
    }
    if answer["withheld"] == true {
        tell("notice: the topic also has groups that this token has no grant on");
    }
    if let Some(notice) = answer["notice"].as_str() {
        writeln!(io::stdout(), "\n{}", printable(notice.as_bytes()))?;
    }
    Ok(())
}

//! `mortarmq topics describe`.

use std::io::Write;

use mortarmq::client::{Client, Error};
use mortarmq_shards::catalog::settings;
use serde_json::{Value, json};

use super::failure::Outcome;
use super::json::items;
use super::output::{Style, Table, printable, tell};

const LIMITS: &[&str] =
    &["retention_ms", "max_age_ms", "max_bytes", "when_full", "dedup_window_ms", "cleanup"];
const LAGS: &[&str] = &["min_compaction_lag_ms", "max_compaction_lag_ms", "tombstone_retention_ms"];
const SIZES: &[&str] =
    &["name", "state", "depth", "scheduled", "unsettled_bytes", "disk_bytes", "full"];
const COUNTS: &[&str] = &["produced", "delivered", "dlq", "dropped"];
const PARTITIONS: &[&str] = &["partition", "shard", "first_seq", "last_seq", "ack_floor", "depth"];
const KEYS: &[&str] = &["key_hash", "key_hash_set", "misplaced_keys"];
const GROUPS: &[&str] = &["group", "state", "backlog", "in_flight", "oldest_unsettled_ms"];

/// The topic and its groups, as `/stats` has them.
pub async fn fetch(client: &Client, topic: &str) -> Result<Value, Error> {
    client.admin_retrying(&json!({ "command": "topics describe", "topic": topic })).await
}

pub async fn run(client: &Client, topic: &str, style: Style) -> Outcome {
    let mut answer = fetch(client, topic).await?;
    let mut out = std::io::stdout().lock();
    if style == Style::Json {
        return Ok(writeln!(out, "{answer}")?);
    }
    for group in answer["groups"].as_array_mut().into_iter().flatten() {
        group["group"] = group["name"].clone();
    }
    let topic = &answer["topic"];
    Table::new(style, &[SIZES, COUNTS].concat()).write(&mut out, std::slice::from_ref(topic))?;
    let lags = if topic["limits"]["cleanup"].as_str().is_some_and(|cleanup| cleanup != "delete") {
        LAGS
    } else {
        &[]
    };
    // A pipe keeps the columns that scripts know.
    let owner: &[&str] = if style == Style::Aligned { &["owner"] } else { &[] };
    let names = settings::ALL.iter().map(|setting| setting.name);
    let others = names.filter(|name| !LIMITS.contains(name) && !LAGS.contains(name));
    let others = Vec::from_iter(others.filter(|_| style == Style::Aligned));
    for (columns, rows) in [
        (&[LIMITS, lags, &others].concat()[..], std::slice::from_ref(&topic["limits"])),
        (PARTITIONS, items(&topic["partitions"])),
        (&[GROUPS, owner].concat(), items(&answer["groups"])),
        (KEYS, std::slice::from_ref(topic)),
    ] {
        writeln!(out)?;
        Table::new(style, columns).write(&mut out, rows)?;
    }
    if answer["withheld"] == true {
        tell("notice: the topic also has groups that this token has no grant on");
    }
    if let Some(notice) = answer["notice"].as_str() {
        writeln!(out, "\n{}", printable(notice.as_bytes()))?;
    }
    Ok(())
}

//! `mortarmq top`.

use std::io::Write;
use std::time::{Duration, Instant};

use mortarmq::client::Client;
use serde_json::{Value, json};

use super::output::{Style, Table};
use super::{Outcome, items, number};

/// How many topics, and how many groups, a terminal shows.
const ROWS_MAX: usize = 12;

/// A list of the answer, the fields that name a row, the counters that become rates, the field to
/// sort by, and the columns.
type Section = (
    &'static str,
    &'static [&'static str],
    &'static [&'static str],
    &'static str,
    &'static [&'static str],
);

const SECTIONS: [Section; 3] = [
    (
        "topics",
        &["name"],
        &["produced", "delivered", "dlq"],
        "produced/s",
        &["name", "produced/s", "delivered/s", "dlq/s", "depth", "disk_bytes"],
    ),
    (
        "groups",
        &["topic", "name"],
        &["retries"],
        "lag",
        &["topic", "name", "state", "lag", "in_flight", "waiting_retries", "retries/s"],
    ),
    (
        "shards",
        &["shard"],
        &["produced", "commit_index"],
        "",
        &["shard", "core", "role", "produced/s", "commit_index/s", "sync_p99_us", "disk_bytes"],
    ),
];

pub(super) async fn run(
    client: &Client,
    interval: Duration,
    count: Option<u64>,
    style: Style,
) -> Outcome {
    let request = json!({ "command": "top" });
    let mut before = (client.admin_retrying(&request).await?, Instant::now());
    for _ in 0..count.unwrap_or(u64::MAX) {
        tokio::time::sleep(interval.max(Duration::from_millis(50))).await;
        let (mut now, at) = (client.admin_retrying(&request).await?, Instant::now());
        add_rates(&mut now, &before.0, at - before.1);
        std::io::stdout().write_all(&screen(&now, style)?)?;
        before = (now, at);
    }
    Ok(())
}

fn add_rates(now: &mut Value, before: &Value, elapsed: Duration) {
    for (list, names, counters, order, _) in SECTIONS {
        let name =
            |row: &Value| names.iter().map(|field| row[field].to_string()).collect::<Vec<_>>();
        let earlier: std::collections::HashMap<_, _> =
            items(&before[list]).iter().map(|row| (name(row), row)).collect();
        let Some(rows) = now[list].as_array_mut() else { continue };
        for row in rows.iter_mut() {
            for counter in counters {
                let rise = number(&row[counter])
                    .saturating_sub(earlier.get(&name(row)).map_or(0, |old| number(&old[counter])));
                row[format!("{counter}/s")] =
                    json!((rise as f64 / elapsed.as_secs_f64()).round() as u64);
            }
            if let Some(p99) = row.pointer("/sync_latency_us/p99").cloned() {
                row["sync_p99_us"] = p99;
            }
        }
        rows.retain(|row| {
            list != "topics"
                || row["produced"] != 0
                || !row["name"].as_str().is_some_and(|name| name.ends_with(".dlq"))
        });
        rows.sort_by_key(|row| std::cmp::Reverse(number(&row[order])));
    }
}

fn screen(now: &Value, style: Style) -> std::io::Result<Vec<u8>> {
    if style == Style::Json {
        return Ok(format!("{now}\n").into_bytes());
    }
    // Home and clear, in the same write as the rest, so that it does not flicker.
    let mut out = if style == Style::Aligned { b"\x1b[H\x1b[2J".to_vec() } else { Vec::new() };
    Table::new(style, &["node_id", "state", "reason", "leader_epoch", "connections"])
        .write(&mut out, std::slice::from_ref(now))?;
    for (list, .., columns) in SECTIONS {
        let rows = items(&now[list]);
        let shown = if style == Style::Aligned && list != "shards" {
            rows.len().min(ROWS_MAX)
        } else {
            rows.len()
        };
        writeln!(out)?;
        if style == Style::Aligned {
            writeln!(out, "{list}: {shown} of {}", rows.len())?;
        }
        Table::new(style, columns).write(&mut out, &rows[..shown])?;
    }
    Ok(out)
}

//! `mortarmq top`.

use std::io::Write;
use std::time::{Duration, Instant};

use mortarmq::client::Client;
use serde_json::{Value, json};

use super::failure::Outcome;
use super::json::{items, number};
use super::output::{Style, Table, printable};

/// The lines of a screen that are not rows of its lists.
const CHROME_LINES: usize = 12;

/// Home and clear. It goes in the same write as the screen, so that nothing flickers.
const CLEAR: &str = "\x1b[H\x1b[2J";

/// One table of the screen.
struct Section {
    /// The field of the answer that holds the rows.
    list: &'static str,
    /// The fields that identify a row from one answer to the next.
    names: &'static [&'static str],
    /// The counters that are shown as rates.
    counters: &'static [&'static str],
    /// The field to sort by, highest first.
    order: &'static str,
    columns: &'static [&'static str],
}

const SECTIONS: [Section; 3] = [
    Section {
        list: "topics",
        names: &["name"],
        counters: &["produced", "delivered", "dlq"],
        order: "produced/s",
        columns: &["name", "produced/s", "delivered/s", "dlq/s", "depth", "disk_bytes"],
    },
    Section {
        list: "groups",
        names: &["topic", "name"],
        counters: &["retries"],
        order: "lag",
        columns: &["topic", "name", "state", "lag", "in_flight", "waiting_retries", "retries/s"],
    },
    Section {
        list: "shards",
        names: &["shard"],
        counters: &["produced", "commit_index"],
        order: "",
        columns: &[
            "shard",
            "core",
            "role",
            "produced/s",
            "commit_index/s",
            "sync_p99_us",
            "disk_bytes",
        ],
    },
];

pub async fn run(client: &Client, interval: Duration, count: Option<u64>, style: Style) -> Outcome {
    let request = json!({ "command": "top" });
    let mut before = (client.admin_retrying(&request).await?, Instant::now());
    for _ in 0..count.unwrap_or(u64::MAX) {
        tokio::time::sleep(interval.max(Duration::from_millis(50))).await;
        let (mut now, at) = match client.admin_retrying(&request).await {
            Ok(now) => (now, Instant::now()),
            // On a terminal, show the error and keep watching through the outage.
            Err(error) if style == Style::Aligned => {
                writeln!(std::io::stdout(), "{CLEAR}{}", printable(error.to_string().as_bytes()))?;
                continue;
            }
            Err(error) => return Err(error.into()),
        };
        add_rates(&mut now, &before.0, at - before.1);
        std::io::stdout().write_all(&screen(&now, style)?)?;
        before = (now, at);
    }
    Ok(())
}

fn add_rates(now: &mut Value, before: &Value, elapsed: Duration) {
    for Section { list, names, counters, order, .. } in SECTIONS {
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
    let (mut out, height) = match (style, terminal_size::terminal_size()) {
        (Style::Aligned, size) => (CLEAR.into(), size.map_or(24, |(_, height)| height.0.into())),
        _ => (Vec::new(), usize::MAX),
    };
    let counts = SECTIONS.map(|Section { list, .. }| items(&now[list]).len());
    let shares = share(counts, height.saturating_sub(CHROME_LINES));
    Table::new(style, &["node_id", "state", "reason", "leader_epoch", "connections"])
        .write(&mut out, std::slice::from_ref(now))?;
    for (Section { list, columns, .. }, shown) in SECTIONS.into_iter().zip(shares) {
        let rows = items(&now[list]);
        writeln!(out)?;
        if style == Style::Aligned {
            writeln!(out, "{list}: {shown} of {}", rows.len())?;
        }
        Table::new(style, columns).write(&mut out, &rows[..shown])?;
    }
    Ok(out)
}

/// Shares the screen's lines among the lists, as evenly as their lengths allow.
fn share(counts: [usize; 3], lines: usize) -> [usize; 3] {
    let total = |most: usize| counts.iter().map(|count| most.min(*count)).sum::<usize>();
    let longest = counts.into_iter().max().unwrap_or(0);
    let most = (1..=longest).take_while(|most| total(*most) <= lines).last().unwrap_or(1);
    counts.map(|count| count.min(most))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_screen_fits_its_terminal() {
        assert_eq!(super::share([30, 30, 2], 12), [5, 5, 2]);
        assert_eq!(super::share([30, 0, 2], usize::MAX), [30, 0, 2]);
    }
}

//! `mortarmq dlq`.

use std::time::Duration;

use mortarmq::client::Client;
use serde_json::{Value, json};

use super::args::{Dlq, Letters};
use super::failure::Outcome;
use super::json::{items, number};
use super::manage::check_group;
use super::notices;
use super::output::{Style, Table, progress, tell};
use super::scan::{Scan, add_time, warn_if_cut};
use crate::commands::message_json::bytes_of;

const BATCH_MAX: usize = 1000;

pub async fn run(client: &Client, command: Dlq, style: Style) -> Outcome {
    match command {
        Dlq::List(letters) => {
            if let Some(group) = &letters.group {
                notices::unknown_group(client, topic_of(&letters), group).await;
            }
            let columns = [
                "partition",
                "sequence",
                "time",
                "group",
                "reason",
                "attempts",
                "redriven",
                "key",
                "value",
            ];
            // A pipe keeps the columns that scripts know.
            let columns =
                [&columns[..], if style == Style::Aligned { &["detail"] } else { &[] }].concat();
            let (mut scan, mut table) =
                (scan(client, &letters, false).await?, Table::new(style, &columns));
            while let Some(mut page) = scan.page().await? {
                page.iter_mut().for_each(describe);
                page.iter().for_each(warn_if_cut);
                table.write(&mut std::io::stdout().lock(), &page)?;
            }
            Ok(())
        }
        Dlq::Redrive { letters, rate, dry_run } => {
            let counts = redrive(client, &letters, rate, dry_run).await?;
            Ok(style.print(
                &counts,
                std::slice::from_ref(&counts),
                &["redriven", "already", "skipped"],
            )?)
        }
    }
}

fn topic_of(letters: &Letters) -> &str {
    letters.topic.strip_suffix(".dlq").unwrap_or(&letters.topic)
}

async fn scan<'a>(client: &'a Client, letters: &Letters, omit_values: bool) -> Outcome<Scan<'a>> {
    let filters = [("mq-group", &letters.group), ("mq-reason", &letters.reason)];
    let headers: serde_json::Map<_, _> = filters
        .into_iter()
        .filter_map(|(name, value)| Some((name.to_owned(), json!(value.as_ref()?))))
        .collect();
    let request = json!({
        "command": "dlq list",
        "topic": topic_of(letters),
        "headers": headers,
        "omit_values": omit_values,
    });
    Scan::new(client, request, &letters.selection).await
}

/// Copies a dead letter's `mq-` headers into fields of their own.
pub fn describe(letter: &mut Value) {
    add_time(letter);
    for (field, header) in [
        ("group", "mq-group"),
        ("reason", "mq-reason"),
        ("attempts", "mq-attempts"),
        ("original_sequence", "mq-sequence"),
    ] {
        let text = items(&letter["headers"])
            .iter()
            .rfind(|entry| entry["name"] == header)
            .and_then(|entry| entry["value"].as_str());
        letter[field] = match text.map(str::parse::<u64>) {
            Some(Ok(number)) if field != "group" => json!(number),
            _ => json!(text),
        };
    }
    let detail = items(&letter["headers"]).last().filter(|last| last["name"] == "mq-detail");
    letter["detail"] = json!(
        detail.map(|header| String::from_utf8_lossy(&bytes_of(header, "value")).into_owned())
    );
}

async fn redrive(
    client: &Client,
    letters: &Letters,
    rate: Option<u32>,
    dry_run: bool,
) -> Outcome<Value> {
    let topic = topic_of(letters);
    let groups =
        client.admin_retrying(&json!({ "command": "groups list", "topic": topic })).await?;
    if let Some(group) = &letters.group {
        check_group(client, topic, group).await?;
    }
    let (mut scan, bar) = (
        scan(client, letters, true).await?,
        progress(None, "{spinner} {human_pos} redriven, {per_sec}"),
    );
    let batch = rate.map_or(BATCH_MAX, |rate| (rate as usize / 20).clamp(1, BATCH_MAX));
    let (mut redriven, mut already, mut skipped, mut due) = (0, 0, 0, tokio::time::Instant::now());
    while let Some(mut page) = scan.page().await? {
        page.iter_mut().for_each(describe);
        already += page.extract_if(.., |letter| letter["redriven"] == true).count() as u64;
        let is_orphan = |letter: &mut Value| {
            items(&groups["groups"]).iter().all(|group| group["group"] != letter["group"])
        };
        skipped += page.extract_if(.., is_orphan).count() as u64;
        if dry_run {
            redriven += page.len() as u64;
            continue;
        }
        for letters in page.chunks(batch) {
            // Do not catch up with a burst after a delay, such as a failover.
            due = due.max(tokio::time::Instant::now())
                + rate.map_or(Duration::ZERO, |rate| {
                    Duration::from_secs(letters.len() as u64) / rate
                });
            let sequences: Vec<_> = letters.iter().map(|letter| &letter["sequence"]).collect();
            let request = json!({
                "command": "dlq redrive",
                "topic": topic,
                "partition": letters[0]["partition"],
                "sequences": sequences,
            });
            let counts = client.admin_retrying(&request).await.inspect_err(|_| {
                tell(&format!(
                    "at least {redriven} letters are redriven; run this again for the rest"
                ));
            })?;
            redriven += number(&counts["redriven"]);
            (already, skipped) =
                (already + number(&counts["already"]), skipped + number(&counts["skipped"]));
            bar.set_position(redriven);
            tokio::time::sleep_until(due).await;
        }
    }
    if skipped > 0 {
        tell(&format!(
            "mortarmq: {skipped} letters were skipped, because they name no group that the topic \
             has, or are gone"
        ));
    }
    Ok(json!({ "redriven": redriven, "already": already, "skipped": skipped, "dry_run": dry_run }))
}

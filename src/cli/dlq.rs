//! `mortarmq dlq`.

use std::time::Duration;

use mortarmq::client::Client;
use mortarmq_shards::model::names::DLQ_SUFFIX;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until};

use super::admin::{ask, items, number, rules_of};
use super::args::{DlqVerb, LetterFilter};
use super::failure::Outcome;
use super::notices;
use super::output::{Style, Table, progress, tell};
use super::scan::{Scan, warn_if_cut};
use crate::commands::grammar::{Command, ReadPage};
use crate::commands::message_json::bytes_of;

const BATCH_MAX: usize = 1000;
const COLUMNS: &[&str] =
    &["partition", "sequence", "time", "group", "reason", "attempts", "redriven", "key", "value"];

pub async fn run(client: &Client, verb: DlqVerb, style: Style) -> Outcome {
    match verb {
        DlqVerb::List(letters) => {
            if let Some(group) = &letters.group {
                notices::unknown_group(client, topic_of(&letters), group).await;
            }
            let columns = style.columns(COLUMNS, &["detail"]);
            let mut table = Table::new(style, &columns);
            let mut scan = scan(client, &letters, false).await?;
            while let Some(mut page) = scan.page().await? {
                page.iter_mut().for_each(describe);
                page.iter().for_each(warn_if_cut);
                table.print(&page)?;
            }
            Ok(())
        }
        DlqVerb::Redrive { letters, rate, dry_run } => {
            let counts = redrive(client, &letters, rate, dry_run).await?;
            style.print_row(&counts, &["redriven", "already", "skipped"])
        }
    }
}

fn topic_of(letters: &LetterFilter) -> &str {
    letters.topic.strip_suffix(DLQ_SUFFIX).unwrap_or(&letters.topic)
}

async fn scan<'a>(
    client: &'a Client,
    letters: &LetterFilter,
    omit_values: bool,
) -> Outcome<Scan<'a>> {
    let topic = format!("{}{DLQ_SUFFIX}", topic_of(letters));
    let mut request = ReadPage { topic, omit_values, ..ReadPage::default() };
    for (header, wanted) in [("mq-group", &letters.group), ("mq-reason", &letters.reason)] {
        request.headers.extend(wanted.clone().map(|value| (header.to_owned(), value)));
    }
    Scan::new(client, request, &letters.filter).await
}

/// Copies a dead letter's `mq-` headers into fields of their own.
pub fn describe(letter: &mut Value) {
    for (field, header) in [
        ("group", "mq-group"),
        ("reason", "mq-reason"),
        ("attempts", "mq-attempts"),
        ("original_sequence", "mq-sequence"),
    ] {
        let entry = items(&letter["headers"]).iter().rfind(|entry| entry["name"] == header);
        let text = entry.and_then(|entry| entry["value"].as_str());
        letter[field] = match text.map(str::parse::<u64>) {
            Some(Ok(number)) if field != "group" => json!(number),
            _ => json!(text),
        };
    }
    let detail = items(&letter["headers"]).last().filter(|last| last["name"] == "mq-detail");
    let detail = detail.map(|header| bytes_of(header, "value"));
    letter["detail"] = json!(detail.as_deref().map(String::from_utf8_lossy));
}

async fn redrive(
    client: &Client,
    letters: &LetterFilter,
    rate: Option<u32>,
    dry_run: bool,
) -> Outcome<Value> {
    let topic = topic_of(letters);
    let groups = ask(client, Command::GroupsList { topic: Some(topic.to_owned()) }).await?;
    if let Some(group) = &letters.group {
        // A typo must not pass for an empty result.
        ask(client, rules_of(topic, group)).await?;
    }
    let mut scan = scan(client, letters, true).await?;
    let bar = progress(None, "{spinner} {human_pos} redriven, {per_sec}");
    let batch = rate.map_or(BATCH_MAX, |rate| (rate as usize / 20).clamp(1, BATCH_MAX));
    let (mut redriven, mut already, mut skipped, mut due) = (0, 0, 0, Instant::now());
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
            let share = |rate| Duration::from_secs(letters.len() as u64) / rate;
            // Do not catch up with a burst after a delay, such as a failover.
            due = due.max(Instant::now()) + rate.map_or(Duration::ZERO, share);
            let command = Command::DlqRedrive {
                topic: topic.to_owned(),
                partition: number(&letters[0]["partition"]) as u16,
                sequences: letters.iter().map(|letter| number(&letter["sequence"])).collect(),
            };
            let counts = ask(client, command).await.inspect_err(|_| {
                let fix = "run this again for the rest";
                tell(&format!("at least {redriven} letters are redriven; {fix}"));
            })?;
            redriven += number(&counts["redriven"]);
            already += number(&counts["already"]);
            skipped += number(&counts["skipped"]);
            bar.set_position(redriven);
            sleep_until(due).await;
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

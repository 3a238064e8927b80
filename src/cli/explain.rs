//! `mortarmq explain`.

use mortarmq::client::Client;
use mortarmq_shards::model::names::DLQ_SUFFIX;
use serde_json::{Value, json};

use super::admin::{ask, items, number, rules_of};
use super::args::{ExplainArgs, MessageFilter};
use super::failure::{Failure, Outcome};
use super::output::Style;
use super::scan::Scan;
use super::times::show_time;
use super::{dlq, scheduled};
use crate::commands::grammar::{Command, Point, ReadPage};
use crate::commands::unread::unread_advice;

pub async fn run(client: &Client, args: ExplainArgs, style: Style) -> Outcome {
    if args.sequence.is_none() && args.key.is_none() {
        return groups(client, args, style).await;
    }
    let request = ReadPage { topic: args.topic.clone(), omit_values: true, ..ReadPage::default() };
    let (partition, key) = (args.partition, args.key.clone());
    let filter = MessageFilter { partition, key, ..MessageFilter::default() };
    let scan = Scan::new(client, request, &filter).await?;
    let messages = match args.sequence {
        Some(sequence) => scan.at_sequence(sequence).await?,
        None => scan.all().await?,
    };
    if let Some(group) = &args.group {
        // A typo must not pass for an empty result.
        ask(client, rules_of(&args.topic, group)).await?;
    }
    let scheduled = scheduled(client, &args).await?;
    if messages.is_empty() && scheduled.is_empty() {
        return Err(Failure::Refused(
            "no such message is retained: it never came, or it was purged, compacted away or has expired"
                .to_owned(),
        ));
    }
    let mut rows = Vec::new();
    for message in messages {
        rows.extend(standings(client, &args, message).await?);
    }
    rows.extend(scheduled);
    let columns = ["partition", "sequence", "time", "key", "group", "state", "attempts", "detail"];
    style.print(&json!({ "messages": rows }), &rows, &columns)
}

/// A row for each message of the key that is not due yet.
async fn scheduled(client: &Client, args: &ExplainArgs) -> Outcome<Vec<Value>> {
    let mut rows = Vec::<Value>::new();
    // Listing them asks every shard of the topic, so it is left out where there are none.
    if let Some(key) = &args.key
        && let Ok(described) =
            ask(client, Command::TopicsDescribe { topic: args.topic.clone() }).await
        && number(&described["topic"]["scheduled"]) > 0
    {
        let keep = |page: Vec<Value>| {
            rows.extend(page);
            Ok(())
        };
        scheduled::list(client, &args.topic, Some(key), u64::MAX, keep).await?;
    }
    rows.retain(|row| args.partition.is_none_or(|only| row["partition"] == only));
    for row in &mut rows {
        row["state"] = json!("scheduled");
        row["detail"] = format!("due at {}", row["due"].as_str().unwrap_or_default()).into();
    }
    Ok(rows)
}

async fn groups(client: &Client, args: ExplainArgs, style: Style) -> Outcome {
    if args.partition.is_some() {
        return Err(Failure::Usage("--partition needs --sequence or --key".to_owned()));
    }
    client.lookup(&args.topic).await?;
    let answer =
        ask(client, Command::ExplainGroup { topic: args.topic, group: args.group }).await?;
    let mut rows = Vec::new();
    for group in items(&answer["groups"]) {
        let free = [json!({ "reason": "none", "detail": "nothing holds it back" })];
        let holds = Some(items(&group["holds"])).filter(|holds| !holds.is_empty()).unwrap_or(&free);
        rows.extend(holds.iter().map(|hold| {
            json!({
                "group": group["name"],
                "backlog": group["backlog"],
                "in_flight": group["in_flight"],
                "hold": hold["reason"],
                "detail": hold["detail"],
            })
        }));
    }
    style.print(&answer, &rows, &["group", "backlog", "in_flight", "hold", "detail"])
}

/// One row for each group.
async fn standings(client: &Client, args: &ExplainArgs, message: Value) -> Outcome<Vec<Value>> {
    let (partition, sequence) =
        (number(&message["partition"]) as u16, number(&message["sequence"]));
    let command = Command::ExplainMessage { topic: args.topic.clone(), partition, sequence };
    let answer = ask(client, command).await?;
    let mut rows = items(&answer["groups"]).to_vec();
    rows.retain(|row| args.group.as_ref().is_none_or(|group| row["group"] == *group));
    let letters = match rows.iter().any(|row| row["state"] == "dead_lettered") {
        true => letters_of(client, &args.topic, &message).await?,
        false => Vec::new(),
    };
    if rows.is_empty() {
        let state = if answer["withheld"] == true { "withheld" } else { "no_group" };
        rows.push(json!({ "state": state }));
    }
    for row in &mut rows {
        let letter = letters.iter().rfind(|letter| letter["group"] == row["group"]);
        match (row["state"].as_str(), letter) {
            (Some("dead_lettered"), Some(letter)) => {
                row["twin_sequence"] = letter["sequence"].clone();
                for field in ["attempts", "reason", "redriven"] {
                    row[field] = letter[field].clone();
                }
                row["failure"] = letter["detail"].clone();
            }
            (Some("dead_lettered" | "acknowledged"), _) => row["attempts"] = Value::Null,
            _ => {}
        }
        row["detail"] = json!(match row["failure"].as_str() {
            Some(failure) => format!("{}; failed with: {failure}", detail(row, &args.topic)),
            None => detail(row, &args.topic),
        });
        for field in ["partition", "sequence", "time", "key", "key_base64"] {
            if let Some(value) = message.get(field) {
                row[field] = value.clone();
            }
        }
    }
    Ok(rows)
}

/// Finds the dead letters of a message. The group's ack state knows that a message was
/// dead-lettered. Only the dead letter says why.
async fn letters_of(client: &Client, topic: &str, message: &Value) -> Outcome<Vec<Value>> {
    let topic = format!("{topic}{DLQ_SUFFIX}");
    let headers = [("mq-sequence".to_owned(), message["sequence"].to_string())].into();
    let request = ReadPage { topic, headers, omit_values: true, ..ReadPage::default() };
    // The margin allows for nodes whose clocks differ.
    let from = Point::UnixUs(number(&message["appended_unix_us"]).saturating_sub(600_000_000));
    let partition = Some(number(&message["partition"]) as u16);
    let filter = MessageFilter { partition, from: Some(from), ..MessageFilter::default() };
    let mut letters = Scan::new(client, request, &filter).await?.all().await?;
    letters.iter_mut().for_each(dlq::describe);
    Ok(letters)
}

fn detail(row: &Value, topic: &str) -> String {
    let time = |field: &str| show_time(number(&row[field]).saturating_mul(1000));
    match row["state"].as_str().unwrap_or_default() {
        "leased" if row["member_id"] == 0 => {
            format!("to an SQS client until {}", time("until_unix_ms"))
        }
        "leased" => format!("to member {} until {}", row["member_id"], time("until_unix_ms")),
        "retrying" => format!("due at {}", time("retry_unix_ms")),
        "held" => format!("behind sequence {} of its key", row["behind_sequence"]),
        "dead_lettered" if row["twin_sequence"].is_null() => {
            "no longer in the dead-letter topic".to_owned()
        }
        "dead_lettered" => {
            let redriven = if row["redriven"] == true { ", and redriven since" } else { "" };
            let reason = row["reason"].as_str().unwrap_or_default();
            format!("{reason}; in the dead-letter topic at {}{redriven}", row["twin_sequence"])
        }
        "withheld" => "this token has no grant on its groups".to_owned(),
        "dropped" => "skipped or discarded".to_owned(),
        "not_addressed" if row["unread"] == true => format!(
            "before the start of every group, and waiting for its first reader; {}",
            unread_advice(topic)
        ),
        "not_addressed" => "before the group's start, or redriven for another group".to_owned(),
        _ => "-".to_owned(),
    }
}

//! `mortarmq explain`.

use mortarmq::client::Client;
use serde_json::{Value, json};

use super::args::{Explain, Selection};
use super::failure::{Failure, Outcome};
use super::json::{items, number};
use super::manage::check_group;
use super::output::Style;
use super::scan::{Scan, add_time, at_sequence};
use super::times::{Point, show_time};
use super::{describe, dlq, scheduled};
use crate::commands::unread::unread_advice;

pub async fn run(client: &Client, args: Explain, style: Style) -> Outcome {
    let request = json!({ "command": "peek", "topic": args.topic, "omit_values": true });
    let selection =
        Selection { partition: args.partition, key: args.key.clone(), ..Selection::default() };
    let messages = match (args.sequence, &args.key) {
        (Some(sequence), _) => at_sequence(client, request, selection, sequence).await?,
        (None, Some(_)) => Scan::new(client, request, &selection).await?.all().await?,
        (None, None) => return groups(client, &args, style).await,
    };
    if let Some(group) = &args.group {
        check_group(client, &args.topic, group).await?;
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
    Ok(style.print(&json!({ "messages": rows }), &rows, &columns)?)
}

/// A row for each message of the key that is not due yet.
async fn scheduled(client: &Client, args: &Explain) -> Outcome<Vec<Value>> {
    let mut rows = Vec::new();
    // Only a broker that can schedule counts such messages, or knows the command.
    let has_some = async || {
        describe::fetch(client, &args.topic)
            .await
            .is_ok_and(|it| number(&it["topic"]["scheduled"]) > 0)
    };
    if args.key.is_some() && has_some().await {
        scheduled::list(client, &args.topic, args.key.as_deref(), u64::MAX, |page| {
            rows.extend(page);
            Ok(())
        })
        .await?;
    }
    rows.retain(|row| args.partition.is_none_or(|only| row["partition"] == only));
    for row in &mut rows {
        row["state"] = json!("scheduled");
        row["detail"] = format!("due at {}", row["due"].as_str().unwrap_or_default()).into();
    }
    Ok(rows)
}

async fn groups(client: &Client, args: &Explain, style: Style) -> Outcome {
    if args.partition.is_some() {
        return Err(Failure::Usage("--partition needs --sequence or --key".to_owned()));
    }
    client.lookup(&args.topic).await?;
    let answer = client
        .admin_retrying(
            &json!({ "command": "explain group", "topic": args.topic, "group": args.group }),
        )
        .await?;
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
    Ok(style.print(&answer, &rows, &["group", "backlog", "in_flight", "hold", "detail"])?)
}

/// One row for each group.
async fn standings(client: &Client, args: &Explain, mut message: Value) -> Outcome<Vec<Value>> {
    let request = json!({
        "command": "explain message",
        "topic": args.topic,
        "partition": message["partition"],
        "sequence": message["sequence"],
    });
    let answer = client.admin_retrying(&request).await?;
    let mut rows: Vec<_> = items(&answer["groups"])
        .iter()
        .filter(|row| args.group.as_ref().is_none_or(|group| row["group"] == *group))
        .cloned()
        .collect();
    let letters = match rows.iter().any(|row| row["state"] == "dead_lettered") {
        true => letters_of(client, &args.topic, &message).await?,
        false => Vec::new(),
    };
    if rows.is_empty() {
        let state = if answer["withheld"] == true { "withheld" } else { "no_group" };
        rows.push(json!({ "state": state }));
    }
    add_time(&mut message);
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
        row["detail"] = match row["failure"].as_str() {
            None if row["unread"] == true => format!(
                "before the start of every group, and waiting for its first reader; {}",
                unread_advice(&args.topic)
            )
            .into(),
            Some(failure) => format!("{}; failed with: {failure}", detail(row)).into(),
            None => detail(row).into(),
        };
        let message_fields = ["partition", "sequence", "time", "key", "key_base64"]
            .into_iter()
            .filter_map(|field| Some((field, message.get(field)?)));
        message_fields.for_each(|(field, value)| row[field] = value.clone());
    }
    Ok(rows)
}

/// Finds the dead letters of a message. The group's ack state knows that a message was
/// dead-lettered. Only the dead letter says why.
async fn letters_of(client: &Client, topic: &str, message: &Value) -> Outcome<Vec<Value>> {
    let request = json!({
        "command": "peek", "topic": format!("{topic}.dlq"), "omit_values": true,
        "headers": { "mq-sequence": message["sequence"].to_string() },
    });
    // The margin allows for nodes whose clocks differ.
    let from =
        Some(Point::UnixUs(number(&message["appended_unix_us"]).saturating_sub(600_000_000)));
    let selection = Selection {
        partition: Some(number(&message["partition"]) as u16),
        from,
        ..Selection::default()
    };
    let mut letters = Scan::new(client, request, &selection).await?.all().await?;
    letters.iter_mut().for_each(dlq::describe);
    Ok(letters)
}

fn detail(row: &Value) -> String {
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
            format!(
                "{}; in the dead-letter topic at {}{redriven}",
                row["reason"].as_str().unwrap_or_default(),
                row["twin_sequence"]
            )
        }
        "withheld" => "this token has no grant on its groups".to_owned(),
        "dropped" => "skipped or discarded".to_owned(),
        "not_addressed" => "before the group's start, or redriven for another group".to_owned(),
        _ => "-".to_owned(),
    }
}

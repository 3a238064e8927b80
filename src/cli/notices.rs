//! Tells the user, on standard error, when a valid command is likely to surprise.
//!
//! A notice never makes its command fail: a narrow token only leaves it out.

use std::io::{self, IsTerminal, Write};

use mortarmq::client::Client;
use mortarmq::protocol::ErrorCode;
use serde_json::Value;

use super::admin::{ask_once, items, number, rules_of};
use super::args::Confirm;
use super::failure::{Failure, Outcome};
use super::output::{printable, tell};
use super::times::show_time;
use crate::commands::flags::GroupStart;
use crate::commands::grammar::{Command, Point, ReadPage};
use crate::commands::unread::{shell_word, unread_advice};

/// A notice names no more groups than this.
const NAMED_MAX: usize = 5;

async fn describe(client: &Client, topic: &str) -> Option<Value> {
    ask_once(client, Command::TopicsDescribe { topic: topic.to_owned() }).await.ok()
}

/// Messages that a group has to read again count against the topic's quota.
pub async fn now_full(client: &Client, topic: &str) {
    if describe(client, topic).await.is_some_and(|described| described["topic"]["full"] == true) {
        tell(&format!(
            "warning: {topic} is at its quota, and refuses publishes until its groups catch up; \
             raise it with `topics configure --max-bytes`"
        ));
    }
}

/// What to say once this group has been created, if it does not exist yet.
pub struct NewGroup {
    /// That it is new, for a command that creates it in passing.
    pub created: String,
    /// That it leaves messages waiting for their first reader, if it does.
    pub skips: Option<String>,
}

pub async fn new_group(
    client: &Client,
    topic: &str,
    group: &str,
    from: GroupStart,
) -> Option<NewGroup> {
    let described = describe(client, topic).await?;
    let others: Vec<_> =
        items(&described["groups"]).iter().filter_map(|other| other["name"].as_str()).collect();
    if others.contains(&group) {
        return None;
    }
    let beside = match others.len() {
        0 => String::new(),
        1..=NAMED_MAX => format!(" beside {}", others.join(", ")),
        count => format!(" beside {count} others"),
    };
    let created = format!(
        "notice: created the new group {group}{beside}; {topic} keeps every message for it until \
         `mortarmq groups delete {} --topic {}`",
        shell_word(group),
        shell_word(topic),
    );
    let depth = number(&described["topic"]["depth"]);
    let is_first = others.is_empty() && described["withheld"] != true;
    let skips = (from == GroupStart::Latest && is_first && depth > 0).then(|| {
        format!(
            "warning: the topic's first group starts at latest, so {depth} unread messages go on \
             waiting for their first reader; {}",
            unread_advice(topic),
        )
    });
    Some(NewGroup { created, skips })
}

/// Says where the retained messages start, if that is after `point`.
pub async fn beyond_retention(client: &Client, topic: &str, only: Option<u16>, point: Point) {
    if matches!(point, Point::Earliest | Point::Latest) {
        return;
    }
    let Some(described) = describe(client, topic).await else { return };
    let mut latest = None;
    for partition in items(&described["topic"]["partitions"]) {
        let (which, first) =
            (number(&partition["partition"]) as u16, number(&partition["first_seq"]));
        let is_retained = matches!(point, Point::Sequence(sequence) if sequence >= first);
        if first <= 1 || is_retained || only.is_some_and(|only| which != only) {
            continue;
        }
        let (topic, limit) = (topic.to_owned(), Some(1));
        let oldest =
            ReadPage { topic, partition: which, limit, omit_values: true, ..ReadPage::default() };
        let Ok(page) = ask_once(client, Command::Peek(oldest)).await else { return };
        // A partition that retains nothing starts later than any other.
        let starts_us = page["messages"][0]["appended_unix_us"].as_u64().unwrap_or(u64::MAX);
        if !matches!(point, Point::UnixUs(asked_us) if asked_us >= starts_us) {
            latest = latest.max(Some((starts_us, which, first)));
        }
    }
    let Some((starts_us, partition, first)) = latest else { return };
    let time = match starts_us {
        u64::MAX => "which has yet to be published".to_owned(),
        _ => format!("published at {}", show_time(starts_us)),
    };
    tell(&format!(
        "warning: that is before what is retained: the retained messages of partition {partition} \
         start at sequence {first}, {time}, and earlier ones are gone"
    ));
}

/// A deleted group's dead letters stay, so an unknown group is no error.
pub async fn unknown_group(client: &Client, topic: &str, group: &str) {
    let rules = ask_once(client, rules_of(topic, group)).await;
    if rules.is_err_and(|error| error.code() == Some(ErrorCode::UNKNOWN_GROUP)) {
        tell(&format!("warning: {topic} has no group {group}; see `groups list --topic {topic}`"));
    }
}

/// `--shared` only applies to a new group.
pub async fn not_shared(client: &Client, topic: &str, group: &str) {
    if ask_once(client, rules_of(topic, group)).await.is_ok_and(|rules| rules["shared"] == false) {
        tell(&format!(
            "warning: {group} exists and is not shared; `mortarmq groups configure {} --topic {} --shared` changes that",
            shell_word(group),
            shell_word(topic),
        ));
    }
}

/// Asks before something is destroyed, if a person is there to answer.
pub fn confirm(Confirm { yes }: Confirm, question: &str) -> Outcome {
    let is_attended =
        io::stdin().is_terminal() && io::stdout().is_terminal() && io::stderr().is_terminal();
    if yes || !is_attended {
        return Ok(());
    }
    write!(io::stderr(), "{} This cannot be undone. [y/N] ", printable(question.as_bytes()))?;
    let answer = io::stdin().lines().next().and_then(Result::ok).unwrap_or_default();
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(Failure::Failed("nothing was changed; --yes skips the question".to_owned())),
    }
}

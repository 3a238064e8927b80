//! Reads stored messages a page at a time, for `peek`, `explain` and `dlq`.

use std::collections::VecDeque;
use std::os::unix::ffi::OsStrExt;

use mortarmq::client::Client;
use serde_json::{Value, json};

use super::args::Selection;
use super::failure::{Failure, Outcome};
use super::json::{items, number};
use super::output::tell;
use super::times::{Point, show_time};

/// A walk over some partitions, a page at a time.
pub struct Scan<'a> {
    client: &'a Client,
    request: Value,
    /// From the first page. A new id means that the topic was deleted and made again, and that its
    /// sequences started again.
    topic_id: Option<Value>,
    /// The partitions still to read, each with its next position and its last sequence as of its
    /// first page.
    partitions: VecDeque<(u16, Point, Option<u64>)>,
    /// Those that are read to their end.
    finished: Vec<(u16, Point, Option<u64>)>,
}

impl<'a> Scan<'a> {
    /// `request` holds the command, the topic and any further filters.
    pub async fn new(
        client: &'a Client,
        mut request: Value,
        selection: &Selection,
    ) -> Outcome<Self> {
        // A dead-letter topic can have more partitions than its topic, which need not even exist.
        let suffix = if request["command"] == "dlq list" { ".dlq" } else { "" };
        let topic = request["topic"].as_str().unwrap_or_default();
        let count = client.lookup(&format!("{topic}{suffix}")).await?.partitions;
        if let Some(key) = &selection.key {
            let (name, key) = crate::commands::message_json::field("key", key.as_bytes());
            request[name] = key;
        }
        request["until_unix_us"] = json!(selection.until);
        let numbers = selection.partition.map_or(0..=count - 1, |only| only..=only);
        let partitions = numbers
            .map(|number| (number, selection.from.unwrap_or(Point::Earliest), None))
            .collect();
        Ok(Self { client, request, topic_id: None, partitions, finished: Vec::new() })
    }

    /// The next matches, which may be none; or `None` at the end. Messages that are appended
    /// meanwhile are left out, or a redrive could chase its own failures for ever.
    pub async fn page(&mut self) -> Outcome<Option<Vec<Value>>> {
        let Some((partition, from, end)) = self.partitions.pop_front() else { return Ok(None) };
        (self.request["partition"], self.request["from"]) = (json!(partition), from.json());
        let page = self.client.admin_retrying(&self.request).await?;
        if *self.topic_id.get_or_insert_with(|| page["topic_id"].clone()) != page["topic_id"] {
            let message = "the topic was deleted and made again; run the command anew";
            return Err(Failure::Refused(message.to_owned()));
        }
        let end = end.unwrap_or(number(&page["last_seq"]));
        let next = number(&page["next"]).min(end + 1);
        let rest = (partition, Point::Sequence(next), Some(end));
        if page["done"] == true || next > end {
            self.finished.push(rest)
        } else {
            self.partitions.push_front(rest)
        }
        Ok(Some(
            items(&page["messages"])
                .iter()
                .filter(|message| number(&message["sequence"]) <= end)
                .cloned()
                .collect(),
        ))
    }

    /// Leaves the rest of the partition that was read last.
    pub fn skip_partition(&mut self) {
        self.partitions.pop_front_if(|(partition, ..)| self.request["partition"] == *partition);
    }

    /// Goes on with the messages that were appended since the end was reached.
    pub fn start_over(&mut self) {
        self.partitions
            .extend(self.finished.drain(..).map(|(partition, next, _)| (partition, next, None)));
    }

    pub async fn all(mut self) -> Outcome<Vec<Value>> {
        let mut messages = Vec::new();
        while let Some(page) = self.page().await? {
            messages.extend(page);
        }
        Ok(messages)
    }
}

/// The message at one sequence, in each selected partition that retains it.
pub async fn at_sequence(
    client: &Client,
    mut request: Value,
    selection: Selection,
    sequence: u64,
) -> Outcome<Vec<Value>> {
    request["limit"] = json!(1);
    let mut scan = Scan::new(
        client,
        request,
        &Selection { from: Some(Point::Sequence(sequence)), ..selection },
    )
    .await?;
    let mut messages = Vec::new();
    while let Some(page) = scan.page().await? {
        messages.extend(page.into_iter().filter(|message| message["sequence"] == sequence));
        scan.skip_partition();
    }
    Ok(messages)
}

pub fn add_time(message: &mut Value) {
    message["time"] = show_time(number(&message["appended_unix_us"])).into();
}

/// Says so if a value is not shown whole.
pub fn warn_if_cut(message: &Value) {
    if message["value_cut"] == true {
        let (sequence, bytes) = (&message["sequence"], &message["value_bytes"]);
        tell(&format!(
            "mortarmq: message {sequence} has {bytes} bytes, and only its start is shown"
        ));
    }
}

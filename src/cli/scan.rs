//! Reads stored messages a page at a time, for `peek`, `explain` and `dlq`.

use std::collections::VecDeque;
use std::ffi::OsStr;

use base64::prelude::{BASE64_STANDARD, Engine};
use mortarmq::client::Client;
use serde_json::Value;

use super::admin::{ask, items, number};
use super::args::MessageFilter;
use super::failure::{Failure, Outcome};
use super::output::tell;
use super::times::show_time;
use crate::commands::grammar::{Command, Point, ReadPage};

/// A walk over some partitions, a page at a time.
pub struct Scan<'a> {
    client: &'a Client,
    request: ReadPage,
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
    /// `request` holds the topic, and whatever `filter` does not say.
    pub async fn new(
        client: &'a Client,
        mut request: ReadPage,
        filter: &MessageFilter,
    ) -> Outcome<Self> {
        let count = client.lookup(&request.topic).await?.partitions;
        request.key_base64 = filter.key.as_deref().map(encode_key);
        request.until_unix_us = filter.until;
        let numbers = filter.partition.map_or(0..=count - 1, |only| only..=only);
        let from = filter.from.unwrap_or(Point::Earliest);
        let partitions = numbers.map(|number| (number, from, None)).collect();
        Ok(Self { client, request, topic_id: None, partitions, finished: Vec::new() })
    }

    /// The next matches, which may be none; or `None` at the end. Messages that are appended
    /// meanwhile are left out, or a redrive could chase its own failures for ever.
    pub async fn page(&mut self) -> Outcome<Option<Vec<Value>>> {
        let Some((partition, from, end)) = self.partitions.pop_front() else { return Ok(None) };
        (self.request.partition, self.request.from) = (partition, Some(from));
        let page = ask(self.client, Command::Peek(self.request.clone())).await?;
        if *self.topic_id.get_or_insert_with(|| page["topic_id"].clone()) != page["topic_id"] {
            let message = "the topic was deleted and made again; run the command anew";
            return Err(Failure::Refused(message.to_owned()));
        }
        let end = end.unwrap_or(number(&page["last_seq"]));
        let next = number(&page["next"]).min(end.saturating_add(1));
        let rest = (partition, Point::Sequence(next), Some(end));
        if page["done"] == true || next > end {
            self.finished.push(rest)
        } else {
            self.partitions.push_front(rest)
        }
        let mut messages = items(&page["messages"]).to_vec();
        messages.retain(|message| number(&message["sequence"]) <= end);
        messages.iter_mut().for_each(add_time);
        Ok(Some(messages))
    }

    /// Goes on with the messages that were appended since the end was reached.
    pub fn start_over(&mut self) {
        let finished = self.finished.drain(..);
        self.partitions.extend(finished.map(|(partition, next, _)| (partition, next, None)));
    }

    pub async fn all(mut self) -> Outcome<Vec<Value>> {
        let mut messages = Vec::new();
        while let Some(page) = self.page().await? {
            messages.extend(page);
        }
        Ok(messages)
    }

    /// Only the message at this sequence, in each partition that retains it.
    pub async fn at_sequence(mut self, sequence: u64) -> Outcome<Vec<Value>> {
        self.request.limit = Some(1);
        for (_, from, end) in &mut self.partitions {
            (*from, *end) = (Point::Sequence(sequence), Some(sequence));
        }
        self.all().await
    }
}

pub fn encode_key(key: &OsStr) -> String {
    BASE64_STANDARD.encode(key.as_encoded_bytes())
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

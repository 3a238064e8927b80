//! `peek` and `dlq list`: one page of a partition's stored messages, filtered.

use mortarmq::protocol::Headers;
use mortarmq_shards::content::message::{Content, Messages};
use mortarmq_shards::model::Route;
use mortarmq_shards::partition::deliver::letter::{DEAD_LETTER_HEADERS, labels};
use mortarmq_shards::partition::query::{Page, Query, QueryAnswer};
use serde_json::json;

use super::grammar::{self, Point, ReadPage};
use super::message_json::put_content;
use super::query::{mismatch, query};
use super::rejected::Outcome;
use super::replies;
use crate::auth::Grant;
use crate::listener::Port;

const LIMIT_MAX: usize = 5000;
/// A longer value is truncated, so that it fits a frame however it has to be escaped.
const VALUE_MAX_BYTES: usize = 2 << 20;
/// The memory for a page, as batches and as JSON.
const PAGE_BYTES: usize = 8 << 20;

/// Without the consume grant, it shows only where each message is, and a dead letter's labels.
pub async fn page(port: &Port, peek: &ReadPage) -> Outcome {
    let (token, topic) = (port.token(), &peek.topic);
    let is_label = |name: &String| DEAD_LETTER_HEADERS.contains(&name.as_str());
    // A search would tell whether a guess at a key or a header is right.
    if peek.key.is_some() || peek.key_base64.is_some() || !peek.headers.keys().all(is_label) {
        token.check(Grant::Consume, topic)?;
    }
    let route = port.topic(topic).await?.route;
    let ask = async |question| query(port, &route, peek.partition, question).await;
    let from = match peek.from.unwrap_or(Point::Earliest) {
        Point::Earliest => 0,
        Point::Latest => u64::MAX,
        Point::Sequence(sequence) => sequence,
        Point::UnixUs(time_us) => match ask(Query::Locate(time_us)).await? {
            QueryAnswer::Next(next) => next,
            _ => return Err(mismatch()),
        },
    };
    port.make_room(PAGE_BYTES).await;
    let QueryAnswer::Page(page) = ask(Query::Read(from)).await? else { return Err(mismatch()) };
    render(peek, &route, &page, token.allows(Grant::Consume, topic))
}

fn render(peek: &ReadPage, route: &Route, page: &Page, shows_content: bool) -> Outcome {
    let key = grammar::key(&peek.key, &peek.key_base64)?;
    let limit = peek.limit.unwrap_or(LIMIT_MAX).clamp(1, LIMIT_MAX);
    let value_max_bytes = if peek.omit_values { 0 } else { VALUE_MAX_BYTES };
    let (mut messages, mut ended) = (Vec::new(), false);
    let mut next =
        if page.batches.is_empty() { page.last + 1 } else { page.first.min(page.last + 1) };
    'batches: for batch in &page.batches {
        let appended_us = batch.header.appended_us;
        if peek.until_unix_us.is_some_and(|until_us| appended_us > until_us) {
            ended = true;
            break;
        }
        for mut message in Messages::of(batch).filter(|message| message.sequence >= page.first) {
            if messages.len() == limit {
                break 'batches;
            }
            next = message.sequence + 1;
            let value_bytes = message.content.value.len();
            if !shows_content {
                let headers = if route.topic.is_dlq() { labels(&message.content) } else { &[] };
                message.content = Content::new(&[], headers, &[]);
            }
            let headers = Headers::parse(message.content.headers).unwrap_or_default();
            let has =
                |(name, value): (&String, &String)| headers.get(name) == Some(value.as_bytes());
            let is_withdrawn = page.withdrawn.binary_search(&message.sequence).is_ok();
            if !is_withdrawn
                && key.as_deref().is_none_or(|key| key == message.content.key)
                && peek.headers.iter().all(has)
            {
                let value = message.content.value;
                let shown = &value[..value.len().min(value_max_bytes)];
                let mut row = json!({
                    "partition": peek.partition,
                    "sequence": message.sequence,
                    "appended_unix_us": appended_us,
                    "value_bytes": value_bytes,
                    "value_cut": shown.len() < value_bytes,
                    "redriven": page.redriven.binary_search(&message.sequence).is_ok(),
                });
                put_content(&mut row, message.content.key, headers, shown);
                messages.push(row);
            }
        }
        next = next.max(batch.header.last() + 1);
    }
    replies::reply(&json!({
        "messages": messages,
        "next": next,
        "last_seq": page.last,
        "done": ended || next > page.last,
        "topic_id": route.wire_id,
    }))
}

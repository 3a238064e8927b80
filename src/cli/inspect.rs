//! `mortarmq inspect`.

use std::io::Write;

use mortarmq::protocol::Headers;
use mortarmq_shards::content::kafka::as_native;
use mortarmq_shards::content::message::Messages;
use mortarmq_shards::content::sparse::Sparse;
use mortarmq_shards::runtime::inspect::{Inspected, walk};
use serde_json::{Value, json};

use super::args::Inspect;
use super::failure::{Failure, Outcome};
use super::output::{Style, Table, progress, tell};
use crate::commands::message_json::Rendered;

pub fn run(command: Inspect, style: Style) -> Outcome {
    let (data_dir, dumps, only) = match command {
        Inspect::Verify { data_dir } => (data_dir, false, None),
        Inspect::Dump { data_dir, topic } => (data_dir, true, topic),
    };
    let bar = progress(Some(0), "{wide_bar} {binary_bytes} of {binary_total_bytes}");
    let mut table = Table::new(style, &["topic", "partition", "sequence", "time", "key", "value"]);
    let (mut messages, mut damage, mut written) = (0, Vec::new(), Ok(()));
    let walked = walk(&data_dir, &mut |seen| {
        match seen {
            Inspected::Log { bytes } => bar.inc_length(bytes),
            Inspected::Damage(what) => {
                bar.suspend(|| tell(&format!("corrupt: {what}")));
                damage.push(what);
            }
            Inspected::Batch { topic, partition, batch } => {
                bar.inc(batch.record().len() as u64);
                messages += Sparse::of(batch)
                    .map_or(batch.header.count.into(), |sparse| sparse.survivors().count() as u64);
                if dumps && only.as_deref().is_none_or(|only| only == topic) {
                    let native = futures_lite::future::block_on(as_native(
                        vec![batch.clone()],
                        0,
                        usize::MAX,
                    ));
                    let rows: Vec<_> = native
                        .iter()
                        .flat_map(|batch| {
                            Messages::of(batch).map(|message| {
                                row(topic, partition, batch.header.appended_us, &message)
                            })
                        })
                        .collect();
                    written = bar.suspend(|| table.write(&mut std::io::stdout().lock(), &rows));
                }
            }
        }
        written.is_ok()
    });
    bar.finish_and_clear();
    written.and_then(|()| std::io::stdout().flush())?;
    walked.map_err(|error| Failure::Failed(error.to_string()))?;
    if !dumps {
        let summary = json!({ "messages": messages, "damaged": damage.len(), "damage": damage });
        style.print(&summary, std::slice::from_ref(&summary), &["messages", "damaged"])?;
    }
    if damage.is_empty() {
        Ok(())
    } else {
        Err(Failure::Failed("data_dir is damaged; the runbook says what to do".to_owned()))
    }
}

fn row(
    topic: &str,
    partition: u16,
    appended_us: u64,
    message: &mortarmq_shards::content::message::Message<'_>,
) -> Value {
    let content = message.content;
    let headers = Headers::parse(content.headers).unwrap_or_default();
    let mut row = Value::from(Rendered { key: content.key, headers, value: content.value }.json());
    (row["topic"], row["partition"], row["sequence"]) =
        (json!(topic), json!(partition), json!(message.sequence));
    row["appended_unix_us"] = json!(appended_us);
    super::scan::add_time(&mut row);
    row
}

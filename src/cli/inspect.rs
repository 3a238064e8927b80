//! `mortarmq inspect`.

use futures_lite::future::block_on;
use mortarmq::protocol::Headers;
use mortarmq_shards::content::kafka::as_native;
use mortarmq_shards::content::message::{Message, Messages};
use mortarmq_shards::content::sparse::Sparse;
use mortarmq_shards::runtime::inspect::{Inspected, walk};
use serde_json::{Value, json};

use super::args::InspectVerb;
use super::failure::{Failure, Outcome};
use super::output::{Style, Table, progress, tell};
use super::scan::add_time;
use crate::commands::message_json::put_content;

pub fn run(verb: InspectVerb, style: Style) -> Outcome {
    let (data_dir, dumps, only) = match verb {
        InspectVerb::Verify { data_dir } => (data_dir, false, None),
        InspectVerb::Dump { data_dir, topic } => (data_dir, true, topic),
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
                    let native = block_on(as_native(vec![batch.clone()], 0, usize::MAX));
                    let row = |message| row(topic, partition, batch.header.appended_us, message);
                    let rows = Vec::from_iter(native.iter().flat_map(Messages::of).map(row));
                    written = bar.suspend(|| table.print(&rows));
                }
            }
        }
        written.is_ok()
    });
    bar.finish_and_clear();
    written?;
    walked.map_err(|error| Failure::Failed(error.to_string()))?;
    if !dumps {
        let summary = json!({ "messages": messages, "damaged": damage.len(), "damage": damage });
        style.print_row(&summary, &["messages", "damaged"])?;
    }
    match damage.is_empty() {
        true => Ok(()),
        false => {
            Err(Failure::Failed("data_dir is damaged; the runbook says what to do".to_owned()))
        }
    }
}

fn row(topic: &str, partition: u16, appended_us: u64, message: Message<'_>) -> Value {
    let Message { sequence, content, .. } = message;
    let mut row = json!({ "topic": topic, "partition": partition, "sequence": sequence });
    row["appended_unix_us"] = json!(appended_us);
    add_time(&mut row);
    let headers = Headers::parse(content.headers).unwrap_or_default();
    put_content(&mut row, content.key, headers, content.value);
    row
}

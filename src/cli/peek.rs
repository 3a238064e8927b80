//! `mortarmq peek`.

use std::time::Duration;

use mortarmq::client::Client;
use serde_json::{Value, json};

use super::args::Peek;
use super::failure::{Failure, Outcome};
use super::notices;
use super::output::{Style, Table};
use super::scan::{Scan, add_time, at_sequence, warn_if_cut};

pub async fn run(client: &Client, args: Peek, style: Style) -> Outcome {
    let mut table = Table::new(style, &["partition", "sequence", "time", "key", "value"]);
    let mut print = |mut messages: Vec<Value>| {
        messages.iter_mut().for_each(add_time);
        messages.iter().for_each(warn_if_cut);
        table.write(&mut std::io::stdout().lock(), &messages)
    };
    let request = json!({ "command": "peek", "topic": args.topic, "limit": args.count });
    if let Some(sequence) = args.sequence {
        let messages = at_sequence(client, request, args.selection, sequence).await?;
        if messages.is_empty() {
            return Err(Failure::Refused(format!(
                "no message {sequence} is retained there; it is outside first_seq and last_seq, which \
                 /stats shows, or was compacted away"
            )));
        }
        return Ok(print(messages)?);
    }
    if let Some(from) = args.selection.from {
        notices::beyond_retention(client, &args.topic, args.selection.partition, from).await;
    }
    let (mut scan, mut left) =
        (Scan::new(client, request, &args.selection).await?, args.count.unwrap_or(u64::MAX));
    while left > 0 {
        match scan.page().await? {
            Some(mut messages) if !messages.is_empty() => {
                messages.truncate(left.try_into().unwrap_or(usize::MAX));
                left -= messages.len() as u64;
                print(messages)?;
            }
            Some(_) => {}
            None if args.follow => {
                tokio::time::sleep(Duration::from_millis(100)).await;
                scan.start_over();
            }
            None => break,
        }
    }
    Ok(())
}

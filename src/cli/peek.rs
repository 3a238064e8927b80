//! `mortarmq peek`.

use std::time::Duration;

use mortarmq::client::Client;
use serde_json::Value;

use super::args::PeekArgs;
use super::failure::{Failure, Outcome};
use super::notices;
use super::output::{Style, Table};
use super::scan::{Scan, warn_if_cut};
use crate::commands::grammar::ReadPage;

pub async fn run(client: &Client, args: PeekArgs, style: Style) -> Outcome {
    let mut table = Table::new(style, &["partition", "sequence", "time", "key", "value"]);
    let mut print = |messages: Vec<Value>| {
        messages.iter().for_each(warn_if_cut);
        table.print(&messages)
    };
    let limit = args.count.map(|count| count as usize);
    let request = ReadPage { topic: args.topic.clone(), limit, ..ReadPage::default() };
    let mut scan = Scan::new(client, request, &args.filter).await?;
    if let Some(sequence) = args.sequence {
        let messages = scan.at_sequence(sequence).await?;
        if messages.is_empty() {
            return Err(Failure::Refused(format!(
                "no message {sequence} is retained there; it is outside first_seq and last_seq, which \
                 /stats shows, or was compacted away"
            )));
        }
        return print(messages);
    }
    if let Some(from) = args.filter.from {
        notices::beyond_retention(client, &args.topic, args.filter.partition, from).await;
    }
    let mut left = args.count.unwrap_or(u64::MAX);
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

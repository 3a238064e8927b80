//! `mortarmq sub`.

use std::io::Write;
use std::time::{Duration, UNIX_EPOCH};

use mortarmq::client::{Client, Consumer, ConsumerOptions, Delivery, Error};
use mortarmq::protocol::Start;
use serde_json::json;

use super::args::{From, Subscribe};
use super::failure::Outcome;
use super::notices::{self, NewGroup};
use super::output::{Style, tell};
use super::pipe::reader_gone;
use super::stop_signals::StopSignals;
use crate::commands::message_json::Rendered;

const WINDOW: u64 = 4096;
const WINDOW_BYTES: u32 = 8 << 20;
/// The most that the values of running jobs may take.
const JOBS_BYTES: u32 = 256 << 20;
/// About this much is written at a time, and then acknowledged.
const WRITE_BYTES: usize = 32 << 10;

pub async fn run(client: &Client, args: Subscribe, style: Style) -> Outcome {
    let start = if matches!(args.from, From::Latest) { Start::Latest } else { Start::Earliest };
    let (most, bytes) = match args.exec {
        Some(_) => (args.jobs.into(), JOBS_BYTES),
        None => (WINDOW, WINDOW_BYTES),
    };
    let window = args.count.map_or(most, |count| count.clamp(1, most)) as u16;
    let options =
        ConsumerOptions::new().start(start).window(window).window_bytes(bytes).shared(args.shared);
    let new = notices::new_group(client, &args.topic, &args.group, args.from).await;
    let mut consumer = client.consumer(&args.topic, &args.group, options).await?;
    if let Some(NewGroup { created, skips }) = new {
        [created].into_iter().chain(skips).for_each(|line| tell(&line));
        notices::now_full(client, &args.topic).await;
    }
    if args.shared {
        notices::not_shared(client, &args.topic, &args.group).await;
    }
    let printed = match &args.exec {
        Some(command) => super::exec::work(client, &mut consumer, command, &args).await,
        None => print(&mut consumer, &args, style).await,
    };
    match consumer.close().await {
        // A worker has done its part, and may have had those messages again already.
        Err(lost @ Error::Unconfirmed(_)) if args.exec.is_some() => {
            tell(&format!("mortarmq: {lost}"));
            printed
        }
        closed => printed.and(closed.map_err(Into::into)),
    }
}

async fn print(consumer: &mut Consumer, args: &Subscribe, style: Style) -> Outcome {
    let (mut signals, mut reader_gone) = (StopSignals::catch()?, std::pin::pin!(reader_gone()));
    let mut left = args.count.unwrap_or(u64::MAX);
    while left > 0 {
        let first = match consumer.try_next() {
            Some(delivery) => delivery,
            None => tokio::select! {
                delivery = consumer.next_within(args.idle_exit.unwrap_or(Duration::MAX)) => {
                    let Some(delivery) = delivery? else { break };
                    delivery
                }
                _ = signals.next() => break,
                () = &mut reader_gone => break,
            },
        };
        let (mut text, mut batch, mut next) = (Vec::new(), Vec::new(), Some(first));
        while let Some(delivery) = next {
            format(&delivery, style, &mut text);
            batch.push(delivery);
            left -= 1;
            next = (left > 0 && text.len() < WRITE_BYTES).then(|| consumer.try_next()).flatten();
        }
        // On another thread, so that a slow reader stops neither the ACKs nor the leases' renewal.
        let mut written = tokio::task::spawn_blocking(move || {
            let mut out = std::io::stdout().lock();
            out.write_all(&text).and_then(|()| out.flush())
        });
        loop {
            tokio::select! {
                written = &mut written => break written.map_err(std::io::Error::other)??,
                () = tokio::time::sleep(Duration::from_millis(250)) => batch.iter().for_each(Delivery::progress),
                _ = signals.next() => return Ok(()),
            }
        }
        // ACKs that were lost in an earlier failover only deserve a warning: their messages are
        // delivered again.
        if let Some(Err(error)) = futures_lite::future::poll_once(consumer.flush()).await {
            tell(&format!("mortarmq: {error}"));
        }
        batch.into_iter().for_each(Delivery::ack);
    }
    Ok(())
}

fn format(delivery: &Delivery, style: Style, text: &mut Vec<u8>) {
    if style == Style::Json {
        let mut row =
            Rendered { key: delivery.key(), headers: delivery.headers(), value: delivery.value() }
                .json();
        let appended_us =
            delivery.appended().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u64;
        let numbers = [
            ("partition", delivery.partition().into()),
            ("sequence", delivery.sequence()),
            ("attempt", delivery.attempt().into()),
            ("appended_unix_us", appended_us),
        ];
        row.extend(numbers.map(|(name, value)| (name.to_owned(), json!(value))));
        text.extend_from_slice(serde_json::Value::from(row).to_string().as_bytes());
    } else {
        text.extend_from_slice(delivery.value());
    }
    text.push(b'\n');
}

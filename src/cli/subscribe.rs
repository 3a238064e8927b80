//! `mortarmq sub`.

use std::time::{Duration, UNIX_EPOCH};

use futures_lite::future::poll_once;
use mortarmq::client::{Client, Consumer, ConsumerOptions, Delivery, Error};
use mortarmq::protocol::Start;
use serde_json::json;
use tokio::time::{MissedTickBehavior, interval, timeout};

use super::args::SubArgs;
use super::failure::Outcome;
use super::notices::{self, NewGroup};
use super::output::{Style, tell};
use super::pipe::reader_gone;
use super::printer::Printer;
use super::stop_signals::StopSignals;
use crate::commands::flags::GroupStart;
use crate::commands::message_json::put_content;

const WINDOW: u64 = 4096;
const WINDOW_BYTES: u32 = 8 << 20;
/// The most that the values of running jobs may take.
const JOBS_BYTES: u32 = 256 << 20;
/// How often the leases of printed messages are renewed.
const RENEWAL: Duration = Duration::from_millis(250);
/// How long the reader gets, after a signal, to take what is printed. What it leaves comes again.
const LAST_READ: Duration = Duration::from_millis(500);

pub async fn run(client: &Client, args: SubArgs, style: Style) -> Outcome {
    let start = if args.from == GroupStart::Latest { Start::Latest } else { Start::Earliest };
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

async fn print(consumer: &mut Consumer, args: &SubArgs, style: Style) -> Outcome {
    let (mut signals, mut reader_gone) = (StopSignals::catch()?, std::pin::pin!(reader_gone()));
    let (mut printer, mut renewals) = (Printer::start(), interval(RENEWAL));
    renewals.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (mut left, mut next) = (args.count.unwrap_or(u64::MAX), None);
    loop {
        while left > 0
            && printer.has_room()
            && let Some(delivery) = next.take().or_else(|| consumer.try_next())
        {
            printer.print(delivery, |delivery, text| format(delivery, style, text));
            left -= 1;
        }
        printer.flush();
        let is_all_taken = printer.is_all_taken();
        if left == 0 && is_all_taken {
            return Ok(());
        }
        let wants_more = left > 0 && printer.has_room();
        let idle = args.idle_exit.filter(|_| is_all_taken).unwrap_or(Duration::MAX);
        tokio::select! {
            taken = printer.acknowledge() => taken?,
            _ = renewals.tick(), if !is_all_taken => printer.renew(),
            delivery = consumer.next_within(idle), if wants_more => {
                let Some(delivery) = delivery? else { return Ok(()) };
                next = Some(delivery);
            }
            () = &mut reader_gone, if is_all_taken => return Ok(()),
            _ = signals.next() => break,
        }
        // ACKs that were lost in an earlier failover only deserve a warning: their messages are
        // delivered again.
        if left > 0
            && let Some(Err(error)) = poll_once(consumer.flush()).await
        {
            tell(&format!("mortarmq: {error}"));
        }
    }
    let last_read = async {
        while !printer.is_all_taken() {
            printer.acknowledge().await?;
        }
        Ok(())
    };
    timeout(LAST_READ, last_read).await.unwrap_or(Ok(()))
}

fn format(delivery: &Delivery, style: Style, text: &mut Vec<u8>) {
    if style == Style::Json {
        let appended = delivery.appended().duration_since(UNIX_EPOCH).unwrap_or_default();
        let mut row = json!({
            "partition": delivery.partition(),
            "sequence": delivery.sequence(),
            "attempt": delivery.attempt(),
            "appended_unix_us": appended.as_micros() as u64,
        });
        put_content(&mut row, delivery.key(), delivery.headers(), delivery.value());
        text.extend_from_slice(row.to_string().as_bytes());
    } else {
        text.extend_from_slice(delivery.value());
    }
    text.push(b'\n');
}

//! `mortarmq sub --exec`: any command as a worker.

mod job;

use std::ffi::OsStr;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use mortarmq::client::{Client, Consumer};

use self::job::CommandRunner;
use super::admin::{ask_once, rules_of};
use super::args::SubArgs;
use super::failure::{Failure, Outcome};
use super::output::tell;
use super::pipe::reader_gone;
use super::stop_signals::StopSignals;

/// The lease may be shortened while a worker runs, so it is never left longer than this.
const RENEWAL_MAX: Duration = Duration::from_millis(250);

/// Runs jobs until it is told to stop, and then lets those that run finish.
pub async fn work(
    client: &Client,
    consumer: &mut Consumer,
    command: &OsStr,
    args: &SubArgs,
) -> Outcome {
    let rules = ask_once(client, rules_of(&args.topic, &args.group)).await.unwrap_or_default();
    let (lease_ms, is_ordered) = (rules["lease_ms"].as_u64(), rules["ordered"] == true);
    let third = lease_ms.map(|lease_ms| Duration::from_millis(lease_ms.div_ceil(3)));
    let renewal = third.unwrap_or(RENEWAL_MAX).min(RENEWAL_MAX);
    let runner = CommandRunner { command, args, renewal, is_ordered, turns: Default::default() };

    let (mut signals, mut running) = (StopSignals::catch()?, FuturesUnordered::new());
    let (mut left, mut outcome, mut is_signalled) = (args.count.unwrap_or(u64::MAX), Ok(()), false);
    let mut reader_gone = std::pin::pin!(reader_gone());
    let mut is_winding_down = false;
    while left > 0 || !running.is_empty() {
        if left == 0 && !std::mem::replace(&mut is_winding_down, true) {
            // The jobs that run fill this window, so other workers get the rest.
            consumer.set_window(1);
        }
        let has_room = left > 0 && running.len() < args.jobs.into();
        // A worker is idle only while it runs nothing: a job that fails may come again.
        let idle = args.idle_exit.filter(|_| running.is_empty()).unwrap_or(Duration::MAX);
        tokio::select! {
            biased;
            signal = signals.next() => {
                if std::mem::replace(&mut is_signalled, true) {
                    return Err(Failure::Interrupted(signal));
                } else if !running.is_empty() {
                    tell("waiting for the running jobs; another signal kills them");
                }
                left = 0;
            }
            () = &mut reader_gone, if left > 0 => left = 0,
            Some(ended) = running.next() => if let Err(failure) = ended {
                (left, outcome) = (0, Err(failure));
            },
            next = consumer.next_within(idle), if has_room || (is_winding_down && outcome.is_ok()) => match next {
                Ok(Some(given_back)) if is_winding_down => drop(given_back),
                Ok(Some(delivery)) => {
                    left -= 1;
                    running.push(runner.run(delivery));
                }
                Ok(None) => left = 0,
                Err(error) => (left, outcome) = (0, Err(error.into())),
            },
        }
    }
    outcome
}

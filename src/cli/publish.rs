//! `mortarmq pub`.

use std::collections::VecDeque;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures_lite::future::poll_once;
use mortarmq::client::{Client, Message, PendingReceipt, Producer, Receipt};
use mortarmq::protocol::{HeadersBuf, MAX_KEY_BYTES, MAX_VALUE_BYTES};
use serde_json::json;
use tokio::io::AsyncReadExt;

use super::args::PubArgs;
use super::failure::{Failure, Outcome};
use super::lines::Lines;
use super::output::{Style, progress, tell};
use super::stop_signals::StopSignals;

struct InputPublisher<'a> {
    producer: Producer,
    args: &'a PubArgs,
    headers: HeadersBuf,
    lines: Lines,
    /// The messages that are sent and not yet answered, each with the number of its line.
    pending: VecDeque<(u64, PendingReceipt)>,
    stored: u64,
    /// The numbers of the last line that is stored, and of the last that is sent.
    stored_line: u64,
    sent_line: u64,
    last: Option<Receipt>,
}

pub async fn run(client: &Client, args: PubArgs, style: Style) -> Outcome {
    let mut headers = HeadersBuf::new();
    for (name, value) in &args.header {
        headers.push(name, value).map_err(|error| Failure::Usage(error.to_string()))?;
    }
    let file = args.file.as_deref().map(read_file).transpose()?;
    if args.dedup_id.is_some() && file.is_none() && args.value.is_none() {
        let problem = "--dedup-id names one message; give a value or --file";
        return Err(Failure::Usage(problem.to_owned()));
    } else if args.at.is_some() && delay(&args).is_zero() {
        tell("warning: that time has passed, so the message is published now");
    }
    let mut publisher = InputPublisher {
        producer: client.producer(&args.topic).await?,
        args: &args,
        headers,
        pending: VecDeque::new(),
        stored: 0,
        stored_line: 0,
        sent_line: 0,
        lines: Lines::new(args.raw, args.skip_empty),
        last: None,
    };
    let single = file.as_deref().or(args.value.as_deref().map(OsStrExt::as_bytes));
    let mut signals = StopSignals::catch()?;
    let sending = async {
        match single {
            Some(value) => publisher.send(value).await,
            None => publisher.send_lines().await,
        }
    };
    let sent = unless_stopped(&mut signals, sending).await;
    // Wait for the lines before a bad one or a signal too, so that the count of stored lines is
    // right.
    if let Err(failure) = unless_stopped(&mut signals, publisher.take_all()).await.and(sent) {
        if single.is_none() {
            let InputPublisher { stored_line: stored, sent_line: sent, .. } = publisher;
            let doubt = (sent > stored).then(|| format!(", and some up to line {sent} may be"));
            tell(&format!("the first {stored} lines are stored{}", doubt.unwrap_or_default()));
        }
        return Err(failure);
    }
    let Some(receipt) = publisher.last.filter(|_| single.is_some()) else {
        return style.print_row(&json!({ "published": publisher.stored }), &["published"]);
    };
    let row = json!({
        "partition": receipt.partition,
        "sequence": (!receipt.scheduled).then_some(receipt.sequence),
        "deduplicated": receipt.deduplicated,
    });
    style.print_row(&row, &["partition", "sequence"])
}

/// A signal comes first: Ctrl-C also ends the program that feeds a pipe, maybe inside a line.
async fn unless_stopped(signals: &mut StopSignals, work: impl Future<Output = Outcome>) -> Outcome {
    tokio::select! {
        biased;
        signal = signals.next() => Err(Failure::Interrupted(signal)),
        outcome = work => outcome,
    }
}

fn delay(args: &PubArgs) -> Duration {
    let until =
        |at_us| (UNIX_EPOCH + Duration::from_micros(at_us)).duration_since(SystemTime::now()).ok();
    args.delay.or_else(|| args.at.and_then(until)).unwrap_or_default()
}

fn read_file(path: &std::path::Path) -> Outcome<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path)
        .and_then(|file| file.take(MAX_VALUE_BYTES as u64 + 1).read_to_end(&mut bytes));
    read.map_err(|error| Failure::Usage(format!("cannot read {}: {error}", path.display())))?;
    Ok(bytes)
}

impl InputPublisher<'_> {
    async fn send(&mut self, text: &[u8]) -> Outcome {
        let split = self.args.key_separator.as_ref().map(String::as_bytes).and_then(|separator| {
            let at = text.windows(separator.len()).position(|window| window == separator)?;
            Some((&text[..at], &text[at + separator.len()..]))
        });
        let (key, value) =
            split.unwrap_or((self.args.key.as_deref().map_or(&[], OsStrExt::as_bytes), text));
        let message = Message::new(value)
            .key(key)
            .headers(self.headers.as_headers())
            .delay(delay(self.args))
            .dedup_id(self.args.dedup_id.as_deref().unwrap_or_default());
        let number = self.lines.count().max(1);
        let sent = self.producer.send(message).await;
        let receipt =
            sent.map_err(|error| Failure::Refused(format!("message {number}: {error}")))?;
        self.pending.push_back((number, receipt));
        self.sent_line = number;
        Ok(())
    }

    async fn send_line(&mut self, line: &[u8]) -> Outcome {
        let Some(value) = self.lines.value_of(line) else { return Ok(()) };
        self.send(value).await
    }

    async fn send_lines(&mut self) -> Outcome {
        let (mut input, mut chunk) = (tokio::io::stdin(), Vec::with_capacity(256 << 10));
        let mut buffer = Vec::new();
        let bar = progress(None, "{spinner} {human_pos} stored, {per_sec}");
        loop {
            chunk.clear();
            let read = loop {
                // An error must end the command even while the input is silent.
                tokio::select! {
                    read = input.read_buf(&mut chunk) => break read,
                    taken = self.take_oldest(), if !self.pending.is_empty() => {
                        taken?;
                        self.take_ready().await?;
                        bar.set_position(self.stored);
                    }
                }
            };
            read.map_err(|error| Failure::Failed(format!("cannot read standard input: {error}")))?;
            let seen = buffer.len();
            let is_text = self.lines.decode(&chunk, &mut buffer);
            let last_newline = buffer[seen..].iter().rposition(|byte| *byte == b'\n');
            if let Some(end) = last_newline.map(|at| seen + at) {
                for line in buffer[..end].split(|byte| *byte == b'\n') {
                    self.send_line(line).await?;
                }
                buffer.drain(..=end);
            } else if buffer.len() > MAX_VALUE_BYTES + 2 * MAX_KEY_BYTES {
                return self.send_line(&buffer).await;
            }
            if !is_text {
                return Err(self.lines.not_text());
            } else if chunk.is_empty() {
                let ending = self.lines.last_ending();
                for line in buffer.split_inclusive(|byte| *byte == ending) {
                    self.send_line(line).await?;
                }
                return Ok(());
            }
            self.take_ready().await?;
        }
    }

    /// Waits for the oldest receipt. Dropping the future loses nothing.
    async fn take_oldest(&mut self) -> Outcome {
        let Some((line, oldest)) = self.pending.front_mut() else { return Ok(()) };
        let (line, receipt) = (*line, oldest.await);
        self.pending.pop_front();
        self.last = Some(receipt.inspect_err(|_| self.pending.clear())?);
        (self.stored, self.stored_line) = (self.stored + 1, line);
        Ok(())
    }

    async fn take_ready(&mut self) -> Outcome {
        while !self.pending.is_empty() && poll_once(self.take_oldest()).await.transpose()?.is_some()
        {
        }
        Ok(())
    }

    async fn take_all(&mut self) -> Outcome {
        while !self.pending.is_empty() {
            self.take_oldest().await?;
        }
        Ok(())
    }
}

//! `mortarmq pub`.

use std::collections::VecDeque;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;

use futures_lite::future::poll_once;
use mortarmq::client::{Client, Message, PendingReceipt, Producer, Receipt};
use mortarmq::protocol::{HeadersBuf, MAX_KEY_BYTES, MAX_VALUE_BYTES};
use serde_json::json;
use tokio::io::AsyncReadExt;

use super::args::Publish;
use super::failure::{Failure, Outcome};
use super::output::{Style, progress, tell};

struct Publisher<'a> {
    producer: Producer,
    args: &'a Publish,
    headers: HeadersBuf,
    pending: VecDeque<PendingReceipt>,
    stored: u64,
    sent: u64,
    last: Option<Receipt>,
}

pub async fn run(client: &Client, args: Publish, style: Style) -> Outcome {
    let mut headers = HeadersBuf::new();
    for (name, value) in &args.header {
        headers.push(name, value).map_err(|error| Failure::Usage(error.to_string()))?;
    }
    let file = args.file.as_deref().map(read_file).transpose()?;
    let producer = client.producer(&args.topic).await?;
    let mut publisher = Publisher {
        producer,
        args: &args,
        headers,
        pending: VecDeque::new(),
        stored: 0,
        sent: 0,
        last: None,
    };
    let single = file.as_deref().or(args.value.as_deref().map(OsStrExt::as_bytes));
    let sent = match single {
        Some(value) => publisher.send(value).await,
        None => publisher.send_lines().await,
    };
    // Wait for the lines before a bad one too, so that the count of stored lines is right.
    if let Err(failure) = publisher.collect(true).await.and(sent) {
        if single.is_none() {
            let Publisher { stored, sent, .. } = publisher;
            let doubt = (sent > stored).then(|| format!(", and some up to line {sent} may be"));
            tell(&format!("the first {stored} lines are stored{}", doubt.unwrap_or_default()));
        }
        return Err(failure);
    }
    let (row, columns) = match publisher.last.filter(|_| single.is_some()) {
        Some(receipt) => (
            json!({ "partition": receipt.partition, "sequence": receipt.sequence }),
            &["partition", "sequence"][..],
        ),
        None => (json!({ "published": publisher.stored }), &["published"][..]),
    };
    Ok(style.print(&row, std::slice::from_ref(&row), columns)?)
}

fn read_file(path: &std::path::Path) -> Outcome<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path)
        .and_then(|file| file.take(MAX_VALUE_BYTES as u64 + 1).read_to_end(&mut bytes));
    read.map_err(|error| Failure::Usage(format!("cannot read {}: {error}", path.display())))?;
    Ok(bytes)
}

impl Publisher<'_> {
    async fn send(&mut self, text: &[u8]) -> Outcome {
        let split = self.args.key_separator.as_ref().map(String::as_bytes).and_then(|separator| {
            let at = text.windows(separator.len()).position(|window| window == separator)?;
            Some((&text[..at], &text[at + separator.len()..]))
        });
        let (key, value) =
            split.unwrap_or((self.args.key.as_deref().map_or(&[], OsStrExt::as_bytes), text));
        let number = self.sent + 1;
        let sent = self
            .producer
            .send(Message::new(value).key(key).headers(self.headers.as_headers()))
            .await;
        self.pending.push_back(
            sent.map_err(|error| Failure::Refused(format!("message {number}: {error}")))?,
        );
        self.sent = number;
        Ok(())
    }

    async fn send_lines(&mut self) -> Outcome {
        let (mut input, mut buffer) = (tokio::io::stdin(), Vec::new());
        let bar = progress(None, "{spinner} {human_pos} stored, {per_sec}");
        loop {
            let seen = buffer.len();
            buffer.reserve(256 << 10);
            let read = loop {
                // A refusal must end the command even while the input is silent.
                tokio::select! {
                    read = input.read_buf(&mut buffer) => break read,
                    receipt = async { self.pending.front_mut()?.await.into() }, if !self.pending.is_empty() => {
                        Option::into_iter(receipt).try_for_each(|receipt| self.take(receipt))?;
                        self.collect(false).await?;
                        bar.set_position(self.stored);
                    }
                }
            };
            if read
                .map_err(|error| Failure::Failed(format!("cannot read standard input: {error}")))?
                == 0
            {
                return if buffer.is_empty() { Ok(()) } else { self.send(&buffer).await };
            }
            if let Some(end) =
                buffer[seen..].iter().rposition(|byte| *byte == b'\n').map(|at| seen + at)
            {
                for line in buffer[..end].split(|byte| *byte == b'\n') {
                    self.send(line).await?;
                }
                buffer.drain(..=end);
            } else if buffer.len() > MAX_VALUE_BYTES + 2 * MAX_KEY_BYTES {
                return self.send(&buffer).await;
            }
            self.collect(false).await?;
        }
    }

    fn take(&mut self, receipt: Result<Receipt, mortarmq::client::Error>) -> Outcome {
        self.pending.pop_front();
        self.last = Some(receipt.inspect_err(|_| self.pending.clear())?);
        self.stored += 1;
        Ok(())
    }

    /// Takes the receipts that have come, or `all` of them.
    async fn collect(&mut self, all: bool) -> Outcome {
        while let Some(oldest) = self.pending.front_mut() {
            let Some(receipt) = (if all { Some(oldest.await) } else { poll_once(oldest).await })
            else {
                break;
            };
            self.take(receipt)?;
        }
        Ok(())
    }
}

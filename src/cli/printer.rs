//! Prints messages, and acknowledges each once the reader of standard output has taken it.
//!
//! A program such as `head` reads all that is in its pipe, and throws away what it does not need.
//! So a pipe gets one message at a time, and more only once its reader has shown that it wants
//! many.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Instant;

use mortarmq::client::Delivery;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::pipe;

/// So many messages go into a pipe one at a time.
const SINGLY: usize = 1000;
/// After those, a pipe holds one message for each so many that its reader has taken.
const WIDEN_EVERY: usize = 100;
/// About this much is written at a time.
const WRITE_BYTES: usize = 32 << 10;
/// No more is printed while this much has not been taken.
const UNTAKEN_MAX_BYTES: u64 = 128 << 10;

pub struct Printer {
    is_pipe: bool,
    /// The messages that are not taken yet, each with the position in the output at which it ends.
    untaken: VecDeque<(u64, Delivery)>,
    /// The text that the writer has not been given yet.
    text: Vec<u8>,
    printed_bytes: u64,
    /// How many messages the reader has taken since it last stalled.
    streak: usize,
    has_taken_since_renewal: bool,
    texts: mpsc::Sender<Vec<u8>>,
    taken_bytes: watch::Receiver<u64>,
    writer: JoinHandle<io::Result<()>>,
}

impl Printer {
    pub fn start() -> Self {
        let (is_pipe, (texts, inbox)) = (pipe::is_pipe(), mpsc::channel());
        let (report, taken_bytes) = watch::channel(0);
        // On another thread, so that a slow reader stops neither the ACKs nor the leases' renewal.
        let writer = tokio::task::spawn_blocking(move || {
            OutputThread { is_pipe, written_bytes: 0, taken_bytes: report }.run(&inbox)
        });
        Self {
            is_pipe,
            untaken: VecDeque::new(),
            text: Vec::new(),
            printed_bytes: 0,
            streak: 0,
            has_taken_since_renewal: false,
            texts,
            taken_bytes,
            writer,
        }
    }

    pub fn is_all_taken(&self) -> bool {
        self.untaken.is_empty()
    }

    /// Whether another message may be printed now.
    pub fn has_room(&self) -> bool {
        let Some((first_end, _)) = self.untaken.front() else { return true };
        let width = if self.streak < SINGLY { 1 } else { self.streak / WIDEN_EVERY };
        (!self.is_pipe || self.untaken.len() < width)
            && self.printed_bytes - first_end < UNTAKEN_MAX_BYTES
    }

    /// `format` appends the message's text, which may wait here until [`Self::flush`].
    pub fn print(&mut self, delivery: Delivery, format: impl FnOnce(&Delivery, &mut Vec<u8>)) {
        let before = self.text.len();
        format(&delivery, &mut self.text);
        self.printed_bytes += (self.text.len() - before) as u64;
        self.untaken.push_back((self.printed_bytes, delivery));
        if self.text.len() >= WRITE_BYTES {
            self.flush();
        }
    }

    pub fn flush(&mut self) {
        if !self.text.is_empty() {
            // If the writer has ended, `acknowledge` says why.
            _ = self.texts.send(std::mem::take(&mut self.text));
        }
    }

    /// Waits until the reader takes more, and acknowledges the messages that it has whole. An error
    /// is final. Dropping the future loses nothing.
    pub async fn acknowledge(&mut self) -> io::Result<()> {
        if self.taken_bytes.changed().await.is_err() {
            return (&mut self.writer).await.map_err(io::Error::other)?;
        }
        let taken_bytes = *self.taken_bytes.borrow_and_update();
        while let Some((_, delivery)) = self.untaken.pop_front_if(|(end, _)| *end <= taken_bytes) {
            delivery.ack();
            self.streak += 1;
        }
        self.has_taken_since_renewal = true;
        Ok(())
    }

    /// Renews the leases of what waits for the reader. One that has taken nothing since the last
    /// renewal gains no speed from a full pipe, and is back to one message at a time.
    pub fn renew(&mut self) {
        if !std::mem::take(&mut self.has_taken_since_renewal) && !self.is_all_taken() {
            self.streak = 0;
        }
        for (_, delivery) in &self.untaken {
            delivery.progress();
        }
    }
}

/// Writes to standard output, and reports how much of that has been taken.
struct OutputThread {
    is_pipe: bool,
    written_bytes: u64,
    taken_bytes: watch::Sender<u64>,
}

impl OutputThread {
    fn run(mut self, texts: &mpsc::Receiver<Vec<u8>>) -> io::Result<()> {
        while let Some(text) = self.next_text(texts)? {
            let written = self.write(&text);
            self.report()?;
            written?;
        }
        Ok(())
    }

    /// Watches the pipe while it waits. `None` once the printer is gone.
    fn next_text(&self, texts: &mpsc::Receiver<Vec<u8>>) -> io::Result<Option<Vec<u8>>> {
        let started = Instant::now();
        while *self.taken_bytes.borrow() < self.written_bytes {
            match texts.recv_timeout(pipe::pause_after(started.elapsed())) {
                Ok(text) => return Ok(Some(text)),
                Err(RecvTimeoutError::Disconnected) => return Ok(None),
                Err(RecvTimeoutError::Timeout) => {}
            }
            // In this order, or the reader's last read could go unreported.
            let is_reader_gone = pipe::is_reader_gone();
            self.report()?;
            if is_reader_gone {
                return Err(ErrorKind::BrokenPipe.into());
            }
        }
        Ok(texts.recv().ok())
    }

    /// Not `write_all`, which does not say how far it came before an error.
    fn write(&mut self, mut text: &[u8]) -> io::Result<()> {
        while !text.is_empty() {
            let count = rustix::io::retry_on_intr(|| rustix::io::write(io::stdout(), text))?;
            self.written_bytes += count as u64;
            text = &text[count..];
        }
        Ok(())
    }

    /// Whatever else writes to the same pipe makes the figure too low, which loses nothing.
    fn report(&self) -> io::Result<()> {
        let unread_bytes = if self.is_pipe { pipe::unread_bytes()? } else { 0 };
        let taken_bytes = self.written_bytes.saturating_sub(unread_bytes);
        if taken_bytes > *self.taken_bytes.borrow() {
            self.taken_bytes.send_replace(taken_bytes);
        }
        Ok(())
    }
}

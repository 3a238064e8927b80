//! `mortarmq backup`.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use bytes::Bytes;
use mortarmq::client::{self, Client};
use mortarmq::protocol::ErrorCode;
use mortarmq_shards::backup::{self, Failed, Range, Source, Summary};
use mortarmq_shards::model::ShardId;
use serde_json::json;
use tokio::runtime::Handle;

use super::admin::{ask, ask_once, number};
use super::args::{BackupVerb, Global};
use super::connect::{block_on, connect};
use super::failure::{Failure, Outcome};
use super::output::{Style, progress, tell};
use super::times::show_time;
use crate::commands::grammar::Command;

/// How many connections fetch at once.
const CONNECTIONS: usize = 8;

pub fn run(verb: BackupVerb, global: &Global, style: Style) -> Outcome {
    match verb {
        BackupVerb::Create { dir } => block_on(create(dir, global, style)),
        BackupVerb::Verify { dir } => {
            let (summary, faults) = backup::verify(&dir, &progress_bar())?;
            faults.iter().for_each(|fault| tell(&format!("corrupt: {fault}")));
            print(summary, "damaged", faults.len() as u64, style)?;
            let problem = format!("{} of the backup's files are damaged or missing", faults.len());
            if faults.is_empty() { Ok(()) } else { Err(Failure::Failed(problem)) }
        }
        BackupVerb::Restore { dir, data_dir } => {
            let summary = backup::restore(&dir, &data_dir, &progress_bar())?;
            tell(
                "mortarmq: start it as node 1, without `peers`, `join` or `shards`. What came after the backup \
                 is lost, and its sequences are used again, so restart every client",
            );
            print(summary, "node_id", 1, style)
        }
    }
}

/// Shows the bytes that are done, and their total, until it is dropped.
fn progress_bar() -> impl Fn(u64, u64) + Sync {
    let template = "{wide_bar} {binary_bytes} of {binary_total_bytes}, {binary_bytes_per_sec}";
    let bar = progress(Some(0), template);
    move |done, total| {
        bar.set_length(total.max(done));
        bar.set_position(done);
    }
}

/// Prints the summary, with one more column.
fn print(summary: Summary, column: &str, figure: u64, style: Style) -> Outcome {
    let (time, messages, bytes) =
        (show_time(summary.unix_ms * 1000), summary.messages, summary.bytes);
    let row = json!({ "time": time, "messages": messages, "bytes": bytes, column: figure });
    style.print_row(&row, &["time", "messages", "bytes", column])
}

async fn create(dir: PathBuf, global: &Global, style: Style) -> Outcome {
    let blocking =
        |client| BlockingClient { client, runtime: Handle::current(), patience: global.retry_for };
    let mut clients = vec![blocking(connect(global).await?)];
    for _ in 1..CONNECTIONS {
        // Its token may allow fewer connections.
        clients.extend(connect(global).await.ok().map(blocking));
    }
    let created =
        tokio::task::spawn_blocking(move || backup::create(&dir, &mut clients, &progress_bar()));
    match created.await.expect("a panic ends the process") {
        Ok((summary, fetched)) => print(summary, "fetched_bytes", fetched, style),
        Err(Failed::Source(error)) => Err(error.into()),
        Err(Failed::Backup(error) | Failed::Unreadable(error)) => Err(error.into()),
        Err(Failed::SnapshotEnded | Failed::Damaged) => Err(Failure::Refused(
            "the broker keeps ending the backup's cut; see that its leader is steady and its disk has room".to_owned(),
        )),
    }
}

/// A connection, for a thread that blocks.
struct BlockingClient {
    client: Client,
    runtime: Handle,
    /// How long to wait for other backups to end.
    patience: Duration,
}

impl BlockingClient {
    fn bytes(&self, command: Command) -> Result<Vec<u8>, Failed<client::Error>> {
        let reply = self.runtime.block_on(self.client.admin_bytes(&json!(command)));
        reply.map_err(|error| match error.code() {
            Some(ErrorCode::INVALID_REQUEST) => Failed::SnapshotEnded,
            Some(ErrorCode::INTERNAL) => Failed::Damaged,
            _ => Failed::Source(error),
        })
    }
}

impl Source for BlockingClient {
    type Error = client::Error;

    fn begin(&mut self) -> Result<(u64, Vec<u8>), Failed<client::Error>> {
        let started = Instant::now();
        let begun = loop {
            let begun = self.runtime.block_on(ask(&self.client, Command::BackupBegin {}));
            let code = begun.as_ref().err().and_then(client::Error::code);
            if code != Some(ErrorCode::QUOTA_EXCEEDED) || started.elapsed() >= self.patience {
                break begun.map_err(Failed::Source)?;
            }
            std::thread::sleep(Duration::from_millis(250));
        };
        let (cut, mut snapshot) = (number(&begun["cut"]), Vec::new());
        while (snapshot.len() as u64) < number(&begun["image_bytes"]) {
            snapshot.extend(self.bytes(Command::BackupImage { cut, from: snapshot.len() })?);
        }
        Ok((cut, snapshot))
    }

    fn state(
        &mut self,
        cut: u64,
        shard: ShardId,
        from: usize,
    ) -> Result<Vec<u8>, Failed<client::Error>> {
        self.bytes(Command::BackupState { cut, shard: shard.0, from })
    }

    fn read(
        &mut self,
        snapshot_id: u64,
        shard: ShardId,
        ranges: &[Range],
        bytes: usize,
    ) -> Result<Bytes, Failed<client::Error>> {
        let ranges = ranges.iter().map(|range| [range.stream.0, range.first, range.last]).collect();
        let read = Command::BackupRead { cut: snapshot_id, shard: shard.0, ranges, bytes };
        self.bytes(read).map(Bytes::from)
    }

    fn end(&mut self, snapshot_id: u64) {
        // The broker ends it by itself soon.
        _ = self.runtime.block_on(ask_once(&self.client, Command::BackupEnd { cut: snapshot_id }));
    }
}

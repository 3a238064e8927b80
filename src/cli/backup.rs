//! `mortarmq backup`.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use bytes::Bytes;
use indicatif::ProgressBar;
use mortarmq::client::{self, Client};
use mortarmq::protocol::ErrorCode;
use mortarmq_shards::backup::{self, BackupError, Failed, Range, Source, Summary};
use mortarmq_shards::model::ShardId;
use serde_json::{Value, json};
use tokio::runtime::Handle;

use super::args::{Backup, Global};
use super::connect::{block_on, connect};
use super::failure::{Failure, Outcome};
use super::json::number;
use super::output::{Style, progress, tell};
use super::times::show_time;

/// How many connections fetch at once.
const CONNECTIONS: usize = 8;

impl From<BackupError> for Failure {
    fn from(error: BackupError) -> Self {
        Self::Failed(error.to_string())
    }
}

pub fn run(command: Backup, global: &Global, style: Style) -> Outcome {
    match command {
        Backup::Create { dir } => block_on(create(dir, global, style)),
        Backup::Verify { dir } => {
            let (summary, faults) = backup::verify(&dir, &follow(bar()))?;
            faults.iter().for_each(|fault| tell(&format!("corrupt: {fault}")));
            print(summary, ("damaged", faults.len() as u64), style)?;
            match faults.len() {
                0 => Ok(()),
                count => Err(Failure::Failed(format!(
                    "{count} of the backup's files are damaged or missing"
                ))),
            }
        }
        Backup::Restore { dir, data_dir } => {
            let summary = mortarmq_shards::backup::restore(&dir, &data_dir, &follow(bar()))?;
            tell(
                "mortarmq: start it as node 1, without `peers`, `join` or `shards`. What came after the backup \
                 is lost, and its sequences are used again, so restart every client",
            );
            print(summary, ("node_id", 1), style)
        }
    }
}

fn bar() -> ProgressBar {
    progress(Some(0), "{wide_bar} {binary_bytes} of {binary_total_bytes}, {binary_bytes_per_sec}")
}

fn follow(bar: ProgressBar) -> impl Fn(u64, u64) + Sync {
    move |done, total| {
        bar.set_length(total.max(done));
        bar.set_position(done);
    }
}

fn print(
    Summary { unix_ms, messages, bytes }: Summary,
    (name, last): (&str, u64),
    style: Style,
) -> Outcome {
    let row = json!({ "time": show_time(unix_ms * 1000), "messages": messages, "bytes": bytes, name: last });
    Ok(style.print(&row, std::slice::from_ref(&row), &["time", "messages", "bytes", name])?)
}

async fn create(dir: PathBuf, global: &Global, style: Style) -> Outcome {
    let blocking =
        |client| BlockingClient { client, runtime: Handle::current(), patience: global.retry_for };
    let mut clients = vec![blocking(connect(&global.server, global).await?)];
    for _ in 1..CONNECTIONS {
        // Its token may allow fewer connections.
        clients.extend(connect(&global.server, global).await.ok().map(blocking));
    }
    let created = tokio::task::spawn_blocking(move || {
        mortarmq_shards::backup::create(&dir, &mut clients, &follow(bar()))
    });
    match created.await.expect("a panic ends the process") {
        Ok((summary, fetched)) => print(summary, ("fetched_bytes", fetched), style),
        Err(Failed::Source(error)) => Err(error.into()),
        Err(Failed::Backup(error)) => Err(error.into()),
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
    fn bytes(&self, command: &Value) -> Result<Vec<u8>, Failed<client::Error>> {
        self.runtime.block_on(self.client.admin_bytes(command)).map_err(|error| {
            match error.code() {
                Some(ErrorCode::INVALID_REQUEST) => Failed::SnapshotEnded,
                Some(ErrorCode::INTERNAL) => Failed::Damaged,
                _ => Failed::Source(error),
            }
        })
    }
}

impl Source for BlockingClient {
    type Error = client::Error;

    fn begin(&mut self) -> Result<(u64, Vec<u8>), Failed<client::Error>> {
        let started = Instant::now();
        let begun = loop {
            let begun = self
                .runtime
                .block_on(self.client.admin_retrying(&json!({ "command": "backup begin" })));
            match begun.as_ref().err().and_then(client::Error::code) {
                Some(ErrorCode::QUOTA_EXCEEDED) if started.elapsed() < self.patience => {
                    std::thread::sleep(Duration::from_millis(250))
                }
                Some(ErrorCode::INVALID_REQUEST) => {
                    return Err(BackupError("the leader runs a release that has no backups; give it the new binary first".to_owned()).into());
                }
                _ => break begun,
            }
        };
        let (begun, mut snapshot) = (begun.map_err(Failed::Source)?, Vec::new());
        while (snapshot.len() as u64) < number(&begun["image_bytes"]) {
            snapshot.extend(self.bytes(
                &json!({ "command": "backup image", "cut": begun["cut"], "from": snapshot.len() }),
            )?);
        }
        Ok((number(&begun["cut"]), snapshot))
    }

    fn read(
        &mut self,
        snapshot_id: u64,
        shard: ShardId,
        ranges: &[Range],
        bytes: usize,
    ) -> Result<Bytes, Failed<client::Error>> {
        let ranges: Vec<_> =
            ranges.iter().map(|range| [range.stream.0, range.first, range.last]).collect();
        let read = json!({ "command": "backup read", "cut": snapshot_id, "shard": shard.0, "ranges": ranges, "bytes": bytes });
        self.bytes(&read).map(Bytes::from)
    }

    fn end(&mut self, snapshot_id: u64) {
        // The broker ends it by itself soon.
        _ = self
            .runtime
            .block_on(self.client.admin(&json!({ "command": "backup end", "cut": snapshot_id })));
    }
}

//! Updates a backup folder to a snapshot of a running cluster, fetching only the batches that it
//! lacks.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use mortarmq_storage::Range;
use mortarmq_storage::record::{Batch, batches};
use parking_lot::Mutex;

use super::contents::{BackupError, Progress, States, Summary};
use super::folder::{Folder, PartWriter, fault, held, stretch_of};
use super::manifest::{ClusterSnapshot, Manifest, Part};
use crate::model::ShardId;
use crate::replication::SALVAGE_TERMS;
use crate::stored::decode;

const PART_BYTES: u64 = 32 << 20;
const READ_BYTES: usize = 1 << 20;
const READ_RANGES: usize = 512;
/// A batch on the edge of two shares is fetched twice, so they are not small.
const SHARE_BYTES: u64 = 64 << 20;
/// A backup gives up after this many snapshots in a row have ended before anything was fetched.
const FRUITLESS_MAX: u32 = 5;
const PAUSE: Duration = Duration::from_millis(400);

/// One connection to a cluster.
pub trait Source: Send {
    /// Why the cluster cannot be asked.
    type Error: Send;
    /// Asks the cluster to pin a snapshot. Returns its id and its encoded description.
    fn begin(&mut self) -> Result<(u64, Vec<u8>), Failed<Self::Error>>;
    /// A page of a shard's state, from this offset on. The page after the last is empty.
    fn state(
        &mut self,
        snapshot_id: u64,
        shard: ShardId,
        from: usize,
    ) -> Result<Vec<u8>, Failed<Self::Error>>;
    /// Reads about `bytes` of batches, from the start of these ranges on.
    fn read(
        &mut self,
        snapshot_id: u64,
        shard: ShardId,
        ranges: &[Range],
        bytes: usize,
    ) -> Result<Bytes, Failed<Self::Error>>;
    fn end(&mut self, snapshot_id: u64);
}

#[derive(Debug, derive_more::From)]
pub enum Failed<E> {
    /// The cluster has released the snapshot, so another has to be pinned.
    SnapshotEnded,
    /// The cluster cannot read the first message that was asked for.
    Damaged,
    /// The same, with the message named. Another snapshot may have it.
    Unreadable(BackupError),
    /// The request to the cluster failed.
    Source(E),
    #[from]
    Backup(BackupError),
}

/// Copies from all the `sources` at once. Returns what the backup holds, and how many bytes were
/// fetched.
pub fn create<S: Source>(
    path: &Path,
    sources: &mut [S],
    progress: Progress<'_>,
) -> Result<(Summary, u64), Failed<S::Error>> {
    let folder = &Folder::create(path)?;
    let (mut manifest, fetched, mut fruitless) = (folder.resume()?, &AtomicU64::new(0), 0);
    loop {
        let before = fetched.load(Relaxed);
        let copied = sources[0].begin().and_then(|(snapshot_id, snapshot)| {
            let states = with_states(&snapshot, snapshot_id, &mut sources[0])
                .and_then(|snapshot| Ok(adopt(&mut manifest, snapshot, path)?));
            let copied = states.and_then(|states| {
                BackupJob { folder, snapshot_id, states, fetched, progress }
                    .run(&mut manifest, sources)
            });
            sources[0].end(snapshot_id);
            copied
        });
        fruitless = if fetched.load(Relaxed) > before { 0 } else { fruitless + 1 };
        match copied {
            Ok(()) => break,
            // A peer may have repaired it by the next snapshot, or an election may have ended.
            Err(Failed::Unreadable(_) | Failed::SnapshotEnded) if fruitless < FRUITLESS_MAX => {
                std::thread::sleep(PAUSE * fruitless)
            }
            Err(failed) => return Err(failed),
        }
    }
    folder.commit(&manifest)?;
    Ok((Summary::of(&manifest), fetched.load(Relaxed)))
}

/// Decodes a snapshot, and fetches its shards' states.
fn with_states<S: Source>(
    snapshot: &[u8],
    snapshot_id: u64,
    source: &mut S,
) -> Result<ClusterSnapshot, Failed<S::Error>> {
    let newer =
        || BackupError("the broker runs a newer release than this; use that release".to_owned());
    let mut snapshot: ClusterSnapshot = decode(snapshot).ok_or_else(newer)?;
    for (id, shard) in (0..).map(ShardId).zip(&mut snapshot.shards) {
        let mut state = Vec::new();
        while let page @ [_, ..] = &source.state(snapshot_id, id, state.len())?[..] {
            state.extend_from_slice(page);
        }
        shard.state = state.into();
    }
    Ok(snapshot)
}

/// Moves the manifest on to a new snapshot, and keeps the parts that are still of use.
fn adopt(
    manifest: &mut Manifest,
    snapshot: ClusterSnapshot,
    path: &Path,
) -> Result<States, BackupError> {
    let old = &manifest.snapshot;
    if !old.shards.is_empty() && old.cluster_id != snapshot.cluster_id {
        let problem = "holds a backup of another cluster; give this one a folder of its own";
        return Err(fault(path, problem));
    }
    manifest.parts.retain(|part| {
        let at = usize::from(part.shard.0);
        let Some((before, now)) = old.shards.get(at).zip(snapshot.shards.get(at)) else {
            return false;
        };
        // After a salvage, or with an old copy of its data put back, sequences can stand for other
        // messages.
        let continues = before.index <= now.index
            && (before.term..before.term + SALVAGE_TERMS).contains(&now.term);
        continues && part.stretches.iter().any(|stretch| stretch.range.meets(&now.ranges))
    });
    manifest.snapshot = snapshot;
    States::of(&manifest.snapshot)
}

/// The copying of one pinned snapshot.
struct BackupJob<'a> {
    folder: &'a Folder,
    snapshot_id: u64,
    states: States,
    fetched: &'a AtomicU64,
    progress: Progress<'a>,
}

type Shares = Mutex<VecDeque<(ShardId, Vec<Range>)>>;

impl BackupJob<'_> {
    fn run<S: Source>(
        &self,
        Manifest { snapshot, parts }: &mut Manifest,
        sources: &mut [S],
    ) -> Result<(), Failed<S::Error>> {
        let (mut shares, mut total) = (VecDeque::new(), self.fetched.load(Relaxed));
        for (id, shard) in snapshot.numbered_shards() {
            if !self.has_same_history(id, &shard.ranges, parts, &mut sources[0])? {
                parts.retain(|part| part.shard != id);
            }
            let gaps =
                Range::uncovered(&shard.ranges, held(parts, id).map(|stretch| stretch.range));
            let count = |ranges: &[Range]| ranges.iter().map(Range::count).sum::<u64>() as f64;
            let bytes = (shard.bytes as f64 * count(&gaps) / count(&shard.ranges).max(1.0)) as u64;
            total += bytes;
            let new = Range::share_out(gaps, 1 + bytes / SHARE_BYTES);
            shares.extend(new.into_iter().map(|share| (id, share)));
        }
        let shares = &Mutex::new(shares);
        let (written, outcomes): (Vec<_>, Vec<_>) = std::thread::scope(|scope| {
            let worker = |source| scope.spawn(move || self.worker(source, shares, total));
            let running: Vec<_> = sources.iter_mut().map(worker).collect();
            running.into_iter().map(|worker| worker.join().expect("no worker panics")).unzip()
        });
        parts.extend(written.into_iter().flatten());
        outcomes.into_iter().collect()
    }

    /// Compares the newest batch that the parts have of a shard with the cluster's.
    fn has_same_history<S: Source>(
        &self,
        shard: ShardId,
        ranges: &[Range],
        parts: &[Part],
        source: &mut S,
    ) -> Result<bool, Failed<S::Error>> {
        let ends = held(parts, shard)
            .map(|stretch| (stretch, Range { first: stretch.range.last, ..stretch.range }));
        let Some((newest, end)) = ends
            .filter(|(_, end)| self.states.wanted(shard, *end) == Some(*end) && end.meets(ranges))
            .max_by_key(|(stretch, _)| stretch.last_us)
        else {
            return Ok(true);
        };
        Ok(match source.read(self.snapshot_id, shard, &[end], 0) {
            Ok(records) => batches(&records)
                .next()
                .is_some_and(|(_, batch)| stretch_of(&batch).last_crc == newest.last_crc),
            Err(Failed::Damaged) => true,
            Err(failed) => return Err(failed),
        })
    }

    /// Takes shares until none is left. The parts that it returns are durable, even if it has
    /// failed.
    fn worker<S: Source>(
        &self,
        source: &mut S,
        shares: &Shares,
        total: u64,
    ) -> (Vec<Part>, Result<(), Failed<S::Error>>) {
        let (mut parts, mut open, mut outcome) = (Vec::new(), None, Ok(()));
        let next = || shares.lock().pop_front();
        while outcome.is_ok()
            && let Some((shard, ranges)) = next()
        {
            outcome = self.copy(source, shard, ranges.into(), |records, batches| {
                let is_over = |writer: &mut PartWriter| {
                    writer.part.shard != shard || writer.part.bytes >= PART_BYTES
                };
                parts.extend(open.take_if(is_over).map(PartWriter::finish).transpose()?);
                let mut writer = open.take().map_or_else(|| self.folder.begin_part(shard), Ok)?;
                writer.append(records, batches)?;
                open = Some(writer);
                (self.progress)(self.fetched.fetch_add(records.len() as u64, Relaxed), total);
                Ok(())
            });
        }
        if outcome.is_err() {
            shares.lock().clear();
        }
        let finished = open.map(PartWriter::finish).transpose().map(|last| parts.extend(last));
        (parts, outcome.and(finished.map_err(Failed::Backup)))
    }

    fn copy<S: Source>(
        &self,
        source: &mut S,
        shard: ShardId,
        mut ranges: VecDeque<Range>,
        mut write: impl FnMut(&[u8], &[Batch]) -> Result<(), BackupError>,
    ) -> Result<(), Failed<S::Error>> {
        while let Some(next) = ranges.pop_front() {
            let Some(next) = self.states.wanted(shard, next) else { continue };
            ranges.push_front(next);
            let asked: Vec<_> = ranges.iter().take(READ_RANGES).copied().collect();
            let records = match source.read(self.snapshot_id, shard, &asked, READ_BYTES) {
                Err(Failed::Damaged) => Bytes::new(),
                read => read?,
            };
            let mut sound = Vec::new();
            for (_, batch) in batches(&records) {
                let (header, front) = (batch.header, ranges.front_mut());
                let Some(front) = front.filter(|front| front.stream == header.stream) else {
                    break;
                };
                if !(header.first..=header.last()).contains(&front.first) || !batch.is_intact() {
                    break;
                }
                front.first = header.last() + 1;
                ranges.pop_front_if(|front| front.count() == 0);
                sound.push(batch);
            }
            if sound.is_empty() {
                let what = self.states.describe(shard, Range { last: next.first, ..next });
                return Err(Failed::Unreadable(BackupError(format!(
                    "the broker cannot read {what}; see `corrupt` in its log, and the runbook"
                ))));
            }
            write(&records[..sound.iter().map(|batch| batch.record().len()).sum()], &sound)?;
        }
        Ok(())
    }
}

//! Opening a log: load the checkpoint and the indexes, and clear up after a crash.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use bytes::Bytes;

use super::files::{Files, load};
use super::remains::Remains;
use super::replay::Replay;
use super::segment::Segment;
use super::sizing::Sizing;
use super::streams::{Span, StreamTable};
use super::writer::{OpenSegment, SCRATCH};
use super::{OpenLog, Saved};
use crate::disk::{BLOCK_BYTES, Disk};
use crate::format::checkpoint::{COPIES, Checkpoint, CommitLink};
use crate::format::commit::{LogPoint, SegmentHead};
use crate::ids::FileId;
use crate::{Damage, Entry, Error, HardState, Log, Options, Result, Terms};

/// What the names of files that were set aside start and end with. No release takes them for a log.
const ASIDE: (&str, &str) = ("aside-", ".old");

/// What a log held when it was opened.
#[derive(Debug)]
pub struct Recovered {
    /// The state after entry `applied`. Empty for a new log.
    pub state: Bytes,
    /// The last entry that the state includes.
    pub applied: u64,
    /// The terms up to that entry.
    pub terms: Terms,
    /// The last durable hard state.
    pub hard_state: HardState,
    /// The entries after `applied`. After a salvage, some may be absent.
    pub entries: Vec<Entry>,
    /// The damage among them. Where it names no items, entries may be lost. Unless there are
    /// `remains`, a checkpoint that leaves none unapplied must then precede the first append.
    pub damage: Vec<Damage>,
    /// What else the log holds, if it is damaged and was opened to keep that. `entries` are then
    /// those that are intact and committed, and must be applied before anything else is done.
    pub remains: Option<Remains>,
    /// Whether there was a checkpoint. If not, replay started at the very beginning.
    pub checkpointed: bool,
    /// Whether a copy of the checkpoint is missing, damaged or old. The next checkpoint rewrites
    /// it.
    pub stale_copy: bool,
}

const START: LogPoint = LogPoint { file: FileId(1), offset: BLOCK_BYTES };

impl Log {
    /// Opens the log in a directory, or starts one there.
    pub async fn open(disk: Rc<dyn Disk>, options: Options) -> Result<(Self, Recovered)> {
        let mut names = disk.list().await?;
        let mut ids: BTreeSet<_> = names.iter().filter_map(|name| FileId::parse(name)).collect();
        let (checkpoint, good_copies) = load_checkpoint(&*disk, &names, &options).await?;
        let files = Rc::new(Files::new(disk, checkpoint.salt, options.open_files));
        if ids.is_empty() && checkpoint.serial == 0 && !options.read_only {
            let bytes = Sizing::new(options.segment_bytes, 0).next_bytes();
            OpenSegment::create(files.clone(), START.file, bytes, None).await?;
            ids.insert(START.file);
        }
        let (segments, streams) = load_indexes(&files, &checkpoint, &options).await?;
        let mut replay = Replay::new(&files, &checkpoint, &ids, segments, options);
        replay.run().await?;
        let (writer, remains) = replay.finish().await?;
        let Replay { segments, damage, hard_state, .. } = replay;
        if !options.read_only {
            let spare = writer.spare.iter().map(|spare| &spare.segment);
            files.look_at(&segments.values().chain(spare).cloned().collect::<Vec<_>>()).await?;
        }

        let last_pack = ids.iter().chain(segments.keys()).filter(|id| id.is_pack()).max();
        let recovered = Recovered {
            state: checkpoint.state,
            applied: checkpoint.applied,
            terms: checkpoint.terms.clone(),
            hard_state,
            entries: writer.unapplied.iter().map(|placed| placed.entry.clone()).collect(),
            damage,
            remains,
            checkpointed: checkpoint.serial > 0,
            stale_copy: good_copies != [true; 2],
        };
        let state = OpenLog {
            options,
            writer,
            next_pack: last_pack.map_or(FileId::FIRST_PACK, |id| id.next()),
            segments,
            retired: Vec::new(),
            fetched: Default::default(),
            streams,
            terms: checkpoint.terms,
            applied: checkpoint.applied,
            watched: START.file,
            resets: 0,
            saved: Saved {
                begun: checkpoint.serial,
                durable: checkpoint.serial,
                first_copy: usize::from(good_copies[0]),
                replay: checkpoint.replay.position.file,
                written_bytes: 0,
                bytes: 0,
            },
        };
        let log = Self { files, state: Rc::new(RefCell::new(state)) };
        if !options.read_only {
            if !recovered.checkpointed {
                log.set_packs_aside(&mut names).await?;
            }
            log.recover_fetched(&names).await?;
            log.remove_orphans(&names, recovered.stale_copy).await?;
        }
        Ok((log, recovered))
    }

    /// Moves every file of the log in a directory out of the way, so that a new log can start
    /// there.
    pub async fn set_aside(disk: &dyn Disk) -> Result<()> {
        let all = disk.list().await?;
        let is_copy = |name: &&String| COPIES.contains(&name.as_str());
        let mut names: Vec<_> = all.iter().filter(|n| owner(n).is_some() || is_copy(n)).collect();
        // A checkpoint without its segments is refused; the first segment alone would be replayed.
        names.sort_by_key(|name| (is_copy(name), *name));
        for name in names {
            move_aside(disk, name, &all).await?;
        }
        Ok(())
    }

    /// Only a checkpoint says which of a pack's batches count. Without one the packs cannot be
    /// used, yet they may hold the last copy of some messages.
    async fn set_packs_aside(&self, names: &mut Vec<String>) -> Result<()> {
        let disk = &*self.files.disk;
        let is_pack = |name: &mut String| FileId::parse(name).is_some_and(FileId::is_pack);
        for name in names.extract_if(.., is_pack).collect::<Vec<_>>() {
            let file = disk.path(&move_aside(disk, &name, names).await?);
            tracing::error!(file, "no checkpoint is left to list these messages; set them aside");
        }
        Ok(())
    }

    /// Removes the files that were set aside.
    pub async fn remove_aside(&self) -> Result<()> {
        for name in self.files.disk.list().await? {
            if name.starts_with(ASIDE.0) && name.ends_with(ASIDE.1) {
                self.files.remove(&name).await?;
            }
        }
        Ok(())
    }

    /// Removes what a crash left behind. While an older checkpoint may still list such a file, it
    /// only goes after the next one.
    async fn remove_orphans(&self, names: &[String], stale_copy: bool) -> Result<()> {
        let mut orphans = vec![SCRATCH.to_owned()];
        {
            let state = &mut *self.state.borrow_mut();
            let spare = state.writer.spare.as_ref().map(|spare| spare.segment.id);
            let owners: BTreeSet<_> = names.iter().filter_map(|name| owner(name)).collect();
            let is_kept = |id: &FileId| state.segments.contains_key(id) || state.fetched.has(*id);
            for id in owners.into_iter().filter(|id| !is_kept(id)) {
                if stale_copy && (id.is_pack() || id < state.saved.replay) {
                    state.retired.push((state.saved.begun + 1, Segment::new(id, 0)));
                } else if Some(id) != spare {
                    orphans.extend([id.name(), id.index_name()]);
                }
            }
        }
        // Last first: a gap among the segments would read as a lost one.
        for name in orphans.iter().rev().filter(|name| names.contains(name)) {
            self.files.remove(name).await?;
        }
        Ok(())
    }
}

/// Renames a file to a name that is not `taken`, and returns that.
async fn move_aside(disk: &dyn Disk, name: &str, taken: &[String]) -> Result<String> {
    let mut unused = (1..).map(|round| format!("{}{round}-{name}{}", ASIDE.0, ASIDE.1));
    let aside = unused.find(|aside| !taken.contains(aside)).expect("numbers never run out");
    disk.rename(name, &aside).await?;
    disk.sync().await?;
    Ok(aside)
}

fn owner(name: &str) -> Option<FileId> {
    FileId::parse(name.strip_suffix(".idx").unwrap_or(name))
}

/// The latest checkpoint, and which copies hold it. With none, replay starts at the very beginning.
async fn load_checkpoint(
    disk: &dyn Disk,
    names: &[String],
    options: &Options,
) -> Result<(Checkpoint, [bool; 2])> {
    let mut copies = [None, None];
    for (copy, name) in copies.iter_mut().zip(COPIES) {
        *copy = load::<Checkpoint>(disk, name).await?;
    }
    let serials = copies.each_ref().map(|copy| copy.as_ref().map(|copy| copy.serial));
    if let Some(latest) = copies.into_iter().flatten().max_by_key(|copy| copy.serial) {
        let good = serials.map(|serial| serial == Some(latest.serial));
        return Ok((latest, good));
    }
    let used = names.iter().any(|name| owner(name).is_some() || COPIES.contains(&name.as_str()));
    let salt = match load::<SegmentHead>(disk, &START.file.name()).await? {
        Some(head) => head.salt,
        None if used => {
            let path = disk.path(COPIES[0]);
            return Err(Error::Corrupt(Damage { path, offset: 0, items: None }));
        }
        None => options.salt,
    };
    let replay = CommitLink { position: START, previous: 0 };
    Ok((Checkpoint { salt, replay, durable: START, ..Checkpoint::default() }, [false; 2]))
}

async fn load_indexes(
    files: &Rc<Files>,
    checkpoint: &Checkpoint,
    options: &Options,
) -> Result<(BTreeMap<FileId, Rc<Segment>>, StreamTable)> {
    let (mut segments, mut streams) =
        (BTreeMap::new(), StreamTable::retaining(&checkpoint.streams));
    let replay = checkpoint.replay.position.file;
    for &listing in checkpoint.files.iter().filter(|file| file.id <= replay || file.id.is_pack()) {
        let segment = Segment::listed(listing);
        if listing.id == replay {
            files.reopen_index(&segment).await?;
        }
        for row in files.rows(&segment).await? {
            streams.cover_retained(row.range.stream, &Span::of(&segment, &row));
        }
        let rebuilt = listing.id != replay && segment.unwritten.get() > 0;
        if rebuilt && !options.read_only && files.save_index(&segment).await.is_ok() {
            segment.extents.take();
        }
        segments.insert(listing.id, segment);
    }
    Ok((segments, streams))
}

//! Opening a log: load the checkpoint, replay what follows it, and tell a torn tail from damage.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;

use bytes::Bytes;

use crate::disk::{BLOCK_BYTES, Disk};
use crate::format::Enveloped;
use crate::format::checkpoint::{COPIES, Checkpoint, Link};
use crate::format::commit::{Position, SegmentHead};
use crate::log::{Saved, State};
use crate::scan::{Found, Scanner};
use crate::segment::{FileId, Files, Segment, if_present};
use crate::streams::Streams;
use crate::writer::{Open, Placed, SCRATCH, Writer, place};
use crate::{Ballot, Damage, Entry, Error, Log, Options, Result, Terms};

/// What a log held when it was opened.
#[derive(Debug)]
pub struct Recovered {
    /// The state after entry `applied`. Empty for a new log.
    pub state: Bytes,
    /// The last entry that the state includes.
    pub applied: u64,
    /// The terms up to that entry.
    pub terms: Terms,
    /// The last durable ballot.
    pub ballot: Ballot,
    /// The entries after `applied`. After a salvage, some may be absent.
    pub entries: Vec<Entry>,
    /// The damage among them. Where it names no items, entries are lost: a checkpoint that leaves
    /// none unapplied must then precede the first append.
    pub damage: Vec<Damage>,
    /// Whether there was a checkpoint. If not, replay started at the very beginning.
    pub checkpointed: bool,
    /// Whether a copy of the checkpoint is missing, damaged or old. The next checkpoint mends it.
    pub stale_copy: bool,
}

/// What to do about the bytes at one position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Verdict {
    Keep,
    /// The log ends here. Whatever follows was never acknowledged.
    TrimTornTail,
    Corrupt,
}

fn judge(intact: bool, vouched_for: bool) -> Verdict {
    match (intact, vouched_for) {
        (true, _) => Verdict::Keep,
        (false, false) => Verdict::TrimTornTail,
        (false, true) => Verdict::Corrupt,
    }
}

const START: Position = Position { file: FileId(1), offset: BLOCK_BYTES };

impl Log {
    /// Opens the log in a directory, or starts one there.
    pub async fn open(disk: Rc<dyn Disk>, options: Options) -> Result<(Self, Recovered)> {
        let names = disk.list().await?;
        let mut ids: BTreeSet<_> = names.iter().filter_map(|name| FileId::parse(name)).collect();
        let (checkpoint, good_copies) = load_checkpoint(&*disk, &names, &options).await?;
        let files = Rc::new(Files::new(disk, checkpoint.salt));
        if ids.is_empty() && checkpoint.serial == 0 && !options.read_only {
            Open::create(files.clone(), START.file, options.segment_bytes, None).await?;
            ids.insert(START.file);
        }
        let (segments, streams) = load_indexes(&files, &checkpoint, &options).await?;
        let mut replay = Replay {
            files: &files,
            later: ids
                .range(checkpoint.replay.position.file..FileId::FIRST_PACK)
                .copied()
                .collect(),
            segments,
            applied: checkpoint.applied,
            at: checkpoint.replay,
            chained: true,
            vouched: checkpoint.durable,
            searched: false,
            ballot: checkpoint.ballot,
            unapplied: VecDeque::new(),
            damage: Vec::new(),
            bytes: 0,
        };
        if !options.read_only {
            replay.settle().await?;
        }
        replay.run().await?;
        let writer = replay.writer(&options).await?;
        let Replay { segments, damage, ballot, .. } = replay;

        let last_pack = ids.iter().chain(segments.keys()).filter(|id| id.is_pack()).max();
        let recovered = Recovered {
            state: checkpoint.state,
            applied: checkpoint.applied,
            terms: checkpoint.terms.clone(),
            ballot,
            entries: writer.unapplied.iter().map(|placed| placed.entry.clone()).collect(),
            damage,
            checkpointed: checkpoint.serial > 0,
            stale_copy: good_copies != [true; 2],
        };
        let state = State {
            options,
            writer,
            next_pack: last_pack.map_or(FileId::FIRST_PACK, |id| id.next()),
            segments,
            retired: Vec::new(),
            streams,
            terms: checkpoint.terms,
            applied: checkpoint.applied,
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
            log.remove_orphans(&names, recovered.stale_copy).await?;
        }
        Ok((log, recovered))
    }

    /// Removes every file of the log in a directory.
    pub async fn erase(disk: &dyn Disk) -> Result<()> {
        let mut names = disk.list().await?;
        names.retain(|name| owner(name).is_some() || COPIES.contains(&name.as_str()));
        // A checkpoint without its segments is refused; the first segment alone would be replayed.
        names.sort_by_key(|name| (COPIES.contains(&name.as_str()), name.clone()));
        for name in names {
            disk.remove(&name).await?;
            disk.sync().await?;
        }
        Ok(())
    }

    /// Removes what a crash left behind. While an older checkpoint may still list such a file, it
    /// only goes after the next one.
    async fn remove_orphans(&self, names: &[String], stale_copy: bool) -> Result<()> {
        let mut doomed = vec![SCRATCH.to_owned()];
        {
            let state = &mut *self.state.borrow_mut();
            let spare = state.writer.spare.as_ref().map(|spare| spare.segment.id);
            let owners: BTreeSet<_> = names.iter().filter_map(|name| owner(name)).collect();
            for id in owners.into_iter().filter(|id| !state.segments.contains_key(id)) {
                if stale_copy && (id.is_pack() || id < state.saved.replay) {
                    state.retired.push((state.saved.begun + 1, Segment::new(id, 0)));
                } else if Some(id) != spare {
                    doomed.extend([id.name(), id.index_name()]);
                }
            }
        }
        // Last first: a gap among the segments would read as a lost one.
        for name in doomed.iter().rev().filter(|name| names.contains(name)) {
            self.files.remove(name).await?;
        }
        Ok(())
    }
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
    let checkpoint = Checkpoint {
        serial: 0,
        salt,
        applied: 0,
        terms: Terms::default(),
        ballot: Ballot::default(),
        replay: Link { position: START, previous: 0 },
        durable: START,
        files: Vec::new(),
        streams: Vec::new(),
        state: Bytes::new(),
    };
    Ok((checkpoint, [false; 2]))
}

async fn load<T: Enveloped>(disk: &dyn Disk, name: &str) -> Result<Option<T>> {
    let Some(file) = if_present(disk.open(name, false).await)? else { return Ok(None) };
    Ok(T::load(&file, disk.path(name)).await?.map(|(body, _)| body))
}

async fn load_indexes(
    files: &Rc<Files>,
    checkpoint: &Checkpoint,
    options: &Options,
) -> Result<(BTreeMap<FileId, Rc<Segment>>, Streams)> {
    let (mut segments, mut streams) = (BTreeMap::new(), Streams::retaining(&checkpoint.streams));
    let replay = checkpoint.replay.position.file;
    for &listing in checkpoint.files.iter().filter(|file| file.id <= replay || file.id.is_pack()) {
        let segment = Segment::listed(listing);
        if listing.id == replay {
            files.reopen_index(&segment).await?;
        }
        for row in files.rows(&segment).await? {
            streams.cover_retained(row.range.stream, &segment.span(&row));
        }
        let rebuilt = listing.id != replay && segment.unwritten.get() > 0;
        if rebuilt && !options.read_only && files.save_index(&segment).await.is_ok() {
            segment.extents.take();
        }
        segments.insert(listing.id, segment);
    }
    Ok((segments, streams))
}

struct Replay<'a> {
    files: &'a Rc<Files>,
    /// The segments on disk from the one where replay starts.
    later: BTreeSet<FileId>,
    segments: BTreeMap<FileId, Rc<Segment>>,
    applied: u64,
    at: Link,
    /// False after a lost commit, whose CRC the next one cannot be checked against.
    chained: bool,
    /// Everything before this was once durable.
    vouched: Position,
    searched: bool,
    ballot: Ballot,
    unapplied: VecDeque<Placed>,
    damage: Vec<Damage>,
    bytes: u64,
}

impl Replay<'_> {
    /// Makes what a killed process wrote final, since replay is about to treat it as durable.
    async fn settle(&self) -> Result<()> {
        for &id in &self.later {
            if let Some(Scanner { file, bytes: 1.., .. }) = Scanner::open(self.files, id).await? {
                // Allocating waits for direct writes that are still in flight.
                file.clone().allocate(1).await?;
                file.sync().await?;
            }
        }
        self.files.disk.sync().await
    }

    async fn run(&mut self) -> Result<()> {
        let mut scanner = Scanner::open(self.files, self.at.position.file).await?;
        loop {
            let position = self.at.position;
            let found = self.commit_at(&mut scanner, position.offset).await?;
            let intact = found.as_ref().is_some_and(Found::is_intact);
            if !intact {
                let mut next = Scanner::open(self.files, position.file.next()).await?;
                if self.chained && self.commit_at(&mut next, BLOCK_BYTES).await?.is_some() {
                    self.at.position = Position { file: position.file.next(), offset: BLOCK_BYTES };
                    scanner = next;
                    continue;
                }
                self.find_vouchers(scanner.as_ref(), found.as_ref()).await?;
            }
            match (judge(intact, self.vouched > position), found, &scanner) {
                (Verdict::TrimTornTail, ..) => return Ok(()),
                (_, Some(found), Some(scanner)) if found.entries.is_some() => {
                    self.keep(found, scanner.bytes);
                }
                _ => {
                    self.damage.push(self.files.damage(position.file, position.offset, None));
                    let Some(next) = self.next_commit(position.offset + BLOCK_BYTES).await? else {
                        return Ok(());
                    };
                    (self.at.position, self.chained) = (next, false);
                    scanner = Scanner::open(self.files, next.file).await?;
                }
            }
        }
    }

    async fn commit_at(&self, scanner: &mut Option<Scanner>, offset: u64) -> Result<Option<Found>> {
        let Some(scanner) = scanner else { return Ok(None) };
        let found = scanner.commit_at(offset).await?;
        Ok(found.filter(|found| !self.chained || found.head.previous == self.at.previous))
    }

    fn keep(&mut self, found: Found, file_bytes: u64) {
        let (commit, Position { file, offset }) = (self.at, self.at.position);
        let position = Position { file, offset: offset + found.disk_bytes() };
        (self.at, self.chained) = (Link { position, previous: found.head.crc }, true);
        self.bytes += found.disk_bytes();
        self.ballot = found.head.ballot;
        let damage =
            found.damaged.iter().map(|(at, lost)| self.files.damage(file, *at, Some(*lost)));
        self.damage.extend(damage);
        let segment = self.segments.entry(file).or_insert_with(|| Segment::new(file, file_bytes));
        for (offset, entry) in found.entries.into_iter().flatten() {
            if entry.index > self.applied {
                place(
                    &mut self.unapplied,
                    Placed { entry, segment: segment.clone(), offset, commit },
                );
            }
        }
    }

    /// Gathers the evidence that the log once reached past the current position.
    async fn find_vouchers(&mut self, here: Option<&Scanner>, found: Option<&Found>) -> Result<()> {
        let Position { file, offset } = self.at.position;
        // A segment is whole before it is named, and is in use before its successor is made.
        let cut_off = match here {
            Some(here) => {
                let needed = offset + found.map_or(BLOCK_BYTES, Found::disk_bytes);
                let head = load::<SegmentHead>(&*self.files.disk, &file.name()).await?;
                let given = head.map_or(BLOCK_BYTES, |head| head.bytes);
                here.bytes < needed.min(given)
            }
            None => true,
        };
        let gap = !self.later.contains(&file.next()) && self.later.last() > Some(&file);
        if cut_off || gap {
            self.vouched = self.vouched.max(Position { file, offset: offset + 1 });
        }
        if !std::mem::replace(&mut self.searched, true) {
            for &id in self.later.range(file..) {
                let Some(mut scanner) = Scanner::open(self.files, id).await? else { continue };
                let mut from = if id == file { offset } else { BLOCK_BYTES };
                while let Some((at, head)) = scanner.next_head(from).await? {
                    self.vouched = self.vouched.max(head.durable);
                    from = at + BLOCK_BYTES;
                }
            }
        }
        Ok(())
    }

    /// The next intact head, from `offset` in the current segment.
    async fn next_commit(&self, offset: u64) -> Result<Option<Position>> {
        let current = self.at.position.file;
        for &file in self.later.range(current..) {
            let from = if file == current { offset } else { BLOCK_BYTES };
            if let Some(mut scanner) = Scanner::open(self.files, file).await?
                && let Some((offset, _)) = scanner.next_head(from).await?
            {
                return Ok(Some(Position { file, offset }));
            }
        }
        Ok(None)
    }

    /// A writer at the end of the log; or, after a loss, in a new segment beyond all the old ones.
    async fn writer(&mut self, options: &Options) -> Result<Writer> {
        let (files, bytes) = (self.files.clone(), options.segment_bytes);
        let mut active = self.reopen(self.at.position.file).await?;
        if let Some(lost) = self.damage.iter().find(|damage| damage.items.is_none()) {
            if !options.salvage || (options.read_only && active.is_none()) {
                return Err(Error::Corrupt(lost.clone()));
            }
            if !options.read_only {
                let file = self.at.position.file.max(self.vouched.file);
                let file = self.later.last().map_or(file, |last| file.max(*last)).next();
                for &id in &self.later {
                    self.segments.entry(id).or_insert_with(|| Segment::new(id, bytes));
                }
                active = Some(Open::create(files.clone(), file, bytes, None).await?);
                self.at.position = Position { file, offset: BLOCK_BYTES };
            }
        }
        let lost = || Error::Corrupt(files.damage(self.at.position.file, 0, None));
        let mut active = active.ok_or_else(lost)?;
        let id = active.segment.id;
        active.segment = self.segments.entry(id).or_insert(active.segment).clone();
        let mut writer = Writer::new(files, bytes, active, self.at);
        writer.spare = self.reopen(id.next()).await?.filter(|spare| spare.bytes == bytes);
        writer.unapplied = std::mem::take(&mut self.unapplied);
        (writer.ballot, writer.written_bytes) = (self.ballot, self.bytes);
        Ok(writer)
    }

    async fn reopen(&self, id: FileId) -> Result<Option<Open>> {
        Ok(Scanner::open(self.files, id).await?.map(|Scanner { file, bytes, .. }| Open {
            segment: Segment::new(id, bytes),
            file,
            bytes: bytes / BLOCK_BYTES * BLOCK_BYTES,
            written: 0,
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_damage_that_nothing_vouches_for_is_trimmed() {
        assert_eq!(judge(true, false), Verdict::Keep);
        assert_eq!(judge(true, true), Verdict::Keep);
        assert_eq!(judge(false, false), Verdict::TrimTornTail);
        assert_eq!(judge(false, true), Verdict::Corrupt);
    }
}

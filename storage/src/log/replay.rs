//! Reads the commits after a checkpoint, and tells a torn tail from damage.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;

use super::files::{Files, load};
use super::remains::{Remains, Scrap};
use super::scan::{ScannedCommit, Scanner};
use super::segment::Segment;
use super::sizing::Sizing;
use super::writer::{Hold, LogWriter, OpenSegment, Unapplied, place};
use crate::disk::BLOCK_BYTES;
use crate::format::checkpoint::{Checkpoint, CommitLink};
use crate::format::commit::{Head, LogPoint, SegmentHead};
use crate::ids::FileId;
use crate::{Damage, Entry, Error, HardState, OnDamage, Options, Result, Run};

/// What to do about the bytes at one position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Recovery {
    Keep,
    /// The log ends here.
    End,
    /// It may be a write that never finished, or one that was acknowledged.
    Doubtful,
    Corrupt,
}

fn classify(intact: bool, confirmed: bool, begun: bool) -> Recovery {
    match (intact, confirmed, begun) {
        (true, ..) => Recovery::Keep,
        (false, true, _) => Recovery::Corrupt,
        (false, false, true) => Recovery::Doubtful,
        (false, false, false) => Recovery::End,
    }
}

pub(crate) struct Replay<'a> {
    files: &'a Rc<Files>,
    options: Options,
    /// The segments on disk from the one where replay starts.
    later: BTreeSet<FileId>,
    pub segments: BTreeMap<FileId, Rc<Segment>>,
    applied: u64,
    at: CommitLink,
    /// False after a lost commit, whose CRC the next one cannot be checked against.
    chained: bool,
    /// Everything before this was once durable.
    confirmed: LogPoint,
    /// The last commit of which there is any sign.
    last_begun: Option<LogPoint>,
    searched: bool,
    pub hard_state: HardState,
    unapplied: VecDeque<Unapplied>,
    pub damage: Vec<Damage>,
    bytes: u64,
    remains: Remains,
    /// The commit of each entry, with its term and index. A hole counts as the entry that ends it.
    entry_commits: Vec<(CommitLink, (u64, u64))>,
    /// Where the hole starts that no entry has followed yet.
    hole: Option<CommitLink>,
    /// Where the first hole starts, and the commit index before it.
    first_hole: Option<(CommitLink, u64)>,
}

impl<'a> Replay<'a> {
    pub fn new(
        files: &'a Rc<Files>,
        checkpoint: &Checkpoint,
        ids: &BTreeSet<FileId>,
        segments: BTreeMap<FileId, Rc<Segment>>,
        options: Options,
    ) -> Self {
        let start = checkpoint.replay.position.file;
        let base = Run { terms: checkpoint.terms.clone(), last: checkpoint.applied };
        Self {
            files,
            options,
            later: ids.range(start..FileId::FIRST_PACK).copied().collect(),
            segments,
            applied: checkpoint.applied,
            at: checkpoint.replay,
            chained: true,
            confirmed: checkpoint.durable,
            last_begun: None,
            searched: false,
            hard_state: checkpoint.hard_state,
            unapplied: VecDeque::new(),
            damage: Vec::new(),
            bytes: 0,
            remains: Remains { base, ..Remains::default() },
            entry_commits: Vec::new(),
            hole: None,
            first_hole: None,
        }
    }

    /// Makes what a killed process wrote final, since replay is about to treat it as durable.
    async fn finalize_writes(&self) -> Result<()> {
        for &id in &self.later {
            if let Some(Scanner { file, bytes: 1.., .. }) = self.files.scanner(id).await? {
                // Allocating waits for direct writes that are still in flight.
                file.clone().allocate(1).await?;
                file.sync().await?;
            }
        }
        self.files.disk.sync().await
    }

    pub async fn run(&mut self) -> Result<()> {
        if !self.options.read_only {
            self.finalize_writes().await?;
        }
        let mut scanner = self.files.scanner(self.at.position.file).await?;
        loop {
            let position = self.at.position;
            let scanned = self.commit_at(&mut scanner, position.offset).await?;
            let intact = scanned.as_ref().is_some_and(ScannedCommit::is_intact);
            if scanned.is_none() && self.chained {
                let mut next = self.files.scanner(position.file.next()).await?;
                let start = LogPoint { file: position.file.next(), offset: BLOCK_BYTES };
                // A commit that does not fit in one segment starts the next.
                if !self.is_begun(&mut scanner, position).await?
                    && self.is_begun(&mut next, start).await?
                {
                    (self.at.position, scanner) = (start, next);
                    continue;
                }
            }
            if !intact {
                self.find_confirmations(scanner.as_ref(), scanned.as_ref()).await?;
                if scanned.is_some() || self.is_begun(&mut scanner, position).await? {
                    self.last_begun = self.last_begun.max(Some(position));
                }
            }
            let begun = self.last_begun >= Some(position);
            match (classify(intact, self.confirmed > position, begun), scanned, &mut scanner) {
                (Recovery::End, ..) => return Ok(()),
                (Recovery::Doubtful, ..) if !self.options.on_damage.keeps() => {
                    let (file, offset) =
                        (self.files.disk.path(&position.file.name()), position.offset);
                    tracing::warn!(file, offset, "the last write is torn or damaged; dropping it");
                    return Ok(());
                }
                (_, Some(scanned), Some(scanner)) if scanned.entries.is_some() => {
                    self.keep(scanned, scanner.bytes);
                }
                (_, scanned, here) => {
                    let crc = scanned.as_ref().map(|scanned| scanned.head.crc);
                    let end = self.scavenge(here.as_mut(), scanned).await?;
                    if let Some(previous) = crc {
                        let position = LogPoint { offset: end, ..position };
                        (self.at, self.chained) = (CommitLink { position, previous }, true);
                        continue;
                    }
                    let Some(next) = self.next_commit(end).await? else { return Ok(()) };
                    (self.at.position, self.chained) = (next, false);
                    scanner = self.files.scanner(next.file).await?;
                }
            }
        }
    }

    async fn commit_at(
        &self,
        scanner: &mut Option<Scanner>,
        offset: u64,
    ) -> Result<Option<ScannedCommit>> {
        let Some(scanner) = scanner else { return Ok(None) };
        let scanned = scanner.commit_at(offset).await?;
        Ok(scanned.filter(|scanned| !self.chained || scanned.head.previous == self.at.previous))
    }

    /// Whether there is any sign that the next commit was written here.
    async fn is_begun(&self, scanner: &mut Option<Scanner>, at: LogPoint) -> Result<bool> {
        let Some(scanner) = scanner else { return Ok(false) };
        if let Some(head) = scanner.head_at(at.offset).await? {
            return Ok(head.previous == self.at.previous);
        }
        // The old commits of a recycled file name earlier files than this.
        let since = LogPoint { file: FileId(at.file.0 - 1), offset: BLOCK_BYTES };
        if Head::resembles(scanner.block_at(at.offset).await?, self.at.previous, since..=at) {
            return Ok(true);
        }
        let (scraps, _) = scanner.scavenge(at.offset, None).await?;
        Ok(scraps.iter().any(|scrap| matches!(scrap, Scrap::Entry(..))))
    }

    fn keep(&mut self, scanned: ScannedCommit, file_bytes: u64) {
        let LogPoint { file, offset } = self.at.position;
        self.bytes += scanned.disk_bytes();
        let position = LogPoint { file, offset: offset + scanned.disk_bytes() };
        let damage =
            scanned.damaged.iter().map(|(at, lost)| self.files.damage(file, *at, Some(*lost)));
        self.damage.extend(damage);
        scanned.entries.into_iter().flatten().for_each(|entry| self.add(entry, file_bytes));
        self.set_hard_state(scanned.head.hard_state);
        (self.at, self.chained) = (CommitLink { position, previous: scanned.head.crc }, true);
    }

    /// Recovers what it can from a damaged commit, and returns where the next one may start.
    async fn scavenge(
        &mut self,
        here: Option<&mut Scanner>,
        scanned: Option<ScannedCommit>,
    ) -> Result<u64> {
        let LogPoint { file, offset } = self.at.position;
        self.damage.push(self.files.damage(file, offset, None));
        self.first_hole.get_or_insert((self.at, self.hard_state.commit));
        let (entries, end, file_bytes, has_all) = match here {
            Some(here) => {
                let (entries, end) = here.scavenge(offset, scanned.as_ref()).await?;
                let has_all = scanned.is_none() && here.lacks_only_head(offset, &entries).await?;
                (entries, end, here.bytes, has_all)
            }
            None => (vec![Scrap::Gap], offset + BLOCK_BYTES, 0, false),
        };
        for entry in entries {
            match entry {
                Scrap::Entry(offset, entry) => self.add((offset, entry), file_bytes),
                // The entries on either side still fit together, which no other copy may show.
                _ if has_all => _ = self.hole.get_or_insert(self.at),
                lost => self.add_hole(lost),
            }
        }
        match scanned {
            Some(scanned) => self.set_hard_state(scanned.head.hard_state),
            None => self.remains.hard_state_lost = true,
        }
        Ok(end)
    }

    fn add_hole(&mut self, lost: Scrap) {
        self.hole.get_or_insert(self.at);
        self.remains.scraps.push(lost);
    }

    fn set_hard_state(&mut self, hard_state: HardState) {
        // A commit that outlived a torn one can be older than those before it.
        if hard_state.term >= self.hard_state.term || self.first_hole.is_none() {
            (self.hard_state, self.remains.hard_state_lost) = (hard_state, false);
        }
    }

    fn add(&mut self, (offset, entry): (u64, Entry), file_bytes: u64) {
        let (commit, file) = (self.at, self.at.position.file);
        let hole = self.hole.take();
        self.entry_commits.extend(hole.map(|hole| (hole, (entry.term, entry.index - 1))));
        self.entry_commits.push((commit, (entry.term, entry.index)));
        let segment = self.segments.entry(file).or_insert_with(|| Segment::new(file, file_bytes));
        self.remains.scraps.push(Scrap::Entry(offset, entry.clone()));
        if entry.index > self.applied {
            let segment = segment.clone();
            place(&mut self.unapplied, Unapplied { entry, segment, offset, commit });
        } else {
            self.unapplied.clear();
        }
    }

    /// Gathers the evidence that the log once reached past the current position.
    async fn find_confirmations(
        &mut self,
        here: Option<&Scanner>,
        scanned: Option<&ScannedCommit>,
    ) -> Result<()> {
        let LogPoint { file, offset } = self.at.position;
        let needed = offset + scanned.map_or(BLOCK_BYTES, ScannedCommit::disk_bytes);
        let cut_off = self.is_cut_off(file, here, needed).await?;
        // The log may have gone on in a next segment that is gone or cut off. It did if that one
        // has a successor, since a segment is in use before its successor is made.
        let next = self.files.scanner(file.next()).await?;
        let next_is_lost = self.is_cut_off(file.next(), next.as_ref(), u64::MAX).await?;
        if cut_off || (next_is_lost && self.later.last() > Some(&file.next())) {
            self.confirmed = self.confirmed.max(LogPoint { file, offset: offset + 1 });
        } else if next_is_lost && next.is_some() {
            self.last_begun = self.last_begun.max(Some(self.at.position));
        }
        if !std::mem::replace(&mut self.searched, true) {
            for &id in self.later.range(file..) {
                let Some(mut scanner) = self.files.scanner(id).await? else { continue };
                let mut from = if id == file { offset } else { BLOCK_BYTES };
                while let Some((at, head)) = scanner.next_head(from).await? {
                    self.confirmed = self.confirmed.max(head.durable);
                    self.last_begun = self.last_begun.max(Some(LogPoint { file: id, offset: at }));
                    from = at + BLOCK_BYTES;
                }
            }
        }
        Ok(())
    }

    /// Whether a segment is missing, or lacks some of its first `needed` bytes. A segment has its
    /// full size before it is named, so no crash leaves it so.
    async fn is_cut_off(&self, id: FileId, file: Option<&Scanner>, needed: u64) -> Result<bool> {
        let Some(file) = file else { return Ok(true) };
        let head = load::<SegmentHead>(&*self.files.disk, &id.name()).await?;
        Ok(file.bytes < needed.min(head.map_or(BLOCK_BYTES, |head| head.bytes)))
    }

    /// The next intact head, from `offset` in the current segment.
    async fn next_commit(&self, offset: u64) -> Result<Option<LogPoint>> {
        let current = self.at.position.file;
        for &file in self.later.range(current..) {
            let from = if file == current { offset } else { BLOCK_BYTES };
            if let Some(mut scanner) = self.files.scanner(file).await?
                && let Some((offset, _)) = scanner.next_head(from).await?
            {
                return Ok(Some(LogPoint { file, offset }));
            }
        }
        Ok(None)
    }

    /// A writer at the end of the log; or, after damage that matters, in a segment beyond it.
    pub async fn finish(&mut self) -> Result<(LogWriter, Option<Remains>)> {
        let Options { on_damage, segment_bytes, read_only, .. } = self.options;
        if on_damage == OnDamage::Distrust {
            self.add_hole(Scrap::Gap);
            self.remains.hard_state_lost = true;
        }
        let follow = |(index, placed): (u64, &Unapplied)| placed.entry.index == index;
        let complete = self.hole.is_none() && (self.applied + 1..).zip(&self.unapplied).all(follow);
        let lost = self.damage.iter().find(|damage| damage.items.is_none()).cloned();
        if let Some(lost) = lost.clone().filter(|_| on_damage == OnDamage::Refuse && !complete) {
            return Err(Error::Corrupt(lost));
        }
        let is_sound = |placed: &Unapplied| self.damage.is_empty() || placed.entry.is_intact();
        let in_doubt = lost.is_some() || !complete || !self.unapplied.iter().all(is_sound);
        let held = (on_damage.keeps() && in_doubt).then(|| self.hold());
        let active = match (lost.is_some() || held.is_some()) && !read_only {
            true => Some(self.start_beyond().await?),
            false => self.reopen(self.at.position.file).await?,
        };
        let missing = || lost.unwrap_or_else(|| self.files.damage(self.at.position.file, 0, None));
        let mut active = active.ok_or_else(|| Error::Corrupt(missing()))?;
        let id = active.segment.id;
        active.segment = self.segments.entry(id).or_insert(active.segment).clone();
        let sizing = Sizing::new(segment_bytes, active.bytes);
        let mut writer = LogWriter::new(self.files.clone(), sizing, active, self.at);
        writer.spare = self.whole_spare(id.next()).await?;
        writer.unapplied = std::mem::take(&mut self.unapplied);
        (writer.hard_state, writer.written_bytes) = (self.hard_state, self.bytes);
        let (hold, remains) = held.unzip();
        writer.hold = hold;
        Ok((writer, remains))
    }

    /// Leaves only the entries that can be applied as they are, and returns the rest.
    fn hold(&mut self) -> (Hold, Remains) {
        let (hole, committed) = self.first_hole.unwrap_or((self.at, self.hard_state.commit));
        let is_sound = |(index, Unapplied { entry, commit, .. }): &(u64, &Unapplied)| {
            entry.index == *index && commit.position < hole.position && entry.is_intact()
        };
        let sound = (self.applied + 1..=committed).zip(&self.unapplied).take_while(is_sound);
        self.unapplied.truncate(sound.count());
        let applied = self.applied + self.unapplied.len() as u64;
        let mut remains = std::mem::take(&mut self.remains);
        let confirmed =
            self.entry_commits.iter().filter(|(link, _)| link.position < self.confirmed);
        remains.written = confirmed.map(|(_, mark)| *mark).max().unwrap_or_default();
        // Entries that later ones seem to supersede may be the only intact copies.
        let after = self.unapplied.back().map(|last| last.commit.position);
        let kept = self.entry_commits.iter().filter(|(_, (_, index))| *index > applied);
        let starts = kept.map(|(link, _)| *link).filter(|link| Some(link.position) >= after);
        let replay = starts.chain([hole]).min_by_key(|link| link.position).unwrap_or(hole);
        (Hold { replay, confirmed: self.confirmed }, remains)
    }

    /// Moves to an empty segment after all that show any use, so that nothing is written over.
    async fn start_beyond(&mut self) -> Result<OpenSegment> {
        let bytes = Sizing::new(self.options.segment_bytes, 0).next_bytes();
        let used =
            self.at.position.max(self.confirmed).max(self.last_begun.unwrap_or(self.confirmed));
        let last = self.later.last().map_or(used.file, |last| used.file.max(*last));
        let spare = if last > used.file { self.whole_spare(last).await? } else { None };
        let active = match spare {
            Some(spare) => spare,
            None => OpenSegment::create(self.files.clone(), last.next(), bytes, None).await?,
        };
        for &id in &self.later {
            let found = self.reopen(id).await?.map_or(Segment::new(id, 0), |open| open.segment);
            self.segments.entry(id).or_insert(found);
        }
        self.at.position = LogPoint { file: active.segment.id, offset: BLOCK_BYTES };
        Ok(active)
    }

    /// An unused segment, unless it was cut short or made for a larger disk.
    async fn whole_spare(&self, id: FileId) -> Result<Option<OpenSegment>> {
        let head = load::<SegmentHead>(&*self.files.disk, &id.name()).await?;
        let bytes =
            head.map(|head| head.bytes).filter(|bytes| *bytes <= self.options.segment_bytes);
        Ok(self.reopen(id).await?.filter(|spare| Some(spare.bytes) == bytes))
    }

    async fn reopen(&self, id: FileId) -> Result<Option<OpenSegment>> {
        Ok(self.files.scanner(id).await?.map(|Scanner { file, bytes, .. }| OpenSegment {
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
    fn the_log_ends_only_where_nothing_was_begun_or_confirmed() {
        assert_eq!(classify(true, false, true), Recovery::Keep);
        assert_eq!(classify(false, true, false), Recovery::Corrupt);
        assert_eq!(classify(false, false, true), Recovery::Doubtful);
        assert_eq!(classify(false, false, false), Recovery::End);
    }
}

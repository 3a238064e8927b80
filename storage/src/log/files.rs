//! Opens a log's files, and reads and writes their indexes.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use super::scan::{self, Scanner};
use super::segment::{FirstSeen, Segment};
use crate::disk::{Disk, File, padded, read_range, write_all};
use crate::format::Enveloped;
use crate::format::commit::Place;
use crate::format::index::{self, Extent, Extents, IndexHead, Row};
use crate::ids::FileId;
use crate::record::StreamId;
use crate::{Damage, Error, Result};

/// An index file whose directory has been read.
struct OpenIndex {
    file: Rc<dyn File>,
    rows: Vec<Row>,
    rows_at: u64,
}

/// The most recently used values, newest first, and how many of them are kept.
struct Recent<T>(RefCell<VecDeque<(FileId, T)>>, usize);

impl<T: Clone> Recent<T> {
    fn take(&self, id: FileId) -> Option<T> {
        let mut values = self.0.borrow_mut();
        let at = values.iter().position(|(cached, _)| *cached == id)?;
        values.remove(at).map(|(_, value)| value)
    }

    fn get(&self, id: FileId) -> Option<T> {
        self.take(id).map(|value| self.put(id, value))
    }

    fn put(&self, id: FileId, value: T) -> T {
        self.take(id);
        let mut values = self.0.borrow_mut();
        values.truncate(self.1 - 1);
        values.push_front((id, value.clone()));
        value
    }
}

pub(crate) struct Files {
    pub disk: Rc<dyn Disk>,
    pub salt: u64,
    /// Held during the read of a large batch, which takes twice its size in memory.
    pub large_read: futures_util::lock::Mutex<()>,
    open: Recent<Rc<dyn File>>,
    indexes: Recent<Rc<OpenIndex>>,
}

impl Files {
    pub fn new(disk: Rc<dyn Disk>, salt: u64, open_files: usize) -> Self {
        let kept = (open_files / 2).max(1);
        let (open, indexes) = (Recent(RefCell::default(), kept), Recent(RefCell::default(), kept));
        Self { disk, salt, large_read: Default::default(), open, indexes }
    }

    pub fn place(&self, file: FileId, offset: u64) -> Place {
        Place { salt: self.salt, file, offset }
    }

    pub fn damage(&self, file: FileId, offset: u64, items: Option<crate::Range>) -> Damage {
        Damage { path: self.disk.path(&file.name()), offset, items }
    }

    /// `None` if the file is missing.
    pub async fn open(&self, id: FileId) -> Result<Option<Rc<dyn File>>> {
        if let Some(file) = self.open.get(id) {
            return Ok(Some(file));
        }
        Ok(if_present(self.named(&id.name(), false).await)?.map(|file| self.open.put(id, file)))
    }

    /// `None` if the file is missing.
    pub async fn scanner(&self, id: FileId) -> Result<Option<Scanner>> {
        let Some(file) = self.open(id).await? else { return Ok(None) };
        Scanner::new(file, self.place(id, 0)).await.map(Some)
    }

    /// Opens a file. If descriptors have run out, those that are only kept for speed make way.
    pub async fn named(&self, name: &str, create: bool) -> Result<Rc<dyn File>> {
        let opened = self.disk.open(name, create).await;
        if opened.as_ref().is_err_and(Error::is_transient) {
            self.open.0.take();
            self.indexes.0.take();
        }
        opened
    }

    pub fn close(&self, id: FileId) {
        self.open.take(id);
        self.indexes.take(id);
    }

    /// The rows of a file's index, which is rebuilt in memory if it is damaged or out of date.
    pub async fn rows(&self, segment: &Segment) -> Result<Vec<Row>> {
        if segment.extents.borrow().is_none() {
            match self.open_index(segment).await? {
                Some(index) => return Ok(index.rows.clone()),
                None => self.rebuild(segment).await?,
            }
        }
        Ok(segment.extents.borrow().as_ref().map(|all| index::rows(all).0).unwrap_or_default())
    }

    /// Brings a file's whole index into memory, so that it can grow.
    pub async fn reopen_index(&self, segment: &Segment) -> Result<()> {
        let Some(index) = self.open_index(segment).await? else {
            return self.rebuild(segment).await;
        };
        let length = index.rows.iter().map(|row| u64::from(row.length)).sum();
        let bytes = read_range(&index.file, index.rows_at, length).await?;
        let mut extents = Extents::new();
        for row in &index.rows {
            let stored = bytes.get(row.at as usize..row.at as usize + row.length as usize);
            match stored.and_then(|stored| row.decode(stored)) {
                Some(found) => extents.entry(row.range.stream).or_default().extend(found),
                None => {
                    segment.index_damaged.set(true);
                    return self.rebuild(segment).await;
                }
            }
        }
        segment.extents.replace(Some(extents));
        self.indexes.take(segment.id);
        Ok(())
    }

    /// Some of a stream's extents in a file, from the one that holds `from` or follows it.
    pub async fn extents(
        &self,
        file: &Segment,
        stream: StreamId,
        from: u64,
    ) -> Result<Vec<Extent>> {
        let onwards = |extents: &[Extent]| {
            let rest = &extents[extents.partition_point(|extent| extent.last() < from)..];
            rest[..rest.len().min(256)].to_vec()
        };
        if file.extents.borrow().is_none() {
            match self.read_row(file, stream, from).await? {
                Some(extents) => return Ok(onwards(&extents)),
                None => self.rebuild(file).await?,
            }
        }
        let all = file.extents.borrow();
        Ok(all.as_ref().and_then(|all| all.get(&stream)).map_or(Vec::new(), |found| onwards(found)))
    }

    async fn read_row(
        &self,
        segment: &Segment,
        stream: StreamId,
        from: u64,
    ) -> Result<Option<Vec<Extent>>> {
        let Some(index) = self.open_index(segment).await? else { return Ok(None) };
        let at =
            index.rows.partition_point(|row| (row.range.stream, row.range.last) < (stream, from));
        let Some(row) = index.rows.get(at).filter(|row| row.range.stream == stream) else {
            return Ok(Some(Vec::new()));
        };
        let offset = index.rows_at + u64::from(row.at);
        Ok(row.decode(&read_range(&index.file, offset, row.length.into()).await?))
    }

    async fn open_index(&self, segment: &Segment) -> Result<Option<Rc<OpenIndex>>> {
        if let Some(index) = self.indexes.get(segment.id) {
            return Ok(Some(index));
        }
        segment.index_damaged.set(segment.listing.get().end != 0);
        let name = segment.id.index_name();
        let Some(file) = if_present(self.named(&name, false).await)? else { return Ok(None) };
        let Some((found, rows_at)) = IndexHead::load(&file, self.disk.path(&name)).await? else {
            return Ok(None);
        };
        segment.index_damaged.set(false);
        let entries = segment.listing.get().entries;
        if (found.salt, found.file, found.entries) != (self.salt, segment.id, entries) {
            return Ok(None);
        }
        let rows_bytes: u64 = found.rows.iter().map(|row| u64::from(row.length)).sum();
        segment.index_bytes.set(padded(rows_at + rows_bytes));
        let index = Rc::new(OpenIndex { file, rows: found.rows, rows_at });
        Ok(Some(self.indexes.put(segment.id, index)))
    }

    async fn rebuild(&self, segment: &Segment) -> Result<()> {
        let listing = segment.listing.get();
        let (extents, complete) = scan::extents(self.scanner(listing.id).await?, listing).await?;
        segment.incomplete.set(!complete);
        if listing.end != 0 {
            let file = self.disk.path(&segment.id.index_name());
            tracing::info!(file, "rebuilt an index that was missing, damaged or out of date");
            // A partial index must not be saved: it would hide a file that is restored later.
            segment.unwritten.set(segment.unwritten.get() + usize::from(complete));
        }
        segment.extents.replace(Some(extents));
        self.indexes.take(segment.id);
        Ok(())
    }

    /// Encodes an index as it is now, and returns the work of writing it.
    pub fn save_index(
        self: &Rc<Self>,
        segment: &Rc<Segment>,
    ) -> impl Future<Output = Result<()>> + use<> {
        let (rows, rest) = segment.extents.borrow().as_ref().map(index::rows).unwrap_or_default();
        let entries = segment.listing.get().entries;
        let mut bytes = IndexHead { salt: self.salt, file: segment.id, entries, rows }.seal();
        bytes.extend_from_slice(&rest);
        let (files, segment, saved) = (self.clone(), segment.clone(), segment.unwritten.get());
        async move {
            let file = files.named(&segment.id.index_name(), true).await?;
            write_all(&file, &bytes).await?;
            files.indexes.take(segment.id);
            segment.index_bytes.set(padded(bytes.len() as u64));
            segment.unwritten.set(segment.unwritten.get() - saved);
            Ok(())
        }
    }

    /// Remembers the inode and size of these files.
    pub async fn look_at(&self, files: &[Rc<Segment>]) -> Result<()> {
        let stats = self.disk.stat(files.iter().map(|file| file.id.name()).collect()).await?;
        for (file, stat) in files.iter().zip(stats) {
            file.seen.set(stat.map_or(FirstSeen::Missing, FirstSeen::As));
        }
        Ok(())
    }

    pub async fn remove(&self, name: &str) -> Result<()> {
        if_present(self.disk.remove(name).await).map(drop)
    }
}

pub(crate) fn if_present<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::Io { source, .. }) if source.kind() == std::io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

pub(crate) async fn load<T: Enveloped>(disk: &dyn Disk, name: &str) -> Result<Option<T>> {
    let Some(file) = if_present(disk.open(name, false).await)? else { return Ok(None) };
    Ok(T::load(&file, disk.path(name)).await?.map(|(body, _)| body))
}

//! The files that hold batches, and their indexes.
//!
//! A segment is a piece of the log. A pack has the same format, and holds batches that were moved
//! out of segments or fetched from a peer.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use crate::disk::{Stat, padded};
use crate::format::checkpoint::ListedFile;
use crate::format::commit::{ENTRY_HEAD_BYTES, Entry, stored_bytes};
use crate::format::index::{Extent, Extents};
use crate::ids::FileId;
use crate::record::{StreamId, batch_places};

/// The entries themselves are indexed as this stream, by their index.
pub(crate) const ENTRIES: StreamId = StreamId(0);

#[derive(Default)]
pub(crate) struct Segment {
    pub id: FileId,
    pub listing: Cell<ListedFile>,
    pub index_bytes: Cell<u64>,
    /// The index, for as long as it can grow or is not on disk.
    pub extents: RefCell<Option<Extents>>,
    /// How many extents the index file lacks.
    pub unwritten: Cell<usize>,
    /// Whether its index file was found damaged or missing, rather than just out of date.
    pub index_damaged: Cell<bool>,
    /// Whether it holds, or held, batches that could not be indexed.
    pub incomplete: Cell<bool>,
    pub seen: Cell<FirstSeen>,
}

/// What a file was when the log first looked.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum FirstSeen {
    #[default]
    NotYet,
    /// It was gone before the log was opened, which is damage like any other.
    Missing,
    As(Stat),
}

impl Segment {
    pub fn new(id: FileId, bytes: u64) -> Rc<Self> {
        let segment = Self::listed(ListedFile { id, bytes, end: 0, entries: None });
        segment.extents.replace(Some(Extents::new()));
        segment
    }

    pub fn listed(listing: ListedFile) -> Rc<Self> {
        Rc::new(Self { id: listing.id, listing: Cell::new(listing), ..Self::default() })
    }

    pub fn disk_bytes(&self) -> u64 {
        self.listing.get().bytes + self.index_bytes.get()
    }

    /// Indexes the entry at `offset`, and tells `added` of each extent.
    pub fn index(&self, entry: &Entry, offset: u64, mut added: impl FnMut(StreamId, &Extent)) {
        let mut listing = self.listing.get();
        listing.end = offset + stored_bytes(entry) as u64;
        listing.bytes = listing.bytes.max(padded(listing.end));
        if !self.id.is_pack() {
            let first = listing.entries.map_or(entry.index, |(first, _)| first);
            listing.entries = Some((first, entry.index));
        }
        self.listing.set(listing);
        let mut extents = self.extents.borrow_mut();
        let extents = extents.as_mut().expect("a file that grows has its index in memory");
        for (stream, extent) in extents_of(self.id, entry, offset) {
            extents.entry(stream).or_default().push(extent);
            self.unwritten.set(self.unwritten.get() + 1);
            added(stream, &extent);
        }
    }
}

pub(crate) fn extents_of(
    file: FileId,
    entry: &Entry,
    offset: u64,
) -> impl Iterator<Item = (StreamId, Extent)> {
    let offset = u32::try_from(offset).expect("a segment is under 4 GiB");
    let bytes = stored_bytes(entry) as u32;
    let whole = Extent { first: entry.index, count: 1, offset, bytes, appended_us: 0 };
    let parts = batch_places(&entry.payload).map(move |(header, place)| {
        let extent = Extent {
            first: header.first,
            count: header.count,
            offset: offset + (ENTRY_HEAD_BYTES + place.start) as u32,
            bytes: (place.end - place.start) as u32,
            appended_us: header.appended_us,
        };
        (header.stream, extent)
    });
    (!file.is_pack()).then_some((ENTRIES, whole)).into_iter().chain(parts)
}

//! A directory in memory that fails as real ones do, by a seed.
//!
//! An operation that is not finished wakes its task at once, to be polled again.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;

use futures_lite::future::yield_now;

use super::{BLOCK_BYTES, Blocks, Disk, File, Pending, Stat};
use crate::{Error, Result};

/// A power cut keeps or loses each sector of a write independently.
const SECTOR_BYTES: usize = 512;

/// How a [`SimDisk`] misbehaves.
#[derive(Clone, Copy, Debug, smart_default::SmartDefault)]
pub struct Faults {
    /// Each operation takes up to this many polls.
    #[default(2)]
    pub max_polls: u32,
    /// No operation finishes.
    pub stalled: bool,
    /// The next read sets `holds_read`, and waits until that is cleared. All else goes on.
    pub hold_next_read: bool,
    pub holds_read: bool,
    /// The next write stores only some of its sectors, and fails.
    pub fail_next_write: bool,
    /// The size of the file system.
    #[default(1 << 40)]
    pub capacity_bytes: u64,
}

/// A simulated directory. Clones share it.
#[derive(Clone)]
pub struct SimDisk(Rc<RefCell<SimState>>);

type FileBytes = Rc<RefCell<Vec<u8>>>;

struct SimState {
    rng: fastrand::Rng,
    faults: Faults,
    names: BTreeMap<String, FileBytes>,
    /// What `names` was at the last sync, and after each change since.
    history: Vec<BTreeMap<String, FileBytes>>,
    writes: BTreeMap<u64, SimWrite>,
    next_write: u64,
}

struct SimWrite {
    contents: FileBytes,
    offset: usize,
    bytes: Vec<u8>,
}

impl SimWrite {
    fn land(&self, mut keeps_sector: impl FnMut() -> bool) {
        let mut contents = self.contents.borrow_mut();
        let length = contents.len().max(self.offset + self.bytes.len());
        contents.resize(length, 0);
        let sectors = contents[self.offset..].chunks_mut(SECTOR_BYTES);
        for (old, new) in sectors.zip(self.bytes.chunks(SECTOR_BYTES)) {
            if keeps_sector() {
                old.copy_from_slice(new);
            }
        }
    }
}

impl SimState {
    fn free_bytes(&self) -> u64 {
        let used: usize = self.names.values().map(|contents| contents.borrow().len()).sum();
        self.faults.capacity_bytes.saturating_sub(used as u64)
    }

    fn has_room(&self, contents: &FileBytes, length: u64) -> bool {
        length.saturating_sub(contents.borrow().len() as u64) <= self.free_bytes()
    }

    fn rename(&mut self, from: &str, to: Option<&str>) -> io::Result<()> {
        let contents = self.names.remove(from).ok_or(io::ErrorKind::NotFound)?;
        self.names.extend(to.map(|to| (to.to_owned(), contents)));
        self.history.push(self.names.clone());
        Ok(())
    }
}

impl SimDisk {
    pub fn new(seed: u64) -> Self {
        Self(Rc::new(RefCell::new(SimState {
            rng: fastrand::Rng::with_seed(seed),
            faults: Faults::default(),
            names: BTreeMap::new(),
            history: vec![BTreeMap::new()],
            writes: BTreeMap::new(),
            next_write: 0,
        })))
    }

    pub fn set_faults(&self, change: impl FnOnce(&mut Faults)) {
        change(&mut self.0.borrow_mut().faults);
    }

    /// Loses, tears or keeps each unfinished write, and undoes some changes to names that were not
    /// synced. Drop every operation first.
    pub fn power_cut(&self) {
        let state = &mut *self.0.borrow_mut();
        for write in std::mem::take(&mut state.writes).values() {
            match state.rng.u8(..3) {
                0 => {}
                1 => write.land(|| true),
                _ => write.land(|| state.rng.bool()),
            }
        }
        state.names = state.history.swap_remove(state.rng.usize(..state.history.len()));
        state.history = vec![state.names.clone()];
    }

    pub fn names(&self) -> Vec<String> {
        self.0.borrow().names.keys().cloned().collect()
    }

    /// Changes a file behind the log's back.
    pub fn tamper(&self, name: &str, change: impl FnOnce(&mut Vec<u8>)) {
        change(&mut self.0.borrow().names[name].borrow_mut());
    }

    /// Removes a file behind the log's back.
    pub fn lose(&self, name: &str) {
        let state = &mut *self.0.borrow_mut();
        state.names.remove(name);
        state.history.iter_mut().for_each(|names| _ = names.remove(name));
    }

    async fn hold_if_asked(&self) {
        if std::mem::take(&mut self.0.borrow_mut().faults.hold_next_read) {
            self.set_faults(|faults| faults.holds_read = true);
            while self.0.borrow().faults.holds_read {
                yield_now().await;
            }
        }
    }

    fn later<T: 'static>(
        &self,
        operation: &'static str,
        name: &str,
        finish: impl FnOnce(&mut SimState) -> io::Result<T> + 'static,
    ) -> Pending<T> {
        let (disk, path) = (self.clone(), name.to_owned());
        Box::pin(async move {
            let max_polls = disk.0.borrow().faults.max_polls;
            let mut polls = disk.0.borrow_mut().rng.u32(..=max_polls);
            while polls > 0 || disk.0.borrow().faults.stalled {
                polls = polls.saturating_sub(1);
                yield_now().await;
            }
            finish(&mut disk.0.borrow_mut()).map_err(|source| Error::Io { operation, path, source })
        })
    }
}

impl Disk for SimDisk {
    fn path(&self, name: &str) -> String {
        name.to_owned()
    }

    fn list(&self) -> Pending<Vec<String>> {
        self.later("list", "", |state| Ok(state.names.keys().cloned().collect()))
    }

    fn open(&self, name: &str, create: bool) -> Pending<Rc<dyn File>> {
        let (disk, owned) = (self.clone(), name.to_owned());
        self.later("open", name, move |state| {
            if create && !state.names.contains_key(&owned) {
                state.names.insert(owned.clone(), FileBytes::default());
                state.history.push(state.names.clone());
            }
            let contents = state.names.get(&owned).ok_or(io::ErrorKind::NotFound)?.clone();
            Ok(Rc::new(SimFile { disk, name: owned, contents }) as Rc<dyn File>)
        })
    }

    fn rename(&self, from: &str, to: &str) -> Pending<()> {
        let (old, new) = (from.to_owned(), to.to_owned());
        self.later("rename", from, move |state| state.rename(&old, Some(&new)))
    }

    fn remove(&self, name: &str) -> Pending<()> {
        let old = name.to_owned();
        self.later("remove", name, move |state| state.rename(&old, None))
    }

    fn sync(&self) -> Pending<()> {
        self.later("sync", "", |state| {
            state.history = vec![state.names.clone()];
            Ok(())
        })
    }

    fn stat(&self, names: Vec<String>) -> Pending<Vec<Option<Stat>>> {
        self.later("examine", "", move |state| {
            let stat = |contents: &FileBytes| Stat {
                inode: Rc::as_ptr(contents).addr() as u64,
                bytes: contents.borrow().len() as u64,
            };
            Ok(names.iter().map(|name| state.names.get(name).map(stat)).collect())
        })
    }

    fn free_bytes(&self) -> Result<u64> {
        Ok(self.0.borrow().free_bytes())
    }
}

struct SimFile {
    disk: SimDisk,
    name: String,
    contents: FileBytes,
}

impl SimFile {
    fn later<T: 'static>(
        &self,
        operation: &'static str,
        finish: impl FnOnce(&mut SimState, &FileBytes) -> io::Result<T> + 'static,
    ) -> Pending<T> {
        let contents = self.contents.clone();
        self.disk.later(operation, &self.name, move |state| finish(state, &contents))
    }

    async fn land(&self, write: SimWrite) -> Result<()> {
        let end = (write.offset + write.bytes.len()) as u64;
        let number = {
            let state = &mut *self.disk.0.borrow_mut();
            state.next_write += 1;
            state.writes.insert(state.next_write, write);
            state.next_write
        };
        let finish = self.later("write", move |state, contents| {
            let write = state.writes.remove(&number).expect("no write outlives a power cut");
            if !state.has_room(contents, end) {
                return Err(io::ErrorKind::StorageFull.into());
            }
            let fails = std::mem::take(&mut state.faults.fail_next_write);
            write.land(|| !fails || state.rng.bool());
            if fails { Err(io::Error::other("a simulated fault")) } else { Ok(()) }
        });
        finish.await
    }
}

fn assert_aligned(offset: u64, bytes: usize) {
    assert!((offset | bytes as u64).is_multiple_of(BLOCK_BYTES), "{bytes} bytes at {offset}");
}

impl File for SimFile {
    fn size(self: Rc<Self>) -> Pending<u64> {
        self.later("measure", |_, contents| Ok(contents.borrow().len() as u64))
    }

    fn allocate(self: Rc<Self>, bytes: u64) -> Pending<()> {
        self.later("allocate", move |state, contents| {
            if !state.has_room(contents, bytes) {
                return Err(io::ErrorKind::StorageFull.into());
            }
            let length = contents.borrow().len().max(bytes as usize);
            contents.borrow_mut().resize(length, 0);
            Ok(())
        })
    }

    fn truncate(self: Rc<Self>, bytes: u64) -> Pending<()> {
        self.later("truncate", move |_, contents| {
            contents.borrow_mut().truncate(bytes as usize);
            Ok(())
        })
    }

    fn sync(self: Rc<Self>) -> Pending<()> {
        self.later("sync", |_, _| Ok(()))
    }

    fn read(self: Rc<Self>, offset: u64, bytes: usize) -> Pending<Blocks> {
        assert_aligned(offset, bytes);
        let read = self.later("read", move |_, contents| {
            let contents = contents.borrow();
            let rest = contents.get(offset as usize..).unwrap_or_default();
            Ok(Box::new(rest[..rest.len().min(bytes)].to_vec()) as Blocks)
        });
        Box::pin(async move {
            let blocks = read.await;
            self.disk.hold_if_asked().await;
            blocks
        })
    }

    fn write(
        self: Rc<Self>,
        offset: u64,
        length: usize,
        fill: &mut dyn FnMut(&mut [u8]),
    ) -> Pending<()> {
        assert_aligned(offset, length);
        let mut bytes = vec![0xAA; length];
        fill(&mut bytes);
        let write = SimWrite { contents: self.contents.clone(), offset: offset as usize, bytes };
        Box::pin(async move { self.land(write).await })
    }
}

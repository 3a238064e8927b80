//! The one directory that a log lives in, as much of it as the log needs.

#[expect(clippy::disallowed_types, reason = "it times real writes")]
mod direct;
mod shortcut;
mod sim;

use std::ops::Deref;
use std::pin::Pin;
use std::rc::Rc;

pub use direct::DirectDisk;
pub use sim::{Faults, SimDisk};

use crate::Result;

/// The unit of every read and write.
pub const BLOCK_BYTES: u64 = 4096;

/// An operation under way. It starts when it is first polled.
pub type Pending<T> = Pin<Box<dyn Future<Output = Result<T>>>>;

/// What a read returns.
pub type Blocks = Box<dyn Deref<Target = [u8]>>;

/// A directory. Creations, renames and removals are durable only after [`Disk::sync`].
pub trait Disk {
    /// How to name a file to a person.
    fn path(&self, name: &str) -> String;
    fn list(&self) -> Pending<Vec<String>>;
    /// Opens a file, making it first if `create` is set and there is none.
    fn open(&self, name: &str, create: bool) -> Pending<Rc<dyn File>>;
    fn rename(&self, from: &str, to: &str) -> Pending<()>;
    fn remove(&self, name: &str) -> Pending<()>;
    /// Removes a large file that nothing reads any more, without holding up the writes to others.
    fn discard(&self, name: &str) -> Pending<()> {
        self.remove(name)
    }
    /// Makes the names durable.
    fn sync(&self) -> Pending<()>;
    /// What each of these names stands for now, if anything.
    fn stat(&self, names: Vec<String>) -> Pending<Vec<Option<Stat>>>;
    /// The room left on its file system.
    fn free_bytes(&self) -> Result<u64>;
}

/// What a directory says of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stat {
    /// Tells it from another file that takes its name.
    pub inode: u64,
    pub bytes: u64,
}

/// A file. Offsets and lengths are whole blocks.
pub trait File {
    fn size(self: Rc<Self>) -> Pending<u64>;
    /// Reserves room for its first `bytes`, and makes it at least that long.
    fn allocate(self: Rc<Self>, bytes: u64) -> Pending<()>;
    fn truncate(self: Rc<Self>, bytes: u64) -> Pending<()>;
    /// Makes whatever can be read from it durable.
    fn sync(self: Rc<Self>) -> Pending<()>;
    /// Reads up to `bytes`; fewer at the end of the file.
    fn read(self: Rc<Self>, offset: u64, bytes: usize) -> Pending<Blocks>;
    /// Writes durably. `fill` is called at once, and must set every byte.
    fn write(
        self: Rc<Self>,
        offset: u64,
        bytes: usize,
        fill: &mut dyn FnMut(&mut [u8]),
    ) -> Pending<()>;
}

/// Rounds up to whole blocks.
pub(crate) fn padded(bytes: u64) -> u64 {
    bytes.next_multiple_of(BLOCK_BYTES)
}

/// The most that one read or write of a small file asks the kernel for.
const CHUNK_BYTES: usize = 1 << 20;

/// Writes `bytes` at the start of a file, padded with zeros.
pub(crate) async fn write_all(file: &Rc<dyn File>, bytes: &[u8]) -> Result<()> {
    for (number, chunk) in bytes.chunks(CHUNK_BYTES).enumerate() {
        let (offset, length) = ((number * CHUNK_BYTES) as u64, padded(chunk.len() as u64));
        let write = file.clone().write(offset, length as usize, &mut |out| {
            out[..chunk.len()].copy_from_slice(chunk);
            out[chunk.len()..].fill(0);
        });
        write.await?;
    }
    Ok(())
}

/// Reads any range of bytes; fewer at the end of the file.
pub(crate) async fn read_range(file: &Rc<dyn File>, offset: u64, bytes: u64) -> Result<Vec<u8>> {
    let (mut at, end) = (offset - offset % BLOCK_BYTES, offset + bytes);
    let mut out = Vec::new();
    while at < end {
        let wanted = (padded(end - at) as usize).min(CHUNK_BYTES);
        let blocks = file.clone().read(at, wanted).await?;
        let skip = offset.saturating_sub(at) as usize;
        let useful = &blocks[..blocks.len().min((end - at) as usize)];
        out.extend_from_slice(useful.get(skip..).unwrap_or_default());
        if blocks.len() < wanted {
            break;
        }
        at += wanted as u64;
    }
    Ok(out)
}

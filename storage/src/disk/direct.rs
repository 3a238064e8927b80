//! A real directory, through io_uring with `O_DIRECT`.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Instant;

use glommio::GlommioError;
use glommio::io::{Directory, DmaFile, OpenOptions};

use super::shortcut::Shortcut;
use super::{Blocks, Disk, File, Pending, Stat};
use crate::{Error, Result};

/// A file system that is mounted with `discard` can stop the whole disk while it frees this much.
const FREE_STEP_BYTES: u64 = 1 << 20;

/// A directory that exists. It must be used on a glommio executor.
#[derive(Debug)]
pub struct DirectDisk {
    path: PathBuf,
    writable: bool,
    shortcut: Rc<Shortcut>,
}

impl DirectDisk {
    pub fn new(path: PathBuf) -> Self {
        // Glommio cannot open a directory by a relative path.
        let path = std::path::absolute(&path).unwrap_or(path);
        Self { path, writable: true, shortcut: Rc::default() }
    }

    /// The directory at `path`, whose files cannot be changed through this value.
    pub fn read_only(path: PathBuf) -> Self {
        Self { writable: false, ..Self::new(path) }
    }
}

fn failed(operation: &'static str, path: &str, source: io::Error) -> Error {
    Error::Io { operation, path: path.to_owned(), source }
}

/// For an operation that can only miss its file if somebody else has removed that or its directory.
fn needed(operation: &'static str, path: &str, source: io::Error) -> Error {
    match source.kind() {
        io::ErrorKind::NotFound => Error::Changed { path: path.to_owned(), how: "removed" },
        _ => failed(operation, path, source),
    }
}

/// Glommio's own conversion wraps the error, which hides its number.
fn cause(error: GlommioError<()>) -> io::Error {
    match error {
        GlommioError::IoError(source) | GlommioError::EnhancedIoError { source, .. } => source,
        other => other.into(),
    }
}

/// Whatever the steps leave is freed when the file closes. One that has another name stays whole.
fn remove_in_steps(path: &Path) -> io::Result<()> {
    let opened = std::fs::File::options().write(true).open(path);
    std::fs::remove_file(path)?;
    let _ = opened.and_then(|file| {
        let found = file.metadata()?;
        let steps = if found.nlink() == 0 { found.len() / FREE_STEP_BYTES } else { 0 };
        (0..steps).rev().try_for_each(|step| file.set_len(step * FREE_STEP_BYTES))
    });
    Ok(())
}

impl Disk for DirectDisk {
    fn path(&self, name: &str) -> String {
        self.path.join(name).display().to_string()
    }

    fn list(&self) -> Pending<Vec<String>> {
        let names = std::fs::read_dir(&self.path).and_then(|entries| {
            entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
        });
        Box::pin(std::future::ready(names.map_err(|error| failed("list", &self.path(""), error))))
    }

    fn open(&self, name: &str, create: bool) -> Pending<Rc<dyn File>> {
        let (real, path) = (self.path.join(name), self.path(name));
        let (mut options, shortcut) = (OpenOptions::new(), self.shortcut.clone());
        options.read(true).write(self.writable).create(create);
        Box::pin(async move {
            match options.dma_open(real).await {
                Ok(file) => Ok(Rc::new(DirectFile { file, path, shortcut }) as Rc<dyn File>),
                Err(error) if create => Err(needed("open", &path, cause(error))),
                Err(error) => Err(failed("open", &path, cause(error))),
            }
        })
    }

    fn rename(&self, from: &str, to: &str) -> Pending<()> {
        let (path, from, to) = (self.path(from), self.path.join(from), self.path.join(to));
        Box::pin(async move {
            let renamed = glommio::io::rename(from, to).await;
            renamed.map_err(|error| needed("rename", &path, cause(error)))
        })
    }

    fn remove(&self, name: &str) -> Pending<()> {
        let (real, path) = (self.path.join(name), self.path(name));
        Box::pin(async move {
            glommio::io::remove(real).await.map_err(|error| failed("remove", &path, cause(error)))
        })
    }

    fn discard(&self, name: &str) -> Pending<()> {
        let (real, path) = (self.path.join(name), self.path(name));
        Box::pin(async move {
            let removed = glommio::executor().spawn_blocking(move || remove_in_steps(&real)).await;
            removed.map_err(|error| failed("remove", &path, error))
        })
    }

    fn sync(&self) -> Pending<()> {
        let (real, path) = (self.path.clone(), self.path(""));
        Box::pin(async move {
            let opened = Directory::open(real).await;
            let directory = opened.map_err(|error| needed("open", &path, cause(error)))?;
            directory.sync().await.map_err(|error| failed("sync", &path, cause(error)))?;
            directory.close().await.map_err(|error| failed("close", &path, cause(error)))
        })
    }

    fn stat(&self, names: Vec<String>) -> Pending<Vec<Option<Stat>>> {
        let directory = self.path.clone();
        let stat = move |name: String| match directory.join(&name).metadata() {
            Ok(found) => Ok(Some(Stat { inode: found.ino(), bytes: found.len() })),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(failed("examine", &directory.join(name).to_string_lossy(), error)),
        };
        Box::pin(async move {
            glommio::executor().spawn_blocking(|| names.into_iter().map(stat).collect()).await
        })
    }

    fn free_bytes(&self) -> Result<u64> {
        match nix::sys::statvfs::statvfs(&self.path) {
            Ok(stats) => Ok(stats.blocks_available() * stats.fragment_size()),
            Err(error) => Err(needed("measure the free space of", &self.path(""), error.into())),
        }
    }
}

struct DirectFile {
    file: DmaFile,
    path: String,
    shortcut: Rc<Shortcut>,
}

impl Drop for DirectFile {
    fn drop(&mut self) {
        self.shortcut.forget(&self.file);
    }
}

impl DirectFile {
    fn failed(&self, operation: &'static str) -> impl Fn(GlommioError<()>) -> Error {
        move |error| failed(operation, &self.path, cause(error))
    }
}

impl File for DirectFile {
    fn size(self: Rc<Self>) -> Pending<u64> {
        Box::pin(async move { self.file.file_size().await.map_err(self.failed("measure")) })
    }

    fn allocate(self: Rc<Self>, bytes: u64) -> Pending<()> {
        Box::pin(async move {
            let allocated = match self.file.pre_allocate(bytes, false).await {
                Err(error) if error.raw_os_error() == Some(nix::libc::EOPNOTSUPP) => {
                    let size = self.file.file_size().await.map_err(self.failed("measure"))?;
                    self.file.truncate(size.max(bytes)).await
                }
                other => other,
            };
            allocated.map_err(self.failed("allocate"))
        })
    }

    fn truncate(self: Rc<Self>, bytes: u64) -> Pending<()> {
        Box::pin(async move { self.file.truncate(bytes).await.map_err(self.failed("truncate")) })
    }

    fn sync(self: Rc<Self>) -> Pending<()> {
        Box::pin(async move { self.file.fdatasync().await.map_err(self.failed("sync")) })
    }

    fn read(self: Rc<Self>, offset: u64, bytes: usize) -> Pending<Blocks> {
        Box::pin(async move {
            let read = self.file.read_at_aligned(offset, bytes).await;
            Ok(Box::new(read.map_err(self.failed("read"))?) as Blocks)
        })
    }

    fn write(
        self: Rc<Self>,
        offset: u64,
        bytes: usize,
        fill: &mut dyn FnMut(&mut [u8]),
    ) -> Pending<()> {
        let mut buffer = self.file.alloc_dma_buffer(bytes);
        fill(buffer.as_bytes_mut());
        Box::pin(async move {
            let shortcut = self.shortcut.offer(&self.file, bytes).await;
            let (file, started) = (shortcut.as_deref().unwrap_or(&self.file), Instant::now());
            match file.write_at(buffer, offset).await.map_err(self.failed("write"))? {
                written if written == bytes && shortcut.is_some() => {
                    self.shortcut.took(started.elapsed());
                    Ok(())
                }
                written if written == bytes => self.sync().await,
                written => {
                    let text = format!("only {written} of {bytes} bytes were written");
                    let source = io::Error::new(io::ErrorKind::StorageFull, text);
                    Err(failed("write", &self.path, source))
                }
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_is_removed_in_steps_stays_whole_under_its_other_name() {
        let dir = tempfile::tempdir().unwrap();
        let [first, second] = ["first", "second"].map(|name| dir.path().join(name));
        let file = std::fs::File::create(&first).unwrap();
        file.set_len(3 * FREE_STEP_BYTES + 1).unwrap();
        std::fs::hard_link(&first, &second).unwrap();
        remove_in_steps(&first).unwrap();
        assert_eq!(second.metadata().unwrap().len(), 3 * FREE_STEP_BYTES + 1);
        remove_in_steps(&second).unwrap();
        assert_eq!(file.metadata().unwrap().len(), 0);
        assert!(!first.exists() && !second.exists());
    }
}

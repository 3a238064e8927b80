//! The data directory: its lock, its superblock, and a directory for each Raft group.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use mortarmq_storage::disk::DirectDisk;

use super::error::NodeError;
use super::random::random;
use super::superblock::COPIES;
use crate::model::{GroupName, MAX_SHARDS};
use crate::stored::superblock::Superblock;

/// The file that is there while a backup is being restored.
pub(crate) const RESTORING: &str = "restoring";
/// How the name of a directory starts while it is being deleted.
const DISCARDED: &str = "discarded-";

/// Makes a directory and any above it, and syncs their parents so that they survive a crash.
pub(crate) fn create_durably(path: &Path) -> io::Result<()> {
    let new: Vec<_> = path.ancestors().take_while(|path| !path.exists()).collect();
    fs::create_dir_all(path)?;
    new.iter()
        .filter(|new| !new.as_os_str().is_empty())
        .try_for_each(|new| File::open(new.join(".."))?.sync_all())
}

/// A data directory, locked for as long as this lives.
pub struct DataDir {
    pub(super) path: PathBuf,
    lock: File,
}

impl DataDir {
    /// Locks a directory that exists.
    pub fn lock(path: &Path) -> Result<Self, NodeError> {
        let lock = File::open(path).map_err(NodeError::io("open", path))?;
        // A process that was just killed holds its lock for a moment longer.
        for _ in 0..25 {
            match lock.try_lock() {
                Ok(()) => return Ok(Self { path: path.to_owned(), lock }),
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(20)),
                Err(TryLockError::Error(error)) => return Err(NodeError::io("lock", path)(error)),
            }
        }
        Err(NodeError::Host(format!(
            "data_dir {} is locked by another process; stop the node that runs on it, or use \
             another directory",
            path.display()
        )))
    }

    /// The directory of a group's log.
    pub fn group(&self, group: GroupName) -> PathBuf {
        self.path.join(group.to_string())
    }

    /// Makes that directory, if there is none.
    pub(crate) fn disk(&self, group: GroupName) -> Result<Rc<DirectDisk>, NodeError> {
        let path = self.group(group);
        let created = fs::create_dir_all(&path).and_then(|()| self.lock.sync_all());
        created.map_err(NodeError::io("create", &path))?;
        Ok(Rc::new(DirectDisk::new(path)))
    }

    /// Renames a group's directory, to delete it later, and says whether there was one.
    pub(super) fn discard(&self, group: GroupName) -> Result<bool, NodeError> {
        let path = self.group(group);
        let aside = self.path.join(format!("{DISCARDED}{:016x}", random()));
        match fs::rename(&path, aside).and_then(|()| self.lock.sync_all()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
            renamed => renamed.map_err(NodeError::io("remove", &path))?,
        }
        self.sweep();
        Ok(true)
    }

    /// Deletes the discarded directories, on a separate thread. Whatever is left is deleted by the
    /// next sweep.
    pub(super) fn sweep(&self) {
        let entries = fs::read_dir(&self.path).into_iter().flatten().flatten();
        let discarded =
            entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(DISCARDED));
        let paths: Vec<_> = discarded.map(|entry| entry.path()).collect();
        if !paths.is_empty() {
            _ = std::thread::Builder::new()
                .spawn(|| paths.into_iter().for_each(|path| _ = fs::remove_dir_all(path)));
        }
    }

    /// Checks that its path still leads to the directory that is locked.
    pub(super) fn check_in_place(&self) -> Result<(), NodeError> {
        let identity = |found: fs::Metadata| (found.dev(), found.ino());
        let locked = self.lock.metadata().map_err(NodeError::io("examine", &self.path))?;
        match self.path.metadata().map(identity) {
            Ok(found) if found == identity(locked) => Ok(()),
            Ok(_) => Err(self.changed("replaced")),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(self.changed("removed")),
            Err(error) => Err(NodeError::io("examine", &self.path)(error)),
        }
    }

    pub(super) fn changed(&self, how: &'static str) -> NodeError {
        mortarmq_storage::Error::Changed { path: self.path.display().to_string(), how }.into()
    }

    /// Whether a restore has begun here, and not ended.
    pub(crate) fn is_restoring(&self) -> bool {
        self.path.join(RESTORING).exists()
    }

    pub(crate) fn set_restoring(&self, is_restoring: bool) -> Result<(), NodeError> {
        let path = self.path.join(RESTORING);
        let changed = if is_restoring { fs::write(&path, "") } else { fs::remove_file(&path) };
        changed.and_then(|()| self.lock.sync_all()).map_err(NodeError::io("write", &path))
    }

    pub(crate) fn has_logs(&self) -> bool {
        self.group(GroupName::Catalog).exists()
    }

    /// Removes the logs of a node that has never voted.
    pub(crate) fn clear(&self) -> Result<(), NodeError> {
        for path in
            GroupName::all(MAX_SHARDS).map(|group| self.group(group)).filter(|path| path.exists())
        {
            fs::remove_dir_all(&path).map_err(NodeError::io("remove", &path))?;
        }
        Ok(())
    }

    pub(crate) fn set_superblock(&self, superblock: &Superblock) -> Result<(), NodeError> {
        let text = superblock.encode();
        let scratch = self.path.join("node.new");
        for name in COPIES {
            let write = || {
                let mut file = File::create(&scratch)?;
                file.write_all(text.as_bytes())?;
                file.sync_all()?;
                fs::rename(&scratch, self.path.join(name))?;
                self.lock.sync_all()
            };
            write().map_err(NodeError::io("write", &scratch))?;
        }
        Ok(())
    }
}

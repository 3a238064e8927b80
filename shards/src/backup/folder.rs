//! The files of a backup. The manifest is replaced in one step, and only after the parts that it
//! names are durable, so the folder always holds a whole backup or none.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use mortarmq_storage::Range;
use mortarmq_storage::record::{Batch, batches};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

use super::contents::{BackupError, States};
use super::manifest::{Manifest, Part, Stretch};
use crate::model::ShardId;

const MANIFEST: &str = "manifest";
const SCRATCH: &str = "manifest.new";
const PART: &str = ".batches";

/// A backup's folder, locked for as long as this lives.
pub struct Folder {
    path: PathBuf,
    lock: File,
    next_number: AtomicU64,
}

fn failed(operation: &str, path: &Path) -> impl FnOnce(io::Error) -> BackupError {
    move |error| BackupError(format!("cannot {operation} {}: {error}", path.display()))
}

pub fn fault(path: &Path, problem: impl Display) -> BackupError {
    BackupError(format!("{} {problem}", path.display()))
}

fn read_if_there(path: &Path) -> Result<Option<Bytes>, BackupError> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        read => Ok(Some(read.map_err(failed("read", path))?.into())),
    }
}

fn number_of(name: &str) -> Option<u64> {
    name.strip_suffix(PART)?.parse().ok()
}

/// The names in a folder, except `lost+found`.
pub fn names(path: &Path) -> Result<Vec<String>, BackupError> {
    let name =
        |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
    let all: io::Result<Vec<_>> =
        fs::read_dir(path).and_then(|entries| entries.map(name).collect());
    Ok(all.map_err(failed("list", path))?.into_iter().filter(|name| name != "lost+found").collect())
}

impl Folder {
    /// Opens a folder for reading.
    pub fn open(path: &Path) -> Result<Self, BackupError> {
        Self::locked(path, File::try_lock_shared)
    }

    /// Opens a folder for writing, and creates it if it is missing.
    pub fn create(path: &Path) -> Result<Self, BackupError> {
        crate::runtime::create_durably(path).map_err(failed("create", path))?;
        let (folder, names) = (Self::locked(path, File::try_lock)?, names(path)?);
        match names.iter().find(|name| number_of(name).is_none() && *name != SCRATCH) {
            Some(name) if !names.iter().any(|name| name == MANIFEST) => Err(BackupError(format!(
                "{} holds {name}, and no backup; give an empty folder, or one that holds an earlier backup",
                path.display()
            ))),
            _ => Ok(folder),
        }
    }

    fn locked(
        path: &Path,
        lock_it: fn(&File) -> Result<(), TryLockError>,
    ) -> Result<Self, BackupError> {
        let (lock, shown) = (File::open(path).map_err(failed("open", path))?, path.display());
        match lock_it(&lock) {
            Ok(()) => Ok(Self { path: path.to_owned(), lock, next_number: AtomicU64::new(1) }),
            Err(TryLockError::Error(error)) => Err(failed("lock", path)(error)),
            Err(TryLockError::WouldBlock) => {
                Err(BackupError(format!("another command is using {shown}; wait for it")))
            }
        }
    }

    fn part_path(&self, number: u64) -> PathBuf {
        self.path.join(format!("{number:08}{PART}"))
    }

    fn manifest(&self) -> Result<Option<Manifest>, BackupError> {
        let path = self.path.join(MANIFEST);
        let Some(bytes) = read_if_there(&path)? else { return Ok(None) };
        match Manifest::decode(&bytes) {
            Ok(Some(manifest)) => Ok(Some(manifest)),
            Ok(None) => Err(fault(
                &path,
                "is damaged or cut short; use another backup, or make one in an empty folder",
            )),
            Err(version) => Err(fault(
                &path,
                format!("is of a newer release, with format version {version}; use that release"),
            )),
        }
    }

    /// The manifest, once it is known to name a part for every message of its snapshot.
    pub fn whole_manifest(&self) -> Result<Manifest, BackupError> {
        let path = self.path.join(MANIFEST);
        let missing = fault(&path, "is missing, so this is no backup, or one that never finished");
        let manifest = self.manifest()?.ok_or(missing)?;
        let states = States::of(&manifest.snapshot)?;
        for (id, shard) in manifest.snapshot.numbered_shards() {
            let held = held(&manifest.parts, id).map(|stretch| stretch.range);
            let gaps = Range::uncovered(&shard.ranges, held);
            if let Some(gap) = gaps.into_iter().find_map(|gap| states.wanted(id, gap)) {
                let what = states.describe(id, gap);
                return Err(fault(&path, format!("names no file for {what}")));
            }
        }
        Ok(manifest)
    }

    /// The manifest that a new backup starts from. It leaves out the parts whose files are missing
    /// or of the wrong length, and the files that it does not name are removed.
    pub fn resume(&self) -> Result<Manifest, BackupError> {
        let (mut manifest, names) = (self.manifest()?.unwrap_or_default(), names(&self.path)?);
        let listed = manifest.parts.iter().map(|part| part.number);
        let last = names.iter().filter_map(|name| number_of(name)).chain(listed).max();
        self.next_number.store(last.unwrap_or(0) + 1, Relaxed);
        self.remove_others(&manifest.parts)?;
        manifest.parts.retain(|part| {
            self.part_path(part.number).metadata().is_ok_and(|file| file.len() == part.bytes)
        });
        Ok(manifest)
    }

    /// A part's batches, if its file is exactly as it was written.
    pub fn read(&self, part: &Part) -> Result<Vec<Batch>, BackupError> {
        let path = self.part_path(part.number);
        let advice = "delete it and run `backup create` again, or use another backup";
        let unusable = |why: &str| Err(fault(&path, format!("is {why}; {advice}")));
        let Some(bytes) = read_if_there(&path)? else { return unusable("missing") };
        let sound: Vec<_> =
            batches(&bytes).map(|(_, batch)| batch).take_while(Batch::is_intact).collect();
        let mut found = Part { number: part.number, shard: part.shard, ..Part::default() };
        sound.iter().for_each(|batch| record_batch(&mut found, batch));
        let length = bytes.len() as u64;
        if length < part.bytes {
            unusable(&format!("cut short, to {length} of {} bytes", part.bytes))
        } else if length > part.bytes || found != *part {
            unusable(&format!("damaged at or before offset {}", found.bytes))
        } else {
            Ok(sound)
        }
    }

    pub fn begin_part(&self, shard: ShardId) -> Result<PartWriter, BackupError> {
        let number = self.next_number.fetch_add(1, Relaxed);
        let path = self.part_path(number);
        let file = File::create_new(&path).map_err(failed("create", &path))?;
        Ok(PartWriter { path, file, part: Part { number, shard, ..Part::default() } })
    }

    /// Makes this the folder's backup.
    pub fn commit(&self, manifest: &Manifest) -> Result<(), BackupError> {
        let scratch = self.path.join(SCRATCH);
        let write = || {
            let mut file = File::create(&scratch)?;
            file.write_all(&manifest.encode())?;
            file.sync_all()?;
            self.lock.sync_all()?;
            fs::rename(&scratch, self.path.join(MANIFEST))?;
            self.lock.sync_all()
        };
        write().map_err(failed("write", &scratch))?;
        self.remove_others(&manifest.parts)
    }

    fn remove_others(&self, kept: &[Part]) -> Result<(), BackupError> {
        let kept: BTreeSet<_> = kept.iter().map(|part| part.number).collect();
        for name in names(&self.path)? {
            if number_of(&name).is_some_and(|number| !kept.contains(&number)) {
                let path = self.path.join(name);
                fs::remove_file(&path).map_err(failed("remove", &path))?;
            }
        }
        Ok(())
    }
}

/// What these parts have of a shard.
pub fn held(parts: &[Part], shard: ShardId) -> impl Iterator<Item = &Stretch> {
    parts.iter().filter(move |part| part.shard == shard).flat_map(|part| &part.stretches)
}

pub fn stretch_of(batch: &Batch) -> Stretch {
    let last_crc = crc32fast::hash(batch.head());
    Stretch { range: batch.header.range(), last_us: batch.header.appended_us, last_crc }
}

fn record_batch(part: &mut Part, batch: &Batch) {
    let mut new = stretch_of(batch);
    let follows = |old: &mut Stretch| {
        (old.range.stream, old.range.last + 1) == (new.range.stream, new.range.first)
    };
    new.range.first = part.stretches.pop_if(follows).map_or(new.range.first, |old| old.range.first);
    part.stretches.push(new);
    part.bytes += batch.record().len() as u64;
}

pub struct PartWriter {
    path: PathBuf,
    file: File,
    pub part: Part,
}

impl PartWriter {
    /// Appends `records`, which are these batches.
    pub fn append(&mut self, records: &[u8], batches: &[Batch]) -> Result<(), BackupError> {
        batches.iter().for_each(|batch| record_batch(&mut self.part, batch));
        self.file.write_all(records).map_err(failed("write", &self.path))
    }

    pub fn finish(self) -> Result<Part, BackupError> {
        self.file.sync_all().map_err(failed("write", &self.path))?;
        // Nobody reads it soon, so it should not push other files out of memory.
        _ = posix_fadvise(&self.file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED);
        Ok(self.part)
    }
}

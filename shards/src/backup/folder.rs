//! The files of a backup. The manifest is replaced in one step, and only after the parts that it
//! names are durable, so the folder always holds a whole backup or none.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use mortarmq_storage::Range;
use mortarmq_storage::record::{Batch, batches};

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
}

fn failed(operation: &str, path: &Path) -> impl FnOnce(io::Error) -> BackupError {
    move |error| BackupError(format!("cannot {operation} {}: {error}", path.display()))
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
        let lock = File::open(path).map_err(failed("open", path))?;
        match lock_it(&lock) {
            Ok(()) => Ok(Self { path: path.to_owned(), lock }),
            Err(TryLockError::Error(error)) => Err(failed("lock", path)(error)),
            Err(TryLockError::WouldBlock) => Err(BackupError(format!(
                "another command is using {}; wait for it",
                path.display()
            ))),
        }
    }

    fn part_path(&self, number: u64) -> PathBuf {
        self.path.join(format!("{number:08}{PART}"))
    }

    pub fn manifest(&self) -> Result<Option<Manifest>, BackupError> {
        let path = self.path.join(MANIFEST);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            other => other.map_err(failed("read", &path))?,
        };
        let problem = match Manifest::decode(&bytes) {
            Ok(Some(manifest)) => return Ok(Some(manifest)),
            Ok(None) => {
                "is damaged or cut short; use another backup, or make one in an empty folder"
                    .to_owned()
            }
            Err(version) => {
                format!("is of a newer release, with format version {version}; use that release")
            }
        };
        Err(BackupError(format!("{} {problem}", path.display())))
    }

    /// The manifest, once it is known to name a part for every message of its snapshot.
    pub fn whole_manifest(&self) -> Result<Manifest, BackupError> {
        let path = self.path.join(MANIFEST);
        let missing = || {
            BackupError(format!(
                "{} is missing, so this is no backup, or one that never finished",
                path.display()
            ))
        };
        let manifest = self.manifest()?.ok_or_else(missing)?;
        let states = States::of(&manifest.snapshot)?;
        for (at, shard) in manifest.snapshot.shards.iter().enumerate() {
            let gaps = Range::uncovered(&shard.ranges, held(&manifest.parts, at));
            if let Some(gap) = gaps.into_iter().find_map(|gap| states.wanted(at, gap)) {
                return Err(BackupError(format!(
                    "{} names no file for {}",
                    path.display(),
                    states.describe(at, gap)
                )));
            }
        }
        Ok(manifest)
    }

    /// Whether a part's file is there, and as long as it should be.
    pub fn has(&self, part: &Part) -> bool {
        self.part_path(part.number).metadata().is_ok_and(|file| file.len() == part.bytes)
    }

    /// A part's batches, if its file is exactly as it was written.
    pub fn read(&self, part: &Part) -> Result<Vec<Batch>, BackupError> {
        let path = self.part_path(part.number);
        let fault = |what: String| {
            BackupError(format!(
                "{} is {what}; delete it and run `backup create` again, or use another backup",
                path.display()
            ))
        };
        let bytes = Bytes::from(match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Err(fault("missing".to_owned()));
            }
            other => other.map_err(failed("read", &path))?,
        });
        let sound: Vec<_> =
            batches(&bytes).map(|(_, batch)| batch).take_while(Batch::is_intact).collect();
        let mut found = Part { number: part.number, shard: part.shard, ..Part::default() };
        sound.iter().for_each(|batch| record_batch(&mut found, batch));
        match bytes.len() as u64 {
            length if length < part.bytes => {
                Err(fault(format!("cut short, to {length} of {} bytes", part.bytes)))
            }
            length if length > part.bytes || found != *part => {
                Err(fault(format!("damaged at or before offset {}", found.bytes)))
            }
            _ => Ok(sound),
        }
    }

    /// A number above those of the parts that are here.
    pub fn next_number(&self) -> Result<u64, BackupError> {
        Ok(names(&self.path)?.iter().filter_map(|name| number_of(name)).max().unwrap_or(0) + 1)
    }

    pub fn begin_part(&self, number: u64, shard: ShardId) -> Result<PartWriter, BackupError> {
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

    pub fn remove_others(&self, kept: &[Part]) -> Result<(), BackupError> {
        let kept: std::collections::BTreeSet<_> = kept.iter().map(|part| part.number).collect();
        for name in names(&self.path)?
            .iter()
            .filter(|name| number_of(name).is_some_and(|number| !kept.contains(&number)))
        {
            let path = self.path.join(name);
            fs::remove_file(&path).map_err(failed("remove", &path))?;
        }
        Ok(())
    }
}

/// What these parts have of a shard.
pub fn held(parts: &[Part], shard: usize) -> impl Iterator<Item = Range> {
    let of_shard = parts.iter().filter(move |part| usize::from(part.shard.0) == shard);
    of_shard.flat_map(|part| &part.stretches).map(|stretch| stretch.range)
}

pub fn stretch_of(batch: &Batch) -> Stretch {
    let header = batch.header;
    let range = Range { stream: header.stream, first: header.first, last: header.last() };
    Stretch { range, last_us: header.appended_us, last_crc: crc32fast::hash(batch.head()) }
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
        _ = nix::fcntl::posix_fadvise(
            &self.file,
            0,
            0,
            nix::fcntl::PosixFadviseAdvice::POSIX_FADV_DONTNEED,
        );
        Ok(self.part)
    }
}

//! The data directory: its lock, its stamp, and a directory for each Raft group.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{GroupName, NodeError};
use crate::forming::Phase;

const MAGIC: &str = "MORTNODE";
const VERSION: u32 = 1;
const COPIES: [&str; 2] = ["node.a", "node.b"];

/// Whose directory it is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    /// The node.
    pub node_id: u64,
    /// All the nodes of its cluster.
    pub voters: Vec<u64>,
    /// How far it has come.
    pub phase: Phase,
}

/// A data directory, locked for as long as this lives.
#[derive(Debug)]
pub struct DataDir {
    path: PathBuf,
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
            "data_dir {} is locked by another process; stop that one, or give this node a data_dir of its own",
            path.display()
        )))
    }

    /// Makes a directory if there is none, and locks it.
    pub(super) fn create(path: &Path) -> Result<Self, NodeError> {
        let new: Vec<_> = path.ancestors().take_while(|path| !path.exists()).collect();
        fs::create_dir_all(path).map_err(NodeError::io("create", path))?;
        for parent in new.iter().filter(|new| !new.as_os_str().is_empty()).map(|new| new.join(".."))
        {
            File::open(&parent)
                .and_then(|parent| parent.sync_all())
                .map_err(NodeError::io("sync", &parent))?;
        }
        Self::lock(path)
    }

    /// The directory of a group's log.
    pub fn group(&self, group: GroupName) -> PathBuf {
        self.path.join(group.to_string())
    }

    pub(super) fn create_group(&self, group: GroupName) -> Result<PathBuf, NodeError> {
        let path = self.group(group);
        fs::create_dir_all(&path)
            .and_then(|()| self.lock.sync_all())
            .map_err(NodeError::io("create", &path))?;
        Ok(path)
    }

    pub(super) fn has_logs(&self) -> bool {
        self.group(GroupName::Catalog).exists()
    }

    /// Removes the logs of a node that has never voted.
    pub(super) fn clear(&self) -> Result<(), NodeError> {
        let shards = (0..crate::settings::MAX_SHARDS)
            .map(|shard| GroupName::Shard(crate::ids::ShardId(shard)));
        for path in shards
            .chain([GroupName::Catalog])
            .map(|group| self.group(group))
            .filter(|path| path.exists())
        {
            fs::remove_dir_all(&path).map_err(NodeError::io("remove", &path))?;
        }
        Ok(())
    }

    /// The stamp, and whether both copies hold it.
    pub fn stamp(&self) -> Result<Option<(Stamp, bool)>, NodeError> {
        let [a, b] = COPIES.map(|name| read(&self.path.join(name)));
        let (a, b) = (a?, b?);
        let agree = a == b;
        Ok(a.or(b).map(|stamp| (stamp, agree)))
    }

    pub(super) fn set_stamp(&self, stamp: &Stamp) -> Result<(), NodeError> {
        let json = serde_json::to_string(stamp).expect("plain data always encodes");
        let text = format!("{MAGIC} {VERSION} {:08x} {json}\n", checksum(VERSION, &json));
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

fn checksum(version: u32, json: &str) -> u32 {
    crc32fast::hash(format!("{version} {json}").as_bytes())
}

/// `None` if the file is missing or damaged.
fn read(path: &Path) -> Result<Option<Stamp>, NodeError> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
        other => other.map_err(NodeError::io("read", path))?,
    };
    let fields = || {
        let mut fields = str::from_utf8(&bytes).ok()?.strip_prefix(MAGIC)?.trim().splitn(3, ' ');
        let (version, crc) =
            (fields.next()?.parse().ok()?, u32::from_str_radix(fields.next()?, 16).ok()?);
        Some((version, fields.next().filter(|json| checksum(version, json) == crc)?))
    };
    match fields() {
        Some((VERSION, json)) => Ok(serde_json::from_str(json).ok()),
        Some((version, _)) => {
            Err(mortarmq_storage::Error::Version { path: path.display().to_string(), version }
                .into())
        }
        None => Ok(None),
    }
}

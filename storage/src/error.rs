//! What can go wrong with a log.

use std::io::ErrorKind::{QuotaExceeded, StorageFull};
use std::{fmt, io};

use crate::Range;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The operating system refused.
    #[error("cannot {operation} {path}: {source}")]
    Io {
        /// What was tried, as a verb.
        operation: &'static str,
        path: String,
        source: io::Error,
    },
    /// Bytes that were once durable no longer pass their check.
    #[error("{0}")]
    Corrupt(Damage),
    /// A later release wrote the file.
    #[error("{path} has format version {version}, which this release cannot read; upgrade it")]
    Version { path: String, version: u32 },
    /// Bytes that pass their check mean nothing to this release. To skip them would let replicas
    /// differ.
    #[error("{path} holds {what} that this release does not know; run the release that wrote it")]
    Unknown {
        /// The file, or the log's directory.
        path: String,
        /// What was found, and where.
        what: String,
    },
    /// Something other than the log has changed a file that is in use.
    #[error("{path} was {how} while this node was using it")]
    Changed {
        path: String,
        /// What happened to it, as a participle.
        how: &'static str,
    },
}

impl Error {
    /// Whether the file system has no room left.
    pub fn is_full(&self) -> bool {
        matches!(self, Self::Io { source, .. } if matches!(source.kind(), StorageFull | QuotaExceeded))
    }

    /// Whether the process has no descriptor or kernel memory to spare, which passes by itself.
    pub fn is_transient(&self) -> bool {
        use nix::libc::{EMFILE, ENFILE, ENOMEM};
        matches!(self, Self::Io { source, operation, .. }
            if *operation != "write" && *operation != "sync"
                && matches!(source.raw_os_error(), Some(EMFILE | ENFILE | ENOMEM)))
    }
}

/// A place where durable bytes are wrong or gone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Damage {
    pub path: String,
    pub offset: u64,
    /// The items that cannot be read, if that is all that is lost.
    pub items: Option<Range>,
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is corrupt or missing at offset {}", self.path, self.offset)?;
        match self.items {
            Some(Range { first, last, .. }) => write!(f, " (sequences {first} to {last})"),
            None => Ok(()),
        }
    }
}

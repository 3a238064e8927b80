//! Why a node cannot start, or cannot go on.

use std::io;
use std::path::Path;

use mortarmq_storage::Error;

/// A reason to stop. Its text names the cause and the fix.
#[derive(Debug, thiserror::Error)]
pub enum NodeError {
    /// The configuration does not fit the data directory or the cluster.
    #[error("{0}")]
    Mismatch(String),
    /// The host lacks something.
    #[error("{0}")]
    Host(String),
    /// A disk failed, or holds what cannot be used.
    #[error("{0}; {fix}", fix = fix(.0))]
    Storage(#[from] Error),
}

fn fix(error: &Error) -> &'static str {
    match error {
        Error::Corrupt(_) => {
            "restore data_dir from a backup, or give up the damaged part with `mortarmq serve \
             --salvage`"
        }
        Error::Version { .. } | Error::Unknown { .. } => "nothing in it was given up",
        Error::Changed { .. } => {
            "it can no longer vouch for its files, so it stops. Find out what touched data_dir, and \
             start the node again"
        }
        _ if error.is_full() => "free some space on that file system, and start the node again",
        _ => "nothing that it held was acknowledged; check the disk, and start the node again",
    }
}

impl NodeError {
    pub(super) fn io(operation: &str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        let what = format!("cannot {operation} {}", path.display());
        move |error| {
            let fix = match error.kind() {
                io::ErrorKind::ReadOnlyFilesystem => {
                    "under systemd, add data_dir to the unit's ReadWritePaths with `systemctl edit \
                     mortarmq`; otherwise mount it for writing"
                }
                _ => "make data_dir a directory that this user can write to",
            };
            Self::Host(format!("{what}: {error}; {fix}"))
        }
    }
}

pub(super) fn removed(node_id: u64) -> NodeError {
    NodeError::Mismatch(format!(
        "node {node_id} was removed from its cluster; to use this host again, empty data_dir, give it a new \
         node_id, and `mortarmq cluster add` that"
    ))
}

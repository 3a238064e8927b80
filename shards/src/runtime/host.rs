//! What a node needs of its host, checked before anything depends on it.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::libc::{EINVAL, O_DIRECT};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::statfs::{TMPFS_MAGIC, statfs};

use super::data_dir::{DataDir, create_durably};
use super::error::NodeError;

/// Glommio refuses to start with less.
const MEMLOCK_MIN_BYTES: u64 = 512 << 10;

/// Checks the host, and makes and locks a data directory.
pub fn prepare(path: &Path) -> Result<DataDir, NodeError> {
    check_memlock()?;
    check_io_uring()?;
    create_durably(path).map_err(NodeError::io("create", path))?;
    let data_dir = DataDir::lock(path)?;
    check_direct_io(path)?;
    Ok(data_dir)
}

/// An executor for work on the files of a node that does not run.
pub(crate) fn executor() -> Result<glommio::LocalExecutor, NodeError> {
    check_memlock()?;
    check_io_uring()?;
    let executor = glommio::LocalExecutorBuilder::default().io_memory(64 << 10).make();
    executor.map_err(|error| NodeError::Host(format!("cannot start an executor: {error}")))
}

/// Raises a soft limit as far as it goes, and returns it.
pub fn raise_limit(resource: Resource) -> u64 {
    let Ok((soft, hard)) = getrlimit(resource) else { return u64::MAX };
    if setrlimit(resource, hard, hard).is_ok() { hard } else { soft }
}

/// Checks that executors have the locked memory that they need, and returns the limit.
pub fn check_memlock() -> Result<u64, NodeError> {
    match raise_limit(Resource::RLIMIT_MEMLOCK) {
        limit if limit >= MEMLOCK_MIN_BYTES => Ok(limit),
        limit => Err(NodeError::Host(format!(
            "the memlock limit is {} KiB, and io_uring needs at least 512 KiB; raise it with \
             `ulimit -l 8192`, systemd's LimitMEMLOCK=8M or Docker's --ulimit memlock=8388608",
            limit >> 10
        ))),
    }
}

pub fn check_io_uring() -> Result<(), NodeError> {
    io_uring::IoUring::new(2).map(drop).map_err(|error| {
        NodeError::Host(format!(
            "io_uring is not available: {error}; use Linux 5.8 or later, set the sysctl \
             kernel.io_uring_disabled to 0, and allow the io_uring_* calls in any seccomp profile"
        ))
    })
}

/// Checks that files in `directory` can be written past the page cache, to something that lasts.
pub fn check_direct_io(directory: &Path) -> Result<(), NodeError> {
    let refused = |why: &str| {
        let path = directory.display();
        NodeError::Host(format!("{path} {why}; put data_dir on a local ext4 or XFS file system"))
    };
    if statfs(directory).is_ok_and(|found| found.filesystem_type() == TMPFS_MAGIC) {
        return Err(refused("is on tmpfs, which has no real O_DIRECT and loses all at a reboot"));
    }
    let probe = directory.join(format!("probe.{}", std::process::id()));
    let opened = File::options().write(true).create(true).custom_flags(O_DIRECT).open(&probe);
    _ = std::fs::remove_file(&probe);
    match opened {
        Err(error) if error.raw_os_error() == Some(EINVAL) => {
            Err(refused("is on a file system without O_DIRECT"))
        }
        Err(error) if error.kind() != std::io::ErrorKind::StorageFull => {
            Err(NodeError::io("write in", directory)(error))
        }
        _ => Ok(()),
    }
}

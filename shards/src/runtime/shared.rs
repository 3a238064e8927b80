//! What the executors share. The message path writes only to its own executor's watchdog.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::task::Poll;
use std::time::Instant;

use futures_util::task::AtomicWaker;

use super::data_dir::DataDir;
use super::error::NodeError;
use super::peers::Contacts;
use super::settings::Settings;
use super::watchdog::Watchdog;
use crate::cluster::Phase;
use crate::stored::superblock::Superblock;

pub(super) struct NodeShared {
    pub settings: Settings,
    pub data_dir: DataDir,
    pub file_system_bytes: u64,
    /// Tells this process from another that has the same node id.
    pub process: u64,
    pub contacts: Contacts,
    /// The executor that is the admin core.
    pub admin: u16,
    pub started: Instant,
    pub watchdogs: Vec<Arc<Watchdog>>,
    pub superblock: Mutex<Superblock>,
    pub controller_open: AtomicBool,
    pub stop: (AtomicBool, AtomicWaker),
    pub ended: mpsc::Sender<Result<(), NodeError>>,
}

impl NodeShared {
    pub fn superblock(&self) -> Superblock {
        self.superblock.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Changes the superblock, on disk first. One of an earlier format changes only in memory,
    /// until it is raised.
    pub fn change_superblock(&self, change: impl FnOnce(&mut Superblock)) -> Result<(), NodeError> {
        let mut current = self.superblock.lock().unwrap_or_else(PoisonError::into_inner);
        let mut changed = current.clone();
        change(&mut changed);
        // With the list in its superblock, a node can do without `peers`.
        if matches!(changed.phase, Phase::Bootstrapped(_)) && changed.voters.len() > 1 {
            changed.lineage.members = Some(self.settings.members.of(&changed));
        }
        if changed != *current && !changed.is_old() {
            self.data_dir.set_superblock(&changed)?;
        }
        self.contacts.follow(&self.settings.members.follow(&changed), changed.node_id);
        *current = changed;
        Ok(())
    }

    /// Checks that the data directory is still the one that was locked, and repairs a lost
    /// superblock.
    pub fn watch_data_dir(&self) -> Result<(), NodeError> {
        self.data_dir.check_in_place()?;
        let current = self.superblock.lock().unwrap_or_else(PoisonError::into_inner);
        match self.data_dir.superblock() {
            _ if current.is_old() => Ok(()),
            // Descriptors may be short for a moment, and the logs notice a disk that fails.
            Err(NodeError::Host(_)) => Ok(()),
            Ok(Some((found, true))) if found == *current => Ok(()),
            Ok(None) if current.phase == Phase::Blank => Ok(()),
            Ok(found) if found.as_ref().is_none_or(|(found, _)| *found == *current) => {
                tracing::warn!("the stamp of data_dir was removed or damaged; writing it again");
                self.data_dir.set_superblock(&current)
            }
            _ => Err(self.data_dir.changed("given another stamp")),
        }
    }

    pub fn controller_is_open(&self) -> bool {
        self.controller_open.load(Ordering::Acquire)
    }

    pub fn request_stop(&self) {
        self.stop.0.store(true, Ordering::Release);
        self.stop.1.wake();
    }

    pub fn stop_requested(&self) -> impl Future<Output = ()> {
        std::future::poll_fn(|context| {
            self.stop.1.register(context.waker());
            if self.stop.0.load(Ordering::Acquire) { Poll::Ready(()) } else { Poll::Pending }
        })
    }

    pub fn end(&self, outcome: Result<(), NodeError>) {
        // Only the first outcome is waited for.
        _ = self.ended.send(outcome);
    }
}

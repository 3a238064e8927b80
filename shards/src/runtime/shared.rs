//! What the executors share. The message path writes only to its own executor's watchdog.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::task::Poll;
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use futures_util::task::AtomicWaker;
use mortarmq_storage::disk::BLOCK_BYTES;
use parking_lot::Mutex;

use super::data_dir::DataDir;
use super::error::{NodeError, removed};
use super::member_list::JOIN_NOTICE;
use super::peers::{Contacts, LinkKind};
use super::settings::{NodeSettings, Peering};
use super::watchdog::ParkWatchdog;
use crate::cluster::{Health, MemberPhase, Members, Phase};
use crate::model::{GroupName, Now};
use crate::stored::superblock::Superblock;

/// A shard's share of a small disk holds at least this many segments, if they are of 256 KiB.
const SEGMENTS_MIN: u64 = 16;

pub(super) struct NodeShared {
    pub settings: NodeSettings,
    pub data_dir: DataDir,
    pub file_system_bytes: u64,
    /// Tells this process from another that has the same node id.
    pub process: u64,
    pub contacts: Contacts,
    /// The executor that is the admin core.
    pub admin: u16,
    pub started: Instant,
    /// One for each executor.
    pub watchdogs: Vec<Arc<ParkWatchdog>>,
    pub superblock: Mutex<Superblock>,
    pub controller_open: AtomicBool,
    pub stop: (AtomicBool, AtomicWaker),
    pub ended: mpsc::Sender<Result<(), NodeError>>,
}

impl NodeShared {
    pub fn now(&self) -> Now {
        let unix = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let uptime_us = self.started.elapsed().as_micros() as u64;
        Now { uptime_us, unix_us: unix.as_micros() as u64 }
    }

    pub fn members(&self) -> Arc<Members> {
        self.settings.members.get()
    }

    pub fn peering(&self) -> &Peering {
        self.settings.peering.as_ref().expect("only a cluster has peers")
    }

    pub fn needs_link(&self, kind: LinkKind, peer: u64) -> bool {
        // Any two nodes have the catalog's link, which is how one hears that it has been removed.
        let LinkKind::Group(shard @ GroupName::Shard(_)) = kind else { return true };
        let members = self.members();
        members.hosts(shard, self.settings.node_id) && members.hosts(shard, peer)
    }

    /// How many shards the node has, or is likely to get.
    pub fn shard_count(&self) -> u16 {
        let identity = self.superblock().phase.identity();
        identity.map_or(self.settings.first_shards, |identity| identity.shards)
    }

    /// Space is reclaimed a segment at a time, so a small disk gets smaller ones.
    pub fn segment_bytes(&self, shards: u16) -> u64 {
        let cap = self.settings.policy.disk_max_bytes.unwrap_or(u64::MAX);
        let fitting = cap.min(self.file_system_bytes) / u64::from(shards) / SEGMENTS_MIN;
        self.settings.segment_max_bytes.min(fitting.max(256 << 10)) / BLOCK_BYTES * BLOCK_BYTES
    }

    pub fn superblock(&self) -> Superblock {
        self.superblock.lock().clone()
    }

    /// Changes the superblock, on disk first. One of an earlier format changes only in memory,
    /// until it is raised.
    pub fn change_superblock(&self, change: impl FnOnce(&mut Superblock)) -> Result<(), NodeError> {
        let mut current = self.superblock.lock();
        let mut changed = current.clone();
        change(&mut changed);
        // With the list in its superblock, a node can do without `peers`.
        if changed.is_formed() && changed.voters.len() > 1 {
            changed.lineage.members = Some(self.settings.members.of(&changed));
        }
        if changed != *current && !changed.is_old() {
            self.data_dir.set_superblock(&changed)?;
        }
        self.contacts.follow(&self.settings.members.follow(&changed), changed.node_id);
        *current = changed;
        Ok(())
    }

    /// Records a member list and returns it, if it is new. One that removes this node stops it.
    pub fn record_members(&self, members: &Members, health: Health) -> Option<Members> {
        let (before, node_id) = (self.members(), self.settings.node_id);
        if members.revision <= before.revision {
            return None;
        }
        let members = members.completed(before.shards).into_owned();
        let recorded = self.change_superblock(|superblock| {
            if members.revision > superblock.revision() {
                superblock.take_members(&members);
            }
        });
        recorded.map_err(|error| self.fail(error)).ok()?;
        let phases: Vec<_> = members.nodes.iter().map(|(id, node)| (id, node.phase)).collect();
        if phases.iter().copied().ne(before.nodes.iter().map(|(id, node)| (id, node.phase))) {
            tracing::info!(revision = members.revision, ?phases, "the members have changed");
        }
        if self.settings.lacks_join() && members.nodes.len() > before.nodes.len() {
            tracing::warn!("this node {JOIN_NOTICE}");
        }
        // If it was removed before, it is stopping already, and this is a later change.
        if members.removed.contains(&node_id) && !before.removed.contains(&node_id) {
            if before.phase(node_id) == Some(MemberPhase::Leaving) && health != Health::STARTING {
                tracing::warn!("{}", removed(node_id));
                self.request_stop();
            } else {
                self.fail(removed(node_id));
            }
        }
        Some(members)
    }

    /// Checks that the data directory is still the one that was locked, and repairs a lost
    /// superblock.
    pub fn watch_data_dir(&self) -> Result<(), NodeError> {
        self.data_dir.check_in_place()?;
        let current = self.superblock.lock();
        match Superblock::read(&self.data_dir.path) {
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

    /// Ends the node. Only the first outcome is waited for.
    pub fn fail(&self, error: NodeError) {
        _ = self.ended.send(Err(error));
    }

    pub fn end_cleanly(&self) {
        _ = self.ended.send(Ok(()));
    }
}

//! How much of the disk a shard takes, measured seldom but never too late for the watermark.

use mortarmq_storage::{Log, Result};

use crate::replication::Replica;

pub struct DiskUse {
    /// The size of the log's files when it was last measured.
    pub bytes: u64,
    /// What has been proposed since.
    proposed_bytes: u64,
    /// The free space of the file system.
    pub free_bytes: u64,
    /// The size of its messages, which is measured once in each second.
    pub held_bytes: u64,
    held_second: u64,
}

impl DiskUse {
    pub fn new(log: &Log) -> Result<Self> {
        let (bytes, held_bytes) = (log.disk_bytes(), log.held_bytes());
        let free_bytes = log.disk().free_bytes()?;
        Ok(Self { bytes, proposed_bytes: 0, free_bytes, held_bytes, held_second: 0 })
    }

    pub fn measure(&mut self, replica: &mut Replica, now_ms: u64) -> Result<()> {
        if self.held_second != now_ms / 1000 {
            (self.held_bytes, self.held_second) = (replica.log().held_bytes(), now_ms / 1000);
        }
        (self.bytes, self.proposed_bytes) = (replica.log().disk_bytes(), 0);
        // After an error the last figure stands. A made-up 0 would stop writes on every node.
        let free_bytes = replica.log().disk().free_bytes();
        self.free_bytes = replica.tolerate(free_bytes)?.unwrap_or(self.free_bytes);
        Ok(())
    }

    /// Counts an entry, and measures again if that may have reached the limit.
    pub fn proposed(&mut self, bytes: usize, limit_bytes: u64, log: &Log) {
        self.proposed_bytes += bytes as u64;
        if self.bytes + self.proposed_bytes >= limit_bytes {
            (self.bytes, self.proposed_bytes) = (log.disk_bytes(), 0);
        }
    }
}

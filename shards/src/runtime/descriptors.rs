//! One budget for the process's file descriptors, so that no part can starve another.

/// Standard streams, listeners, the lock, signals, and clients that are being turned away.
const PROCESS: u64 = 32;
/// An executor's rings and wake-ups.
const EXECUTOR: u64 = 9;
/// A log's two open segments, and what its checkpoints, packs and reads hold for a moment.
const LOG: u64 = 9;
/// How many files a log keeps open for reading.
const OPEN_FILES_MIN: u64 = 2;
const OPEN_FILES_MAX: u64 = 32;
const FULL_PEERS_MAX: u64 = 6;
/// Fewer connections than this are not worth starting for.
const CONNECTIONS_MIN: u64 = 8;

/// Divides the descriptor limit among logs, peers and clients.
#[derive(Clone, Copy, Debug)]
pub struct Descriptors {
    pub limit: u64,
    pub executors: u64,
    /// How many other nodes it has links to.
    pub peers: u64,
}

impl Descriptors {
    /// What is left after all that a node cannot do without.
    fn spare(self, shards: u16) -> u64 {
        self.limit.saturating_sub(self.fixed(shards))
    }

    fn fixed(self, shards: u16) -> u64 {
        // With more peers than this, a shard links to only some of them, and each executor has RPC
        // links in both directions.
        let (links, rpc_links) = match self.peers {
            ..=FULL_PEERS_MAX => (self.peers, 0),
            peers => (FULL_PEERS_MAX, peers * (1 + 2 * self.executors)),
        };
        PROCESS
            + EXECUTOR * self.executors
            + rpc_links
            + (LOG + OPEN_FILES_MIN + links) * logs(shards)
    }

    /// The lowest limit that such a node can run with.
    fn needed(self, shards: u16) -> u64 {
        self.fixed(shards) + 4 * CONNECTIONS_MIN
    }

    /// How many files each log may keep open beyond the least.
    fn more_files(self, shards: u16) -> u64 {
        (self.spare(shards) / 4 / logs(shards)).min(OPEN_FILES_MAX - OPEN_FILES_MIN)
    }

    /// Says what to do if the limit is too low to run with.
    pub fn check(self, shards: u16) -> Result<(), String> {
        match (self.limit, self.needed(shards)) {
            (limit, needed) if limit >= needed => Ok(()),
            (limit, needed) => Err(format!(
                "the limit on descriptors is {limit}, and {shards} shards need at least {needed}; \
                 raise `ulimit -n` or LimitNOFILE"
            )),
        }
    }

    /// How many files each log keeps open for reading.
    pub fn open_files(self, shards: u16) -> usize {
        (OPEN_FILES_MIN + self.more_files(shards)) as usize
    }

    /// How many connections each HTTP listener may have, and how many calls the peer listener.
    pub fn per_listener(self, shards: u16) -> usize {
        (self.spare(shards) / 16).clamp(4, 512) as usize
    }

    /// How many clients may be connected.
    pub fn connections(self, shards: u16) -> usize {
        let rest = self.spare(shards) - self.more_files(shards) * logs(shards);
        (rest as usize).saturating_sub(3 * self.per_listener(shards))
    }
}

fn logs(shards: u16) -> u64 {
    u64::from(shards) + 1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_limit_that_is_accepted_leaves_room_for_clients() {
        for (shards, peers) in [(1, 0), (8, 2), (64, 4), (256, 4)] {
            let least = Descriptors { limit: 0, executors: 2, peers }.needed(shards);
            for limit in least..least + 5000 {
                let connections = Descriptors { limit, executors: 2, peers }.connections(shards);
                assert!(connections as u64 >= CONNECTIONS_MIN, "{limit} for {shards} shards");
            }
        }
    }
}

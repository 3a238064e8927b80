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
/// With more peers than this, only the catalog links to all of them.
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

pub struct DescriptorShares {
    /// The lowest limit that such a node can run with.
    needed: u64,
    /// How many files each log keeps open for reading.
    pub open_files: usize,
    /// How many connections each HTTP listener may have, and how many calls the peer listener.
    pub per_listener: usize,
    /// How many clients may be connected.
    pub connections: usize,
}

impl Descriptors {
    pub fn shares(self, shards: u16) -> DescriptorShares {
        let (Self { limit, executors, peers }, logs) = (self, u64::from(shards) + 1);
        // Each executor has an RPC link in each direction to every peer.
        let rpc_links = 2 * executors * peers;
        let raft_links = match peers {
            ..=FULL_PEERS_MAX => peers * logs,
            _ => FULL_PEERS_MAX * logs + peers,
        };
        let fixed =
            PROCESS + EXECUTOR * executors + (LOG + OPEN_FILES_MIN) * logs + rpc_links + raft_links;
        let spare = limit.saturating_sub(fixed);
        let more_files = (spare / 4 / logs).min(OPEN_FILES_MAX - OPEN_FILES_MIN);
        let per_listener = (spare / 16).clamp(4, 512);
        DescriptorShares {
            needed: fixed + 4 * CONNECTIONS_MIN,
            open_files: (OPEN_FILES_MIN + more_files) as usize,
            per_listener: per_listener as usize,
            connections: (spare - more_files * logs).saturating_sub(3 * per_listener) as usize,
        }
    }

    /// Says what to do if the limit is too low to run with.
    pub fn check(self, shards: u16) -> Result<(), String> {
        match (self.limit, self.shares(shards).needed) {
            (limit, needed) if limit >= needed => Ok(()),
            (limit, needed) => Err(format!(
                "the limit on descriptors is {limit}, and {shards} shards need at least {needed}; \
                 raise `ulimit -n` or LimitNOFILE"
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_cluster_counts_the_rpc_links_of_each_executor() {
        let needed = |executors| Descriptors { limit: 0, executors, peers: 2 }.shares(8).needed;
        assert_eq!(needed(3) - needed(2), EXECUTOR + 2 * 2);
    }

    #[test]
    fn any_limit_that_is_accepted_leaves_room_for_clients() {
        for (shards, peers) in [(1, 0), (8, 2), (64, 4), (256, 4)] {
            let least = Descriptors { limit: 0, executors: 2, peers }.shares(shards).needed;
            for limit in least..least + 5000 {
                let connections =
                    Descriptors { limit, executors: 2, peers }.shares(shards).connections;
                assert!(connections as u64 >= CONNECTIONS_MIN, "{limit} for {shards} shards");
            }
        }
    }
}

//! What keeps a replica from taking part in Raft as usual: it is rejoining, repairing its log, or
//! taking in a snapshot.

use mortarmq_storage::{Entry, HardState, Remains};
use raft::eraftpb::{Message, MessageType};

use super::fetcher::Fetcher;
use super::log_repair::LogRepair;
use super::node::{Packets, RaftNode};
use super::offer::Offer;
use super::packet::Holdings;
use super::rejoin::Rejoin;
use super::snapshot::SnapshotReceiver;

pub(super) struct ReplicaRecovery {
    pub rejoin: Option<Rejoin>,
    pub log_repair: Option<LogRepair>,
    pub snapshot: SnapshotReceiver,
}

impl ReplicaRecovery {
    pub fn new(hard_state: HardState, remains: Option<Remains>, node: &RaftNode) -> Self {
        let rejoin = hard_state.rejoining.then(|| Rejoin::new(node));
        let log_repair = remains.map(|remains| LogRepair::new(remains, hard_state, node));
        Self { rejoin, log_repair, snapshot: SnapshotReceiver::default() }
    }

    pub fn has_vote(&self) -> bool {
        self.rejoin.is_none() && self.log_repair.is_none()
    }

    pub fn holdings(&self, node: &RaftNode) -> Holdings {
        match &self.log_repair {
            Some(log_repair) => log_repair.holdings(node, self.rejoin.is_some()),
            None => node.holdings(self.rejoin.is_some()),
        }
    }

    /// An entry, if it is in memory. One of a damaged log may have damaged batches.
    pub fn entry(&self, index: u64, term: u64, node: &RaftNode) -> Option<Entry> {
        let recent = node.raw.store().recent(index).filter(|entry| entry.term == term);
        recent.cloned().or_else(|| self.log_repair.as_ref()?.entry(index, term))
    }

    /// Moves on to the term that a repairing peer names, unless that would depose a leader.
    pub fn move_on_to(&self, term: u64, node: &mut RaftNode) {
        if term > node.term()
            && self.log_repair.as_ref().is_none_or(LogRepair::may_write_hard_state)
            && !node.has_live_leader()
            && !self.snapshot.is_installing()
        {
            node.raw.raft.become_follower(term, raft::INVALID_ID);
        }
    }

    pub fn tick(&mut self, node: &RaftNode, fetcher: &Fetcher) {
        match (&mut self.rejoin, &mut self.log_repair) {
            (Some(rejoin), None) => rejoin.tick(node),
            (rejoin, Some(log_repair)) if self.snapshot.is_idle() => {
                log_repair.tick(node, rejoin.is_some(), fetcher)
            }
            _ => {}
        }
    }

    /// Whether a leader's heartbeat or append may reach Raft.
    pub fn accepts(&mut self, message: &Message, node: &RaftNode, out: &mut Packets) -> bool {
        let forgot = message.msg_type == MessageType::MsgHeartbeat
            && message.term >= node.term()
            && message.commit > node.last_index();
        if forgot && self.rejoin.is_none() {
            tracing::error!("this replica lacks entries that it acknowledged; rejoining");
            self.rejoin = Some(Rejoin::new(node));
        }
        let entries = message.entries.iter().map(|entry| (entry.index, entry.term));
        let marks = entries.chain([(message.index, message.log_term)]);
        let overruled = self.gives_way_to(message.term, marks, node);
        self.is_admitted_by(message.from, message.term, out) && !forgot && !overruled
    }

    /// Whether it may take the snapshot that a leader offers.
    pub fn accepts_offer(&mut self, offer: &Offer, node: &RaftNode, out: &mut Packets) -> bool {
        let Some(term) = offer.term else { return false };
        self.snapshot.is_idle()
            && self.log_repair.is_none()
            && self.is_admitted_by(offer.from, term, out)
            && !self.gives_way_to(term, [(offer.index, offer.index_term)], node)
    }

    fn is_admitted_by(&self, leader: u64, term: u64, out: &mut Packets) -> bool {
        self.rejoin.as_ref().is_none_or(|rejoin| rejoin.is_admitted_by(leader, term, out))
    }

    /// Starts again from nothing if the leader of `term` has entries, each an index and a term,
    /// that contradict those that are committed here.
    fn gives_way_to(
        &mut self,
        term: u64,
        entries: impl IntoIterator<Item = (u64, u64)>,
        node: &RaftNode,
    ) -> bool {
        let contradicted =
            term >= node.term() && entries.into_iter().any(|entry| node.is_contradicted_by(entry));
        if contradicted && self.snapshot.is_idle() {
            tracing::error!(
                log = node.path(),
                "a salvage gave up entries that this replica holds; fetching the log afresh"
            );
            self.rejoin = Some(Rejoin::new(node));
            self.snapshot.start_blank(node);
        }
        contradicted
    }
}

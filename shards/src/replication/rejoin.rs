//! The safe return of a replica that may have lost entries or votes.
//!
//! Raft relies on both, so until it is admitted it neither votes nor counts towards a majority. A
//! leader first proves that it is not a deposed one by committing a fresh entry without it. Once
//! the replica has stored that entry, it holds everything that it can have helped to commit before
//! the loss.

use std::collections::BTreeSet;

use super::node::{Packets, RaftNode};
use super::packet::PeerMessage;
use crate::cluster::MemberPhase;
use crate::model::TICK_MS;

/// How often a replica that has no vote logs that.
pub(super) const COMPLAINT_TICKS: u64 = 10_000 / TICK_MS;

#[derive(Clone)]
pub(super) struct Rejoin {
    nonce: u64,
    admitted: Option<AdmittedBy>,
    /// The peers that have sent anything since it last said whom it waits for.
    heard: BTreeSet<u64>,
}

#[derive(Clone, Copy)]
pub(super) struct AdmittedBy {
    pub leader: u64,
    pub term: u64,
    pub index: u64,
}

impl Rejoin {
    pub fn new(node: &RaftNode) -> Self {
        Self { nonce: node.options.seed ^ node.ticks, admitted: None, heard: BTreeSet::new() }
    }

    /// The term of the last leader that admitted it.
    pub fn admitted_term(&self) -> Option<u64> {
        self.admitted.map(|admitted| admitted.term)
    }

    pub fn heard_from(&mut self, peer: u64) {
        self.heard.insert(peer);
    }

    pub fn ask(&self, leader: u64, out: &mut Packets) {
        out.push((leader, PeerMessage::Rejoin { nonce: self.nonce }.into()));
    }

    /// Whether a leader's messages may reach Raft. If not, asks that leader for admission.
    pub fn is_admitted_by(&self, leader: u64, term: u64, out: &mut Packets) -> bool {
        let admitted = self.admitted.is_some_and(|by| (by.leader, by.term) == (leader, term));
        if !admitted {
            self.ask(leader, out);
        }
        admitted
    }

    pub fn handle_admit(&mut self, nonce: u64, admitted: AdmittedBy) {
        if self.nonce == nonce && self.admitted_term() <= Some(admitted.term) {
            self.admitted = Some(admitted);
        }
    }

    pub fn tick(&mut self, node: &RaftNode) {
        if node.leader().is_none() && node.ticks % COMPLAINT_TICKS == COMPLAINT_TICKS / 2 {
            let silent: Vec<_> = node.peers().filter(|peer| !self.heard.remove(peer)).collect();
            let log = node.path();
            if node.options.members.phase(node.options.node_id) == Some(MemberPhase::Joining) {
                tracing::warn!(log, ?silent, "waiting for a leader to catch up from");
            } else {
                complain(&log, &silent);
            }
        }
    }

    /// Returns whether the replica has won back its vote.
    pub fn finish(&self, node: &mut RaftNode) -> bool {
        // An applied entry is committed, so it is the one that the leader named and not a rival at
        // the same index.
        let Some(admitted) = self.admitted.filter(|by| node.applied() >= by.index) else {
            return false;
        };
        if node.term() == admitted.term {
            // It may have voted in this term before the loss.
            node.raw.raft.vote = admitted.leader;
        }
        tracing::info!(log = node.path(), "caught up, and votes again");
        true
    }
}

/// Says why a replica that may have lost acknowledged entries does not vote, and what would help.
pub(super) fn complain(log: &str, awaited: &[u64]) {
    let waits = match awaited {
        [] => "no node has them intact, or no majority can elect a leader".to_owned(),
        [one] => format!("it waits for node {one}, which is down or cannot vote either"),
        _ => format!("it waits for nodes {awaited:?}, which are down or cannot vote either"),
    };
    tracing::error!(
        log,
        "this replica may have lost entries that it acknowledged, so it does not vote: {waits}. To \
         accept the loss instead, restart this node once with `mortarmq serve --salvage`"
    );
}

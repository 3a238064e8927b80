//! A replica's appends that are not durable yet, and the messages that have to wait for them.

use std::collections::VecDeque;
use std::task::Context;

use mortarmq_storage::{Entry, HardState, Result};
use raft::eraftpb::Message;

use super::node::RaftNode;
use crate::model::Now;
use crate::reports::Estimator;

#[derive(Default)]
pub(super) struct Appends {
    unsynced: VecDeque<Unsynced>,
    /// The hard state of the last append.
    written: HardState,
    /// Whether the last append held entries, which no later write has confirmed as durable yet.
    unconfirmed: bool,
    appended_ms: u64,
}

enum Unsynced {
    Append { issued_us: u64 },
    Ready { number: u64, messages: Vec<Message> },
}

impl Appends {
    pub fn new(written: HardState) -> Self {
        Self { written, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.unsynced.is_empty()
    }

    /// Whether the last append said that the replica is rejoining.
    pub fn wrote_rejoining(&self) -> bool {
        self.written.rejoining
    }

    pub fn idle_ms(&self, now: Now) -> u64 {
        now.ms() - self.appended_ms
    }

    pub fn stalled_ms(&self, now: Now) -> u64 {
        let oldest = self.unsynced.iter().find_map(|unsynced| match unsynced {
            Unsynced::Append { issued_us } => Some(issued_us),
            Unsynced::Ready { .. } => None,
        });
        oldest.map_or(0, |issued_us| (now.uptime_us - issued_us) / 1000)
    }

    pub fn append(&mut self, entries: Vec<Entry>, hard_state: HardState, node: &RaftNode) {
        (self.unconfirmed, self.written) = (!entries.is_empty(), hard_state);
        self.appended_ms = node.now.ms();
        node.log().append(entries, hard_state);
        self.unsynced.push_back(Unsynced::Append { issued_us: node.now.uptime_us });
    }

    /// Holds Raft's `Ready` of this number, and its messages, until every append so far is durable.
    pub fn hold(&mut self, number: u64, messages: Vec<Message>) {
        self.unsynced.push_back(Unsynced::Ready { number, messages });
    }

    /// Writes the hard state alone, if it has changed or the last append is still to be confirmed
    /// as durable. Returns whether it did.
    pub fn close(&mut self, hard_state: HardState, is_forced: bool, node: &RaftNode) -> bool {
        let is_due = is_forced || self.unconfirmed || self.written != hard_state;
        // With a `Ready` pending, the hard state could name a commit index past the stored entries.
        let closes = is_due && self.is_empty() && !node.raw.has_ready();
        if closes {
            self.append(Vec::new(), hard_state, node);
        }
        closes
    }

    /// Tells Raft what has become durable, and returns the messages that may now be sent.
    pub fn poll(
        &mut self,
        context: &mut Context<'_>,
        node: &mut RaftNode,
        latency: &mut Estimator,
    ) -> Result<Vec<Message>> {
        let (mut durable, mut released, now) =
            (node.log().poll_durable(context)?, Vec::new(), node.now);
        loop {
            let is_done =
                |next: &mut Unsynced| durable > 0 || matches!(next, Unsynced::Ready { .. });
            match self.unsynced.pop_front_if(is_done) {
                Some(Unsynced::Append { issued_us }) => {
                    durable -= 1;
                    latency.insert(now.uptime_us - issued_us, 1, now.ms());
                }
                Some(Unsynced::Ready { number, messages }) => {
                    node.raw.on_persist_ready(number);
                    released.extend(messages);
                }
                None => return Ok(released),
            }
        }
    }
}

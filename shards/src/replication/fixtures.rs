//! What the unit tests of a replica and of its parts start from.

use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Waker};

use bytes::Bytes;
use futures_lite::future::block_on;
use mortarmq_storage::disk::SimDisk;
use mortarmq_storage::{Entry, Log, OnDamage, Range, Result};

use super::machine::Machine;
use super::node::RaftNode;
use super::options::ReplicaOptions;
use super::tasks::Background;
use super::voters::Configuration;
use crate::cluster::{Member, Members};
use crate::model::Now;

/// A state that is the payloads of its entries, end to end.
#[derive(Default)]
pub struct Text(pub Vec<u8>);

impl Machine for Text {
    fn apply(&mut self, entry: &Entry, _: &Log, _: bool) -> Result<()> {
        self.0.extend(&entry.payload);
        Ok(())
    }

    fn save(&self) -> Bytes {
        self.0.clone().into()
    }

    fn restore(&mut self, state: &[u8]) -> Option<()> {
        self.0 = state.to_vec();
        Some(())
    }

    fn configuration(&self) -> Option<&Configuration> {
        None
    }

    fn misses(&self, _: &Range) -> bool {
        true
    }
}

pub fn at(ms: u64) -> Now {
    Now { uptime_us: ms * 1000, unix_us: (1_700_000_000_000 + ms) * 1000 }
}

pub fn context() -> Context<'static> {
    Context::from_waker(Waker::noop())
}

/// For one of so many `nodes`, which all vote.
pub fn options(node_id: u64, nodes: u64) -> ReplicaOptions {
    let nodes = (1..=nodes).map(|id| (id, Member::default())).collect();
    ReplicaOptions {
        node_id,
        members: Arc::new(Members { nodes, ..Members::default() }.completed(1).into_owned()),
        segment_bytes: 1 << 20,
        share_bytes: 64 << 20,
        open_files: 8,
        salvage: false,
        unused_term: 1 << 20,
        seed: node_id,
        background: Background::inline(),
    }
}

/// Node 1 of three, with an empty log.
pub(super) fn follower(disk: &SimDisk) -> RaftNode {
    let options = options(1, 3);
    let opening = Log::open(Rc::new(disk.clone()), options.log(OnDamage::Refuse));
    let (log, recovered) = block_on(opening).unwrap();
    RaftNode::new(options, log, recovered, &Text::default())
}

/// The same, as if it had just been elected.
pub(super) fn leader() -> RaftNode {
    let mut node = follower(&SimDisk::new(0));
    node.raw.raft.become_candidate();
    node.raw.raft.become_leader();
    node
}

//! How a new leader of the catalog learns the members of native groups: every router reports its own.
//!
//! Until all have, nobody joins or leaves and the shards hear nothing, so no partition moves.

use std::collections::{BTreeMap, BTreeSet};

use crate::catalog::{AdminRequest, Registration};
use crate::messages::ToController;
use crate::model::{ConnectionId, MemberId};

/// The members of a node that has not reported by then are taken to have left.
const PATIENCE_MS: u64 = 1500;

#[derive(Debug)]
pub struct RollCall {
    until_ms: u64,
    /// By node: the executors that have reported, and how many it has.
    reported: BTreeMap<u64, (BTreeSet<u16>, u16)>,
    /// Oldest first, since ids rise.
    pub members: BTreeMap<MemberId, (ConnectionId, Registration)>,
    /// What has to wait for its end, in order.
    pub deferred: Vec<ToController>,
}

impl RollCall {
    pub fn new(now_ms: u64) -> Self {
        let (reported, members, deferred) = Default::default();
        Self { until_ms: now_ms + PATIENCE_MS, reported, members, deferred }
    }

    /// Gives a message back if it has nothing to do with members.
    pub fn admit(&mut self, message: ToController) -> Option<ToController> {
        match message {
            ToController::Rejoin(connection, all) => {
                let by_id = |known: Registration| (known.joined.member, (connection, known));
                self.members.extend(all.into_iter().map(by_id));
            }
            ToController::Rejoined(router, executors) => {
                let (cores, count) = self.reported.entry(router.node_id).or_default();
                cores.insert(router.core);
                *count = executors;
            }
            ToController::Ask(_, ref request)
                if !matches!(request.bare(), AdminRequest::Join { .. }) =>
            {
                return Some(message);
            }
            _ => self.deferred.push(message),
        }
        None
    }

    /// Whether it is done, if these nodes are up.
    pub fn is_over(&self, mut up: impl Iterator<Item = u64>, now_ms: u64) -> bool {
        let is_whole = |(cores, count): &(BTreeSet<u16>, u16)| cores.len() >= usize::from(*count);
        now_ms >= self.until_ms || up.all(|id| self.reported.get(&id).is_some_and(is_whole))
    }
}

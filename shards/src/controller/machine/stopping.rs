//! Hands leadership over before the node stops.

use super::{Controller, Life};
use crate::controller::replicas::Local;
use crate::model::Role;

/// How long a stopping node tries to hand its leadership over.
const HAND_OVER_MS: u64 = 2000;
/// How long it stays for an election, which may be that of its successor and need its vote.
const VOTING_MS: u64 = 300;

impl Controller {
    pub(super) fn begin_stop(&mut self, is_drained: bool) {
        if self.life == Life::Running {
            self.life = Life::HandingOver { since_ms: self.now.ms(), drained: false };
        }
        if let Life::HandingOver { drained, .. } = &mut self.life {
            *drained |= is_drained;
        }
    }

    pub(super) fn close_when_handed_over(&mut self) {
        let Life::HandingOver { since_ms, drained: true } = self.life else { return };
        let leads = |(_, local): (_, &Local)| {
            local.status.is_some_and(|status| status.role == Role::Leader)
        };
        let hands_over = match self.monitor.health().role {
            Role::Leader if self.log.replica().successor().is_some() => true,
            Role::Leader if self.log.replica().is_alone() => false,
            Role::Candidate if self.now.ms() - since_ms < VOTING_MS => true,
            _ => self.replicas.running().any(leads),
        };
        if !hands_over || self.now.ms() - since_ms >= HAND_OVER_MS {
            self.life = Life::Closing;
            self.log.stop();
            self.replicas.stop_all(&mut self.out);
        }
    }
}

//! Visibility timeouts: the leases of a queue, which belong to no connection.
//!
//! Whoever shows a delivery's handle may settle it. The listener has checked the handle, so an ACK
//! holds under any leader, and whatever has become of the lease.

use super::Cursor;
use super::context::CursorContext;
use crate::model::{MemberId, RequestError};
use crate::partition::deliver::messages::Run;
use crate::partition::deliver::rules::Failure;
use crate::partition::publish::{AckKind, Disposition};

impl Cursor {
    /// Sets the visibility timeout of a run's messages, and adds to `firsts_ms` when each was first
    /// received.
    pub fn set_visibility_timeout(
        &mut self,
        run: &Run,
        lease_ms: u64,
        context: &CursorContext,
        firsts_ms: &mut Vec<u64>,
    ) {
        let now = context.now;
        let wall_ms = now.unix_us.saturating_add_signed(-context.ahead_us) / 1000;
        self.leases.select(MemberId::NOBODY);
        for (id, sequence) in run.deliveries() {
            let at = self.leases.selected().find(id, sequence).expect("it has just been leased");
            self.leases.selected().renew(at, now.ms() + lease_ms);
            firsts_ms.push(*self.first_taken_ms.entry(sequence).or_insert(wall_ms));
        }
    }

    /// Gives a delivery back untried, and says whether it was in flight.
    pub fn release_hidden(&mut self, id: u64, sequence: u64) -> bool {
        let was_leased = self.end_hidden(id, sequence);
        if was_leased {
            self.redeliveries.give_back(sequence);
        }
        was_leased
    }

    fn end_hidden(&mut self, id: u64, sequence: u64) -> bool {
        self.leases.select(MemberId::NOBODY);
        let leases = self.leases.selected();
        leases.find(id, sequence).map(|at| leases.end(at)).is_some()
    }

    pub fn settle_by_handle(
        &mut self,
        disposition: &Disposition,
        context: &mut CursorContext,
    ) -> Result<(), RequestError> {
        let &Disposition { sequence, delivery_id, ack_kind, .. } = disposition;
        self.leases.select(MemberId::NOBODY);
        match (ack_kind, self.leases.selected().find(delivery_id, sequence)) {
            (AckKind::Ack { .. }, lease) => {
                // The message has been processed, so cancel its dead letter if that is not written
                // yet.
                self.dead_letters.remove(&sequence);
                self.acknowledge(disposition, lease, false, context)
            }
            (AckKind::Hold(0), Some(_)) => {
                self.end_hidden(delivery_id, sequence);
                self.fail(sequence, Failure::Lease, None, context);
            }
            (AckKind::Hold(ms), Some(at)) => {
                self.leases.selected().renew(at, context.now.ms() + u64::from(ms))
            }
            (AckKind::Release, Some(_)) => _ = self.release_hidden(delivery_id, sequence),
            _ => return Err(RequestError::UnknownDelivery),
        }
        Ok(())
    }

    /// Whether a message is unsettled, and nobody has had it.
    pub fn is_untried(&self, sequence: u64) -> bool {
        !self.ack_state.is_settled(sequence)
            && self.ack_state.tries(sequence).attempts == 0
            && self.leases.iter().all(|(_, leases)| leases.carrying(sequence).is_none())
    }

    /// How many unsettled messages nobody can be given now.
    pub fn hidden(&self) -> u64 {
        let leased: usize = self.leases.iter().map(|(_, leases)| leases.len()).sum();
        (leased + self.redeliveries.counts().1 + self.dead_letters.len()) as u64
    }
}

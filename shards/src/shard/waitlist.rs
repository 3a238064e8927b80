//! Mail that a shard cannot act on yet, kept in the order in which it came.
//!
//! All mail waits while a command of the catalog is being committed, since nothing may be assumed
//! about what that changes. Publishes also wait while disk space is being reclaimed.

use std::collections::VecDeque;

use crate::mail::internal::ShardMail;
use crate::mail::{Op, Requests};
use crate::model::ConnectionId;

/// Its methods take `applied`, the serial of the last command that the shard has applied.
#[derive(Debug, Default)]
pub struct Waitlist {
    /// The serial of the last command that was proposed.
    proposed: u64,
    behind_command: VecDeque<ShardMail>,
    /// Publishes that wait for disk space, and whatever their connections sent after them.
    paused: VecDeque<Requests>,
    /// Leaves and hand-overs that must not overtake the ACKs among those.
    behind_paused: Vec<ShardMail>,
}

impl Waitlist {
    /// Takes a command as proposed, unless it repeats an earlier one.
    pub fn propose(&mut self, serial: u64, applied: u64) -> bool {
        let is_new = serial > self.proposed.max(applied);
        if is_new {
            self.proposed = serial;
        }
        is_new
    }

    /// The commands that were proposed may never commit.
    pub fn step_down(&mut self) {
        self.proposed = 0;
    }

    pub fn awaits_command(&self, applied: u64) -> bool {
        self.proposed > applied
    }

    /// Gives the mail back if it can be acted on now.
    pub fn admit(&mut self, mail: ShardMail, applied: u64) -> Option<ShardMail> {
        if !self.awaits_command(applied) && self.behind_command.is_empty() {
            return Some(mail);
        }
        self.behind_command.push_back(mail);
        None
    }

    /// The next mail that waited for a command, once that is applied.
    pub fn poll_mail(&mut self, applied: u64) -> Option<ShardMail> {
        if self.awaits_command(applied) { None } else { self.behind_command.pop_front() }
    }

    /// Gives the requests back if they can be carried out now.
    pub fn admit_requests(&mut self, requests: Requests, pausing: bool) -> Option<Requests> {
        let publishes = || requests.ops.iter().any(|op| matches!(op, Op::Publish(_)));
        if self.is_paused(requests.connection) || (pausing && publishes()) {
            self.paused.push_back(requests);
            return None;
        }
        Some(requests)
    }

    pub fn is_paused(&self, connection: ConnectionId) -> bool {
        self.paused.iter().any(|requests| requests.connection == connection)
    }

    pub fn poll_paused(&mut self) -> Option<Requests> {
        self.paused.pop_front()
    }

    pub fn put_behind_paused(&mut self, mail: ShardMail) {
        self.behind_paused.push(mail);
    }

    pub fn take_behind_paused(&mut self) -> Vec<ShardMail> {
        std::mem::take(&mut self.behind_paused)
    }

    /// Drops a closed connection's requests. To refuse them later would raise fences that nothing
    /// ever lifts.
    pub fn close(&mut self, connection: ConnectionId) {
        self.paused.retain(|requests| requests.connection != connection);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shard::fixtures::{CONNECTION, publishes};

    #[test]
    fn mail_keeps_its_order_across_a_command() {
        let mut waitlist = Waitlist::default();
        assert!(waitlist.propose(4, 3) && !waitlist.propose(4, 3));
        assert!(waitlist.admit(ShardMail::Inventory(1), 3).is_none());
        assert!(waitlist.poll_mail(3).is_none());
        assert!(waitlist.admit(ShardMail::Inventory(2), 4).is_none(), "it would overtake");
        let mail = [(); 3].map(|()| waitlist.poll_mail(4));
        assert!(matches!(
            mail,
            [Some(ShardMail::Inventory(1)), Some(ShardMail::Inventory(2)), None]
        ));
    }

    #[test]
    fn a_paused_publish_holds_back_its_own_connection_and_no_other() {
        let mut waitlist = Waitlist::default();
        let other = ConnectionId { key: 9, ..CONNECTION };
        assert!(waitlist.admit_requests(publishes(7, &[1]), true).is_none());
        assert!(waitlist.admit_requests(publishes(7, &[]), true).is_none());
        let no_publish = Requests { connection: other, ..publishes(7, &[]) };
        assert!(waitlist.admit_requests(no_publish, true).is_some());
        waitlist.close(CONNECTION);
        assert!(waitlist.poll_paused().is_none());
    }
}

//! Messages that a shard cannot act on yet, kept in the order in which they came.
//!
//! While a command of the catalog is being committed, nothing may be assumed about its topic, so
//! messages that may concern that topic wait. Publishes also wait while disk space is being
//! reclaimed.

use std::collections::VecDeque;

use fnv::{FnvHashMap, FnvHashSet};

use crate::messages::{Disconnect, ShardMessage, ShardRequest, ToShard};
use crate::model::{ConnectionId, MemberId, TopicId};
use crate::partition::publish::Requests;

/// Its methods take `applied`, the serial of the last command that the shard has applied.
#[derive(Debug, Default)]
pub struct Waitlist {
    /// The serial of the last command that was proposed.
    proposed: u64,
    /// The topics that commands have unsettled, each with the serial of the last such command.
    /// A topic and its dead-letter topic count as one, under the latter's id.
    unsettled: FnvHashMap<TopicId, u64>,
    /// The highest of those serials.
    barrier: u64,
    behind_command: VecDeque<ShardMessage>,
    /// The connections with messages in `behind_command`, which their later ones must not overtake.
    queued: FnvHashSet<ConnectionId>,
    /// Publishes that wait for disk space, and what their connections sent next, each with its id.
    paused: VecDeque<(u64, Requests)>,
    /// Leaves and hand-overs that must not overtake the ACKs among those.
    behind_paused: Vec<ShardMessage>,
}

impl Waitlist {
    /// Takes a command as proposed, unless it repeats an earlier one.
    pub fn propose(&mut self, serial: u64, applied: u64, unsettles: Option<TopicId>) -> bool {
        let is_new = serial > self.proposed.max(applied);
        if is_new {
            self.proposed = serial;
            if self.barrier <= applied {
                self.unsettled.clear();
            }
            if let Some(topic) = unsettles {
                self.unsettled.insert(topic.dlq(), serial);
                self.barrier = serial;
            }
        }
        is_new
    }

    /// The commands that were proposed may never commit.
    pub fn step_down(&mut self) {
        (self.proposed, self.barrier) = (0, 0);
        self.unsettled.clear();
    }

    pub fn is_empty(&self) -> bool {
        self.behind_command.is_empty() && self.paused.is_empty() && self.behind_paused.is_empty()
    }

    /// Whether any topic is unsettled.
    pub fn awaits_command(&self, applied: u64) -> bool {
        self.barrier > applied
    }

    pub fn is_unsettled(&self, topic: TopicId, applied: u64) -> bool {
        self.awaits_command(applied)
            && self.unsettled.get(&topic.dlq()).is_some_and(|serial| *serial > applied)
    }

    /// Returns the message if it can be acted on now. `topic_of` knows the shard's members.
    pub fn admit(
        &mut self,
        message: ShardMessage,
        applied: u64,
        topic_of: impl FnOnce(MemberId) -> Option<TopicId>,
    ) -> Option<ShardMessage> {
        if !self.awaits_command(applied) && self.behind_command.is_empty() {
            return Some(message);
        }
        let is_settled = |topic| !self.is_unsettled(topic, applied);
        let request = match &message {
            ShardMessage::Client(_, request) => Some(request),
            ShardMessage::Disconnected(_) => return Some(message),
            _ => None,
        };
        let ordered = match request {
            Some(ToShard::Requests(Requests { connection, ops, .. })) => {
                Some((*connection, ops.iter().all(|op| is_settled(op.partition().topic()))))
            }
            Some(ToShard::GrantCredit(grant)) => {
                Some((grant.connection, topic_of(grant.member).is_some_and(is_settled)))
            }
            Some(ToShard::Take(take)) => Some((take.connection, is_settled(take.topic))),
            Some(ToShard::Resume(resume)) => Some((resume.connection, false)),
            Some(ToShard::StopWaiting(connection)) => Some((*connection, true)),
            // These change nothing that a command could rest on.
            Some(ToShard::Ask(_, ShardRequest::Group(_)) | ToShard::Pass(_))
            | Some(ToShard::Fetch(_) | ToShard::Watch(..) | ToShard::Fenced(..)) => {
                return Some(message);
            }
            _ => None,
        };
        if let Some((connection, is_unaffected)) = ordered {
            if is_unaffected && !self.queued.contains(&connection) {
                return Some(message);
            }
            self.queued.insert(connection);
        }
        self.behind_command.push_back(message);
        None
    }

    /// The next message that waited for a command, once that is applied.
    pub fn poll_message(&mut self, applied: u64) -> Option<ShardMessage> {
        if self.behind_command.is_empty() {
            self.queued.clear();
        }
        self.behind_command.pop_front_if(|_| self.barrier <= applied)
    }

    /// Gives the requests back if they can be carried out now.
    pub fn admit_requests(
        &mut self,
        correlation_id: u64,
        requests: Requests,
        pausing: bool,
    ) -> Option<Requests> {
        let publishes = || requests.ops.iter().any(|op| op.publish().is_some());
        if self.is_paused(requests.connection) || (pausing && publishes()) {
            self.paused.push_back((correlation_id, requests));
            return None;
        }
        Some(requests)
    }

    pub fn is_paused(&self, connection: ConnectionId) -> bool {
        self.paused.iter().any(|(_, requests)| requests.connection == connection)
    }

    pub fn poll_paused(&mut self) -> Option<(u64, Requests)> {
        self.paused.pop_front()
    }

    pub fn put_behind_paused(&mut self, message: ShardMessage) {
        self.behind_paused.push(message);
    }

    pub fn take_behind_paused(&mut self) -> Vec<ShardMessage> {
        std::mem::take(&mut self.behind_paused)
    }

    /// Drops what came over a session that has ended. Its fences are being removed, so such a
    /// publish could overtake one that was refused.
    pub fn handle_disconnect(&mut self, disconnect: Disconnect) {
        self.paused.retain(|(_, requests)| !disconnect.covers(requests.connection));
        self.behind_command.retain_mut(|message| match message {
            ShardMessage::Client(_, message) => {
                message.connection_mut().is_none_or(|connection| !disconnect.covers(*connection))
            }
            _ => true,
        });
    }

    /// Drops a closed connection's requests. To refuse them later would raise fences that nothing
    /// ever lifts.
    pub fn close(&mut self, connection: ConnectionId) {
        self.paused.retain(|(_, requests)| requests.connection != connection);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shard::fixtures::{CONNECTION, FROM, TOPIC, publishes};

    #[test]
    fn messages_keep_their_order_across_a_command() {
        let mut waitlist = Waitlist::default();
        assert!(waitlist.propose(4, 3, Some(TOPIC)) && !waitlist.propose(4, 3, None));
        assert!(waitlist.admit(ShardMessage::Inventory(1), 3, |_| None).is_none());
        assert!(waitlist.poll_message(3).is_none());
        assert!(
            waitlist.admit(ShardMessage::Inventory(2), 4, |_| None).is_none(),
            "it would overtake"
        );
        let polled = [(); 3].map(|()| waitlist.poll_message(4));
        assert!(matches!(
            polled,
            [Some(ShardMessage::Inventory(1)), Some(ShardMessage::Inventory(2)), None]
        ));
    }

    #[test]
    fn a_command_holds_back_its_own_topic_and_what_follows_on_that_connection() {
        let mut waitlist = Waitlist::default();
        let passes = |waitlist: &mut Waitlist, seqs, key| {
            let requests =
                Requests { connection: ConnectionId { key, ..CONNECTION }, ..publishes(7, seqs) };
            waitlist
                .admit(ShardMessage::Client(FROM, ToShard::Requests(requests)), 3, |_| None)
                .is_some()
        };
        waitlist.propose(4, 3, Some(TopicId(TOPIC.0 + 2)));
        assert!(passes(&mut waitlist, &[1], 1));
        waitlist.propose(5, 3, Some(TOPIC));
        assert!(!passes(&mut waitlist, &[2], 1) && !passes(&mut waitlist, &[], 1));
        assert!(passes(&mut waitlist, &[], 2));
    }

    #[test]
    fn a_paused_publish_holds_back_its_own_connection_and_no_other() {
        let mut waitlist = Waitlist::default();
        let other = ConnectionId { key: 9, ..CONNECTION };
        assert!(waitlist.admit_requests(0, publishes(7, &[1]), true).is_none());
        assert!(waitlist.admit_requests(0, publishes(7, &[]), true).is_none());
        let no_publish = Requests { connection: other, ..publishes(7, &[]) };
        assert!(waitlist.admit_requests(0, no_publish, true).is_some());
        waitlist.close(CONNECTION);
        assert!(waitlist.poll_paused().is_none());
    }
}

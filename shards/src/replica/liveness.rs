//! Remarks, which travel in the context of Raft's messages: the group's time, and signs of life on
//! a slow link.

use raft::StateRole;
use raft::eraftpb::{Message, MessageType};

use super::Replica;
use crate::model::Now;
use crate::stored::peer::Remark;
use crate::stored::{decode, encode};

/// A node that has just started must learn the time before it can lead, so votes carry it too.
fn tells_time(message: &Message) -> bool {
    use MessageType::{MsgHeartbeat, MsgRequestPreVoteResponse, MsgRequestVoteResponse};
    matches!(message.msg_type, MsgHeartbeat | MsgRequestPreVoteResponse | MsgRequestVoteResponse)
}

impl Replica {
    /// Part of a long frame has come from a peer. Its heartbeats, or its answers to them, wait
    /// behind that frame, so its bytes count as a sign of life instead.
    pub fn receiving(&mut self, peer: u64, now: Now) {
        self.now = now;
        self.transfers.fetcher.set_patience(peer, true);
        self.is_alive(peer);
        if self.node.raft.state == StateRole::Follower && self.leader() == Some(peer) {
            self.node.raft.election_elapsed = 0;
            // It promises nothing, so it need not wait for a write.
            self.send(vec![Message {
                msg_type: MessageType::MsgHeartbeatResponse,
                to: peer,
                term: self.term(),
                context: encode(&Remark::Receiving),
                ..Message::new()
            }]);
        }
    }

    fn is_alive(&mut self, peer: u64) {
        if let Some(follower) = self.followers.get_mut(&peer).filter(|f| !f.awaits_admission()) {
            follower.heard_ms = self.now.ms();
            self.node.raft.mut_prs().get_mut(peer).into_iter().for_each(|p| p.recent_active = true);
        }
    }

    pub(super) fn add_remark(&mut self, message: &mut Message) {
        if let Some(time_us) = self.clock.tell(self.now).filter(|_| tells_time(message)) {
            message.context = encode(&Remark::Time(time_us));
        }
    }

    /// Acts on a message's remark, and says whether Raft is to have the message.
    pub(super) fn take_remark(&mut self, message: &mut Message) -> bool {
        if !tells_time(message) && message.msg_type != MessageType::MsgHeartbeatResponse {
            return true;
        }
        match decode(&std::mem::take(&mut message.context)) {
            Some(Remark::Time(time_us)) if tells_time(message) => {
                self.clock.hear(time_us, self.now)
            }
            // Given this remark, Raft would send the long frame again.
            Some(Remark::Receiving) if message.term == self.term() => {
                self.is_alive(message.from);
                return false;
            }
            _ => {}
        }
        true
    }
}

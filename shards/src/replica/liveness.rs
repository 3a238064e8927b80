//! What replicas tell each other beside Raft's messages: the group's time, and signs of life on a
//! slow link.

use raft::StateRole;
use raft::eraftpb::{Message, MessageType};

use super::Replica;
use crate::model::Now;
use crate::stored::peer::PeerMessage;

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
            // This acknowledges nothing, so it need not wait for a write.
            self.outbox.push((peer, PeerMessage::Receiving { term: self.term() }.into()));
        }
    }

    fn is_alive(&mut self, peer: u64) {
        if let Some(follower) = self.followers.get_mut(&peer).filter(|f| !f.awaits_admission()) {
            follower.heard_ms = self.now.ms();
            if let Some(progress) = self.node.raft.mut_prs().get_mut(peer) {
                progress.recent_active = true;
            }
        }
    }

    /// A follower says that a long frame is still arriving. Raft is not told, or it would send that
    /// again.
    pub(super) fn on_receiving(&mut self, peer: u64, term: u64) {
        if term == self.term() {
            self.is_alive(peer);
        }
    }

    /// The group's time, if it goes with this message.
    pub(super) fn time_for(&mut self, message: &Message) -> Option<u64> {
        self.clock.tell(self.now).filter(|_| tells_time(message))
    }
}

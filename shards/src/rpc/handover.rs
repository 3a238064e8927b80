//! A leader's side of a handover, which no client may notice.
//!
//! The leader holds back what its routers send, commits all that it has begun, and only then asks
//! its successor to take over. If that succeeds, it *bounces* what it held: each request goes back to
//! its router untouched, for the new leader. If not, it carries those out itself.

use std::collections::{BTreeSet, VecDeque};

use crate::messages::internal::Envelope;
use crate::messages::remote::{Reply, RpcRequest};
use crate::messages::{ControllerMessage, Disconnect, ReplyTo, ShardMessage, ToController};
use crate::model::{ConnectionId, ShardId};
use crate::replication::{Replica, STALLED_MS};

/// How long it goes on serving, while its successor is still some way behind.
const CATCH_UP_MS: u64 = 500;
/// How long it waits for its own work to end.
const DRAIN_MS: u64 = 1000;
/// How long it serves after a handover has failed, before it tries again.
const REST_MS: u64 = 300;
/// How long it bounces requests afterwards. That ends before it could have to stand in.
const BOUNCING_MS: u64 = 1200;

/// How a message has come to a leader.
pub enum Passage {
    /// From its own node, so it never waits.
    Direct,
    /// Through a router, which will not miss it. It only keeps its place in line.
    Order,
    Request(ReplyTo),
    Flush(ReplyTo),
    Disconnect(Disconnect),
}

/// What a leader is sent.
pub trait Routed {
    fn passage(&self) -> Passage;
    /// The request as its router had it, if it is one.
    fn into_request(self, shard: ShardId) -> Option<RpcRequest>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// It serves. If it should hand over, `wanted_ms` says since when.
    Open {
        wanted_ms: Option<u64>,
    },
    Resting {
        until_ms: u64,
    },
    /// It waits for its own work, and then for the entry at `barrier` to be applied.
    Draining {
        until_ms: u64,
        barrier: Option<u64>,
    },
    Transferring,
    HandedOver {
        until_ms: u64,
    },
}

const OPEN: Stage = Stage::Open { wanted_ms: None };

pub struct Handover<M> {
    /// It means nothing for the catalog.
    shard: ShardId,
    stage: Stage,
    /// The term that is being handed over.
    term: u64,
    /// They are bounded by what each connection may have unanswered.
    held: VecDeque<M>,
    /// The sessions that have had a request bounced. No later one of theirs may overtake it.
    bounced: BTreeSet<ConnectionId>,
    replies: Vec<Envelope>,
}

impl<M: Routed> Handover<M> {
    pub fn new(shard: ShardId) -> Self {
        let (held, bounced, replies) = Default::default();
        Self { shard, stage: OPEN, term: 0, held, bounced, replies }
    }

    /// Gives a message back if it is to be acted on now.
    #[inline]
    pub fn admit(&mut self, message: M) -> Option<M> {
        let session_of = |from: ReplyTo| ConnectionId { key: 0, ..from.connection };
        match message.passage() {
            Passage::Direct => return Some(message),
            _ if self.is_holding() || !self.held.is_empty() => self.held.push_back(message),
            Passage::Order => return Some(message),
            Passage::Disconnect(disconnect) => {
                self.bounced.retain(|session| !disconnect.covers(*session));
                return Some(message);
            }
            Passage::Flush(from) => self.replies.push(Envelope::Reply(from, Reply::Flushed)),
            Passage::Request(from) => {
                let has_handed_over = matches!(self.stage, Stage::HandedOver { .. });
                if !has_handed_over && !self.bounced.contains(&session_of(from)) {
                    return Some(message);
                }
                self.bounced.insert(session_of(from));
                let bounce = |request| Envelope::Reply(from, Reply::Bounced(Box::new(request)));
                self.replies.extend(message.into_request(self.shard).map(bounce));
            }
        }
        None
    }

    fn is_holding(&self) -> bool {
        matches!(self.stage, Stage::Draining { .. } | Stage::Transferring)
    }

    /// Whether it waits for [`Handover::drained`].
    pub fn is_draining(&self) -> bool {
        matches!(self.stage, Stage::Draining { barrier: None, .. })
    }

    /// The leader has proposed all that its successor has to have.
    pub fn drained(&mut self, replica: &Replica) {
        if let Stage::Draining { barrier, .. } = &mut self.stage {
            *barrier = Some(replica.last_index());
        }
    }

    /// Takes the next step, if it can. Returns whether it did.
    pub fn advance(&mut self, replica: &mut Replica, now_ms: u64) -> bool {
        let (leads, rest) = (replica.is_leader(), Stage::Resting { until_ms: now_ms + REST_MS });
        let is_stalled = |replica: &Replica| replica.stalled_ms() >= STALLED_MS;
        let next = match self.stage {
            Stage::Open { wanted_ms } => match replica.successor() {
                None => OPEN,
                Some(successor)
                    if replica.is_close_behind(successor)
                        || wanted_ms.is_some_and(|since_ms| now_ms >= since_ms + CATCH_UP_MS) =>
                {
                    self.term = replica.term();
                    Stage::Draining { until_ms: now_ms + DRAIN_MS, barrier: None }
                }
                Some(_) => Stage::Open { wanted_ms: wanted_ms.or(Some(now_ms)) },
            },
            Stage::Draining { .. } | Stage::Transferring
                if !leads || replica.term() != self.term =>
            {
                Stage::HandedOver { until_ms: now_ms + BOUNCING_MS }
            }
            Stage::Draining { until_ms, barrier } => match replica.successor() {
                None => OPEN,
                Some(successor)
                    if barrier.is_some_and(|index| replica.applied() >= index)
                        || now_ms >= until_ms
                        || is_stalled(replica) =>
                {
                    replica.hand_over(successor);
                    Stage::Transferring
                }
                Some(_) => self.stage,
            },
            Stage::Transferring if replica.takes_proposals() => rest,
            Stage::HandedOver { .. } if replica.leading().is_some() => OPEN,
            Stage::HandedOver { until_ms } | Stage::Resting { until_ms } if now_ms >= until_ms => {
                OPEN
            }
            Stage::Transferring | Stage::HandedOver { .. } | Stage::Resting { .. } => self.stage,
        };
        std::mem::replace(&mut self.stage, next) != next
    }

    /// The messages that need wait no longer. Each has to be admitted again.
    pub fn take_released(&mut self) -> VecDeque<M> {
        if self.is_holding() { VecDeque::new() } else { std::mem::take(&mut self.held) }
    }

    pub fn drain_replies(&mut self) -> impl Iterator<Item = Envelope> {
        self.replies.drain(..)
    }
}

impl Routed for ShardMessage {
    #[inline]
    fn passage(&self) -> Passage {
        match *self {
            Self::Client(from, _) => Passage::Request(from),
            Self::Flush(from) => Passage::Flush(from),
            Self::Disconnected(disconnect) => Passage::Disconnect(disconnect),
            Self::FromCatalogLeader(..) => Passage::Order,
            _ => Passage::Direct,
        }
    }

    fn into_request(self, shard: ShardId) -> Option<RpcRequest> {
        if let Self::Client(_, request) = self {
            Some(RpcRequest::Shard(shard, request))
        } else {
            None
        }
    }
}

impl Routed for ControllerMessage {
    fn passage(&self) -> Passage {
        match *self {
            Self::Routed(from, _) => Passage::Request(from),
            Self::Flush(from) => Passage::Flush(from),
            Self::Client(ToController::Disconnected(disconnect)) => Passage::Disconnect(disconnect),
            _ => Passage::Direct,
        }
    }

    fn into_request(self, _: ShardId) -> Option<RpcRequest> {
        if let Self::Routed(_, request) = self {
            Some(RpcRequest::Controller(request))
        } else {
            None
        }
    }
}

//! What a connection sends to a shard or the controller, and what it is told.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::ask::{ReplyTo, ShardAnswer, ShardRequest};
use crate::catalog::{AdminAnswer, AdminRequest, CatalogSnapshot, Registration};
use crate::cluster::{Health, Map};
use crate::model::{ConnectionId, GroupId, MemberId, Origin, PartitionId, RequestError, ShardId};
use crate::partition::deliver::{CreditGrant, Next, Notice, Resume, Run, Window};
use crate::partition::fetch::{Fetch, Slices};
use crate::partition::publish::{Outcome, Requests};
use crate::queues::{Take, Taken};

/// From a connection to a shard.
#[derive(Debug, Serialize, Deserialize)]
pub enum ToShard {
    /// Publishes, ACKs and NACKs. Each gets one [`ToConnection::Answers`], in the order sent.
    Requests(Requests),
    /// Credit for one round of deliveries. Each gets one [`ToConnection::Delivered`], at once.
    GrantCredit(CreditGrant),
    /// A member that was called cannot grant credit now, so another should be called. It grants
    /// credit when it can.
    Pass(MemberId),
    /// The member gives back what it holds of a partition, under the epoch that was revoked.
    Yield { member: MemberId, partition: PartitionId, ownership_epoch: u64 },
    /// The broker stopped reading the member's connection, or went on. Leases that end meanwhile
    /// spend no attempt.
    Unread { member: MemberId, stopped: bool },
    /// The member is gone. It goes to every shard of the topic, after the member's last requests.
    Detach {
        member: MemberId,
        /// Whether its connection was lost, which spends an attempt, rather than left or closed by
        /// the broker's own stop or change of role.
        lost: bool,
    },
    /// Each gets one [`ToConnection::Fetched`].
    Fetch(Fetch),
    /// Asks for one [`ToConnection::Appended`], once any of these partitions has more than this
    /// sequence. It replaces the connection's last watch.
    Watch(ConnectionId, Vec<(PartitionId, u64)>),
    /// Each gets one [`ToConnection::Taken`], at once.
    Take(Take),
    /// The connection no longer waits to take, so another may have to be told instead.
    StopWaiting(ConnectionId),
    /// A connection has closed, so its retry fences and its watch can go.
    Closed(ConnectionId),
    /// From an RPC client: the publishes that a connection has to send again before any later ones,
    /// since they were refused elsewhere. `None` says that they are too many to remember.
    Fenced(ConnectionId, Option<Vec<(PartitionId, Origin)>>),
    /// Any other request. Each gets one [`ToConnection::ShardAnswer`], in any order.
    Ask(ReplyTo, ShardRequest),
    /// Gets one [`ToConnection::Resumed`], unless the shard has another leader by then.
    Resume(Box<Resume>),
}

impl ToShard {
    pub(crate) fn connection_mut(&mut self) -> Option<&mut ConnectionId> {
        match self {
            Self::Requests(Requests { connection, .. })
            | Self::GrantCredit(CreditGrant { connection, .. })
            | Self::Fetch(Fetch { connection, .. })
            | Self::Take(Take { connection, .. })
            | Self::Ask(ReplyTo { connection, .. }, _)
            | Self::Watch(connection, _)
            | Self::StopWaiting(connection)
            | Self::Closed(connection)
            | Self::Fenced(connection, _) => Some(connection),
            Self::Resume(resume) => Some(&mut resume.connection),
            Self::Pass(_) | Self::Yield { .. } | Self::Unread { .. } | Self::Detach { .. } => None,
        }
    }
}

/// From a connection to the controller.
#[derive(Debug, Serialize, Deserialize)]
pub enum ToController {
    /// Gets one [`ToConnection::Answer`]. A connection has at most one outstanding.
    Ask(ConnectionId, AdminRequest),
    /// A member's window changed; for reports only.
    Resized(MemberId, Window),
    /// A member left its group.
    Leave(MemberId),
    /// A connection that once asked to join has closed: all its members leave, pending ones too.
    Closed(ConnectionId),
    /// The same for all that came over a session.
    Disconnected(Disconnect),
    /// From an RPC client, as it opens a session: a connection's members under the last leader.
    Rejoin(ConnectionId, Vec<Registration>),
    /// That RPC client has no more of those. Its node has this many RPC clients.
    Rejoined(ConnectionId, u16),
}

impl ToController {
    pub(crate) fn connection_mut(&mut self) -> Option<&mut ConnectionId> {
        match self {
            Self::Ask(connection, _)
            | Self::Closed(connection)
            | Self::Rejoin(connection, _)
            | Self::Rejoined(connection, _) => Some(connection),
            Self::Resized(..) | Self::Leave(_) | Self::Disconnected(_) => None,
        }
    }
}

/// From a shard or the controller to a connection.
///
/// A message for a member can arrive before the [`AdminAnswer::Joined`] that names it.
#[derive(Debug, Serialize, Deserialize)]
pub enum ToConnection {
    /// The outcomes of the oldest unanswered [`Requests`] to `shard`, one for each op.
    Answers { shard: ShardId, outcomes: Vec<Outcome> },
    /// The shard has messages for the member. It says so again only after a
    /// [`ToConnection::Delivered`] with [`Next::Idle`] or [`Next::Loading`].
    Ready { member: MemberId, shard: ShardId },
    /// The same in a shared group, where others wait their turn: grant credit at once, or pass.
    Called { member: MemberId, shard: ShardId },
    /// Ends a credit grant. Credit that the runs did not use is the connection's again.
    Delivered {
        member: MemberId,
        shard: ShardId,
        runs: Vec<Run>,
        /// Nothing else may be delivered to the member until these have ended.
        alone: bool,
        next: Next,
    },
    /// Deliveries ended, for any reason, so their credit can be returned.
    Ended { member: MemberId, shard: ShardId, count: u32, value_bytes: u64 },
    /// A partition came to the member, or is being taken from it.
    Notice(Notice),
    /// The member's topic or group was deleted.
    Expelled(MemberId),
    /// The answer to [`ToShard::Fetch`].
    Fetched(Slices),
    /// Another fetch would have something new to say.
    Appended,
    /// The answer to [`ToShard::Take`].
    Taken(Result<Taken, RequestError>),
    /// This shard may have messages of this group now. Others wait their turn: take, or stop
    /// waiting.
    Available(ShardId, GroupId),
    /// The answer to [`ToController::Ask`].
    Answer(Result<AdminAnswer, RequestError>),
    /// From an RPC client, to one that has asked to join: what this shard gave out up to this
    /// leader epoch is void.
    Lost(ShardId, u64),
    /// Likewise: this shard is within reach now, under this leader epoch, and may have messages.
    Reached(ShardId, u64),
    /// Likewise: this shard, or else the controller, has forgotten the connection's members.
    Forgotten(Option<ShardId>),
    /// The answer to the [`ToShard::Ask`] with this correlation id.
    ShardAnswer(u64, Result<ShardAnswer, RequestError>),
    /// What the member has in flight from this shard, in all, and the assignments that it has lost.
    Resumed { member: MemberId, shard: ShardId, count: u32, value_bytes: u64, void: Vec<Notice> },
}

/// What an executor's connections are told.
#[derive(Debug)]
pub enum Event {
    /// A message for one connection, which may have closed since.
    Message(ConnectionId, ToConnection),
    /// The catalog from now on.
    Catalog(Arc<CatalogSnapshot>),
    Health(Health),
    /// The leaders, whenever they change.
    Map(Arc<Map>),
}

/// The end of one of an RPC client's sessions, or of all that it had to this node.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Disconnect {
    pub(crate) node_id: u64,
    pub(crate) core: u16,
    pub(crate) session: Option<u32>,
}

impl Disconnect {
    pub(crate) fn covers(&self, connection: ConnectionId) -> bool {
        (self.node_id, self.core) == (connection.node_id, connection.core)
            && self.session.is_none_or(|session| session == connection.session)
    }
}

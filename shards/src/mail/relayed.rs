//! Mail on its way between a connection or the controller, and a leader on any node.

use std::sync::Arc;

use super::internal::{ControllerMail, Envelope, FromShard, ShardMail};
use super::{AdminRequest, Event, ToConnection, ToController, ToShard};
use crate::model::{ConnectionId, Map, ShardId};

/// Anything that an executor's relay gets from its own node.
#[derive(Debug)]
pub enum RelayMail {
    /// From a connection, for a shard's leader.
    Shard(ConnectionId, ShardId, ToShard),
    /// From a connection, for the catalog's leader.
    Controller(ConnectionId, ToController),
    /// From the controller, which leads the catalog in this term, for a shard's leader.
    Order(ShardId, u64, ShardMail),
    /// From a leader on this node.
    Reply(ConnectionId, Reply),
    /// The leaders, whenever they change.
    Map(Arc<Map>),
}

/// From a relay to a leader.
#[derive(Debug)]
pub enum Letter {
    Shard(ShardId, ShardMail),
    Controller(ToController),
}

/// From a leader to a relay.
#[derive(Debug)]
pub enum Reply {
    Client(ToConnection),
    Overseer(FromShard),
}

/// The end of one of a relay's circuits, or of all that it had to this node.
#[derive(Clone, Copy, Debug)]
pub struct Severance {
    pub(crate) node_id: u64,
    pub(crate) core: u16,
    pub(crate) circuit: Option<u32>,
}

impl Severance {
    pub(crate) fn covers(&self, connection: ConnectionId) -> bool {
        (self.node_id, self.core) == (connection.node_id, connection.core)
            && self.circuit.is_none_or(|own| own == connection.circuit)
    }
}

impl From<Letter> for Envelope {
    fn from(letter: Letter) -> Self {
        match letter {
            Letter::Shard(shard, mail) => Self::Shard(shard, mail),
            Letter::Controller(mail) => Self::Controller(ControllerMail::Client(mail)),
        }
    }
}

impl Envelope {
    /// For a connection, wherever that is.
    pub fn for_connection(to: ConnectionId, mail: ToConnection) -> Self {
        match to.is_relayed() {
            true => Self::Reply(to, Reply::Client(mail)),
            false => Self::Core(to.core, Event::Mail(to, mail)),
        }
    }

    /// From a connection to a shard. One that began while the cluster was spread gives itself as `relayed`.
    pub fn for_shard(relayed: Option<ConnectionId>, shard: ShardId, mail: ToShard) -> Self {
        match relayed {
            Some(from) => Self::Relay(from.core, RelayMail::Shard(from, shard, mail)),
            None => Self::Shard(shard, ShardMail::Client(mail)),
        }
    }

    /// Likewise, to the controller. What a publish needs is asked of the node's own, so that writes
    /// go on while the catalog has no leader.
    pub fn for_controller(relayed: Option<ConnectionId>, mail: ToController) -> Self {
        use AdminRequest::{Directory, Localize, Resolve};
        let is_local = matches!(
            mail,
            ToController::Ask(_, Resolve(_) | Directory(_) | Localize(..))
                | ToController::Wanted(_)
        );
        match relayed.filter(|_| !is_local) {
            Some(from) => Self::Relay(from.core, RelayMail::Controller(from, mail)),
            None => Letter::Controller(mail).into(),
        }
    }
}

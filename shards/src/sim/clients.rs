//! A simulated client's connection, which plays the server's part as well.

use super::node::Node;
use super::{PARTITIONS, TOPIC, World};
use crate::messages::internal::Envelope;
use crate::messages::{AdminAnswer, AdminRequest, ToConnection, ToController, ToShard};
use crate::model::{ConnectionId, Route, ShardId};

/// A client gives up a connection on which it has waited this long for an answer.
const PATIENCE_MS: u64 = 1500;

pub trait Client {
    fn topic(&self) -> String {
        TOPIC.to_owned()
    }
    /// Starts afresh on a new connection.
    fn connected(&mut self, link: &mut Link<'_>);

    fn on_message(&mut self, message: ToConnection, link: &mut Link<'_>);
    fn act(&mut self, link: &mut Link<'_>);
    fn is_waiting(&self) -> bool;
    fn is_done(&self) -> bool;
    /// What the client's connection tells the shards when it closes.
    fn farewell(&mut self) -> Option<ToShard> {
        None
    }
}

/// What a client can do.
pub struct Link<'a> {
    pub world: &'a mut World,
    pub id: ConnectionId,
    pub route: &'a Route,
    node: usize,
    /// Set to drop the connection.
    pub hang_up: bool,
}

impl Link<'_> {
    pub fn send(&mut self, shard: ShardId, message: ToShard) {
        self.world.nodes[self.node].post(Envelope::for_shard(self.id, shard, message));
    }

    /// The shard's latest leader epoch, or `u64::MAX` if no node that the client can reach runs it.
    pub fn leader_epoch(&self, shard: ShardId) -> u64 {
        let leader_epoch =
            |node: &Node| node.shard(shard).map(|(_, shard)| shard.state().leader_epoch);
        self.world.nodes.iter().map(leader_epoch).max().flatten().unwrap_or(u64::MAX)
    }

    pub fn ask(&mut self, request: AdminRequest) {
        let message = ToController::Ask(self.id, request);
        self.world.nodes[self.node].post(Envelope::for_controller(self.id, message));
    }
}

pub struct Line {
    id: ConnectionId,
    /// The incarnation of the node that it is connected to.
    peer: Option<u64>,
    route: Option<Route>,
    heard_ms: u64,
}

impl Line {
    pub fn new(number: usize) -> Self {
        Self { id: ConnectionId::new(0, number << 32), peer: None, route: None, heard_ms: 0 }
    }

    pub fn step(&mut self, client: &mut dyn Client, world: &mut World) {
        let Some(node) =
            self.peer.and_then(|life| world.nodes.iter().position(|node| node.incarnation == life))
        else {
            return self.dial(client.topic(), world);
        };
        let mut hang_up = world.is_stormy() && world.one_in(400);
        for message in world.nodes[node].to_clients.remove(&self.id.key).unwrap_or_default() {
            self.heard_ms = world.ms;
            let is_first = self.route.is_none();
            if let (true, ToConnection::Answer(Ok(AdminAnswer::Topic { route, .. }))) =
                (is_first, &message)
            {
                world.oracle.declared(route);
                self.route = Some(route.clone());
            }
            let Some(route) = &self.route else { return self.close(client, world, node) };
            let mut link = Link { world, id: self.id, route, node, hang_up };
            if is_first {
                client.connected(&mut link)
            } else {
                client.on_message(message, &mut link)
            }
            hang_up |= link.hang_up;
        }
        if let Some(route) = self.route.as_ref().filter(|_| !hang_up) {
            self.heard_ms = if client.is_waiting() { self.heard_ms } else { world.ms };
            let mut link = Link { world, id: self.id, route, node, hang_up: false };
            client.act(&mut link);
            hang_up = link.hang_up;
        }
        let patience_ms = PATIENCE_MS * world.network.bytes_per_ms.map_or(1, |_| 10);
        if hang_up || world.ms - self.heard_ms > patience_ms {
            self.close(client, world, node);
        }
    }

    fn dial(&mut self, name: String, world: &mut World) {
        let at = world.rng.usize(..world.nodes.len());
        let node = &mut world.nodes[at];
        (self.peer, self.route) = (None, None);
        if node.running().is_some() {
            (self.id.key, self.peer, self.heard_ms) =
                (self.id.key + 1, Some(node.incarnation), world.ms);
            let request = AdminRequest::Declare { name, partitions: PARTITIONS };
            node.post(Envelope::for_controller(self.id, ToController::Ask(self.id, request)));
        }
    }

    fn close(&mut self, client: &mut dyn Client, world: &mut World, node: usize) {
        for shard in self.route.iter().flat_map(Route::distinct_shards) {
            for message in client.farewell().into_iter().chain([ToShard::Closed(self.id)]) {
                world.nodes[node].post(Envelope::for_shard(self.id, shard, message));
            }
        }
        world.nodes[node].post(Envelope::for_controller(self.id, ToController::Closed(self.id)));
        self.peer = None;
    }
}

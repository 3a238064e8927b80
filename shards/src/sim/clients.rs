//! A simulated client's connection, which plays the server's part as well.

use super::{PARTITIONS, TOPIC, World};
use crate::mail::internal::{ControllerMail, Envelope, ShardMail};
use crate::mail::{AdminAnswer, AdminRequest, ToConnection, ToController, ToShard};
use crate::model::{ConnectionId, Role, Route, ShardId};

/// A connection that is owed an answer for this long is given up.
const PATIENCE_MS: u64 = 1500;

pub trait Client {
    fn topic(&self) -> String {
        TOPIC.to_owned()
    }
    /// Starts afresh on a new connection.
    fn connected(&mut self, link: &mut Link<'_>);
    /// `committing` says that the sender could commit when it sent this.
    fn on_mail(&mut self, mail: ToConnection, committing: bool, link: &mut Link<'_>);
    fn act(&mut self, link: &mut Link<'_>);
    fn is_waiting(&self) -> bool;
    fn is_done(&self) -> bool;
    /// What its connection tells the shards on closing.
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
    pub fn send(&mut self, shard: ShardId, mail: ToShard) {
        self.world.nodes[self.node].post(Envelope::Shard(shard, ShardMail::Client(mail)), false);
    }

    pub fn is_first_release(&self) -> bool {
        self.world.nodes[self.node].is_first_release
    }

    /// That of one of the node's shards, or one above any if the node has stopped.
    pub fn era(&self, shard: ShardId) -> u64 {
        let running = self.world.nodes[self.node].running();
        running
            .map_or(u64::MAX, |own| own.shards[usize::from(shard.0)].driver.parts().1.state().era)
    }

    pub fn ask(&mut self, request: AdminRequest) {
        tell(self.world, self.node, ToController::Ask(self.id, request));
    }
}

fn tell(world: &mut World, node: usize, mail: ToController) {
    world.nodes[node].post(Envelope::Controller(ControllerMail::Client(mail)), false);
}

pub struct Line {
    id: ConnectionId,
    /// The node's incarnation.
    peer: Option<u64>,
    route: Option<Route>,
    heard_ms: u64,
}

impl Line {
    pub fn new(number: usize) -> Self {
        Self {
            id: ConnectionId { core: 0, key: number << 32 },
            peer: None,
            route: None,
            heard_ms: 0,
        }
    }

    pub fn step(&mut self, client: &mut dyn Client, world: &mut World) {
        let Some(node) =
            self.peer.and_then(|life| world.nodes.iter().position(|node| node.incarnation == life))
        else {
            return self.dial(client.topic(), world);
        };
        let mut hang_up = world.nodes[node].health.role == Role::Follower
            || (world.is_stormy() && world.one_in(400));
        for (mail, committing) in world.nodes[node].mail.remove(&self.id.key).unwrap_or_default() {
            self.heard_ms = world.ms;
            let is_first = self.route.is_none();
            if let (true, ToConnection::Answer(Ok(AdminAnswer::Topic { route, .. }))) =
                (is_first, &mail)
            {
                world.oracle.declared(route);
                self.route = Some(route.clone());
            }
            let Some(route) = &self.route else { return self.close(client, world, node) };
            let mut link = Link { world, id: self.id, route, node, hang_up };
            if is_first {
                client.connected(&mut link)
            } else {
                client.on_mail(mail, committing, &mut link)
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
        let node = world.rng.usize(..world.nodes.len());
        (self.peer, self.route) = (None, None);
        if world.nodes[node].running().is_some() && world.nodes[node].health.role != Role::Follower
        {
            (self.id.key, self.peer, self.heard_ms) =
                (self.id.key + 1, Some(world.nodes[node].incarnation), world.ms);
            tell(
                world,
                node,
                ToController::Ask(self.id, AdminRequest::Declare { name, partitions: PARTITIONS }),
            );
        }
    }

    fn close(&mut self, client: &mut dyn Client, world: &mut World, node: usize) {
        for shard in (0..super::SHARDS).map(ShardId).filter(|_| self.route.is_some()) {
            for mail in client.farewell().into_iter().chain([ToShard::Closed(self.id)]) {
                world.nodes[node].post(Envelope::Shard(shard, ShardMail::Client(mail)), false);
            }
        }
        tell(world, node, ToController::Closed(self.id));
        self.peer = None;
    }
}

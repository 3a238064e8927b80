//! What the connections of one executor share. It does no I/O: mail waits here to be posted.

use std::sync::Arc;

use mortarmq::protocol::{
    ErrorCode, Op, {self},
};
use mortarmq_shards::mail::{
    Requests, ToController, ToShard, {self},
};
use mortarmq_shards::model::report::Filter;
use mortarmq_shards::model::{ConnectionId, Health, Refusal, Role, Route, ShardId, TopicId};

use super::Server;
use super::answers::Answers;
use crate::admin::commands::NodeFacts;

pub enum Post {
    Shard(ShardId, ToShard),
    Admin(ToController),
    Listing(Filter, super::listings::Request),
}

#[derive(Default)]
pub struct Draft {
    pub ops: Vec<mail::Op>,
    pub contents: Vec<u8>,
}

/// The requests of the connection that is being read, by shard.
#[derive(Default)]
pub struct Drafts {
    drafts: Vec<Draft>,
    open: Vec<ShardId>,
    /// The size of the read that they come from.
    pub hint_bytes: usize,
}

impl Drafts {
    #[inline]
    pub fn to(&mut self, shard: ShardId) -> &mut Draft {
        let at = usize::from(shard.0);
        if self.drafts.get(at).is_none_or(|draft| draft.ops.is_empty()) {
            self.drafts.resize_with(self.drafts.len().max(at + 1), Draft::default);
            self.open.push(shard);
            let ops = self.share_bytes() / 128 + 1;
            self.drafts[at].ops.reserve(ops);
        }
        &mut self.drafts[at]
    }

    pub fn share_bytes(&self) -> usize {
        self.hint_bytes / self.drafts.len().max(1)
    }
}

pub struct Desk {
    pub server: Arc<Server>,
    pub health: Health,
    /// How often the node has become a follower, and whose it was last.
    pub demotions: (u64, u64),
    pub now_ms: u64,
    /// By the id that clients use.
    pub routes: Vec<Option<Box<Route>>>,
    pub drafts: Drafts,
    pub posts: Vec<Post>,
    pub budget: Budget,
    /// Where each topic's next message with no key and no producer goes.
    pub turns: fnv::FnvHashMap<u16, u16>,
}

impl Desk {
    pub fn new(server: Arc<Server>, executors: u16) -> Self {
        Self {
            budget: Budget {
                limit: server.buffer_bytes / usize::from(executors),
                used: 0,
                overdrawn_by: None,
            },
            server,
            health: Health::STARTING,
            demotions: (0, 0),
            now_ms: 0,
            routes: Vec::new(),
            drafts: Drafts::default(),
            posts: Vec::new(),
            turns: Default::default(),
        }
    }

    /// Says whether the node has just become a follower.
    pub fn set_health(&mut self, health: Health) -> bool {
        let before = std::mem::replace(&mut self.health, health);
        let demoted = health.role == Role::Follower && before.role != Role::Follower;
        if demoted {
            self.demotions = (self.demotions.0 + 1, health.leader_id.unwrap_or(0));
        }
        demoted
    }

    pub fn learn(&mut self, route: Route) {
        let at = usize::from(route.wire_id);
        self.routes.resize_with(self.routes.len().max(at + 1), || None);
        self.routes[at] = Some(Box::new(route));
    }

    pub fn forget(&mut self, topic: TopicId) {
        self.routes
            .iter_mut()
            .for_each(|route| _ = route.take_if(|route| route.topic.declared() == topic));
    }

    /// Posts the drafts: one batch for each shard.
    pub fn post_drafts(&mut self, connection: ConnectionId, answers: &mut Answers) {
        for shard in self.drafts.open.drain(..) {
            let Draft { ops, contents } =
                std::mem::take(&mut self.drafts.drafts[usize::from(shard.0)]);
            answers.sent(
                shard,
                256 + contents.len()
                    + ops.len() * (size_of::<mail::Op>() + size_of::<mail::Outcome>()),
            );
            self.posts.push(Post::Shard(
                shard,
                ToShard::Requests(Requests { connection, ops, contents }),
            ));
        }
    }

    /// The refusal of a node that follows another.
    pub fn redirection(&self) -> Option<Refusal> {
        self.health.leader_id.filter(|_| self.health.role == Role::Follower).map(Refusal::NotLeader)
    }

    pub fn refuse(&self, output: &mut Vec<u8>, op: Op, refusal: Refusal) {
        let message = match refusal {
            Refusal::NotLeader(leader) => {
                let address =
                    self.server.addresses.get(&leader).map_or("unknown", |own| &own.client);
                format!("leader={address} {refusal}")
            }
            _ => refusal.to_string(),
        };
        error(output, crate::refusal::code(refusal), op, &message);
    }

    pub fn facts(&self) -> NodeFacts {
        self.server.facts(self.health)
    }
}

pub fn error(output: &mut Vec<u8>, code: ErrorCode, request_op: Op, message: &str) {
    protocol::Refusal { code, request_op, message }.encode(output);
}

/// The memory for the executor's connections. Past it each still gets a little, so that small
/// requests go on; and one at a time gets what it needs, so that large ones cannot deadlock.
pub struct Budget {
    limit: usize,
    pub used: usize,
    overdrawn_by: Option<ConnectionId>,
}

impl Budget {
    pub fn has_room(&self) -> bool {
        self.used < self.limit
    }

    /// Whether a connection may take more for one large frame.
    pub fn grant(&mut self, connection: ConnectionId) -> bool {
        self.has_room() || *self.overdrawn_by.get_or_insert(connection) == connection
    }

    pub fn release(&mut self, connection: ConnectionId) {
        self.overdrawn_by.take_if(|holder| *holder == connection);
    }
}

//! One relay's way to one Raft group's leader, and the mail that waits for it.

use std::collections::VecDeque;

use fnv::FnvHashMap;

use super::debts::Debts;
use super::post::{Post, Postbag};
use crate::mail::internal::ShardMail;
use crate::mail::relayed::{Letter, Reply};
use crate::mail::{AdminRequest, Severance, ToController, ToShard};
use crate::model::{ConnectionId, GroupName};

/// Mail waits this long for a new leader, which is enough for an election. After that it is refused.
const HOLD_MS: u64 = 1500;
/// Publishes wait while this much of them is unanswered, which bounds what the leader's node holds.
pub(super) const WINDOW_BYTES: usize = 4 << 20;

/// A circuit while it is open.
#[derive(Clone, Copy)]
pub struct Line {
    pub node_id: u64,
    pub era: u64,
    /// Goes into every connection's address, and so tells which circuit an answer is for.
    pub number: u32,
}

pub struct Circuit {
    group: GroupName,
    line: Option<Line>,
    /// The node that the last one went to.
    last_node: Option<u64>,
    closed_ms: u64,
    /// It is bounded by what each connection may have unanswered.
    held: VecDeque<(ConnectionId, Post)>,
    /// How much of that is from each connection, whose later mail must not overtake it.
    holders: FnvHashMap<ConnectionId, usize>,
    debts: Debts,
}

fn publishes(post: &Post) -> bool {
    matches!(post, Post::Shard(ToShard::Requests(own)) if own.ops.iter().any(|op| op.publish().is_some()))
}

impl Circuit {
    pub fn new(group: GroupName, now_ms: u64) -> Self {
        let (held, holders) = Default::default();
        Self {
            group,
            line: None,
            last_node: None,
            closed_ms: now_ms,
            held,
            holders,
            debts: Debts::new(group),
        }
    }

    pub fn line(&self) -> Option<Line> {
        self.line
    }

    /// Has mail wait as it does for an election.
    pub fn expect_leader(&mut self, now_ms: u64) {
        (self.closed_ms, self.last_node) = (now_ms, None);
    }

    /// Returns the node that it last went to.
    pub fn open(&mut self, line: Line, bag: &mut Postbag) -> Option<u64> {
        self.line = Some(line);
        for (from, fence) in self.debts.fences().hand_over() {
            bag.send(line.node_id, self.letter(line, from, Post::Shard(fence), bag.node_id));
        }
        self.last_node.replace(line.node_id)
    }

    /// Gives the answers that are owed, if it was open.
    pub fn close(
        &mut self,
        core: u16,
        is_reached: impl Fn(u64) -> bool,
        now_ms: u64,
        bag: &mut Postbag,
    ) -> Option<Line> {
        let line = self.line.take()?;
        let severance = Severance { node_id: bag.node_id, core, circuit: Some(line.number) };
        if is_reached(line.node_id) {
            bag.send(
                line.node_id,
                match self.group {
                    GroupName::Catalog => Letter::Controller(ToController::Severed(severance)),
                    GroupName::Shard(shard) => Letter::Shard(shard, ShardMail::Severed(severance)),
                },
            );
        }
        self.closed_ms = now_ms;
        for (from, post) in self.debts.take_transfers() {
            self.send(from, post, now_ms, bag);
        }
        self.debts.refuse_all(bag);
        Some(line)
    }

    /// Says whether the mail has to wait.
    pub fn send(&mut self, from: ConnectionId, post: Post, now_ms: u64, bag: &mut Postbag) -> bool {
        let waits = match (&post, self.line) {
            // A member has one loan out at a time, which its other shards are waiting for.
            (Post::Shard(ToShard::Lend(_)), None) => false,
            _ if self.holders.contains_key(&from) => true,
            _ => self.must_wait(&post, now_ms) || (!self.held.is_empty() && publishes(&post)),
        };
        if waits {
            *self.holders.entry(from).or_default() += 1;
            self.held.push_back((from, post));
        } else {
            self.pass_on(from, post, bag);
        }
        waits
    }

    /// Passes on what need wait no longer, and says whether anything is left.
    pub fn release(&mut self, now_ms: u64, bag: &mut Postbag) -> bool {
        while self.held.front().is_some_and(|(_, post)| !self.must_wait(post, now_ms))
            && let Some((from, post)) = self.held.pop_front()
        {
            if *self.holders.entry(from).and_modify(|count| *count -= 1).or_default() == 0 {
                self.holders.remove(&from);
            }
            self.pass_on(from, post, bag);
        }
        !self.held.is_empty()
    }

    pub fn due_ms(&self) -> Option<u64> {
        self.line.is_none().then_some(self.closed_ms + HOLD_MS)
    }

    pub fn on_reply(&mut self, to: ConnectionId, reply: Reply, bag: &mut Postbag) {
        self.debts.pay(to, reply, bag);
    }

    fn must_wait(&self, post: &Post, now_ms: u64) -> bool {
        match self.due_ms() {
            Some(due_ms) => now_ms < due_ms,
            None => self.debts.bytes() >= WINDOW_BYTES && publishes(post),
        }
    }

    fn pass_on(&mut self, from: ConnectionId, post: Post, bag: &mut Postbag) {
        use AdminRequest::{ClusterStatus, Lookup};
        match (self.line, post) {
            (Some(line), post) => {
                self.debts.note(from, &post);
                bag.send(line.node_id, self.letter(line, from, post, bag.node_id));
            }
            // The node's own controller can say what it last knew.
            (
                None,
                Post::Controller(mail @ ToController::Ask(_, Lookup { .. } | ClusterStatus)),
            ) => {
                bag.push(Letter::Controller(mail).into());
            }
            (None, post) => {
                self.debts.note(from, &post);
                self.debts.refuse_all(bag);
            }
        }
    }

    fn letter(&self, line: Line, from: ConnectionId, post: Post, node_id: u64) -> Letter {
        let from = ConnectionId { node_id, circuit: line.number, ..from };
        match (self.group, post) {
            (GroupName::Shard(shard), Post::Shard(mut mail)) => {
                mail.connection_mut().into_iter().for_each(|own| *own = from);
                Letter::Shard(shard, ShardMail::Client(mail))
            }
            (GroupName::Shard(shard), Post::Order(term, mail)) => {
                Letter::Shard(shard, ShardMail::Overseen(from, term, Box::new(mail)))
            }
            (_, Post::Controller(mut mail)) => {
                if let ToController::Ask(own, _) | ToController::Closed(own) = &mut mail {
                    *own = from;
                }
                Letter::Controller(mail)
            }
            (GroupName::Catalog, post) => unreachable!("{post:?} is for a shard"),
        }
    }
}

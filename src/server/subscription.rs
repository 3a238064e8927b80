//! One subscription: lends its credit to the shards that have messages, and frames what comes back.

use std::collections::VecDeque;

use mortarmq::protocol::{DeliveryRef, Headers, Msg, MsgOptions};
use mortarmq_shards::mail::{Joined, Loan, Next, Run, ToShard};
use mortarmq_shards::model::{ConnectionId, ShardId};

use super::credit::Credit;
use super::desk::{Desk, Post};

/// One loan brings about this much, and no single larger value unless the shard has announced it.
/// It is several reads' worth, so that a consumer outruns its producers and stays in the cache.
pub const LOAN_BYTES: u64 = 1 << 20;
/// The same, while the executor's memory is spent.
const FRUGAL_LOAN_BYTES: u64 = 16 << 10;
/// A shard's turn is at least this many messages.
const SHARE_MIN: u32 = 8;

/// What a PULL may still be given.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    pub count: u32,
    pub value_bytes: u64,
    /// Whether it has been given anything.
    pub served: bool,
}

#[derive(Debug)]
pub struct Subscription {
    pub joined: Joined,
    pub shards: Vec<ShardId>,
    pub stream: bool,
    pub credit: Credit,
    /// The shards that have messages, in the order of their turns.
    ready: VecDeque<ShardId>,
    /// What the first of them waits for.
    blocked: Option<Next>,
    /// The shards that are reading from disk.
    pub loading: Vec<ShardId>,
    /// The memory set aside for the loan that is out, if one is.
    pub lent_bytes: Option<usize>,
    /// A delivery that must stay alone is in flight.
    alone: bool,
    pub demand: Option<Demand>,
}

/// Why no loan went out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pause {
    /// One is out already, or has just gone.
    Lent,
    NoMessages,
    NoCredit,
    NoDemand,
    NoMemory,
}

impl Subscription {
    pub fn new(joined: Joined, stream: bool, credit: Credit) -> Self {
        let (shards, (ready, loading)) = (joined.route.distinct_shards(), Default::default());
        Self {
            joined,
            shards,
            stream,
            credit,
            ready,
            blocked: None,
            loading,
            lent_bytes: None,
            alone: false,
            demand: None,
        }
    }

    pub fn on_ready(&mut self, shard: ShardId) {
        self.loading.retain(|loading| *loading != shard);
        if !self.ready.contains(&shard) {
            self.ready.push_back(shard);
        }
    }

    /// What a shard waited for may have gone with a partition, or be behind a retry now.
    pub fn unblock(&mut self) {
        self.blocked = None;
    }

    pub fn lend(&mut self, connection: ConnectionId, desk: &mut Desk) -> Pause {
        if self.lent_bytes.is_some() {
            return Pause::Lent;
        }
        self.credit.return_if_due(desk.now_ms);
        let idle = self.credit.is_idle();
        if (idle && (self.alone || self.blocked.is_some())) || self.demand.is_some() {
            self.credit.return_now();
        }
        self.alone &= !idle;
        let (count, bytes) = self.credit.free();
        let demand = self.demand.or(self.stream.then_some(Demand {
            count,
            value_bytes: bytes,
            served: false,
        }));
        let wanted = match self.blocked {
            Some(Next::Wants(wanted)) => wanted.into(),
            _ => 0,
        };
        let covered = idle || (self.blocked != Some(Next::Alone) && wanted <= bytes);
        let demand = match demand {
            _ if self.alone || count == 0 || bytes == 0 || !covered => return Pause::NoCredit,
            Some(demand)
                if demand.count > 0 && !(demand.served && demand.value_bytes < wanted.max(1)) =>
            {
                demand
            }
            _ => return Pause::NoDemand,
        };
        let Some(&shard) = self.ready.front() else { return Pause::NoMessages };
        let usual = if desk.budget.has_room() { LOAN_BYTES } else { FRUGAL_LOAN_BYTES };
        if wanted > usual && !desk.budget.grant(connection) {
            return Pause::NoMemory;
        }
        let most = wanted.max(usual);
        let value_bytes = bytes.min(demand.value_bytes).min(most);
        let loan = Loan {
            connection,
            member: self.joined.member,
            count: count
                .div_ceil(self.ready.len() as u32)
                .max(SHARE_MIN)
                .min(count)
                .min(demand.count),
            value_bytes,
            first_bytes: if demand.served { value_bytes } else { bytes.min(most) },
            idle: idle && !demand.served && self.blocked.take().is_some(),
            stored_bytes: usual,
        };
        self.ready.pop_front();
        (self.lent_bytes, self.blocked) = (Some(most as usize), None);
        desk.posts.push(Post::Shard(shard, ToShard::Lend(loan)));
        Pause::Lent
    }

    pub fn on_delivered(&mut self, shard: ShardId, runs: &[Run], alone: bool, next: Next) {
        (self.lent_bytes, self.alone) = (None, self.alone || alone);
        for run in runs {
            self.credit.spend(run.count, run.value_bytes);
            if let Some(demand) = &mut self.demand {
                let value_bytes = demand.value_bytes.saturating_sub(run.value_bytes);
                *demand = Demand { count: demand.count - run.count, value_bytes, served: true };
            }
        }
        self.loading.retain(|loading| *loading != shard);
        match next {
            Next::Idle => {}
            Next::Loading => self.loading.push(shard),
            Next::More => self.on_ready(shard),
            // It had its turn, and will say again what it wants when the next comes.
            Next::Wants(_) | Next::Alone if !runs.is_empty() && !self.ready.is_empty() => {
                self.on_ready(shard)
            }
            Next::Wants(_) | Next::Alone => {
                self.ready.retain(|ready| *ready != shard);
                self.ready.push_front(shard);
                self.blocked = Some(next);
            }
        }
    }

    /// Appends a MSG for each message of a run.
    pub fn frame(&self, subscription_id: u16, run: &Run, extended: bool, output: &mut Vec<u8>) {
        output.reserve(run.value_bytes as usize + 70 * run.count as usize);
        let timestamp =
            MsgOptions::NONE.appended_unix_us(extended.then_some(run.batch.header.appended_us));
        for (delivery_id, message) in (run.first_delivery_id..).zip(run.messages()) {
            let content = message.content;
            let options = match extended && !content.headers.is_empty() {
                true => timestamp.headers(Headers::parse(content.headers).unwrap_or_default()),
                false => timestamp,
            };
            let delivery = DeliveryRef {
                subscription_id,
                topic_id: self.joined.route.wire_id,
                partition: run.partition.number(),
                sequence: message.sequence,
                delivery_id,
                ownership_epoch: run.ownership_epoch,
            };
            let (producer_id, producer_seq) = (message.origin.producer, message.origin.seq);
            let (key, value) = (content.key, content.value);
            Msg { delivery, attempt: run.attempt, producer_id, producer_seq, key, value, options }
                .encode(output);
        }
    }
}

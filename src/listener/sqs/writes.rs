//! The publishes, acks and nacks of one call, which go to each shard together.

use std::collections::BTreeMap;

use mortarmq_shards::content::message::Content;
use mortarmq_shards::messages::{ToConnection, ToShard};
use mortarmq_shards::model::{MemberId, Origin, PartitionId, RequestError, Route, ShardId};
use mortarmq_shards::partition::publish::{
    AckKind, Disposition, Extras, Op, Outcome, Publish, Requests,
};

use super::handle::Handle;
use crate::listener::session::Port;
use crate::listener::session::keys::{self, Placed};

#[derive(Default)]
pub struct ShardWrites {
    /// Each shard's ops, and their contents.
    by_shard: BTreeMap<ShardId, (Vec<Op>, Vec<u8>)>,
    order: Vec<ShardId>,
}

impl ShardWrites {
    /// Adds a message, and returns its partition. If it has no key, `turn` picks that.
    pub async fn publish(
        &mut self,
        port: &Port,
        route: &Route,
        content: Content<'_>,
        extras: Extras,
        turn: usize,
    ) -> Result<PartitionId, RequestError> {
        let Placed { partition: number, misplaced, .. } = match content.key {
            [] => Placed { partition: (turn % route.shards.len()) as u16, ..Placed::default() },
            key => keys::place(port, route, key, extras).await?,
        };
        let (ops, contents) = self.add_to(route.shards[usize::from(number)]);
        let (partition, content_bytes) = (route.topic.partition(number), content.encode(contents));
        let publish = Publish { partition, origin: Origin::default(), content_bytes };
        ops.push(Op::Job(publish, Extras { misplaced, ..extras }));
        Ok(partition)
    }

    pub fn settle(&mut self, shard: ShardId, handle: Handle, ack_kind: AckKind) {
        self.add_to(shard).0.push(Op::Disposition(Disposition {
            member: MemberId::NOBODY,
            group: handle.group,
            partition: handle.partition,
            sequence: handle.sequence,
            delivery_id: handle.delivery_id,
            ownership_epoch: 0,
            ack_kind,
        }));
    }

    fn add_to(&mut self, shard: ShardId) -> &mut (Vec<Op>, Vec<u8>) {
        self.order.push(shard);
        self.by_shard.entry(shard).or_default()
    }

    /// The outcomes in order, once each is durable or refused.
    pub async fn commit(self, port: &Port) -> Vec<Result<Outcome, RequestError>> {
        let (count, mut answers) = (self.by_shard.len(), BTreeMap::new());
        for (shard, (ops, contents)) in self.by_shard {
            let requests = Requests { connection: port.id, ops, contents };
            port.tell_shard(shard, ToShard::Requests(requests));
        }
        while answers.len() < count {
            if let ToConnection::Answers { shard, outcomes } =
                port.next_message(|message| matches!(message, ToConnection::Answers { .. })).await
            {
                answers.insert(shard, outcomes.into_iter());
            }
        }
        let next = |shard| match answers.get_mut(&shard).and_then(Iterator::next) {
            Some(Outcome::Refused(error)) => Err(error),
            outcome => Ok(outcome.expect("each op has an outcome")),
        };
        self.order.into_iter().map(next).collect()
    }
}

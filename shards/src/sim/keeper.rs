//! A writer to a compacted topic. Every replica and every backup must hold the same keys and values
//! as a plain map would.

use std::collections::BTreeMap;

use futures_lite::future::block_on;
use mortarmq_storage::Log;

use super::clients::{Client, Link};
use crate::content::kafka::as_native;
use crate::content::message::{Content, Messages};
use crate::messages::{
    AdminAnswer, AdminRequest, Op, Outcome, Publish, Requests, ToConnection, ToShard,
};
use crate::model::{LimitsChange, Origin, PartitionId};
use crate::state::ShardState;

pub const COMPACTED: &str = "compacted";
const KEYS: u8 = 24;

/// A key and its value. An empty value deletes the key.
type Write = (u8, Vec<u8>);

/// The writes that have a receipt, by partition and sequence.
#[derive(Default)]
pub struct Writes(BTreeMap<(u16, u64), Write>);

fn fold<'a>(writes: impl Iterator<Item = &'a Write>) -> BTreeMap<u8, &'a [u8]> {
    let mut map: BTreeMap<_, _> = writes.map(|(key, value)| (*key, &value[..])).collect();
    map.retain(|_, value| !value.is_empty());
    map
}

impl Writes {
    /// Checks a replica that has no damage. Says whether nothing is left there to compact.
    pub fn check(&self, id: PartitionId, state: &ShardState, log: &Log) -> bool {
        let (mut found, mut next) = (BTreeMap::new(), 1);
        for piece in state.layers.pieces(id) {
            while let Some(from) = state.readable_from(piece.stream, next) {
                let batches =
                    block_on(log.read(piece.stream, from, 1 << 20)).expect("it was just read");
                next = batches.last().expect("it is retained").header.last() + 1;
                for message in
                    block_on(as_native(batches, from, usize::MAX)).iter().flat_map(Messages::of)
                {
                    let write = (message.content.key[0], message.content.value.to_vec());
                    found.extend((message.sequence >= from).then_some((message.sequence, write)));
                }
            }
        }
        let partition = &state.partitions[&id];
        let sent = self.0.range((id.number(), 0)..=(id.number(), partition.last));
        let mut sent: BTreeMap<_, _> =
            sent.map(|((_, sequence), write)| (*sequence, write)).collect();
        for (sequence, write) in &found {
            assert_eq!(
                *sent.entry(*sequence).or_insert(write),
                write,
                "another message is at {sequence}"
            );
        }
        assert_eq!(partition.trimmed, 0, "the start of a compacted partition moved");
        // The last write may have been stored and compacted away while its receipt was lost.
        if sent.len() as u64 == partition.last && partition.abandoned.is_empty() {
            assert_eq!(fold(found.values()), fold(sent.into_values()), "a key was lost or revived");
        }
        !state.is_compacted(id.topic()) || found.len() == fold(found.values()).len()
    }
}

#[derive(Default)]
pub struct Keeper {
    seq: u64,
    unanswered: Option<Write>,
    is_configured: bool,
    waiting: bool,
}

impl Client for Keeper {
    fn topic(&self) -> String {
        COMPACTED.to_owned()
    }

    fn connected(&mut self, _: &mut Link<'_>) {
        self.waiting = false;
    }

    fn on_message(&mut self, message: ToConnection, link: &mut Link<'_>) {
        self.waiting = false;
        match message {
            ToConnection::Answer(answer) => {
                self.is_configured = matches!(answer, Ok(AdminAnswer::Limits(_)))
            }
            ToConnection::Answers { outcomes, .. } => match (outcomes[0], self.unanswered.take()) {
                (Outcome::Stored { sequence, .. }, Some(write)) => {
                    let partition = u16::from(write.0) % super::PARTITIONS;
                    link.world.oracle.writes.0.insert((partition, sequence), write);
                }
                (Outcome::Refused(error), write) if error.is_fencing() => self.unanswered = write,
                (other, _) => assert!(link.world.oracle.is_ruined, "{other:?}"),
            },
            other => unreachable!("it has asked for no {other:?}"),
        }
    }

    fn act(&mut self, link: &mut Link<'_>) {
        let (is_stormy, rng) = (link.world.is_stormy(), &mut link.world.rng);
        if self.waiting || !(is_stormy || self.unanswered.is_some()) || rng.u8(..3) > 0 {
            return;
        }
        self.waiting = true;
        if !self.is_configured {
            let (max_lag_ms, tombstone_ms) = (Some(Some(200)), Some(Some(500)));
            let change = LimitsChange {
                compacts: Some(true),
                max_lag_ms,
                tombstone_ms,
                ..LimitsChange::default()
            };
            return link.ask(AdminRequest::ConfigureTopic(self.topic(), change));
        }
        let (key, value) = self.unanswered.get_or_insert_with(|| {
            self.seq += 1;
            (rng.u8(..KEYS), self.seq.to_le_bytes().repeat([0, 1, 1, 40, 300][rng.usize(..5)]))
        });
        let (number, mut contents) = (u16::from(*key) % super::PARTITIONS, Vec::new());
        let content_bytes = Content::new(&[*key], &[], value).encode(&mut contents);
        let (partition, origin) =
            (link.route.topic.partition(number), Origin { producer: 11, seq: self.seq });
        let ops = vec![Op::Publish(Publish { partition, origin, content_bytes })];
        link.send(
            link.route.shards[usize::from(number)],
            ToShard::Requests(Requests { connection: link.id, ops, contents }),
        );
    }

    fn is_waiting(&self) -> bool {
        self.waiting
    }

    fn is_done(&self) -> bool {
        self.unanswered.is_none()
    }
}

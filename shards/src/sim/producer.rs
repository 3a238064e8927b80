//! A producer that resends whatever is unanswered, in order, until it has a receipt.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::PARTITIONS;
use super::clients::{Client, Link};
use crate::content::message::Content;
use crate::messages::{Op, Outcome, Publish, Requests, ToConnection, ToShard};
use crate::model::{Origin, ShardId};

/// Each producer has this many keys, which its seqs take in turn.
pub const KEYS: u64 = 2 * PARTITIONS as u64;

pub fn key(origin: Origin) -> [u8; 2] {
    [origin.producer as u8, (origin.seq % KEYS) as u8]
}

pub fn value(origin: Origin) -> Vec<u8> {
    let repeats = [1, 2, 5, 120][(origin.seq % 4) as usize];
    [origin.producer, origin.seq].map(u64::to_le_bytes).as_flattened().repeat(repeats)
}

pub struct Producer {
    id: u64,
    last_seq: u64,
    unanswered: BTreeSet<u64>,
    sent: BTreeMap<ShardId, VecDeque<Vec<u64>>>,
    /// A publish was refused, so everything unanswered is resent before anything new.
    resend: bool,
}

impl Producer {
    pub fn new(id: u64) -> Self {
        Self { id, last_seq: 0, unanswered: BTreeSet::new(), sent: BTreeMap::new(), resend: false }
    }

    fn send(&mut self, seqs: Vec<u64>, link: &mut Link<'_>) {
        let mut drafts = BTreeMap::new();
        for seq in seqs {
            let (origin, number) =
                (Origin { producer: self.id, seq }, (seq % u64::from(PARTITIONS)) as u16);
            let empty = || {
                (
                    Requests { connection: link.id, ops: Vec::new(), contents: Vec::new() },
                    Vec::new(),
                )
            };
            let (requests, seqs) =
                drafts.entry(link.route.shards[usize::from(number)]).or_insert_with(empty);
            let content_bytes =
                Content::new(&key(origin), &[], &value(origin)).encode(&mut requests.contents);
            requests.ops.push(Op::Publish(Publish {
                partition: link.route.topic.partition(number),
                origin,
                content_bytes,
            }));
            seqs.push(seq);
        }
        for (shard, (requests, seqs)) in drafts {
            self.sent.entry(shard).or_default().push_back(seqs);
            link.send(shard, ToShard::Requests(requests));
        }
    }
}

impl Client for Producer {
    fn connected(&mut self, _: &mut Link<'_>) {
        self.sent.clear();
        self.resend = true;
    }

    fn on_message(&mut self, message: ToConnection, link: &mut Link<'_>) {
        let ToConnection::Answers { shard, outcomes } = message else {
            panic!("a producer got {message:?}")
        };
        let seqs =
            self.sent.entry(shard).or_default().pop_front().expect("every answer has its request");
        for (seq, outcome) in seqs.into_iter().zip(outcomes) {
            match outcome {
                Outcome::Stored { sequence, commit_sequence, deduplicated } => {
                    assert!(
                        sequence <= commit_sequence,
                        "a receipt for {sequence} is above the ceiling {commit_sequence}"
                    );
                    link.world.oracle.stored(
                        (seq % u64::from(PARTITIONS)) as u16,
                        sequence,
                        Origin { producer: self.id, seq },
                    );
                    link.world.oracle.receipt((seq % u64::from(PARTITIONS)) as u16, sequence);
                    link.world.count(if deduplicated { "deduplicated" } else { "receipt" });
                    self.unanswered.remove(&seq);
                }
                Outcome::Refused(error) if error.is_fencing() => self.resend = true,
                Outcome::Refused(_) if link.world.oracle.is_ruined => {
                    _ = self.unanswered.remove(&seq)
                }
                other => panic!("seq {seq} of producer {} got {other:?}", self.id),
            }
        }
        link.hang_up = self.resend && link.world.one_in(4);
    }

    fn act(&mut self, link: &mut Link<'_>) {
        if self.resend && !self.is_waiting() {
            self.resend = false;
            self.send(self.unanswered.iter().copied().collect(), link);
        } else if !self.resend
            && link.world.wants_messages()
            && link.world.oracle.is_set_up
            && self.unanswered.len() < 12
            && link.world.one_in(4)
        {
            let seqs: Vec<_> = (self.last_seq + 1..).take(link.world.rng.usize(1..4)).collect();
            self.last_seq += seqs.len() as u64;
            self.unanswered.extend(&seqs);
            self.send(seqs, link);
        }
    }

    fn is_waiting(&self) -> bool {
        self.sent.values().any(|sent| !sent.is_empty())
    }

    fn is_done(&self) -> bool {
        self.unanswered.is_empty()
    }
}

//! A Kafka client: it produces idempotent batches, and reads and commits as a member of a group.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures_lite::future::block_on;
use mortarmq_storage::record::Batch;

use super::clients::{Client, Link};
use crate::content::kafka::{BatchWriter, Producer, Record, RecordBatch, as_native};
use crate::content::message::Messages;
use crate::messages::{
    AdminAnswer, AdminRequest, Claim, Fetch, GroupAnswer, GroupError, GroupRequest, Op, Outcome,
    Profile, Publish, Query, QueryAnswer, Requests, ToConnection, ToShard,
};
use crate::model::{CommittedOffset, Origin, RequestError};

pub const STREAMED: &str = "streamed";
const RECORDS: i32 = 3;

/// What Kafka's clients have been told of partition 0.
#[derive(Default)]
pub struct Streams {
    values: BTreeMap<u64, Vec<u8>>,
    sequences: BTreeMap<Vec<u8>, u64>,
    committed: i64,
}

impl Streams {
    pub fn stored(&mut self, sequence: u64, value: &[u8]) {
        assert_eq!(
            self.values.entry(sequence).or_insert(value.to_vec()),
            value,
            "two records at {sequence}"
        );
        assert_eq!(
            *self.sequences.entry(value.to_vec()).or_insert(sequence),
            sequence,
            "a record is stored twice"
        );
    }
}

#[derive(Clone, Copy, Default)]
enum Step {
    #[default]
    Produce,
    Join,
    Sync,
    Confirm,
    Resume,
    Fetch(u64),
    Enrol,
    Commit(i64),
}

#[derive(Default)]
pub struct Streamer {
    id: i64,
    /// The producer's sequence number for the next record.
    number: i32,
    is_unanswered: bool,
    claim: Claim,
    /// The member that gets the partition, if this member leads the group.
    reader: Option<String>,
    /// The last commit that had been answered when it began to resume.
    known_commit: i64,
    step: Step,
    waiting: bool,
}

impl Streamer {
    pub fn new(id: i64) -> Self {
        Self {
            id,
            claim: Claim { group: STREAMED.to_owned(), ..Claim::default() },
            ..Self::default()
        }
    }

    fn value(&self, at: i32) -> Vec<u8> {
        format!("{}-{}", self.id, self.number + at).into_bytes()
    }

    fn batch(&self) -> Vec<u8> {
        let (mut sent, mut stored) = (Vec::new(), Vec::new());
        let mut writer = BatchWriter::new(&mut sent);
        for at in 0..RECORDS {
            writer.push(&Record { value: Some(&self.value(at)), ..Record::default() });
        }
        writer.finish(0, Some(Producer { id: self.id, epoch: 0, sequence: self.number }));
        RecordBatch::parse(&sent).expect("it is well made").store(0, &mut stored);
        stored
    }

    fn on_outcome(&mut self, outcome: Outcome, link: &mut Link<'_>) {
        let oracle = &mut link.world.oracle;
        match outcome {
            Outcome::Appended { first, .. } => {
                for at in (0..RECORDS).filter(|_| !oracle.is_ruined) {
                    oracle.streams.stored(first + at as u64, &self.value(at));
                }
                self.number += RECORDS;
                link.world.count("record batches");
            }
            Outcome::Refused(error) if error.is_fencing() => return,
            other => assert!(oracle.is_ruined, "{other:?}"),
        }
        self.is_unanswered = false;
    }

    fn on_batches(from: u64, batches: Vec<Batch>, link: &mut Link<'_>) -> Step {
        let (oracle, mut next) = (&mut link.world.oracle, from);
        for message in block_on(as_native(batches, from, usize::MAX)).iter().flat_map(Messages::of)
        {
            if !oracle.is_ruined {
                assert_eq!(message.sequence, next, "a fetch has a gap");
                oracle.streams.stored(next, message.content.value);
            }
            next += 1;
        }
        Step::Commit(next as i64 - 1)
    }

    fn on_group(&mut self, answer: GroupAnswer) -> Step {
        match answer {
            GroupAnswer::Joined(joined) => {
                let turn = joined.generation as usize % joined.members.len().max(1);
                self.reader = joined.members.get(turn).map(|member| member.id.clone());
                (self.claim.generation, self.claim.member) = (joined.generation, joined.member);
                Step::Sync
            }
            GroupAnswer::Assigned(.., assignment) if assignment.is_empty() => Step::Produce,
            GroupAnswer::Assigned(..) => Step::Confirm,
            GroupAnswer::Failed(error) => {
                if error == GroupError::UnknownMember {
                    self.claim.member.clear();
                }
                Step::Join
            }
            other => unreachable!("{other:?}"),
        }
    }
}

impl Client for Streamer {
    fn topic(&self) -> String {
        STREAMED.to_owned()
    }

    fn connected(&mut self, _: &mut Link<'_>) {
        (self.waiting, self.step) = (false, Step::Produce);
    }

    fn on_message(&mut self, message: ToConnection, link: &mut Link<'_>) {
        self.waiting = false;
        self.step = match (self.step, message) {
            (_, ToConnection::Answers { outcomes, .. }) => {
                self.on_outcome(outcomes[0], link);
                if link.world.one_in(3) { Step::Sync } else { Step::Produce }
            }
            (Step::Fetch(from), ToConnection::Fetched(ref slices))
                if let Ok(slice) = &slices[0].1 =>
            {
                assert!(
                    slice.last + 1 >= from || link.world.oracle.is_ruined,
                    "a consumer would be reset"
                );
                Self::on_batches(from, slice.batches.clone(), link)
            }
            (_, ToConnection::Answer(Ok(AdminAnswer::Coordinator(answer)))) => {
                self.on_group(answer)
            }
            (Step::Confirm, ToConnection::Answer(Ok(_))) => Step::Resume,
            (Step::Resume, ToConnection::Answer(Ok(AdminAnswer::QueryAnswers(answers)))) => {
                Step::Fetch(match &answers[..] {
                    [QueryAnswer::CommittedOffset(_, Some(committed_offset))] => {
                        committed_offset.offset as u64 + 1
                    }
                    _ => 1,
                })
            }
            (Step::Commit(_), ToConnection::Answer(Err(RequestError::UnknownGroup))) => Step::Enrol,
            (Step::Commit(offset), ToConnection::Answer(Ok(_))) => {
                let streams = &mut link.world.oracle.streams;
                streams.committed = streams.committed.max(offset);
                link.world.count("offset commits");
                Step::Produce
            }
            _ => Step::Produce,
        };
        if let Step::Fetch(from) = self.step {
            let oracle = &link.world.oracle;
            assert!(
                from as i64 > self.known_commit || oracle.is_ruined,
                "a committed offset was lost"
            );
        }
    }

    fn act(&mut self, link: &mut Link<'_>) {
        if self.waiting || !(link.world.is_stormy() || self.is_unanswered) || !link.world.one_in(2)
        {
            return;
        }
        self.waiting = true;
        let (id, shard, claim) =
            (link.route.topic.partition(0), link.route.shards[0], self.claim.clone());
        let request = match self.step {
            Step::Produce => {
                let (contents, origin) =
                    (self.batch(), Origin { producer: self.id as u64, seq: self.number as u64 });
                let ops = vec![Op::Records(Publish {
                    partition: id,
                    origin,
                    content_bytes: contents.len() as u32,
                })];
                self.is_unanswered = true;
                return link.send(
                    shard,
                    ToShard::Requests(Requests { connection: link.id, ops, contents }),
                );
            }
            Step::Fetch(from) => {
                let partitions = vec![(id, from, 4096)];
                return link.send(
                    shard,
                    ToShard::Fetch(Fetch {
                        connection: link.id,
                        client: Some(0),
                        partitions,
                        max_bytes: 4096,
                    }),
                );
            }
            Step::Join => {
                let (protocol_type, protocols) =
                    (STREAMED.to_owned(), vec![(String::new(), Bytes::new())]);
                let profile = Profile {
                    session_ms: 1000,
                    rebalance_ms: 700,
                    protocol_type,
                    protocols,
                    ..Profile::default()
                };
                AdminRequest::Coordinator(GroupRequest::Join(claim, profile.into()))
            }
            Step::Sync => {
                let assignment = self.reader.clone().map(|reader| (reader, Bytes::from("all")));
                AdminRequest::Coordinator(GroupRequest::Sync(claim, Vec::from_iter(assignment)))
            }
            Step::Confirm => {
                self.known_commit = link.world.oracle.streams.committed;
                AdminRequest::Query(vec![(id, Query::Confirm)])
            }
            Step::Resume => AdminRequest::Committed(claim.group, vec![id]),
            Step::Enrol => AdminRequest::Enrol(id.topic(), claim.group),
            Step::Commit(offset) => AdminRequest::Commit(
                claim,
                vec![(id, Some(CommittedOffset { offset, epoch: 0, metadata: String::new() }))],
            ),
        };
        link.ask(request);
    }

    fn is_waiting(&self) -> bool {
        self.waiting
    }

    fn is_done(&self) -> bool {
        !self.is_unanswered
    }
}

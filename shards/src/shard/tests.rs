//! The order in which a shard brings its parts together.

mod scheduling;

use bytes::Bytes;
use mortarmq_storage::{Entry, Error, Log, Range};

use super::fixtures::{FROM, PARTITION, TOPIC, append, commands, empty_log, outcomes, publishes};
use super::machine::Shard;
use super::memory::ShardMemory;
use super::record::Command;
use crate::backup::new_cluster::TERM_MARGIN;
use crate::catalog::settings::{TopicLimits, WhenFull};
use crate::memory::Pool;
use crate::messages::{ShardMessage, ToShard};
use crate::model::{Policy, RequestError, ShardId};
use crate::partition::publish::Outcome;
use crate::replication::Machine;

struct Rig {
    shard: Shard,
    log: Log,
    index: u64,
}

impl Rig {
    fn serving() -> Self {
        Self::serving_on(empty_log())
    }

    fn serving_on(log: Log) -> Self {
        let mut shard = Shard::new(ShardId(0), Policy::default(), 0);
        shard.draw_on(&mut ShardMemory::new(Pool::new(64 << 20, 1)));
        let mut rig = Self { shard, log, index: 0 };
        rig.shard.leadership.tier = crate::cluster::Tier::Healthy;
        rig.shard.lead(1);
        rig.commit();
        rig.shard.handle(ShardMessage::Commands(1, commands()));
        rig.commit();
        rig
    }

    fn publish(&mut self, seq: u64) -> Vec<Outcome> {
        self.shard.handle(ShardMessage::Client(FROM, ToShard::Requests(publishes(7, &[seq]))));
        outcomes(self.shard.out.drain())
    }

    fn commit(&mut self) -> Vec<Outcome> {
        let mut entry = None;
        self.index += 1;
        self.shard.propose(|payload| entry.insert(append(&self.log, self.index, payload)).index);
        self.shard.apply(&entry.unwrap(), &self.log, false).unwrap();
        self.shard.resume(&self.log);
        outcomes(self.shard.out.drain())
    }
}

const FIRST: Outcome = Outcome::Stored { sequence: 1, commit_sequence: 1, deduplicated: false };

#[test]
fn a_publish_behind_a_command_sees_its_effect() {
    let mut rig = Rig::serving();
    rig.publish(1);
    rig.shard.handle(ShardMessage::Commands(1, vec![(3, Command::DeleteTopic(TOPIC))]));
    assert_eq!(rig.publish(2), []);
    assert_eq!(rig.commit(), [FIRST, Outcome::Refused(RequestError::UnknownTopic)]);
}

#[test]
fn a_publish_waits_at_the_watermark_and_goes_on_when_there_is_room() {
    let mut rig = Rig::serving();
    rig.shard.leadership.at_watermark = true;
    assert_eq!(rig.publish(1), []);
    rig.shard.resume(&rig.log);
    assert!(!rig.shard.has_staged());
    rig.shard.leadership.at_watermark = false;
    rig.shard.resume(&rig.log);
    assert_eq!(rig.commit(), [FIRST]);
}

#[test]
fn a_deposed_leader_refuses_what_it_staged_and_forgets_the_sequences_that_it_gave_out() {
    let mut rig = Rig::serving();
    rig.publish(1);
    rig.shard.step_down();
    assert_eq!(outcomes(rig.shard.out.drain()), [Outcome::Refused(RequestError::ReadOnly)]);
    rig.shard.lead(3);
    rig.commit();
    rig.publish(1);
    assert_eq!(rig.commit(), [FIRST]);
}

#[test]
fn a_cluster_that_is_forced_in_the_middle_of_a_snapshot_keeps_what_it_stores_next() {
    let mut rig = Rig::serving();
    rig.publish(1);
    rig.commit();
    let stream = PARTITION.stream();
    rig.shard.step_down();
    rig.log.prepare_snapshot(&[Range { stream, first: 50, last: 60 }]);
    rig.shard.lead(1 + TERM_MARGIN);
    rig.commit();
    rig.publish(2);
    rig.commit();
    let missing: Vec<_> = rig.log.missing().into_iter().filter_map(|damage| damage.items).collect();
    assert_eq!(missing, [Range { stream, first: 1, last: 1 }]);
    assert!(rig.log.ranges().contains(&Range { stream, first: 1, last: 2 }));
}

#[test]
fn a_full_topic_answers_repeats_and_takes_more_once_there_is_room() {
    let (mut rig, when_full) = (Rig::serving(), WhenFull::Refuse);
    let limits = TopicLimits { max_bytes: Some(1000), when_full, ..TopicLimits::default() };
    let commands = [Command::ConfigureTopic(TOPIC, limits)];
    rig.shard.handle(ShardMessage::Commands(1, (3..).zip(commands).collect()));
    rig.commit();
    rig.shard.quotas.on_usage_elsewhere(vec![(TOPIC, 999)]);
    rig.publish(1);
    rig.publish(2);
    assert_eq!(rig.commit(), [FIRST, Outcome::Refused(RequestError::TopicFull)]);
    assert!(matches!(rig.publish(1)[..], [Outcome::Stored { deduplicated: true, .. }]));
    rig.shard.handle(ShardMessage::Commands(1, vec![(5, Command::Purge(TOPIC))]));
    rig.commit();
    assert_eq!(rig.publish(3), [Outcome::Refused(RequestError::Overtaking)]);
    rig.publish(2);
    assert!(matches!(rig.commit()[..], [Outcome::Stored { sequence: 2, .. }]));
}

#[test]
fn an_entry_with_an_unknown_record_stops_its_log() {
    let Rig { mut shard, log, .. } = Rig::serving();
    // An unknown kind of record, and then an unknown control record.
    for payload in [&[9, 0, 0, 0, 0][..], &[1, 1, 0, 0, 0, 99]] {
        let entry = Entry { index: 3, term: 1, payload: Bytes::from(payload) };
        assert!(matches!(shard.apply(&entry, &log, false), Err(Error::Unknown { .. })));
    }
}

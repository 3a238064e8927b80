//! What a run can do next, and the choice of one at random.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::backlog::{End, FOR_EVER, Reader, Topic};

const TOPICS: [Name; 2] = ["a", "b"];
const KEYS: [&str; 5] = ["k1", "k2", "k3", "k4", "k5"];
const READERS: [Reader; 5] = [
    Reader::Native("n1"),
    Reader::Native("n2"),
    Reader::Kafka("k1"),
    Reader::Kafka("k2"),
    Reader::Queue,
];
const EVERYTHING: usize = 10_000;

pub type Name = &'static str;
pub type Topics = BTreeMap<Name, Topic>;

#[derive(Clone, Copy, Debug)]
pub enum Operation {
    On(Name, Action),
    /// From all its topics.
    DeleteKafkaGroup(Name),
    Restart,
    Kill,
    PassDays(u32),
}

#[derive(Clone, Copy, Debug)]
pub enum Action {
    /// `topics create`, whether or not it exists. So are the next two.
    CreateNatively {
        partitions: usize,
    },
    CreateThroughKafka {
        partitions: usize,
        retention_days: Option<u32>,
    },
    AskKafkaAbout,
    CreateQueue {
        retention_days: u32,
    },
    PublishNatively {
        key: Option<&'static str>,
    },
    Produce {
        key: Option<&'static str>,
        count: usize,
    },
    Send {
        count: usize,
    },
    /// A Kafka group joins, fetches, and commits where it starts.
    CreateGroup(Reader, End),
    /// A new Kafka group joins, and commits only after it has read one more record of each
    /// partition.
    Follow(Reader, End),
    /// Commits for a Kafka group from outside it, as a tool that resets offsets does.
    ResetOffsets(Reader, End),
    /// Kafka's DeleteRecords, of all that the first partition has.
    DeleteRecords,
    /// Settles up to so many, and gives back any more that it was sent.
    Read(Reader, usize),
    /// Fetches everything, in no group.
    Browse,
    DeadLetter(Reader),
    Redrive(Reader),
    Seek(Reader, End),
    PurgeQueue,
    DeleteReader(Reader),
    SetRetention {
        days: u32,
    },
    SetMaxAge {
        days: u32,
    },
    /// `None` is null.
    SetKafkaRetention {
        days: Option<u32>,
    },
    PurgeTopic,
    DeleteNatively,
    DeleteThroughKafka,
}

fn pick<T: Copy>(random: &mut Rng, all: &[T]) -> T {
    all[random.usize(..all.len())]
}

impl Operation {
    pub fn choose(random: &mut Rng, topics: &Topics) -> Self {
        let name = pick(random, &TOPICS);
        match random.u8(..100) {
            0 => Self::Restart,
            1..4 => Self::Kill,
            4..10 => Self::PassDays(pick(random, &[2, 2, 5, 8, 8, 20])),
            10 => Self::DeleteKafkaGroup(pick(random, &["k1", "k2"])),
            _ => Self::On(name, Action::choose(random, topics.get(name))),
        }
    }

    /// Every reader reads its backlog, and then a new reader all that is left.
    pub fn read_everything(topics: &Topics) -> Vec<Self> {
        let (last, mut operations) = (Reader::Native("last"), Vec::new());
        for (name, topic) in topics {
            let reads = topic.backlogs.keys().map(|reader| Action::Read(*reader, EVERYTHING));
            let rest = [Action::CreateGroup(last, End::Earliest), Action::Read(last, EVERYTHING)];
            operations.extend(reads.chain(rest).map(|action| Self::On(name, action)));
        }
        operations
    }
}

impl Action {
    fn choose(random: &mut Rng, topic: Option<&Topic>) -> Self {
        let end = pick(random, &[End::Earliest, End::Latest]);
        let (partitions, count) = (random.usize(1..=3), random.usize(1..=4));
        let key = Some(pick(random, &KEYS)).filter(|_| random.bool());
        let kafka_days = pick(random, &[None, None, Some(5), Some(30), Some(FOR_EVER)]);
        let mut weighted = vec![
            (2, Self::CreateNatively { partitions }),
            (3, Self::CreateThroughKafka { partitions, retention_days: kafka_days }),
            (2, Self::AskKafkaAbout),
            (5, Self::CreateQueue { retention_days: pick(random, &[4, 14]) }),
            (8, Self::PublishNatively { key }),
            (14, Self::Produce { key, count }),
            (10, Self::Send { count }),
            (3, Self::Browse),
            (2, Self::PurgeQueue),
            (2, Self::SetRetention { days: pick(random, &[3, 365]) }),
            (1, Self::SetMaxAge { days: pick(random, &[6, 30]) }),
            (1, Self::SetKafkaRetention { days: kafka_days }),
            (1, Self::PurgeTopic),
            (1, Self::DeleteRecords),
            (1, pick(random, &[Self::DeleteNatively, Self::DeleteThroughKafka])),
        ];
        for reader in READERS {
            weighted.extend([
                (3, Self::CreateGroup(reader, end)),
                (2, Self::Follow(reader, end)),
                (1, Self::ResetOffsets(reader, end)),
                (7, Self::Read(reader, pick(random, &[count, EVERYTHING]))),
                (12, Self::DeadLetter(reader)),
                (20, Self::Redrive(reader)),
                (3, Self::Seek(reader, end)),
                (4, Self::DeleteReader(reader)),
            ]);
        }
        let possible = weighted.into_iter().filter(|(_, action)| action.is_possible(topic));
        let lots: Vec<_> = possible.flat_map(|(weight, action)| vec![action; weight]).collect();
        pick(random, &lots)
    }

    fn is_possible(self, topic: Option<&Topic>) -> bool {
        let has = |reader| topic.is_some_and(|topic| topic.backlogs.contains_key(&reader));
        let Some(topic) = topic else {
            return matches!(
                self,
                Self::CreateNatively { .. }
                    | Self::CreateThroughKafka { .. }
                    | Self::AskKafkaAbout
                    | Self::CreateQueue { .. }
            );
        };
        match self {
            Self::CreateGroup(Reader::Queue, _)
            | Self::DeadLetter(Reader::Kafka(_))
            | Self::DeleteReader(Reader::Kafka(_)) => false,
            Self::Follow(reader, _) => matches!(reader, Reader::Kafka(_)) && !has(reader),
            Self::ResetOffsets(reader, _) => matches!(reader, Reader::Kafka(_)),
            Self::CreateQueue { .. } => !has(Reader::Queue),
            Self::Send { .. } | Self::PurgeQueue => has(Reader::Queue),
            Self::CreateGroup(reader, _) => !has(reader),
            Self::Read(reader, _) | Self::Seek(reader, _) | Self::DeleteReader(reader) => {
                has(reader)
            }
            Self::DeadLetter(reader) => has(reader) && !topic.backlogs[&reader].is_empty(),
            Self::Redrive(reader) => {
                has(reader) && topic.letters.iter().any(|(failed_by, _)| *failed_by == reader)
            }
            _ => true,
        }
    }

    /// Whether it writes, reads or configures the topic from outside its queue.
    pub fn shares_the_topic(self) -> bool {
        matches!(
            self,
            Self::PublishNatively { .. }
                | Self::Produce { .. }
                | Self::CreateGroup(..)
                | Self::Follow(..)
                | Self::ResetOffsets(..)
                | Self::Browse
        )
    }
}

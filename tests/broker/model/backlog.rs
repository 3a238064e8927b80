//! The model: a topic's messages, each reader's backlog, and when the manual lets a message go.

use std::collections::{BTreeMap, BTreeSet};

/// What a topic that Kafka's listener made starts with.
pub const KAFKA_DEFAULT_DAYS: u32 = 7;
const NODE_RETENTION_DAYS: u32 = 1;
pub const FOR_EVER: u32 = u32::MAX;

/// A partition, and an offset in it.
pub type Position = (usize, usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reader {
    Native(&'static str),
    Kafka(&'static str),
    Queue,
}

impl Reader {
    pub fn group(self) -> &'static str {
        match self {
            Self::Native(name) | Self::Kafka(name) => name,
            Self::Queue => "000000000000",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Earliest,
    Latest,
}

#[derive(Clone, Debug, Default)]
pub struct Message {
    pub value: String,
    day: u32,
    /// The one reader that a redriven copy is for, and whether that has been deleted since.
    copy_for: Option<(Reader, bool)>,
    /// Some reader has acknowledged it.
    pub is_acknowledged: bool,
    /// A Kafka client has fetched it for no group.
    pub is_browsed: bool,
    /// A Kafka group then committed past it. A fetch names no group, so that may count as a delivery.
    pub is_browsed_and_committed: bool,
    /// It was dead-lettered, skipped, purged or expired, for some reader or for all.
    pub is_given_up: bool,
    /// At some moment it was settled, and in no reader's backlog.
    pub was_done: bool,
    /// It has outlived its retention, and nobody needed it at the last check.
    pub may_go: bool,
    pub must_go: bool,
}

impl Message {
    /// Whether it still waits for its first reader.
    pub fn is_waiting(&self) -> bool {
        !self.is_acknowledged && !self.is_given_up
    }
}

#[derive(Debug, Default)]
pub struct Topic {
    pub messages: BTreeMap<Position, Message>,
    /// The offsets that each partition has, from the first that is not removed.
    pub offsets: Vec<std::ops::Range<usize>>,
    /// How many messages of each partition the broker had counted at the last check.
    pub floors: Vec<usize>,
    pub backlogs: BTreeMap<Reader, BTreeSet<Position>>,
    /// The dead letters that are not redriven yet, oldest first.
    pub letters: Vec<(Reader, Position)>,
    /// A limit that someone has set.
    pub max_age_days: Option<u32>,
    pub has_kafka_default: bool,
    pub retention_days: u32,
    pub queue_days: u32,
    /// Where each partition ended when its queue was last deleted.
    pub discarded: Option<Vec<usize>>,
    /// CreateQueue made it, so deleting its queue is a purge too.
    pub is_made_for_queue: bool,
    /// Nothing but its queue's own calls has written, read or configured it.
    pub is_only_a_queue: bool,
    /// The partition that a native publish of each key must get.
    pub keys: BTreeMap<&'static str, usize>,
    pub has_native_keys: bool,
}

impl Topic {
    pub fn new(partitions: usize) -> Self {
        let (offsets, floors) = (vec![0..0; partitions], vec![0; partitions]);
        Self { offsets, floors, retention_days: NODE_RETENTION_DAYS, ..Self::default() }
    }

    pub fn with_kafka_default(partitions: usize) -> Self {
        let plain = Self::new(partitions);
        Self { has_kafka_default: true, retention_days: KAFKA_DEFAULT_DAYS, ..plain }
    }

    pub fn ends(&self) -> Vec<usize> {
        self.offsets.iter().map(|offsets| offsets.end).collect()
    }

    pub fn starts(&self, at: End) -> Vec<usize> {
        match at {
            End::Earliest => self.offsets.iter().map(|offsets| offsets.start).collect(),
            End::Latest => self.ends(),
        }
    }

    pub fn append(&mut self, partition: usize, value: String, day: u32, only_for: Option<Reader>) {
        let position = (partition, self.offsets[partition].end);
        self.offsets[partition].end += 1;
        let copy_for = only_for.map(|reader| (reader, false));
        self.messages.insert(position, Message { value, day, copy_for, ..Message::default() });
        for (reader, backlog) in &mut self.backlogs {
            if only_for.is_none_or(|only| only == *reader) {
                backlog.insert(position);
            }
        }
    }

    /// What a reader gets from these offsets on.
    pub fn readable(&self, reader: Reader, starts: &[usize]) -> BTreeSet<Position> {
        let is_readable = |&(&(partition, offset), message): &(&Position, &Message)| {
            offset >= starts[partition].max(self.offsets[partition].start)
                && message.copy_for.is_none_or(|only| only == (reader, false))
        };
        self.messages.iter().filter(is_readable).map(|(position, _)| *position).collect()
    }

    /// Where a reader starts settles nothing.
    pub fn add_reader(&mut self, reader: Reader, starts: &[usize]) {
        self.has_kafka_default &= matches!(reader, Reader::Kafka(_));
        self.backlogs.insert(reader, self.readable(reader, starts));
    }

    /// Going forward gives up the reader's backlog, and going back puts everything in it again.
    pub fn seek(&mut self, reader: Reader, to: End) {
        if to == End::Latest && self.backlogs.contains_key(&reader) {
            self.skip(reader, |_| true);
        }
        self.add_reader(reader, &self.starts(to));
    }

    /// As [`Self::seek`], by a commit through Kafka.
    pub fn reset_offsets(&mut self, reader: Reader, to: End) {
        for message in self.messages.values_mut().filter(|_| to == End::Latest) {
            message.is_browsed_and_committed = message.is_browsed;
        }
        self.seek(reader, to);
    }

    /// What it leaves unread waits for the next reader, except for the copies that only it could
    /// see.
    pub fn remove_reader(&mut self, reader: Reader) {
        self.backlogs.remove(&reader);
        for message in self.messages.values_mut() {
            if message.copy_for == Some((reader, false)) {
                message.is_given_up |= !message.is_acknowledged;
                message.copy_for = Some((reader, true));
            }
        }
    }

    pub fn acknowledge(&mut self, reader: Reader, position: Position) {
        self.settle(reader, position).is_acknowledged = true;
    }

    pub fn dead_letter(&mut self, reader: Reader, position: Position) {
        self.settle(reader, position).is_given_up = true;
        self.letters.push((reader, position));
    }

    fn settle(&mut self, reader: Reader, position: Position) -> &mut Message {
        let was_in_backlog = self.backlogs.get_mut(&reader).unwrap().remove(&position);
        assert!(was_in_backlog, "{reader:?} got {position:?}, which it is not owed");
        self.messages.get_mut(&position).unwrap()
    }

    /// Gives up part of one reader's backlog.
    pub fn skip(&mut self, reader: Reader, is_skipped: impl Fn(&Message) -> bool) {
        for position in self.backlogs[&reader].clone() {
            if is_skipped(&self.messages[&position]) {
                self.settle(reader, position).is_given_up = true;
            }
        }
    }

    /// Removes messages, even if they are not settled.
    pub fn drop_for_all(&mut self, is_dropped: impl Fn(Position, &Message) -> bool) {
        for (position, message) in &mut self.messages {
            if is_dropped(*position, message) {
                let holders =
                    self.backlogs.values_mut().filter_map(|backlog| backlog.take(position)).count();
                message.is_given_up |= holders > 0 || message.is_waiting();
                message.must_go = true;
            }
        }
    }

    /// Applies the limits, and the queue's retention.
    pub fn expire(&mut self, today: u32) {
        let default_days = self.has_kafka_default.then_some(KAFKA_DEFAULT_DAYS);
        let limit_days = self.max_age_days.or(default_days).unwrap_or(FOR_EVER);
        self.drop_for_all(|_, message| today - message.day >= limit_days);
        if self.backlogs.contains_key(&Reader::Queue) {
            let queue_days = self.queue_days;
            self.skip(Reader::Queue, |message| today - message.day >= queue_days);
        }
    }

    /// Whether the broker has to keep a message for somebody.
    pub fn is_needed(&self, position: Position) -> bool {
        self.messages[&position].is_waiting()
            || self.backlogs.values().any(|backlog| backlog.contains(&position))
    }

    /// Marks what its retention lets go. With `again`, earlier marks count no more.
    pub fn mark_removable(&mut self, today: u32, again: bool) {
        for position in self.messages.keys().copied().collect::<Vec<_>>() {
            let is_done = !self.is_needed(position);
            let message = self.messages.get_mut(&position).unwrap();
            message.was_done |= is_done;
            message.may_go &= !again;
            message.may_go |= is_done && today - message.day >= self.retention_days;
        }
    }

    /// Follows the broker, which has removed what is before `start`.
    pub fn trim(&mut self, partition: usize, start: usize) {
        for position in (self.offsets[partition].start..start).map(|offset| (partition, offset)) {
            let message = &self.messages[&position];
            assert!(message.may_go || message.must_go, "{position:?} is lost: {message:?}");
            for backlog in self.backlogs.values_mut() {
                backlog.remove(&position);
            }
        }
        self.offsets[partition].start = start;
    }
}

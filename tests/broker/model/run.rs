//! Does each operation to a real node, and to the model.

use serde_json::{Value, json};

use super::backlog::{End, FOR_EVER, KAFKA_DEFAULT_DAYS, Reader, Topic};
use super::operation::{Action, Name, Operation, Topics};
use crate::rig::kafka::{self, TOPIC_ALREADY_EXISTS};
use crate::rig::{DAY_S, Kafka, Node, Sqs, pass_time, sqs, with_clock};

/// Added to the days that pass, so that no age is exactly at a limit.
const MARGIN_S: i64 = 600;

pub struct Run {
    pub node: Node,
    pub topics: Topics,
    pub today: u32,
    /// How many values there have been. No two are the same.
    values: u32,
}

/// The queue that gets the dead letters of a topic's queue.
pub fn dead_letter_queue(name: Name) -> String {
    format!("{name}-dead")
}

pub fn point(end: End) -> &'static str {
    if end == End::Earliest { "earliest" } else { "latest" }
}

fn retention_ms(days: u32) -> String {
    (if days == FOR_EVER { -1 } else { i64::from(days) * DAY_S * 1000 }).to_string()
}

impl Run {
    pub fn start() -> Self {
        // Kafka's groups never expire here, so that each keeps its backlog.
        let groups_stay = "kafka_group_retention_ms=3650d";
        let mut node = Node::new(&[kafka::LISTEN, sqs::LISTEN, "shards=2", groups_stay]);
        with_clock(&mut node);
        node.restart();
        Self { node, topics: Topics::new(), today: 0, values: 0 }
    }

    pub fn topic(&mut self, name: Name) -> &mut Topic {
        self.topics.get_mut(name).unwrap()
    }

    pub fn apply(&mut self, operation: Operation) {
        match operation {
            Operation::On(name, action) => self.act(name, action),
            Operation::DeleteKafkaGroup(group) => {
                let reader = Reader::Kafka(group);
                let exists = self.topics.values().any(|topic| topic.backlogs.contains_key(&reader));
                let deleted = Kafka::connect(&self.node).delete_group(group);
                assert!(deleted.is_ok() || !exists, "{deleted:?}");
                for topic in self.topics.values_mut() {
                    topic.remove_reader(reader);
                }
            }
            Operation::Restart => {
                self.node.stop();
                self.node.restart();
            }
            Operation::Kill => self.node.restart(),
            Operation::PassDays(days) => {
                for name in self.topics.keys().copied().collect::<Vec<_>>() {
                    self.empty_dead_letter_queue(name);
                }
                pass_time(&mut self.node, i64::from(days) * DAY_S + MARGIN_S);
                self.today += days;
            }
        }
        self.check();
    }

    fn act(&mut self, name: Name, action: Action) {
        match action {
            Action::CreateNatively { partitions } => {
                let count = self.topics.get(name).map_or(partitions, |topic| topic.offsets.len());
                self.node.ok(&format!("topics create {name} --partitions {count}"));
                self.topics.entry(name).or_insert(Topic::new(count)).has_kafka_default = false;
            }
            Action::CreateThroughKafka { partitions, retention_days } => {
                self.create_through_kafka(name, partitions, retention_days);
            }
            Action::AskKafkaAbout => {
                let found = Kafka::connect(&self.node).metadata(name, true).unwrap();
                let topic = self.topics.entry(name).or_insert(Topic::with_kafka_default(1));
                assert_eq!(found.partitions, topic.offsets.len(), "the count of partitions");
            }
            Action::CreateQueue { retention_days } => self.create_queue(name, retention_days),
            Action::PublishNatively { key } => self.publish(name, key),
            Action::Produce { key, count } => self.produce(name, key, count),
            Action::Send { count } => (0..count).for_each(|_| self.send(name)),
            Action::CreateGroup(reader, start) => self.create_group(name, reader, start),
            Action::Read(reader, most) => self.read(name, reader, most),
            Action::Browse => self.browse(name),
            Action::DeadLetter(reader) => self.dead_letter(name, reader),
            Action::Redrive(reader) => self.redrive(name, reader),
            Action::Seek(reader, to) => {
                let group = reader.group();
                self.node.ok(&format!("groups seek {group} --topic {name} --to {}", point(to)));
                self.topic(name).seek(reader, to);
            }
            Action::Follow(reader, start) => self.follow(name, reader, start),
            Action::ResetOffsets(reader, to) => {
                let (mut client, topic) = (Kafka::connect(&self.node), self.topic(name));
                for (partition, offset) in topic.starts(to).into_iter().enumerate() {
                    client.commit(reader.group(), name, partition as i32, offset as i64).unwrap();
                }
                topic.reset_offsets(reader, to);
            }
            Action::DeleteRecords => {
                Kafka::connect(&self.node).delete_records(name, 0, kafka::LATEST).unwrap();
                self.topic(name).drop_for_all(|(partition, _), _| partition == 0);
            }
            Action::PurgeQueue => {
                Sqs::new(&self.node).purge(name).unwrap();
                self.topic(name).skip(Reader::Queue, |_| true);
            }
            Action::DeleteReader(Reader::Queue) => self.delete_queue(name),
            Action::DeleteReader(reader) => {
                self.node.ok(&format!("groups delete {} --topic {name}", reader.group()));
                self.topic(name).remove_reader(reader);
            }
            Action::SetRetention { days } => self.set_retention(name, days),
            Action::SetMaxAge { days } => self.set_max_age(name, days),
            Action::SetKafkaRetention { days } => self.set_kafka_retention(name, days),
            Action::PurgeTopic => {
                self.node.ok(&format!("topics purge {name}"));
                self.topic(name).drop_for_all(|_, _| true);
            }
            Action::DeleteNatively => {
                self.node.ok(&format!("topics delete {name}"));
                self.topics.remove(name);
            }
            Action::DeleteThroughKafka => {
                Kafka::connect(&self.node).delete_topic(name).unwrap();
                self.topics.remove(name);
            }
        }
        if action.shares_the_topic() {
            self.topic(name).is_only_a_queue = false;
        }
    }

    fn create_through_kafka(&mut self, name: Name, partitions: usize, days: Option<u32>) {
        let value = days.map(retention_ms);
        let configs = Vec::from_iter(value.as_deref().map(|value| ("retention.ms", value)));
        let created = Kafka::connect(&self.node).create_topic(name, partitions as i32, &configs);
        if self.topics.contains_key(name) {
            return assert_eq!(created, Err(TOPIC_ALREADY_EXISTS));
        }
        created.unwrap();
        let topic = match days {
            Some(days) => {
                Topic { max_age_days: Some(days), retention_days: days, ..Topic::new(partitions) }
            }
            None => Topic::with_kafka_default(partitions),
        };
        self.topics.insert(name, topic);
    }

    fn create_queue(&mut self, name: Name, days: u32) {
        let (client, dead) = (Sqs::new(&self.node), dead_letter_queue(name));
        client.create(&dead, json!({}));
        let mut attributes = sqs::policy(&dead);
        attributes["MessageRetentionPeriod"] = (i64::from(days) * DAY_S).to_string().into();
        let created = client.try_create(name, attributes);
        let limit_days = self.topics.get(name).and_then(|topic| topic.max_age_days);
        assert_eq!(created.is_ok(), limit_days.is_none_or(|limit| days <= limit), "{created:?}");
        if created.is_err() {
            return;
        }
        let partitions = self.partition_figures(name, "last_seq").len();
        let new =
            Topic { is_made_for_queue: true, is_only_a_queue: true, ..Topic::new(partitions) };
        let topic = self.topics.entry(name).or_insert(new);
        topic.queue_days = days;
        let starts = self.queue_starts(name);
        self.topic(name).add_reader(Reader::Queue, &starts);
    }

    /// A queue starts at the oldest message that is not counted yet, but after all that an earlier
    /// queue of its name had.
    fn queue_starts(&self, name: Name) -> Vec<usize> {
        let topic = &self.topics[name];
        let discarded = topic.discarded.clone().unwrap_or(vec![0; topic.offsets.len()]);
        topic.floors.iter().zip(discarded).map(|(floor, end)| end.max(*floor)).collect()
    }

    fn delete_queue(&mut self, name: Name) {
        self.empty_dead_letter_queue(name);
        Sqs::new(&self.node).delete_queue(name).unwrap();
        let is_gone = self.stats(name)["topics"][0].is_null();
        let topic = self.topic(name);
        if topic.is_made_for_queue {
            topic.skip(Reader::Queue, |_| true);
        }
        topic.remove_reader(Reader::Queue);
        topic.discarded = Some(topic.ends());
        if is_gone {
            assert!(topic.is_only_a_queue, "the topic went with its queue");
            self.topics.remove(name);
        }
    }

    pub fn next_value(&mut self) -> String {
        self.values += 1;
        format!("m{}", self.values)
    }

    fn publish(&mut self, name: Name, key: Option<&'static str>) {
        let (value, today) = (self.next_value(), self.today);
        let flag = key.map(|key| format!(" --key {key}")).unwrap_or_default();
        let receipt = self.node.ok(&format!("pub {name} {value} --json{flag}"));
        let receipt: Value = serde_json::from_str(&receipt).unwrap();
        let (topic, partition) =
            (self.topic(name), receipt["partition"].as_u64().unwrap() as usize);
        if let Some(key) = key {
            assert_eq!(*topic.keys.entry(key).or_insert(partition), partition, "{key}'s partition");
            topic.has_native_keys = true;
        }
        topic.has_kafka_default = false;
        topic.append(partition, value, today, None);
    }

    /// Assigns keys to partitions as librdkafka does.
    fn produce(&mut self, name: Name, key: Option<&'static str>, count: usize) {
        let values: Vec<_> = (0..count).map(|_| self.next_value()).collect();
        let hash = crc32fast::hash(key.unwrap_or(&values[0]).as_bytes());
        let (mut client, today) = (Kafka::connect(&self.node), self.today);
        let topic = self.topic(name);
        let partition = hash as usize % topic.offsets.len();
        let records: Vec<_> = values.iter().map(|value| (key, Some(value.as_str()))).collect();
        let offset = client.produce_batch(name, partition as i32, &kafka::batch(&records, None));
        assert_eq!(offset, Ok(topic.offsets[partition].end as i64), "{}", client.reason);
        if let Some(key) = key.filter(|_| !topic.has_native_keys) {
            topic.keys.insert(key, partition);
        }
        for value in values {
            topic.append(partition, value, today, None);
        }
    }

    fn send(&mut self, name: Name) {
        let (value, today) = (self.next_value(), self.today);
        Sqs::new(&self.node).send(name, &value);
        let (ends, topic) = (self.partition_figures(name, "last_seq"), self.topic(name));
        let has_grown = |partition: &usize| ends[*partition] > topic.offsets[*partition].end;
        let partition = (0..ends.len()).find(has_grown).expect("the message is stored");
        topic.append(partition, value, today, None);
    }

    fn set_retention(&mut self, name: Name, days: u32) {
        let ran = self.node.cli(&format!("topics configure {name} --retention {days}d"), b"");
        let topic = self.topic(name);
        if topic.max_age_days.is_some_and(|limit| limit < days) {
            return ran.fails(4, "");
        }
        ran.ok();
        topic.has_kafka_default &= days <= KAFKA_DEFAULT_DAYS;
        (topic.retention_days, topic.is_only_a_queue) = (days, false);
    }

    /// It may be refused, if it defeats a time that was asked for earlier.
    fn set_max_age(&mut self, name: Name, days: u32) {
        let ran = self.node.cli(&format!("topics configure {name} --max-age {days}d"), b"");
        let topic = self.topic(name);
        if ran.code == 0 {
            (topic.max_age_days, topic.is_only_a_queue) = (Some(days), false);
        } else {
            assert!(days < topic.retention_days.max(topic.queue_days), "{}", ran.stderr);
        }
    }

    fn set_kafka_retention(&mut self, name: Name, days: Option<u32>) {
        let (mut client, value) = (Kafka::connect(&self.node), days.map(retention_ms));
        let set = client.set_config(name, "retention.ms", value.as_deref());
        let topic = self.topic(name);
        match (days, set) {
            (None, _) => assert!(set.is_err(), "a null was taken"),
            (Some(days), Err(_)) => assert!(days < topic.queue_days, "{}", client.reason),
            (Some(days), Ok(())) => {
                (topic.max_age_days, topic.retention_days) = (Some(days), days);
                topic.is_only_a_queue = false;
            }
        }
    }
}

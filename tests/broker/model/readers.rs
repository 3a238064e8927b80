//! Reads as each protocol's consumers do, and compares what comes with the model's backlog.

use mortarmq::protocol::{NackOptions, NackReason};
use serde_json::{Value, json};

use super::backlog::{End, Position, Reader, Topic};
use super::operation::Name;
use super::run::{Run, dead_letter_queue, point};
use crate::rig::kafka::{EARLIEST, LATEST, Message, OFFSET_OUT_OF_RANGE};
use crate::rig::{Kafka, Sqs, sqs, until, until_some};

/// Checks that a message is the next of its partition in the reader's backlog.
#[track_caller]
fn expect_next(topic: &Topic, reader: Reader, position: Position, value: &str) {
    let next = topic.backlogs[&reader].range((position.0, 0)..).next();
    assert_eq!(Some(&position), next, "{reader:?} got {value}");
    assert_eq!(value, topic.messages[&position].value);
}

/// Takes up to `most` messages, and at least one.
fn receive(client: &Sqs, queue: &str, most: usize) -> Vec<Value> {
    let request = json!({ "MaxNumberOfMessages": most.min(10), "WaitTimeSeconds": 10 });
    let messages = sqs::messages(client.call("ReceiveMessage", queue, request));
    assert!(!messages.is_empty(), "{queue} is owed more");
    messages
}

/// SQS does not say where a message is.
fn position_in_queue(topic: &Topic, message: &Value) -> Position {
    let mut backlog = topic.backlogs[&Reader::Queue].iter();
    let found = backlog.find(|position| message["Body"] == topic.messages[position].value);
    *found.unwrap_or_else(|| panic!("the queue is not owed {}", message["Body"]))
}

/// Fetches to the end, from `offset` or else from the partition's start. Also returns where it
/// began.
fn fetch(client: &mut Kafka, name: Name, partition: usize, mut offset: i64) -> (i64, Vec<Message>) {
    until_some("a fetch is in range", || match client.read(name, partition as i32, offset) {
        Err(OFFSET_OUT_OF_RANGE) => {
            offset = client.list_offset(name, partition as i32, EARLIEST).unwrap();
            None
        }
        messages => Some((offset, messages.unwrap())),
    })
}

impl Run {
    pub fn create_group(&mut self, name: Name, reader: Reader, start: End) {
        self.topic(name).seek(reader, start);
        if let Reader::Native(group) = reader {
            self.node.ok(&format!("groups create {group} --topic {name} --from {}", point(start)));
        } else {
            self.read_as_kafka(name, reader, Some(start), 0);
        }
    }

    pub fn follow(&mut self, name: Name, reader: Reader, start: End) {
        self.topic(name).seek(reader, start);
        self.read_as_kafka(name, reader, Some(start), 1);
    }

    pub fn read(&mut self, name: Name, reader: Reader, most: usize) {
        match reader {
            Reader::Native(_) => self.read_natively(name, reader, most, false),
            Reader::Kafka(_) => self.read_as_kafka(name, reader, None, most),
            Reader::Queue => {
                let (client, topic) = (Sqs::new(&self.node), self.topic(name));
                let mut left = most.min(topic.backlogs[&reader].len());
                while left > 0 {
                    for message in receive(&client, name, left) {
                        client.delete(name, &message).unwrap();
                        topic.acknowledge(reader, position_in_queue(topic, &message));
                        left -= 1;
                    }
                }
                if topic.backlogs[&reader].is_empty() {
                    assert_eq!(
                        sqs::bodies(&client.receive(name, 30)),
                        "",
                        "the queue is owed none"
                    );
                }
            }
        }
    }

    fn read_natively(&mut self, name: Name, reader: Reader, most: usize, fails: bool) {
        let (mut wire, topic) = (self.node.wire(), self.topic(name));
        let topic_id = wire.declare(name, topic.offsets.len() as u16);
        let member = wire.stream(reader.group(), topic_id);
        let mut left = most.min(topic.backlogs[&reader].len());
        // Partitions take turns in no fixed order, and a seed must repeat. So it settles the
        // lowest.
        let wanted: Vec<_> = topic.backlogs[&reader].iter().take(left).copied().collect();
        while left > 0 {
            let got = wire.next();
            let position = (got.at.partition.into(), got.at.sequence as usize - 1);
            if !wanted.contains(&position) && topic.backlogs[&reader].contains(&position) {
                continue;
            }
            expect_next(topic, reader, position, str::from_utf8(&got.value).unwrap());
            if fails {
                wire.all_ok([got.nack(NackReason::Terminal, NackOptions::NONE)]);
                topic.dead_letter(reader, position);
            } else {
                wire.ack([&got]);
                topic.acknowledge(reader, position);
            }
            left -= 1;
        }
        wire.leave(member);
    }

    /// A member joins, reads up to `most` of each partition, commits and leaves. `start` is for a
    /// group that is new to the topic, for which one record is written if it is to read any.
    fn read_as_kafka(&mut self, name: Name, reader: Reader, start: Option<End>, most: usize) {
        let (mut client, mut producer) = (Kafka::connect(&self.node), Kafka::connect(&self.node));
        let partitions: Vec<_> = (0..self.topic(name).offsets.len() as i32).collect();
        let member = client.join_group(reader.group(), &[name]).unwrap();
        client.sync_group(&member, &[(name, &partitions)]).unwrap();
        for (partition, number) in partitions.into_iter().enumerate() {
            let mut offset = client.committed(reader.group(), name, number).unwrap();
            assert_eq!(offset < 0, start.is_some(), "the committed offset is {offset}");
            if let Some(start) = start {
                let time = if start == End::Earliest { EARLIEST } else { LATEST };
                offset = client.list_offset(name, number, time).unwrap();
            }
            if start.is_some() && most > 0 {
                let (value, today) = (self.next_value(), self.today);
                producer.produce(name, number, &[&value]).unwrap();
                self.topic(name).append(partition, value, today, None);
            }
            let (began, messages) = fetch(&mut client, name, partition, offset);
            let topic = self.topic(name);
            if start == Some(End::Earliest) {
                // Until the group commits, retention may go on.
                topic.trim(partition, began as usize);
            }
            for message in messages.iter().take(most) {
                let position = (partition, message.offset as usize);
                expect_next(topic, reader, position, message.value.as_deref().unwrap());
                topic.acknowledge(reader, position);
            }
            let next = messages.get(most).map(|unread| unread.offset);
            if next.is_none() {
                let backlog = topic.backlogs[&reader].range((partition, 0)..(partition + 1, 0));
                assert_eq!(backlog.count(), 0, "{reader:?} is owed more of partition {partition}");
            }
            let end = topic.offsets[partition].end as i64;
            client.commit_as(&member, name, number, next.unwrap_or(end)).unwrap();
        }
        client.leave_group(&member).unwrap();
    }

    pub fn browse(&mut self, name: Name) {
        let (mut client, topic) = (Kafka::connect(&self.node), self.topic(name));
        let (mut starts, mut got) = (Vec::new(), Vec::new());
        for (partition, offsets) in topic.offsets.iter().enumerate() {
            let (began, messages) = fetch(&mut client, name, partition, offsets.start as i64);
            starts.push(began as usize);
            got.extend(messages.into_iter().map(|message| message.value.unwrap()));
        }
        let readable = topic.readable(Reader::Kafka(""), &starts);
        let values = readable.iter().map(|position| topic.messages[position].value.clone());
        assert_eq!(got, Vec::from_iter(values));
        for position in &readable {
            topic.messages.get_mut(position).unwrap().is_browsed = true;
        }
    }

    pub fn dead_letter(&mut self, name: Name, reader: Reader) {
        if reader == Reader::Queue {
            let (client, topic) = (Sqs::new(&self.node), self.topic(name));
            let message = receive(&client, name, 1).remove(0);
            let at_once =
                json!({ "ReceiptHandle": message["ReceiptHandle"], "VisibilityTimeout": 0 });
            client.call("ChangeMessageVisibility", name, at_once).unwrap();
            topic.dead_letter(reader, position_in_queue(topic, &message));
        } else {
            self.read_natively(name, reader, 1, true);
        }
    }

    /// Takes a reader's dead letters out of the model, as partitions and values.
    fn take_letters(&mut self, name: Name, reader: Reader) -> Vec<(usize, String)> {
        let Topic { letters, messages, .. } = self.topic(name);
        let taken = letters.extract_if(.., |(failed_by, _)| *failed_by == reader);
        taken.map(|(_, position)| (position.0, messages[&position].value.clone())).collect()
    }

    pub fn redrive(&mut self, name: Name, reader: Reader) {
        let (letters, today) = (self.take_letters(name, reader), self.today);
        if reader == Reader::Queue {
            let client = Sqs::new(&self.node);
            let source = json!({ "SourceArn": sqs::arn(&dead_letter_queue(name)) });
            client.call("StartMessageMoveTask", "", source.clone()).unwrap();
            until("the task has ended", || {
                let tasks = client.call("ListMessageMoveTasks", "", source.clone()).unwrap();
                tasks["Results"][0]["Status"] == "COMPLETED"
            });
        } else {
            self.node.ok(&format!("dlq redrive {name} --group {}", reader.group()));
        }
        for (partition, value) in letters {
            self.topic(name).append(partition, value, today, Some(reader));
        }
    }

    /// Receives and deletes the queue's dead letters, before they could expire or lose their queue.
    pub fn empty_dead_letter_queue(&mut self, name: Name) {
        let (client, queue) = (Sqs::new(&self.node), dead_letter_queue(name));
        let mut letters = self.take_letters(name, Reader::Queue);
        while !letters.is_empty() {
            for letter in receive(&client, &queue, letters.len()) {
                let found = letters.iter().position(|(_, value)| letter["Body"] == *value);
                letters.remove(found.unwrap_or_else(|| panic!("nobody failed {}", letter["Body"])));
                client.delete(&queue, &letter).unwrap();
            }
        }
    }
}

//! A small Kafka client that retries nothing and hides no error code. It speaks one old version of
//! each request, about one topic, partition or group at a time. [`Kafka::call`] sends any other.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{SystemTime, UNIX_EPOCH};

pub use mortarmq_shards::content::kafka::Producer;
use mortarmq_shards::content::kafka::{BatchWriter, Record};

pub use super::fields::{Reader, Writer};
use super::{Node, PATIENCE};

/// The setting that opens the listener.
pub const LISTEN: &str = "listen_kafka=127.0.0.1:0";

/// The times that ListOffsets takes for a partition's two ends.
pub const EARLIEST: i64 = -2;
pub const LATEST: i64 = -1;

pub const OFFSET_OUT_OF_RANGE: i16 = 1;
pub const CORRUPT_MESSAGE: i16 = 2;
pub const UNKNOWN_TOPIC_OR_PARTITION: i16 = 3;
pub const INVALID_TOPIC: i16 = 17;
pub const INCONSISTENT_GROUP_PROTOCOL: i16 = 23;
pub const TOPIC_AUTHORIZATION_FAILED: i16 = 29;
pub const GROUP_AUTHORIZATION_FAILED: i16 = 30;
pub const TOPIC_ALREADY_EXISTS: i16 = 36;
pub const INVALID_CONFIG: i16 = 40;
pub const INVALID_REQUEST: i16 = 42;
pub const POLICY_VIOLATION: i16 = 44;
pub const OUT_OF_ORDER_SEQUENCE_NUMBER: i16 = 45;
pub const INVALID_PRODUCER_EPOCH: i16 = 47;
pub const KAFKA_STORAGE_ERROR: i16 = 56;
pub const INVALID_RECORD: i16 = 87;

const TIMEOUT_MS: i32 = PATIENCE.as_millis() as i32;

/// The answer, or Kafka's error code.
pub type Outcome<T = ()> = Result<T, i16>;

fn check(code: i16) -> Outcome {
    if code == 0 { Ok(()) } else { Err(code) }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topic {
    pub name: String,
    pub is_internal: bool,
    pub partitions: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    pub offset: i64,
    pub key: Option<String>,
    pub value: Option<String>,
}

#[derive(Debug)]
pub struct Fetched {
    pub messages: Vec<Message>,
    /// Where a consumer fetches next: after the last batch, even if that has no records.
    pub next_offset: i64,
    pub high_watermark: i64,
}

/// A member of a group in one generation.
#[derive(Clone, Debug)]
pub struct Member {
    pub group: String,
    pub generation: i32,
    pub id: String,
}

#[derive(Debug)]
pub struct Group {
    pub members: Vec<DescribedMember>,
}

#[derive(Debug)]
pub struct DescribedMember {
    pub subscription: Vec<u8>,
    pub assignment: Vec<u8>,
}

/// A batch of keys and values, stamped now. `None` is null.
pub fn batch(records: &[(Option<&str>, Option<&str>)], producer: Option<Producer>) -> Vec<u8> {
    let time_ms = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() as i64;
    let mut bytes = Vec::new();
    let mut writer = BatchWriter::new(&mut bytes);
    for (key, value) in records {
        let (key, value) = (key.map(str::as_bytes), value.map(str::as_bytes));
        writer.push(&Record { time_ms, key, value, ..Record::default() });
    }
    writer.finish(0, producer);
    bytes
}

pub struct Kafka {
    pub socket: TcpStream,
    /// The reason that came with the last answer that had room for one.
    pub reason: String,
}

/// The connection.
impl Kafka {
    pub fn connect(node: &Node) -> Self {
        let socket = TcpStream::connect(node.address("kafka")).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        Self { socket, reason: String::new() }
    }

    /// Connects, and logs in with SASL PLAIN.
    #[track_caller]
    pub fn with_token(node: &Node, token: &str) -> Self {
        let mut client = Self::connect(node);
        assert_eq!(client.call(17, 1, |w| w.string("PLAIN")).i16(), 0);
        let mut r = client.call(36, 0, |w| w.bytes(format!("\0user\0{token}").as_bytes()));
        assert_eq!((r.i16(), r.string()), (0, String::new()));
        client
    }

    /// Sends a request, and does not wait for its response.
    pub fn send(&mut self, key: i16, version: i16, body: impl FnOnce(&mut Writer) -> &mut Writer) {
        let mut request = Writer::default();
        body(request.i16(key).i16(version).i32(0).string("test"));
        self.socket.write_all(&Writer::default().bytes(&request.0).0).unwrap();
    }

    /// `None` once the broker has closed the connection.
    pub fn receive(&mut self) -> Option<Reader> {
        let mut length = [0; 4];
        (self.socket.read(&mut length[..1]).unwrap() == 1).then_some(())?;
        self.socket.read_exact(&mut length[1..]).unwrap();
        let mut response = vec![0; u32::from_be_bytes(length) as usize];
        self.socket.read_exact(&mut response).unwrap();
        Some(Reader::new(response.split_off(4)))
    }

    #[track_caller]
    pub fn call(
        &mut self,
        key: i16,
        version: i16,
        body: impl FnOnce(&mut Writer) -> &mut Writer,
    ) -> Reader {
        self.send(key, version, body);
        self.receive().expect("the broker closed the connection")
    }

    /// Reads an error code and the reason that follows it.
    fn check_with_reason(&mut self, r: &mut Reader) -> Outcome {
        let code = r.i16();
        self.reason = r.string();
        check(code)
    }
}

/// Records.
impl Kafka {
    /// Writes values with no keys, and returns the first one's offset.
    pub fn produce(&mut self, topic: &str, partition: i32, values: &[&str]) -> Outcome<i64> {
        let records: Vec<_> = values.iter().map(|value| (None, Some(*value))).collect();
        self.produce_batch(topic, partition, &batch(&records, None))
    }

    /// Writes one record with a key. `None` is a tombstone.
    pub fn produce_keyed(
        &mut self,
        topic: &str,
        partition: i32,
        key: &str,
        value: Option<&str>,
    ) -> Outcome<i64> {
        self.produce_batch(topic, partition, &batch(&[(Some(key), value)], None))
    }

    pub fn produce_batch(&mut self, topic: &str, partition: i32, batch: &[u8]) -> Outcome<i64> {
        self.send_produce(topic, partition, -1, batch);
        self.receive_produce()
    }

    pub fn send_produce(&mut self, topic: &str, partition: i32, acks: i16, batch: &[u8]) {
        self.send(0, 8, |w| {
            w.nullable_string(None).i16(acks).i32(TIMEOUT_MS);
            w.partition(topic, partition).bytes(batch)
        });
    }

    pub fn receive_produce(&mut self) -> Outcome<i64> {
        let mut r = self.receive().expect("the broker closed the connection");
        let (code, offset, _append_time, _start) = (r.partition().i16(), r.i64(), r.i64(), r.i64());
        let _record_errors = r.array(|r| (r.i32(), r.string()));
        self.reason = r.string();
        check(code).map(|()| offset)
    }

    /// One fetch of up to 1 MiB, which does not wait.
    pub fn fetch(&mut self, topic: &str, partition: i32, offset: i64) -> Outcome<Fetched> {
        self.send_fetch(topic, partition, offset, 0);
        self.receive_fetch(offset)
    }

    pub fn send_fetch(&mut self, topic: &str, partition: i32, offset: i64, wait_ms: i32) {
        let (replica, min_bytes, max_bytes, isolation) = (-1, 1, 1 << 20, 0);
        self.send(1, 4, |w| {
            w.i32(replica).i32(wait_ms).i32(min_bytes).i32(max_bytes).i8(isolation);
            w.partition(topic, partition).i64(offset).i32(max_bytes)
        });
    }

    pub fn receive_fetch(&mut self, offset: i64) -> Outcome<Fetched> {
        let mut r = self.receive().expect("the broker closed the connection");
        Fetched::read(r.skip(4).partition(), offset)
    }

    /// One fetch of a topic's first partitions, each from its offset.
    pub fn fetch_all(&mut self, topic: &str, offsets: &[i64]) -> Vec<Fetched> {
        let mut r = self.call(1, 4, |w| {
            w.i32(-1).i32(0).i32(1).i32(50 << 20).i8(0).i32(1).string(topic);
            let numbered = Vec::from_iter((0..).zip(offsets));
            w.array(&numbered, |w, (number, offset)| w.i32(*number).i64(**offset).i32(1 << 20))
        });
        let all = r.skip(4).only().array(|r| {
            let number = r.i32() as usize;
            (number, Fetched::read(r, offsets[number]).unwrap())
        });
        BTreeMap::from_iter(all).into_values().collect()
    }

    /// Fetches from `offset` to the partition's end. Panics where a consumer would be stuck.
    #[track_caller]
    pub fn read(&mut self, topic: &str, partition: i32, mut offset: i64) -> Outcome<Vec<Message>> {
        let mut messages = Vec::new();
        loop {
            self.send_fetch(topic, partition, offset, 0);
            let mut fetched = self.receive_fetch(offset)?;
            if fetched.next_offset == offset && offset < fetched.high_watermark {
                // The first fetch may have ended before the disk was read.
                self.send_fetch(topic, partition, offset, 5000);
                fetched = self.receive_fetch(offset)?;
                assert!(fetched.next_offset > offset, "stuck at offset {offset} of {topic}");
            }
            messages.append(&mut fetched.messages);
            offset = fetched.next_offset;
            if offset >= fetched.high_watermark {
                return Ok(messages);
            }
        }
    }

    /// Every value that a partition still has. Null reads as empty.
    #[track_caller]
    pub fn values(&mut self, topic: &str, partition: i32) -> Vec<String> {
        let start = self.list_offset(topic, partition, EARLIEST).unwrap();
        let messages = self.read(topic, partition, start).unwrap();
        messages.into_iter().map(|message| message.value.unwrap_or_default()).collect()
    }

    /// The offset for a time, or for [`EARLIEST`] or [`LATEST`].
    pub fn list_offset(&mut self, topic: &str, partition: i32, time_ms: i64) -> Outcome<i64> {
        let mut r = self.call(2, 1, |w| w.i32(-1).partition(topic, partition).i64(time_ms));
        let (code, _time_ms, offset) = (r.partition().i16(), r.i64(), r.i64());
        check(code).map(|()| offset)
    }

    /// Returns the partition's new start.
    pub fn delete_records(&mut self, topic: &str, partition: i32, before: i64) -> Outcome<i64> {
        let mut r = self.call(21, 0, |w| w.partition(topic, partition).i64(before).i32(TIMEOUT_MS));
        let start = r.skip(4).partition().i64();
        check(r.i16()).map(|()| start)
    }
}

impl Fetched {
    /// Like any consumer, it leaves out the records before the `offset` that it asked for.
    fn read(r: &mut Reader, offset: i64) -> Outcome<Self> {
        check(r.i16())?;
        let (high_watermark, _stable, _aborted) = (r.i64(), r.i64(), r.array(|r| r.raw(16)));
        let mut fetched = Self { messages: Vec::new(), next_offset: offset, high_watermark };
        let mut batches = Reader::new(r.bytes());
        while !batches.is_empty() {
            let (base_offset, batch) = (batches.i64(), batches.bytes());
            fetched.read_batch(base_offset, &mut Reader::new(batch));
        }
        fetched.messages.retain(|message| message.offset >= offset);
        Ok(fetched)
    }

    /// Reads a batch from after its length.
    fn read_batch(&mut self, base_offset: i64, r: &mut Reader) {
        let (_leader_epoch, _magic, _crc, attributes) = (r.i32(), r.i8(), r.i32(), r.i16());
        assert_eq!(attributes & 7, 0, "this client does not decompress");
        let is_control = attributes & 0x20 != 0;
        self.next_offset = self.next_offset.max(base_offset + i64::from(r.i32()) + 1);
        let (_times, _producer) = (r.raw(16), r.raw(14));
        let messages = r.array(|r| {
            let length = r.varint();
            let mut r = Reader::new(r.raw(length as usize));
            let (_attributes, _time_delta, offset_delta) = (r.i8(), r.varint(), r.varint());
            let [key, value] = [(); 2].map(|()| {
                let length = r.varint();
                r.text(length)
            });
            Message { offset: base_offset + offset_delta, key, value }
        });
        if !is_control {
            self.messages.extend(messages);
        }
    }
}

/// Topics.
impl Kafka {
    /// Asks about a topic, which creates a missing one if `may_create`.
    pub fn metadata(&mut self, topic: &str, may_create: bool) -> Outcome<Topic> {
        topics(self.call(3, 4, |w| w.strings(&[topic]).i8(may_create.into()))).remove(0)
    }

    pub fn list_topics(&mut self) -> Vec<Topic> {
        topics(self.call(3, 4, |w| w.i32(-1).i8(0))).into_iter().map(Result::unwrap).collect()
    }

    /// `partitions` is -1 for the broker's default.
    pub fn create_topic(
        &mut self,
        topic: &str,
        partitions: i32,
        configs: &[(&str, &str)],
    ) -> Outcome {
        let configs: Vec<_> = configs.iter().map(|(name, value)| (*name, Some(*value))).collect();
        self.create_topic_with_nulls(topic, partitions, &configs)
    }

    pub fn create_topic_with_nulls(
        &mut self,
        topic: &str,
        partitions: i32,
        configs: &[(&str, Option<&str>)],
    ) -> Outcome {
        let (replicas, assignments, only_validates) = (-1, 0, 0);
        let mut r = self.call(19, 4, |w| {
            w.i32(1).string(topic).i32(partitions).i16(replicas).i32(assignments);
            w.array(configs, |w, (name, value)| w.string(name).nullable_string(*value));
            w.i32(TIMEOUT_MS).i8(only_validates)
        });
        self.check_with_reason(r.skip(4).only())
    }

    pub fn delete_topic(&mut self, topic: &str) -> Outcome {
        check(self.call(20, 1, |w| w.strings(&[topic]).i32(TIMEOUT_MS)).skip(4).only().i16())
    }

    /// Every setting of a topic. Null reads as empty.
    pub fn describe_configs(&mut self, topic: &str) -> Outcome<BTreeMap<String, String>> {
        let (every_key, synonyms) = (-1, 0);
        let mut r = self.call(32, 1, |w| w.i32(1).i8(2).string(topic).i32(every_key).i8(synonyms));
        self.check_with_reason(r.skip(8))?;
        let _resource = (r.i8(), r.string());
        let settings = r.array(|r| {
            let (setting, _flags) = ((r.string(), r.string()), r.raw(3));
            let _synonyms = r.array(|r| (r.string(), r.string(), r.i8()));
            setting
        });
        Ok(settings.into_iter().collect())
    }

    /// IncrementalAlterConfigs' SET. `None` is null.
    pub fn set_config(&mut self, topic: &str, name: &str, value: Option<&str>) -> Outcome {
        self.alter_config(topic, name, 0, value)
    }

    /// IncrementalAlterConfigs' DELETE.
    pub fn delete_config(&mut self, topic: &str, name: &str) -> Outcome {
        self.alter_config(topic, name, 1, None)
    }

    fn alter_config(&mut self, topic: &str, name: &str, how: i8, value: Option<&str>) -> Outcome {
        let mut r = self.call(44, 0, |w| {
            w.i32(1).i8(2).string(topic).i32(1).string(name).i8(how).nullable_string(value).i8(0)
        });
        self.check_with_reason(r.skip(8))
    }
}

/// The topics of a Metadata response.
fn topics(mut r: Reader) -> Vec<Outcome<Topic>> {
    let _brokers = r.skip(4).array(|r| (r.i32(), r.string(), r.i32(), r.string()));
    let (_cluster, _controller) = (r.string(), r.i32());
    r.array(|r| {
        let (code, name, is_internal) = (r.i16(), r.string(), r.i8() != 0);
        let partitions = r.array(|r| (r.raw(10), r.array(Reader::i32), r.array(Reader::i32))).len();
        check(code).map(|()| Topic { name, is_internal, partitions })
    })
}

/// Groups.
impl Kafka {
    /// Joins as a new consumer of these topics. It waits for the group's other members to join
    /// again.
    pub fn join_group(&mut self, group: &str, topics: &[&str]) -> Outcome<Member> {
        let new = Member { group: group.to_owned(), generation: -1, id: String::new() };
        self.rejoin_group(&new, topics)
    }

    pub fn rejoin_group(&mut self, member: &Member, topics: &[&str]) -> Outcome<Member> {
        let (session_ms, rebalance_ms, mut subscription) = (600_000, 5000, Writer::default());
        subscription.i16(0).strings(topics).bytes(b"");
        let mut r = self.call(11, 1, |w| {
            w.string(&member.group).i32(session_ms).i32(rebalance_ms).string(&member.id);
            w.string("consumer").i32(1).string("range").bytes(&subscription.0)
        });
        check(r.i16())?;
        let (generation, _protocol, _leader, id) = (r.i32(), r.string(), r.string(), r.string());
        Ok(Member { group: member.group.clone(), generation, id })
    }

    /// As the group's leader, gives itself these partitions of each topic.
    pub fn sync_group(&mut self, member: &Member, assigned: &[(&str, &[i32])]) -> Outcome {
        let mut assignment = Writer::default();
        assignment.i16(0).array(assigned, |w, (topic, partitions)| {
            w.string(topic).array(partitions, |w, partition| w.i32(*partition))
        });
        assignment.bytes(b"");
        let body = |w: &mut Writer| _ = w.i32(1).string(&member.id).bytes(&assignment.0);
        check(self.call_as(14, 0, member, body).i16())
    }

    pub fn heartbeat(&mut self, member: &Member) -> Outcome {
        check(self.call_as(12, 0, member, |_| ()).i16())
    }

    pub fn leave_group(&mut self, member: &Member) -> Outcome {
        check(self.call(13, 0, |w| w.string(&member.group).string(&member.id)).i16())
    }

    /// Commits from outside the group, which must have no members.
    pub fn commit(&mut self, group: &str, topic: &str, partition: i32, offset: i64) -> Outcome {
        let outsider = Member { group: group.to_owned(), generation: -1, id: String::new() };
        self.commit_as(&outsider, topic, partition, offset)
    }

    pub fn commit_as(
        &mut self,
        member: &Member,
        topic: &str,
        partition: i32,
        offset: i64,
    ) -> Outcome {
        let body =
            |w: &mut Writer| _ = w.i64(-1).partition(topic, partition).i64(offset).string("");
        check(self.call_as(8, 2, member, body).partition().i16())
    }

    /// OffsetFetch: the group's offset, or -1 if it has none.
    pub fn committed(&mut self, group: &str, topic: &str, partition: i32) -> Outcome<i64> {
        let mut r = self.call(9, 1, |w| w.string(group).partition(topic, partition));
        let (offset, _metadata) = (r.partition().i64(), r.string());
        check(r.i16()).map(|()| offset)
    }

    pub fn describe_group(&mut self, group: &str) -> Outcome<Group> {
        let mut r = self.call(15, 0, |w| w.strings(&[group]));
        check(r.skip(4).i16())?;
        let (_name, _state, _type, _protocol) = (r.string(), r.string(), r.string(), r.string());
        let members = r.array(|r| {
            let (_id, _client_id, _host) = (r.string(), r.string(), r.string());
            DescribedMember { subscription: r.bytes(), assignment: r.bytes() }
        });
        Ok(Group { members })
    }

    pub fn list_groups(&mut self) -> Outcome<Vec<String>> {
        let mut r = self.call(16, 0, |w| w);
        check(r.i16()).map(|()| r.array(|r| (r.string(), r.string()).0))
    }

    pub fn delete_group(&mut self, group: &str) -> Outcome {
        check(self.call(42, 0, |w| w.strings(&[group])).skip(4).only().i16())
    }

    /// Calls with a request that opens with a group, a generation and a member.
    fn call_as(
        &mut self,
        key: i16,
        version: i16,
        member: &Member,
        rest: impl FnOnce(&mut Writer),
    ) -> Reader {
        self.call(key, version, |w| {
            rest(w.string(&member.group).i32(member.generation).string(&member.id));
            w
        })
    }
}

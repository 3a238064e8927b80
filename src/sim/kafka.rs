//! A simulated client's connection in Kafka's protocol. It speaks one old version of each request,
//! about partition 0 of one topic. [`KafkaClient::call`] sends any other.

use mortarmq_shards::content::kafka::{BatchWriter, Producer, Record, RecordBatch};

use super::cluster::Cluster;
use super::socket::{ClientEnd, Lost, length_prefixed};
use crate::listener::KafkaSession;
use crate::listener::kafka::codec::{Reader, Writer};
use crate::listener::kafka::request::Api;

/// The broker's answer or its error code, if either came.
pub type Coded<T = ()> = Result<Result<T, i16>, Lost>;

pub fn check<T>(code: i16, result: T) -> Result<T, i16> {
    if code == 0 { Ok(result) } else { Err(code) }
}

/// Opens a list of one topic with its partition 0, whose other fields follow.
pub fn partition<'w>(w: &'w mut Writer, topic: &str) -> &'w mut Writer {
    w.i32(1).string(topic).i32(1).i32(0)
}

/// Reads a list of one topic with one partition.
pub fn of_partition<'r, T>(r: &mut Reader<'r>, read: impl FnMut(&mut Reader<'r>) -> T) -> T {
    r.topics(read).remove(0).1.remove(0).1
}

#[derive(Clone, Debug)]
pub struct Membership {
    pub group: &'static str,
    pub generation: i32,
    pub id: String,
    /// The ids of all members, if this one leads the group.
    pub members: Vec<String>,
}

impl Membership {
    pub fn outside(group: &'static str) -> Self {
        Self { group, generation: -1, id: String::new(), members: Vec::new() }
    }

    pub fn write<'w>(&self, w: &'w mut Writer) -> &'w mut Writer {
        w.string(self.group).i32(self.generation).string(&self.id)
    }
}

/// A fetch's error code, the partition's end, and each record's offset and value.
pub type Fetched = (i16, i64, Vec<(i64, Vec<u8>)>);

pub struct KafkaClient<'a> {
    socket: ClientEnd<'a>,
}

impl<'a> KafkaClient<'a> {
    pub async fn connect(cluster: &'a Cluster, token: &str) -> Result<Self, Lost> {
        let socket = ClientEnd::connect::<KafkaSession>(cluster, length_prefixed)?;
        let mut client = Self { socket };
        client.call(Api::SaslHandshake, 1, |w| w.string("PLAIN"), |_| ()).await?;
        let login = format!("\0\0{token}");
        let code =
            client.call(Api::SaslAuthenticate, 0, |w| w.bytes(login.as_bytes()), |r| r.i16());
        assert_eq!(code.await?, 0);
        Ok(client)
    }

    /// The version must not be a flexible one.
    pub async fn call<T>(
        &mut self,
        api: Api,
        version: i16,
        write: impl FnOnce(&mut Writer) -> &mut Writer,
        read: impl FnOnce(&mut Reader<'_>) -> T,
    ) -> Result<T, Lost> {
        // A request has its key and its version where a response has its correlation id.
        let mut w =
            Writer::new(Vec::new(), (api as i32) << 16 | i32::from(version), version, false);
        write(w.i32(0).string("sim"));
        self.socket.write(&w.finish(), 0);
        let response = self.socket.read().await?;
        let mut r = Reader::new(&response[8..]);
        let result = read(&mut r);
        r.check().expect("the response is cut short");
        Ok(result)
    }

    pub async fn create_topic(&mut self, topic: &str, partitions: u16) -> Coded {
        let (replicas, timeout_ms, only_validates) = (-1, 1000, false);
        self.call(
            Api::CreateTopics,
            4,
            |w| {
                w.i32(1).string(topic).i32(partitions.into()).i16(replicas);
                w.empty_array().empty_array().i32(timeout_ms).bool(only_validates)
            },
            |r| check((r.i32(), r.i32(), r.string(), r.i16()).3, ()),
        )
        .await
    }

    /// Returns the first value's offset.
    pub async fn produce(
        &mut self,
        topic: &str,
        values: &[impl AsRef<[u8]>],
        producer: Option<Producer>,
    ) -> Coded<i64> {
        let (mut batch, acks, timeout_ms) = (Vec::new(), -1, 1000);
        let mut writer = BatchWriter::new(&mut batch);
        for value in values {
            writer.push(&Record { value: Some(value.as_ref()), ..Record::default() });
        }
        writer.finish(0, producer);
        self.call(
            Api::Produce,
            3,
            |w| partition(w.nullable_string(None).i16(acks).i32(timeout_ms), topic).bytes(&batch),
            |r| of_partition(r, |r| check(r.i16(), r.i64())),
        )
        .await
    }

    /// Like any consumer, it leaves out the records before `offset`.
    pub async fn fetch(&mut self, topic: &str, offset: i64, wait_ms: i32) -> Result<Fetched, Lost> {
        let (replica, min_bytes, max_bytes, isolation) = (-1, 1, 4096, 0);
        let read = |r: &mut Reader<'_>| {
            let (code, end, _stable, _aborted) = (r.i16(), r.i64(), r.i64(), r.i32());
            let (mut batches, mut records) = (r.bytes(), Vec::new());
            while let Some(length) = batches.get(8..).and_then(length_prefixed) {
                let bytes = batches.split_off(..8 + length).expect("a batch is whole");
                let batch = RecordBatch::parse(bytes).expect("a batch is intact");
                let all = batch.records(batch.plain().expect("nobody compresses"));
                let values = all.map(|record| record.value.unwrap_or_default().to_vec());
                records.extend((Reader::new(bytes).i64()..).zip(values));
            }
            records.retain(|(at, _)| *at >= offset);
            (code, end, records)
        };
        self.call(
            Api::Fetch,
            4,
            |w| {
                w.i32(replica).i32(wait_ms).i32(min_bytes).i32(max_bytes).i8(isolation);
                partition(w, topic).i64(offset).i32(max_bytes)
            },
            |r| (r.i32(), of_partition(r, read)).1,
        )
        .await
    }

    pub async fn join(&mut self, member: &Membership, topic: &str) -> Coded<Membership> {
        let (session_ms, rebalance_ms) = (1000, 700);
        let subscription = [&[0, 0, 0, 0, 0, 1, 0, topic.len() as u8], topic.as_bytes()].concat();
        self.call(
            Api::JoinGroup,
            1,
            |w| {
                w.string(member.group).i32(session_ms).i32(rebalance_ms).string(&member.id);
                w.string("consumer").i32(1).string("range").bytes(&subscription)
            },
            |r| {
                let (code, generation, _protocol, _leader) =
                    (r.i16(), r.i32(), r.string(), r.string());
                let id = r.string().to_owned();
                let members = r.array(|r| (r.string().to_owned(), r.bytes()).0);
                check(code, Membership { group: member.group, generation, id, members })
            },
        )
        .await
    }

    /// Returns whether this member is to read. A leader has the members take turns.
    pub async fn sync(&mut self, member: &Membership) -> Coded<bool> {
        let reader = member.members.iter().cycle().nth(member.generation.max(0) as usize);
        self.call(
            Api::SyncGroup,
            0,
            |w| member.write(w).array(reader, |w, id| w.string(id).bytes(b"all")),
            |r| check(r.i16(), !r.bytes().is_empty()),
        )
        .await
    }

    pub async fn commit(&mut self, member: &Membership, topic: &str, offset: i64) -> Coded {
        self.call(
            Api::OffsetCommit,
            2,
            |w| partition(member.write(w).i64(-1), topic).i64(offset).string(""),
            |r| check(of_partition(r, Reader::i16), ()),
        )
        .await
    }

    /// It is -1 if the group has none.
    pub async fn committed(&mut self, group: &str, topic: &str) -> Coded<i64> {
        let read = |r: &mut Reader<'_>| {
            let (offset, _metadata) = (r.i64(), r.string());
            check(r.i16(), offset)
        };
        self.call(
            Api::OffsetFetch,
            1,
            |w| partition(w.string(group), topic),
            |r| of_partition(r, read),
        )
        .await
    }
}

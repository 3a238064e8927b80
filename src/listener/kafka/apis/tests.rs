//! Sends requests as bytes to a simulated node.

use mortarmq_shards::content::kafka::Producer;

use crate::listener::kafka::codec::{Reader, Writer};
use crate::listener::kafka::fault::Code;
use crate::listener::kafka::request::Api;
use crate::sim::Lost;
use crate::sim::cluster::Cluster;
use crate::sim::kafka::{Coded, KafkaClient, Membership, check, of_partition, partition};

/// Runs a test as a client that may do anything, on a node whose topic `t` has three records.
fn with_records(test: impl AsyncFnOnce(&Cluster, &mut KafkaClient<'_>) -> Result<(), Lost>) {
    let cluster = &Cluster::calm(1);
    let client = async {
        let mut client = KafkaClient::connect(cluster, "operator").await?;
        assert_eq!(client.create_topic("t", 2).await?, Ok(()));
        assert_eq!(client.produce("t", &["a", "b", "c"], None).await?, Ok(0));
        test(cluster, &mut client).await
    };
    cluster.run(client).expect("the connection stays open");
}

fn refused<T>(code: Code) -> Result<T, i16> {
    Err(code as i16)
}

async fn list_offset(client: &mut KafkaClient<'_>, time_ms: i64) -> Coded<i64> {
    let read = |r: &mut Reader<'_>| of_partition(r, |r| check(r.i16(), (r.i64(), r.i64()).1));
    client.call(Api::ListOffsets, 1, |w| partition(w.i32(-1), "t").i64(time_ms), read).await
}

/// The error code and the partition count of a topic.
async fn metadata(client: &mut KafkaClient<'_>, topic: &str, may_create: bool) -> Coded<usize> {
    let read = |r: &mut Reader<'_>| {
        let _brokers = (r.i32(), r.array(|r| (r.i32(), r.string(), r.i32(), r.string())));
        let (_cluster, _controller, _count) = (r.string(), r.i32(), r.i32());
        let (code, _name, _is_internal) = (r.i16(), r.string(), r.bool());
        check(code, r.i32() as usize)
    };
    client.call(Api::Metadata, 4, |w| w.array([topic], Writer::string).bool(may_create), read).await
}

/// Calls with a list of one name, which is answered with a list of one name and its error code.
async fn delete(client: &mut KafkaClient<'_>, api: Api, name: &str) -> Coded {
    let read = |r: &mut Reader<'_>| check((r.i32(), r.i32(), r.string(), r.i16()).3, ());
    let timeout = (api == Api::DeleteTopics).then_some(1000);
    client
        .call(
            api,
            1,
            |w| timeout.into_iter().fold(w.array([name], Writer::string), Writer::i32),
            read,
        )
        .await
}

#[test]
fn a_topic_is_listed_from_its_creation_to_its_deletion() {
    with_records(async |_, client| {
        assert_eq!(metadata(client, "t", false).await?, Ok(2));
        assert_eq!(client.create_topic("t", 2).await?, refused(Code::TopicAlreadyExists));
        assert_eq!(client.create_topic("no spaces", 2).await?, refused(Code::InvalidTopic));
        assert_eq!(client.create_topic("u", 0).await?, refused(Code::InvalidPartitions));
        assert_eq!(delete(client, Api::DeleteTopics, "t").await?, Ok(()));
        assert_eq!(metadata(client, "t", false).await?, refused(Code::UnknownTopicOrPartition));
        assert_eq!(client.fetch("t", 0, 0).await?.0, Code::UnknownTopicOrPartition as i16);
        Ok(())
    });
}

#[test]
fn a_fetch_at_the_end_waits_for_the_next_record_or_its_time() {
    with_records(async |cluster, client| {
        let began_ms = cluster.ms();
        assert_eq!(client.fetch("t", 3, 500).await?, (0, 3, vec![]));
        assert!((500..600).contains(&(cluster.ms() - began_ms)));

        let mut producer = KafkaClient::connect(cluster, "operator").await?;
        let (began_ms, record) = (cluster.ms(), producer.produce("t", &["d"], None));
        let (fetched, _) = futures_lite::future::zip(client.fetch("t", 3, 1000), record).await;
        assert_eq!(fetched?, (0, 4, vec![(3, b"d".to_vec())]));
        assert!(cluster.ms() - began_ms < 1000);
        assert_eq!(client.fetch("t", 5, 0).await?.0, Code::OffsetOutOfRange as i16);
        Ok(())
    });
}

#[test]
fn deleting_records_moves_the_earliest_offset() {
    with_records(async |_, client| {
        for (before, expected) in [(4, refused(Code::OffsetOutOfRange)), (2, Ok(2)), (1, Ok(2))] {
            let read = |r: &mut Reader<'_>| {
                let (_throttle, (start, code)) = (r.i32(), of_partition(r, |r| (r.i64(), r.i16())));
                check(code, start)
            };
            let start = client.call(
                Api::DeleteRecords,
                0,
                |w| partition(w, "t").i64(before).i32(1000),
                read,
            );
            assert_eq!(start.await?, expected);
        }
        assert_eq!(
            (list_offset(client, -2).await?, list_offset(client, -1).await?),
            (Ok(2), Ok(3))
        );
        assert_eq!(client.fetch("t", 1, 0).await?.0, Code::OffsetOutOfRange as i16);
        Ok(())
    });
}

#[test]
fn a_producer_gets_an_id_of_its_own_and_its_repeats_are_stored_once() {
    with_records(async |_, client| {
        let mut ids = [0; 2];
        for id in &mut ids {
            let read = |r: &mut Reader<'_>| (r.i32(), r.i16(), r.i64()).2;
            *id = client
                .call(Api::InitProducerId, 0, |w| w.nullable_string(None).i32(0), read)
                .await?;
        }
        assert!(ids[0] != ids[1] && ids[0] >= 0 && ids[1] >= 0);
        for (sequence, expected) in
            [(0, Ok(3)), (0, Ok(3)), (2, refused(Code::OutOfOrderSequenceNumber))]
        {
            let producer = Producer { id: ids[0], epoch: 0, sequence };
            assert_eq!(client.produce("t", &["d"], Some(producer)).await?, expected);
        }
        Ok(())
    });
}

#[test]
fn a_changed_setting_is_described_and_enforced() {
    with_records(async |_, client| {
        let (topic, name, set) = (2, "max.message.bytes", 0);
        for (value, expected) in [("many", refused(Code::InvalidConfig)), ("100", Ok(()))] {
            let altered = client.call(
                Api::IncrementalAlterConfigs,
                0,
                |w| {
                    w.i32(1)
                        .i8(topic)
                        .string("t")
                        .i32(1)
                        .string(name)
                        .i8(set)
                        .string(value)
                        .bool(false)
                },
                |r| check((r.i32(), r.i32(), r.i16()).2, ()),
            );
            assert_eq!(altered.await?, expected);
        }
        let value = client.call(
            Api::DescribeConfigs,
            1,
            |w| w.i32(1).i8(topic).string("t").array([name], Writer::string).bool(false),
            |r| {
                let _resource = (r.i32(), r.i32(), r.i16(), r.string(), r.i8(), r.string());
                (r.i32(), r.string(), r.string().to_owned()).2
            },
        );
        assert_eq!(value.await?, "100");
        assert_eq!(client.produce("t", &[[0; 100]], None).await?, refused(Code::MessageTooLarge));
        Ok(())
    });
}

#[test]
fn only_the_current_generation_commits() {
    with_records(async |_, client| {
        let outsider = Membership::outside("g");
        let first = client.join(&outsider, "t").await?.unwrap();
        assert_eq!(client.sync(&first).await?, Ok(true));
        assert_eq!(client.committed("g", "t").await?, Ok(-1));
        assert_eq!(client.commit(&first, "t", 1).await?, Ok(()));
        let second = client.join(&first, "t").await?.unwrap();
        assert_eq!(client.sync(&second).await?, Ok(true));
        assert_eq!(client.commit(&first, "t", 2).await?, refused(Code::IllegalGeneration));
        assert_eq!(client.commit(&outsider, "t", 2).await?, refused(Code::UnknownMemberId));
        assert_eq!(client.committed("g", "t").await?, Ok(1));
        Ok(())
    });
}

#[test]
fn a_silent_member_is_dropped_and_then_its_group_can_be_deleted() {
    with_records(async |cluster, client| {
        let member = client.join(&Membership::outside("g"), "t").await?.unwrap();
        assert_eq!(client.sync(&member).await?, Ok(true));
        assert_eq!(client.commit(&member, "t", 1).await?, Ok(()));
        assert_eq!(delete(client, Api::DeleteGroups, "g").await?, refused(Code::NonEmptyGroup));
        let expired_ms = cluster.ms() + 2000;
        cluster.until(|world| world.ms > expired_ms).await;
        let heartbeat = client.call(Api::Heartbeat, 0, |w| member.write(w), |r| r.i16());
        assert_eq!(heartbeat.await?, Code::UnknownMemberId as i16);
        assert_eq!(delete(client, Api::DeleteGroups, "g").await?, Ok(()));
        assert_eq!(client.committed("g", "t").await?, Ok(-1));
        Ok(())
    });
}

#[test]
fn a_token_does_only_what_it_is_granted() {
    with_records(async |cluster, _| {
        let denied = Code::TopicAuthorizationFailed;
        let producer = &mut KafkaClient::connect(cluster, "producer").await?;
        assert_eq!(producer.produce("t", &["d"], None).await?, Ok(3));
        assert_eq!(producer.fetch("t", 0, 0).await?, (denied as i16, -1, vec![]));
        assert_eq!(delete(producer, Api::DeleteTopics, "t").await?, refused(denied));
        assert_eq!(metadata(producer, "u", true).await?, refused(denied));
        let joined = producer.join(&Membership::outside("g"), "t").await?;
        assert_eq!(joined.map(drop), refused(Code::GroupAuthorizationFailed));

        let consumer = &mut KafkaClient::connect(cluster, "consumer").await?;
        assert_eq!(consumer.produce("t", &["e"], None).await?, refused(denied));
        assert_eq!(consumer.fetch("t", 3, 500).await?, (0, 4, vec![(3, b"d".to_vec())]));
        Ok(())
    });
}

//! A Kafka client: it produces idempotent batches, and reads and commits as a member of a group.

use mortarmq_shards::content::kafka::Producer;
use mortarmq_shards::sim::workload::{PARTITIONS, STREAMED};

use super::cluster::Cluster;
use super::kafka::{KafkaClient, Membership};
use super::socket::{Lost, reconnecting};
use crate::listener::kafka::fault::Code;

const RECORDS: i32 = 3;

pub async fn stream(cluster: &Cluster, id: i64) {
    let (mut producer, mut is_unanswered) = (Producer { id, epoch: 0, sequence: 0 }, false);
    let mut member = Membership::outside(STREAMED);
    reconnecting(async || {
        let mut client = KafkaClient::connect(cluster, "streamer").await?;
        _ = client.create_topic(STREAMED, PARTITIONS).await?;
        while cluster.pause(2).await || is_unanswered {
            let values: Vec<_> =
                (0..RECORDS).map(|at| format!("{id}-{}", producer.sequence + at)).collect();
            is_unanswered = true;
            match client.produce(STREAMED, &values, Some(producer)).await? {
                Ok(offset) => {
                    for (offset, value) in (offset..).zip(values) {
                        stored(cluster, offset, value.as_bytes());
                    }
                    producer.sequence += RECORDS;
                    cluster.count("record batches");
                }
                Err(code) if code == Code::KafkaStorageError as i16 => continue,
                Err(code) if code == Code::NotLeaderOrFollower as i16 => return Err(Lost),
                Err(code) if code == Code::UnknownTopicOrPartition as i16 => return Err(Lost),
                Err(code) => assert!(cluster.is_ruined(), "{producer:?} got error {code}"),
            }
            is_unanswered = false;
            if cluster.one_in(3) && is_reader(cluster, &mut client, &mut member).await? {
                read_and_commit(cluster, &mut client, &member).await?;
            }
        }
        // Whatever the storm did to the group, each member gets its turn again.
        while !cluster.is_ruined() {
            if is_reader(cluster, &mut client, &mut member).await?
                && read_and_commit(cluster, &mut client, &member).await?
            {
                break;
            }
            if cluster.one_in(4) {
                return Err(Lost);
            }
            cluster.pause(10).await;
        }
        Ok(())
    })
    .await
}

fn stored(cluster: &Cluster, offset: i64, value: &[u8]) {
    if !cluster.is_ruined() {
        cluster.world().oracle.streams.stored(offset as u64 + 1, value);
    }
}

/// Whether the group has given this member the partition. It joins again if it has to.
async fn is_reader(
    cluster: &Cluster,
    client: &mut KafkaClient<'_>,
    member: &mut Membership,
) -> Result<bool, Lost> {
    match client.sync(member).await? {
        Ok(is_reader) => return Ok(is_reader),
        Err(code) if code == Code::UnknownMemberId as i16 => member.id.clear(),
        Err(_) => {}
    }
    let told = cluster.world().oracle.streams.generation;
    let Ok(joined) = client.join(member, STREAMED).await? else { return Ok(false) };
    assert!(joined.generation >= told || cluster.is_ruined(), "a generation was lost");
    let latest = cluster.world().oracle.streams.generation.max(joined.generation);
    cluster.world().oracle.streams.generation = latest;
    *member = joined;
    Ok(client.sync(member).await? == Ok(true))
}

/// Returns whether the commit was stored.
async fn read_and_commit(
    cluster: &Cluster,
    client: &mut KafkaClient<'_>,
    member: &Membership,
) -> Result<bool, Lost> {
    let promised = cluster.world().oracle.streams.committed;
    let Ok(committed) = client.committed(STREAMED, STREAMED).await? else { return Ok(false) };
    let mut next = committed.max(0);
    assert!(next >= promised || cluster.is_ruined(), "a committed offset was lost");
    let (code, end, records) = client.fetch(STREAMED, next, 50).await?;
    let is_beyond = code == Code::OffsetOutOfRange as i16 && next > end;
    assert!(!is_beyond || cluster.is_ruined(), "a consumer would be reset");
    for (offset, value) in records {
        assert!(offset == next || cluster.is_ruined(), "a fetch has a gap");
        stored(cluster, offset, &value);
        next = offset + 1;
    }
    if code != 0 || client.commit(member, STREAMED, next).await?.is_err() {
        return Ok(false);
    }
    let world = &mut *cluster.world();
    world.oracle.streams.committed = world.oracle.streams.committed.max(next);
    world.count("offset commits");
    Ok(true)
}

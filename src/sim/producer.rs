//! The clients that publish in the native protocol.

use std::collections::{BTreeSet, VecDeque};

use mortarmq::protocol::{
    ANY_PARTITION, ErrorCode, KeyHash, Publish, PublishOptions, Published, Request,
};
use mortarmq_shards::model::Origin;
use mortarmq_shards::sim::workload::{
    self, CAPPED, COMPACTED, DELAYS_MS, PARTITIONS, QUOTA_BYTES, TIMED, TOPIC,
};
use serde_json::{Value, json};

use super::cluster::{Cluster, next_step};
use super::native::{NativeClient, is_retried};
use super::socket::{Lost, reconnecting};

/// The messages with this key are due long after any run has ended, or cancelled before that.
const DOOMED: &str = "doomed";
const BURST_MAX: u64 = 8;

/// A publish that has no key and no producer.
pub fn plain(topic_id: u16, partition: u16, value: &[u8]) -> Publish<'_> {
    let options = PublishOptions::NONE;
    Publish { topic_id, partition, producer_id: 0, producer_seq: 0, key: b"", value, options }
}

fn any_partition(cluster: &Cluster) -> u16 {
    cluster.draw(..u64::from(PARTITIONS)) as u16
}

/// Keeps several publishes on their way. After a refusal it sends all that are unanswered again, in
/// order, before any new one. Odd producers leave it to the broker to place their keys.
pub async fn produce(cluster: &Cluster, producer: u64) {
    let (mut last_seq, mut unanswered) = (0, BTreeSet::<u64>::new());
    let partition_of = |origin| KeyHash::default().partition(&workload::key(origin), PARTITIONS);
    let on_receipt = |origin, Published { sequence, commit_seq, options, .. }| {
        assert!(
            sequence <= commit_seq,
            "a receipt for {sequence} is above the ceiling {commit_seq}"
        );
        cluster.world().oracle.receipt(partition_of(origin), sequence, origin);
        cluster.count(if options.deduplicated { "deduplicated" } else { "receipt" });
    };
    cluster.until(|world| world.oracle.is_set_up).await;
    reconnecting(async || {
        let (mut client, topic_id) = NativeClient::open(cluster, "producer", TOPIC).await?;
        let (mut is_refused, mut sent) = (false, VecDeque::new());
        while !(cluster.world().is_calm() && unanswered.is_empty()) {
            let wants_more =
                !is_refused && unanswered.len() < 12 && cluster.world().wants_messages();
            let mut seqs: Vec<u64> = Vec::new();
            if sent.is_empty() && !unanswered.is_empty() {
                is_refused = false;
                seqs.extend(&unanswered);
            } else if wants_more && cluster.one_in(4) {
                seqs.extend(last_seq + 1..=last_seq + cluster.draw(1..4));
                last_seq += seqs.len() as u64;
                unanswered.extend(&seqs);
            }
            for seq in seqs {
                let origin = Origin { producer, seq };
                let partition =
                    if producer % 2 == 1 { ANY_PARTITION } else { partition_of(origin) };
                client.send(Request::Publish(Publish {
                    producer_id: producer,
                    producer_seq: seq,
                    key: &workload::key(origin),
                    ..plain(topic_id, partition, &workload::value(origin))
                }));
                sent.push_back(origin);
            }
            next_step().await;
            while let Some(&origin) = sent.front()
                && let Some(answer) = futures_lite::future::poll_once(client.receipt()).await
            {
                sent.pop_front();
                match answer? {
                    Ok(receipt) => on_receipt(origin, receipt),
                    Err(code) if is_retried(code) => {
                        is_refused = true;
                        continue;
                    }
                    Err(code) => assert!(cluster.is_ruined(), "{origin:?} got {code}"),
                }
                unanswered.remove(&origin.seq);
            }
            if is_refused && cluster.one_in(8) {
                return Err(Lost);
            }
        }
        Ok(())
    })
    .await
}

/// Connects to a topic that has these settings.
async fn configured<'a>(
    cluster: &'a Cluster,
    topic: &str,
    mut settings: Value,
) -> Result<(NativeClient<'a>, u16), Lost> {
    let (mut client, topic_id) = NativeClient::open(cluster, "tenant", topic).await?;
    (settings["command"], settings["topic"]) = ("topics configure".into(), topic.into());
    client.admin(settings).await??;
    Ok((client, topic_id))
}

/// Publishes to a topic that nobody reads. Each message names its topic, so that one that turns up
/// in another shows. Returns once the storm is over, or by chance if `is_brief`.
async fn fill<'a>(
    cluster: &'a Cluster,
    topic: &str,
    limits: Value,
    is_brief: bool,
) -> Result<NativeClient<'a>, Lost> {
    let (mut client, topic_id) = configured(cluster, topic, limits).await?;
    let value = format!("{topic:900}");
    while cluster.pause(8).await && !(is_brief && cluster.one_in(15)) {
        client.send(Request::Publish(plain(topic_id, any_partition(cluster), value.as_bytes())));
        if client.receipt().await? == Err(ErrorCode::STORAGE_HIGH_WATERMARK) && topic == CAPPED {
            cluster.count("refused at its quota");
        }
    }
    Ok(client)
}

pub async fn fill_lasting(cluster: &Cluster, topic: &str) {
    let limits = match topic {
        CAPPED => json!({ "max_bytes": QUOTA_BYTES, "when_full": "refuse" }),
        _ => json!({ "max_age_ms": 1_800_000, "max_bytes": 1 << 30 }),
    };
    reconnecting(async || fill(cluster, topic, limits.clone(), false).await.map(drop)).await
}

/// Keeps creating, filling and deleting topics.
pub async fn fill_and_delete(cluster: &Cluster) {
    let (limits, mut number) = (json!({ "max_age_ms": 700, "max_bytes": 6000 }), 0);
    reconnecting(async || {
        while cluster.is_stormy() {
            let topic = format!("brief-{number}");
            let mut client = fill(cluster, &topic, limits.clone(), true).await?;
            number += 1;
            client.admin(json!({ "command": "topics delete", "topic": topic })).await??;
            cluster.count("topic deleted");
        }
        Ok(())
    })
    .await
}

/// Writes and deletes a few keys of a compacted topic, one write at a time.
pub async fn keep_keys(cluster: &Cluster) {
    let settings =
        json!({ "compact": true, "max_compaction_lag_ms": 200, "tombstone_retention_ms": 500 });
    let (mut seq, mut unanswered, mut is_configured) = (0u64, None, false);
    reconnecting(async || {
        let (mut client, topic_id) = match is_configured {
            true => NativeClient::open(cluster, "tenant", COMPACTED).await?,
            false => configured(cluster, COMPACTED, settings.clone()).await?,
        };
        is_configured = true;
        while cluster.pause(3).await || unanswered.is_some() {
            let (key, value) = unanswered.get_or_insert_with(|| {
                seq += 1;
                let repeats = cluster.choose(&[0, 1, 1, 40, 300]);
                (cluster.draw(..24) as u8, seq.to_le_bytes().repeat(repeats))
            });
            let partition = KeyHash::default().partition(&[*key], PARTITIONS);
            client.send(Request::Publish(Publish {
                producer_id: 11,
                producer_seq: seq,
                key: &[*key],
                ..plain(topic_id, partition, value)
            }));
            match client.receipt().await? {
                Ok(receipt) => {
                    let write = (*key, value.clone());
                    cluster.world().oracle.writes.stored(partition, receipt.sequence, write);
                }
                Err(code) if is_retried(code) => continue,
                Err(code) => assert!(cluster.is_ruined(), "a write got {code}"),
            }
            unanswered = None;
        }
        Ok(())
    })
    .await
}

/// Schedules bursts of jobs with mixed delays, repeats itself, and cancels some. Odd jobs are
/// deduplicated by their seq, and even ones by their dedup id.
pub async fn schedule(cluster: &Cluster) {
    let (mut last, mut unanswered, mut has_doomed) = (0u64, BTreeSet::new(), false);
    reconnecting(async || {
        let (mut client, topic_id) = NativeClient::open(cluster, "tenant", TIMED).await?;
        loop {
            let is_stormy = cluster.pause(6).await;
            let numbers = match cluster.draw(..10) {
                _ if !unanswered.is_empty() => Vec::from_iter(unanswered.iter().copied()),
                draw if has_doomed && (draw == 0 || !is_stormy) => {
                    let cancel =
                        json!({ "command": "scheduled cancel", "topic": TIMED, "key": DOOMED });
                    if client.admin(cancel).await??["cancelled"] != 0 {
                        cluster.count("cancelled");
                    }
                    has_doomed = is_stormy;
                    continue;
                }
                _ if !is_stormy => return Ok(()),
                1 => {
                    has_doomed = true;
                    client.send(Request::Publish(Publish {
                        key: DOOMED.as_bytes(),
                        options: PublishOptions::NONE.delay_ms(400 * 24 * 3_600_000),
                        ..plain(topic_id, any_partition(cluster), &[0; 8])
                    }));
                    client.receipt().await??;
                    continue;
                }
                // As a client would that has lost its receipts.
                2 | 3 => {
                    (last.saturating_sub(2 * BURST_MAX) + 1..=last).filter(|n| n % 2 == 1).collect()
                }
                _ => {
                    for _ in 0..cluster.draw(1..=BURST_MAX) {
                        let job = (any_partition(cluster), cluster.choose(&DELAYS_MS));
                        let now_ms = cluster.ms();
                        last += 1;
                        cluster.world().oracle.plans.add(last, job, now_ms);
                        unanswered.insert(last);
                    }
                    Vec::from_iter(unanswered.iter().copied())
                }
            };
            // All at once, so that one entry takes them to several buckets.
            for &number in &numbers {
                let ((partition, delay_ms), value) =
                    (cluster.world().oracle.plans.job(number), number.to_le_bytes());
                let (producer_id, producer_seq, id) =
                    if number % 2 == 1 { (9, number, &[][..]) } else { (0, 0, &value[..]) };
                client.send(Request::Publish(Publish {
                    producer_id,
                    producer_seq,
                    key: TIMED.as_bytes(),
                    options: PublishOptions::NONE.delay_ms(delay_ms).dedup_id(id),
                    ..plain(topic_id, partition, &value)
                }));
            }
            let mut is_refused = false;
            for number in numbers {
                match client.receipt().await? {
                    Ok(receipt) => {
                        let is_repeat = cluster.world().oracle.plans.receipt(number);
                        let is_twice = is_repeat && !receipt.options.deduplicated;
                        assert!(!is_twice || cluster.is_ruined(), "job {number} is stored twice");
                        cluster.count(if is_repeat { "scheduled again" } else { "scheduled" });
                    }
                    Err(code) if is_retried(code) => {
                        is_refused = true;
                        continue;
                    }
                    Err(code) => assert!(cluster.is_ruined(), "job {number} got {code}"),
                }
                unanswered.remove(&number);
            }
            if is_refused {
                return Err(Lost);
            }
        }
    })
    .await
}

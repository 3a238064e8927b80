//! Dedup windows that outgrow their memory.

use mortarmq::protocol::{Publish, Reply, Request};

use crate::rig::{Answer, Cluster, SINGLE, Wire, message, until};

const PRODUCERS: u64 = 72;
const SEQS: u64 = 12_000;

/// With random keys, so that no window is regular.
fn publish(
    wire: &mut Wire,
    topic: u16,
    producer: u64,
    seqs: impl Iterator<Item = u64>,
) -> Vec<Answer> {
    let keys: Vec<_> =
        seqs.map(|seq| (seq, fastrand::Rng::with_seed(seq).u32(..).to_le_bytes())).collect();
    wire.calls(
        keys.iter().map(|(seq, key)| {
            Request::Publish(Publish { key, ..message(topic, producer, *seq, b"") })
        }),
    )
}

fn sequences(answers: Vec<Answer>) -> Vec<Result<u64, u16>> {
    let sequence = |reply| if let Reply::Published(receipt) = reply { receipt.sequence } else { 0 };
    answers.into_iter().map(|answer| answer.map(sequence)).collect()
}

#[test]
fn an_old_retry_is_answered_from_disk_by_the_next_leader() {
    let mut cluster =
        Cluster::start(&[SINGLE, "memory_max_bytes=64 MiB", "cores=[0]", "retention_ms=0"]);
    let first = cluster.leader();
    let mut wire = cluster.nodes[first].wire();
    let topic = wire.declare("t", 2);
    // These leave the windows only their assured 1 MiB.
    (0..9).for_each(|number| _ = wire.declare(&format!("wide{number}"), 4096));
    let stored = || (1..=SEQS).map(|seq| seq + seq / 100);
    let receipts = sequences(publish(&mut wire, topic, 1, stored()));
    for producer in 2..=PRODUCERS {
        assert!(publish(&mut wire, topic, producer, stored()).iter().all(Result::is_ok));
    }
    cluster.nodes[first].logs("answered from disk");
    cluster.ok("groups create g --topic t --from latest");
    cluster.nodes[first].kill();

    let next = &cluster.nodes[cluster.leader()];
    let mut wire = next.wire();
    assert!(sequences(publish(&mut wire, topic, 1, stored())) == receipts);
    assert_eq!(sequences(publish(&mut wire, topic, 2, [100].into_iter())), [Err(0x0010)]);
    assert_eq!(next.metrics().tally("t")[0], PRODUCERS * SEQS);
    let shards = next.json("/stats?shard=all")["shards"].as_array().unwrap().clone();
    assert!(shards.iter().any(|shard| shard["dedup"]["disk_searches"].as_u64() > Some(0)));

    cluster.ok("topics purge t");
    until("the messages are gone", || {
        sequences(publish(&mut wire, topic, 3, [1].into_iter())) == [Err(0x0011)]
    });
}

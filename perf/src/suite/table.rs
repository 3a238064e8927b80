//! The suite's medians as one table.

use super::Figures;
use crate::report::{show, table};

const REDIS: &str = "Redis";
const FIO: &str = "fio";
const NATS: &str = "NATS";

/// The workload and its unit, our figure, and what it is held against with that one's figure.
#[rustfmt::skip]
const ROWS: &[(&str, &str, &str, &str)] = &[
    ("Publish, 100 B (msgs/s)", "publish.rate", REDIS, "redis.publish"),
    ("Publish, 100 B (msgs/s)", "publish.rate", NATS, "nats.publish"),
    ("Random keys, 4 partitions (msgs/s)", "keys_4.rate", REDIS, "redis.publish"),
    ("Random keys, 1,000 partitions (msgs/s)", "keys_1000.rate", "4 partitions", "keys_4.rate"),
    ("Publish, 1 KiB (MB/s)", "publish_1k.mb_per_s", FIO, "fio.mb_per_s"),
    ("Publish, 1 KiB (CPU ns/msg)", "publish_1k.cpu_ns", "", ""),
    ("Publish, 64 KiB (MB/s)", "publish_64k.mb_per_s", FIO, "fio.mb_per_s"),
    ("Publish, 64 KiB (CPU ns/msg)", "publish_64k.cpu_ns", "", ""),
    ("Drain, window 16,384 (msgs/s)", "drain.rate", "Redis's publishes", "redis.publish"),
    ("Drain, default window, one ACK each (msgs/s)", "drain_each.rate", REDIS, "redis.drain"),
    ("One publish at a time, p50 (us)", "crowd_1.p50_us", REDIS, "redis.crowd_1.p50_us"),
    ("One publish at a time, p99 (us)", "crowd_1.p99_us", REDIS, "redis.crowd_1.p99_us"),
    ("128 clients that each wait (msgs/s)", "crowd_128.rate", REDIS, "redis.crowd_128.rate"),
    ("1,000 clients that each wait (msgs/s)", "crowd_1000.rate", REDIS, "redis.crowd_1000.rate"),
    ("1,000 clients that each wait (CPU ns/msg)", "crowd_1000.cpu_ns", REDIS, "redis.crowd_1000.cpu_ns"),
    ("Delivery at 100 k msgs/s, p50 (us)", "delivery_100k.p50_us", REDIS, "redis.100k.p50_us"),
    ("Receipt at 100 k msgs/s, p99 (us)", "receipts_100k.p99_us", FIO, "fio.100k.p99_us"),
    ("Delivery at 100 k msgs/s, p99 (us)", "delivery_100k.p99_us", FIO, "fio.100k.p99_us"),
    ("Delivery at 100 k msgs/s, p99 (us)", "delivery_100k.p99_us", REDIS, "redis.100k.p99_us"),
    ("Delivery at 1 M msgs/s, p99 (us)", "delivery_1m.p99_us", FIO, "fio.1m.p99_us"),
    ("Delivery at 1 M msgs/s, p99 (us)", "delivery_1m.p99_us", "fio's p99.9", "fio.1m.p999_us"),
    ("Delivery beside a backlog's reader, p99 (us)", "delivery_disturbed.p99_us", "without it", "delivery.p99_us"),
    ("One publish beside 200 topic makers, p50 (us)", "churned.p50_us", "without them", "unchurned.p50_us"),
    ("1,000 msgs/s, delivered (% of a core)", "trickle.cpu_percent", "", ""),
    ("The same with commit_interval_ms = 10", "trickle_spaced.cpu_percent", "", ""),
    ("1,000 workers with a window of 1 (jobs/s)", "workers.rate", REDIS, "redis.workers.rate"),
    ("Shared drain, 8 members (msgs/s)", "drain_shared.rate", "one owner", "drain_exclusive.rate"),
    ("50 workers, short jobs among long ones (s)", "mixed.seconds", "the ideal", "mixed.ideal"),
    ("1 M that fall due together (msgs/s)", "burst.rate", "publishing", "jobs_publish.rate"),
    ("One publish beside those, p99 (us)", "beside_burst.p99_us", "without them", "before_burst.p99_us"),
    ("Kafka: produce, 100 B (msgs/s)", "kafka.produce_plain", "native", "kafka.native_publish.rate"),
    ("Kafka: produce, lz4 (msgs/s)", "kafka.produce_lz4", "native", "kafka.native_publish.rate"),
    ("Kafka: produce, zstd (msgs/s)", "kafka.produce_zstd", "native", "kafka.native_publish.rate"),
    ("Kafka: fetch from disk (msgs/s)", "kafka.fetch_plain", "native", "kafka.native_drain.rate"),
    ("Kafka: fetch, lz4 (msgs/s)", "kafka.fetch_lz4", "native", "kafka.native_drain.rate"),
    ("Kafka: fetch, zstd (msgs/s)", "kafka.fetch_zstd", "native", "kafka.native_drain.rate"),
    ("Kafka: produce and fetch together (msgs/s)", "kafka.followed", "the native drain", "kafka.native_drain.rate"),
    ("Kafka: fetch native messages (msgs/s)", "kafka.fetch_native", "native", "kafka.native_drain.rate"),
    ("Drain Kafka's records (msgs/s)", "kafka.drain_plain.rate", "native ones", "kafka.native_drain.rate"),
    ("Drain Kafka's records, lz4 (msgs/s)", "kafka.drain_lz4.rate", "native ones", "kafka.native_drain.rate"),
    ("Drain Kafka's records, zstd (msgs/s)", "kafka.drain_zstd.rate", "native ones", "kafka.native_drain.rate"),
    ("Kafka: 1,000 clients that each wait (msgs/s)", "kafka.crowd.rate", "native", "kafka.native_crowd.rate"),
    ("Kafka: 1,000 waiting consumers (% of a core)", "kafka.waiting.cpu_percent", "", ""),
    ("Kafka: from a receipt to one of those, p50 (us)", "kafka.wake_us", "", ""),
    ("SQS: 1,000 clients that each wait (msgs/s)", "sqs.send.rate", "native", "sqs.native.rate"),
    ("SQS: the same, signed (msgs/s)", "sqs.signed.rate", "native", "sqs.native.rate"),
    ("SQS: send, receive and delete by 10 (msgs/s)", "sqs.batched", "one by one", "sqs.single"),
    ("SQS: 5,000 long polls (% of a core)", "sqs.waiting.cpu_percent", "", ""),
    ("SQS: the same, peak RSS (MiB)", "sqs.waiting.rss_mib", "", ""),
    ("SQS: how many of those one message ends", "sqs.woken", "", ""),
    ("Three nodes on one machine (msgs/s)", "cluster.rate", "one node", "publish.rate"),
    ("Three nodes on one machine, 1 KiB (MB/s)", "cluster_1k.mb_per_s", "one node", "publish_1k.mb_per_s"),
    ("Partition on another core (CPU ns/msg)", "other_core.cpu_ns", "the same core", "same_core.cpu_ns"),
    ("Eight shards on one core (CPU ns/msg)", "shards_8.cpu_ns", "one shard", "shards_1.cpu_ns"),
    ("Rust client, publish (msgs/s)", "client_publish.rate", "the generator", "publish.rate"),
    ("Rust client, drain (msgs/s)", "client_drain.rate", "the generator", "drain.rate"),
    ("Idle, one node (% of a core)", "idle.one", "", ""),
    ("Idle, three nodes together (% of a core)", "idle.three", "", ""),
];

/// `before` has the baseline's figures, if there was one. `nats` describes that peer.
pub fn render(figures: &Figures, before: &Figures, nats: &str) -> String {
    let header = ["Workload", "MortarMQ", "Against", "Its figure", "Ratio", "Baseline"];
    let row = |&(workload, name, against, theirs): &(&str, &str, &str, &str)| {
        let (ours, theirs) = (figures.median(name)?, figures.median(theirs));
        let against = if against == NATS { nats } else { against };
        let cells = [
            Some(workload.to_owned()),
            Some(show(ours)),
            theirs.map(|_| against.to_owned()),
            theirs.map(show),
            theirs.map(|theirs| format!("{:.2}", ours / theirs)),
            before.median(name).map(show),
        ];
        Some(cells.map(Option::unwrap_or_default).to_vec())
    };
    let columns = header.len() - usize::from(before.0.is_empty());
    let mut text = table(&header[..columns], &ROWS.iter().filter_map(row).collect::<Vec<_>>());
    for name in figures.0.keys().filter(|name| figures.median(name) > Some(0.9)) {
        if let Some(workload) = name.strip_suffix(".generator_busy") {
            text += &format!("\nwarning: the generator limits {workload}\n");
        }
    }
    text
}

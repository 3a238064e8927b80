//! What must stay flat: memory under a growing backlog, and everything over time.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde_json::json;

use crate::broker::{Broker, Rig};
use crate::drain::{self, Drain};
use crate::host;
use crate::kafka::Kafka;
use crate::link::Link;
use crate::publish::{self, Load};
use crate::report::Row;
use crate::sqs::Sqs;

pub fn backlog(rig: &Rig, sizes_gib: &[u64]) -> Result<Vec<Row>> {
    let (mut broker, mut stored_gib, mut rows) =
        (Broker::start(rig, &["shards=1"])?, 0, Vec::new());
    let peak = |broker: &Broker| {
        host::memory_mib(broker.target.pids[0], "VmHWM").context("the broker is gone")
    };
    for &gib in sizes_gib {
        let messages = gib
            .checked_sub(std::mem::replace(&mut stored_gib, gib))
            .context("list the sizes in rising order")?
            << 20;
        publish::run(&broker.target, &Load { messages: Some(messages), ..Load::new(1024, 0.0) })?;
        let (filling, started) = (peak(&broker)?, Instant::now());
        broker.restart()?;
        let restart = started.elapsed();
        drain::run(
            &broker.target,
            &Drain { group: format!("g{gib}"), seconds: Some(2.0), ..Drain::new(16_384) },
        )?;
        rows.push(vec![
            ("backlog_gib", gib as f64),
            ("filling_rss_mib", filling),
            ("restart_ms", restart.as_secs_f64() * 1000.0),
            ("draining_rss_mib", peak(&broker)?),
        ]);
    }
    Ok(rows)
}

/// Messages flow through a small disk by all three protocols, and into a compacted topic, while
/// one more topic that nobody consumes forces repacking. Returns a row a minute, and their counts.
pub fn soak(rig: &Rig, minutes: u64, rate: u64) -> Result<(Vec<Row>, Row)> {
    let (ports, seconds) = (host::free_ports(2)?, 60.0 * minutes as f64);
    let kafka = format!("listen_kafka=127.0.0.1:{}", ports[0]);
    let sqs = format!("listen_sqs=127.0.0.1:{}", ports[1]);
    let broker =
        Arc::new(Broker::start(rig, &["shards=1", "disk_max_bytes=512 MiB", &kafka, &sqs])?);
    let (kafka, sqs) =
        (Kafka::on(broker.clone(), ports[0], 4)?, Sqs::on(broker.clone(), ports[1], false)?);
    let mut link = Link::open(&broker.target)?;
    link.admin(&json!({ "command": "topics configure", "topic": "perf", "max_age_ms": 60_000 }))?;
    link.admin(&json!({ "command": "topics create", "topic": "table", "partitions": 4 }))?;
    link.admin(&json!({ "command": "topics configure", "topic": "table", "compact": true }))?;
    let native = |topic, load| Ok(publish::run(&broker.on_topic(topic), &load)?.messages);
    let paced = |size, rate| Load { rate: Some(rate), ..Load::new(size, seconds) };
    let loads: [(_, &(dyn Fn() -> Result<u64> + Sync)); 5] = [
        ("native", &|| native("flowing", Load { end_to_end: true, ..paced(1024, rate) })),
        ("kafka", &|| kafka.flow(seconds)),
        ("sqs", &|| sqs.flow(seconds)),
        ("compacted", &|| {
            native("table", Load { keys: true, key_count: Some(10_000), ..paced(1024, 1000) })
        }),
        ("stalled", &|| native("stalled", Load { connections: 1, ..paced(100, 20) })),
    ];
    std::thread::scope(|scope| {
        let (pid, mut rows) = (broker.target.pids[0], Vec::new());
        let loads = loads.map(|(name, load)| (name, scope.spawn(load)));
        for minute in
            (1..=minutes).take_while(|_| loads.iter().all(|(_, load)| !load.is_finished()))
        {
            std::thread::sleep(Duration::from_millis(59_900));
            rows.push(vec![
                ("minute", minute as f64),
                ("rss_mib", host::memory_mib(pid, "VmRSS").context("the broker is gone")?),
                ("descriptors", std::fs::read_dir(format!("/proc/{pid}/fd"))?.count() as f64),
                ("disk_mib", disk_bytes(broker.dir.path()) as f64 / f64::from(1 << 20)),
            ]);
        }
        let counts = loads.into_iter().map(|(name, load)| {
            let count = load.join().ok().context("it panicked").flatten();
            Ok((name, count.with_context(|| format!("in the {name} load"))? as f64))
        });
        Ok((rows, counts.collect::<Result<_>>()?))
    })
}

fn disk_bytes(path: &Path) -> u64 {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| disk_bytes(&entry.path())).sum(),
        Err(_) => path.metadata().map_or(0, |file| file.len()),
    }
}

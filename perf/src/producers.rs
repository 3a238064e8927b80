//! Thousands of busy producers with random keys, and then a retry of each window's oldest seq.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use mortarmq::protocol::{
    ANY_PARTITION, DeclareOptions, Publish, PublishOptions, Published, Reply, Request, Response,
};

use crate::broker::{Broker, Rig};
use crate::host;
use crate::link::{Link, PATIENCE, wait};
use crate::report::Row;

const WINDOW: u64 = 16_384;
/// How many messages a producer sends in each of its turns.
const TURN: u64 = 2048;
const RETRIED: u64 = 20;

pub fn run(rig: &Rig, producers: u64) -> Result<Row> {
    let broker = Broker::start(rig, &[])?;
    let mut link = Link::open(&broker.target)?;
    let topic_id = link.declare("perf", 64, DeclareOptions::NONE)?.topic_id;
    let encode = |producer_id: u64, producer_seq: u64, send: &mut dyn FnMut(Publish<'_>)| {
        let key = &fastrand::Rng::with_seed(producer_id << 32 | producer_seq).u32(..).to_le_bytes();
        let (partition, options) = (ANY_PARTITION, PublishOptions::NONE);
        send(Publish { topic_id, partition, producer_id, producer_seq, key, value: b"v", options });
    };
    let (total, started) = (producers * WINDOW, Instant::now());
    let (mut sent, mut answered, mut oldest) = (0, 0, Vec::new());
    while answered < total {
        if sent < total && sent - answered < 16 * TURN && link.is_flushed() {
            let (producer, round) = (sent / TURN % producers + 1, sent / TURN / producers);
            for seq in round * TURN + 1..=(round + 1) * TURN {
                encode(producer, seq, &mut |publish| publish.encode(&mut link.output));
            }
            sent += TURN;
        } else {
            wait([&link], PATIENCE)?;
        }
        link.write()?;
        link.read()?;
        while let Some((Response::Ok(Reply::Published(receipt)), _)) = link.next()? {
            if answered % TURN == 0 && answered / TURN < producers {
                oldest.push(receipt.sequence);
            }
            answered += 1;
        }
    }
    let (rate, mut slowest) = (total as f64 / started.elapsed().as_secs_f64(), Duration::ZERO);
    for producer in (1..=producers).step_by(producers.div_ceil(RETRIED) as usize) {
        let (asked, mut receipt) = (Instant::now(), None);
        encode(producer, 1, &mut |publish| {
            receipt = Some(link.call(Request::Publish(publish), published));
        });
        let Published { sequence, options, .. } = receipt.expect("it was sent")?;
        let is_known = options.deduplicated && sequence == oldest[producer as usize - 1];
        ensure!(is_known, "producer {producer}'s retry got sequence {sequence}");
        slowest = slowest.max(asked.elapsed());
    }
    Ok(vec![
        ("producers", producers as f64),
        ("msgs/s", rate),
        ("peak RSS MiB", host::memory_mib(broker.target.pids[0], "VmHWM").unwrap_or(0.0)),
        ("slowest old retry, ms", slowest.as_secs_f64() * 1e3),
    ])
}

fn published(reply: Reply<'_>) -> Option<Published> {
    if let Reply::Published(receipt) = reply { Some(receipt) } else { None }
}

//! What must stay flat: memory under a growing backlog, and everything over time.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::broker::{Broker, Rig};
use crate::drain::{
    Drain, {self},
};
use crate::host;
use crate::publish::{
    Load, {self},
};
use crate::report::Row;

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

/// One topic flows through a small disk, while another that nobody consumes forces repacking.
pub fn soak(rig: &Rig, minutes: u64, rate: u64) -> Result<Vec<Row>> {
    let broker = Broker::start(rig, &["shards=1", "disk_max_bytes=512 MiB"])?;
    let (pid, seconds, stalled) =
        (broker.target.pids[0], 60.0 * minutes as f64, broker.on_topic("stalled"));
    let flowing = Load { rate: Some(rate), end_to_end: true, ..Load::new(1024, seconds) };
    std::thread::scope(|scope| {
        let loads = [
            scope.spawn(|| publish::run(&broker.target, &flowing)),
            scope.spawn(|| {
                publish::run(
                    &stalled,
                    &Load { rate: Some(20), connections: 1, ..Load::new(100, seconds) },
                )
            }),
        ];
        let mut rows = Vec::new();
        for minute in (1..=minutes).take_while(|_| loads.iter().all(|load| !load.is_finished())) {
            std::thread::sleep(Duration::from_millis(59_900));
            rows.push(vec![
                ("minute", minute as f64),
                ("rss_mib", host::memory_mib(pid, "VmRSS").context("the broker is gone")?),
                ("descriptors", std::fs::read_dir(format!("/proc/{pid}/fd"))?.count() as f64),
                ("disk_mib", disk_bytes(broker.dir.path()) as f64 / f64::from(1 << 20)),
            ]);
        }
        loads
            .into_iter()
            .try_for_each(|load| load.join().ok().context("a load panicked")?.map(drop))?;
        Ok(rows)
    })
}

fn disk_bytes(path: &Path) -> u64 {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| disk_bytes(&entry.path())).sum(),
        Err(_) => path.metadata().map_or(0, |file| file.len()),
    }
}

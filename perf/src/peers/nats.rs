//! NATS JetStream on files. Before 2.10 it cannot be made to sync before it acknowledges.

use std::io::{BufRead, BufReader, Write};
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::broker::Rig;
use crate::host::{self, Process};

const BATCH: usize = 500;
const BATCHES_IN_FLIGHT: usize = 8;

pub fn version() -> Result<String> {
    let text = host::output(std::process::Command::new("nats-server").arg("--version"))?;
    Ok(text.trim().rsplit('v').next().unwrap_or_default().to_owned())
}

pub fn syncs(version: &str) -> bool {
    version.split('.').map(|part| part.parse().unwrap_or(0)).collect::<Vec<u32>>() >= vec![2, 10]
}

/// Acknowledged publishes a second.
pub fn publish(rig: &Rig, size: usize, seconds: f64) -> Result<f64> {
    let (dir, port) = (rig.scratch()?, host::free_ports(1)?[0]);
    let sync = if syncs(&version()?) { "sync_interval: always" } else { "" };
    let config = dir.path().join("nats.conf");
    std::fs::write(
        &config,
        format!(
            "listen: 127.0.0.1:{port}\njetstream {{\nstore_dir: {:?}\n{sync}\n}}\n",
            dir.path()
        ),
    )?;
    let _server = Process::spawn(
        host::pinned(&rig.broker_cpus, "nats-server")
            .arg("-c")
            .arg(config)
            .stderr(std::process::Stdio::null()),
    )?;

    let mut socket = host::connect_when_up(port)?;
    let (mut input, mut pongs) =
        (BufReader::with_capacity(1 << 20, socket.try_clone()?), socket.try_clone()?);
    let mut answers = |count: usize| {
        let (mut line, mut left) = (String::new(), count);
        while left > 0 {
            line.clear();
            ensure!(
                input.read_line(&mut line)? > 0 && !line.contains("\"error\""),
                "nats said {line:?}"
            );
            left -= usize::from(line.starts_with('{'));
            if line.starts_with("PING") {
                pongs.write_all(b"PONG\r\n")?;
            }
        }
        Ok(())
    };
    let stream = r#"{"name":"perf","subjects":["perf"],"storage":"file"}"#;
    write!(
        socket,
        "CONNECT {{\"verbose\":false}}\r\nSUB a 1\r\nPUB $JS.API.STREAM.CREATE.perf a \
         {}\r\n{stream}\r\n",
        stream.len()
    )?;
    answers(1)?;

    let (batch, started, mut sent) =
        (format!("PUB perf a {size}\r\n{}\r\n", "x".repeat(size)).repeat(BATCH), Instant::now(), 0);
    while started.elapsed().as_secs_f64() < seconds {
        socket.write_all(batch.as_bytes())?;
        sent += 1;
        if sent >= BATCHES_IN_FLIGHT {
            answers(BATCH)?;
        }
    }
    answers(BATCH * sent.min(BATCHES_IN_FLIGHT - 1))?;
    Ok((sent * BATCH) as f64 / started.elapsed().as_secs_f64())
}

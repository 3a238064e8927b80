//! Redis Streams with `appendfsync always`, which syncs before it answers.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use tempfile::TempDir;

use crate::broker::Rig;
use crate::host::{
    Process, {self},
};

pub struct Redis {
    _server: Process,
    _dir: TempDir,
    port: u16,
}

/// Requests a second, and the p50 and p99 in microseconds.
pub type Figures = (f64, f64, f64);

impl Redis {
    /// Rewriting and snapshots are off, since either would only slow it.
    pub fn start(rig: &Rig) -> Result<Self> {
        let (dir, port) = (rig.scratch()?, host::free_ports(1)?[0]);
        let mut command = host::pinned(&rig.broker_cpus, "redis-server");
        command.args("--bind 127.0.0.1 --appendonly yes --appendfsync always --auto-aof-rewrite-percentage 0".split(' '));
        let server = Process::spawn(
            command.args(["--save", "", "--port", &port.to_string(), "--dir"]).arg(dir.path()),
        )?;
        host::connect_when_up(port)?;
        Ok(Self { _server: server, _dir: dir, port })
    }

    pub fn publish(
        &self,
        size: usize,
        clients: u32,
        pipeline: u32,
        messages: u64,
    ) -> Result<Figures> {
        let mut command = std::process::Command::new("redis-benchmark");
        command.args(
            format!(
                "-h 127.0.0.1 -p {} -c {clients} -P {pipeline} -n {messages} --csv XADD perf * v",
                self.port
            )
            .split(' '),
        );
        let csv = host::output(command.arg("x".repeat(size)))?;
        let fields: Vec<f64> = csv
            .lines()
            .last()
            .unwrap_or_default()
            .split(',')
            .filter_map(|field| field.trim_matches('"').parse().ok())
            .collect();
        let [rate, _, _, p50_ms, _, p99_ms, _] = fields[..] else {
            bail!("redis-benchmark printed {csv:?}")
        };
        Ok((rate, p50_ms * 1000.0, p99_ms * 1000.0))
    }

    /// Reads the stream in a group, with the ACKs of one batch pipelined before the next read.
    pub fn drain(&self) -> Result<f64> {
        const READ: &[u8] = b"XREADGROUP GROUP g c COUNT 4000 STREAMS perf >\r\n";
        let mut socket = host::connect_when_up(self.port)?;
        let mut input = BufReader::with_capacity(1 << 20, socket.try_clone()?);
        socket.write_all(b"XGROUP CREATE perf g 0\r\n")?;
        reply(&mut input, 0, &mut Vec::new())?;
        let (started, mut drained) = (Instant::now(), 0);
        // Two reads are kept in flight, so that Redis never waits for this parser.
        socket.write_all(&READ.repeat(2))?;
        for batch in 0.. {
            let mut ids = Vec::new();
            if batch >= 2 {
                reply(&mut input, 0, &mut Vec::new())?;
            }
            reply(&mut input, 0, &mut ids)?;
            if ids.is_empty() {
                break;
            }
            drained += ids.len();
            let arguments: String =
                ids.iter().map(|id| format!("${}\r\n{id}\r\n", id.len())).collect();
            let ack =
                format!("*{}\r\n$4\r\nXACK\r\n$4\r\nperf\r\n$1\r\ng\r\n{arguments}", ids.len() + 3);
            socket.write_all(&[ack.as_bytes(), READ].concat())?;
        }
        reply(&mut input, 0, &mut Vec::new())?;
        Ok(drained as f64 / started.elapsed().as_secs_f64())
    }
}

/// Reads one reply, and keeps the strings at the depth where XREADGROUP has its ids.
fn reply(input: &mut BufReader<TcpStream>, depth: u32, ids: &mut Vec<String>) -> Result<()> {
    let mut line = String::new();
    input.read_line(&mut line)?;
    let count = || line[1..].trim_end().parse::<i64>().context("redis sent no length");
    match line.as_bytes().first() {
        Some(b'*') => (0..count()?).try_for_each(|_| reply(input, depth + 1, ids))?,
        Some(b'$') => {
            let mut text = vec![0; count()? as usize + 2];
            input.read_exact(&mut text)?;
            ids.extend(
                (depth == 4).then(|| String::from_utf8_lossy(text.trim_ascii_end()).into_owned()),
            );
        }
        Some(b'+' | b':') => {}
        _ => bail!("redis said {line:?}"),
    }
    Ok(())
}

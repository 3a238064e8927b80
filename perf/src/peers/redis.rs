//! Redis Streams with `appendfsync always`, which syncs before it answers.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;

use crate::broker::Rig;
use crate::crowd::{self, Client};
use crate::host::{self, Process};
use crate::measure::{Latencies, Measurement, Stopwatch};

pub struct Redis {
    server: Process,
    _dir: TempDir,
    port: u16,
}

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
        Ok(Self { server, _dir: dir, port })
    }

    /// Messages a second, from 32 connections that each send 250 at a time.
    pub fn publish(&self, messages: u64) -> Result<f64> {
        let mut command = std::process::Command::new("redis-benchmark");
        command.args(
            format!("-h 127.0.0.1 -p {} -c 32 -P 250 -n {messages} --csv XADD perf * v", self.port)
                .split(' '),
        );
        let csv = host::output(command.arg("x".repeat(100)))?;
        let fields: Vec<f64> = csv
            .lines()
            .last()
            .unwrap_or_default()
            .split(',')
            .filter_map(|field| field.trim_matches('"').parse().ok())
            .collect();
        fields.first().copied().with_context(|| format!("redis-benchmark printed {csv:?}"))
    }

    /// Connections that each wait for their receipt, from the generator that loads the broker too.
    pub fn crowd(&self, connections: usize, seconds: f64) -> Result<Measurement> {
        let client = |_| Ok((host::connect_when_up(self.port)?, Adder(add())));
        let clients = (0..connections).map(client).collect::<Result<_>>()?;
        crowd::run(clients, &[self.server.pid()], seconds)
    }

    /// Workers that each take one job of the stream, and acknowledge it as they ask for the next.
    pub fn work(&self, workers: usize, seconds: f64) -> Result<Measurement> {
        let mut socket = host::connect_when_up(self.port)?;
        socket.write_all(b"XGROUP CREATE perf workers 0\r\n")?;
        reply(&mut BufReader::new(socket), 0, &mut Vec::new())?;
        let client = |number| Ok((host::connect_when_up(self.port)?, Worker { number, job: None }));
        crowd::run((0..workers).map(client).collect::<Result<_>>()?, &[self.server.pid()], seconds)
    }

    /// Publishes at a fixed rate while a group reads and acknowledges, and times each message from
    /// when it was due until it is read.
    pub fn deliver(&self, rate: u64, seconds: f64) -> Result<Measurement> {
        const READ: &[u8] = b"XREADGROUP GROUP g c COUNT 4000 BLOCK 0 STREAMS perf >\r\n";
        let mut socket = host::connect_when_up(self.port)?;
        let mut input = BufReader::with_capacity(1 << 20, socket.try_clone()?);
        socket.write_all(&[b"XGROUP CREATE perf g 0 MKSTREAM\r\n", READ].concat())?;
        let (total, pids) = ((rate as f64 * seconds) as u64, [self.server.pid()]);
        let (mut publisher, watch) = (host::connect_when_up(self.port)?, Stopwatch::start(&pids));
        let due_ns = |number: u64| number * 1_000_000_000 / rate;
        std::thread::scope(|scope| {
            let sender = scope.spawn(|| {
                // Without receipts to read, Redis has less to do than the broker.
                publisher.write_all(b"CLIENT REPLY OFF\r\n")?;
                let (mut sent, request) = (0, add());
                while sent < total {
                    let due = (watch.ns() * rate / 1_000_000_000 + 1).min(total);
                    publisher.write_all(&request.repeat((due - sent) as usize))?;
                    sent = due;
                    std::thread::sleep(Duration::from_micros(50));
                }
                std::io::Result::Ok(())
            });
            let (mut read, mut latencies) = (0, Latencies::default());
            while read < total {
                let mut ids = Vec::new();
                (0..2).try_for_each(|_| reply(&mut input, 0, &mut ids))?;
                let now_ns = watch.ns();
                for number in read..read + ids.len() as u64 {
                    latencies.record(now_ns.saturating_sub(due_ns(number)), 1);
                }
                read += ids.len() as u64;
                socket.write_all(&[ack(&ids).as_bytes(), READ].concat())?;
            }
            sender.join().ok().context("the sender panicked")??;
            Ok(watch.stop(total, total * 100, &latencies))
        })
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
            socket.write_all(&[ack(&ids).as_bytes(), READ].concat())?;
        }
        reply(&mut input, 0, &mut Vec::new())?;
        Ok(drained as f64 / started.elapsed().as_secs_f64())
    }
}

/// The request that adds a 100-byte message.
fn add() -> Vec<u8> {
    let head = "*5\r\n$4\r\nXADD\r\n$4\r\nperf\r\n$1\r\n*\r\n$1\r\nv\r\n$100\r\n";
    format!("{head}{}\r\n", "x".repeat(100)).into()
}

fn ack(ids: &[String]) -> String {
    let arguments: String = ids.iter().map(|id| format!("${}\r\n{id}\r\n", id.len())).collect();
    format!("*{}\r\n$4\r\nXACK\r\n$4\r\nperf\r\n$1\r\ng\r\n{arguments}", ids.len() + 3)
}

struct Adder(Vec<u8>);

impl Client for Adder {
    fn ask(&mut self, output: &mut Vec<u8>) {
        output.extend_from_slice(&self.0);
    }

    fn is_answered(&mut self, input: &[u8]) -> Result<bool> {
        ensure!(input[0] == b'$', "redis said {:?}", String::from_utf8_lossy(input));
        Ok(input.iter().filter(|byte| **byte == b'\n').count() == 2)
    }
}

struct Worker {
    number: usize,
    job: Option<String>,
}

impl Client for Worker {
    fn ask(&mut self, output: &mut Vec<u8>) {
        let ack =
            self.job.as_ref().map_or("PING".to_owned(), |id| format!("XACK perf workers {id}"));
        _ = write!(
            output,
            "{ack}\r\nXREADGROUP GROUP workers w{} COUNT 1 STREAMS perf >\r\n",
            self.number
        );
    }

    fn is_answered(&mut self, input: &[u8]) -> Result<bool> {
        // The first answer has one line, and the second has 13, with the id on its eighth.
        let lines: Vec<_> = str::from_utf8(input)?.split_terminator("\r\n").collect();
        ensure!(lines.get(1).is_none_or(|line| *line == "*1"), "redis has no more jobs");
        self.job = lines.get(8).map(|id| (*id).to_owned());
        Ok(lines.len() == 14 && input.ends_with(b"\n"))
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

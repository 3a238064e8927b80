//! One of the brokers that are compared, as its Kafka clients see it.

use std::fs::File;
use std::net::TcpStream;
use std::path::Path;

use anyhow::Result;
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use tempfile::TempDir;

use crate::broker::{Broker, Rig};
use crate::host::{self, Process};
use crate::kafka::admin::{check_leaders, create_topic, delete_topic};
use crate::kafka::wire::connect;
use crate::peers::apache_kafka::Launcher;

/// The best that were found for one core. A deleted topic's files go at once.
const KAFKA_SETTINGS: [&str; 6] = [
    "num.network.threads=1",
    "num.io.threads=1",
    "socket.send.buffer.bytes=-1",
    "socket.receive.buffer.bytes=-1",
    "log.segment.delete.delay.ms=0",
    "log.initial.task.delay.ms=0",
];

/// About what Apache Kafka writes to the page cache in one run.
const PAGE_CACHE_BYTES: usize = 2 << 30;

enum Server {
    Ours(Broker),
    Kafka(Process, TempDir),
}

pub struct Side {
    server: Server,
    pub port: u16,
}

impl Side {
    pub fn ours(rig: &Rig, settings: &[&str]) -> Result<Self> {
        let port = host::free_ports(1)?[0];
        let listen = format!("listen_kafka=127.0.0.1:{port}");
        let broker = Broker::start(rig, &[settings, &[&listen]].concat())?;
        Ok(Self { server: Server::Ours(broker), port })
    }

    pub fn kafka(rig: &Rig, launcher: &Launcher, settings: &[&str]) -> Result<Self> {
        let (dir, settings) = (rig.scratch()?, [&KAFKA_SETTINGS, settings].concat());
        let mut prepared = launcher.prepare(dir.path(), 1, &rig.broker_cpus, &settings)?;
        let process = Process::spawn(&mut prepared.commands[0])?;
        host::output(&mut prepared.wait)?;
        Ok(Self { server: Server::Kafka(process, dir), port: prepared.ports[0] })
    }

    pub fn pid(&self) -> u32 {
        match &self.server {
            Server::Ours(broker) => broker.target.pids[0],
            Server::Kafka(process, _) => process.pid(),
        }
    }

    pub fn connect(&self) -> Result<TcpStream> {
        connect(self.port)
    }

    /// Gives `work` the name of a new topic, and deletes that afterwards.
    pub fn with_topic<T>(
        &self,
        partitions: u32,
        work: impl FnOnce(&str) -> Result<T>,
    ) -> Result<T> {
        let (socket, topic) = (self.connect()?, format!("t{}", fastrand::u32(..)));
        create_topic(&socket, &topic, partitions)?;
        host::eventually(|| check_leaders(&socket, &topic, partitions))?;
        host::settle(self.pid());
        if matches!(self.server, Server::Kafka(..)) {
            host::touch_memory(PAGE_CACHE_BYTES);
        }
        let result = work(&topic)?;
        delete_topic(&socket, &topic)?;
        host::settle(self.pid());
        Ok(result)
    }

    /// Takes its files out of the page cache. Ours are never in it.
    pub fn empty_page_cache(&self) -> Result<()> {
        let Server::Kafka(_, dir) = &self.server else { return Ok(()) };
        nix::unistd::sync();
        uncache(dir.path())
    }
}

fn uncache(path: &Path) -> Result<()> {
    if path.is_dir() {
        return path.read_dir()?.try_for_each(|entry| uncache(&entry?.path()));
    }
    // The broker may have removed it meanwhile.
    let Ok(file) = File::open(path) else { return Ok(()) };
    Ok(posix_fadvise(file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED)?)
}

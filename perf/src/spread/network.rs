//! A bridge, and a network namespace on it for each node. None of it touches the host's network.

use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::host::{self, Process};

/// Set once this program runs in a namespace of its own.
const INSIDE: &str = "MORTARMQ_PERF_NAMESPACE";

/// Starts this program anew in a namespace of its own, unless it has, and makes the bridge there.
pub fn enter() -> Result<()> {
    if std::env::var_os(INSIDE).is_none() {
        let mut command = Command::new("unshare");
        command.args((std::fs::metadata("/proc/self")?.uid() != 0).then_some("--map-root-user"));
        command.arg("--net").arg(std::env::current_exe()?).args(std::env::args_os().skip(1));
        return Err(command.env(INSIDE, "1").exec()).context("cannot run unshare, from util-linux");
    }
    ["link add name hub type bridge", "address add 10.0.0.254/24 dev hub", "link set dev hub up"]
        .into_iter()
        .try_for_each(ip)
}

fn ip(words: &str) -> Result<()> {
    host::output(Command::new("ip").args(words.split(' '))).map(drop)
}

/// One node's namespace, which lasts as long as the process that holds it.
pub struct Namespace {
    holder: Process,
    pub address: String,
}

impl Namespace {
    pub fn new(number: usize) -> Result<Self> {
        let holder = Process::spawn(Command::new("unshare").args(["--net", "sleep", "infinity"]))?;
        let (pid, address) = (holder.pid(), format!("10.0.0.{number}"));
        let of = |process: &str| std::fs::read_link(format!("/proc/{process}/ns/net"));
        host::eventually(|| {
            ensure!(of(&pid.to_string())? != of("self")?, "unshare has made no namespace");
            Ok(())
        })?;
        ip(&format!("link add name node{number} type veth peer name wire netns {pid}"))?;
        ip(&format!("link set dev node{number} master hub up"))?;
        let namespace = Self { holder, address };
        namespace.run(&format!("ip address add {}/24 dev wire", namespace.address))?;
        namespace.run("ip link set dev wire up")?;
        namespace.run("ip link set dev lo up")?;
        Ok(namespace)
    }

    /// The same command, inside.
    pub fn wrap(&self, inner: &Command) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--net", "--target", &self.holder.pid().to_string()]);
        command.arg(inner.get_program()).args(inner.get_args());
        command
    }

    fn run(&self, words: &str) -> Result<()> {
        host::output(&mut self.wrap(Command::new("env").args(words.split(' ')))).map(drop)
    }

    /// Limits what leaves it, or lifts the limit.
    pub fn limit(&self, mbit: Option<u32>) -> Result<()> {
        let queue = mbit.map_or("pfifo".to_owned(), |rate| {
            format!("tbf rate {rate}mbit burst 128kb latency 50ms")
        });
        self.run(&format!("tc qdisc replace dev wire root {queue}"))
    }
}

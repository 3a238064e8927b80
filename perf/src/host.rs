//! Pinning, child processes, and what the kernel counts for them.

use std::net::{TcpListener, TcpStream};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::signal::{Signal, kill};
use nix::time::{ClockId, clock_getcpuclockid, clock_gettime};
use nix::unistd::Pid;

pub fn pin(cpu: usize) -> Result<()> {
    let mut set = CpuSet::new();
    set.set(cpu)
        .and_then(|()| sched_setaffinity(Pid::from_raw(0), &set))
        .with_context(|| format!("cannot pin to CPU {cpu}"))
}

pub fn allowed_cpus() -> Result<Vec<usize>> {
    let set = nix::sched::sched_getaffinity(Pid::from_raw(0))?;
    Ok((0..CpuSet::count()).filter(|cpu| set.is_set(*cpu) == Ok(true)).collect())
}

/// A command that runs only on these CPUs.
pub fn pinned(cpus: &[usize], program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new("taskset");
    command
        .arg("-c")
        .arg(cpus.iter().map(usize::to_string).collect::<Vec<_>>().join(","))
        .arg(program);
    command
}

pub fn output(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    if !output.status.success() {
        bail!("{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// A server, which is killed when this is dropped.
pub struct Process(Child);

impl Process {
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let child = command.stdin(Stdio::null()).stdout(Stdio::null()).spawn();
        Ok(Self(child.with_context(|| format!("cannot run {command:?}"))?))
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    /// Starts a program that is spoken to in lines. Returns its input and its output too.
    pub fn piped(command: &mut Command) -> Result<(Self, ChildStdin, ChildStdout)> {
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = child.with_context(|| format!("cannot run {command:?}"))?;
        let (input, output) = child.stdin.take().zip(child.stdout.take()).expect("both are piped");
        Ok((Self(child), input, output))
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(Pid::from_raw(self.pid() as i32), signal)?)
    }

    /// Sends a signal that ends it, and waits until it has.
    pub fn end(&mut self, signal: Signal) -> Result<()> {
        self.signal(signal)?;
        eventually(|| self.0.try_wait()?.map(drop).with_context(|| format!("it outlives {signal}")))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

pub fn free_ports(count: usize) -> Result<Vec<u16>> {
    let listeners =
        (0..count).map(|_| TcpListener::bind("127.0.0.1:0")).collect::<Result<Vec<_>, _>>()?;
    listeners.iter().map(|listener| Ok(listener.local_addr()?.port())).collect()
}

/// Tries until it works, for up to half a minute.
pub fn eventually<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let started = Instant::now();
    loop {
        match attempt() {
            Err(_) if started.elapsed() < Duration::from_secs(30) => {
                std::thread::sleep(Duration::from_millis(5))
            }
            outcome => return outcome,
        }
    }
}

pub fn connect_when_up(port: u16) -> Result<TcpStream> {
    let stream = eventually(|| Ok(TcpStream::connect(("127.0.0.1", port))?))?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(Duration::from_secs(30)))?;
    Ok(stream)
}

/// The CPU time of some processes, their kernel workers included.
pub fn cpu_time(pids: &[u32]) -> Duration {
    let of =
        |pid: &u32| clock_getcpuclockid(Pid::from_raw(*pid as i32)).and_then(clock_gettime).ok();
    pids.iter().filter_map(of).map(Duration::from).sum()
}

/// The CPU time of a process's threads of one name.
pub fn thread_time(pid: u32, name: &str) -> Result<Duration> {
    let mut total_ns = 0;
    for task in std::fs::read_dir(format!("/proc/{pid}/task"))?.flatten() {
        let read = |file| std::fs::read_to_string(task.path().join(file)).unwrap_or_default();
        if read("comm").trim() == name {
            total_ns += read("schedstat").split(' ').next().unwrap_or_default().parse::<u64>()?;
        }
    }
    Ok(Duration::from_nanos(total_ns))
}

pub fn thread_cpu_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map_or(Duration::ZERO, Duration::from)
}

/// `VmRSS` or `VmHWM`, in MiB.
pub fn memory_mib(pid: u32, field: &str) -> Option<f64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let line = status.lines().find(|line| line.starts_with(field))?;
    Some(line.split_whitespace().nth(1)?.parse::<f64>().ok()? / 1024.0)
}

/// How much a process has read from disks.
pub fn read_bytes(pid: u32) -> Result<u64> {
    let counts = std::fs::read_to_string(format!("/proc/{pid}/io"))?;
    let count = counts.lines().find_map(|line| line.strip_prefix("read_bytes: "));
    Ok(count.context("the kernel does not count reads")?.parse()?)
}

/// Waits, for a few seconds at most, until a server is idle and the disk has what it wrote.
pub fn settle(pid: u32) {
    const STEP: Duration = Duration::from_millis(100);
    for _ in 0..50 {
        let before = cpu_time(&[pid]);
        std::thread::sleep(STEP);
        if cpu_time(&[pid]) < before + STEP / 10 {
            break;
        }
    }
    nix::unistd::sync();
}

/// Uses so much free memory once. A virtual machine's host supplies a page at its first use, which
/// would be held against whoever comes to it next.
pub fn touch_memory(bytes: usize) {
    std::hint::black_box(vec![1_u8; bytes]);
}

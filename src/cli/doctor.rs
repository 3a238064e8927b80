//! `mortarmq doctor`: checks a configuration and this host, and names each fix.

use std::collections::BTreeSet;
use std::net::TcpListener;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use mortarmq_shards::FORMAT;
use mortarmq_shards::runtime::{JOIN_NOTICE, NodeError, host, inspect};
use mortarmq_shards::stored::superblock::Superblock;
use nix::sys::statfs::{OVERLAYFS_SUPER_MAGIC, TMPFS_MAGIC, statfs};
use serde_json::json;

use super::args::ConfigArgs;
use super::failure::{Failure, Outcome};
use super::output::Style;
use crate::auth::{Credentials, near_misses};
use crate::config::{self, Config, cpu_quota};

const KERNEL_MIN: (u32, u32) = (5, 8);
/// What a node can take beyond `memory_max_bytes`, as the manual states it.
const PROCESS_MIB: u64 = 64;
const EXECUTOR_MIB: u64 = 128;
const SLOW_SYNC: Duration = Duration::from_millis(5);

/// The result of one check: `ok`, `warn` or `fail`, and its detail, which includes any fix.
type Check = (&'static str, String);

fn ok(detail: impl ToString) -> Check {
    ("ok", detail.to_string())
}

fn warn(detail: impl ToString) -> Check {
    ("warn", detail.to_string())
}

fn fail(detail: impl ToString) -> Check {
    ("fail", detail.to_string())
}

pub fn run(args: &ConfigArgs, style: Style) -> Outcome {
    // Stop at a bad configuration: going on with the defaults would check the wrong directory.
    let config = match config::load(args.config.as_deref(), &args.set) {
        Ok(config) => config,
        Err(problem) => return report(&[("config", fail(problem)), ("kernel", kernel())], style),
    };
    // The nearest directory that exists is on the file system that data_dir will be on.
    let absolute = std::path::absolute(&config.data_dir).unwrap_or_default();
    let directory = absolute.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."));
    let credentials = Credentials::read(&config);
    let credentials = credentials.as_ref();
    let unknown = |_| warn("cannot tell; fix config first");
    let unmeasured = |error| fail(format!("cannot measure it: {error}; fix o_direct first"));
    let direct_io = |()| ok(format!("works in {}", directory.display()));
    let checks = [
        ("config", credentials.map_or_else(fail, |_| ok("valid"))),
        ("data_dir", superblock(&config).unwrap_or_else(fail)),
        ("ports", ports(&config)),
        ("kernel", kernel()),
        ("io_uring", host::check_io_uring().map_or_else(fail, |()| ok("available"))),
        ("memlock", memlock()),
        ("descriptors", descriptors(&config)),
        ("o_direct", host::check_direct_io(directory).map_or_else(fail, direct_io)),
        ("cores", layout(&config)),
        ("sync_latency", sync_latency(directory).unwrap_or_else(unmeasured)),
        ("level", level(&config)),
        ("certificate", credentials.map_or_else(unknown, certificate)),
        ("file_system", file_system(directory)),
        ("join", join(&config)),
        ("grants", credentials.map_or_else(unknown, |read| grants(&config, read))),
        ("memory", memory(&config, machine_bytes())),
    ];
    report(&checks, style)
}

fn report(checks: &[(&str, Check)], style: Style) -> Outcome {
    let mut rows = Vec::new();
    for (check, (status, detail)) in checks {
        rows.push(json!({ "check": check, "status": status, "detail": detail }));
    }
    style.print(&json!({ "checks": rows }), &rows, &["check", "status", "detail"])?;
    match checks.iter().filter(|(_, (status, _))| *status == "fail").count() {
        0 => Ok(()),
        failed => Err(Failure::Failed(format!("{failed} of the checks failed"))),
    }
}

fn level(config: &Config) -> Check {
    match Superblock::read(&config.data_dir) {
        Ok(Some((superblock, _))) if superblock.is_old() => warn(format!(
            "data_dir has format {}. This release raises it to {FORMAT} once a majority of the \
             members run it, and there is no way back",
            superblock.format
        )),
        Ok(_) => ok(format!("format {FORMAT}")),
        Err(_) => warn("cannot tell; fix data_dir first"),
    }
}

fn join(config: &Config) -> Check {
    let stored = Superblock::read(&config.data_dir).ok().flatten();
    let has_peers = stored.is_some_and(|(superblock, _)| superblock.member_count() > 1);
    match has_peers && config.peers.is_empty() && config.join.is_empty() {
        true => warn(format!("this node {JOIN_NOTICE}")),
        false => ok("an empty data_dir would not split a cluster"),
    }
}

fn certificate(credentials: &Credentials) -> Check {
    match &credentials.certificate {
        None => ok("none, so nothing is encrypted"),
        Some(certificate) if let Some(objection) = &certificate.objection => fail(objection),
        Some(certificate) if certificate.expires_soon() => {
            warn(format!("it expires at {}; renew it, and reload", certificate.expires))
        }
        Some(certificate) => ok(format!("valid until {}", certificate.expires)),
    }
}

fn grants(config: &Config, credentials: &Credentials) -> Check {
    let Some(tokens) = &credentials.tokens else {
        return ok("no tokens_file, so every client may do everything");
    };
    match inspect::topic_names(&config.data_dir).map(|topics| near_misses(tokens, &topics)) {
        Ok(misses) if misses.is_empty() => ok("none looks like a prefix that it is not"),
        Ok(misses) => warn(misses.join("; ")),
        Err(error) => warn(format!("cannot list the topics: {error}")),
    }
}

fn file_system(directory: &Path) -> Check {
    let lost = |name| format!("data_dir is on {name}, and goes with it; mount a volume or a disk");
    match statfs(directory).map(|found| found.filesystem_type()) {
        Ok(OVERLAYFS_SUPER_MAGIC) => warn(lost("a container's overlayfs")),
        Ok(TMPFS_MAGIC) => warn(lost("tmpfs, in memory")),
        Ok(_) => ok("neither overlayfs nor tmpfs"),
        Err(error) => warn(format!("cannot tell: {error}; check data_dir's permissions")),
    }
}

fn superblock(config: &Config) -> Result<Check, NodeError> {
    let Some((superblock, _)) = Superblock::read(&config.data_dir)? else { return Ok(ok("new")) };
    let listed: Vec<_> = config.peers.iter().map(|peer| peer.node_id).collect();
    let takes_peers = config.peer_listener().is_some();
    superblock.check(&config.data_dir, config.node_id, &listed, takes_peers, config.shards)?;
    Ok(ok(format!("belongs to node {}", superblock.node_id)))
}

fn ports(config: &Config) -> Check {
    let Config { listen_health, listen_ws, listen_kafka, listen_sqs, .. } = *config;
    let optional = [config.peer_listener(), listen_health, listen_ws, listen_kafka, listen_sqs];
    let mut addresses =
        optional.into_iter().flatten().chain([config.listen_client, config.listen_admin]);
    match addresses.find_map(|address| Some((address, TcpListener::bind(address).err()?))) {
        None => ok("all are free"),
        Some((address, error)) if error.kind() == std::io::ErrorKind::AddrInUse => {
            warn(format!("{address} is in use; unless this node is running, choose another"))
        }
        Some((address, error)) => {
            fail(format!("cannot listen on {address}: {error}; choose an address of this host"))
        }
    }
}

fn kernel() -> Check {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let mut numbers =
        release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    match (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) >= KERNEL_MIN {
        true => ok(format!("Linux {}", release.trim())),
        false => fail(format!("Linux {} is too old; use 5.8 or later", release.trim())),
    }
}

fn memlock() -> Check {
    match host::check_memlock() {
        Ok(bytes) if bytes >= 1 << 50 => ok("unlimited"),
        Ok(bytes) => ok(format!("{} KiB", bytes >> 10)),
        Err(problem) => fail(problem),
    }
}

fn descriptors(config: &Config) -> Check {
    let Ok((descriptors, shards)) = crate::node::descriptors(config) else {
        return warn("cannot tell how many shards there are; fix data_dir first");
    };
    let limit = descriptors.limit;
    match descriptors.shares(shards).connections {
        _ if let Err(problem) = descriptors.check(shards) => fail(problem),
        room if room >= config.max_connections => {
            ok(format!("{limit}, enough for max_connections"))
        }
        room => warn(format!(
            "{limit} leave room for {room} connections, below max_connections; raise `ulimit -n` \
             or LimitNOFILE"
        )),
    }
}

/// The machine's memory, or its container's limit if that is less.
fn machine_bytes() -> u64 {
    let physical = nix::sys::sysinfo::sysinfo().map_or(u64::MAX, |info| info.ram_total());
    let limits = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
    let read = |path| std::fs::read_to_string(path).ok()?.trim().parse().ok();
    limits.into_iter().filter_map(read).fold(physical, u64::min)
}

fn memory(config: &Config, machine_bytes: u64) -> Check {
    let (budget, machine) = (config.policy.memory_max_bytes >> 20, machine_bytes >> 20);
    let beyond = PROCESS_MIB + EXECUTOR_MIB * config.cpus().0.len() as u64;
    let detail = format!("memory_max_bytes is {budget} MiB of this machine's {machine} MiB");
    if budget + beyond > machine {
        warn(format!("{detail}, and a node takes up to {beyond} MiB more; lower it"))
    } else if machine >= 8 * budget {
        warn(format!("{detail}; if the broker has it to itself, raise that to {}MiB", machine / 2))
    } else {
        ok(detail)
    }
}

fn layout(config: &Config) -> Check {
    let ((cores, admin_core), quota) = (config.cpus(), cpu_quota());
    let shards = crate::node::descriptors(config).map_or(cores.len(), |(_, count)| count.into());
    let physical = |cpu: &usize| {
        let siblings = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
        std::fs::read_to_string(siblings).unwrap_or(cpu.to_string())
    };
    let detail = format!("shards on CPUs {cores:?}, the admin core on CPU {admin_core}");
    let objection = if shards < cores.len() {
        let idle = cores.len() - shards;
        &format!(", but {shards} shards leave {idle} of those cores idle; list fewer in `cores`")
    } else if quota < cores.len() {
        &format!(", but the CPU quota is {quota}; raise it, or list fewer in `cores`")
    } else if cores.contains(&admin_core) {
        ", which it shares; with 4 or more CPUs it gets its own"
    } else if BTreeSet::from_iter(cores.iter().map(physical)).len() < cores.len() {
        "; some are hyperthreads of one core, so list one of each pair in `cores`"
    } else {
        return ok(detail);
    };
    warn(detail + objection)
}

/// Times a write like a commit's: one block, direct and synchronous, over existing data.
fn sync_latency(directory: &Path) -> std::io::Result<Check> {
    let path = directory.join(format!("probe.{}", std::process::id()));
    let flags = nix::libc::O_DIRECT | nix::libc::O_DSYNC;
    let file =
        std::fs::File::options().write(true).create_new(true).custom_flags(flags).open(&path)?;
    std::fs::remove_file(&path)?;
    let buffer = vec![0x5A_u8; 2 * 4096];
    let block = &buffer[buffer.as_ptr().align_offset(4096)..][..4096];
    let (mut times, started) = (Vec::new(), Instant::now());
    file.write_all_at(block, 0)?;
    while times.is_empty() || (times.len() < 200 && started.elapsed() < Duration::from_secs(2)) {
        let before = Instant::now();
        file.write_all_at(block, 0)?;
        times.push(before.elapsed());
    }
    times.sort_unstable();
    let (p50, p99) = (times[times.len() / 2], times[times.len() * 99 / 100]);
    let detail = format!("p50 {} us, p99 {} us", p50.as_micros(), p99.as_micros());
    match p50 < SLOW_SYNC {
        true => Ok(ok(detail)),
        false => Ok(warn(format!("{detail}, which every publish waits for; use a local SSD"))),
    }
}

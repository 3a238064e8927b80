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
const SLOW_SYNC: Duration = Duration::from_millis(5);

/// The result of one check: `ok`, `warn` or `fail`, and its detail, which includes any fix.
type Check = (&'static str, String);

fn ok_or_fail(checked: Result<String, impl ToString>) -> Check {
    checked.map_or_else(|problem| ("fail", problem.to_string()), |detail| ("ok", detail))
}

pub fn run(args: &ConfigArgs, style: Style) -> Outcome {
    // Stop at a bad configuration: going on with the defaults would check the wrong directory.
    let config = match config::load(args.config.as_deref(), &args.set) {
        Ok(config) => config,
        Err(problem) => {
            return report(&[("config", ("fail", problem)), ("kernel", kernel())], style);
        }
    };
    // The nearest directory that exists is on the file system that data_dir will be on.
    let absolute = std::path::absolute(&config.data_dir).unwrap_or_default();
    let directory = absolute.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."));
    let credentials = Credentials::read(&config);
    let grants = grants(&config, credentials.as_ref().ok());
    let checks = [
        ("config", ok_or_fail(credentials.as_ref().map(|_| "valid".to_owned()))),
        ("data_dir", ok_or_fail(superblock(&config))),
        ("ports", ports(&config)),
        ("kernel", kernel()),
        ("io_uring", ok_or_fail(host::check_io_uring().map(|()| "available".to_owned()))),
        (
            "memlock",
            ok_or_fail(host::check_memlock().map(|bytes| {
                if bytes >= 1 << 50 {
                    "unlimited".to_owned()
                } else {
                    format!("{} KiB", bytes >> 10)
                }
            })),
        ),
        ("descriptors", descriptors(&config)),
        (
            "o_direct",
            ok_or_fail(
                host::check_direct_io(directory)
                    .map(|()| format!("works in {}", directory.display())),
            ),
        ),
        ("cores", layout(&config)),
        (
            "sync_latency",
            sync_latency(directory).unwrap_or_else(|error| {
                ("fail", format!("cannot measure it: {error}; fix o_direct first"))
            }),
        ),
        ("level", level(&config)),
        ("certificate", certificate(credentials.ok())),
        ("file_system", file_system(directory)),
        ("join", join(&config)),
        ("grants", grants),
    ];
    report(&checks, style)
}

fn level(config: &Config) -> Check {
    match Superblock::read(&config.data_dir) {
        Ok(Some((superblock, _))) if superblock.is_old() => (
            "warn",
            format!(
                "data_dir has format {}. This release raises it to {FORMAT} once a majority of the members run it, and there is no way back",
                superblock.format
            ),
        ),
        Ok(_) => ("ok", format!("format {FORMAT}")),
        Err(_) => ("warn", "cannot tell; fix data_dir first".to_owned()),
    }
}

fn join(config: &Config) -> Check {
    let has_peers = Superblock::read(&config.data_dir)
        .ok()
        .flatten()
        .is_some_and(|(superblock, _)| superblock.member_count() > 1);
    match has_peers && config.peers.is_empty() && config.join.is_empty() {
        true => ("warn", format!("this node {JOIN_NOTICE}")),
        false => ("ok", "an empty data_dir would not split a cluster".to_owned()),
    }
}

fn report(checks: &[(&str, Check)], style: Style) -> Outcome {
    let row = |(check, (status, detail)): &(_, Check)| {
        json!({
            "check": check,
            "status": status,
            "detail": detail,
        })
    };
    let rows: Vec<_> = checks.iter().map(row).collect();
    style.print(&json!({ "checks": rows }), &rows, &["check", "status", "detail"])?;
    match checks.iter().filter(|(_, (status, _))| *status == "fail").count() {
        0 => Ok(()),
        failed => Err(Failure::Failed(format!("{failed} of the checks failed"))),
    }
}

fn certificate(credentials: Option<Credentials>) -> Check {
    let Some(credentials) = credentials else {
        return ("warn", "cannot tell; fix config first".to_owned());
    };
    match &credentials.certificate {
        None => ("ok", "none, so nothing is encrypted".to_owned()),
        Some(certificate) if let Some(objection) = &certificate.objection => {
            ("fail", objection.clone())
        }
        Some(certificate) if certificate.expires_soon() => {
            ("warn", format!("it expires at {}; renew it, and reload", certificate.expires))
        }
        Some(certificate) => ("ok", format!("valid until {}", certificate.expires)),
    }
}

fn grants(config: &Config, credentials: Option<&Credentials>) -> Check {
    let Some(credentials) = credentials else {
        return ("warn", "cannot tell; fix config first".to_owned());
    };
    let Some(tokens) = &credentials.tokens else {
        return ("ok", "no tokens_file, so every client may do everything".to_owned());
    };
    match inspect::topic_names(&config.data_dir).map(|topics| near_misses(tokens, &topics)) {
        Ok(misses) if misses.is_empty() => {
            ("ok", "none looks like a prefix that it is not".to_owned())
        }
        Ok(misses) => ("warn", misses.join("; ")),
        Err(error) => ("warn", format!("cannot list the topics: {error}")),
    }
}

fn file_system(directory: &Path) -> Check {
    let lost = |name| format!("data_dir is on {name}, and goes with it; mount a volume or a disk");
    match statfs(directory).map(|found| found.filesystem_type()) {
        Ok(OVERLAYFS_SUPER_MAGIC) => ("warn", lost("a container's overlayfs")),
        Ok(TMPFS_MAGIC) => ("warn", lost("tmpfs, in memory")),
        Ok(_) => ("ok", "neither overlayfs nor tmpfs".to_owned()),
        Err(error) => ("warn", format!("cannot tell: {error}; check data_dir's permissions")),
    }
}

fn superblock(config: &Config) -> Result<String, NodeError> {
    let Some((superblock, _)) = Superblock::read(&config.data_dir)? else {
        return Ok("new".to_owned());
    };
    let listed: Vec<_> = config.peers.iter().map(|peer| peer.node_id).collect();
    superblock.check(
        &config.data_dir,
        config.node_id,
        &listed,
        config.peer_listener().is_some(),
        config.shards,
    )?;
    Ok(format!("belongs to node {}", superblock.node_id))
}

fn ports(config: &Config) -> Check {
    let peer = config.peer_listener();
    let always = [config.listen_client, config.listen_admin].map(Some);
    let addresses =
        [peer, config.listen_health, config.listen_ws, config.listen_kafka, config.listen_sqs]
            .into_iter()
            .chain(always);
    match addresses.flatten().find_map(|address| Some((address, TcpListener::bind(address).err()?)))
    {
        None => ("ok", "all are free".to_owned()),
        Some((address, error)) if error.kind() == std::io::ErrorKind::AddrInUse => {
            ("warn", format!("{address} is in use; unless this node is running, choose another"))
        }
        Some((address, error)) => {
            ("fail", format!("cannot listen on {address}: {error}; choose an address of this host"))
        }
    }
}

fn kernel() -> Check {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let mut numbers =
        release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    match (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) >= KERNEL_MIN {
        true => ("ok", format!("Linux {}", release.trim())),
        false => ("fail", format!("Linux {} is too old; use 5.8 or later", release.trim())),
    }
}

fn descriptors(config: &Config) -> Check {
    let (descriptors, shards) = match crate::node::descriptors(config) {
        Ok(budget) => budget,
        Err(_) => {
            return (
                "warn",
                "cannot tell how many shards there are; fix data_dir first".to_owned(),
            );
        }
    };
    let limit = descriptors.limit;
    match descriptors.connections(shards) {
        _ if let Err(problem) = descriptors.check(shards) => ("fail", problem),
        room if room >= config.max_connections => {
            ("ok", format!("{limit}, enough for max_connections"))
        }
        room => (
            "warn",
            format!(
                "{limit} leave room for {room} connections, below max_connections; raise `ulimit \
                 -n` or LimitNOFILE"
            ),
        ),
    }
}

fn layout(config: &Config) -> Check {
    let (cores, admin_core) = config.cpus();
    let shards = crate::node::descriptors(config).map_or(cores.len(), |(_, count)| count.into());
    let physical = |cpu: &usize| {
        std::fs::read_to_string(format!(
            "/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
        ))
        .ok()
    };
    let distinct: BTreeSet<_> =
        cores.iter().map(|cpu| physical(cpu).unwrap_or(cpu.to_string())).collect();
    let detail = format!("shards on CPUs {cores:?}, the admin core on CPU {admin_core}");
    match (cores.contains(&admin_core), distinct.len() < cores.len()) {
        _ if shards < cores.len() => {
            let idle = cores.len() - shards;
            (
                "warn",
                format!(
                    "{detail}, but {shards} shards leave {idle} of those cores idle; list fewer in `cores`"
                ),
            )
        }
        _ if cpu_quota() < cores.len() => {
            let quota = cpu_quota();
            (
                "warn",
                format!(
                    "{detail}, but the CPU quota is {quota}; raise it, or list fewer in `cores`"
                ),
            )
        }
        (true, _) => {
            ("warn", format!("{detail}, which it shares; with 4 or more CPUs it gets its own"))
        }
        (_, true) => (
            "warn",
            format!(
                "{detail}; some are hyperthreads of one core, so list one of each pair in `cores`"
            ),
        ),
        _ => ("ok", detail),
    }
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
    Ok(if p50 < SLOW_SYNC {
        ("ok", detail)
    } else {
        ("warn", format!("{detail}, which every publish waits for; use a local SSD"))
    })
}

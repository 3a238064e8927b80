//! `mortarmq doctor`.

use std::collections::BTreeSet;
use std::net::TcpListener;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use mortarmq_shards::model::Level;
use mortarmq_shards::runtime::{NodeError, Stamp, host};
use serde_json::json;

use super::args::ConfigArgs;
use super::output::Style;
use super::{Failure, Outcome};
use crate::access::Tokens;
use crate::config::{Config, allowed_cpus};

const KERNEL_MIN: (u32, u32) = (5, 8);
const SLOW_SYNC: Duration = Duration::from_millis(5);

/// A verdict, with what was found and, unless it is `ok`, the fix.
type Finding = (&'static str, String);

fn verdict(checked: Result<String, impl ToString>) -> Finding {
    checked.map_or_else(|problem| ("fail", problem.to_string()), |found| ("ok", found))
}

pub(super) fn run(args: &ConfigArgs, style: Style) -> Outcome {
    // Checking the defaults in its place would vouch for a directory that is not the user's.
    let config = match Config::load(args.config.as_deref(), &args.set) {
        Ok(config) => config,
        Err(problem) => {
            return report(&[("config", ("fail", problem)), ("kernel", kernel())], style);
        }
    };
    // The nearest directory that exists is on the file system that data_dir will be on.
    let absolute = std::path::absolute(&config.data_dir).unwrap_or_default();
    let directory = absolute.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."));
    let (cores, admin_core) = config.layout(&allowed_cpus());
    let findings = [
        ("config", verdict(secrets(&config))),
        ("data_dir", verdict(stamp(&config))),
        ("ports", ports(&config)),
        ("kernel", kernel()),
        ("io_uring", verdict(host::check_io_uring().map(|()| "available".to_owned()))),
        (
            "memlock",
            verdict(host::check_memlock().map(|bytes| {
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
            verdict(
                host::check_direct_io(directory)
                    .map(|()| format!("works in {}", directory.display())),
            ),
        ),
        ("cores", layout(&cores, admin_core)),
        (
            "sync_latency",
            sync_latency(directory).unwrap_or_else(|error| {
                ("fail", format!("cannot measure it: {error}; fix o_direct first"))
            }),
        ),
        ("level", level(&config)),
    ];
    report(&findings, style)
}

fn level(config: &Config) -> Finding {
    match Stamp::read(&config.data_dir) {
        Ok(Some((stamp, _))) if stamp.level < Level::KNOWN => ("warn", stamp.upgrade_notice()),
        Ok(Some((stamp, _))) => {
            ("ok", format!("{}, the highest that this release knows", stamp.level))
        }
        Ok(None) => ("ok", format!("new data gets level {} if every node knows it", Level::KNOWN)),
        Err(_) => ("warn", "cannot tell; fix data_dir first".to_owned()),
    }
}

fn report(findings: &[(&str, Finding)], style: Style) -> Outcome {
    let row = |(check, (status, detail)): &(_, Finding)| {
        json!({
            "check": check,
            "status": status,
            "detail": detail,
        })
    };
    let rows: Vec<_> = findings.iter().map(row).collect();
    style.print(&json!({ "checks": rows }), &rows, &["check", "status", "detail"])?;
    match findings.iter().filter(|(_, (status, _))| *status == "fail").count() {
        0 => Ok(()),
        failed => Err(Failure::Failed(format!("{failed} of the checks failed"))),
    }
}

fn secrets(config: &Config) -> Result<String, String> {
    config.tokens_file.as_deref().map(Tokens::load).transpose()?;
    crate::serve::tls::load(config)?;
    Ok("valid".to_owned())
}

fn stamp(config: &Config) -> Result<String, NodeError> {
    let Some((stamp, _)) = Stamp::read(&config.data_dir)? else { return Ok("new".to_owned()) };
    let ids = config.peers.iter().map(|peer| peer.node_id).chain([config.node_id]);
    let voters = Vec::from_iter(ids.collect::<BTreeSet<_>>());
    stamp.check(&config.data_dir, config.node_id, &voters, config.shards)?;
    Ok(format!("belongs to node {}", stamp.node_id))
}

fn ports(config: &Config) -> Finding {
    let peer = config.listen_peer.filter(|_| !config.peers.is_empty());
    let always = [config.listen_client, config.listen_admin].map(Some);
    let addresses = [peer, config.listen_health, config.listen_ws].into_iter().chain(always);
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

fn kernel() -> Finding {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let mut numbers =
        release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    match (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) >= KERNEL_MIN {
        true => ("ok", format!("Linux {}", release.trim())),
        false => ("fail", format!("Linux {} is too old; use 5.8 or later", release.trim())),
    }
}

fn descriptors(config: &Config) -> Finding {
    let (descriptors, shards) = match crate::serve::descriptors(config) {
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

fn layout(cores: &[usize], admin_core: usize) -> Finding {
    let physical = |cpu: &usize| {
        std::fs::read_to_string(format!(
            "/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
        ))
        .ok()
    };
    let distinct: BTreeSet<_> =
        cores.iter().map(|cpu| physical(cpu).unwrap_or(cpu.to_string())).collect();
    let found = format!("shards on CPUs {cores:?}, the admin core on CPU {admin_core}");
    match (cores.contains(&admin_core), distinct.len() < cores.len()) {
        (true, _) => {
            ("warn", format!("{found}, which it shares; with 4 or more CPUs it gets its own"))
        }
        (_, true) => (
            "warn",
            format!(
                "{found}; some are hyperthreads of one core, so list one of each pair in `cores`"
            ),
        ),
        _ => ("ok", found),
    }
}

/// Times the write that every commit is: one block, direct and synchronous, over old data.
fn sync_latency(directory: &Path) -> std::io::Result<Finding> {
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
    let found = format!("p50 {} us, p99 {} us", p50.as_micros(), p99.as_micros());
    Ok(if p50 < SLOW_SYNC {
        ("ok", found)
    } else {
        ("warn", format!("{found}, which every publish waits for; use a local SSD"))
    })
}

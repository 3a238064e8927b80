//! Asks the kernel which CPUs this process may use.

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

pub(super) fn allowed_cpus() -> Vec<usize> {
    let allowed = sched_getaffinity(Pid::from_raw(0));
    allowed.map_or(vec![0], |set| {
        (0..CpuSet::count()).filter(|cpu| set.is_set(*cpu) == Ok(true)).collect()
    })
}

/// How many CPUs' worth of time the process may use, which a container's quota can limit.
pub fn cpu_quota() -> usize {
    std::thread::available_parallelism().map_or(usize::MAX, usize::from)
}

//! Runs a node on pinned glommio executors. This is the only part of the crate that does I/O.

pub mod backup;
mod bootstrap;
mod core;
mod data_dir;
pub mod descriptors;
mod driver_task;
mod error;
mod executor;
pub mod host;
pub mod inspect;
mod member_list;
mod peers;
mod raising;
mod replica_slot;
mod settings;
pub mod sockets;
mod superblock;
mod timer;
mod watchdog;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::task::Poll;
use std::time::{Duration, Instant};

use futures_util::task::AtomicWaker;
use glommio::channels::shared_channel;
use glommio::{LocalExecutorBuilder, Placement};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;

pub use self::core::Core;
pub use self::data_dir::DataDir;
pub use self::error::NodeError;
pub use self::member_list::{JOIN_NOTICE, MemberList};
use self::peers::{Contact, Contacts};
pub use self::peers::{Secret, Secrets};
pub use self::settings::{Cluster, Duplex, Settings, Stream, Tls};
pub use self::superblock::Superblock;
pub use self::timer::{Sleep, sleep};
use self::watchdog::Watchdog;
use crate::model::GroupName;
use crate::model::bootstrap::Phase;

/// How many batches of messages a channel between two executors holds.
const CHANNEL_BATCHES: usize = 64;
/// How long one task may keep an executor from its I/O.
const PREEMPT: Duration = Duration::from_micros(500);

/// How often to check that the data directory is still in place.
const WATCH: Duration = Duration::from_secs(2);

/// What the executors share. The message path writes only to its own executor's watchdog.
struct Shared {
    settings: Settings,
    data_dir: DataDir,
    file_system_bytes: u64,
    /// Tells this process from another that has the same node id.
    process: u64,
    contacts: Contacts,
    /// The executor that is the admin core.
    admin: u16,
    started: Instant,
    watchdogs: Vec<Arc<Watchdog>>,
    superblock: Mutex<Superblock>,
    controller_open: AtomicBool,
    stop: (AtomicBool, AtomicWaker),
    ended: mpsc::Sender<Result<(), NodeError>>,
}

impl Shared {
    fn superblock(&self) -> Superblock {
        self.superblock.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Changes the superblock, on disk first. One of an earlier format changes only in memory,
    /// until it is raised.
    fn change_superblock(&self, change: impl FnOnce(&mut Superblock)) -> Result<(), NodeError> {
        let mut current = self.superblock.lock().unwrap_or_else(PoisonError::into_inner);
        let mut changed = current.clone();
        change(&mut changed);
        // With the list in its superblock, a node can do without `peers`.
        if matches!(changed.phase, Phase::Bootstrapped(_)) && changed.voters.len() > 1 {
            changed.lineage.members = Some(self.settings.members.of(&changed));
        }
        if changed != *current && !changed.is_old() {
            self.data_dir.set_superblock(&changed)?;
        }
        self.contacts.follow(&self.settings.members.follow(&changed), changed.node_id);
        *current = changed;
        Ok(())
    }

    /// Checks that the data directory is still the one that was locked, and repairs a lost
    /// superblock.
    fn watch_data_dir(&self) -> Result<(), NodeError> {
        self.data_dir.check_in_place()?;
        let current = self.superblock.lock().unwrap_or_else(PoisonError::into_inner);
        match self.data_dir.superblock() {
            _ if current.is_old() => Ok(()),
            // Descriptors may be short for a moment, and the logs notice a disk that fails.
            Err(NodeError::Host(_)) => Ok(()),
            Ok(Some((found, true))) if found == *current => Ok(()),
            Ok(None) if current.phase == Phase::Blank => Ok(()),
            Ok(found) if found.as_ref().is_none_or(|(found, _)| *found == *current) => {
                tracing::warn!("the stamp of data_dir was removed or damaged; writing it again");
                self.data_dir.set_superblock(&current)
            }
            _ => Err(self.data_dir.changed("given another stamp")),
        }
    }

    fn controller_is_open(&self) -> bool {
        self.controller_open.load(Ordering::Acquire)
    }

    fn request_stop(&self) {
        self.stop.0.store(true, Ordering::Release);
        self.stop.1.wake();
    }

    fn stop_requested(&self) -> impl Future<Output = ()> {
        std::future::poll_fn(|context| {
            self.stop.1.register(context.waker());
            if self.stop.0.load(Ordering::Acquire) { Poll::Ready(()) } else { Poll::Pending }
        })
    }

    fn end(&self, outcome: Result<(), NodeError>) {
        // Only the first outcome is waited for.
        _ = self.ended.send(outcome);
    }
}

/// A running node. Its threads end with the process.
pub struct Node {
    shared: Arc<Shared>,
    ended: mpsc::Receiver<Result<(), NodeError>>,
}

impl Node {
    /// Starts the executors on a directory from [`host::prepare`], each with a `frontend` to serve
    /// its connections. A frontend returns once it has drained, after [`Core::stopping`].
    pub fn start<F: Future<Output = ()> + 'static>(
        settings: Settings,
        data_dir: DataDir,
        frontend: impl Fn(Core) -> F + Send + Sync + 'static,
    ) -> Result<Self, NodeError> {
        let memlock_bytes = host::check_memlock()?;
        let superblock = bootstrap::check_superblock(&data_dir, &settings)?;
        let file_system = nix::sys::statvfs::statvfs(&settings.data_dir)
            .map_err(|error| NodeError::io("measure", &settings.data_dir)(error.into()))?;

        let mut cpus = settings.cores.clone();
        let admin = cpus.iter().position(|cpu| *cpu == settings.admin_core).unwrap_or(cpus.len());
        cpus.extend((admin == cpus.len()).then_some(settings.admin_core));
        let (sender, ended) = mpsc::channel();
        let shared = Arc::new(Shared {
            process: random().clamp(1, Contact::NOBODY - 1),
            contacts: Contacts::default(),
            settings,
            data_dir,
            file_system_bytes: file_system.blocks() * file_system.fragment_size(),
            admin: admin as u16,
            started: Instant::now(),
            watchdogs: cpus.iter().map(|_| Arc::default()).collect(),
            superblock: Mutex::new(superblock),
            controller_open: AtomicBool::new(false),
            stop: Default::default(),
            ended: sender,
        });
        shared.change_superblock(|_| ())?;
        let (io_bytes, ring_depth) = ring_sizes(memlock_bytes / cpus.len() as u64);
        let frontend = Arc::new(frontend);
        for ((index, cpu), channels) in (0..).zip(cpus.clone()).zip(mesh(cpus.len())) {
            let (shared, frontend) = (shared.clone(), frontend.clone());
            let builder = LocalExecutorBuilder::new(Placement::Fixed(cpu))
                .preempt_timer(PREEMPT)
                .io_memory(io_bytes)
                .ring_depth(ring_depth);
            let run = move || match builder.make() {
                Ok(executor) => {
                    shared.watchdogs[usize::from(index)].attach(&executor);
                    executor.run(async {
                        let core = Core::new(index, shared, channels);
                        core.clone().run(frontend(core)).await;
                    })
                }
                Err(error) => shared.end(Err(NodeError::Host(format!(
                    "cannot start an executor on CPU {cpu}: {error}; check `cores`, `ulimit -l` \
                     and `ulimit -n`"
                )))),
            };
            let spawned = std::thread::Builder::new().name(format!("mortarmq-{cpu}")).spawn(run);
            spawned.map_err(|error| {
                NodeError::Host(format!("cannot start a thread: {error}; check `ulimit -u`"))
            })?;
        }
        Ok(Self { shared, ended })
    }

    /// What asks the node to drain, hand over and stop. Any thread may call it.
    pub fn stopper(&self) -> impl Fn() + Send + use<> {
        let shared = self.shared.clone();
        move || shared.request_stop()
    }

    /// Watches over the executors, from the admin core's CPU, until the node has stopped or failed.
    /// The process must then exit.
    pub fn wait(self) -> Result<(), NodeError> {
        let mut cpus = CpuSet::new();
        // A CPU that cannot be had is for its executor to report.
        _ = cpus
            .set(self.shared.settings.admin_core)
            .and_then(|()| sched_setaffinity(Pid::from_raw(0), &cpus));
        let mut watched = Instant::now();
        loop {
            if watched.elapsed() >= WATCH {
                self.shared.watch_data_dir()?;
                watched = Instant::now();
            }
            match self.ended.recv_timeout(watchdog::PERIOD) {
                Ok(outcome) => return outcome,
                Err(_) => self.shared.watchdogs.iter().for_each(|watchdog| watchdog.check()),
            }
        }
    }
}

/// The registered bytes and the depth of each of an executor's three rings, which all count against
/// its share of memlock. The kernel sizes its table of waiting sockets by the depth, and searches
/// one bucket on every turn, so a deep ring keeps idle connections cheap.
fn ring_sizes(memlock_bytes: u64) -> (usize, usize) {
    const BYTES_PER_DEPTH: u64 = 3 * 100;
    let depth = (memlock_bytes / 32 / BYTES_PER_DEPTH).clamp(128, 512);
    ((memlock_bytes / 4).clamp(64 << 10, 8 << 20) as usize, 1 << depth.ilog2())
}

/// A channel each way between every two executors.
fn mesh(executors: usize) -> Vec<core::Channels> {
    let mut all: Vec<core::Channels> =
        (0..executors).map(|_| (0..executors).map(|_| None).collect()).collect();
    for (a, b) in (0..executors).flat_map(|a| (0..a).map(move |b| (a, b))) {
        let (to_b, from_a) = shared_channel::new_bounded(CHANNEL_BATCHES);
        let (to_a, from_b) = shared_channel::new_bounded(CHANNEL_BATCHES);
        (all[a][b], all[b][a]) = (Some((to_b, from_b)), Some((to_a, from_a)));
    }
    all
}

#[expect(clippy::disallowed_methods, reason = "it gives the state machines their seeds")]
fn random() -> u64 {
    getrandom::u64().expect("Linux has a random source")
}

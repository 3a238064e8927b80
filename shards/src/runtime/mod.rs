//! Runs a node on pinned glommio executors. This is the only part of the crate that does I/O.

mod bootstrap;
mod core;
mod data_dir;
pub mod descriptors;
mod driver_task;
mod error;
mod executor;
pub mod host;
mod inbox;
pub(crate) mod inputs;
pub mod inspect;
mod lifecycle;
mod member_list;
mod peers;
mod raising;
mod random;
mod settings;
mod shared;
pub mod sockets;
mod superblock;
mod timer;
mod watchdog;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use glommio::channels::shared_channel;
use glommio::{LocalExecutorBuilder, Placement};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;
use parking_lot::Mutex;

pub use self::core::Core;
pub use self::data_dir::DataDir;
pub(crate) use self::data_dir::{RESTORING, create_durably};
pub use self::error::NodeError;
pub use self::member_list::{JOIN_NOTICE, MemberList};
use self::peers::{Contact, Contacts};
pub use self::peers::{Secret, Secrets};
pub(crate) use self::random::random;
pub use self::settings::{BoxedStream, NodeSettings, Peering, Tls};
use self::shared::NodeShared;
pub use self::timer::{Sleep, sleep};

/// How many batches of messages a channel between two executors holds.
const CHANNEL_BATCHES: usize = 64;
/// How long one task may keep an executor from its I/O.
const PREEMPT: Duration = Duration::from_micros(500);
/// How often to check that the data directory is still in place.
const WATCH: Duration = Duration::from_secs(2);

/// A node whose executors have started. Its threads end with the process.
pub struct RunningNode {
    shared: Arc<NodeShared>,
    ended: mpsc::Receiver<Result<(), NodeError>>,
}

impl RunningNode {
    /// Starts the executors on a directory from [`host::prepare`], each with a `frontend` to serve
    /// its connections. A frontend returns once it has drained, after [`Core::stopping`].
    pub fn start<F: Future<Output = ()> + 'static>(
        settings: NodeSettings,
        data_dir: DataDir,
        frontend: impl Fn(Core) -> F + Send + Sync + 'static,
    ) -> Result<Self, NodeError> {
        let memlock_bytes = host::check_memlock()?;
        let superblock = bootstrap::check_superblock(&data_dir, &settings)?;
        let file_system = nix::sys::statvfs::statvfs(&data_dir.path)
            .map_err(|error| NodeError::io("measure", &data_dir.path)(error.into()))?;

        let mut cpus = settings.cores.clone();
        let admin = cpus.iter().position(|cpu| *cpu == settings.admin_core).unwrap_or(cpus.len());
        cpus.extend((admin == cpus.len()).then_some(settings.admin_core));
        let (sender, ended) = mpsc::channel();
        let shared = Arc::new(NodeShared {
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
                        executor::run(&core, frontend(core.clone())).await;
                    })
                }
                Err(error) => shared.fail(NodeError::Host(format!(
                    "cannot start an executor on CPU {cpu}: {error}; check `cores`, `ulimit -l` \
                     and `ulimit -n`"
                ))),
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
        let (mut cpus, admin_core) = (CpuSet::new(), self.shared.settings.admin_core);
        // A CPU that cannot be had is for its executor to report.
        _ = cpus.set(admin_core).and_then(|()| sched_setaffinity(Pid::from_raw(0), &cpus));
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

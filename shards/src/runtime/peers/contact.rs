//! Opens sockets to one peer for all of a node's Raft groups, which share its lookups and warnings.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use glommio::net::TcpStream;

use crate::runtime::Peer;

/// How long each of a name's addresses gets to accept a connection.
const CONNECT: Duration = Duration::from_secs(1);
/// How long the result of a lookup stands, even if it failed.
const LOOKUP: Duration = Duration::from_secs(2);
/// A peer that stays out of reach for this long gets a warning.
const OUTAGE: Duration = Duration::from_secs(2);

type Lookup = Result<Vec<SocketAddr>, String>;

pub struct Contact {
    pub peer: Peer,
    lookup: futures_util::lock::Mutex<Option<(Instant, Lookup)>>,
    reach: Mutex<Reach>,
    /// The process that is taken for this peer, or [`Contact::NOBODY`].
    process: AtomicU64,
    /// The last other process that claimed to be it.
    duplicate: AtomicU64,
}

#[derive(Default)]
struct Reach {
    /// The addresses that have failed since they last worked, which are tried last.
    failed: Vec<SocketAddr>,
    down_since: Option<Instant>,
    warned: bool,
}

impl Contact {
    pub const NOBODY: u64 = u64::MAX;

    pub fn new(peer: Peer) -> Self {
        let [process, duplicate] = [Self::NOBODY; 2].map(AtomicU64::new);
        Self { peer, lookup: Default::default(), reach: Mutex::default(), process, duplicate }
    }

    pub fn process(&self) -> u64 {
        self.process.load(Ordering::Acquire)
    }

    pub fn set_process(&self, id: u64) {
        self.process.store(id, Ordering::Release);
    }

    /// Says whether this duplicate is a new one.
    pub fn record_duplicate(&self, id: u64) -> bool {
        self.duplicate.swap(id, Ordering::AcqRel) != id
    }

    /// Tries each of the peer's addresses in turn.
    pub async fn connect(&self) -> io::Result<TcpStream> {
        let mut addresses = self.resolve().await.map_err(io::Error::other)?;
        let failed = self.reach().failed.clone();
        addresses.sort_by_key(|address| failed.iter().position(|own| own == address));
        self.reach().failed.retain(|address| addresses.contains(address));
        let mut causes = Vec::new();
        for address in addresses {
            let connected = TcpStream::connect_timeout(address, CONNECT).await;
            self.reach().failed.retain(|own| *own != address);
            match connected {
                Ok(socket) => return Ok(socket),
                Err(error) => causes.push(format!("{address}: {}", io::Error::from(error).kind())),
            }
            self.reach().failed.push(address);
        }
        Err(io::Error::other(causes.join(", ")))
    }

    /// A call has failed. Warns once in each outage.
    pub fn unreachable(&self, cause: &io::Error) {
        let (mut reach, Peer { node_id, address }) = (self.reach(), &self.peer);
        let lasts = reach.down_since.get_or_insert_with(Instant::now).elapsed() >= OUTAGE;
        if lasts && !std::mem::replace(&mut reach.warned, true) {
            tracing::warn!(
                "cannot reach node {node_id} at {address} ({cause}); check that it runs, its name \
                 in `peers`, and any firewall"
            );
        }
    }

    /// A call has been answered.
    pub fn reached(&self) {
        let mut reach = self.reach();
        reach.down_since = None;
        if std::mem::take(&mut reach.warned) {
            tracing::info!("node {} answers again", self.peer.node_id);
        }
    }

    fn reach(&self) -> MutexGuard<'_, Reach> {
        self.reach.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn resolve(&self) -> Lookup {
        if let Ok(address) = self.peer.address.parse() {
            return Ok(vec![address]);
        }
        let mut last = self.lookup.lock().await;
        if let Some((_, lookup)) = last.as_ref().filter(|(at, _)| at.elapsed() < LOOKUP) {
            return lookup.clone();
        }
        let lookup = look_up(self.peer.address.clone()).await.map_err(|error| error.to_string());
        last.insert((Instant::now(), lookup)).1.clone()
    }
}

/// On a thread of its own: the executor's blocking thread also renames segments, and must not wait
/// for DNS.
async fn look_up(name: String) -> io::Result<Vec<SocketAddr>> {
    let (sender, receiver) = futures_channel::oneshot::channel();
    std::thread::Builder::new()
        .spawn(move || sender.send(name.to_socket_addrs().map(Iterator::collect)))?;
    receiver.await.map_err(io::Error::other)?
}

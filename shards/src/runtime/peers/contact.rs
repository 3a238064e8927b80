//! Opens sockets to one peer for all of a node's Raft groups, which share its lookups and warnings.

use std::collections::BTreeMap;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use glommio::net::TcpStream;
use parking_lot::Mutex;

use crate::cluster::Members;

/// How long each of a name's addresses gets to accept a connection.
const CONNECT: Duration = Duration::from_secs(1);
/// How long the result of a lookup stands, even if it failed.
const LOOKUP: Duration = Duration::from_secs(2);
/// A peer that stays out of reach for this long gets a warning.
const OUTAGE: Duration = Duration::from_secs(2);

type Resolved = Result<Vec<SocketAddr>, String>;

/// One for each other member.
#[derive(Default)]
pub struct Contacts(Mutex<BTreeMap<u64, Arc<Contact>>>);

impl Contacts {
    pub fn get(&self, node_id: u64) -> Option<Arc<Contact>> {
        self.0.lock().get(&node_id).cloned()
    }

    /// In the order of their ids.
    pub fn all(&self) -> Vec<Arc<Contact>> {
        self.0.lock().values().cloned().collect()
    }

    /// A link outlives a change of its peer's address, and ends with the first frame after its
    /// removal.
    pub fn follow(&self, members: &Members, own_id: u64) {
        let mut all = self.0.lock();
        all.extract_if(.., |id, _| !members.nodes.contains_key(id))
            .for_each(|(_, gone)| gone.set_process(Contact::NOBODY));
        for (&id, member) in members.nodes.iter().filter(|(id, _)| **id != own_id) {
            let contact = all.entry(id).or_insert_with(|| Contact::new(id, String::new()).into());
            contact.reach.lock().address = member.peer.clone().unwrap_or_default();
        }
    }
}

pub struct Contact {
    /// 0 for an address in `join`, where any member may answer.
    pub node_id: u64,
    /// The last lookup: of which name, when, and what it gave.
    lookup: futures_util::lock::Mutex<Option<(String, Instant, Resolved)>>,
    reach: Mutex<Reach>,
    /// The process that is taken for this peer, or [`Contact::NOBODY`].
    process: AtomicU64,
    /// The last other process that claimed to be it.
    duplicate: AtomicU64,
}

#[derive(Default)]
struct Reach {
    address: String,
    /// The addresses that have failed since they last worked, which are tried last.
    failed: Vec<SocketAddr>,
    down_since: Option<Instant>,
    warned: bool,
}

impl Contact {
    pub const NOBODY: u64 = u64::MAX;

    pub fn new(node_id: u64, address: String) -> Self {
        let [process, duplicate] = [Self::NOBODY; 2].map(AtomicU64::new);
        let reach = Reach { address, ..Reach::default() }.into();
        Self { node_id, lookup: Default::default(), reach, process, duplicate }
    }

    pub fn address(&self) -> String {
        self.reach.lock().address.clone()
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
        let failed = self.reach.lock().failed.clone();
        addresses.sort_by_key(|address| failed.iter().position(|other| other == address));
        self.reach.lock().failed.retain(|address| addresses.contains(address));
        let mut causes = Vec::new();
        for address in addresses {
            let connected = TcpStream::connect_timeout(address, CONNECT).await;
            self.reach.lock().failed.retain(|other| *other != address);
            match connected {
                Ok(socket) => return Ok(socket),
                Err(error) => causes.push(format!("{address}: {}", io::Error::from(error).kind())),
            }
            self.reach.lock().failed.push(address);
        }
        Err(io::Error::other(causes.join(", ")))
    }

    /// A call has failed. Warns once in each outage.
    pub fn unreachable(&self, cause: &io::Error) {
        let (node_id, address) = (self.node_id, self.address());
        let mut reach = self.reach.lock();
        let lasts = reach.down_since.get_or_insert_with(Instant::now).elapsed() >= OUTAGE;
        if lasts && node_id != 0 && !std::mem::replace(&mut reach.warned, true) {
            tracing::warn!(
                "cannot reach node {node_id} at {address} ({cause}); check that it runs, its address, \
                 and any firewall"
            );
        }
    }

    /// A call has been answered, by this process.
    pub fn reached(&self, process: u64) {
        self.set_process(process);
        let mut reach = self.reach.lock();
        reach.down_since = None;
        if std::mem::take(&mut reach.warned) {
            tracing::info!("node {} answers again", self.node_id);
        }
    }

    async fn resolve(&self) -> Resolved {
        let name = self.address();
        if let Ok(address) = name.parse() {
            return Ok(vec![address]);
        }
        let mut last = self.lookup.lock().await;
        if let Some((last_name, at, lookup)) = &*last
            && *last_name == name
            && at.elapsed() < LOOKUP
        {
            return lookup.clone();
        }
        let lookup = look_up(name.clone()).await.map_err(|error| error.to_string());
        last.insert((name, Instant::now(), lookup)).2.clone()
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

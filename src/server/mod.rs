//! The client listeners, and the connections that each executor serves.

mod alarms;
mod answers;
mod asking;
mod connection;
mod consuming;
mod credit;
mod desk;
mod lending;
mod listings;
mod requests;
mod session;
mod subscription;
mod websocket;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::net::TcpListener;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use fnv::FnvHashMap;
use futures_lite::{AsyncWriteExt, FutureExt};
use glommio::net::TcpStream;
use glommio::timer::sleep;
use mortarmq::protocol::{ErrorCode, Op};
use mortarmq_shards::mail::{AdminRequest, Event, ToConnection, ToController};
use mortarmq_shards::model::{ConnectionId, Health, Refusal};
use mortarmq_shards::runtime::sockets::Acceptor;
use mortarmq_shards::runtime::{Core, Stream, Tls};
use sharded_slab::Slab;

use self::alarms::Alarms;
use self::connection::{Mailbox, Transport};
use self::desk::{Desk, Post};
use crate::access::Tokens;
use crate::admin::commands::NodeFacts;
use crate::admin::rounds::Rounds;

/// How long TLS and WebSocket handshakes may take together.
const HANDSHAKE: Duration = Duration::from_secs(10);
/// How long a stopping node waits for its answers to be taken.
const DRAIN: Duration = Duration::from_secs(5);
/// How many clients past `max_connections` one executor waits for while they read why. Waiting for
/// more would take the descriptors that the shards need.
const REFUSING_MAX: usize = 16;

/// What the executors share about clients.
pub struct Server {
    pub node_id: u64,
    pub started: Instant,
    pub client_listener: Arc<TcpListener>,
    pub ws_listener: Option<Arc<TcpListener>>,
    pub ws_origins: Vec<String>,
    pub tokens: Option<Tokens>,
    pub tls: Option<Arc<dyn Tls>>,
    /// Of each node, this one included.
    pub addresses: Arc<BTreeMap<u64, Addresses>>,
    pub max_connections: usize,
    pub credit_initial_count: u16,
    pub poll_max_wait_ms: u64,
    /// The budget for all connections' input and output.
    pub buffer_bytes: usize,
    pub table: Table,
}

/// Where a node is reached.
pub struct Addresses {
    pub client: String,
    pub peer: Option<String>,
}

/// The open connections. A key carries a generation, so late mail cannot reach a reused slot.
pub struct Table {
    keys: Slab<()>,
    total: AtomicUsize,
    by_executor: Vec<AtomicUsize>,
}

impl Table {
    pub fn new(executors: usize) -> Self {
        Self {
            keys: Slab::new(),
            total: AtomicUsize::new(0),
            by_executor: (0..executors).map(|_| AtomicUsize::new(0)).collect(),
        }
    }

    fn open(&self, core: u16, limit: usize) -> Option<ConnectionId> {
        self.total
            .fetch_update(Relaxed, Relaxed, |total| (total < limit).then_some(total + 1))
            .ok()?;
        self.by_executor[usize::from(core)].fetch_add(1, Relaxed);
        Some(ConnectionId {
            core,
            key: self.keys.insert(()).expect("the slab outsizes max_connections"),
        })
    }

    fn close(&self, id: ConnectionId) {
        self.keys.remove(id.key);
        self.by_executor[usize::from(id.core)].fetch_sub(1, Relaxed);
        self.total.fetch_sub(1, Relaxed);
    }

    /// Whether an executor has more than its share.
    fn is_ahead(&self, core: u16) -> bool {
        let own = self.by_executor[usize::from(core)].load(Relaxed);
        self.by_executor.iter().any(|other| other.load(Relaxed) + own / 8 < own)
    }
}

impl Server {
    pub fn facts(&self, health: Health) -> NodeFacts {
        let connections = self.table.total.load(Relaxed) as u64;
        NodeFacts {
            node_id: self.node_id,
            uptime_s: self.started.elapsed().as_secs(),
            connections,
            health,
        }
    }
}

/// One executor's connections.
struct Frontend {
    core: Core,
    server: Arc<Server>,
    desk: RefCell<Desk>,
    /// Every connection reads into this, so an idle one holds no buffer.
    scratch: RefCell<Vec<u8>>,
    mailboxes: RefCell<FnvHashMap<usize, Rc<Mailbox>>>,
    alarms: Alarms,
    listings: Rounds<listings::Request>,
    refusing: Cell<usize>,
    stopping: Cell<bool>,
}

/// Serves clients until the node stops, and then until their requests are answered.
pub async fn serve(server: Arc<Server>, core: Core) {
    if core.index() >= core.shard_executors() {
        return core.stopping().await;
    }
    let frontend = Rc::new(Frontend {
        desk: RefCell::new(Desk::new(server.clone(), core.shard_executors())),
        scratch: RefCell::new(vec![0; session::READ_BYTES + (4 << 10)]),
        core: core.clone(),
        server: server.clone(),
        mailboxes: RefCell::default(),
        alarms: Alarms::default(),
        listings: Rounds::new(),
        refusing: Cell::new(0),
        stopping: Cell::new(false),
    });
    frontend.desk.borrow_mut().health = core.health();
    let listener = frontend.clone();
    core.on_event(move |event| listener.on_event(event));
    frontend.listings.start(&core, |queue| frontend.clone().serve_listings(queue));
    let ringer = frontend.clone();
    glommio::spawn_local(async move { ringer.alarms.ring(|| ringer.core.uptime_ms()).await })
        .detach();
    glommio::spawn_local(frontend.clone().accept(server.client_listener.clone(), false)).detach();
    if let Some(listener) = &server.ws_listener {
        glommio::spawn_local(frontend.clone().accept(listener.clone(), true)).detach();
    }

    core.stopping().await;
    frontend.stopping.set(true);
    frontend.wake_all();
    let started = Instant::now();
    while !frontend.mailboxes.borrow().is_empty() && started.elapsed() < DRAIN {
        sleep(Duration::from_millis(2)).await;
    }
}

impl Frontend {
    fn with_desk<T>(&self, work: impl FnOnce(&mut Desk) -> T) -> T {
        let desk = &mut *self.desk.borrow_mut();
        desk.now_ms = self.core.uptime_ms();
        let result = work(desk);
        for post in desk.posts.drain(..) {
            match post {
                Post::Shard(shard, mail) => self.core.send(shard, mail),
                Post::Admin(ToController::Ask(id, request)) if self.core.is_bootstrapping() => {
                    let refusal = match request {
                        AdminRequest::Resolve(_) => Refusal::ReadOnly,
                        _ => Refusal::MetadataReadOnly,
                    };
                    self.deliver(id, ToConnection::Answer(Err(refusal)));
                }
                Post::Admin(mail) => self.core.tell(mail),
                Post::Listing(filter, request) => self.list(filter, request),
            }
        }
        result
    }

    fn on_event(&self, event: Event) {
        let desk = &mut *self.desk.borrow_mut();
        match event {
            Event::Mail(id, mail) => {
                connection::learn_route(&mail, desk);
                self.deliver(id, mail);
            }
            Event::TopicDeleted(topic) => desk.forget(topic),
            Event::Health(health) => {
                if desk.set_health(health) {
                    self.wake_all();
                }
            }
        }
    }

    fn deliver(&self, id: ConnectionId, mail: ToConnection) {
        if let Some(mailbox) = self.mailboxes.borrow().get(&id.key) {
            mailbox.push(mail);
        }
    }

    fn wake_all(&self) {
        self.mailboxes.borrow().values().for_each(|mailbox| mailbox.wake());
    }

    async fn accept(self: Rc<Self>, listener: Arc<TcpListener>, websocket: bool) {
        let acceptor = Acceptor::new(&listener);
        loop {
            let socket = acceptor.accept().await;
            if self.stopping.get() {
                continue;
            }
            match self.server.table.open(self.core.index(), self.server.max_connections) {
                Some(id) => {
                    _ = glommio::spawn_local(self.clone().welcome(id, socket, websocket)).detach()
                }
                None if self.refusing.get() < REFUSING_MAX => {
                    self.refusing.update(|count| count + 1);
                    glommio::spawn_local(self.clone().turn_away(socket, websocket)).detach();
                }
                None if websocket || self.server.tls.is_some() => {}
                None => _ = { socket }.write_all(&too_many()).await,
            }
            // All executors accept from one socket, and the kernel does not take turns among them.
            if self.server.table.is_ahead(self.core.index()) {
                sleep(Duration::from_millis(1)).await;
            }
        }
    }

    async fn welcome(self: Rc<Self>, id: ConnectionId, socket: TcpStream, websocket: bool) {
        let address =
            socket.peer_addr().map_or_else(|_| String::new(), |address| address.to_string());
        if let Some(transport) = self.handshake(socket, websocket).await {
            connection::serve(&self, id, address, transport).await;
        }
        self.server.table.close(id);
    }

    async fn turn_away(self: Rc<Self>, socket: TcpStream, websocket: bool) {
        if let Some(Transport { mut stream, .. }) = self.handshake(socket, websocket).await {
            _ = stream.write_all(&too_many()).await;
            connection::linger(stream, connection::LINGER).await;
        }
        self.refusing.update(|count| count - 1);
    }

    async fn handshake(&self, socket: TcpStream, websocket: bool) -> Option<Transport> {
        socket.set_nodelay(true).ok()?;
        let mut stream: Stream = Box::new(socket);
        let shake = async {
            if let Some(tls) = &self.server.tls {
                stream = tls
                    .accept(stream)
                    .await
                    .inspect_err(|error| tracing::debug!("TLS failed: {error}"))
                    .ok()?;
            }
            if websocket {
                Box::pin(websocket::accept(stream, &self.server.ws_origins)).await
            } else {
                Some(Transport { stream, withheld: Rc::default() })
            }
        };
        let timeout = async {
            sleep(HANDSHAKE).await;
            None
        };
        shake.or(timeout).await
    }
}

fn too_many() -> Vec<u8> {
    let (mut frame, message) =
        (Vec::new(), "max_connections is reached; close some connections, or raise it");
    desk::error(&mut frame, ErrorCode::QUOTA_EXCEEDED, Op::Err, message);
    frame
}

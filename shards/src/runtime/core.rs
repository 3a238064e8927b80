//! One executor's view of the node, and the routing of messages within and between executors.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use glommio::channels::shared_channel::{SharedReceiver, SharedSender};
use glommio::net::AcceptedTcpStream;
use glommio::{Latency, Shares, TaskQueueHandle};

use super::driver_task::{DriverTask, TaskHost};
use super::inbox::Inbox;
use super::peers::{LinkKind, Preamble};
use super::replica_slot::ReplicaSlot;
use super::shared::NodeShared;
use crate::catalog::{AdminAnswer, AdminRequest, CatalogSnapshot};
use crate::cluster::{Health, Map, Phase};
use crate::messages::driver::Driver;
use crate::messages::internal::{Envelope, LifecycleCommand};
use crate::messages::remote::{Reply, RpcClientMessage};
use crate::messages::{
    ControllerMessage, Event, ReplyTo, ShardMessage, ToConnection, ToController, ToShard,
};
use crate::model::{ConnectionId, GroupName, Now, ShardId};
use crate::replication::Background;
use crate::reports::{Filter, Report};
use crate::rpc::RpcClient;

/// Connection keys from this one up identify the reports that an executor itself waits for. No real
/// connection's key comes near.
const REPORT_KEYS: usize = usize::MAX - (1 << 32);

/// What crosses from one executor to another.
pub(super) enum Parcel {
    Event(Event),
    /// With its index, which whoever installs it last reports to the controller.
    Catalog(Arc<CatalogSnapshot>, Arc<u64>),
    Shard(ShardId, ShardMessage),
    Controller(ControllerMessage),
    RpcClient(RpcClientMessage),
    /// For the RPC server that serves the connection's executor.
    RpcServer(ReplyTo, Reply),
    LifecycleCommand(ShardId, LifecycleCommand),
    HangUp(u64),
    /// A peer has called.
    Peer(LinkKind, Preamble, AcceptedTcpStream),
    /// There may be new members to call, or links that are no longer needed.
    Members,
    Stopping,
    /// The sender's connections have all ended.
    Drained,
}

type ReportInbox = Inbox<Option<Arc<Report>>>;
pub(super) type RpcServerTask = DriverTask<(ReplyTo, Reply)>;

/// The channels between one executor and each other one.
pub(super) type Channels = Vec<Option<(SharedSender<Vec<Parcel>>, SharedReceiver<Vec<Parcel>>)>>;

/// A handle to the executor that the caller runs on.
#[derive(Clone)]
pub struct Core(pub(super) Rc<Inner>);

pub(super) struct Inner {
    pub index: u16,
    pub shared: Arc<NodeShared>,
    outlets: Vec<Rc<Inbox<Parcel>>>,
    pub replica_slots: RefCell<BTreeMap<ShardId, Rc<ReplicaSlot>>>,
    pub router: RefCell<RpcClient>,
    /// Runs the router for its links and its timer.
    pub rpc_client: DriverTask<RpcClientMessage>,
    pub rpc_servers: RefCell<BTreeMap<u16, Rc<RpcServerTask>>>,
    pub controller: DriverTask<ControllerMessage>,
    /// What is open here and has links, each with the peers that it calls.
    pub dialled: RefCell<BTreeMap<LinkKind, BTreeSet<u64>>>,
    /// What the executor's own main task acts on.
    pub control: Inbox<Parcel>,
    listener: RefCell<Box<dyn FnMut(Event)>>,
    health: Cell<Health>,
    map: RefCell<Arc<Map>>,
    catalog: RefCell<Option<Arc<CatalogSnapshot>>>,
    pub stopping: Inbox<()>,
    reports: RefCell<BTreeMap<usize, Rc<ReportInbox>>>,
    last_report: Cell<u32>,
    background: TaskQueueHandle,
}

impl Core {
    pub(super) fn new(index: u16, shared: Arc<NodeShared>, channels: Channels) -> Self {
        let background = glommio::executor().create_task_queue(
            Shares::Static(100),
            Latency::NotImportant,
            "background",
        );
        let router = RpcClient::new(
            shared.settings.node_id,
            (index, index == shared.admin),
            super::random::random(),
        );
        let core = Self(Rc::new(Inner {
            index,
            shared,
            outlets: channels.iter().map(|_| Rc::default()).collect(),
            replica_slots: RefCell::default(),
            router: router.into(),
            rpc_client: DriverTask::default(),
            rpc_servers: RefCell::default(),
            controller: DriverTask::default(),
            dialled: RefCell::default(),
            control: Inbox::default(),
            listener: RefCell::new(Box::new(drop)),
            health: Cell::new(Health::STARTING),
            map: RefCell::default(),
            catalog: RefCell::default(),
            stopping: Inbox::default(),
            reports: RefCell::default(),
            last_report: Cell::new(0),
            background,
        }));
        for (outlet, (sender, receiver)) in
            core.0.outlets.iter().zip(channels).filter_map(|(o, c)| Some((o.clone(), c?)))
        {
            // No sender waits for room: its messages stay in the outlet. That is bounded because
            // each connection limits what it has unanswered, and so two full channels cannot
            // deadlock.
            let send = async move {
                let sender = sender.connect().await;
                while sender.send(outlet.take().await).await.is_ok() {}
            };
            let here = core.clone();
            let receive = async move {
                let receiver = receiver.connect().await;
                while let Some(parcels) = receiver.recv().await {
                    parcels.into_iter().for_each(|parcel| here.open(parcel));
                }
            };
            glommio::spawn_local(send).detach();
            glommio::spawn_local(receive).detach();
        }
        core
    }

    /// This executor's number. Shard executors come first.
    pub fn index(&self) -> u16 {
        self.0.index
    }

    /// How many executors run shards and serve clients.
    pub fn shard_executors(&self) -> u16 {
        self.0.shared.settings.cores.len() as u16
    }

    /// How many shards the node has, or is likely to get.
    pub(super) fn shard_count(&self) -> u16 {
        let proposed = self.0.shared.settings.first_shards;
        self.0.shared.superblock().phase.identity().map_or(proposed, |identity| identity.shards)
    }

    /// Whether this executor is the admin core.
    pub fn is_admin(&self) -> bool {
        self.0.index == self.0.shared.admin
    }

    /// The node's health, as this executor last heard it.
    pub fn health(&self) -> Health {
        self.0.health.get()
    }

    /// The leaders, as this executor last heard them.
    pub fn map(&self) -> Arc<Map> {
        self.0.map.borrow().clone()
    }

    /// The catalog, as this executor last had it.
    pub fn catalog(&self) -> Option<Arc<CatalogSnapshot>> {
        self.0.catalog.borrow().clone()
    }

    /// Sends a connection's message to a shard's leader.
    pub fn send(&self, from: ConnectionId, shard: ShardId, message: ToShard) {
        self.route(Envelope::for_shard(from, shard, message));
    }

    /// Sends a connection's message to the catalog's leader.
    pub fn tell(&self, from: ConnectionId, message: ToController) {
        self.route(Envelope::for_controller(from, message));
    }

    /// Sets what receives this executor's events. It must not wait, nor set another.
    pub fn on_event(&self, listener: impl FnMut(Event) + 'static) {
        *self.0.listener.borrow_mut() = Box::new(listener);
    }

    /// Waits until the node is asked to stop. Only one task of an executor may wait.
    pub async fn stopping(&self) {
        self.0.stopping.take().await;
    }

    /// Gathers stats. A node that is not bootstrapped or recovered yet has none.
    pub async fn report(&self, filter: Filter) -> Arc<Report> {
        let mut report = None;
        if self.0.shared.controller_is_open() {
            let heard = self.ask(AdminRequest::Report(filter.clone())).await;
            report = self.ask(AdminRequest::Localize(filter, heard)).await;
        }
        report.unwrap_or_else(|| Arc::new(Report::empty(self.health())))
    }

    async fn ask(&self, request: AdminRequest) -> Option<Arc<Report>> {
        self.0.last_report.update(|last| (last + 1) % (1 << 31));
        let (key, inbox) =
            (REPORT_KEYS + self.0.last_report.get() as usize, Rc::new(Inbox::default()));
        self.0.reports.borrow_mut().insert(key, inbox.clone());
        let asker = ConnectionId::new(self.0.index, key);
        self.tell(asker, ToController::Ask(asker, request));
        inbox.take().await.pop().flatten()
    }

    /// The task queue that yields to the message path.
    pub fn background_queue(&self) -> TaskQueueHandle {
        self.0.background
    }

    pub(super) fn background(&self) -> Background {
        let queue = self.0.background;
        Background(Rc::new(move |task| {
            let running =
                glommio::spawn_local_into(task, queue).expect("the queue exists").detach();
            Box::pin(async { _ = running.await })
        }))
    }

    /// Whether the node has peers, or is waiting to.
    pub fn is_clustered(&self) -> bool {
        let shared = &self.0.shared;
        shared.settings.members.get().nodes.len() > 1
            || (shared.superblock().phase == Phase::Blank && !shared.settings.join().is_empty())
    }

    /// Whether it waits for its peers in order to bootstrap, and so has no catalog to ask.
    pub fn is_bootstrapping(&self) -> bool {
        !self.0.shared.controller_is_open() && self.is_clustered()
    }

    /// Milliseconds since the node started.
    pub fn uptime_ms(&self) -> u64 {
        self.0.shared.started.elapsed().as_millis() as u64
    }

    pub(super) fn now(&self) -> Now {
        let unix = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        Now {
            uptime_us: self.0.shared.started.elapsed().as_micros() as u64,
            unix_us: unix.as_micros() as u64,
        }
    }

    pub(super) fn executor_of(&self, subject: LinkKind) -> u16 {
        match subject {
            LinkKind::Group(GroupName::Catalog) => self.0.shared.admin,
            LinkKind::Group(GroupName::Shard(ShardId(number))) | LinkKind::Message(number) => {
                number % self.shard_executors()
            }
        }
    }

    fn post_for(&self, shard: ShardId, parcel: Parcel) {
        self.post(self.executor_of(LinkKind::Group(GroupName::Shard(shard))), parcel);
    }

    pub(super) fn route(&self, envelope: Envelope) {
        match envelope {
            Envelope::Core(core, event) => self.post(core, Parcel::Event(event)),
            Envelope::Cores(broadcast) => {
                self.broadcast(|| Parcel::Event(broadcast.clone().into()))
            }
            Envelope::Catalog(snapshot) => {
                let index = Arc::new(snapshot.index);
                self.broadcast(|| Parcel::Catalog(snapshot.clone(), index.clone()));
                self.report_if_last(index);
            }
            Envelope::RpcClient(core, message) => self.post(core, Parcel::RpcClient(message)),
            Envelope::Order(shard, term, message) => self.post(
                self.0.shared.admin,
                Parcel::RpcClient(RpcClientMessage::Order(shard, term, message)),
            ),
            Envelope::Reply(to, reply)
                if to.connection.node_id == self.0.shared.settings.node_id =>
            {
                self.post(to.connection.core, Parcel::RpcClient(RpcClientMessage::Reply(to, reply)))
            }
            Envelope::Reply(to, reply) => self.post(
                self.executor_of(LinkKind::Message(to.connection.core)),
                Parcel::RpcServer(to, reply),
            ),
            Envelope::HangUp(peer) => self.broadcast(|| Parcel::HangUp(peer)),
            Envelope::LifecycleCommand(shard, command) => {
                self.post_for(shard, Parcel::LifecycleCommand(shard, command))
            }
            Envelope::Shard(shard, message) => self.post_for(shard, Parcel::Shard(shard, message)),
            Envelope::Controller(message) => {
                self.post(self.0.shared.admin, Parcel::Controller(message))
            }
            Envelope::Members(members) => self.learn_members(&members),
            Envelope::Probe(correlation_id, node_id, address) => {
                self.start_probe(correlation_id, node_id, address)
            }
        }
    }

    fn report_if_last(&self, installed: Arc<u64>) {
        if let Some(index) = Arc::into_inner(installed) {
            self.route(Envelope::Controller(ControllerMessage::Installed(index)));
        }
    }

    pub(super) fn executors(&self) -> u16 {
        self.0.outlets.len() as u16
    }

    pub(super) fn broadcast(&self, parcel: impl Fn() -> Parcel) {
        (0..self.executors()).for_each(|executor| self.post(executor, parcel()));
    }

    pub(super) fn post(&self, executor: u16, parcel: Parcel) {
        if executor == self.0.index {
            self.open(parcel)
        } else {
            self.0.outlets[usize::from(executor)].push(parcel)
        }
    }

    /// Runs the router in the caller's task, so that a message between a connection and a leader on
    /// this node goes straight from the one to the other.
    fn pass_through_router(&self, message: RpcClientMessage) {
        // A request comes from within the listener, which must not be called until it returns.
        let is_reply = matches!(message, RpcClientMessage::Reply(..));
        let can_pass = |envelope: &Envelope| {
            is_reply || matches!(envelope, Envelope::Shard(..) | Envelope::Controller(_))
        };
        self.0.router.borrow_mut().accept(message);
        std::iter::from_fn(|| self.0.router.borrow_mut().poll_local(can_pass))
            .for_each(|envelope| self.route(envelope));
        if self.0.router.borrow().has_work() {
            self.0.rpc_client.inbox.wake();
        }
    }

    fn open(&self, parcel: Parcel) {
        match parcel {
            Parcel::Event(Event::Message(asker, ToConnection::Answer(answer)))
                if asker.key >= REPORT_KEYS
                    && let Some(inbox) = self.0.reports.borrow_mut().remove(&asker.key) =>
            {
                inbox.push(if let Ok(AdminAnswer::Report(report)) = answer {
                    Some(report)
                } else {
                    None
                });
            }
            Parcel::Event(event) => {
                match &event {
                    Event::Health(health) => self.0.health.set(*health),
                    Event::Map(map) => {
                        self.0.map.replace(map.clone());
                        // At once, so that what a connection sends next goes by the same map.
                        self.0
                            .router
                            .borrow_mut()
                            .handle(RpcClientMessage::Map(map.clone()), self.now());
                        self.0.rpc_client.inbox.wake();
                    }
                    _ => {}
                }
                self.0.listener.borrow_mut()(event);
            }
            Parcel::Catalog(snapshot, index) => {
                self.0.catalog.replace(Some(snapshot.clone()));
                self.0.listener.borrow_mut()(Event::Catalog(snapshot));
                self.report_if_last(index);
            }
            Parcel::Shard(shard, message) => self.replica_slot(shard).deliver(message),
            Parcel::LifecycleCommand(shard, command) => self.replica_slot(shard).order(command),
            Parcel::HangUp(peer) => {
                for rpc_server in self.0.rpc_servers.borrow().values() {
                    if let Some(link) = rpc_server.links.open.borrow().get(&peer) {
                        link.end();
                    }
                }
            }
            Parcel::RpcClient(message) => self.pass_through_router(message),
            Parcel::RpcServer(to, reply) => {
                self.rpc_server(to.connection.core).inbox.push((to, reply))
            }
            Parcel::Controller(message) => self.0.controller.inbox.push(message),
            control => self.0.control.push(control),
        }
    }
}

impl TaskHost for Core {
    fn start_turn(&self) -> Now {
        self.0.shared.watchdogs[usize::from(self.index())].feed();
        self.now()
    }

    fn deliver(&self, envelope: Envelope) {
        self.route(envelope);
    }
}

//! One executor's view of the node, and the routing of messages within and between executors.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use futures_channel::oneshot;
use glommio::channels::shared_channel::{SharedReceiver, SharedSender};
use glommio::net::AcceptedTcpStream;
use glommio::{Latency, Shares, TaskQueueHandle};

use super::error::NodeError;
use super::inbox::Inbox;
use super::inputs::{DriverInputs, ReplicaSlot};
use super::peers::{LinkKind, Links};
use super::random::random;
use super::shared::NodeShared;
use crate::catalog::{AdminAnswer, AdminRequest, CatalogSnapshot};
use crate::cluster::{Health, Map, Members, Phase};
use crate::memory::{Claim, Pool, Use};
use crate::messages::driver::Driver;
use crate::messages::internal::{Envelope, LifecycleCommand};
use crate::messages::remote::{Reply, RpcClientMessage};
use crate::messages::{
    ControllerMessage, Event, ReplyTo, ShardMessage, ToConnection, ToController, ToShard,
};
use crate::model::{ConnectionId, GroupName, RequestError, ShardId};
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
    Stopping,
    Control(ExecutorControl),
}

/// What an executor's main task acts on.
pub(super) enum ExecutorControl {
    /// A peer has called.
    Answer(LinkKind, AcceptedTcpStream),
    /// There may be new members to call, or links that are no longer needed.
    Dial,
    /// See [`Envelope::Probe`].
    Probe(u64, u64, String),
    /// This shard's slot is new, and needs a task for its commands.
    NewSlot(ShardId),
    /// The sender's connections have all ended.
    Drained,
}

type RpcServerInputs = DriverInputs<(ReplyTo, Reply)>;

/// The channels between one executor and each other one.
pub(super) type Channels = Vec<Option<(SharedSender<Vec<Parcel>>, SharedReceiver<Vec<Parcel>>)>>;

/// A handle to the executor that the caller runs on.
#[derive(Clone, derive_more::Deref)]
#[deref(forward)]
pub struct Core(Rc<CoreState>);

pub struct CoreState {
    index: u16,
    pub(super) shared: Arc<NodeShared>,
    outlets: Vec<Inbox<Parcel>>,
    replica_slots: RefCell<BTreeMap<ShardId, Rc<ReplicaSlot>>>,
    pub(super) router: RefCell<RpcClient>,
    /// For the task that runs the router's links and its timer.
    pub(super) rpc_client: DriverInputs<RpcClientMessage>,
    /// By the number of the peers' executors that each serves.
    pub(super) rpc_servers: RefCell<BTreeMap<u16, Rc<RpcServerInputs>>>,
    pub(super) controller: DriverInputs<ControllerMessage>,
    /// What is open here and has links, each with the peers that it calls.
    pub(super) dialled: RefCell<BTreeMap<LinkKind, BTreeSet<u64>>>,
    pub(super) control: Inbox<ExecutorControl>,
    listener: RefCell<Box<dyn FnMut(Event)>>,
    health: Cell<Health>,
    map: RefCell<Arc<Map>>,
    catalog: RefCell<Option<Arc<CatalogSnapshot>>>,
    stopping: Inbox<()>,
    reports: RefCell<BTreeMap<usize, oneshot::Sender<Result<AdminAnswer, RequestError>>>>,
    last_report: Cell<u32>,
    background: TaskQueueHandle,
    pub pool: Rc<Pool>,
    /// Its even part of what the catalog defines.
    definitions: RefCell<Claim>,
}

impl Core {
    pub(super) fn new(index: u16, shared: Arc<NodeShared>, channels: Channels) -> Self {
        let (shares, latency) = (Shares::Static(100), Latency::NotImportant);
        let (executor, executors) = ((index, index == shared.admin), channels.len() as u16);
        let router = RpcClient::new(shared.settings.node_id, executor, executors, random());
        let pool =
            Pool::new(shared.settings.policy.memory_max_bytes, shared.settings.cores.len() as u16);
        let core = Self(Rc::new(CoreState {
            index,
            router: router.into(),
            definitions: pool.claim(Use::Definitions).into(),
            pool,
            shared,
            outlets: channels.iter().map(|_| Inbox::default()).collect(),
            replica_slots: RefCell::default(),
            rpc_client: DriverInputs::default(),
            rpc_servers: RefCell::default(),
            controller: DriverInputs::default(),
            dialled: RefCell::default(),
            control: Inbox::default(),
            listener: RefCell::new(Box::new(drop)),
            health: Cell::new(Health::STARTING),
            map: RefCell::default(),
            catalog: RefCell::default(),
            stopping: Inbox::default(),
            reports: RefCell::default(),
            last_report: Cell::new(0),
            background: glommio::executor().create_task_queue(shares, latency, "background"),
        }));
        for (other, channel) in channels.into_iter().enumerate() {
            let Some((sender, receiver)) = channel else { continue };
            // No sender waits for room: its messages stay in the outlet. That is bounded because
            // each connection limits what it has unanswered, and so two full channels cannot
            // deadlock.
            core.spawn(async move |core| {
                let sender = sender.connect().await;
                while sender.send(core.outlets[other].take().await).await.is_ok() {}
            });
            core.spawn(async move |core| {
                let receiver = receiver.connect().await;
                while let Some(parcels) = receiver.recv().await {
                    parcels.into_iter().for_each(|parcel| core.open(parcel));
                }
            });
        }
        core
    }

    /// This executor's number. Shard executors come first.
    pub fn index(&self) -> u16 {
        self.index
    }

    /// How many executors run shards and serve clients.
    pub fn shard_executors(&self) -> u16 {
        self.shared.settings.cores.len() as u16
    }

    pub fn is_admin(&self) -> bool {
        self.index == self.shared.admin
    }

    /// The node's health, as this executor last heard it.
    pub fn health(&self) -> Health {
        self.health.get()
    }

    /// The leaders, as this executor last heard them.
    pub fn map(&self) -> Arc<Map> {
        self.map.borrow().clone()
    }

    /// The catalog, as this executor last had it.
    pub fn catalog(&self) -> Option<Arc<CatalogSnapshot>> {
        self.catalog.borrow().clone()
    }

    /// Sends a connection's message to a shard's leader.
    pub fn send(&self, from: ConnectionId, shard: ShardId, mut message: ToShard) {
        if let ToShard::Requests(requests) = &mut message
            && let Some(from) = { self.router.borrow_mut().shortcut(shard, requests) }
        {
            requests.connection = from.connection;
            let parcel = Parcel::Shard(shard, ShardMessage::Client(from, message));
            return self.post_for(LinkKind::shard(shard), parcel);
        }
        self.route(Envelope::for_shard(from, shard, message));
    }

    /// Sends a connection's message to the catalog's leader.
    pub fn tell(&self, from: ConnectionId, message: ToController) {
        self.route(Envelope::for_controller(from, message));
    }

    /// Sets what receives this executor's events. It must not wait, nor set another.
    pub fn on_event(&self, listener: impl FnMut(Event) + 'static) {
        *self.listener.borrow_mut() = Box::new(listener);
    }

    /// Waits until the node is asked to stop. Only one task of an executor may wait.
    pub async fn stopping(&self) {
        self.stopping.take().await;
    }

    /// Gathers stats. A node that is not bootstrapped or recovered yet has none.
    pub async fn report(&self, filter: Filter) -> Arc<Report> {
        let mut report = None;
        if self.shared.controller_is_open() {
            let heard = self.ask(AdminRequest::Report(filter.clone())).await;
            report = self.ask(AdminRequest::Localize(filter, heard)).await;
        }
        report.unwrap_or_else(|| Arc::new(Report { health: self.health(), ..Report::default() }))
    }

    async fn ask(&self, request: AdminRequest) -> Option<Arc<Report>> {
        self.last_report.update(|last| (last + 1) % (1 << 31));
        let asker = ConnectionId::new(self.index, REPORT_KEYS + self.last_report.get() as usize);
        let (sender, answer) = oneshot::channel();
        self.reports.borrow_mut().insert(asker.key, sender);
        self.tell(asker, ToController::Ask(asker, request));
        if let Ok(Ok(AdminAnswer::Report(report))) = answer.await { Some(report) } else { None }
    }

    /// The task queue that yields to the message path.
    pub fn background_queue(&self) -> TaskQueueHandle {
        self.background
    }

    /// Whether the node has peers, or is waiting to.
    pub fn is_clustered(&self) -> bool {
        let shared = &self.shared;
        shared.members().nodes.len() > 1
            || (shared.superblock().phase == Phase::Blank && !shared.settings.join().is_empty())
    }

    /// Whether it waits for its peers in order to bootstrap, and so has no catalog to ask.
    pub fn is_bootstrapping(&self) -> bool {
        !self.shared.controller_is_open() && self.is_clustered()
    }

    pub fn uptime_ms(&self) -> u64 {
        self.shared.started.elapsed().as_millis() as u64
    }

    /// Starts a task, which may run at once.
    pub(super) fn spawn(&self, work: impl AsyncFnOnce(&Core) + 'static) {
        let core = self.clone();
        glommio::spawn_local(async move { work(&core).await }).detach();
    }

    /// Starts a task whose failure stops the node.
    pub(super) fn supervise(
        &self,
        work: impl AsyncFnOnce(&Core) -> Result<(), NodeError> + 'static,
    ) {
        self.spawn(async |core| work(core).await.unwrap_or_else(|error| core.shared.fail(error)));
    }

    pub(super) fn replica_slot(&self, shard: ShardId) -> Rc<ReplicaSlot> {
        let new = || {
            self.control.push(ExecutorControl::NewSlot(shard));
            Rc::default()
        };
        self.replica_slots.borrow_mut().entry(shard).or_insert_with(new).clone()
    }

    /// The links of a kind. For RPC they are the client's; a Raft group uses the same ones whichever
    /// end called.
    pub(super) fn links(&self, kind: LinkKind) -> Rc<Links> {
        match kind {
            LinkKind::Group(GroupName::Catalog) => self.controller.links.clone(),
            LinkKind::Group(GroupName::Shard(id)) => self.replica_slot(id).inputs.links.clone(),
            LinkKind::Rpc(_) => self.rpc_client.links.clone(),
        }
    }

    pub(super) fn route(&self, envelope: Envelope) {
        match envelope {
            Envelope::Core(core, event) => self.post(core, Parcel::Event(event)),
            Envelope::Health(health) => self.broadcast(|| Parcel::Event(Event::Health(health))),
            Envelope::Map(map) => self.broadcast(|| Parcel::Event(Event::Map(map.clone()))),
            Envelope::Catalog(snapshot) => {
                let index = Arc::new(snapshot.index);
                self.broadcast(|| Parcel::Catalog(snapshot.clone(), index.clone()));
                self.report_if_last(index);
            }
            Envelope::RpcClient(core, message) => self.post(core, Parcel::RpcClient(message)),
            Envelope::Order(shard, term, message) => {
                let order = RpcClientMessage::Order(shard, term, message);
                self.post(self.shared.admin, Parcel::RpcClient(order))
            }
            Envelope::Reply(to, Reply::Client(answers @ ToConnection::Answers { .. }))
                if (to.connection.node_id, to.connection.core)
                    == (self.shared.settings.node_id, self.index)
                    && let Some(to) = { self.router.borrow_mut().shortcut_back(to, &answers) } =>
            {
                self.listener.borrow_mut()(Event::Message(to, answers))
            }
            Envelope::Reply(to, reply) if to.connection.node_id == self.shared.settings.node_id => {
                self.post(to.connection.core, Parcel::RpcClient(RpcClientMessage::Reply(to, reply)))
            }
            Envelope::Reply(to, reply) => {
                self.post_for(LinkKind::Rpc(to.connection.core), Parcel::RpcServer(to, reply))
            }
            Envelope::HangUp(peer) => self.broadcast(|| Parcel::HangUp(peer)),
            Envelope::LifecycleCommand(shard, command) => {
                self.post_for(LinkKind::shard(shard), Parcel::LifecycleCommand(shard, command))
            }
            Envelope::Shard(shard, message) => {
                self.post_for(LinkKind::shard(shard), Parcel::Shard(shard, message))
            }
            Envelope::Controller(message) => self.tell_controller(message),
            Envelope::Members(members) => self.learn_members(&members),
            Envelope::Probe(correlation_id, node_id, address) => {
                self.control.push(ExecutorControl::Probe(correlation_id, node_id, address))
            }
        }
    }

    /// Adopts a member list from the catalog or from a peer, if it is newer than the superblock's.
    pub(super) fn learn_members(&self, members: &Members) {
        if let Some(members) = self.shared.record_members(members, self.health()) {
            self.broadcast(|| Parcel::Control(ExecutorControl::Dial));
            self.tell_controller(ControllerMessage::Members(members.into()));
        }
    }

    pub(super) fn tell_controller(&self, message: ControllerMessage) {
        self.post(self.shared.admin, Parcel::Controller(message));
    }

    fn report_if_last(&self, installed: Arc<u64>) {
        if let Some(index) = Arc::into_inner(installed) {
            self.tell_controller(ControllerMessage::Installed(index));
        }
    }

    pub(super) fn broadcast(&self, parcel: impl Fn() -> Parcel) {
        (0..self.outlets.len() as u16).for_each(|executor| self.post(executor, parcel()));
    }

    /// Posts to the executor whose driver has the links of this kind.
    pub(super) fn post_for(&self, kind: LinkKind, parcel: Parcel) {
        let executor = match kind {
            LinkKind::Group(GroupName::Catalog) => self.shared.admin,
            LinkKind::Group(GroupName::Shard(ShardId(number))) | LinkKind::Rpc(number) => {
                number % self.shard_executors()
            }
        };
        self.post(executor, parcel);
    }

    pub(super) fn post(&self, executor: u16, parcel: Parcel) {
        if executor == self.index {
            self.open(parcel)
        } else {
            self.outlets[usize::from(executor)].push(parcel)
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
        self.router.borrow_mut().accept(message);
        std::iter::from_fn(|| self.router.borrow_mut().poll_local(can_pass))
            .for_each(|envelope| self.route(envelope));
        if self.router.borrow().has_work() {
            self.rpc_client.inbox.wake();
        }
    }

    fn open(&self, parcel: Parcel) {
        match parcel {
            Parcel::Event(Event::Message(asker, ToConnection::Answer(answer)))
                if asker.key >= REPORT_KEYS
                    && let Some(waiting) = self.reports.borrow_mut().remove(&asker.key) =>
            {
                _ = waiting.send(answer)
            }
            Parcel::Event(event) => {
                if let Event::Health(health) = event {
                    self.health.set(health);
                } else if let Event::Map(map) = &event {
                    self.map.replace(map.clone());
                    // At once, so that what a connection sends next goes by the same map.
                    let message = RpcClientMessage::Map(map.clone());
                    self.router.borrow_mut().handle(message, self.shared.now());
                    self.rpc_client.inbox.wake();
                }
                self.listener.borrow_mut()(event);
            }
            Parcel::Catalog(snapshot, index) => {
                let bytes = snapshot.bytes.min(self.shared.settings.policy.definition_bytes());
                self.definitions.borrow_mut().set(bytes / u64::from(self.shard_executors()));
                self.catalog.replace(Some(snapshot.clone()));
                self.listener.borrow_mut()(Event::Catalog(snapshot));
                self.report_if_last(index);
            }
            Parcel::Shard(shard, message) => self.replica_slot(shard).deliver(message),
            Parcel::LifecycleCommand(shard, command) => self.replica_slot(shard).order(command),
            Parcel::HangUp(silent) => {
                for server in self.rpc_servers.borrow().values() {
                    server.links.end(|peer| peer == silent);
                }
            }
            Parcel::RpcClient(message) => self.pass_through_router(message),
            Parcel::RpcServer(to, reply) => {
                if let Some(server) = self.rpc_servers.borrow().get(&to.connection.core) {
                    server.inbox.push((to, reply));
                }
            }
            Parcel::Controller(message) => self.controller.inbox.push(message),
            Parcel::Stopping => self.stopping.push(()),
            Parcel::Control(control) => self.control.push(control),
        }
    }
}

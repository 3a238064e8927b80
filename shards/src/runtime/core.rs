//! One executor's view of the node, and the routing of mail within and between executors.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use glommio::channels::shared_channel::{SharedReceiver, SharedSender};
use glommio::net::AcceptedTcpStream;
use glommio::{Latency, Shares, TaskQueueHandle};

use super::driver_task::{DriverTask, Inbox};
use super::peers::{self, Preamble};
use super::{GroupName, Shared};
use crate::mail::internal::{Broadcast, ControllerMail, Envelope, ShardMail};
use crate::mail::{AdminAnswer, AdminRequest, Event, ToConnection, ToController, ToShard};
use crate::model::bootstrap::{Identity, Phase};
use crate::model::report::{Filter, Report};
use crate::model::{ConnectionId, Health, Now, ShardId};
use crate::replica::Background;

/// In a [`ConnectionId`]'s core, marks a report that the executor itself waits for.
const REPORT_ASKER: u16 = 1 << 15;

/// What crosses from one executor to another.
pub(super) enum Parcel {
    Event(Event),
    Shard(ShardId, ShardMail),
    Controller(ControllerMail),
    /// The node is bootstrapped: open the shards.
    Start(Identity),
    /// A peer has called about a group.
    Peer(GroupName, Preamble, AcceptedTcpStream),
    /// There may be new members to call.
    Members,
    Stopping,
    /// The sender's connections have all ended.
    Drained,
}

/// The channels between one executor and each other one.
pub(super) type Channels = Vec<Option<(SharedSender<Vec<Parcel>>, SharedReceiver<Vec<Parcel>>)>>;

/// A handle to the executor that the caller runs on.
#[derive(Clone)]
pub struct Core(pub(super) Rc<Inner>);

pub(super) struct Inner {
    pub index: u16,
    pub shared: Arc<Shared>,
    outlets: Vec<Rc<Inbox<Parcel>>>,
    shards: RefCell<BTreeMap<ShardId, Rc<DriverTask<ShardMail>>>>,
    pub controller: DriverTask<ControllerMail>,
    /// The Raft groups that are open here, each with the peers that it calls.
    pub dialled: RefCell<BTreeMap<GroupName, BTreeSet<u64>>>,
    /// What the executor's own main task acts on.
    pub control: Inbox<Parcel>,
    listener: RefCell<Box<dyn FnMut(Event)>>,
    health: Cell<Health>,
    pub stopping: Inbox<()>,
    reports: RefCell<BTreeMap<usize, Rc<Inbox<Arc<Report>>>>>,
    last_report: Cell<usize>,
    background: TaskQueueHandle,
}

impl Core {
    pub(super) fn new(index: u16, shared: Arc<Shared>, channels: Channels) -> Self {
        let background = glommio::executor().create_task_queue(
            Shares::Static(100),
            Latency::NotImportant,
            "background",
        );
        let core = Self(Rc::new(Inner {
            index,
            shared,
            outlets: channels.iter().map(|_| Rc::default()).collect(),
            shards: RefCell::default(),
            controller: DriverTask::default(),
            dialled: RefCell::default(),
            control: Inbox::default(),
            listener: RefCell::new(Box::new(drop)),
            health: Cell::new(Health::STARTING),
            stopping: Inbox::default(),
            reports: RefCell::default(),
            last_report: Cell::new(0),
            background,
        }));
        for (outlet, (sender, receiver)) in
            core.0.outlets.iter().zip(channels).filter_map(|(o, c)| Some((o.clone(), c?)))
        {
            // No sender waits for room: its mail stays in the outlet. That is bounded because each
            // connection limits what it has unanswered, and so two full channels cannot deadlock.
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
        let proposed = self.0.shared.settings.shards.unwrap_or(self.shard_executors());
        self.0.shared.stamp().phase.identity().map_or(proposed, |identity| identity.shards)
    }

    /// Whether this executor is the admin core.
    pub fn is_admin(&self) -> bool {
        self.0.index == self.0.shared.admin
    }

    /// The node's health, as this executor last heard it.
    pub fn health(&self) -> Health {
        self.0.health.get()
    }

    /// Sends mail to a shard.
    pub fn send(&self, shard: ShardId, mail: ToShard) {
        self.route(Envelope::Shard(shard, ShardMail::Client(mail)));
    }

    /// Sends mail to the admin core.
    pub fn tell(&self, mail: ToController) {
        self.route(Envelope::Controller(ControllerMail::Client(mail)));
    }

    /// Sets what receives this executor's events. It must not wait, nor set another.
    pub fn on_event(&self, listener: impl FnMut(Event) + 'static) {
        *self.0.listener.borrow_mut() = Box::new(listener);
    }

    /// Waits until the node is asked to stop. Only one task of an executor may wait.
    pub async fn stopping(&self) {
        self.0.stopping.take().await;
    }

    /// Gathers figures. A node that is not bootstrapped or recovered yet has none.
    pub async fn report(&self, filter: Filter) -> Arc<Report> {
        let (key, inbox) = (self.0.last_report.get() + 1, Rc::new(Inbox::default()));
        if self.0.shared.controller_is_open() {
            self.0.last_report.set(key);
            self.0.reports.borrow_mut().insert(key, inbox.clone());
            let asker = ConnectionId { core: self.0.index | REPORT_ASKER, key };
            self.tell(ToController::Ask(asker, AdminRequest::Report(filter)));
            if let Some(report) = inbox.take().await.pop() {
                return report;
            }
        }
        Arc::new(Report::empty(self.health()))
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
            || (shared.stamp().phase == Phase::Blank && !shared.settings.join().is_empty())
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

    pub(super) fn shard_task(&self, shard: ShardId) -> Rc<DriverTask<ShardMail>> {
        self.0.shards.borrow_mut().entry(shard).or_default().clone()
    }

    pub(super) fn executor_of(&self, group: GroupName) -> u16 {
        match group {
            GroupName::Catalog => self.0.shared.admin,
            GroupName::Shard(shard) => shard.0 % self.shard_executors(),
        }
    }

    pub(super) fn route(&self, envelope: Envelope) {
        match envelope {
            Envelope::Core(core, event) => self.post(core & !REPORT_ASKER, Parcel::Event(event)),
            Envelope::Cores(Broadcast::Health(health)) => {
                self.broadcast(|| Parcel::Event(Event::Health(health)))
            }
            Envelope::Cores(Broadcast::TopicDeleted(topic)) => {
                self.broadcast(|| Parcel::Event(Event::TopicDeleted(topic)))
            }
            Envelope::Cores(Broadcast::CatalogChanged) => {
                self.broadcast(|| Parcel::Event(Event::CatalogChanged))
            }
            Envelope::Shard(shard, mail) => {
                self.post(self.executor_of(GroupName::Shard(shard)), Parcel::Shard(shard, mail))
            }
            Envelope::Controller(mail) => self.post(self.0.shared.admin, Parcel::Controller(mail)),
            Envelope::Members(members) => self.learn_members(&members),
            Envelope::Probe(ticket, node_id, address) => {
                let core = self.clone();
                glommio::spawn_local(async move {
                    let found = peers::probe(&core, node_id, address).await;
                    core.route(Envelope::Controller(ControllerMail::Probed(ticket, found)));
                })
                .detach();
            }
            Envelope::Stamp(level) => {
                match self.0.shared.change_stamp(|own| own.level = own.level.max(level)) {
                    Ok(()) => {
                        tracing::info!(%level, "raised the stamp, so older releases are refused");
                        self.route(Envelope::Controller(ControllerMail::Stamped(level)));
                    }
                    Err(error) => self.0.shared.end(Err(error)),
                }
            }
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

    fn open(&self, parcel: Parcel) {
        match parcel {
            Parcel::Event(Event::Mail(
                asker,
                ToConnection::Answer(Ok(AdminAnswer::Report(report))),
            )) if asker.core & REPORT_ASKER != 0 => {
                self.0
                    .reports
                    .borrow_mut()
                    .remove(&asker.key)
                    .into_iter()
                    .zip([report])
                    .for_each(|(inbox, report)| inbox.push(report));
            }
            Parcel::Event(event) => {
                if let Event::Health(health) = event {
                    self.0.health.set(health);
                }
                self.0.listener.borrow_mut()(event);
            }
            Parcel::Shard(shard, mail) => self.shard_task(shard).inbox.push(mail),
            Parcel::Controller(mail) => self.0.controller.inbox.push(mail),
            control => self.0.control.push(control),
        }
    }
}

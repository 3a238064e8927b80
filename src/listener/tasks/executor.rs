//! Connects one executor's sessions to the shards: sends their messages, and routes what comes
//! back.

use std::cell::{Cell, RefCell, RefMut};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant, UNIX_EPOCH};

use mortarmq_shards::catalog::CatalogSnapshot;
use mortarmq_shards::messages::{Event, ToConnection, ToController};
use mortarmq_shards::model::{ConnectionId, RequestError};
use mortarmq_shards::runtime::{Core, sleep};
use tokio::sync::watch;

use super::alarms::Alarms;
use super::listings::Listings;
use super::mailbox::Mailboxes;
use crate::listener::session::context::Context;
use crate::listener::session::outbox::Outgoing;
use crate::listener::session::read_buffer::SCRATCH_BYTES;
use crate::listener::session::shared::Shared;

/// How long a stopping node waits for its clients to read their last replies.
const DRAIN: Duration = Duration::from_secs(5);

pub struct Executor {
    core: Core,
    context: Rc<RefCell<Context>>,
    mailboxes: Rc<Mailboxes>,
    alarms: Alarms,
    listings: Listings,
    scratch: RefCell<Vec<u8>>,
    stopping: Cell<bool>,
}

impl Executor {
    /// Subscribes to the core's events, and starts the tasks for alarms, listings and reloads.
    pub fn start(core: Core, shared: Arc<Shared>) -> Rc<Self> {
        let mut seed = [0; 32];
        #[expect(clippy::disallowed_methods, reason = "it gives the sessions their seed")]
        getrandom::fill(&mut seed).expect("Linux has random bytes");
        let mut context = Context::new(shared, core.health(), core.shard_executors(), seed);
        context.map = core.map();
        // A node that waits for its peers in order to bootstrap refuses requests. Any other holds
        // them until it has recovered.
        let mut empty = CatalogSnapshot::default();
        empty.usable_until_ms = if core.is_bootstrapping() { u64::MAX } else { 0 };
        context.catalog.install(core.catalog().map_or(empty, Arc::unwrap_or_clone), 0);
        let (context, mailboxes) = (Rc::new(RefCell::new(context)), Rc::default());
        let has_memory = {
            let context = context.clone();
            move || context.borrow().budget.has_room()
        };
        let executor = Rc::new(Self {
            listings: Listings::start(&core, &mailboxes, has_memory),
            core,
            context,
            mailboxes,
            alarms: Alarms::default(),
            scratch: RefCell::new(vec![0; SCRATCH_BYTES]),
            stopping: Cell::new(false),
        });
        let this = executor.clone();
        executor.core.on_event(move |event| this.handle_event(event));
        let this = executor.clone();
        glommio::spawn_local(async move { this.alarms.run(|| this.now_ms()).await }).detach();
        glommio::spawn_local(executor.clone().follow_reloads()).detach();
        executor
    }

    async fn follow_reloads(self: Rc<Self>) {
        let tokens = self.context.borrow().shared.tokens.as_ref().map(watch::Sender::subscribe);
        let Some(mut tokens) = tokens else { return };
        loop {
            self.context.borrow_mut().reloads += 1;
            self.mailboxes.wake_all();
            let Ok(()) = tokens.changed().await else { return };
        }
    }

    pub fn index(&self) -> u16 {
        self.core.index()
    }

    pub fn now_ms(&self) -> u64 {
        self.core.uptime_ms()
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.get()
    }

    pub fn mailboxes(&self) -> &Mailboxes {
        &self.mailboxes
    }

    pub fn alarms(&self) -> &Alarms {
        &self.alarms
    }

    /// The buffer that every connection reads into, so that an idle one needs none of its own.
    pub fn scratch(&self) -> RefMut<'_, Vec<u8>> {
        self.scratch.borrow_mut()
    }

    /// Runs one step of a session at the current time, and then sends the messages that it
    /// produced.
    #[expect(clippy::disallowed_methods, reason = "it gives the sessions the time")]
    pub fn with_context<T>(&self, from: ConnectionId, step: impl FnOnce(&mut Context) -> T) -> T {
        let context = &mut *self.context.borrow_mut();
        context.now_ms = self.now_ms();
        context.unix_ns = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let result = step(context);
        context.outbox.drain().for_each(|message| self.send(from, message));
        result
    }

    /// Tells the sessions that the node is stopping, and waits a while for them to end.
    pub async fn drain(&self) {
        self.stopping.set(true);
        self.mailboxes.wake_all();
        let started = Instant::now();
        while !self.mailboxes.is_empty() && started.elapsed() < DRAIN {
            sleep(Duration::from_millis(2)).await;
        }
    }

    /// A node that has not bootstrapped has no controller, so requests for it are refused here.
    fn send(&self, from: ConnectionId, message: Outgoing) {
        let (id, error) = match message {
            Outgoing::Shard(shard, message) => return self.core.send(from, shard, message),
            Outgoing::Controller(ToController::Ask(id, _)) if self.core.is_bootstrapping() => {
                (id, RequestError::MetadataReadOnly)
            }
            Outgoing::Controller(message) => return self.core.tell(from, message),
            Outgoing::Listing(_, request) if self.core.is_bootstrapping() => {
                (request.connection, RequestError::MetadataReadOnly)
            }
            Outgoing::Listing(filter, request) => {
                let id = request.connection;
                let Err(error) = self.listings.push(filter, request) else { return };
                (id, error)
            }
        };
        self.mailboxes.deliver(id, ToConnection::Answer(Err(error)));
    }

    fn handle_event(&self, event: Event) {
        let context = &mut *self.context.borrow_mut();
        if context.handle_event(
            event,
            || self.now_ms(),
            |id, message| self.mailboxes.deliver(id, message),
        ) {
            self.mailboxes.wake_all();
        }
    }
}

//! Connects one executor's sessions to the shards: sends their messages, and routes what comes
//! back.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant, UNIX_EPOCH};

use mortarmq_shards::catalog::{AdminAnswer, CatalogSnapshot};
use mortarmq_shards::messages::{Event, ToConnection, ToController};
use mortarmq_shards::model::{ConnectionId, RequestError};
use mortarmq_shards::runtime::{Core, sleep};
use tokio::sync::watch;

use super::alarms::Alarms;
use super::mailbox::Mailboxes;
use crate::listener::session::{Context, ListingRequest, Outbound, SCRATCH_BYTES, Shared};
use crate::observe::{ReportQueue, ReportQueues};

/// How long a stopping node waits for its clients to read their last replies.
const DRAIN: Duration = Duration::from_secs(5);
/// How many requests may wait for a report on one executor.
const LISTINGS_MAX: usize = 1024;
/// A longer listing is refused while the executor's memory budget is spent.
const SHORT_LISTING_BYTES: usize = 64 << 10;

pub struct Executor {
    pub(super) core: Core,
    context: RefCell<Context>,
    pub(super) mailboxes: Mailboxes,
    pub(super) alarms: Alarms,
    listings: ReportQueues<ListingRequest>,
    /// The buffer that every connection reads into, so that an idle one needs none of its own.
    pub(super) scratch: RefCell<Vec<u8>>,
    stopping: Cell<bool>,
}

impl Executor {
    /// Subscribes to the core's events, and starts the tasks for alarms, listings and reloads.
    pub fn start(core: Core, shared: Arc<Shared>) -> Rc<Self> {
        let mut seed = [0; 32];
        #[expect(clippy::disallowed_methods, reason = "it gives the sessions their seed")]
        getrandom::fill(&mut seed).expect("Linux has random bytes");
        let mut context = Context::new(shared, core.health(), &core.pool, seed);
        context.map = core.map();
        // A node that waits for its peers in order to bootstrap refuses requests. Any other holds
        // them until it has recovered.
        let mut empty = CatalogSnapshot::default();
        empty.usable_until_ms = if core.is_bootstrapping() { u64::MAX } else { 0 };
        context.catalog.install(core.catalog().map_or(empty, Arc::unwrap_or_clone), 0);
        let executor = Rc::new(Self {
            core,
            context: RefCell::new(context),
            mailboxes: Mailboxes::default(),
            listings: ReportQueues::new(),
            alarms: Alarms::default(),
            scratch: RefCell::new(vec![0; SCRATCH_BYTES]),
            stopping: Cell::new(false),
        });
        executor.listings.serve(&executor.core, |queue| executor.clone().write_listings(queue));
        let this = executor.clone();
        executor.core.on_event(move |event| this.handle_event(event));
        let this = executor.clone();
        glommio::spawn_local(async move { this.alarms.run(|| this.now_ms()).await }).detach();
        glommio::spawn_local(executor.clone().follow_reloads()).detach();
        executor
    }

    /// Writes the replies that list a report. They can be very long, so it takes one at a time.
    async fn write_listings(self: Rc<Self>, queue: Rc<ReportQueue<ListingRequest>>) {
        loop {
            let (requests, report) = queue.next(&self.core).await;
            for ListingRequest { connection, write } in requests {
                if !self.mailboxes.is_open(connection) {
                    continue;
                }
                let bytes = write(report.clone()).await;
                let fits = bytes <= SHORT_LISTING_BYTES || self.context.borrow().budget.has_room();
                let answer = if fits { Ok(AdminAnswer::Done) } else { Err(RequestError::Busy) };
                self.mailboxes.deliver(connection, ToConnection::Answer(answer));
                glommio::yield_if_needed().await;
            }
        }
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

    pub fn now_ms(&self) -> u64 {
        self.core.uptime_ms()
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.get()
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
    fn send(&self, from: ConnectionId, message: Outbound) {
        let error = match message {
            Outbound::Shard(shard, message) => return self.core.send(from, shard, message),
            Outbound::Controller(ToController::Ask(..)) | Outbound::Listing(..)
                if self.core.is_bootstrapping() =>
            {
                RequestError::MetadataReadOnly
            }
            Outbound::Controller(message) => return self.core.tell(from, message),
            Outbound::Listing(..) if self.listings.waiting() >= LISTINGS_MAX => RequestError::Busy,
            Outbound::Listing(filter, request) => return self.listings.push(filter, request),
        };
        self.mailboxes.deliver(from, ToConnection::Answer(Err(error)));
    }

    fn handle_event(&self, event: Event) {
        let deliver = |id, message| self.mailboxes.deliver(id, message);
        if self.context.borrow_mut().handle_event(event, || self.now_ms(), deliver) {
            self.mailboxes.wake_all();
        }
    }
}

//! What an executor does for its listeners, without sockets or timers: moves bytes, messages and
//! the time between one simulated node and its sessions.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use futures_lite::future::block_on;
use mortarmq_shards::catalog::{AdminAnswer, AdminRequest};
use mortarmq_shards::cluster::Health;
use mortarmq_shards::memory::Pool;
use mortarmq_shards::messages::{ToConnection, ToController};
use mortarmq_shards::model::ConnectionId;
use mortarmq_shards::runtime::MemberList;
use mortarmq_shards::sim::{Node, policy};
use tokio::sync::watch;

use crate::auth::{Tokens, digest};
use crate::listener::session::{Context, ListingRequest, Outbound, SCRATCH_BYTES, Session};
use crate::listener::{Shared, sample_shared};

/// The bytes that are on their way over a connection. An end closes by dropping it.
#[derive(Default)]
pub struct Wire {
    pub to_node: Vec<u8>,
    pub to_client: Vec<u8>,
}

thread_local! {
    static SCRATCH: RefCell<Vec<u8>> = RefCell::new(vec![0; SCRATCH_BYTES]);
}

pub struct Host {
    context: Context,
    connections: BTreeMap<usize, Accepted>,
    last_key: usize,
}

struct Accepted {
    session: Box<dyn Session>,
    id: ConnectionId,
    wire: Rc<RefCell<Wire>>,
    mailbox: Vec<ToConnection>,
    /// The session is left alone until then, so one that forgets a deadline hangs here too.
    due_ms: u64,
    listing: Option<ListingRequest>,
}

impl Host {
    pub fn new(node: &Node, tokens: Tokens) -> Self {
        let shared = Shared {
            node_id: node.id,
            addresses: MemberList::new(node.members(), Default::default()).into(),
            tokens: Some(watch::Sender::new(tokens)),
            policy: policy(),
            ..sample_shared()
        };
        let seed = digest(&node.incarnation.to_le_bytes());
        let context =
            Context::new(Arc::new(shared), Health::STARTING, &Pool::new(256 << 20, 1), seed);
        Self { context, connections: BTreeMap::new(), last_key: 0 }
    }

    pub fn accept<S: Session>(&mut self) -> Rc<RefCell<Wire>> {
        self.last_key += 1;
        let (id, wire) = (ConnectionId::new(0, self.last_key), Rc::<RefCell<Wire>>::default());
        let connection = Accepted {
            session: Box::new(S::new(id, String::new(), &self.context)),
            id,
            wire: wire.clone(),
            mailbox: Vec::new(),
            due_ms: 0,
            listing: None,
        };
        self.connections.insert(id.key, connection);
        wire
    }

    /// Runs each session that has something to do. If `resets`, some connections break.
    pub fn serve(&mut self, node: &mut Node, drains: bool, resets: bool, rng: &mut fastrand::Rng) {
        let Self { context, connections, .. } = self;
        (context.now_ms, context.unix_ns) = (node.now.ms(), node.now.unix_us * 1000);
        let mut wakes_all = false;
        for event in node.events.drain(..) {
            let deliver = |id: ConnectionId, message| {
                if let Some(connection) = connections.get_mut(&id.key) {
                    connection.deliver(message);
                }
            };
            wakes_all |= context.handle_event(event, || node.now.ms(), deliver);
        }
        let ended = connections.extract_if(.., |_, connection| {
            let is_reset = resets && rng.u32(..400) == 0;
            is_reset || !connection.poll(wakes_all || drains, drains, context, node, rng)
        });
        for (_, Accepted { mut session, id, .. }) in ended.collect::<Vec<_>>() {
            session.end(context);
            send(id, context, node);
        }
        if drains && connections.is_empty() {
            node.drained();
        }
    }
}

impl Accepted {
    fn deliver(&mut self, mut message: ToConnection) {
        if let ToConnection::Answer(answer) = &mut message
            && let Some(ListingRequest { write, .. }) = self.listing.take()
            && let Ok(AdminAnswer::Report(report)) = answer
        {
            block_on(write(report.clone()));
            *answer = Ok(AdminAnswer::Done);
        }
        self.mailbox.push(message);
    }

    /// Returns whether the connection stays open.
    fn poll(
        &mut self,
        is_woken: bool,
        mut drains: bool,
        context: &mut Context,
        node: &mut Node,
        rng: &mut fastrand::Rng,
    ) -> bool {
        let mut has_left = Rc::strong_count(&self.wire) == 1;
        let (session, wire) = (&mut self.session, &mut *self.wire.borrow_mut());
        let has_input = has_left || !wire.to_node.is_empty() || !self.mailbox.is_empty();
        if !is_woken && !has_input && context.now_ms < self.due_ms {
            return true;
        }
        let read_max_bytes = if rng.u8(..8) == 0 { rng.usize(100..1000) } else { usize::MAX };
        for message in self.mailbox.drain(..) {
            session.handle_message(message, context);
        }
        loop {
            session.advance(context);
            let limit = session.read_limit(context).min(read_max_bytes);
            if limit > 0 && (!wire.to_node.is_empty() || std::mem::take(&mut has_left)) {
                SCRATCH.with_borrow_mut(|scratch| {
                    let (kept, read) = (session.prefill(scratch), limit.min(wire.to_node.len()));
                    scratch[kept..kept + read]
                        .copy_from_slice(wire.to_node.drain(..read).as_slice());
                    session.handle_bytes(&scratch[..kept + read], kept, context);
                });
            } else if std::mem::take(&mut drains) {
                session.handle_stop(context);
            } else if session.unsent().is_empty() {
                break;
            } else {
                wire.to_client.extend(session.unsent());
                session.handle_sent(session.unsent().len(), context.now_ms);
            }
        }
        self.listing = send(self.id, context, node).or(self.listing.take());
        self.due_ms = session.due_ms(context.now_ms);
        !session.is_over(context.now_ms)
    }
}

/// Sends what a session has put in the outbox. Returns its listing, if that now waits for a report.
fn send(from: ConnectionId, context: &mut Context, node: &mut Node) -> Option<ListingRequest> {
    let mut listing = None;
    for message in context.outbox.drain() {
        match message {
            Outbound::Shard(shard, message) => node.send(from, shard, message),
            Outbound::Controller(message) => node.tell(from, message),
            Outbound::Listing(filter, request) => {
                let report = AdminRequest::Report(filter);
                node.tell(from, ToController::Ask(request.connection, report));
                listing = Some(request);
            }
        }
    }
    listing
}

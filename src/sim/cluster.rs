//! A simulated world with listeners on its nodes. A client is an async function, which is polled
//! once in each step of the simulated time.

use std::cell::{RefCell, RefMut};
use std::collections::BTreeMap;
use std::ops::RangeBounds;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

pub use futures_lite::future::yield_now as next_step;
use mortarmq_shards::model::Principal;
use mortarmq_shards::sim::workload::{
    AGED, CAPPED, COMPACTED, GROUPS, QUEUED, STREAMED, TIMED, TOPIC,
};
use mortarmq_shards::sim::{Node, World};

use super::host::{Host, Wire};
use crate::auth::{Token, Tokens};
use crate::listener::session::Session;

/// How long [`Cluster::run`] lets its client take.
const RUN_MAX_MS: u64 = 600_000;

/// Each token's secret is its name.
fn tokens() -> Tokens {
    let token = |name: &'static str, grants: [&[&str]; 4]| {
        let [publish, consume, admin, groups] =
            grants.map(|names| names.iter().map(ToString::to_string).collect());
        let principal = Principal { name: Some(name.to_owned()), publish, consume, admin, groups };
        (name, Token { principal: principal.into(), ..Token::default() })
    };
    let unread = &[AGED, CAPPED, "brief-", TIMED, COMPACTED];
    Tokens::of([
        token("operator", [&["*"]; 4]),
        token("producer", [&[TOPIC], &[], &[], &[]]),
        token("consumer", [&[], &[TOPIC], &[], &GROUPS]),
        token("tenant", [unread, &[], unread, &[]]),
        token("streamer", [&[STREAMED], &[STREAMED], &[STREAMED], &[]]),
        token("poller", [&[QUEUED], &[QUEUED], &[QUEUED], &[]]),
    ])
}

/// Lets a client do what it can in this step.
pub fn poll<T>(client: Pin<&mut (impl Future<Output = T> + ?Sized)>) -> Poll<T> {
    client.poll(&mut Context::from_waker(Waker::noop()))
}

pub struct Cluster {
    world: RefCell<World>,
    /// By the incarnation of their node, so that a crash ends its sessions.
    hosts: RefCell<BTreeMap<u64, Host>>,
    /// Whether clients reach only the nodes that pass a load balancer's probe.
    pub has_balancer: bool,
}

impl Cluster {
    pub fn new(world: World) -> Self {
        Self { world: world.into(), hosts: RefCell::default(), has_balancer: false }
    }

    /// A cluster that has no faults, once it is healthy.
    pub fn calm(nodes: usize) -> Self {
        let cluster = Self::new(World::calm(nodes, 0));
        cluster.run(cluster.until(World::is_healthy));
        cluster
    }

    /// Lets the time pass until one client has ended.
    pub fn run<T>(&self, client: impl Future<Output = T>) -> T {
        let mut client = pin!(client);
        while self.ms() < RUN_MAX_MS {
            self.world().step();
            if let Poll::Ready(result) = self.serve(|| poll(client.as_mut())) {
                return result;
            }
        }
        panic!("the client still waits: {}", self.world().describe())
    }

    /// Has the sessions answer, the `clients` act, and the sessions take their requests.
    pub fn serve<T>(&self, clients: impl FnOnce() -> T) -> T {
        self.serve_hosts(self.is_stormy());
        let result = clients();
        self.serve_hosts(false);
        result
    }

    fn serve_hosts(&self, resets: bool) {
        let (World { nodes, rng, ms, .. }, mut hosts) =
            (&mut *self.world(), self.hosts.borrow_mut());
        hosts.retain(|incarnation, _| nodes.iter().any(|node| node.incarnation == *incarnation));
        for node in nodes.iter_mut().filter(|node| node.is_awake(*ms)) {
            let host = hosts.entry(node.incarnation).or_insert_with(|| Host::new(node, tokens()));
            host.serve(node, node.is_draining(*ms), resets, rng);
        }
    }

    /// Connects to a node at random. One that is frozen accepts, but does not answer.
    pub fn dial<S: Session>(&self) -> Option<Rc<RefCell<Wire>>> {
        let World { nodes, rng, ms, .. } = &mut *self.world();
        let passes = |node: &&Node| node.health.is_writable && !node.health.is_stopping;
        let node = (rng.choice(nodes.iter()))
            .filter(|node| !node.is_draining(*ms) && (!self.has_balancer || passes(node)))?;
        Some(self.hosts.borrow_mut().get_mut(&node.incarnation)?.accept::<S>())
    }

    /// It must not be held while a client waits.
    pub fn world(&self) -> RefMut<'_, World> {
        self.world.borrow_mut()
    }

    pub async fn until(&self, holds: impl Fn(&World) -> bool) {
        while !holds(&self.world()) {
            next_step().await;
        }
    }

    /// Waits for this many steps on average. Returns whether the storm goes on.
    pub async fn pause(&self, steps: u64) -> bool {
        while !self.one_in(steps) {
            next_step().await;
        }
        self.is_stormy()
    }

    pub fn ms(&self) -> u64 {
        self.world().ms
    }

    pub fn is_stormy(&self) -> bool {
        self.world().is_stormy()
    }

    pub fn is_ruined(&self) -> bool {
        self.world().oracle.is_ruined
    }

    pub fn count(&self, what: &'static str) {
        self.world().count(what);
    }

    pub fn one_in(&self, odds: u64) -> bool {
        self.world().one_in(odds)
    }

    pub fn draw(&self, range: impl RangeBounds<u64>) -> u64 {
        self.world().rng.u64(range)
    }

    pub fn choose<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.draw(..choices.len() as u64) as usize]
    }
}

//! A calm cluster under steady load in every protocol, which an operator disturbs in each planned
//! way. No client may notice. Then each node crashes, and what must outlive that is checked.

mod members;
mod workers;

use std::cell::Cell;

use futures_lite::FutureExt;
use mortarmq_shards::sim::{EventCounts, World};
use serde_json::{Value, json};

use super::cluster::{Cluster, next_step, poll};
use super::native::NativeClient;
use super::operator::add_node;
use super::seeds::{ClientFuture, run_all};
use super::socket::Lost;

/// What the operator is doing, each worse than the one before.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Disturbance {
    /// Leaders and replicas move. No connection may close, and no partition may change hands.
    Moves,
    /// The clients connect, or a node stops, so members come and go.
    Stops,
    /// Calls may fail, and what was in flight may come again.
    Crashes,
}

struct Scene {
    cluster: Cluster,
    disturbance: Cell<Disturbance>,
    is_over: Cell<bool>,
}

impl Scene {
    /// Fails, unless `what` is to be expected of the disturbance `from` on.
    #[track_caller]
    fn allow(&self, from: Disturbance, what: impl std::fmt::Debug) {
        let (now, ms) = (self.disturbance.get(), self.cluster.ms());
        assert!(now >= from, "{what:?} at {ms} ms, amid {now:?}");
    }

    /// Tries until the load balancer has found a node.
    async fn connect<T>(&self, connect: impl AsyncFn() -> Result<T, Lost>) -> T {
        loop {
            match connect().await {
                Ok(client) => return client,
                Err(Lost) => next_step().await,
            }
        }
    }

    async fn sleep(&self, ms: u64) {
        let until_ms = self.cluster.ms() + ms;
        self.cluster.until(|world| world.ms >= until_ms).await;
    }

    async fn settle(&self) {
        self.sleep(300).await;
        self.cluster.until(World::is_healthy).await;
        self.sleep(self.cluster.draw(500..1000)).await;
    }

    async fn admin(&self, command: Value) {
        let connect = async || NativeClient::connect(&self.cluster, "operator").await;
        let answer = self.connect(connect).await.admin(command.clone()).await;
        assert!(matches!(answer, Ok(Ok(_))), "{command} got {answer:?}");
    }

    async fn restart_each(&self, disturbance: Disturbance) {
        self.disturbance.set(disturbance);
        let count = self.cluster.world().nodes.len();
        for at in 0..count {
            let ms = self.cluster.ms();
            let incarnation = self.cluster.world().nodes[at].incarnation;
            tracing::info!(ms, at, "{disturbance:?}");
            match disturbance {
                Disturbance::Crashes => self.cluster.world().crash(at),
                _ => self.cluster.world().nodes[at].begin_stop(ms),
            }
            self.cluster.until(|world| world.nodes[at].incarnation != incarnation).await;
            self.settle().await;
        }
    }

    async fn operate(&self) {
        let configure = |leaders, replicas| json!({ "command": "cluster configure", "leaders": leaders, "replicas": replicas });
        self.sleep(3000).await;
        self.disturbance.set(Disturbance::Moves);
        let transfer = json!({ "command": "leader transfer" });
        let mut moves = vec![configure("single", "all"), transfer.clone(), transfer];
        if self.cluster.one_in(2) {
            moves.push(configure("spread", "3"));
            moves.extend(self.cluster.one_in(2).then(|| add_node(4, None)));
        }
        for command in moves {
            tracing::info!(ms = self.cluster.ms(), "{command}");
            self.admin(command).await;
            self.settle().await;
        }
        self.restart_each(Disturbance::Stops).await;
        self.restart_each(Disturbance::Crashes).await;
        self.is_over.set(true);
    }
}

pub fn run(seed: u64) -> EventCounts {
    let mut cluster = Cluster::new(World::calm(3, seed));
    cluster.has_balancer = true;
    cluster.run(cluster.until(World::is_healthy));
    let scene = &Scene { cluster, disturbance: Disturbance::Stops.into(), is_over: false.into() };
    let (orders, jobs) = (&members::Orders::default(), &workers::Jobs::default());
    scene.cluster.run(async {
        members::set_up(scene).await;
        workers::set_up(scene).await;
    });
    let mut clients: Vec<ClientFuture<'_>> = vec![
        scene.operate().boxed_local(),
        members::produce(scene, orders).boxed_local(),
        members::stay_in_kafka_group(scene).boxed_local(),
    ];
    for group in members::GROUPS.repeat(2) {
        clients.push(members::consume(scene, group, orders).boxed_local());
    }
    for queue in workers::QUEUES {
        clients.push(workers::hold_and_send(scene, queue, jobs).boxed_local());
        clients.extend([(); 2].map(|()| workers::work(scene, queue, jobs).boxed_local()));
    }
    scene.cluster.run(async {
        while !clients.is_empty() {
            clients.retain_mut(|client| poll(client.as_mut()).is_pending());
            next_step().await;
        }
    });
    EventCounts::from([("orders", orders.sent.get()), ("jobs", jobs.sent.get())])
}

#[test]
fn no_client_notices_a_restart() {
    let total = run_all(0..20, run);
    assert!(total["orders"] > 1000 && total["jobs"] > 1000, "{total:?}");
}

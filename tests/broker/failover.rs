//! Leaders die and freeze under load, and the client's users do not notice.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Instant;

use mortarmq::client::{Client, ConsumerOptions, Message};
use nix::sys::signal::Signal;

use crate::rig::{Cluster, block_on, until};

/// With `--nocapture` it prints how long writes took to resume.
#[test]
fn nothing_acknowledged_is_lost_or_doubled() {
    let mut cluster = Cluster::start(&[]);
    cluster.ok("topics create t --partitions 4");
    let (servers, stored, done) =
        (cluster.servers.clone(), AtomicU64::new(0), AtomicBool::new(false));
    let clients = async {
        let client = Client::connect(&servers).await.unwrap();
        let (producer, mut consumer) = (
            client.producer("t").await.unwrap(),
            client.consumer("t", "g", ConsumerOptions::new()).await.unwrap(),
        );
        let produce = async {
            let (mut pending, mut receipts) = (VecDeque::new(), BTreeMap::new());
            for number in 0u64.. {
                if !done.load(Relaxed) {
                    pending.push_back((
                        number,
                        producer.send(Message::new(&number.to_le_bytes())).await.unwrap(),
                    ));
                }
                let Some((number, receipt)) = pending.pop_front_if(|_| number >= 20) else {
                    if pending.is_empty() { break } else { continue }
                };
                let receipt = receipt.await.unwrap();
                assert_eq!(receipts.insert((receipt.partition, receipt.sequence), number), None);
                stored.fetch_add(1, Relaxed);
            }
            receipts
        };
        let (mut produce, mut receipts, mut delivered) =
            (std::pin::pin!(produce), None, BTreeMap::new());
        while receipts.as_ref().is_none_or(|all: &BTreeMap<_, _>| delivered.len() < all.len()) {
            tokio::select! {
                all = &mut produce, if receipts.is_none() => receipts = Some(all),
                delivery = consumer.next() => {
                    let delivery = delivery.unwrap();
                    delivered.insert((delivery.partition(), delivery.sequence()), u64::from_le_bytes(delivery.value().try_into().unwrap()));
                    delivery.ack();
                }
            }
        }
        assert!(receipts == Some(delivered));
    };
    std::thread::scope(|scope| {
        let clients = scope.spawn(|| block_on(clients));
        for round in 0..20 {
            let (leader, kills) = (cluster.heal(), round % 2 == 0);
            if kills {
                cluster.nodes[leader].kill()
            } else {
                cluster.nodes[leader].signal(Signal::SIGSTOP)
            }
            let (started, before) = (Instant::now(), stored.load(Relaxed));
            until("writes resume", || stored.load(Relaxed) > before + 60 || clients.is_finished());
            println!(
                "{}: resumed after {} ms",
                if kills { "killed" } else { "frozen" },
                started.elapsed().as_millis()
            );
            if !kills {
                cluster.nodes[leader].signal(Signal::SIGCONT);
                until("the old leader follows", || {
                    cluster.nodes[leader].json("/healthz")["role"] == "follower"
                });
            }
        }
        done.store(true, Relaxed);
    });
    cluster.heal();
    until("every node counts the same", || {
        cluster.nodes.iter().all(|node| node.metrics().tally("t")[0] == stored.load(Relaxed))
    });
}

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::JoinHandle;
use std::time::Instant;

use mortarmq::client::{Client, ConsumerOptions, Message};

use super::{block_on, until};

/// A producer and a consumer of the topic `t`, which go on until they are told to finish.
pub struct Traffic {
    /// How many messages have a receipt, and whether to finish.
    shared: Arc<(AtomicU64, AtomicBool)>,
    clients: JoinHandle<()>,
}

impl Traffic {
    pub fn start(servers: &str) -> Self {
        let (shared, servers) = (Arc::<(AtomicU64, AtomicBool)>::default(), servers.to_owned());
        let for_thread = shared.clone();
        let traffic = Self {
            shared,
            clients: std::thread::spawn(move || {
                block_on(run(&servers, &for_thread.0, &for_thread.1))
            }),
        };
        traffic.goes_on();
        traffic
    }

    /// Waits for more receipts than can have been on their way.
    #[track_caller]
    pub fn goes_on(&self) {
        let before = self.shared.0.load(Relaxed);
        until("writes go on", || {
            self.shared.0.load(Relaxed) > before + 60 || self.clients.is_finished()
        });
        assert!(!self.clients.is_finished(), "a client has failed");
    }

    /// Checks that exactly what has a receipt was delivered, and returns how much that is.
    pub fn finish(self) -> u64 {
        self.goes_on();
        self.shared.1.store(true, Relaxed);
        self.clients.join().unwrap();
        self.shared.0.load(Relaxed)
    }
}

async fn run(servers: &str, stored: &AtomicU64, done: &AtomicBool) {
    let client = Client::connect(servers).await.unwrap();
    let (producer, mut consumer) = (
        client.producer("t").await.unwrap(),
        client.consumer("t", "g", ConsumerOptions::new()).await.unwrap(),
    );
    let produce = async {
        let (mut longest_ms, mut last) = (0, Instant::now());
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
            longest_ms =
                longest_ms.max(std::mem::replace(&mut last, Instant::now()).elapsed().as_millis());
        }
        println!("the longest wait for a receipt was {longest_ms} ms");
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
}

//! Catching up on a backlog that lies on disk, mixed over many partitions and two protocols.

use mortarmq::protocol::{Publish, Request};

use crate::rig::kafka::{self, Kafka};
use crate::rig::{Node, message};

const PARTITIONS: u16 = 32;
const ROUNDS: usize = 60;
/// In each partition and round. One comes from Kafka's side, and the others natively.
const MESSAGES: usize = 4;

fn value(partition: u16, number: usize) -> String {
    format!("{partition}:{number}:").repeat(700)
}

#[test]
fn every_reader_gets_each_partition_whole_and_in_order() {
    let mut node = Node::start(&[kafka::LISTEN, "memory_max_bytes=64 MiB", "cores=[0]"]);
    let (mut producer, mut wire) = (Kafka::connect(&node), node.wire());
    let topic = wire.declare("t", PARTITIONS);
    for first in (0..ROUNDS).map(|round| round * MESSAGES) {
        for partition in 0..PARTITIONS {
            let batch = kafka::batch(&[(None, Some(&value(partition, first)))], None);
            producer.send_produce("t", partition.into(), -1, &batch);
        }
        (0..PARTITIONS).for_each(|_| _ = producer.receive_produce().unwrap());
        let rest =
            (0..PARTITIONS).flat_map(|at| (1..MESSAGES).map(move |n| (at, value(at, first + n))));
        wire.all_ok(Vec::from_iter(rest).iter().map(|(partition, value)| {
            Request::Publish(Publish {
                partition: *partition,
                ..message(topic, 0, 0, value.as_bytes())
            })
        }));
    }
    node.restart();
    let written = |partition| (0..ROUNDS * MESSAGES).map(move |number| value(partition, number));

    let (mut consumer, mut fetched) = (Kafka::connect(&node), vec![Vec::new(); PARTITIONS.into()]);
    for _ in 0..ROUNDS * MESSAGES {
        let offsets = Vec::from_iter(fetched.iter().map(|values| values.len() as i64));
        for (values, more) in fetched.iter_mut().zip(consumer.fetch_all("t", &offsets)) {
            values.extend(more.messages.into_iter().filter_map(|message| message.value));
        }
    }
    assert!((0..).zip(fetched).all(|(partition, values)| written(partition).eq(values)));

    let mut wire = node.wire();
    wire.stream("g", topic);
    let delivered = wire.drain(usize::from(PARTITIONS) * ROUNDS * MESSAGES);
    for partition in 0..PARTITIONS {
        let own = delivered.iter().filter(|got| got.at.partition == partition);
        assert!(written(partition).map(String::into_bytes).eq(own.map(|got| got.value.clone())));
    }
}

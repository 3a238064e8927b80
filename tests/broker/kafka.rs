//! What Kafka's own clients never send, or cannot show. Those clients are in `tests/interop`.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use mortarmq_shards::content::kafka::{BatchWriter, Producer, Record};

use crate::rig::{Node, new_token, scratch, until};

const LISTEN: &str = "listen_kafka=127.0.0.1:0";
/// The topic `t`, and its partition 0.
const PARTITION: &[u8] = b"\0\0\0\x01\0\x01t\0\0\0\x01\0\0\0\0";

struct Client(TcpStream);

impl Client {
    fn open(node: &Node) -> Self {
        let socket = TcpStream::connect(node.address("kafka")).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        Self(socket)
    }

    fn send(&mut self, key: u8, version: u8, body: &[&[u8]]) {
        let request = [&[0, key, 0, version, 0, 0, 0, 0, 0, 0][..], &body.concat()].concat();
        self.0.write_all(&[&(request.len() as u32).to_be_bytes(), &request[..]].concat()).unwrap();
    }

    /// `None` once the broker has closed the connection.
    fn receive(&mut self) -> Option<Vec<u8>> {
        let mut length = [0; 4];
        (self.0.read(&mut length[..1]).unwrap() == 1).then_some(())?;
        self.0.read_exact(&mut length[1..]).unwrap();
        let mut response = vec![0; u32::from_be_bytes(length) as usize];
        self.0.read_exact(&mut response).unwrap();
        Some(response.split_off(4))
    }

    fn send_batch(&mut self, acks: u8, batch: &[u8]) {
        let length = (batch.len() as u32).to_be_bytes();
        self.send(0, 3, &[&[0xff, 0xff, 0, acks, 0, 0, 0, 0], PARTITION, &length, batch]);
    }

    /// The error code and the offset.
    fn receipt(&mut self) -> (u8, i64) {
        let response = self.receive().unwrap();
        (response[16], i64::from_be_bytes(response[17..25].try_into().unwrap()))
    }

    fn produce(&mut self, batch: &[u8]) -> (u8, i64) {
        self.send_batch(1, batch);
        self.receipt()
    }
}

fn batch(epoch: i16, sequence: i32, value: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut writer = BatchWriter::new(&mut bytes);
    (0..2).for_each(|_| writer.push(&Record { value: Some(value), ..Record::default() }));
    writer.finish(0, Some(Producer { id: 7, epoch, sequence }));
    bytes
}

fn start(settings: &[&str]) -> (Node, Client) {
    let node = Node::start(&[&[LISTEN], settings].concat());
    node.ok("topics create t --partitions 1");
    let client = Client::open(&node);
    (node, client)
}

#[test]
fn a_batch_is_stored_once_through_a_crash_and_a_bad_one_not_at_all() {
    let (mut node, mut client) = start(&[]);
    node.ok("pub t native");
    [0, 2, 0].into_iter().for_each(|sequence| client.send_batch(1, &batch(1, sequence, b"v")));
    assert_eq!([(); 3].map(|()| client.receipt()), [(0, 1), (0, 3), (0, 1)]);
    node.kill();
    node.restart();

    let (mut client, mut damaged) = (Client::open(&node), batch(1, 4, b"v"));
    damaged[70] ^= 1;
    assert_eq!(client.produce(&batch(1, 2, b"v")), (0, 3));
    assert_eq!(client.produce(&batch(1, 6, b"v")), (45, -1));
    assert_eq!(client.produce(&batch(0, 4, b"v")), (47, -1));
    assert_eq!(client.produce(&damaged), (2, -1));
    client.send_batch(0, &damaged);
    assert_eq!(client.receive(), None);
    assert_eq!(node.ok("sub t --group g --count 5"), "native\nv\nv\nv\nv\n");
    assert_eq!(node.metrics().tally("t"), [5, 5, 0, 0, 0]);
}

#[test]
fn a_batch_does_not_overtake_one_that_a_full_topic_refused() {
    let (node, mut client) = start(&[]);
    node.ok("topics configure t --max-bytes 1KiB --when-full refuse");
    node.ok(&format!("pub t {}", "x".repeat(2000)));
    assert_eq!(client.produce(&batch(0, 0, b"first")), (56, -1));
    node.ok("topics purge t --yes");
    assert_eq!(client.produce(&batch(0, 2, b"second")), (56, -1));
    assert_eq!(client.receive(), None);
    let mut client = Client::open(&node);
    assert_eq!(client.produce(&batch(0, 0, b"first")), (0, 1));
    assert_eq!(client.produce(&batch(0, 2, b"second")), (0, 3));

    // Nor one that came before its topic did.
    let node = Node::start(&[LISTEN]);
    let mut client = Client::open(&node);
    assert_eq!(client.produce(&batch(0, 0, b"first")), (3, -1));
    assert_eq!(client.receive(), None);
}

#[test]
fn a_kafka_group_takes_no_native_member_and_goes_once_it_is_unused() {
    let (node, mut client) = start(&["kafka_group_retention_ms=3000"]);
    client.produce(&batch(0, 0, b"v"));
    node.ok("groups create n --topic t");
    let mut commit = |group: &[u8]| {
        let offset = 1i64.to_be_bytes();
        client.send(8, 2, &[&[0, 1], group, &[0xff; 4], &[0; 10], PARTITION, &offset, &[0, 0]]);
        client.receive().unwrap()[16]
    };
    assert_eq!((commit(b"n"), commit(b"k")), (23, 0));
    node.cli("sub t --group k", b"").fails(4, "Kafka's or native");
    node.cli("groups pause k --topic t", b"").fails(4, "cannot be paused");
    until("it is gone", || node.json("/stats?topic=t")["groups"].as_array().unwrap().len() == 1);
}

#[test]
fn nothing_but_versions_and_sasl_is_served_before_a_login() {
    let dir = scratch();
    let tokens = dir.path().join("tokens.toml");
    new_token(&tokens, &["all", "--admin", ""]);
    let node = Node::start(&[LISTEN, &format!("tokens_file={}", tokens.display())]);
    let mut client = Client::open(&node);
    client.send(18, 0, &[]);
    assert_eq!(client.receive().unwrap()[..2], [0, 0]);
    client.send(3, 0, &[&[0; 4]]);
    assert_eq!(client.receive(), None);
    let mut client = Client::open(&node);
    client.0.write_all(&5000u32.to_be_bytes()).unwrap();
    assert_eq!(client.receive(), None);
}

#[test]
fn clients_that_never_read_a_large_batch_hold_up_no_small_one() {
    let (node, mut client) = start(&["memory_max_bytes=64MiB"]);
    let file = node.dir.path().join("large");
    std::fs::write(&file, vec![b'x'; 12 << 20]).unwrap();
    (0..2).for_each(|_| _ = node.ok(&format!("pub t --file {}", file.display())));
    node.ok("pub t small");
    let fetch = |client: &mut Client, offset: i64| {
        let (most, offset) = ((1u32 << 20).to_be_bytes(), offset.to_be_bytes());
        client.send(
            1,
            4,
            &[&[0xff; 4], &[0, 0, 0, 99, 0, 0, 0, 1], &most, &[0], PARTITION, &offset, &most],
        );
    };
    let mut stuck = [(); 24].map(|()| Client::open(&node));
    stuck.iter_mut().for_each(|client| fetch(client, 0));
    stuck.iter().for_each(|client| assert_eq!(client.0.peek(&mut [0]).unwrap(), 1));
    fetch(&mut client, 2);
    assert!(client.receive().unwrap().ends_with(b"small\0"));
    drop(stuck);
    // Nor does a native consumer stick at messages that are each larger than its cache.
    assert_eq!(node.ok("sub t --group g --count 3").len(), (24 << 20) + 8);
}

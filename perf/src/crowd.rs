//! Many clients that each wait for one answer before they ask again, as web workers do.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use anyhow::{Result, bail, ensure};
use mortarmq::protocol::{
    ANY_PARTITION, Declare, DeclareOptions, Frame, Publish, PublishOptions, Reply, Request,
    Response,
};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

use crate::Target;
use crate::link::{Link, PATIENCE};
use crate::measure::{Latencies, Measurement, Stopwatch};

/// One client's side of a protocol.
pub trait Client {
    /// It may ask nothing, and then waits for what the server pushes.
    fn ask(&mut self, output: &mut Vec<u8>);

    /// Takes what has come since it asked, and says whether that is the whole answer.
    fn is_answered(&mut self, input: &[u8]) -> Result<bool>;
}

struct Connection<C> {
    socket: TcpStream,
    client: C,
    input: Vec<u8>,
    asked_ns: u64,
}

impl<C: Client> Connection<C> {
    fn ask(&mut self, output: &mut Vec<u8>, now_ns: u64) -> Result<()> {
        output.clear();
        self.client.ask(output);
        self.input.clear();
        self.asked_ns = now_ns;
        Ok(self.socket.write_all(output)?)
    }
}

/// Counts the answers that come in so many seconds.
pub fn run<C: Client>(
    clients: Vec<(TcpStream, C)>,
    pids: &[u32],
    seconds: f64,
) -> Result<Measurement> {
    let (epoll, mut connections) = (Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?, Vec::new());
    for (number, (socket, client)) in (0..).zip(clients) {
        socket.set_nonblocking(true)?;
        epoll.add(&socket, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, number))?;
        connections.push(Connection { socket, client, input: Vec::new(), asked_ns: 0 });
    }
    let (mut output, mut scratch) = (Vec::new(), vec![0; 256 << 10]);
    let (mut events, mut latencies) = (vec![EpollEvent::empty(); 256], Latencies::default());
    let (watch, mut answers) = (Stopwatch::start(pids), 0);
    connections.iter_mut().try_for_each(|connection| connection.ask(&mut output, watch.ns()))?;
    while (watch.ns() as f64) < seconds * 1e9 {
        let ready = epoll.wait(&mut events, PATIENCE.as_millis() as u16)?;
        ensure!(ready > 0, "the server stopped answering");
        for event in &events[..ready] {
            let connection = &mut connections[event.data() as usize];
            match connection.socket.read(&mut scratch) {
                Ok(0) => bail!("the server closed a connection"),
                Err(error) if error.kind() == ErrorKind::WouldBlock => continue,
                read => connection.input.extend_from_slice(&scratch[..read?]),
            }
            if connection.client.is_answered(&connection.input)? {
                let now_ns = watch.ns();
                latencies.record(now_ns - connection.asked_ns, 1);
                answers += 1;
                connection.ask(&mut output, now_ns)?;
            }
        }
    }
    Ok(watch.stop(answers, 0, &latencies))
}

struct Publisher(Publish<'static>);

impl Client for Publisher {
    fn ask(&mut self, output: &mut Vec<u8>) {
        self.0.producer_seq += 1;
        self.0.encode(output);
    }

    fn is_answered(&mut self, input: &[u8]) -> Result<bool> {
        let Some(frame) = Frame::split(input, usize::MAX)? else { return Ok(false) };
        let response = Response::decode(frame.op, frame.payload)?;
        ensure!(matches!(response, Response::Ok(Reply::Published(_))), "{response:?}");
        Ok(true)
    }
}

/// Each connection is an idempotent producer of 100-byte messages.
pub fn publish(target: &Target, connections: usize, seconds: f64) -> Result<Measurement> {
    let topic_id = Link::open(target)?.declare(&target.topic, 4, DeclareOptions::NONE)?.topic_id;
    let client = |_| {
        let publish = Publish {
            topic_id,
            partition: ANY_PARTITION,
            producer_id: fastrand::u64(1..),
            producer_seq: 0,
            key: &[],
            value: &[b'x'; 100],
            options: PublishOptions::NONE,
        };
        Ok((Link::open(target)?.into_socket(), Publisher(publish)))
    };
    run((0..connections).map(client).collect::<Result<_>>()?, &target.pids, seconds)
}

/// Creates and deletes one topic in turn.
struct Creator {
    number: usize,
    asked: usize,
}

impl Client for Creator {
    fn ask(&mut self, output: &mut Vec<u8>) {
        self.asked += 1;
        let topic = format!("other-{}", self.number);
        let options = DeclareOptions::NONE.delete(self.asked.is_multiple_of(2));
        let declare = Declare { topic: topic.as_bytes(), partitions: 1, options };
        Request::Declare(declare).encode(output);
    }

    fn is_answered(&mut self, input: &[u8]) -> Result<bool> {
        let Some(frame) = Frame::split(input, usize::MAX)? else { return Ok(false) };
        let response = Response::decode(frame.op, frame.payload)?;
        ensure!(matches!(response, Response::Ok(_)), "{response:?}");
        Ok(true)
    }
}

/// Each connection creates and deletes a topic of its own, over and over.
pub fn churn(target: &Target, connections: usize, seconds: f64) -> Result<Measurement> {
    let client = |number| Ok((Link::open(target)?.into_socket(), Creator { number, asked: 0 }));
    run((0..connections).map(client).collect::<Result<_>>()?, &target.pids, seconds)
}

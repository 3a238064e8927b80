use std::collections::VecDeque;
use std::io::{BufReader, Read, Write};
use std::net::TcpStream;

use mortarmq::protocol::*;

use super::PATIENCE;

/// A MSG.
#[derive(Clone, Debug)]
pub struct Got {
    pub at: DeliveryRef,
    pub attempt: u16,
    pub producer_id: u64,
    pub producer_seq: u64,
    pub key: Vec<u8>,
    pub value: Vec<u8>,
    pub headers: HeadersBuf,
}

impl Got {
    pub fn header(&self, name: &str) -> String {
        String::from_utf8_lossy(self.headers.as_headers().get(name).unwrap_or_default()).into()
    }

    pub fn ack(&self, options: AckOptions) -> Request<'static> {
        Request::Ack(Ack { delivery: self.at, options })
    }

    pub fn nack(&self, reason: NackReason, options: NackOptions) -> Request<'static> {
        Request::Nack(Nack { delivery: self.at, reason, options })
    }
}

pub fn message(topic_id: u16, producer_id: u64, producer_seq: u64, value: &[u8]) -> Publish<'_> {
    Publish {
        topic_id,
        partition: ANY_PARTITION,
        producer_id,
        producer_seq,
        key: b"",
        value,
        options: PublishOptions::NONE,
    }
}

/// A blocking connection that does exactly what it is told.
pub struct Wire {
    pub socket: TcpStream,
    input: BufReader<TcpStream>,
    pub messages: VecDeque<Got>,
    pub notices: VecDeque<Notice>,
    /// The text of the last ERR.
    pub error: String,
}

/// An ERR is its code.
pub type Answer = Result<Reply<'static>, u16>;

impl Wire {
    pub fn open(address: &str) -> Self {
        let socket = TcpStream::connect(address).unwrap();
        socket.set_nodelay(true).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let input = BufReader::new(socket.try_clone().unwrap());
        Self {
            socket,
            input,
            messages: VecDeque::new(),
            notices: VecDeque::new(),
            error: String::new(),
        }
    }

    pub fn hello(token: &[u8]) -> Request<'_> {
        Request::Connect(Connect {
            version: 1,
            token,
            options: ConnectOptions::NONE.extended(true),
        })
    }

    pub fn connect(address: &str, token: &[u8]) -> Self {
        let mut wire = Self::open(address);
        wire.call(Self::hello(token)).unwrap();
        wire
    }

    pub fn send<'a>(&mut self, requests: impl IntoIterator<Item = Request<'a>>) -> usize {
        let mut bytes = Vec::new();
        let count = requests.into_iter().map(|request| request.encode(&mut bytes)).count();
        _ = self.socket.write_all(&bytes);
        count
    }

    /// A whole frame, or `None` once the connection has ended.
    pub fn frame(&mut self) -> Option<Vec<u8>> {
        let mut frame = vec![0; 4];
        if let Err(error) = self.input.read_exact(&mut frame) {
            assert_ne!(error.kind(), std::io::ErrorKind::WouldBlock, "the broker is silent");
            return None;
        }
        frame.resize(4 + u32::from_be_bytes(frame[..].try_into().unwrap()) as usize, 0);
        self.input.read_exact(&mut frame[4..]).ok().map(|()| frame)
    }

    /// Takes one frame. The inner `None` is a push.
    fn pump(&mut self) -> Option<Option<Answer>> {
        let frame = self.frame()?;
        match Response::decode(Op::from_u8(frame[4]).unwrap(), &frame[5..]).unwrap() {
            Response::Msg(Msg {
                delivery,
                attempt,
                producer_id,
                producer_seq,
                key,
                value,
                options,
                ..
            }) => {
                let (key, value, headers) = (key.to_vec(), value.to_vec(), options.headers.into());
                self.messages.push_back(Got {
                    at: delivery,
                    attempt,
                    producer_id,
                    producer_seq,
                    key,
                    value,
                    headers,
                });
            }
            Response::Notice(notice) => self.notices.push_back(notice),
            Response::Err(refusal) => {
                self.error = refusal.message.to_owned();
                return Some(Some(Err(refusal.code.0)));
            }
            Response::Ok(reply) => {
                return Some(Some(Ok(match reply {
                    Reply::Declared(declared) => Reply::Declared(declared),
                    Reply::Published(published) => Reply::Published(published),
                    Reply::Subscribed(subscribed) => Reply::Subscribed(subscribed),
                    Reply::Credit(window) => Reply::Credit(window),
                    other => Reply::Empty(other.request_op()),
                })));
            }
            other => panic!("{other:?}"),
        }
        Some(None)
    }

    pub fn try_answer(&mut self) -> Option<Answer> {
        loop {
            if let Some(answer) = self.pump()? {
                return Some(answer);
            }
        }
    }

    #[track_caller]
    pub fn call(&mut self, request: Request<'_>) -> Answer {
        self.calls([request]).remove(0)
    }

    /// Pipelines the requests.
    #[track_caller]
    pub fn calls<'a>(&mut self, requests: impl IntoIterator<Item = Request<'a>>) -> Vec<Answer> {
        (0..self.send(requests)).map(|_| self.try_answer().expect("the connection ended")).collect()
    }

    #[track_caller]
    pub fn all_ok<'a>(&mut self, requests: impl IntoIterator<Item = Request<'a>>) {
        assert_eq!(self.calls(requests).into_iter().find_map(Result::err), None, "{}", self.error);
    }

    pub fn declare_as(
        &mut self,
        topic: &str,
        partitions: u16,
        options: DeclareOptions,
    ) -> Result<Declared, u16> {
        let reply =
            self.call(Request::Declare(Declare { topic: topic.as_bytes(), partitions, options }))?;
        if let Reply::Declared(declared) = reply { Ok(declared) } else { panic!("{reply:?}") }
    }

    #[track_caller]
    pub fn declare(&mut self, topic: &str, partitions: u16) -> u16 {
        self.declare_as(topic, partitions, DeclareOptions::NONE).unwrap().topic_id
    }

    pub fn publish(&mut self, publish: Publish<'_>) -> Result<Published, u16> {
        let reply = self.call(Request::Publish(publish))?;
        if let Reply::Published(published) = reply { Ok(published) } else { panic!("{reply:?}") }
    }

    /// Publishes so many copies of a value, with no producer id.
    #[track_caller]
    pub fn fill(&mut self, topic_id: u16, count: usize, value: &[u8]) {
        for chunk in vec![Request::Publish(message(topic_id, 0, 0, value)); count].chunks(10_000) {
            self.all_ok(chunk.iter().copied());
        }
    }

    pub fn try_join(
        &mut self,
        group: &str,
        topic_id: u16,
        window: (u16, u32),
        stream: bool,
        start: Start,
    ) -> Result<Subscribed, u16> {
        let (group, options) = (group.as_bytes(), SubscribeOptions::NONE.stream(stream));
        let reply = self.call(Request::Subscribe(Subscribe {
            group,
            topic_id,
            start,
            credit_count: window.0,
            credit_bytes: window.1,
            options,
        }))?;
        if let Reply::Subscribed(member) = reply { Ok(member) } else { panic!("{reply:?}") }
    }

    #[track_caller]
    pub fn stream(&mut self, group: &str, topic_id: u16) -> Subscribed {
        self.try_join(group, topic_id, (0, 0), true, Start::Earliest).unwrap()
    }

    #[track_caller]
    pub fn puller(&mut self, group: &str, topic_id: u16, window: (u16, u32)) -> Subscribed {
        self.try_join(group, topic_id, window, false, Start::Earliest).unwrap()
    }

    pub fn pull(
        &mut self,
        member: Subscribed,
        max_msgs: u16,
        wait_ms: u16,
    ) -> Result<Vec<Got>, u16> {
        self.call(Request::Pull(Pull {
            member,
            ownership_epochs: &[],
            max_msgs,
            max_bytes: 0,
            wait_ms,
            min_bytes: 0,
        }))?;
        Ok(self.messages.drain(..).collect())
    }

    pub fn leave(&mut self, member: Subscribed) {
        self.all_ok([Request::Heartbeat(Heartbeat { member, state: MemberState::Leave })]);
    }

    #[track_caller]
    pub fn next(&mut self) -> Got {
        while self.messages.is_empty() {
            assert_eq!(self.pump(), Some(None), "{}", self.error);
        }
        self.messages.pop_front().unwrap()
    }

    #[track_caller]
    pub fn take(&mut self, count: usize) -> Vec<Got> {
        (0..count).map(|_| self.next()).collect()
    }

    #[track_caller]
    pub fn notice(&mut self) -> Notice {
        while self.notices.is_empty() {
            assert_eq!(self.pump(), Some(None));
        }
        self.notices.pop_front().unwrap()
    }

    #[track_caller]
    pub fn ack<'a>(&mut self, all: impl IntoIterator<Item = &'a Got>) {
        self.all_ok(all.into_iter().map(|got| got.ack(AckOptions::NONE)));
    }

    /// Acknowledges messages as they stream in, until it has so many.
    #[track_caller]
    pub fn drain(&mut self, count: usize) -> Vec<Got> {
        let mut all = Vec::new();
        while all.len() < count {
            let batch: Vec<_> = [self.next()].into_iter().chain(self.messages.drain(..)).collect();
            self.ack(&batch);
            all.extend(batch);
        }
        all
    }
}

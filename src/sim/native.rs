//! A simulated client's connection in the native protocol.

use mortarmq::protocol::{
    Connect, ConnectOptions, Declare, DeclareOptions, ErrorCode, Frame, Op, Published, Reply,
    Request, Response, VERSION,
};
use mortarmq_shards::sim::workload::PARTITIONS;
use serde_json::Value;

use super::cluster::Cluster;
use super::socket::{ClientEnd, Lost, length_prefixed};
use crate::listener::NativeSession;

/// The broker's answer, if one came. With `??`, a refusal gives the connection up too.
pub type Answer<T> = Result<Result<T, ErrorCode>, Lost>;

impl From<ErrorCode> for Lost {
    fn from(_: ErrorCode) -> Self {
        Self
    }
}

/// Whether a producer sends a publish again that was refused with this code.
pub fn is_retried(code: ErrorCode) -> bool {
    use ErrorCode as E;
    matches!(
        code,
        E::BACKPRESSURE | E::QUOTA_EXCEEDED | E::STORAGE_HIGH_WATERMARK | E::READ_ONLY_DEGRADED
    )
}

/// Fails for an error that ends the connection.
pub fn decode(frame: &[u8]) -> Result<Response<'_>, Lost> {
    let frame = Frame::split(frame, usize::MAX).unwrap().expect("it is whole");
    match Response::decode(frame.op, frame.payload).unwrap() {
        Response::Err(refusal) if refusal.request_op == Op::Err => Err(Lost),
        Response::Err(refusal) if refusal.code.closes() => panic!("{refusal:?}"),
        response => Ok(response),
    }
}

pub struct NativeClient<'a> {
    pub socket: ClientEnd<'a>,
}

impl<'a> NativeClient<'a> {
    pub async fn connect(cluster: &'a Cluster, token: &str) -> Result<Self, Lost> {
        let socket = ClientEnd::connect::<NativeSession>(cluster, length_prefixed)?;
        let mut client = Self { socket };
        let (token, options) = (token.as_bytes(), ConnectOptions::NONE.extended(true));
        client.send(Request::Connect(Connect { version: VERSION, token, options }));
        client.reply(|_| Some(())).await??;
        Ok(client)
    }

    /// Connects, and returns a topic's id. It creates the topic if the token may.
    pub async fn open(cluster: &'a Cluster, token: &str, topic: &str) -> Result<(Self, u16), Lost> {
        let mut client = Self::connect(cluster, token).await?;
        let (topic, options) = (topic.as_bytes(), DeclareOptions::NONE);
        client.send(Request::Declare(Declare { topic, partitions: PARTITIONS, options }));
        let declared = client.reply(|reply| match reply {
            Reply::Declared(declared) => Some(declared.topic_id),
            _ => None,
        });
        let topic_id = declared.await??;
        cluster.world().note_topics();
        Ok((client, topic_id))
    }

    pub fn send(&mut self, request: Request<'_>) {
        let mut frame = Vec::new();
        request.encode(&mut frame);
        self.socket.write(&frame, 0);
    }

    /// Waits for the answer to the oldest request. `read` gives `None` for one of another kind.
    pub async fn reply<T>(&mut self, read: impl Fn(Reply<'_>) -> Option<T>) -> Answer<T> {
        match decode(&self.socket.read().await?)? {
            Response::Ok(reply) if let Some(result) = read(reply) => Ok(Ok(result)),
            Response::Err(refusal) => Ok(Err(refusal.code)),
            other => panic!("{other:?} does not answer the request"),
        }
    }

    pub async fn receipt(&mut self) -> Answer<Published> {
        self.reply(|reply| if let Reply::Published(receipt) = reply { Some(receipt) } else { None })
            .await
    }

    pub async fn admin_bytes(&mut self, command: Value) -> Answer<Vec<u8>> {
        self.send(Request::Admin(command.to_string().as_bytes()));
        self.reply(
            |reply| if let Reply::Admin(bytes) = reply { Some(bytes.to_vec()) } else { None },
        )
        .await
    }

    pub async fn admin(&mut self, command: Value) -> Answer<Value> {
        Ok(self.admin_bytes(command).await?.map(|json| serde_json::from_slice(&json).unwrap()))
    }
}

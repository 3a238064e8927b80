//! What a protocol implements in order to be served, and the stream that it is served on.

use std::cell::Cell;
use std::io::IoSlice;
use std::rc::Rc;
use std::time::Duration;

use async_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use mortarmq_shards::messages::ToConnection;
use mortarmq_shards::model::ConnectionId;
use mortarmq_shards::runtime::BoxedStream;

use super::context::Context;

/// A client's byte stream, after any handshakes.
pub struct Transport {
    pub stream: BoxedStream,
    /// Only for a WebSocket.
    pub framing: Option<Rc<Framing>>,
}

/// What a WebSocket and its connection tell each other, besides bytes.
#[derive(Default)]
pub struct Framing {
    /// How many bytes the stream has received but holds back until their frame is complete.
    pub withheld: Cell<usize>,
    /// Whether the next flush should ping the client.
    pub wants_ping: Cell<bool>,
    /// Whether a ping or pong has come from the client.
    pub heard: Cell<bool>,
    /// The reason to give when the stream is closed, unless that is a normal end.
    pub close_code: Cell<Option<CloseCode>>,
}

/// One connection's protocol state. Bytes, messages and the time go in; bytes come out of
/// [`Session::unsent`], and messages go into the context's outbox. It has no socket and no clock.
pub trait Session: 'static {
    fn new(id: ConnectionId, address: String, context: &Context) -> Self
    where
        Self: Sized;

    /// What to send to a client that is refused because `max_connections` is reached.
    fn too_many_connections() -> Vec<u8>
    where
        Self: Sized;

    /// Takes a message from a shard or the controller.
    fn handle_message(&mut self, message: ToConnection, context: &mut Context);

    /// The node is stopping: answer what has been read, and then close. It is called at every turn
    /// from then on, once the socket has been read.
    fn handle_stop(&mut self, context: &mut Context);

    /// Does whatever has become possible or due. It is called after every other event.
    fn advance(&mut self, context: &mut Context);

    /// How many bytes may be read from the client now. 0 pauses reading.
    fn read_limit(&mut self, context: &mut Context) -> usize;

    /// Copies an unfinished frame to the start of `scratch`, and returns its length. The next read
    /// continues from there.
    fn prefill(&self, scratch: &mut [u8]) -> usize;

    /// Takes the `prefilled` bytes and what was read after them. No new bytes mean end of input.
    fn handle_bytes(&mut self, bytes: &[u8], prefilled: usize, context: &mut Context);

    /// Takes what a WebSocket has to tell after a read.
    fn handle_framing(&mut self, _: &Framing, _: &mut Context) {}

    /// The bytes that are waiting to be written to the client, or the first piece of them.
    fn unsent(&self) -> &[u8];

    /// The leading pieces of those bytes, if they lie in several.
    fn unsent_pieces(&self) -> Vec<IoSlice<'_>> {
        Vec::new()
    }

    /// The first `bytes` of either have been written.
    fn handle_sent(&mut self, bytes: usize, now_ms: u64);

    /// The latest time at which [`Session::advance`] must be called again.
    fn due_ms(&self, now_ms: u64) -> u64;

    /// Whether nothing more will be sent, so that the connection can close.
    fn is_over(&self, now_ms: u64) -> bool;

    /// Whether it is closing because of something that the client did.
    fn blames_client(&self) -> bool {
        false
    }

    /// Releases what the connection held, here and in the shards. Returns how long the socket
    /// should stay open for the client to read the last bytes.
    fn end(&mut self, context: &mut Context) -> Duration;
}

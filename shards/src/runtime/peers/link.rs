//! Carries one driver's packets to and from one peer.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_lite::io::{BufReader, split};
use futures_lite::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, FutureExt};

use crate::cluster::Hello;
use crate::messages::driver::Arrival;
use crate::model::{GroupName, ShardId};
use crate::replication::{BadFrame, MAX_FRAME_BYTES, Packet};
use crate::runtime::inbox::Inbox;
use crate::runtime::settings::BoxedStream;

/// Past either of these, packets for a slow peer are dropped, and Raft sends them again.
const QUEUED_MAX_BYTES: usize = 48 << 20;
const QUEUED_MAX: usize = 4096;
/// RPC messages cannot be dropped, so past this their link is closed, which fails every request in
/// flight on it.
const RPC_MAX_BYTES: usize = 256 << 20;
/// A smaller blob is copied, to share a write with its neighbours.
const COPY_BYTES: usize = 32 << 10;
/// How often to say that a long frame is still arriving.
const PROGRESS: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
pub enum LinkKind {
    Group(GroupName),
    /// The RPC messages of the caller's executor with this number.
    #[display("rpc-{_0}")]
    Rpc(u16),
}

impl LinkKind {
    pub fn shard(id: ShardId) -> Self {
        Self::Group(GroupName::Shard(id))
    }
}

/// A driver's links to its peers.
#[derive(Default)]
pub struct Links {
    /// Each with the peer that it is from.
    pub arrivals: Inbox<(u64, Arrival)>,
    open: RefCell<BTreeMap<u64, Rc<PeerLink>>>,
}

impl Links {
    pub fn has(&self, peer: u64) -> bool {
        self.open.borrow().contains_key(&peer)
    }

    /// Queues a packet, if there is a link that has room.
    pub fn send(&self, peer: u64, packet: Packet) -> bool {
        self.open.borrow().get(&peer).is_some_and(|link| link.send(packet))
    }

    pub fn end(&self, is_ended: impl Fn(u64) -> bool) {
        for (_, link) in self.open.borrow().iter().filter(|(peer, _)| is_ended(**peer)) {
            link.ended.push(());
        }
    }

    /// Makes `stream` the link to a peer, until it breaks, is replaced, or is no longer allowed.
    pub(super) async fn run(
        &self,
        kind: LinkKind,
        &Hello { from: peer, ref release, .. }: &Hello,
        stream: BoxedStream,
        is_allowed: impl Fn() -> bool,
    ) -> io::Result<()> {
        let is_rpc = matches!(kind, LinkKind::Rpc(_));
        let link = Rc::new(PeerLink { is_rpc, ..PeerLink::default() });
        self.end(|other| other == peer);
        self.open.borrow_mut().insert(peer, link.clone());
        self.arrivals.push((peer, Arrival::Linked(Some(release.clone()))));
        let (reader, writer) = split(stream);
        let ended = async {
            link.ended.take().await;
            Ok(())
        };
        // What a peer said before it was wiped must not be heard after what it says now.
        let is_heard = || link.ended.len() == 0 && is_allowed();
        let outcome = ended.or(link.write(writer)).or(self.read(peer, reader, is_heard)).await;
        self.open.borrow_mut().retain(|_, open| !Rc::ptr_eq(open, &link));
        self.arrivals.push((peer, Arrival::Lost));
        if !self.has(peer) {
            self.arrivals.push((peer, Arrival::Linked(None)));
        }
        outcome
    }

    async fn read(
        &self,
        peer: u64,
        stream: impl AsyncRead + Unpin,
        is_heard: impl Fn() -> bool,
    ) -> io::Result<()> {
        let (mut stream, mut has_warned) = (BufReader::with_capacity(16 << 10, stream), false);
        let damaged = || io::Error::new(io::ErrorKind::InvalidData, BadFrame::Damaged);
        loop {
            let mut length = [0; 4];
            stream.read_exact(&mut length).await?;
            let mut frame = match u32::from_le_bytes(length) as usize {
                length @ ..=MAX_FRAME_BYTES => vec![0; length],
                _ => return Err(damaged()),
            };
            let (mut filled, mut said) = (stream.read(&mut frame).await?, None);
            while filled < frame.len() {
                if said.get_or_insert_with(Instant::now).elapsed() >= PROGRESS {
                    self.arrivals.push((peer, Arrival::Part));
                    said = None;
                }
                match stream.read(&mut frame[filled..]).await? {
                    0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                    more => filled += more,
                }
            }
            if !is_heard() {
                return Ok(());
            }
            match Packet::decode(frame.into()) {
                Ok(packet) => self.arrivals.push((peer, Arrival::Packet(packet))),
                Err(BadFrame::Damaged) => return Err(damaged()),
                // Replicas allow for lost messages. To end the link would lose the known ones too.
                Err(BadFrame::Unknown) if std::mem::replace(&mut has_warned, true) => {}
                Err(unknown @ BadFrame::Unknown) => tracing::warn!(peer, "{unknown}"),
            }
            glommio::yield_if_needed().await;
        }
    }
}

#[derive(Default)]
struct PeerLink {
    is_rpc: bool,
    queue: Inbox<Packet>,
    queued_bytes: Cell<usize>,
    /// Whether a packet was dropped, and those before it are still on their way.
    overflowed: Cell<bool>,
    ended: Inbox<()>,
}

impl PeerLink {
    fn send(&self, packet: Packet) -> bool {
        let (queued_bytes, overflowed) = (self.queued_bytes.get(), self.overflowed.get());
        if self.is_rpc && (overflowed || queued_bytes >= RPC_MAX_BYTES) {
            self.overflowed.set(true);
            self.ended.push(());
            return false;
        }
        let is_full = queued_bytes >= QUEUED_MAX_BYTES || self.queue.len() >= QUEUED_MAX;
        // After a drop Raft starts again from what is confirmed, which would queue all of it twice.
        self.overflowed.set((is_full && !self.is_rpc) || (overflowed && queued_bytes > 0));
        if !self.overflowed.get() {
            self.queued_bytes.set(queued_bytes + packet.blob_bytes());
            self.queue.push(packet);
        }
        !self.overflowed.get()
    }

    async fn write(&self, mut stream: impl AsyncWrite + Unpin) -> io::Result<()> {
        let mut buffer = Vec::new();
        loop {
            for packet in self.queue.take().await {
                buffer.extend_from_slice(&packet.head());
                for blob in &packet.blobs {
                    if blob.len() < COPY_BYTES {
                        buffer.extend_from_slice(blob);
                    }
                    if blob.len() >= COPY_BYTES || buffer.len() >= 8 * COPY_BYTES {
                        stream.write_all(&buffer).await?;
                        buffer.clear();
                    }
                    if blob.len() >= COPY_BYTES {
                        stream.write_all(blob).await?;
                    }
                }
                self.queued_bytes.update(|bytes| bytes - packet.blob_bytes());
            }
            stream.write_all(&buffer).await?;
            stream.flush().await?;
            buffer.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::replication::PeerMessage;

    #[test]
    fn a_link_goes_on_after_a_message_that_it_does_not_know() {
        let unknown = [99, 0];
        let crc = crc32fast::hash(&unknown).to_le_bytes();
        let known = Packet::from(PeerMessage::Rejoin { nonce: 1 }).head();
        let frames = [&6_u32.to_le_bytes()[..], &crc, &unknown, &known].concat();
        let links = Links::default();
        let ended = glommio::LocalExecutor::default().run(links.read(2, &frames[..], || true));
        assert_eq!(
            (ended.unwrap_err().kind(), links.arrivals.len()),
            (io::ErrorKind::UnexpectedEof, 1)
        );
    }
}

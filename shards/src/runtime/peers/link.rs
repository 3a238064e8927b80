//! Carries one driver's packets to and from one peer.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_lite::io::{BufReader, split};
use futures_lite::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, FutureExt};

use crate::cluster::Release;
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

/// What comes from the links.
pub enum Arrival {
    Packet(u64, Packet),
    /// Part of a long packet.
    Part(u64),
    Lost(u64),
    Linked(u64, Option<Release>),
}

/// A driver's links to its peers.
#[derive(Default)]
pub struct Links {
    pub arrivals: Inbox<Arrival>,
    pub open: RefCell<BTreeMap<u64, Rc<PeerLink>>>,
}

#[derive(Default)]
pub struct PeerLink {
    is_rpc: bool,
    queue: Inbox<Packet>,
    queued_bytes: Cell<usize>,
    /// Whether a packet was dropped, and those before it are still on their way.
    overflowed: Cell<bool>,
    replaced: Inbox<()>,
}

impl PeerLink {
    /// Queues a packet, if there is room.
    pub fn send(&self, packet: Packet) -> bool {
        if self.is_rpc && (self.overflowed.get() || self.queued_bytes.get() >= RPC_MAX_BYTES) {
            self.overflowed.set(true);
            self.end();
            return false;
        }
        let is_full = !self.is_rpc
            && (self.queued_bytes.get() >= QUEUED_MAX_BYTES || self.queue.len() >= QUEUED_MAX);
        // After a drop Raft starts again from what is confirmed, which would queue all of it twice.
        self.overflowed.set(is_full || (self.overflowed.get() && self.queued_bytes.get() > 0));
        let has_room = !self.overflowed.get();
        if has_room {
            self.queued_bytes.update(|bytes| bytes + packet.blob_bytes());
            self.queue.push(packet);
        }
        has_room
    }

    pub fn end(&self) {
        self.replaced.push(());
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

async fn read(
    links: &Links,
    link: &PeerLink,
    peer: u64,
    stream: impl AsyncRead + Unpin,
    is_allowed: impl Fn() -> bool,
) -> io::Result<()> {
    let (mut stream, mut has_warned) = (BufReader::with_capacity(16 << 10, stream), false);
    loop {
        let mut length = [0; 4];
        stream.read_exact(&mut length).await?;
        let length =
            Some(u32::from_le_bytes(length) as usize).filter(|length| *length <= MAX_FRAME_BYTES);
        let invalid = |fault| io::Error::new(io::ErrorKind::InvalidData, fault);
        let mut frame = vec![0; length.ok_or_else(|| invalid(BadFrame::Damaged))?];
        let (mut filled, mut said) = (stream.read(&mut frame).await?, None);
        while filled < frame.len() {
            if said.get_or_insert_with(Instant::now).elapsed() >= PROGRESS {
                links.arrivals.push(Arrival::Part(peer));
                said = None;
            }
            match stream.read(&mut frame[filled..]).await? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                more => filled += more,
            }
        }
        // What a peer said before it was wiped must not be heard after what it says now.
        if link.replaced.len() > 0 || !is_allowed() {
            return Ok(());
        }
        match Packet::decode(frame.into()) {
            Ok(packet) => links.arrivals.push(Arrival::Packet(peer, packet)),
            Err(BadFrame::Damaged) => return Err(invalid(BadFrame::Damaged)),
            // Replicas allow for lost messages. To end the link would lose the known ones too.
            Err(BadFrame::Unknown) if std::mem::replace(&mut has_warned, true) => {}
            Err(unknown @ BadFrame::Unknown) => tracing::warn!(peer, "{unknown}"),
        }
        glommio::yield_if_needed().await;
    }
}

/// Makes `stream` the link to `peer`, until it breaks, is replaced, or is no longer allowed.
pub(super) async fn run(
    links: &Links,
    (peer, is_rpc): (u64, bool),
    release: Release,
    stream: BoxedStream,
    is_allowed: impl Fn() -> bool,
) -> io::Result<()> {
    let link = Rc::new(PeerLink { is_rpc, ..PeerLink::default() });
    if let Some(old) = links.open.borrow_mut().insert(peer, link.clone()) {
        old.end();
    }
    links.arrivals.push(Arrival::Linked(peer, Some(release)));
    let (reader, writer) = split(stream);
    let replaced = async {
        link.replaced.take().await;
        Ok(())
    };
    let ended =
        replaced.or(link.write(writer)).or(read(links, &link, peer, reader, is_allowed)).await;
    links.open.borrow_mut().retain(|_, open| !Rc::ptr_eq(open, &link));
    links.arrivals.push(Arrival::Lost(peer));
    if !links.open.borrow().contains_key(&peer) {
        links.arrivals.push(Arrival::Linked(peer, None));
    }
    ended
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
        let (links, link) = (Links::default(), PeerLink::default());
        let ended =
            glommio::LocalExecutor::default().run(read(&links, &link, 2, &frames[..], || true));
        assert_eq!(
            (ended.unwrap_err().kind(), links.arrivals.len()),
            (io::ErrorKind::UnexpectedEof, 1)
        );
    }
}

//! Makes and takes the connections between nodes. The lower node of a pair calls the higher.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_lite::{AsyncReadExt, AsyncWriteExt, FutureExt};
use glommio::net::{AcceptedTcpStream, TcpStream};
use glommio::timer::sleep;

use super::core::Parcel;
use super::handshake::{Handshake, Hello, Refused, parse_preamble, preamble};
use super::{Core, GroupName, link, sockets};
use crate::forming::Phase;
use crate::settings::{Cluster, Peer, Stream};

const HANDSHAKE: Duration = Duration::from_secs(3);
const REDIAL: Duration = Duration::from_millis(100);
/// The most calls that may wait to say what they want.
const CALLERS_MAX: usize = 2048;

fn cluster(core: &Core) -> &Cluster {
    core.0.shared.settings.cluster.as_ref().expect("only a cluster has peers")
}

fn handshake(core: &Core, group: Option<GroupName>, to: u64) -> Handshake<'_> {
    let settings = &core.0.shared.settings;
    let own = Hello {
        from: settings.node_id,
        to,
        voters: settings.voters(),
        phase: core.0.shared.phase(),
    };
    Handshake { secret: &cluster(core).secret, group, own }
}

async fn within<T>(
    limit: Duration,
    work: impl Future<Output = Result<T, Refused>>,
) -> Result<T, Refused> {
    let timeout = async {
        sleep(limit).await;
        Err(io::Error::from(io::ErrorKind::TimedOut).into())
    };
    work.or(timeout).await
}

/// Logs why a peer was refused, at most every ten seconds for each reason.
fn complain(address: &str, refused: &Refused) {
    thread_local!(static SAID: RefCell<HashMap<String, Instant>> = RefCell::default());
    let is_tls =
        matches!(refused, Refused::Io(error) if error.kind() == io::ErrorKind::InvalidData);
    if matches!(refused, Refused::Io(_) | Refused::Unformed) && !is_tls {
        return tracing::debug!(address, "no link to a peer: {refused}");
    }
    SAID.with_borrow_mut(|said| {
        said.retain(|_, when| when.elapsed() < Duration::from_secs(10));
        if said.len() < 64 && !said.contains_key(&refused.to_string()) {
            said.insert(refused.to_string(), Instant::now());
            tracing::warn!(address, "refused a peer: {refused}");
        }
    });
}

async fn resolve(address: &str) -> io::Result<Vec<SocketAddr>> {
    if let Ok(address) = address.parse() {
        return Ok(vec![address]);
    }
    // The executor's own blocking thread also renames segments, and must not wait for DNS.
    let (address, (sender, receiver)) = (address.to_owned(), futures_channel::oneshot::channel());
    std::thread::Builder::new()
        .spawn(move || sender.send(address.to_socket_addrs().map(Iterator::collect)))?;
    receiver.await.map_err(io::Error::other)?
}

async fn call(
    core: &Core,
    peer: &Peer,
    group: Option<GroupName>,
) -> Result<(Stream, Hello), Refused> {
    let mut connected = Err(io::Error::from(io::ErrorKind::NotFound));
    for address in resolve(&peer.address).await? {
        connected = TcpStream::connect(address).await.map_err(io::Error::from);
        if connected.is_ok() {
            break;
        }
    }
    let mut socket = connected?;
    sockets::tune_for_peer(&socket)?;
    socket.write_all(&preamble(group)).await?;
    let mut stream: Stream = Box::new(socket);
    if let Some(tls) = &cluster(core).tls {
        stream = tls.connect(&peer.address, stream).await?;
    }
    let theirs = handshake(core, group, peer.node_id).call(&mut stream).await?;
    Ok((stream, theirs))
}

/// The phase of each peer that answers.
pub(super) async fn phases(core: &Core) -> Vec<Option<Phase>> {
    let mut phases = Vec::new();
    for peer in core.0.shared.settings.peers() {
        let answer = within(HANDSHAKE, call(core, peer, None)).await;
        phases.push(
            answer
                .inspect_err(|refused| complain(&peer.address, refused))
                .ok()
                .map(|(_, hello)| hello.phase),
        );
    }
    phases
}

/// Keeps a group linked to every higher node.
pub(super) fn dial_all(core: &Core, group: GroupName) {
    let settings = &core.0.shared.settings;
    for peer in settings.peers().filter(|peer| peer.node_id > settings.node_id).cloned() {
        let (core, links) = (core.clone(), core.links(group));
        let dial = async move {
            loop {
                match within(HANDSHAKE, call(&core, &peer, Some(group))).await {
                    Ok((stream, _)) => carry(&links, group, peer.node_id, stream).await,
                    Err(refused) => complain(&peer.address, &refused),
                }
                sleep(REDIAL).await;
            }
        };
        glommio::spawn_local(dial).detach();
    }
}

async fn carry(links: &super::station::Links, group: GroupName, peer: u64, stream: Stream) {
    tracing::debug!(%group, peer, "linked");
    if let Err(error) = link::run(links, peer, stream).await {
        tracing::info!(%group, peer, "lost a link: {error}");
    }
}

/// Takes calls, and passes each to the executor of the group that it is about.
pub(super) fn listen(core: &Core) {
    let Some(cluster) = &core.0.shared.settings.cluster else { return };
    let (core, listener, callers) = (core.clone(), cluster.listener.clone(), Rc::new(Cell::new(0)));
    let accept = async move {
        let listener = sockets::Acceptor::new(&listener);
        loop {
            let (socket, callers, core) = (listener.accept().await, callers.clone(), core.clone());
            if callers.get() < CALLERS_MAX {
                callers.update(|count| count + 1);
                let route = async move {
                    route(&core, socket).await;
                    callers.update(|count| count - 1);
                };
                glommio::spawn_local(route).detach();
            }
        }
    };
    glommio::spawn_local(accept).detach();
}

fn address_of(socket: &TcpStream) -> String {
    socket.peer_addr().map_or_else(|_| "unknown".to_owned(), |address| address.to_string())
}

async fn route(core: &Core, mut socket: TcpStream) {
    let address = address_of(&socket);
    let read = async {
        // Whatever else connects here is told apart by its first byte, without waiting for more.
        let mut preamble = [0; 12];
        socket.read_exact(&mut preamble[..1]).await?;
        if preamble[0] == b'M' {
            socket.read_exact(&mut preamble[1..]).await?;
        }
        parse_preamble(&preamble)
    };
    match within(HANDSHAKE, read).await {
        Err(refused) => complain(&address, &refused),
        Ok(None) => _ = greet(core, None, socket).await,
        Ok(Some(group)) => {
            core.post(core.executor_of(group), Parcel::Peer(group, socket.into_accepted()))
        }
    }
}

async fn greet(
    core: &Core,
    group: Option<GroupName>,
    socket: TcpStream,
) -> Option<(Stream, Hello)> {
    let address = address_of(&socket);
    let greeted = within(HANDSHAKE, async {
        sockets::tune_for_peer(&socket)?;
        let mut stream: Stream = Box::new(socket);
        if let Some(tls) = &cluster(core).tls {
            stream = tls.accept(stream).await?;
        }
        let theirs = handshake(core, group, 0).answer(&mut stream).await?;
        Ok((stream, theirs))
    });
    greeted.await.inspect_err(|refused| complain(&address, refused)).ok()
}

/// Answers a call about one of this executor's groups.
pub(super) fn answer(core: &Core, group: GroupName, socket: AcceptedTcpStream) {
    let (core, socket) = (core.clone(), socket.bind_to_executor());
    let answer = async move {
        if let Some((stream, theirs)) = greet(&core, Some(group), socket).await {
            carry(&core.links(group), group, theirs.from, stream).await;
        }
    };
    glommio::spawn_local(answer).detach();
}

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
use super::handshake::{Handshake, Preamble, Refused, parse_preamble, preamble};
use super::{Core, GroupName, Stamp, link, sockets};
use crate::runtime::{Cluster, Peer, Stream};
use crate::stored::hello::{Hello, Release};

const HANDSHAKE: Duration = Duration::from_secs(3);
const REDIAL: Duration = Duration::from_millis(100);

fn cluster(core: &Core) -> &Cluster {
    core.0.shared.settings.cluster.as_ref().expect("only a cluster has peers")
}

fn handshake(core: &Core, preamble: Preamble, to: u64) -> Handshake<'_> {
    let Stamp { node_id, voters, phase, level } = core.0.shared.stamp();
    let own = Hello { from: node_id, to, voters, phase, release: Release::own(level) };
    Handshake { secret: &cluster(core).secret, preamble, own }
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
    let preamble = preamble(core.0.shared.level(), group);
    socket.write_all(&preamble).await?;
    let mut stream: Stream = Box::new(socket);
    if let Some(tls) = &cluster(core).tls {
        stream = tls.connect(&peer.address, stream).await?;
    }
    let theirs = handshake(core, preamble, peer.node_id).call(&mut stream).await?;
    Ok((stream, theirs))
}

/// What each peer says of itself, if it answers.
pub(super) async fn inquire(core: &Core) -> Vec<Option<Hello>> {
    let mut hellos = Vec::new();
    for peer in core.0.shared.settings.peers() {
        let answer = within(HANDSHAKE, call(core, peer, None)).await;
        let answer = answer.inspect_err(|refused| complain(&peer.address, refused));
        hellos.push(answer.ok().map(|(_, hello)| hello));
    }
    hellos
}

/// Keeps a group linked to every higher node.
pub(super) fn dial_all(core: &Core, group: GroupName) {
    let settings = &core.0.shared.settings;
    for peer in settings.peers().filter(|peer| peer.node_id > settings.node_id).cloned() {
        let core = core.clone();
        let dial = async move {
            loop {
                match within(HANDSHAKE, call(&core, &peer, Some(group))).await {
                    Ok((stream, theirs)) => carry(&core, group, theirs, stream).await,
                    Err(refused) => complain(&peer.address, &refused),
                }
                sleep(REDIAL).await;
            }
        };
        glommio::spawn_local(dial).detach();
    }
}

async fn carry(core: &Core, group: GroupName, theirs: Hello, stream: Stream) {
    let (peer, known) = (theirs.from, theirs.release.known);
    tracing::debug!(%group, peer, "linked");
    let is_allowed = || known >= core.0.shared.level();
    match link::run(&core.links(group), peer, theirs.release, stream, is_allowed).await {
        Err(error) if error.kind() == io::ErrorKind::InvalidData => {
            tracing::error!(%group, peer, "closed a link: {error}");
        }
        Err(error) => tracing::info!(%group, peer, "lost a link: {error}"),
        Ok(()) => {}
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
            // The peers' own calls can all come at once, and have their share of descriptors.
            let (settings, shards) = (&core.0.shared.settings, core.shard_count());
            let own = settings.peers().count() * (usize::from(shards) + 1);
            if callers.get() < own + settings.descriptors.per_listener(shards) {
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
        Ok((parse_preamble(&preamble)?, preamble))
    };
    match within(HANDSHAKE, read).await {
        Err(refused) => complain(&address, &refused),
        Ok((None, preamble)) => _ = greet(core, preamble, socket).await,
        Ok((Some(group), preamble)) => {
            let call = Parcel::Peer(group, preamble, socket.into_accepted());
            core.post(core.executor_of(group), call)
        }
    }
}

async fn greet(core: &Core, preamble: Preamble, socket: TcpStream) -> Option<(Stream, Hello)> {
    let address = address_of(&socket);
    let greeted = within(HANDSHAKE, async {
        sockets::tune_for_peer(&socket)?;
        let mut stream: Stream = Box::new(socket);
        if let Some(tls) = &cluster(core).tls {
            stream = tls.accept(stream).await?;
        }
        let theirs = handshake(core, preamble, 0).answer(&mut stream).await?;
        Ok((stream, theirs))
    });
    greeted.await.inspect_err(|refused| complain(&address, refused)).ok()
}

/// Answers a call about one of this executor's groups.
pub(super) fn answer(core: &Core, group: GroupName, preamble: Preamble, socket: AcceptedTcpStream) {
    let (core, socket) = (core.clone(), socket.bind_to_executor());
    let answer = async move {
        if let Some((stream, theirs)) = greet(&core, preamble, socket).await {
            carry(&core, group, theirs, stream).await;
        }
    };
    glommio::spawn_local(answer).detach();
}

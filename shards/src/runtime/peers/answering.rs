//! Takes calls from peers, and passes each to the executor of the group that it is about.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::AsyncReadExt;
use glommio::net::{AcceptedTcpStream, TcpStream};

use super::calling::call;
use super::connection::{Greeted, HANDSHAKE, carry, cluster, complain, handshake, within};
use super::contact::Contact;
use super::handshake::{Preamble, parse_preamble};
use super::subject::LinkKind;
use crate::cluster::Hello;
use crate::runtime::core::{Core, Parcel};
use crate::runtime::settings::BoxedStream;
use crate::runtime::sockets;

/// How long a peer's address gets to show which process is behind it. The caller's handshake waits.
const CALL_BACK: Duration = Duration::from_millis(1500);

/// Starts the task that accepts calls.
pub fn listen(core: &Core) {
    let Some(cluster) = &core.0.shared.settings.cluster else { return };
    let (core, listener, callers) = (core.clone(), cluster.listener.clone(), Rc::new(Cell::new(0)));
    let accept = async move {
        let listener = sockets::Acceptor::new(&listener);
        loop {
            let (socket, callers, core) = (listener.accept().await, callers.clone(), core.clone());
            // The peers' own calls can all come at once, and have their share of descriptors.
            let (settings, shards) = (&core.0.shared.settings, core.shard_count());
            let peer_calls =
                settings.members.get().nodes.len().saturating_sub(1) * (usize::from(shards) + 1);
            if callers.get() < peer_calls + settings.descriptors.per_listener(shards) {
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

async fn greet(core: &Core, preamble: Preamble, socket: TcpStream) -> Option<Greeted> {
    let address = address_of(&socket);
    let greeted = within(HANDSHAKE, async {
        sockets::tune_for_peer(&socket)?;
        let mut stream: BoxedStream = Box::new(socket);
        if let Some(tls) = &cluster(core).tls {
            stream = tls.accept(stream).await?;
        }
        let secrets = cluster(core).secrets.accepted();
        let is_duplicate = async |theirs: &Hello| is_duplicate(core, theirs, &address).await;
        let (theirs, secret) =
            handshake(core, preamble, 0).answer(&mut stream, &secrets, is_duplicate).await?;
        Ok(Greeted { stream, theirs, secret })
    });
    greeted.await.inspect_err(|refused| complain(&address, refused)).ok()
}

/// A caller that is another process than before has restarted, or has taken a running node's id.
/// Calling that node's own address tells which.
async fn is_duplicate(core: &Core, theirs: &Hello, caller: &str) -> bool {
    let Some(contact) = core.0.shared.contacts.get(theirs.from) else { return false };
    let id = theirs.process.id;
    if ![id, Contact::NOBODY].contains(&contact.process())
        && let Ok(answerer) = within(CALL_BACK, call(core, &contact, None)).await
        && answerer.theirs.process.id != id
    {
        if contact.record_duplicate(id) {
            tracing::warn!(
                "duplicate node_id: node {} runs at {}, and another process calls as that node \
                 from {caller}; stop that one, or correct its node_id",
                theirs.from,
                contact.address(),
            );
        }
        return true;
    }
    contact.set_process(id);
    false
}

/// Answers a call about one of this executor's groups or RPC servers.
pub fn answer(core: &Core, subject: LinkKind, preamble: Preamble, socket: AcceptedTcpStream) {
    let (core, socket) = (core.clone(), socket.bind_to_executor());
    let answer = async move {
        if let Some(greeted) = greet(&core, preamble, socket).await {
            let links = match subject {
                LinkKind::Message(number) => core.rpc_server(number).links.clone(),
                group => core.links(group),
            };
            carry(&core, (subject, &links), greeted).await;
        }
    };
    glommio::spawn_local(answer).detach();
}

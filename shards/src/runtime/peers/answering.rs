//! Takes calls from peers, and passes each to the executor of the group that it is about.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use glommio::net::{AcceptedTcpStream, TcpStream};

use super::calling::call;
use super::connection::{HANDSHAKE, carry, complain, within};
use super::contact::Contact;
use super::handshake::{Greeted, Handshake, read_preamble};
use super::link::{LinkKind, Links};
use crate::cluster::Hello;
use crate::rpc::RpcServer;
use crate::runtime::core::{Core, ExecutorControl, Parcel};
use crate::runtime::driver_task::drive;
use crate::runtime::settings::BoxedStream;
use crate::runtime::sockets;

/// How long a peer's address gets to show which process is behind it. The caller's handshake waits.
const CALL_BACK: Duration = Duration::from_millis(1500);

/// Accepts calls, if the node takes any.
pub async fn listen(core: &Core) {
    let shared = &core.shared;
    let Some(peering) = &shared.settings.peering else { return };
    let (listener, callers) = (sockets::Acceptor::new(&peering.listener), Rc::new(Cell::new(0)));
    loop {
        let (socket, callers) = (listener.accept().await, callers.clone());
        // The peers' own calls can all come at once, and have their share of descriptors.
        let (peers, shards) =
            (shared.members().nodes.len().saturating_sub(1), shared.shard_count());
        let peer_calls = peers * (usize::from(shards) + 1);
        if callers.get() < peer_calls + shared.settings.descriptors.shares(shards).per_listener {
            callers.update(|count| count + 1);
            core.spawn(async move |core| {
                route(core, socket).await;
                callers.update(|count| count - 1);
            });
        }
    }
}

fn address_of(socket: &TcpStream) -> String {
    socket.peer_addr().map_or_else(|_| "unknown".to_owned(), |address| address.to_string())
}

async fn route(core: &Core, mut socket: TcpStream) {
    let address = address_of(&socket);
    match within(HANDSHAKE, read_preamble(&mut socket)).await {
        Err(refused) => complain(&address, &refused),
        Ok(None) => _ = greet(core, None, socket).await,
        Ok(Some(kind)) => {
            let call = ExecutorControl::Answer(kind, socket.into_accepted());
            core.post_for(kind, Parcel::Control(call))
        }
    }
}

async fn greet(core: &Core, kind: Option<LinkKind>, socket: TcpStream) -> Option<Greeted> {
    let address = address_of(&socket);
    let greeted = within(HANDSHAKE, async {
        sockets::tune_for_peer(&socket)?;
        let mut stream: BoxedStream = Box::new(socket);
        if let Some(tls) = &core.shared.peering().tls {
            stream = tls.accept(stream).await?;
        }
        let is_duplicate = async |theirs: &Hello| is_duplicate(core, theirs, &address).await;
        Handshake::new(core, kind, 0, stream).answer(is_duplicate).await
    });
    greeted.await.inspect_err(|refused| complain(&address, refused)).ok()
}

/// A caller that is another process than before has restarted, or has taken a running node's id.
/// Calling that node's own address tells which.
async fn is_duplicate(core: &Core, theirs: &Hello, caller: &str) -> bool {
    let Some(contact) = core.shared.contacts.get(theirs.from) else { return false };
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
pub fn answer(core: &Core, kind: LinkKind, socket: AcceptedTcpStream) {
    let socket = socket.bind_to_executor();
    core.spawn(async move |core| {
        let Some(greeted) = greet(core, Some(kind), socket).await else { return };
        let links = match kind {
            LinkKind::Rpc(number) => rpc_server_links(core, number),
            LinkKind::Group(_) => core.links(kind),
        };
        carry(core, kind, &links, greeted).await;
    });
}

/// The RPC server for the peers' executors with this number starts at the first of their calls.
fn rpc_server_links(core: &Core, number: u16) -> Rc<Links> {
    if !core.rpc_servers.borrow().contains_key(&number) {
        let inputs = core.rpc_servers.borrow_mut().entry(number).or_default().clone();
        let server = RpcServer::new(core.shared.settings.node_id, number);
        core.supervise(async move |core| drive(core, &inputs, &server.into()).await);
    }
    core.rpc_servers.borrow()[&number].links.clone()
}

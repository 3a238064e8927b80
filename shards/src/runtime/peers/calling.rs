//! Calls peers, and calls again when a link ends.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_lite::AsyncWriteExt;

use super::connection::{HANDSHAKE, carry, complain, within};
use super::contact::Contact;
use super::handshake::{Greeted, Handshake, Refused, preamble};
use super::link::LinkKind;
use crate::cluster::{Hello, Phase, Role};
use crate::model::{GroupName, RequestError};
use crate::runtime::core::Core;
use crate::runtime::error::NodeError;
use crate::runtime::settings::BoxedStream;
use crate::runtime::shared::NodeShared;
use crate::runtime::sockets;
use crate::runtime::timer::sleep;

/// The wait between two calls doubles from the first of these to the second.
const REDIAL: Duration = Duration::from_millis(100);
const REDIAL_MAX: Duration = Duration::from_millis(1600);
const INQUIRY: Duration = Duration::from_millis(300);
const PROBE: Duration = Duration::from_millis(1500);

/// Whoever answers at a peer's address is that peer, so a call also settles which process it is.
pub async fn call(core: &Core, to: &Contact, kind: Option<LinkKind>) -> Result<Greeted, Refused> {
    let peering = core.shared.peering();
    let call_with = async |secret| {
        let mut socket = to.connect().await?;
        let greeting = async {
            sockets::tune_for_peer(&socket)?;
            socket.write_all(&preamble(kind)).await?;
            let mut stream: BoxedStream = Box::new(socket);
            if let Some(tls) = &peering.tls {
                stream = tls.connect(&to.address(), stream).await?;
            }
            Handshake::new(core, kind, to.node_id, stream).call(secret).await
        };
        within(HANDSHAKE, greeting).await
    };
    let mut greeted = Err(Refused::Secret);
    for secret in peering.secrets.accepted() {
        if matches!(greeted, Err(Refused::Secret)) {
            greeted = call_with(secret).await;
        }
    }
    match &greeted {
        Ok(Greeted { theirs, .. }) if theirs.process.sees_duplicate => {
            core.shared.fail(duplicate(&core.shared, to));
            return Err(Refused::Duplicate);
        }
        Ok(Greeted { theirs, .. }) => to.reached(theirs.process.id),
        Err(Refused::Io(cause)) => to.unreachable(cause),
        Err(_) => {}
    }
    greeted.inspect_err(|refused| complain(&to.address(), refused))
}

/// Where the member list puts this node.
fn own_address(shared: &NodeShared) -> Option<String> {
    shared.members().nodes.get(&shared.settings.node_id)?.peer.clone()
}

fn duplicate(shared: &NodeShared, witness: &Contact) -> NodeError {
    let (node_id, address) = (shared.settings.node_id, own_address(shared).unwrap_or_default());
    let listening = shared.settings.peer_address().map_or(address.clone(), |at| at.to_string());
    NodeError::Mismatch(format!(
        "duplicate node_id: this process listens on {listening}, and {} reaches another as node \
         {node_id}, which `peers` puts at {address}; stop one of the two, or correct node_id",
        witness.address()
    ))
}

/// Calls those that are `wanted` among the other members, and then among the addresses in `join`.
async fn ask(core: &Core, wanted: impl Fn(u64) -> bool) -> Vec<Option<Hello>> {
    let (mut contacts, own_address) = (core.shared.contacts.all(), own_address(&core.shared));
    let seeds =
        core.shared.settings.join().iter().filter(|seed| Some(*seed) != own_address.as_ref());
    contacts.extend(seeds.map(|seed| Arc::new(Contact::new(0, seed.clone()))));
    contacts.retain(|contact| wanted(contact.node_id));
    let ask = async |contact: &Arc<Contact>| Some(call(core, contact, None).await.ok()?.theirs);
    futures_util::future::join_all(contacts.iter().map(ask)).await
}

/// What each peer says of itself, if it answers.
pub async fn inquire(core: &Core) -> Vec<Option<Hello>> {
    ask(core, |_| true).await
}

/// Calls those who would not call this node, for as long as it runs. That is how it hears that it
/// has been removed, and how a member that has been away hears of new ones.
pub async fn keep_in_touch(core: &Core) {
    // This tells the lower nodes to call at once, and shows whether the node id is taken.
    inquire(core).await;
    let (settings, links) =
        (&core.shared.settings, core.links(LinkKind::Group(GroupName::Catalog)));
    let is_silent = |id| (1..settings.node_id).contains(&id) && !links.has(id);
    while settings.peering.is_some() {
        sleep(INQUIRY).await;
        let is_adrift = core.health().role == Role::Candidate;
        ask(core, |id| is_adrift || is_silent(id)).await;
    }
}

/// Checks that whatever answers at an address could become this node. It need not run yet.
pub async fn probe(core: &Core, node_id: u64, address: String) -> Result<(), RequestError> {
    let greeted = within(PROBE, call(core, &Contact::new(0, address), None)).await;
    match greeted.map(|greeted| greeted.theirs) {
        Ok(theirs) if theirs.from != node_id => Err(RequestError::OtherNode(theirs.from)),
        Ok(theirs) if theirs.phase == Phase::Blank => Ok(()),
        Ok(_) | Err(Refused::Cluster(_) | Refused::Removed(_)) => Err(RequestError::ForeignData),
        // A proxy takes a call for a node that is not there, and then hangs up.
        Err(Refused::Io(error)) if error.kind() != std::io::ErrorKind::InvalidData => Ok(()),
        Err(_) => Err(RequestError::NoPeer),
    }
}

/// Keeps a driver linked to the nodes that it calls, now and as they come. It also goes over the
/// executor's other links, in case the members have changed.
pub fn dial_all(core: &Core, kind: LinkKind) {
    let (shared, mut new) = (&core.shared, Vec::new());
    core.dialled.borrow_mut().entry(kind).or_default();
    for (&kind, dialled) in &mut *core.dialled.borrow_mut() {
        core.links(kind).end(|peer| !shared.needs_link(kind, peer));
        for peer in shared.contacts.all().iter().map(|contact| contact.node_id) {
            let is_caller = peer > shared.settings.node_id || matches!(kind, LinkKind::Rpc(_));
            if is_caller && shared.needs_link(kind, peer) && dialled.insert(peer) {
                new.push((peer, kind));
            }
        }
    }
    for (peer, kind) in new {
        core.spawn(async move |core| dial(core, peer, kind).await);
    }
}

async fn dial(core: &Core, peer: u64, kind: LinkKind) {
    let mut pause = REDIAL;
    while core.shared.needs_link(kind, peer)
        && let Some(contact) = core.shared.contacts.get(peer)
    {
        let process = contact.process();
        match call(core, &contact, Some(kind)).await {
            Ok(greeted) => {
                carry(core, kind, &core.links(kind), greeted).await;
                pause = REDIAL;
            }
            // It is there, and about to be ready.
            Err(Refused::Unformed) => pause = REDIAL,
            Err(_) => pause = REDIAL_MAX.min(2 * pause),
        }
        // A node that starts calls the others, which ends their wait.
        let since = Instant::now();
        sleep(REDIAL).await;
        while since.elapsed() < pause && contact.process() == process {
            sleep(REDIAL).await;
        }
    }
    core.dialled.borrow_mut().entry(kind).or_default().remove(&peer);
}

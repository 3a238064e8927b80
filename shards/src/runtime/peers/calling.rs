//! Calls peers, and calls again when a link ends.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_lite::AsyncWriteExt;

use super::connection::{Greeted, HANDSHAKE, carry, cluster, complain, handshake, within};
use super::contact::Contact;
use super::handshake::{Refused, preamble};
use super::secrets::Secret;
use super::subject::LinkKind;
use crate::cluster::{Hello, Phase, Role};
use crate::messages::ControllerMessage;
use crate::messages::internal::Envelope;
use crate::model::{GroupName, RequestError};
use crate::runtime::core::Core;
use crate::runtime::error::NodeError;
use crate::runtime::settings::{BoxedStream, Settings};
use crate::runtime::sockets;
use crate::runtime::timer::sleep;

/// The wait between two calls doubles from the first of these to the second.
const REDIAL: Duration = Duration::from_millis(100);
const REDIAL_MAX: Duration = Duration::from_millis(1600);
const INQUIRY: Duration = Duration::from_millis(300);
const PROBE: Duration = Duration::from_millis(1500);

/// Whoever answers at a peer's address is that peer, so a call also settles which process it is.
pub(super) async fn call(
    core: &Core,
    contact: &Contact,
    group: Option<LinkKind>,
) -> Result<Greeted, Refused> {
    let mut greeted = Err(Refused::Secret);
    for secret in cluster(core).secrets.accepted() {
        if matches!(greeted, Err(Refused::Secret)) {
            greeted = call_with(core, contact, group, secret).await;
        }
    }
    match &greeted {
        Ok(Greeted { theirs, .. }) if theirs.process.sees_duplicate => {
            core.0.shared.end(Err(duplicate(core, contact)));
            return Err(Refused::Duplicate);
        }
        Ok(Greeted { theirs, .. }) => {
            contact.set_process(theirs.process.id);
            contact.reached();
        }
        Err(Refused::Io(cause)) => contact.unreachable(cause),
        Err(_) => {}
    }
    greeted.inspect_err(|refused| complain(&contact.address(), refused))
}

async fn call_with(
    core: &Core,
    contact: &Contact,
    group: Option<LinkKind>,
    secret: Secret,
) -> Result<Greeted, Refused> {
    let mut socket = contact.connect().await?;
    within(HANDSHAKE, async {
        sockets::tune_for_peer(&socket)?;
        let preamble = preamble(group);
        socket.write_all(&preamble).await?;
        let mut stream: BoxedStream = Box::new(socket);
        if let Some(tls) = &cluster(core).tls {
            stream = tls.connect(&contact.address(), stream).await?;
        }
        let handshake = handshake(core, preamble, contact.node_id);
        let theirs = handshake.call(&mut stream, &secret).await?;
        Ok(Greeted { stream, theirs, secret })
    })
    .await
}

fn duplicate(core: &Core, witness: &Contact) -> NodeError {
    let Settings { node_id, members, .. } = &core.0.shared.settings;
    let address =
        members.get().nodes.get(node_id).and_then(|node| node.peer.clone()).unwrap_or_default();
    let listening = cluster(core)
        .listener
        .local_addr()
        .map_or_else(|_| address.clone(), |bound| bound.to_string());
    NodeError::Mismatch(format!(
        "duplicate node_id: this process listens on {listening}, and {} reaches another as node \
         {node_id}, which `peers` puts at {address}; stop one of the two, or correct node_id",
        witness.address()
    ))
}

/// The other members, and then the addresses in `join`.
fn everyone(core: &Core) -> Vec<Arc<Contact>> {
    let shared = &core.0.shared;
    let own_address = shared
        .settings
        .members
        .get()
        .nodes
        .get(&shared.settings.node_id)
        .and_then(|node| node.peer.clone());
    let seeds = shared.settings.join().iter().filter(|seed| Some(*seed) != own_address.as_ref());
    shared
        .contacts
        .all()
        .into_iter()
        .chain(seeds.map(|seed| Arc::new(Contact::new(0, seed.clone()))))
        .collect()
}

async fn ask(core: &Core, contacts: &[Arc<Contact>]) -> Vec<Option<Hello>> {
    let ask = async |contact: &Arc<Contact>| Some(call(core, contact, None).await.ok()?.theirs);
    futures_util::future::join_all(contacts.iter().map(ask)).await
}

/// What each peer says of itself, if it answers.
pub async fn inquire(core: &Core) -> Vec<Option<Hello>> {
    ask(core, &everyone(core)).await
}

/// Calls those who would not call this node, for as long as it runs. That is how it hears that it
/// has been removed, and how a member that has been away hears of new ones.
pub async fn keep_in_touch(core: Core) {
    // This tells the lower nodes to call at once, and shows whether the node id is taken.
    inquire(&core).await;
    while core.0.shared.settings.cluster.is_some() {
        sleep(INQUIRY).await;
        let (is_adrift, links) = (
            core.health().role == Role::Candidate,
            core.links(LinkKind::Group(GroupName::Catalog)),
        );
        let is_silent = |id: u64| {
            (1..core.0.shared.settings.node_id).contains(&id)
                && !links.open.borrow().contains_key(&id)
        };
        let mut contacts = everyone(&core);
        contacts.retain(|contact| is_adrift || is_silent(contact.node_id));
        ask(&core, &contacts).await;
    }
}

impl Core {
    pub(in crate::runtime) fn start_probe(
        &self,
        correlation_id: u64,
        node_id: u64,
        address: String,
    ) {
        let core = self.clone();
        let report = async move {
            let found = probe(&core, node_id, address).await;
            core.route(Envelope::Controller(ControllerMessage::Probed(correlation_id, found)));
        };
        glommio::spawn_local(report).detach();
    }
}

/// Checks that whatever answers at an address could become this node. It need not run yet.
async fn probe(core: &Core, node_id: u64, address: String) -> Result<(), RequestError> {
    match within(PROBE, call(core, &Contact::new(0, address), None)).await {
        Ok(Greeted { theirs, .. }) if theirs.from != node_id => {
            Err(RequestError::OtherNode(theirs.from))
        }
        Ok(Greeted { theirs, .. }) if theirs.phase != Phase::Blank => {
            Err(RequestError::ForeignData)
        }
        Ok(_) => Ok(()),
        Err(Refused::Cluster(_) | Refused::Removed(_)) => Err(RequestError::ForeignData),
        // A proxy takes a call for a node that is not there, and then hangs up.
        Err(Refused::Io(error)) if error.kind() != std::io::ErrorKind::InvalidData => Ok(()),
        Err(_) => Err(RequestError::NoPeer),
    }
}

/// Keeps a driver linked to the nodes that it calls, now and as they come. It also goes over the
/// executor's other links, in case the members have changed.
pub fn dial_all(core: &Core, subject: LinkKind) {
    let Settings { node_id, members, .. } = &core.0.shared.settings;
    let (members, contacts, mut new) = (members.get(), core.0.shared.contacts.all(), Vec::new());
    core.0.dialled.borrow_mut().entry(subject).or_default();
    for (&subject, dialled) in &mut *core.0.dialled.borrow_mut() {
        let is_needed = |peer: u64| subject.links(&members, [*node_id, peer]);
        core.links(subject)
            .open
            .borrow()
            .iter()
            .filter(|(peer, _)| !is_needed(**peer))
            .for_each(|(_, link)| link.end());
        let calls = |peer: &u64| {
            is_needed(*peer) && (peer > node_id || matches!(subject, LinkKind::Message(_)))
        };
        let peers = contacts.iter().map(|contact| contact.node_id).filter(calls);
        new.extend(peers.filter(|peer| dialled.insert(*peer)).map(|peer| (peer, subject)));
    }
    for (peer, subject) in new {
        glommio::spawn_local(dial(core.clone(), peer, subject)).detach();
    }
}

async fn dial(core: Core, peer: u64, subject: LinkKind) {
    let (mut pause, Settings { node_id, members, .. }) = (REDIAL, &core.0.shared.settings);
    while let Some(contact) =
        core.0.shared.contacts.get(peer).filter(|_| subject.links(&members.get(), [*node_id, peer]))
    {
        let process = contact.process();
        match call(&core, &contact, Some(subject)).await {
            Ok(greeted) => {
                carry(&core, (subject, &core.links(subject)), greeted).await;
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
    core.0.dialled.borrow_mut().entry(subject).or_default().remove(&peer);
}

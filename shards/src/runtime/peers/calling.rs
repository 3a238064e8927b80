//! Calls peers, and calls again when a link ends.

use std::time::{Duration, Instant};

use futures_lite::AsyncWriteExt;
use glommio::timer::sleep;

use super::handshake::{Refused, preamble};
use super::{Contact, Greeted, HANDSHAKE, Secret, carry, cluster, complain, handshake, within};
use crate::runtime::{Cluster, Core, GroupName, NodeError, Stream, sockets};
use crate::stored::hello::Hello;

/// The wait between two calls doubles from the first of these to the second.
const REDIAL: Duration = Duration::from_millis(100);
const REDIAL_MAX: Duration = Duration::from_millis(1600);

/// Whoever answers at a peer's address is that peer, so a call also settles which process it is.
pub(super) async fn call(
    core: &Core,
    contact: &Contact,
    group: Option<GroupName>,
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
    greeted.inspect_err(|refused| complain(&contact.peer.address, refused))
}

async fn call_with(
    core: &Core,
    contact: &Contact,
    group: Option<GroupName>,
    secret: Secret,
) -> Result<Greeted, Refused> {
    let mut socket = contact.connect().await?;
    within(HANDSHAKE, async {
        sockets::tune_for_peer(&socket)?;
        let preamble = preamble(core.0.shared.level(), group);
        socket.write_all(&preamble).await?;
        let mut stream: Stream = Box::new(socket);
        if let Some(tls) = &cluster(core).tls {
            stream = tls.connect(&contact.peer.address, stream).await?;
        }
        let handshake = handshake(core, preamble, contact.peer.node_id);
        let theirs = handshake.call(&mut stream, &secret).await?;
        Ok(Greeted { stream, theirs, secret })
    })
    .await
}

fn duplicate(core: &Core, witness: &Contact) -> NodeError {
    let (Cluster { listener, address, .. }, node_id) =
        (cluster(core), core.0.shared.settings.node_id);
    let own = listener.local_addr().map_or_else(|_| address.clone(), |own| own.to_string());
    NodeError::Mismatch(format!(
        "duplicate node_id: this process listens on {own}, and {} reaches another as node \
         {node_id}, which `peers` puts at {address}; stop one of the two, or correct node_id",
        witness.peer.address
    ))
}

/// What each peer says of itself, if it answers.
pub async fn inquire(core: &Core) -> Vec<Option<Hello>> {
    let ask = async |contact| Some(call(core, contact, None).await.ok()?.theirs);
    futures_util::future::join_all(core.0.shared.contacts.iter().map(ask)).await
}

/// Keeps a group linked to every higher node.
pub fn dial_all(core: &Core, group: GroupName) {
    let settings = &core.0.shared.settings;
    for peer in settings.peers().filter(|peer| peer.node_id > settings.node_id) {
        glommio::spawn_local(dial(core.clone(), peer.node_id, group)).detach();
    }
}

async fn dial(core: Core, peer: u64, group: GroupName) {
    let (contact, mut pause) = (super::contact(&core, peer), REDIAL);
    loop {
        let process = contact.process();
        match call(&core, contact, Some(group)).await {
            Ok(greeted) => {
                carry(&core, group, greeted).await;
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
}

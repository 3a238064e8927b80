//! The steps that a connection to a peer takes, whichever end has called.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::time::{Duration, Instant};

use futures_lite::FutureExt;

use super::handshake::{Handshake, Preamble, Refused};
use super::link::Links;
use super::secrets::Secret;
use super::subject::LinkKind;
use super::{link, meeting};
use crate::cluster::{Hello, Lineage, Phase, Process, Release};
use crate::runtime::core::Core;
use crate::runtime::settings::{BoxedStream, Cluster, Settings};
use crate::runtime::timer::sleep;
use crate::stored::superblock::Superblock;

pub(super) const HANDSHAKE: Duration = Duration::from_secs(3);

/// A connection whose handshake is done.
pub(super) struct Greeted {
    pub stream: BoxedStream,
    pub theirs: Hello,
    pub secret: Secret,
}

pub(super) fn cluster(core: &Core) -> &Cluster {
    core.0.shared.settings.cluster.as_ref().expect("only a cluster has peers")
}

/// `to` is the node that is called, if that is known, and 0 from an answerer.
pub(super) fn handshake(core: &Core, preamble: Preamble, to: u64) -> Handshake<'_> {
    let shared = &core.0.shared;
    let (superblock, process) =
        (shared.superblock(), Process { id: shared.process, sees_duplicate: false });
    // Sending a member list implies that the cluster is running. A bootstrapping node that adopted
    // one too early would forget the identity that it has recorded, and could then only rejoin. If
    // two do, nobody can be elected.
    let is_formed = matches!(superblock.phase, Phase::Bootstrapped(_));
    let members = is_formed.then(|| shared.settings.members.of(&superblock));
    let Superblock { node_id, voters, phase, lineage, .. } = superblock;
    let lineage = Lineage { members, ..lineage };
    let ours =
        Hello { from: node_id, to, voters, phase, release: Release::own(), process, lineage };
    Handshake { preamble, ours, learn: Box::new(|theirs| meeting::learn(core, theirs)) }
}

pub(super) async fn within<T>(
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
pub(super) fn complain(address: &str, refused: &Refused) {
    thread_local!(static SAID: RefCell<HashMap<String, Instant>> = RefCell::default());
    let is_tls =
        matches!(refused, Refused::Io(error) if error.kind() == io::ErrorKind::InvalidData);
    if matches!(refused, Refused::Io(_) | Refused::Unformed | Refused::Duplicate) && !is_tls {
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

/// Carries packets for as long as the link lasts, and the peer has a right to it.
pub(super) async fn carry(
    core: &Core,
    (group, links): (LinkKind, &Links),
    Greeted { stream, theirs, secret }: Greeted,
) {
    let peer = theirs.from;
    tracing::debug!(%group, peer, "linked");
    let Settings { node_id, members, .. } = &core.0.shared.settings;
    let is_needed = group.links(&members.get(), [*node_id, peer]);
    let Some(contact) = core.0.shared.contacts.get(peer).filter(|_| is_needed) else { return };
    let (secrets, checked) = (&cluster(core).secrets, Cell::new(0));
    let is_allowed = || {
        let changes = secrets.changes();
        contact.process() == theirs.process.id
            && (checked.replace(changes) == changes || secrets.accepted().contains(&secret))
    };
    match link::run(
        links,
        (peer, matches!(group, LinkKind::Message(_))),
        theirs.release,
        stream,
        is_allowed,
    )
    .await
    {
        Err(error) if error.kind() == io::ErrorKind::InvalidData => {
            tracing::error!(%group, peer, "closed a link: {error}");
        }
        Err(error) => tracing::info!(%group, peer, "lost a link: {error}"),
        Ok(()) => {}
    }
}

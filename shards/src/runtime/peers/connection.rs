//! The steps that a connection to a peer takes, whichever end has called.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::time::{Duration, Instant};

use futures_lite::FutureExt;

use super::handshake::{Greeted, Refused};
use super::link::{LinkKind, Links};
use crate::runtime::core::Core;
use crate::runtime::timer::sleep;

pub(super) const HANDSHAKE: Duration = Duration::from_secs(3);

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
pub(super) async fn carry(core: &Core, kind: LinkKind, links: &Links, greeted: Greeted) {
    let Greeted { stream, theirs, secret } = greeted;
    let (shared, peer) = (&core.shared, theirs.from);
    tracing::debug!(group = %kind, peer, "linked");
    let contact = shared.contacts.get(peer).filter(|_| shared.needs_link(kind, peer));
    let Some(contact) = contact else { return };
    let (secrets, checked) = (&shared.peering().secrets, Cell::new(0));
    let is_allowed = || {
        let changes = secrets.changes();
        contact.process() == theirs.process.id
            && (checked.replace(changes) == changes || secrets.accepted().contains(&secret))
    };
    match links.run(kind, &theirs, stream, is_allowed).await {
        Err(error) if error.kind() == io::ErrorKind::InvalidData => {
            tracing::error!(group = %kind, peer, "closed a link: {error}");
        }
        Err(error) => tracing::info!(group = %kind, peer, "lost a link: {error}"),
        Ok(()) => {}
    }
}

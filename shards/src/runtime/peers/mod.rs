//! The connections between nodes. Each Raft group has its own link to each peer, and the lower node
//! of a pair calls the higher.

mod answering;
mod calling;
mod contact;
mod handshake;
mod link;
mod secrets;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::time::{Duration, Instant};

use futures_lite::FutureExt;
use glommio::timer::sleep;

pub use self::answering::{answer, listen};
pub use self::calling::{dial_all, inquire};
pub use self::contact::Contact;
pub use self::handshake::Preamble;
use self::handshake::{Handshake, Refused};
pub use self::link::Link;
pub use self::secrets::{Secret, Secrets};
use super::{Cluster, Core, GroupName, Stamp, Stream};
use crate::stored::hello::{Hello, Process, Release};

const HANDSHAKE: Duration = Duration::from_secs(3);

/// A connection whose handshake is done.
struct Greeted {
    stream: Stream,
    theirs: Hello,
    secret: Secret,
}

fn cluster(core: &Core) -> &Cluster {
    core.0.shared.settings.cluster.as_ref().expect("only a cluster has peers")
}

fn contact(core: &Core, node_id: u64) -> &Contact {
    let mut contacts = core.0.shared.contacts.iter();
    contacts.find(|contact| contact.peer.node_id == node_id).expect("a handshake checks the id")
}

fn handshake(core: &Core, preamble: Preamble, to: u64) -> Handshake {
    let Stamp { node_id, voters, phase, level } = core.0.shared.stamp();
    let process = Process { id: core.0.shared.process, sees_duplicate: false };
    let own = Hello { from: node_id, to, voters, phase, release: Release::own(level), process };
    Handshake { preamble, own }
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

/// Carries a group's packets for as long as the link lasts, and the peer has a right to it.
async fn carry(core: &Core, group: GroupName, Greeted { stream, theirs, secret }: Greeted) {
    let (peer, known) = (theirs.from, theirs.release.known);
    tracing::debug!(%group, peer, "linked");
    let (contact, secrets, checked) = (contact(core, peer), &cluster(core).secrets, Cell::new(0));
    let is_allowed = || {
        let changes = secrets.changes();
        known >= core.0.shared.level()
            && contact.process() == theirs.process.id
            && (checked.replace(changes) == changes || secrets.accepted().contains(&secret))
    };
    match link::run(&core.links(group), peer, theirs.release, stream, is_allowed).await {
        Err(error) if error.kind() == io::ErrorKind::InvalidData => {
            tracing::error!(%group, peer, "closed a link: {error}");
        }
        Err(error) => tracing::info!(%group, peer, "lost a link: {error}"),
        Ok(()) => {}
    }
}

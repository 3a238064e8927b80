//! The connections between nodes. Each Raft group has its own link to each peer, and the lower node
//! of a pair calls the higher. Each executor also calls every peer for RPC.

mod answering;
mod calling;
mod contact;
mod handshake;
mod link;
mod meeting;
mod secrets;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::time::{Duration, Instant};
use std::{fmt, io};

use futures_lite::FutureExt;

pub use self::answering::{answer, listen};
pub use self::calling::{dial_all, inquire, keep_in_touch, probe};
pub use self::contact::{Contact, Contacts};
pub use self::handshake::Preamble;
use self::handshake::{Handshake, Refused};
pub use self::link::Link;
pub use self::meeting::stop_writes;
pub use self::secrets::{Secret, Secrets};
use super::driver_task::Links;
use super::{Cluster, Core, GroupName, Settings, Stream, Superblock};
use crate::model::Members;
use crate::model::bootstrap::Phase;
use crate::runtime::sleep;
use crate::stored::hello::{Hello, Lineage, Process, Release};

const HANDSHAKE: Duration = Duration::from_secs(3);

/// What a link is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Group(GroupName),
    /// The RPC messages of the caller's executor with this number.
    Message(u16),
}

impl Subject {
    /// Whether two nodes need such a link.
    fn links(self, members: &Members, nodes: [u64; 2]) -> bool {
        match self {
            // The catalog's links are how a node hears that it has been removed.
            Self::Group(GroupName::Catalog) | Self::Message(_) => true,
            Self::Group(group) => nodes.iter().all(|id| members.hosts(group, *id)),
        }
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Group(group) => group.fmt(f),
            Self::Message(core) => write!(f, "rpc-{core}"),
        }
    }
}

/// A connection whose handshake is done.
struct Greeted {
    stream: Stream,
    theirs: Hello,
    secret: Secret,
}

fn cluster(core: &Core) -> &Cluster {
    core.0.shared.settings.cluster.as_ref().expect("only a cluster has peers")
}

/// `to` is the node that is called, if that is known, and 0 from an answerer.
fn handshake(core: &Core, preamble: Preamble, to: u64) -> Handshake<'_> {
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

/// Carries packets for as long as the link lasts, and the peer has a right to it.
async fn carry(
    core: &Core,
    (group, links): (Subject, &Links),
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
        (peer, matches!(group, Subject::Message(_))),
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

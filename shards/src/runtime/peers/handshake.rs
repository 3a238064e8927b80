//! Two nodes prove to each other that they know the secret, and check that they belong together.
//!
//! ```text
//! caller    magic:8 | version:u16 | group:u16      in the clear, so that the call can be routed
//! answerer  nonce:16
//! caller    nonce:16 | length:u32 | hello | proof:32
//! answerer  nonce:16 | length:u32 | hello | proof:32
//! ```
//!
//! A proof is the HMAC-SHA256 of the sender's part, the preamble, both nonces and the hello. The
//! preamble's version is the format of the caller's release, and only nodes of one format talk.

use std::io;

use futures_lite::{AsyncReadExt, AsyncWriteExt};
use glommio::net::TcpStream;
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use super::link::LinkKind;
use super::meeting::learn;
use super::secrets::Secret;
use crate::cluster::{Hello, Lineage, Phase, Process, Release};
use crate::model::{GroupName, MAX_SHARDS, ShardId};
use crate::runtime::core::Core;
use crate::runtime::random::random;
use crate::runtime::settings::BoxedStream;
use crate::stored::superblock::Superblock;
use crate::stored::{decode, encode};

const MAGIC: &[u8; 8] = b"MORTPEER";
const FORMAT: u16 = crate::FORMAT as u16;
const CATALOG: u16 = 0xFFFF;
/// Added to the number of the executor whose RPC messages a link carries.
const RPC: u16 = 0x8000;
const HELLO_MAX_BYTES: usize = 1 << 20;
/// A call that only asks for the other node's phase.
const INQUIRY: u16 = 0xFFFE;

type Nonce = [u8; 16];

/// Why two nodes do not talk.
#[derive(Debug, thiserror::Error)]
pub enum Refused {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("it does not speak the peer protocol; clients belong on listen_client")]
    NotAPeer,
    #[error("it runs a later release, of format {0}; give this node that binary too")]
    Newer(u16),
    #[error("it runs an earlier release, of format {0}; restart it with this node's binary")]
    Older(u16),
    #[error("it has a wrong secret; give every node the same peer_secret, or end its rotation")]
    Secret,
    #[error("it is node {0} and takes this one for node {1}; correct its node_id or its address")]
    Node(u64, u64),
    #[error("its `peers` lists nodes {0:?}; make `peers` the same on every node")]
    Voters(Vec<u64>),
    #[error(
        "it belongs to another cluster, {0:016x}; check its data_dir and the addresses in `peers`"
    )]
    Cluster(u64),
    #[error("it has {0} shards, unlike this node; empty its data_dir to let it rejoin")]
    Shards(u16),
    #[error("it is node {0}, which is no longer a member, and has been told so")]
    Removed(u64),
    #[error("another process has its node_id")]
    Duplicate,
    #[error("it is not formed yet")]
    Unformed,
}

/// What a call starts with. One that is for no kind of link is an inquiry.
pub(super) fn preamble(kind: Option<LinkKind>) -> Vec<u8> {
    let group = match kind {
        None => INQUIRY,
        Some(LinkKind::Group(GroupName::Catalog)) => CATALOG,
        Some(LinkKind::Group(GroupName::Shard(shard))) => shard.0,
        Some(LinkKind::Rpc(core)) => RPC + core,
    };
    [&MAGIC[..], &FORMAT.to_le_bytes(), &group.to_le_bytes()].concat()
}

pub(super) async fn read_preamble(socket: &mut TcpStream) -> Result<Option<LinkKind>, Refused> {
    // Whatever else connects here is told apart by its first byte, without waiting for more.
    let mut preamble = [0; 12];
    socket.read_exact(&mut preamble[..1]).await?;
    if preamble[0] == MAGIC[0] {
        socket.read_exact(&mut preamble[1..]).await?;
    }
    let number = |at: usize| u16::from_le_bytes([preamble[at], preamble[at + 1]]);
    match (preamble.starts_with(MAGIC), number(8), number(10)) {
        (true, format, _) if format > FORMAT => Err(Refused::Newer(format)),
        (true, format, _) if format < FORMAT => Err(Refused::Older(format)),
        (true, _, INQUIRY) => Ok(None),
        (true, _, CATALOG) => Ok(Some(LinkKind::Group(GroupName::Catalog))),
        (true, _, number @ RPC..) => Ok(Some(LinkKind::Rpc(number - RPC))),
        (true, _, shard @ ..MAX_SHARDS) => Ok(Some(LinkKind::shard(ShardId(shard)))),
        _ => Err(Refused::NotAPeer),
    }
}

/// A connection whose handshake is done.
pub struct Greeted {
    pub stream: BoxedStream,
    pub theirs: Hello,
    pub secret: Secret,
}

/// One side of a handshake. The node learns from the hello of anyone who knows the secret, even if
/// that is then refused.
pub(super) struct Handshake<'a> {
    core: &'a Core,
    kind: Option<LinkKind>,
    ours: Hello,
    stream: BoxedStream,
}

impl<'a> Handshake<'a> {
    /// `to` is the node that is called, if that is known, and 0 from an answerer.
    pub fn new(core: &'a Core, kind: Option<LinkKind>, to: u64, stream: BoxedStream) -> Self {
        let superblock = core.shared.superblock();
        // Sending a member list implies that the cluster is running. A bootstrapping node that
        // adopted one too early would forget the identity that it has recorded, and could then only
        // rejoin. If two do, nobody can be elected.
        let members = superblock.is_formed().then(|| core.shared.settings.members.of(&superblock));
        let Superblock { node_id: from, voters, phase, lineage, .. } = superblock;
        let lineage = Lineage { members, ..lineage };
        let process = Process { id: core.shared.process, sees_duplicate: false };
        let ours = Hello { from, to, voters, phase, release: Release::own(), process, lineage };
        Self { core, kind, ours, stream }
    }

    pub async fn call(mut self, secret: Secret) -> Result<Greeted, Refused> {
        let (own_nonce, mut challenge) = (nonce(), Nonce::default());
        self.stream.read_exact(&mut challenge).await?;
        self.prove(&secret, b"caller", [own_nonce, challenge]).await?;
        let (theirs, _, secret) = self.verify(vec![secret], b"answerer", own_nonce).await?;
        learn(self.core, &theirs);
        self.check(&theirs, self.ours.to == 0 || theirs.from == self.ours.to)?;
        Ok(Greeted { stream: self.stream, theirs, secret })
    }

    /// `is_duplicate` is asked only about a caller that belongs here.
    pub async fn answer(
        mut self,
        is_duplicate: impl AsyncFnOnce(&Hello) -> bool,
    ) -> Result<Greeted, Refused> {
        let (challenge, secrets) = (nonce(), self.core.shared.peering().secrets.accepted());
        self.send(&challenge).await?;
        let verified = self.verify(secrets, b"caller", challenge).await;
        // A caller with the wrong secret gets a dummy proof. That tells it what is wrong, and gives
        // it no real proof to guess the secret from.
        if matches!(verified, Err(Refused::Secret)) {
            self.send(&[0; 16 + 4 + 32]).await?;
        }
        let (theirs, their_nonce, secret) = verified?;
        let is_expected = [0, self.ours.from].contains(&theirs.to) && theirs.from != self.ours.from;
        let checked = self.check(&theirs, is_expected);
        self.ours.process.sees_duplicate = checked.is_ok() && is_duplicate(&theirs).await;
        let proven = self.prove(&secret, b"answerer", [challenge, their_nonce]).await;
        // Only now, since what it learns may end this process.
        learn(self.core, &theirs);
        proven?;
        if self.ours.process.sees_duplicate {
            return Err(Refused::Duplicate);
        }
        checked.map(|()| Greeted { stream: self.stream, theirs, secret })
    }

    async fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.stream.write_all(bytes).await?;
        self.stream.flush().await
    }

    fn mac(&self, secret: &[u8], part: &[u8], nonces: [Nonce; 2], hello: &[u8]) -> Hmac<Sha256> {
        let mac = Hmac::<Sha256>::new_from_slice(secret).expect("HMAC takes a key of any size");
        mac.chain_update([part, &preamble(self.kind), nonces.as_flattened(), hello].concat())
    }

    async fn prove(&mut self, secret: &[u8], part: &[u8], nonces: [Nonce; 2]) -> io::Result<()> {
        let hello = encode(&self.ours);
        let proof = self.mac(secret, part, nonces, &hello).finalize().into_bytes();
        let length = (hello.len() as u32).to_le_bytes();
        self.send(&[&nonces[0][..], &length, &hello, &proof].concat()).await
    }

    /// Returns the other side's hello and nonce, and which of the secrets it has.
    async fn verify(
        &mut self,
        secrets: Vec<Secret>,
        part: &[u8],
        own_nonce: Nonce,
    ) -> Result<(Hello, Nonce, Secret), Refused> {
        let (mut their_nonce, mut length) = (Nonce::default(), [0; 4]);
        self.stream.read_exact(&mut their_nonce).await?;
        self.stream.read_exact(&mut length).await?;
        let length = u32::from_le_bytes(length) as usize;
        if length > HELLO_MAX_BYTES {
            return Err(Refused::NotAPeer);
        }
        let mut rest = vec![0; length + 32];
        self.stream.read_exact(&mut rest).await?;
        let (hello, proof) = rest.split_at(length);
        let proves = |secret: &Secret| {
            self.mac(secret, part, [their_nonce, own_nonce], hello).verify_slice(proof).is_ok()
        };
        let secret = secrets.into_iter().find(proves).ok_or(Refused::Secret)?;
        Ok((decode(hello).ok_or(Refused::NotAPeer)?, their_nonce, secret))
    }

    fn check(&self, theirs: &Hello, is_expected: bool) -> Result<(), Refused> {
        let (ours, is_inquiry) = (&self.ours, self.kind.is_none());
        let lists = [ours, theirs].into_iter().filter_map(|hello| hello.lineage.members.as_ref());
        let members = lists.max_by_key(|members| members.revision);
        match (ours.phase, theirs.phase, members) {
            (Phase::Bootstrapped(a), Phase::Bootstrapped(b), _) if a.cluster_id != b.cluster_id => {
                Err(Refused::Cluster(b.cluster_id))
            }
            // A call to an address in `join` is from a node that has no list to compare.
            (.., None) if theirs.voters != ours.voters && (ours.to, theirs.to) != (0, 0) => {
                Err(Refused::Voters(theirs.voters.clone()))
            }
            _ if !is_expected => Err(Refused::Node(theirs.from, theirs.to)),
            (Phase::Bootstrapped(_), Phase::Bootstrapped(_), Some(members))
                if !members.nodes.contains_key(&theirs.from) =>
            {
                Err(Refused::Removed(theirs.from))
            }
            (Phase::Bootstrapped(a), Phase::Bootstrapped(b), None) if a.shards != b.shards => {
                Err(Refused::Shards(b.shards))
            }
            (Phase::Bootstrapped(_), Phase::Bootstrapped(_), _) => Ok(()),
            _ if is_inquiry => Ok(()),
            _ => Err(Refused::Unformed),
        }
    }
}

fn nonce() -> Nonce {
    (u128::from(random()) << 64 | u128::from(random())).to_le_bytes()
}

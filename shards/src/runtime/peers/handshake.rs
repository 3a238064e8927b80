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
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use super::secrets::Secret;
use super::subject::LinkKind;
use crate::cluster::{Hello, Phase};
use crate::model::{GroupName, ShardId};
use crate::runtime::random::random;
use crate::runtime::settings::BoxedStream;
use crate::stored::{decode, encode};

const MAGIC: &[u8; 8] = b"MORTPEER";
const FORMAT: u16 = crate::FORMAT as u16;
const CATALOG: u16 = 0xFFFF;
/// Added to the number of the executor whose RPC messages a link carries.
const RPC: u16 = 0x8000;
const HELLO_MAX_BYTES: usize = 1 << 20;
/// A call that only asks for the other node's phase.
const INQUIRY: u16 = 0xFFFE;

pub type Preamble = [u8; 12];

/// Why two nodes do not talk.
#[derive(Debug, thiserror::Error)]
pub(super) enum Refused {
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

pub(super) fn preamble(group: Option<LinkKind>) -> Preamble {
    let group = match group {
        None => INQUIRY,
        Some(LinkKind::Group(GroupName::Catalog)) => CATALOG,
        Some(LinkKind::Group(GroupName::Shard(shard))) => shard.0,
        Some(LinkKind::Message(core)) => RPC + core,
    };
    let mut preamble = [0; 12];
    preamble[..8].copy_from_slice(MAGIC);
    preamble[8..].copy_from_slice([FORMAT, group].map(u16::to_le_bytes).as_flattened());
    preamble
}

pub(super) fn parse_preamble(preamble: &Preamble) -> Result<Option<LinkKind>, Refused> {
    let number = |at: usize| u16::from_le_bytes([preamble[at], preamble[at + 1]]);
    match (preamble.starts_with(MAGIC), number(8), number(10)) {
        (true, format, _) if format > FORMAT => Err(Refused::Newer(format)),
        (true, format, _) if format < FORMAT => Err(Refused::Older(format)),
        (true, _, INQUIRY) => Ok(None),
        (true, _, CATALOG) => Ok(Some(LinkKind::Group(GroupName::Catalog))),
        (true, _, number @ RPC..) => Ok(Some(LinkKind::Message(number - RPC))),
        (true, _, shard) if shard < crate::model::MAX_SHARDS => {
            Ok(Some(LinkKind::Group(GroupName::Shard(ShardId(shard)))))
        }
        _ => Err(Refused::NotAPeer),
    }
}

/// One side of a handshake.
pub(super) struct Handshake<'a> {
    pub preamble: Preamble,
    pub ours: Hello,
    /// Sees the hello of anyone who knows the secret, even if that is then refused.
    pub learn: Box<dyn Fn(&Hello) + 'a>,
}

impl Handshake<'_> {
    pub async fn call(&self, stream: &mut BoxedStream, secret: &Secret) -> Result<Hello, Refused> {
        let (own_nonce, mut challenge) = (nonce(), [0; 16]);
        stream.read_exact(&mut challenge).await?;
        self.prove(stream, secret, b"caller", [own_nonce, challenge]).await?;
        let secrets = std::slice::from_ref(secret);
        let (theirs, ..) = self.verify(stream, secrets, b"answerer", own_nonce).await?;
        (self.learn)(&theirs);
        self.check(&theirs, self.ours.to == 0 || theirs.from == self.ours.to)?;
        Ok(theirs)
    }

    /// Returns the caller's hello, and which of the secrets it has. `is_duplicate` is asked only
    /// about a caller that belongs here.
    pub async fn answer(
        mut self,
        stream: &mut BoxedStream,
        secrets: &[Secret],
        is_duplicate: impl AsyncFnOnce(&Hello) -> bool,
    ) -> Result<(Hello, Secret), Refused> {
        let challenge = nonce();
        stream.write_all(&challenge).await?;
        stream.flush().await?;
        match self.verify(stream, secrets, b"caller", challenge).await {
            Ok((theirs, their_nonce, secret)) => {
                let checked = self.check(
                    &theirs,
                    [0, self.ours.from].contains(&theirs.to) && theirs.from != self.ours.from,
                );
                self.ours.process.sees_duplicate = checked.is_ok() && is_duplicate(&theirs).await;
                let proven =
                    self.prove(stream, &secret, b"answerer", [challenge, their_nonce]).await;
                // Only now, since what it learns may end this process.
                (self.learn)(&theirs);
                proven?;
                if self.ours.process.sees_duplicate {
                    return Err(Refused::Duplicate);
                }
                checked.map(|()| (theirs, secret))
            }
            // A caller with the wrong secret gets a dummy proof. That tells it what is wrong, and
            // gives it no real proof to guess the secret from.
            Err(Refused::Secret) => {
                stream.write_all(&[0; 16 + 4 + 32]).await?;
                stream.flush().await?;
                Err(Refused::Secret)
            }
            Err(other) => Err(other),
        }
    }

    fn mac(&self, secret: &[u8], part: &[u8], nonces: [[u8; 16]; 2], hello: &[u8]) -> Hmac<Sha256> {
        let mac = Hmac::<Sha256>::new_from_slice(secret).expect("HMAC takes a key of any size");
        mac.chain_update(part)
            .chain_update(self.preamble)
            .chain_update(nonces.as_flattened())
            .chain_update(hello)
    }

    async fn prove(
        &self,
        stream: &mut BoxedStream,
        secret: &[u8],
        part: &[u8],
        nonces: [[u8; 16]; 2],
    ) -> io::Result<()> {
        let hello = encode(&self.ours);
        let proof = self.mac(secret, part, nonces, &hello).finalize().into_bytes();
        let length = (hello.len() as u32).to_le_bytes();
        stream.write_all(&[&nonces[0][..], &length, &hello, &proof].concat()).await?;
        stream.flush().await
    }

    async fn verify(
        &self,
        stream: &mut BoxedStream,
        secrets: &[Secret],
        part: &[u8],
        own_nonce: [u8; 16],
    ) -> Result<(Hello, [u8; 16], Secret), Refused> {
        let (mut their_nonce, mut length) = ([0; 16], [0; 4]);
        stream.read_exact(&mut their_nonce).await?;
        stream.read_exact(&mut length).await?;
        let length = Some(u32::from_le_bytes(length) as usize)
            .filter(|length| *length <= HELLO_MAX_BYTES)
            .ok_or(Refused::NotAPeer)?;
        let mut rest = vec![0; length + 32];
        stream.read_exact(&mut rest).await?;
        let (hello, proof) = rest.split_at(length);
        let proves = |secret: &&Secret| {
            self.mac(secret, part, [their_nonce, own_nonce], hello).verify_slice(proof).is_ok()
        };
        let secret = secrets.iter().find(proves).ok_or(Refused::Secret)?;
        let theirs = decode(hello).ok_or(Refused::NotAPeer)?;
        Ok((theirs, their_nonce, secret.clone()))
    }

    fn check(&self, theirs: &Hello, is_expected: bool) -> Result<(), Refused> {
        let (ours, is_inquiry) = (&self.ours, matches!(parse_preamble(&self.preamble), Ok(None)));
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

fn nonce() -> [u8; 16] {
    (u128::from(random()) << 64 | u128::from(random())).to_le_bytes()
}

//! Receipt handles. Each names a delivery, and is signed with an HMAC that is specific to its queue
//! and its cluster.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use hmac::{Hmac, KeyInit, Mac};
use mortarmq_shards::model::{GroupId, PartitionId, ShardId};
use mortarmq_shards::partition::deliver::Properties;
use sha2::Sha256;

use super::queue::Queue;
use crate::listener::session::Port;

const SECRET: &str = "secret";
const FIELD_BYTES: usize = 40;
const CODE_BYTES: usize = 17;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handle {
    pub group: GroupId,
    pub partition: PartitionId,
    pub sequence: u64,
    pub delivery_id: u64,
    /// As a Unix time.
    pub received_ms: u64,
}

/// The property that a queue needs before it can give out handles.
pub fn new_secret(port: &Port) -> Properties {
    [(SECRET.to_owned(), hex::encode(port.random.secret()))].into()
}

pub struct Seal(Hmac<Sha256>);

impl Seal {
    /// A restored or forced cluster has a new id, and so refuses the handles of the old one.
    pub fn of(queue: &Queue) -> Option<Self> {
        let code =
            Hmac::new_from_slice(queue.property(SECRET)?.as_bytes()).expect("any length will do");
        Some(Self(Mac::chain_update(code, queue.cluster_id().to_le_bytes())))
    }

    pub fn close(&self, handle: Handle) -> String {
        let Handle { group, partition, sequence, delivery_id, received_ms } = handle;
        let fields =
            [group.0, partition.0, sequence, delivery_id, received_ms].map(u64::to_le_bytes);
        let code = self.0.clone().chain_update(fields.as_flattened()).finalize().into_bytes();
        URL_SAFE_NO_PAD.encode([fields.as_flattened(), &code[..CODE_BYTES]].concat())
    }

    pub fn open(&self, text: &str) -> Option<Handle> {
        let bytes: [u8; FIELD_BYTES + CODE_BYTES] =
            URL_SAFE_NO_PAD.decode(text).ok()?.try_into().ok()?;
        let (fields, code) = bytes.split_at(FIELD_BYTES);
        self.0.clone().chain_update(fields).verify_truncated_left(code).ok()?;
        let [group, partition, sequence, delivery_id, received_ms] =
            <[_; 5]>::try_from(fields.as_chunks().0).ok()?.map(u64::from_le_bytes);
        let (group, partition) = (GroupId(group), PartitionId(partition));
        Some(Handle { group, partition, sequence, delivery_id, received_ms })
    }
}

impl Handle {
    /// The shard that has the delivery, or `None` if its dead-letter subscription is gone.
    pub fn shard(&self, queue: &Queue) -> Option<ShardId> {
        let (route, _) = queue.sources.iter().find(|(_, group)| *group == self.group)?;
        route.shards.get(usize::from(self.partition.number())).copied()
    }
}

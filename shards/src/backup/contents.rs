//! What a backup holds, and how work on one reports its progress and its errors.

use mortarmq_storage::Range;

use super::manifest::{ClusterSnapshot, Manifest};
use crate::catalog::Catalog;
use crate::model::{PartitionId, ShardId};
use crate::shard::ShardState;

/// Why a backup cannot be made or used. Its text names the cause and the fix.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BackupError(pub String);

/// A progress callback: how many bytes are done, and of about how many.
pub type Progress<'a> = &'a (dyn Fn(u64, u64) + Sync);

#[derive(Clone, Copy, Debug)]
pub struct Summary {
    /// The time of its snapshot.
    pub unix_ms: u64,
    /// Its messages, scheduled ones too, and the sequences that compaction has emptied.
    pub messages: u64,
    /// The size of their files.
    pub bytes: u64,
}

impl Summary {
    pub(super) fn of(Manifest { snapshot, parts }: &Manifest) -> Self {
        let ranges = snapshot.shards.iter().flat_map(|shard| &shard.ranges);
        let bytes = parts.iter().map(|part| part.bytes).sum();
        Self { unix_ms: snapshot.unix_ms, messages: ranges.map(Range::count).sum(), bytes }
    }
}

pub(crate) struct States {
    pub catalog: Catalog,
    pub shards: Vec<ShardState>,
}

impl States {
    pub fn of(snapshot: &ClusterSnapshot) -> Result<Self, BackupError> {
        let shards = snapshot.shards.iter().map(|shard| ShardState::decode(&shard.state));
        let both = Catalog::decode(&snapshot.catalog.state).zip(shards.collect());
        let newer = || {
            BackupError("the backup is of a newer release than this; use that release".to_owned())
        };
        both.map(|(catalog, shards)| Self { catalog, shards }).ok_or_else(newer)
    }

    /// The part of a range from its first message that has not been given up or cancelled.
    pub fn wanted(&self, shard: ShardId, range: Range) -> Option<Range> {
        let first = self.shards[usize::from(shard.0)].readable_from(range.stream, range.first)?;
        (first <= range.last).then_some(Range { first, ..range })
    }

    pub fn describe(&self, shard: ShardId, Range { stream, first, last }: Range) -> String {
        let state = &self.shards[usize::from(shard.0)];
        let topic = state.topic_of(stream).and_then(|id| self.catalog.topics.get(&id));
        let topic = topic.map_or("", |topic| &topic.route.name);
        let Some(number) = state.partition_of(stream).map(PartitionId::number) else {
            return format!("scheduled messages of topic {topic}");
        };
        format!("sequences {first} to {last} of topic {topic}, partition {number}")
    }
}

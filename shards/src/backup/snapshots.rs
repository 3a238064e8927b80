//! Takes the snapshot for each backup, and passes the backup's reads on to the shards.
//!
//! The catalog stops changing until every shard has applied its commands. Then each shard records
//! what it has applied, and tells its clients nothing more until all have. So whatever a client did
//! because of an answer is in the snapshot only if that answer is. Last, each log commits an entry,
//! which shows that no other node led it meanwhile.
//!
//! A shard keeps its clients waiting only briefly. If another is too slow for that, the try fails,
//! and the next one freezes the slow shards first.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bytes::Bytes;

use super::manifest::{ClusterSnapshot, LogSnapshot};
use crate::catalog::{AdminAnswer, CatalogLog};
use crate::cluster::BackupRequest;
use crate::controller::{Envelopes, ShardViews};
use crate::messages::{ShardMessage, SnapshotMessage};
use crate::model::{ConnectionId, Now, RequestError, ShardId};
use crate::replication::page;
use crate::stored::encode;

const SNAPSHOTS_MAX: usize = 4;
/// A snapshot that nobody has used for this long is released, so that it pins no files.
const UNUSED_MS: u64 = 20_000;
/// A snapshot that is unused for this long is released if a new one needs its slot.
const YIELDING_MS: u64 = 2000;
const CHOOSING_MS: u64 = 5000;
/// A shard is slow if it takes longer than this to freeze.
const PROMPT_MS: u64 = 20;
/// How long a shard holds its answers back at most: a prompt one, and a slow one. Both are less than
/// a failover takes.
const PROMPT_HOLD_MS: u64 = 35;
const SLOW_HOLD_MS: u64 = 500;
/// The pause between two tries.
const RETRY_MS: u64 = 50;
const PAGE_BYTES: usize = 4 << 20;

#[derive(Default)]
pub struct BackupSnapshots {
    /// Each with its deadline. The first is being served, if any is.
    waiting: VecDeque<(ConnectionId, u64)>,
    choosing: Option<Choosing>,
    /// The shards that were too slow in an earlier try for this backup.
    slow: BTreeSet<ShardId>,
    retry_ms: u64,
    /// By id: each encoded snapshot, and when it was last used.
    open: BTreeMap<u64, (Bytes, u64)>,
    reads: BTreeMap<u64, ConnectionId>,
}

struct Choosing {
    id: u64,
    term: u64,
    stage: SnapshotStage,
    has_failed: bool,
}

enum SnapshotStage {
    Settling,
    /// It has waited since this time for the slow shards, or else for the others.
    Freezing {
        frozen: BTreeMap<ShardId, LogSnapshot>,
        awaits_slow: bool,
        since_ms: u64,
    },
    /// With the number of shards that have yet to confirm.
    Confirming(ClusterSnapshot, usize),
}

/// What taking a snapshot may use of the controller.
pub struct SnapshotContext<'a> {
    pub log: &'a mut CatalogLog,
    pub shards: &'a ShardViews,
    pub out: &'a mut Envelopes,
    pub cluster_id: u64,
    /// This node can commit to every log, and they agree.
    pub is_ready: bool,
    pub now: Now,
}

impl SnapshotContext<'_> {
    fn tell_shards(&mut self, id: u64, message: fn() -> SnapshotMessage) {
        self.shards.ids().for_each(|shard| {
            self.out.tell_shard(shard, ShardMessage::PinnedSnapshot(id, message()))
        });
    }
}

impl BackupSnapshots {
    pub fn ask(
        &mut self,
        asker: ConnectionId,
        request: BackupRequest,
        on: &mut SnapshotContext<'_>,
    ) {
        let now_ms = on.now.ms();
        if matches!(request, BackupRequest::Begin) && self.is_full() {
            self.end_unused(YIELDING_MS, on);
        }
        let answer = match request {
            BackupRequest::Begin if self.is_full() => Err(RequestError::TooManyBackups),
            BackupRequest::Begin => return self.waiting.push_back((asker, now_ms + CHOOSING_MS)),
            BackupRequest::ClusterSnapshot(id, from) => {
                let snapshot = self.renew(id, now_ms);
                snapshot.map(|snapshot| AdminAnswer::Bytes(vec![page(snapshot, from, PAGE_BYTES)]))
            }
            BackupRequest::State(id, shard, from) => {
                return self.ask_shard(
                    asker,
                    id,
                    shard,
                    |read| SnapshotMessage::State(read, from),
                    on,
                );
            }
            BackupRequest::Read(id, shard, ranges, bytes) => {
                let read = |read| SnapshotMessage::Read(read, ranges, bytes.min(PAGE_BYTES));
                return self.ask_shard(asker, id, shard, read, on);
            }
            BackupRequest::End(id) => {
                if self.open.remove(&id).is_some() {
                    on.tell_shards(id, || SnapshotMessage::Release);
                }
                Ok(AdminAnswer::Done)
            }
        };
        on.out.answer(asker, answer);
    }

    /// `message` is given the correlation id.
    fn ask_shard(
        &mut self,
        asker: ConnectionId,
        id: u64,
        shard: ShardId,
        message: impl FnOnce(u64) -> SnapshotMessage,
        on: &mut SnapshotContext<'_>,
    ) {
        match self.renew(id, on.now.ms()) {
            Ok(_) if shard.0 < on.shards.count() => {
                let correlation_id = on.out.correlation_id();
                self.reads.insert(correlation_id, asker);
                on.out.tell_shard(shard, ShardMessage::PinnedSnapshot(id, message(correlation_id)));
            }
            known => on.out.answer(asker, known.and(Err(RequestError::UnknownPartition))),
        }
    }

    /// Whether nobody waits for an answer.
    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.reads.is_empty()
    }

    fn is_full(&self) -> bool {
        self.open.len() + self.waiting.len() >= SNAPSHOTS_MAX
    }

    fn end_unused(&mut self, limit_ms: u64, on: &mut SnapshotContext<'_>) {
        let now_ms = on.now.ms();
        for (id, _) in self.open.extract_if(.., |_, (_, used_ms)| now_ms - *used_ms > limit_ms) {
            tracing::warn!(
                "a backup has asked for nothing for {} s, so its snapshot ends",
                limit_ms / 1000
            );
            on.tell_shards(id, || SnapshotMessage::Release);
        }
    }

    fn renew(&mut self, id: u64, now_ms: u64) -> Result<&Bytes, RequestError> {
        let (snapshot, used_ms) = self.open.get_mut(&id).ok_or(RequestError::SnapshotEnded)?;
        *used_ms = now_ms;
        Ok(snapshot)
    }

    pub fn on_frozen(
        &mut self,
        shard: ShardId,
        id: u64,
        snapshot: Option<LogSnapshot>,
        now_ms: u64,
    ) {
        if let Some(Choosing { stage, has_failed, .. }) =
            self.choosing.as_mut().filter(|choosing| choosing.id == id)
            && let SnapshotStage::Freezing { frozen, awaits_slow, since_ms } = stage
            && (*awaits_slow || now_ms <= *since_ms + PROMPT_MS)
        {
            *has_failed |= snapshot.is_none();
            frozen.extend(snapshot.map(|snapshot| (shard, snapshot)));
        }
    }

    pub fn on_confirmed(&mut self, id: u64, holds: bool) {
        if let Some(Choosing { stage: SnapshotStage::Confirming(_, left), has_failed, .. }) =
            self.choosing.as_mut().filter(|choosing| choosing.id == id)
        {
            (*left, *has_failed) = (*left - 1, *has_failed || !holds);
        }
    }

    pub fn on_batches(
        &mut self,
        correlation_id: u64,
        batches: Result<Vec<Bytes>, RequestError>,
        out: &mut Envelopes,
    ) {
        if let Some(asker) = self.reads.remove(&correlation_id) {
            out.answer(asker, batches.map(AdminAnswer::Bytes));
        }
    }

    pub fn advance(&mut self, on: &mut SnapshotContext<'_>) {
        let now_ms = on.now.ms();
        self.end_unused(UNUSED_MS, on);
        while now_ms >= self.retry_ms
            && let Some(&(asker, deadline_ms)) = self.waiting.front()
        {
            let term = on.log.replica.leading().filter(|_| on.is_ready && now_ms < deadline_ms);
            let mut choosing = self.choosing.take().unwrap_or_else(|| {
                let term = term.unwrap_or(0);
                let id = term << 32 | u64::from(on.out.correlation_id() as u32);
                Choosing { id, term, stage: SnapshotStage::Settling, has_failed: false }
            });
            choosing.check_time(&mut self.slow, on);
            let answer = if choosing.has_failed || term != Some(choosing.term) {
                on.log.hold(false);
                on.tell_shards(choosing.id, || SnapshotMessage::Release);
                if term.is_some() {
                    return self.retry_ms = now_ms + RETRY_MS;
                }
                Err(if on.is_ready { RequestError::Busy } else { RequestError::MetadataReadOnly })
            } else if let Some(snapshot) = choosing.advance(&self.slow, on) {
                let length = snapshot.len();
                self.open.insert(choosing.id, (snapshot, now_ms));
                Ok(AdminAnswer::PinnedSnapshot(choosing.id, length))
            } else {
                return self.choosing = Some(choosing);
            };
            self.waiting.pop_front();
            self.slow.clear();
            on.out.answer(asker, answer);
        }
    }
}

impl Choosing {
    /// Fails the try if some shards have not frozen in time, and counts those as `slow`.
    fn check_time(&mut self, slow: &mut BTreeSet<ShardId>, on: &SnapshotContext<'_>) {
        let SnapshotStage::Freezing { frozen, awaits_slow, since_ms } = &self.stage else { return };
        let patience_ms = if *awaits_slow { SLOW_HOLD_MS } else { PROMPT_MS };
        if on.now.ms() > since_ms + patience_ms && frozen.len() < usize::from(on.shards.count()) {
            self.has_failed = true;
            slow.extend(on.shards.ids().filter(|id| !awaits_slow && !frozen.contains_key(id)));
        }
    }

    /// Returns the encoded snapshot once every log has confirmed it.
    fn advance(&mut self, slow: &BTreeSet<ShardId>, on: &mut SnapshotContext<'_>) -> Option<Bytes> {
        let (id, now_ms) = (self.id, on.now.ms());
        let freeze = |hold_ms| ShardMessage::PinnedSnapshot(id, SnapshotMessage::Freeze(hold_ms));
        if let SnapshotStage::Settling = self.stage {
            on.log.hold(true);
            let outstanding = on.log.catalog().outstanding(on.shards.ids());
            if on.log.is_idle() && on.shards.have_applied(&outstanding) {
                slow.iter().for_each(|shard| on.out.tell_shard(*shard, freeze(SLOW_HOLD_MS)));
                let frozen = BTreeMap::new();
                self.stage =
                    SnapshotStage::Freezing { frozen, awaits_slow: true, since_ms: now_ms };
            }
        }
        if let SnapshotStage::Freezing { frozen, awaits_slow: awaits_slow @ true, since_ms } =
            &mut self.stage
            && frozen.len() == slow.len()
        {
            for shard in on.shards.ids().filter(|shard| !slow.contains(shard)) {
                on.out.tell_shard(shard, freeze(PROMPT_HOLD_MS));
            }
            (*awaits_slow, *since_ms) = (false, now_ms);
        }
        match &mut self.stage {
            SnapshotStage::Freezing { frozen: all, .. }
                if all.len() == usize::from(on.shards.count()) && on.log.is_idle() =>
            {
                on.tell_shards(self.id, || SnapshotMessage::Thaw);
                let snapshot = ClusterSnapshot {
                    cluster_id: on.cluster_id,
                    unix_ms: on.now.unix_ms(),
                    catalog: on.log.replica.snapshot(on.log.catalog()),
                    shards: std::mem::take(all).into_values().collect(),
                };
                on.log.hold(false);
                on.log.confirm();
                self.stage = SnapshotStage::Confirming(snapshot, on.shards.count().into());
            }
            SnapshotStage::Confirming(snapshot, 0) if on.log.is_confirmed() => {
                return Some(encode(snapshot));
            }
            SnapshotStage::Settling
            | SnapshotStage::Freezing { .. }
            | SnapshotStage::Confirming(..) => {}
        }
        None
    }
}

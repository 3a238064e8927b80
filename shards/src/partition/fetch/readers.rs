//! Remembers what this leader has sent to those who fetch.
//!
//! A commit names an offset, and says nothing of where its group began or what it jumped over. A
//! fetch names no group. So a commit is matched with the reading of a connection of the same
//! client, and where there is none, the group is taken to have read nothing. That keeps the
//! messages.
//!
//! Some clients commit only where they were sent a message. So a first commit that shows a group to
//! have begun late is followed by a look at what its client fetches in the topic's other
//! partitions.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use fnv::FnvHashMap;

use super::messages::{Fetch, Slices};
use crate::model::{ConnectionId, GroupId, PartitionId};
use crate::partition::deliver::CommittedOffset;
use crate::partition::query::Committer;
use crate::partition::ranges::Ranges;
use crate::shard::{CursorKey, GroupReading, ShardState};

/// Beyond this many ranges of a partition, the oldest gap between them counts as sent.
const SENT_RANGES_MAX: usize = 64;

#[derive(Debug, Default)]
pub struct Readers {
    runs: BTreeMap<(PartitionId, ConnectionId), ReadRun>,
    /// The keys of `runs`, the other way round.
    partitions: BTreeSet<(ConnectionId, PartitionId)>,
    sent: FnvHashMap<PartitionId, Ranges>,
    /// The last message that an earlier leader may have sent to a group.
    inherited: FnvHashMap<PartitionId, u64>,
}

/// What a connection has read of a partition since it last jumped.
#[derive(Clone, Copy, Debug)]
struct ReadRun {
    client: u64,
    /// It began after this sequence, and has been sent everything up to `end`.
    start: u64,
    end: u64,
    /// Whether the partition had nothing after `start` when it began.
    began_at_end: bool,
    /// Whether its fetch is under way. The connection's other reads send it no messages.
    is_fetching: bool,
    /// The group that the connection last read for.
    group: Option<GroupId>,
    /// Whether that group has committed some of this run, which is then no other's.
    is_matched: bool,
}

impl Readers {
    pub fn start_serving(&mut self, state: &ShardState) {
        let filled =
            state.partitions.iter().filter(|(_, partition)| partition.last > partition.trimmed);
        let inherited = filled.map(|(id, partition)| (*id, partition.last)).collect();
        *self = Self { inherited, ..Self::default() };
    }

    pub fn asked(&mut self, fetch: &Fetch, state: &ShardState) {
        let Some(client) = fetch.client else { return };
        for &(id, from, _) in &fetch.partitions {
            let Some(partition) = state.partitions.get(&id) else { continue };
            if !(partition.trimmed + 1..=partition.last + 1).contains(&from) {
                continue;
            }
            let (start, end) = (from - 1, from - 1);
            let fresh = ReadRun {
                client,
                start,
                end,
                began_at_end: start == partition.last,
                is_fetching: true,
                group: None,
                is_matched: false,
            };
            let run = self.runs.entry((id, fetch.connection)).or_insert_with(|| {
                self.partitions.insert((fetch.connection, id));
                fresh
            });
            let goes_on = start == run.end || (run.start + 1..run.end).contains(&start);
            *run = match goes_on && run.client == client {
                true => ReadRun { is_fetching: true, ..*run },
                false => ReadRun { group: run.group, ..fresh },
            };
        }
    }

    pub fn answered(&mut self, connection: ConnectionId, slices: &Slices) {
        for (id, slice) in slices {
            if let Some(run) = self.runs.get_mut(&(*id, connection))
                && std::mem::take(&mut run.is_fetching)
                && let Some(batch) = slice.as_ref().ok().and_then(|slice| slice.batches.last())
                && batch.header.last() > run.end
            {
                let sent = self.sent.entry(*id).or_default();
                sent.insert(run.end + 1, batch.header.last());
                sent.coarsen(SENT_RANGES_MAX);
                run.end = batch.header.last();
            }
        }
    }

    /// What a group has read on its way to a commit.
    pub fn reading(
        &mut self,
        CursorKey { partition: id, group }: CursorKey,
        committer: Committer,
        committed_offset: &CommittedOffset,
        state: &ShardState,
    ) -> GroupReading {
        let partition = &state.partitions[&id];
        let Some(ack_state) = partition.groups.get(&group) else { return GroupReading::default() };
        let offset = committed_offset.floor(partition.last);
        let is_first = ack_state.committed_offset.is_none();
        let could_be_its = |run: &&mut ReadRun| {
            let is_free = !run.is_matched && (is_first || run.start == ack_state.floor);
            run.client == committer.client
                && (run.start..=run.end).contains(&offset)
                && (is_free || run.group == Some(group))
        };
        let runs = self.runs.range_mut(connections_of(id)).map(|(_, run)| run);
        // Of several, the latest start leaves the most messages for others.
        let run = runs.filter(could_be_its).max_by_key(|run| (run.group == Some(group), run.start));
        let start = match &run {
            Some(run) if is_first => Some(run.start),
            None if is_first => Some(offset),
            // Its consumer has gone back to before where the group began.
            Some(run) if run.group == Some(group) && run.start < ack_state.start => Some(run.start),
            _ => None,
        };
        // A tool that moves a group is no member, has no record's epoch, and fetches nothing.
        let is_consumer = committer.is_member || committed_offset.epoch >= 0 || run.is_some();
        if let Some(run) = run {
            (run.group, run.is_matched) = (Some(group), true);
        }
        let inherited = self.inherited.get(&id).copied().filter(|_| is_consumer);
        let known = ack_state.floor.max(start.unwrap_or(0)).max(inherited.unwrap_or(0));
        let skipped = self.sent.entry(id).or_default().gaps(known + 1, offset).collect();
        GroupReading { start, skipped }
    }

    fn runs_in(&self, id: PartitionId) -> impl Iterator<Item = &ReadRun> {
        self.runs.range(connections_of(id)).map(|(_, run)| run)
    }

    /// After [`Readers::reading`], whether that was for the first commit of a group that began
    /// late. In a partition that was empty, the start is the end too.
    pub fn began_late(&self, cursor: CursorKey, state: &ShardState) -> bool {
        let trimmed = state.partitions[&cursor.partition].trimmed;
        let is_its = |run: &&ReadRun| run.is_matched && run.group == Some(cursor.group);
        let mut runs = self.runs_in(cursor.partition).filter(is_its);
        state.ack_state(cursor).is_some_and(|ack_state| ack_state.committed_offset.is_none())
            && runs.any(|run| run.began_at_end || run.start > trimmed)
    }

    /// Where a client began, if each of its connections that could be the group's began at the end.
    /// Many consumers share a `client.id`, and one that reads from the start must keep its hold.
    pub fn start_at_end(&self, cursor: CursorKey, client: u64) -> Option<u64> {
        let could_be_its = |run: &&ReadRun| {
            run.client == client && (!run.is_matched || run.group == Some(cursor.group))
        };
        let runs = self.runs_in(cursor.partition).filter(could_be_its);
        // `None` is the least.
        runs.map(|run| run.began_at_end.then_some(run.start)).min()?
    }

    pub fn connections(&self) -> impl Iterator<Item = ConnectionId> {
        self.partitions.iter().map(|(connection, _)| *connection)
    }

    pub fn close(&mut self, connection: ConnectionId) {
        let all = (connection, PartitionId(0))..=(connection, PartitionId(u64::MAX));
        for (_, id) in self.partitions.extract_if(all, |_| true) {
            self.runs.remove(&(id, connection));
        }
    }

    pub fn forget_partition(&mut self, id: PartitionId) {
        for ((_, connection), _) in self.runs.extract_if(connections_of(id), |_, _| true) {
            self.partitions.remove(&(connection, id));
        }
        self.sent.remove(&id);
        self.inherited.remove(&id);
    }
}

/// The keys of one partition, in a tree by partition and connection.
pub fn connections_of(id: PartitionId) -> Range<(PartitionId, ConnectionId)> {
    (id, ConnectionId::new(0, 0))..(PartitionId(id.0.saturating_add(1)), ConnectionId::new(0, 0))
}

//! Serves those who read a partition with no group, and wakes them when it has more.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use fnv::FnvHashMap;

use super::messages::{Fetch, Slice, Slices};
use super::readers::{Readers, connections_of};
use crate::content::kafka::Converter;
use crate::messages::{ReplyTo, ToConnection};
use crate::model::{ConnectionId, PartitionId, RequestError};
use crate::partition::cache::{Purpose, Read, Tail};
use crate::partition::deliver::ReadResult;
use crate::shard::{Outgoing, ShardState};

/// However many partitions have data, a read from disk gets this much.
const READ_MIN_BYTES: usize = 32 << 10;
const PROBING_BYTES: usize = 256 << 10;
/// A partition's new batches are kept in memory for so many seconds after it was fetched.
const FOLLOWED_TICKS: u8 = 10;

#[derive(Debug, Default)]
pub struct Fetches {
    /// Those that wait for the disk. A connection has one at most.
    reading: BTreeMap<ConnectionId, ReadingFetch>,
    /// Those of them that have reads to start, oldest first.
    queue: VecDeque<ConnectionId>,
    watchers: BTreeSet<(PartitionId, ConnectionId)>,
    watches: BTreeMap<ConnectionId, Vec<(PartitionId, u64)>>,
    /// For how many more ticks each partition is followed, and where it was last fetched from.
    followed: FnvHashMap<PartitionId, (u8, u64)>,
    pub readers: Readers,
}

#[derive(Debug)]
struct ReadingFetch {
    reply_to: ReplyTo,
    slices: Slices,
    unstarted: VecDeque<Read>,
    in_flight: usize,
    /// What its reads may yet bring. Each brings a whole batch, however little it asked for.
    room_bytes: usize,
    /// Whether it has so little room that its first read goes alone, to show how large batches are.
    is_probing: bool,
}

/// What a fetch may use of its shard.
pub struct FetchContext<'a> {
    pub state: &'a ShardState,
    pub tail: &'a Tail,
    /// Why fetches are refused, if they are. A shard that is not serving may be behind what its
    /// clients have already seen.
    pub error: Option<RequestError>,
    /// How far the shard's clock is past the wall clock.
    pub ahead_us: i64,
}

impl Fetches {
    pub fn begin(
        &mut self,
        correlation_id: u64,
        fetch: Fetch,
        on: FetchContext<'_>,
        out: &mut Outgoing,
    ) {
        self.readers.asked(&fetch, on.state);
        let Fetch { connection, partitions, max_bytes: mut room, .. } = fetch;
        let next = |id, from: u64| {
            let partition = on.state.partitions.get(&id)?;
            partition.readable_from(from).filter(|_| from > partition.trimmed)
        };
        let with_data =
            partitions.iter().filter(|(id, from, _)| next(*id, *from).is_some()).count();
        let share = (room / with_data.max(1)).max(READ_MIN_BYTES);
        let (mut slices, mut unstarted) = (Vec::with_capacity(partitions.len()), VecDeque::new());
        for (id, from, max_bytes) in partitions {
            let known = on.state.partitions.get(&id).ok_or(RequestError::UnknownTopic);
            let mut slice = on.error.map_or(known, Err).map(|known| Slice {
                trimmed: known.trimmed,
                last: known.last,
                time_lead_ms: known.time_lead_ms.saturating_add_signed(on.ahead_us / 1000 + 1),
                forks: on.state.timelines.forks(id),
                ..Slice::default()
            });
            if let Ok(Slice { batches, converter, .. }) = &mut slice
                && max_bytes > 0
            {
                self.followed.insert(id, (FOLLOWED_TICKS, from));
                // While the disk is read, a pass may remove a copy, and the state then forgets it.
                if on.state.is_compacted(id.topic()) {
                    converter.hidden = on.state.partitions[&id].copies(from, u64::MAX);
                }
                let (max_bytes, mut bytes) = (max_bytes.min(share).min(room), 0);
                let mut wanted = next(id, from);
                while let Some(from) = wanted.filter(|_| bytes < max_bytes) {
                    if let Some(batch) = on.tail.find(id, from) {
                        (bytes, wanted) =
                            (bytes + batch.record().len(), next(id, batch.header.last() + 1));
                        batches.push(batch.clone());
                    } else if bytes == 0 {
                        let (stream, at) = (id.stream(), slices.len());
                        let purpose = Purpose::Fetch(connection, at);
                        unstarted.push_back(Read { stream, from, max_bytes, purpose });
                        bytes = max_bytes;
                    } else {
                        break;
                    }
                }
                room = room.saturating_sub(bytes);
            }
            slices.push((id, slice));
        }
        let reply_to = ReplyTo::new(connection, correlation_id);
        if unstarted.is_empty() {
            return out.reply(reply_to, self.answer(connection, slices, on.state));
        }
        let room_bytes = room + unstarted.iter().map(|read| read.max_bytes).sum::<usize>();
        let is_probing = room_bytes <= PROBING_BYTES;
        let fetch =
            ReadingFetch { reply_to, slices, unstarted, in_flight: 0, room_bytes, is_probing };
        self.reading.insert(connection, fetch);
        self.queue.push_back(connection);
    }

    pub fn poll_read(&mut self) -> Option<Read> {
        loop {
            if let Some(fetch) = self.reading.get_mut(self.queue.front()?)
                && !(fetch.is_probing && fetch.in_flight > 0)
                && let Some(read) = fetch.unstarted.pop_front()
            {
                fetch.in_flight += 1;
                return Some(read);
            }
            self.queue.pop_front();
        }
    }

    pub fn loaded(
        &mut self,
        (connection, at): (ConnectionId, usize),
        result: ReadResult,
        state: &ShardState,
        out: &mut Outgoing,
    ) {
        let Some(fetch) = self.reading.get_mut(&connection) else { return };
        let bytes = result.iter().flatten().map(|batch| batch.record().len()).sum();
        (fetch.in_flight, fetch.room_bytes) =
            (fetch.in_flight - 1, fetch.room_bytes.saturating_sub(bytes));
        if fetch.room_bytes == 0 {
            fetch.unstarted.clear();
        } else if std::mem::take(&mut fetch.is_probing) {
            self.queue.push_front(connection);
        }
        let (id, slice) = &mut fetch.slices[at];
        match (result, slice.as_mut(), state.partitions.get(id)) {
            // The partition may have moved on at both ends.
            (Ok(batches), Ok(slice), Some(known)) => {
                (slice.trimmed, slice.last, slice.batches) = (known.trimmed, known.last, batches);
            }
            (Err(error), ..) => *slice = Err(error),
            _ => *slice = Err(RequestError::Busy),
        }
        if fetch.in_flight == 0
            && fetch.unstarted.is_empty()
            && let Some(ReadingFetch { reply_to, slices, .. }) = self.reading.remove(&connection)
        {
            out.reply(reply_to, self.answer(connection, slices, state));
        }
    }

    /// Hides the redriven copies, which are for one group alone, and the withdrawn dead letters.
    fn answer(&mut self, to: ConnectionId, mut slices: Slices, state: &ShardState) -> ToConnection {
        self.readers.answered(to, &slices);
        for (id, slice) in &mut slices {
            let (Ok(slice), Some(partition)) = (slice, state.partitions.get(id)) else { continue };
            let Some((first, last)) = slice.batches.first().zip(slice.batches.last()) else {
                continue;
            };
            let (first, last) = (first.header.first, last.header.last());
            // A copy that was trimmed during the read is forgotten too, and must be out of range.
            slice.trimmed = partition.trimmed;
            let Converter { is_compacted, hidden } = &mut slice.converter;
            *is_compacted = state.is_compacted(id.topic());
            hidden.retain(|sequence| *sequence <= last);
            hidden.extend(partition.copies(first, last));
            hidden.sort_unstable();
            hidden.dedup();
        }
        ToConnection::Fetched(slices)
    }

    pub fn watch(
        &mut self,
        connection: ConnectionId,
        seen: Vec<(PartitionId, u64)>,
        state: &ShardState,
        out: &mut Outgoing,
    ) {
        self.unwatch(connection);
        if seen.iter().any(|(id, last)| state.last_of(*id) != Some(*last)) {
            return out.send(connection, ToConnection::Appended);
        }
        self.watchers.extend(seen.iter().map(|(id, _)| (*id, connection)));
        self.watches.insert(connection, seen);
    }

    fn unwatch(&mut self, connection: ConnectionId) {
        for (id, _) in self.watches.remove(&connection).unwrap_or_default() {
            self.watchers.remove(&(id, connection));
        }
    }

    /// A partition has more, or is gone.
    #[inline]
    pub fn changed(&mut self, id: PartitionId, out: &mut Outgoing) {
        while let Some(&(_, connection)) = self.watchers.range(connections_of(id)).next() {
            self.unwatch(connection);
            out.send(connection, ToConnection::Appended);
        }
    }

    #[inline]
    pub fn is_followed(&self, id: PartitionId) -> bool {
        !self.followed.is_empty() && self.followed.contains_key(&id)
    }

    /// Whether the partition's last fetch began after this message.
    pub fn has_passed(&self, id: PartitionId, sequence: u64) -> bool {
        self.followed.get(&id).is_some_and(|(_, from)| *from > sequence)
    }

    /// Once a second.
    pub fn tick(&mut self) {
        self.followed.retain(|_, (ticks, _)| {
            *ticks -= 1;
            *ticks > 0
        });
    }

    /// Wakes every watcher, to be told where the leader is.
    pub fn step_down(&mut self, out: &mut Outgoing) {
        self.watchers.clear();
        for connection in std::mem::take(&mut self.watches).into_keys() {
            out.send(connection, ToConnection::Appended);
        }
    }

    pub fn connections(&self) -> impl Iterator<Item = ConnectionId> {
        self.watches.keys().chain(self.reading.keys()).copied().chain(self.readers.connections())
    }

    pub fn close(&mut self, connection: ConnectionId) {
        self.readers.close(connection);
        self.unwatch(connection);
        self.reading.remove(&connection);
    }
}

//! Serves those who read a partition with no group, and wakes them when it has more.

use std::collections::{BTreeMap, VecDeque};

use fnv::FnvHashMap;

use super::messages::{Fetch, Slice, Slices};
use super::readers::Readers;
use super::watchers::Watchers;
use crate::content::kafka::Converter;
use crate::messages::{ReplyTo, ToConnection};
use crate::model::{ConnectionId, PartitionId, RequestError};
use crate::partition::cache::{Purpose, Read, SweepId, Sweeps, Tail, Want};
use crate::partition::deliver::ReadResult;
use crate::shard::{Outgoing, ShardState};

/// However many partitions have data, a read from disk gets this much.
const READ_MIN_BYTES: usize = 32 << 10;
/// Sweeps leave this part of a fetch to the partitions that they do not serve.
const UNSWEPT_SHARE: usize = 8;
const PROBING_BYTES: usize = 256 << 10;
/// A partition's new batches are kept in memory for so many seconds after it was fetched.
const FOLLOWED_TICKS: u8 = 10;

#[derive(Debug, Default)]
pub struct Fetches {
    /// Those that wait for the disk. A connection has one at most.
    reading: BTreeMap<ConnectionId, ReadingFetch>,
    /// Those of them that have reads to start, oldest first.
    queue: VecDeque<ConnectionId>,
    /// Those that wait for a sweep, each with the id of that.
    sweeping: BTreeMap<ConnectionId, (ReplyTo, Fetch, SweepId)>,
    pub watchers: Watchers,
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

/// The partitions of a fetch that the tail does not have.
struct Misses {
    wants: Vec<Want>,
    /// Where each is in the fetch.
    places: Vec<usize>,
    /// The most that one partition gets, unless it is swept.
    share: usize,
    /// What the fetch may still bring.
    room: usize,
}

/// What a fetch may use of its shard.
pub struct FetchContext<'a> {
    pub state: &'a ShardState,
    pub tail: &'a Tail,
    pub sweeps: &'a mut Sweeps,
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
        on: &mut FetchContext<'_>,
        out: &mut Outgoing,
    ) {
        self.readers.asked(&fetch, on.state);
        let may_sweep = fetch.client.is_some();
        self.serve(ReplyTo::new(fetch.connection, correlation_id), fetch, may_sweep, on, out);
    }

    /// Goes on with the fetches whose sweeps have brought something, or have ended.
    pub fn resume(&mut self, on: &mut FetchContext<'_>, out: &mut Outgoing) {
        let ready = self.sweeping.extract_if(.., |_, (_, _, id)| !on.sweeps.is_busy(*id));
        for (_, (reply_to, fetch, _)) in Vec::from_iter(ready) {
            self.serve(reply_to, fetch, false, on, out);
        }
    }

    /// Answers from memory, or waits for a sweep, or has each partition read by itself.
    fn serve(
        &mut self,
        reply_to: ReplyTo,
        fetch: Fetch,
        may_sweep: bool,
        on: &mut FetchContext<'_>,
        out: &mut Outgoing,
    ) {
        let connection = fetch.connection;
        let (mut slices, Misses { mut wants, places, share, mut room }) =
            self.take_tail(&fetch, on);
        // What compaction has replaced is still in the segments.
        let is_sweepable = |want: &Want| on.state.is_in_segments(want.partition, want.from);
        if !wants.is_empty() && wants.iter().all(is_sweepable) {
            on.sweeps.serve_fetch(&mut wants, room - room / UNSWEPT_SHARE);
            if room > 0 && wants.iter().all(|want| want.batches.is_empty()) {
                let starts = || wants.iter().map(|want| (want.partition, want.from)).collect();
                let sweep = on.sweeps.urge(&wants);
                if let Some(id) =
                    sweep.or_else(|| may_sweep.then(|| on.sweeps.begin(starts(), false))?)
                {
                    self.sweeping.insert(connection, (reply_to, fetch, id));
                    return;
                }
            }
        }
        let swept = wants.iter().flat_map(|want| &want.batches);
        let swept_bytes: usize = swept.map(|batch| batch.record().len()).sum();
        room = room.saturating_sub(swept_bytes);
        let (room_bytes, mut unstarted) = (room, VecDeque::new());
        for (at, want) in places.into_iter().zip(wants) {
            if let (Ok(slice), false) = (&mut slices[at].1, want.batches.is_empty()) {
                slice.batches = want.batches;
            } else if room > 0 && !(swept_bytes > 0 && on.sweeps.will_serve(&want)) {
                let (stream, max_bytes) =
                    (want.partition.stream(), want.max_bytes.min(share).min(room));
                let purpose = Purpose::Fetch(connection, at);
                unstarted.push_back(Read { stream, from: want.from, max_bytes, purpose });
                room -= max_bytes;
            }
        }
        if unstarted.is_empty() {
            return out.reply(reply_to, self.answer(connection, slices, on.state));
        }
        let is_probing = room_bytes <= PROBING_BYTES;
        let fetch =
            ReadingFetch { reply_to, slices, unstarted, in_flight: 0, room_bytes, is_probing };
        self.reading.insert(connection, fetch);
        self.queue.push_back(connection);
    }

    /// Each partition's slice with what the tail has of it, and what has to come from the disk.
    fn take_tail(&mut self, fetch: &Fetch, on: &FetchContext<'_>) -> (Slices, Misses) {
        let next = |id, from: u64| {
            let partition = on.state.partitions.get(&id)?;
            partition.readable_from(from).filter(|_| from > partition.trimmed)
        };
        let firsts = Vec::from_iter(fetch.partitions.iter().map(|&(id, from, _)| next(id, from)));
        let share = (fetch.max_bytes / firsts.iter().flatten().count().max(1)).max(READ_MIN_BYTES);
        // The tail must leave room for those that are behind.
        let (mut room, mut left) = (fetch.max_bytes, fetch.max_bytes);
        let (mut slices, mut wants, mut places) = (Slices::new(), Vec::new(), Vec::new());
        slices.reserve(firsts.len());
        for (&(id, from, max_bytes), first) in fetch.partitions.iter().zip(firsts) {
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
                let (most, mut bytes) = (max_bytes.min(share).min(left), 0);
                let first = first.filter(|_| room > 0);
                let mut cached =
                    first.into_iter().flat_map(|from| on.tail.onwards(id, from)).peekable();
                if let (Some(from), None) = (first, cached.peek()) {
                    wants.push(Want::new(id, from, max_bytes));
                    places.push(slices.len());
                    left -= most;
                }
                while let Some(batch) = cached.next_if(|_| bytes < most) {
                    bytes += batch.record().len();
                    batches.push(batch.clone());
                }
                (room, left) = (room.saturating_sub(bytes), left.saturating_sub(bytes));
            }
            slices.push((id, slice));
        }
        (slices, Misses { wants, places, share, room })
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

    #[inline]
    pub fn is_followed(&self, id: PartitionId) -> bool {
        !self.followed.is_empty() && self.followed.contains_key(&id)
    }

    /// Whether the partition's last fetch began after this message, or nobody fetches it.
    pub fn has_passed(&self, id: PartitionId, sequence: u64) -> bool {
        self.followed.get(&id).is_none_or(|(_, from)| *from > sequence)
    }

    /// Once a second.
    pub fn tick(&mut self) {
        self.followed.retain(|_, (ticks, _)| {
            *ticks -= 1;
            *ticks > 0
        });
    }

    pub fn connections(&self) -> impl Iterator<Item = ConnectionId> {
        let waiting = self.reading.keys().chain(self.sweeping.keys()).copied();
        waiting.chain(self.watchers.connections()).chain(self.readers.connections())
    }

    pub fn close(&mut self, connection: ConnectionId) {
        self.readers.close(connection);
        self.watchers.unwatch(connection);
        self.reading.remove(&connection);
        self.sweeping.remove(&connection);
    }
}

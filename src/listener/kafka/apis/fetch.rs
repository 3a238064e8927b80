//! Fetch: reads batches, and waits for more if there are too few.

use mortarmq_shards::content::kafka::record_batch;
use mortarmq_shards::partition::fetch::Slice;

use crate::auth::Grant;
use crate::listener::kafka::codec::{Parsed, Reader, Writer, drop_repeats, partitions};
use crate::listener::kafka::epochs;
use crate::listener::kafka::fault::{Code, Fault, Outcome};
use crate::listener::kafka::partitions::{
    Located, Location, SliceMap, check_leader, confirm, locate, located, read, watch,
};
use crate::listener::session::Port;

/// The cap on a response, whatever the client asks for, is a share of the memory budget within this
/// range. Only its first batch can be larger.
const RESPONSE_MAX_BYTES: (u64, u64) = (4 << 20, 16 << 20);
const BUDGET_SHARE: u64 = 64;
/// A wait that brings nothing ends up to a twentieth late, and at most this late, so that idle
/// consumers wake the executor together.
const GRAIN_MAX_MS: u64 = 25;
const DIVERGING_EPOCH_TAG: u8 = 0;
/// The first version that is sent control records. Some clients that use an older one would hand
/// them to the application.
const MARKERS_SINCE: i16 = 5;

struct Wanted {
    leader_epoch: i32,
    offset: i64,
    /// The epoch of the record before `offset`, or -1.
    fetched_epoch: i32,
    max_bytes: usize,
}

impl Wanted {
    /// Where the consumer's last epoch ends, if it has read beyond that.
    fn divergence(&self, slice: &Slice) -> Option<(i32, i64)> {
        epochs::end_of(self.fetched_epoch, slice).filter(|(_, end)| *end < self.offset)
    }
}

pub async fn fetch(port: &Port, client: u64, r: &mut Reader<'_>, w: &mut Writer) -> Parsed {
    let share = port.shared.policy.memory_max_bytes / BUDGET_SHARE;
    let cap = share.clamp(RESPONSE_MAX_BYTES.0, RESPONSE_MAX_BYTES.1) as usize;
    let size = |r: &mut Reader<'_>| (r.i32().max(0) as usize).min(cap);
    let (_replica, wait_ms, min_bytes, max_bytes, _isolation) =
        (r.i32(), r.i32(), size(r), size(r), r.i8());
    let (session, _epoch) = r.since(7, |r| (r.i32(), r.i32())).unwrap_or_default();
    let mut topics = r.topics(|r| {
        let (leader_epoch, offset) = (r.since(9, Reader::i32).unwrap_or(-1), r.i64());
        let (fetched_epoch, _start) =
            (r.since(12, Reader::i32).unwrap_or(-1), r.since(5, Reader::i64));
        Wanted { leader_epoch, offset, fetched_epoch, max_bytes: size(r) }
    });
    let _forgotten = r.since(7, |r| r.structs(|r| (r.string(), r.array(Reader::i32))));
    let _rack = r.since(11, Reader::string);
    r.finish()?;
    if session != 0 {
        w.throttle(0).i16(Code::FetchSessionIdNotFound as i16).i32(0).empty_array();
        return Ok(());
    }

    drop_repeats(&mut topics);
    // The first partitions can fill the response, so their order is rotated on every fetch.
    let turn = port.turn.replace(port.turn.get().wrapping_add(1));
    let rounds = turn / rotate(&mut topics, turn);
    topics.iter_mut().for_each(|(_, partitions)| _ = rotate(partitions, rounds));
    let wait_ms = wait_ms.max(0) as u64;
    let grain_ms = (wait_ms / 20).clamp(1, GRAIN_MAX_MS);
    let deadline_ms = (port.now_ms.get() + wait_ms).next_multiple_of(grain_ms);
    let topics = locate(port, topics, Grant::Consume).await;
    let slices = gather(port, client, &topics, (min_bytes, max_bytes), deadline_ms).await;

    let mut written = 0;
    w.throttle(0).since(7, |w| w.i16(0).i32(0)).topics(topics, |w, partition| {
        let found = find(port, &partition, &slices);
        let known = partition.as_ref().ok().and_then(|((_, id), _)| slices[id].as_ref().ok());
        let (start, end) =
            known.map_or((-1, -1), |slice| (slice.trimmed as i64, slice.last as i64));
        w.code(&found)
            .i64(end)
            .i64(end)
            .since(5, |w| w.i64(start))
            .empty_array()
            .since(11, |w| w.i32(-1));
        let divergence = found.as_ref().ok().and_then(|(wanted, slice)| wanted.divergence(slice));
        written += w.bytes_with(|w| {
            if let (Ok((wanted, slice)), None) = (found, divergence) {
                let room = wanted.max_bytes.min(max_bytes.saturating_sub(written));
                write_batches(w, slice, room, written == 0);
            }
        });
        match divergence {
            Some((epoch, end)) => w.tag(DIVERGING_EPOCH_TAG, |w| w.i32(epoch).i64(end).tags()),
            None => w,
        }
    });
    Ok(())
}

/// Writes the batches that fit `room`. The one that `is_first` in the response goes whatever its
/// size, or its consumer would be stuck.
fn write_batches(w: &mut Writer, slice: &Slice, room: usize, is_first: bool) {
    let (start, mut last_gap) = (w.written_bytes(), None);
    for batch in slice.batches.iter().filter(|_| room > 0 || is_first) {
        let (used, before, last) = (w.written_bytes() - start, w.out.len(), batch.header.last());
        let fits = |bytes: usize| used + bytes <= room || (is_first && used == 0);
        if let Some(stored) = record_batch(batch) {
            let (head, rest) = stored.placed(batch.header.first - 1, slice.forks.timeline_of(last));
            if !fits(head.len() + rest.len()) {
                break;
            }
            w.out.extend_from_slice(&head);
            w.lend(batch.record(), rest);
            last_gap = None;
            continue;
        }
        let ends_in_gap = slice.converter.as_kafka(batch, &mut w.out);
        epochs::set_batch_epochs(&mut w.out[before..], last, &slice.forks);
        if !fits(w.out.len() - before) {
            w.out.truncate(before);
            break;
        }
        last_gap = ends_in_gap.then_some((batch, before));
    }
    if let Some((batch, before)) = last_gap.filter(|_| w.version >= MARKERS_SINCE) {
        w.out.truncate(before);
        slice.converter.as_kafka_with_marker(batch, &mut w.out);
        epochs::set_batch_epochs(&mut w.out[before..], batch.header.last(), &slice.forks);
    }
}

/// Rotates the items left by `turn`. Returns their number, or 1 if there are none.
fn rotate<T>(items: &mut [T], turn: usize) -> usize {
    let count = items.len().max(1);
    items.rotate_left(turn % count);
    count
}

async fn gather(
    port: &Port,
    client: u64,
    topics: &Located<'_, Wanted>,
    (min_bytes, max_bytes): (usize, usize),
    deadline_ms: u64,
) -> SliceMap {
    let mut is_confirmed = false;
    let max_bytes = max_bytes.min(located(topics).map(|(_, wanted)| wanted.max_bytes).sum());
    loop {
        let wanted = located(topics).map(|(location, wanted)| {
            (*location, wanted.offset.max(-1).wrapping_add(1) as u64, wanted.max_bytes.max(1))
        });
        let mut slices = read(port, Some(client), wanted, max_bytes.max(1), deadline_ms).await;
        let ends = || {
            located(topics).filter_map(|(location, wanted)| {
                Some((*location, wanted, slices[&location.1].as_ref().ok()?))
            })
        };
        // OFFSET_OUT_OF_RANGE resets a consumer, so it must not come from a leader that is out of
        // date.
        let beyond: Vec<_> = ends()
            .filter(|(_, wanted, slice)| wanted.offset > slice.last as i64)
            .map(|(location, ..)| location)
            .collect();
        if !beyond.is_empty() && !std::mem::replace(&mut is_confirmed, true) {
            let Err(error) = confirm(port, beyond.iter().copied().collect()).await else {
                continue;
            };
            slices.extend(beyond.into_iter().map(|(_, id)| (id, Err(error))));
            return slices;
        }
        let has_error = partitions(topics).any(|partition| find(port, partition, &slices).is_err())
            || ends().any(|(_, wanted, slice)| wanted.divergence(slice).is_some());
        let is_cut_short = ends().any(|(.., slice)| {
            slice.batches.last().is_some_and(|batch| batch.header.last() < slice.last)
        });
        let is_enough = port.held_bytes.get() >= min_bytes || is_cut_short || slices.is_empty();
        let is_late = port.now_ms.get() >= deadline_ms;
        let seen = ends().map(|(location, _, slice)| (location, slice.last));
        if has_error || is_enough || is_late || !watch(port, seen, deadline_ms).await {
            return slices;
        }
    }
}

fn find<'a>(
    port: &Port,
    partition: &'a Outcome<(Location, Wanted)>,
    slices: &'a SliceMap,
) -> Outcome<(&'a Wanted, &'a Slice)> {
    let ((shard, id), wanted) = partition.as_ref().map_err(Fault::clone)?;
    check_leader(port, *shard)?;
    let slice = slices[id].as_ref().map_err(|error| Fault::of_partition(*error))?;
    epochs::check(port, wanted.leader_epoch, &slice.forks)?;
    let is_in_range = (slice.trimmed as i64..=slice.last as i64).contains(&wanted.offset);
    if !is_in_range && wanted.divergence(slice).is_none() {
        return Err(Code::OffsetOutOfRange.into());
    }
    Ok((wanted, slice))
}

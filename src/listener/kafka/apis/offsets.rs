//! The ends of a partition, the offset for a time, and deleting up to an offset.

use std::collections::BTreeSet;

use mortarmq_shards::content::kafka::{Record, record_batch};
use mortarmq_shards::partition::fetch::Slice;
use mortarmq_shards::partition::query::{Query, QueryAnswer};

use crate::auth::Grant;
use crate::listener::kafka::codec::{ByTopic, Parsed, Reader, Writer, map_partitions};
use crate::listener::kafka::decompress::decompress;
use crate::listener::kafka::epochs;
use crate::listener::kafka::fault::{Code, Fault, Outcome};
use crate::listener::kafka::partitions::{Located, Location, confirm, locate, located, read};
use crate::listener::session::Port;

const LATEST: i64 = -1;
const EARLIEST: i64 = -2;
const MAX_TIMESTAMP: i64 = -3;
const SEARCH_BYTES: usize = 512 << 10;

/// Adds each partition's start and end, as a slice with no batches.
async fn with_ends<'a, T>(port: &Port, topics: Located<'a, T>) -> Located<'a, (T, Slice)> {
    let ends = BTreeSet::from_iter(located(&topics).map(|(location, _)| (*location, 0, 0)));
    let slices = read(port, None, ends, 0, 0).await;
    map_partitions(topics, |_, _, partition| {
        let (location, fields) = partition?;
        let slice = slices[&location.1].as_ref().map_err(|error| Fault::of_partition(*error))?;
        let (batches, converter, forks) = (Vec::new(), Default::default(), slice.forks.clone());
        Ok((location, (fields, Slice { batches, converter, forks, ..*slice })))
    })
}

/// Runs `work` on each partition in turn, keeping the errors that are already there.
async fn each<'a, T, U>(
    topics: ByTopic<'a, Outcome<T>>,
    work: impl AsyncFn(T) -> Outcome<U>,
) -> ByTopic<'a, Outcome<U>> {
    let mut done = Vec::new();
    for (name, partitions) in topics {
        let mut results = Vec::new();
        for (number, partition) in partitions {
            results.push((number, async { work(partition?).await }.await));
        }
        done.push((name, results));
    }
    done
}

pub async fn list(port: &Port, r: &mut Reader<'_>, w: &mut Writer) -> Parsed {
    let (_replica, _isolation) = (r.i32(), r.since(2, Reader::i8));
    let topics = r.topics(|r| (r.since(4, Reader::i32).unwrap_or(-1), r.i64()));
    r.finish()?;
    let topics = with_ends(port, locate(port, topics, Grant::See).await).await;
    let found = each(topics, async |(location, ((known_epoch, time_ms), ends))| {
        epochs::check(port, known_epoch, &ends.forks)?;
        let found = match time_ms {
            LATEST => Some((-1, ends.last as i64)),
            EARLIEST => Some((-1, ends.trimmed as i64)),
            MAX_TIMESTAMP => search(port, location, &ends, None).await?,
            0.. => search(port, location, &ends, Some(time_ms)).await?,
            _ => return Err(Code::UnsupportedVersion.into()),
        };
        Ok(found.map(|(time_ms, offset)| (time_ms, offset, epochs::at_offset(&ends.forks, offset))))
    });
    w.throttle(2).topics(found.await, |w, found| {
        let (time_ms, offset, epoch) =
            found.as_ref().ok().copied().flatten().unwrap_or((-1, -1, -1));
        w.code(&found).i64(time_ms).i64(offset).since(4, |w| w.i32(epoch))
    });
    Ok(())
}

/// The timestamp and offset of the first record at or after `time_ms`, or with `None`, of the
/// record with the highest timestamp. Timestamps are not sorted, so it scans from the first batch
/// that can hold a match.
async fn search(
    port: &Port,
    location: Location,
    ends: &Slice,
    time_ms: Option<i64>,
) -> Outcome<Option<(i64, i64)>> {
    let appended_us =
        (time_ms.unwrap_or(0) as u64).saturating_sub(ends.time_lead_ms).saturating_mul(1000);
    let answers = port.query([(location.1, Query::Locate(appended_us))]).await;
    let mut next = match answers.map_err(Fault::of_partition)?[..] {
        [QueryAnswer::Next(next)] => next.max(ends.trimmed + 1),
        _ => ends.trimmed + 1,
    };
    let (mut found, mut least_ms) = (None, time_ms.unwrap_or(i64::MIN));
    while next <= ends.last {
        let slices =
            read(port, None, [(location, next, SEARCH_BYTES)], SEARCH_BYTES, u64::MAX).await;
        let slice = slices[&location.1].as_ref().map_err(|error| Fault::of_partition(*error))?;
        let from = next;
        next = match slice.batches.last() {
            Some(batch) => batch.header.last() + 1,
            None if slice.trimmed >= next => slice.trimmed + 1,
            None => break,
        };
        for batch in &slice.batches {
            let foreign = record_batch(batch);
            if foreign.is_some_and(|kafka_batch| kafka_batch.max_time_ms() < least_ms) {
                continue;
            }
            let mut consider = |sequence: u64, record: &Record<'_>| {
                if sequence >= from && record.time_ms >= least_ms && time_ms.and(found).is_none() {
                    found = Some((record.time_ms, sequence as i64 - 1));
                    least_ms = record.time_ms.saturating_add(1);
                }
            };
            match foreign {
                Some(kafka_batch) => (batch.header.first..)
                    .zip(kafka_batch.records(&decompress(port, kafka_batch).await?.0))
                    .for_each(|(at, record)| consider(at, &record)),
                None => slice.converter.each_record(batch, consider),
            }
            if time_ms.and(found).is_some() {
                return Ok(found);
            }
        }
    }
    Ok(found)
}

/// An answer from a leader that is out of date would move a consumer back, so the leader is
/// confirmed.
pub async fn for_leader_epoch(port: &Port, r: &mut Reader<'_>, w: &mut Writer) -> Parsed {
    let (_replica, topics) = (r.since(3, Reader::i32), r.topics(|r| (r.i32(), r.i32())));
    r.finish()?;
    let topics = locate(port, topics, Grant::See).await;
    let confirmed = confirm(port, located(&topics).map(|(location, _)| *location).collect()).await;
    w.throttle(0).structs(with_ends(port, topics).await, |w, (name, partitions)| {
        w.string(name).structs(partitions, |w, (number, partition)| {
            let found = partition.and_then(|(_, ((known_epoch, epoch), ends))| {
                confirmed.map_err(Fault::of_partition)?;
                epochs::check(port, known_epoch, &ends.forks)?;
                Ok(epochs::end_of(epoch, &ends))
            });
            let (epoch, end) = found.as_ref().ok().copied().flatten().unwrap_or((-1, -1));
            w.code(&found).i32(number).i32(epoch).i64(end)
        })
    });
    Ok(())
}

pub async fn delete_records(port: &Port, r: &mut Reader<'_>, w: &mut Writer) -> Parsed {
    let (topics, _timeout_ms) = (r.topics(Reader::i64), r.i32());
    r.finish()?;
    let mut topics = locate(port, topics, Grant::Admin).await;
    for (name, partitions) in &mut topics {
        let allowed = check_deletes(port, name).await;
        for (_, location) in partitions {
            *location = location.clone().and_then(|location| allowed.clone().map(|()| location));
        }
    }
    let topics = with_ends(port, topics).await;
    let starts = each(topics, async |((_, id), (offset, ends))| {
        let through = if offset == LATEST { Some(ends.last) } else { u64::try_from(offset).ok() };
        let through =
            through.filter(|sequence| *sequence <= ends.last).ok_or(Code::OffsetOutOfRange)?;
        port.query([(id, Query::Truncate(through))]).await.map_err(Fault::of_partition)?;
        Ok(through.max(ends.trimmed) as i64)
    });
    w.throttle(0)
        .topics(starts.await, |w, start| w.i64(*start.as_ref().unwrap_or(&-1)).code(&start));
    Ok(())
}

/// In a topic that is only compacted, an old record can be its key's current value.
async fn check_deletes(port: &Port, name: &str) -> Outcome {
    match super::configs::listed(port, name, Grant::Admin).await?.limits.cleanup.deletes() {
        true => Ok(()),
        false => Err(Code::PolicyViolation.because("the topic's cleanup.policy lacks delete")),
    }
}

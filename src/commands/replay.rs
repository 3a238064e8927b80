//! `groups seek` and `dlq redrive`: the commands that deliver messages again.

use jiff::Timestamp;
use mortarmq::protocol::ErrorCode;
use mortarmq_shards::messages::{AdminAnswer, AdminRequest, Outline, Query, QueryAnswer};
use mortarmq_shards::model::{RequestError, Seek};
use serde_json::json;

use super::grammar::{Point, Redrive, SeekGroup};
use super::query::query;
use super::rejected::Rejected;
use super::replies;
use super::step::{Outcome, ask, mismatch};

/// How far a client's clock may be ahead when it seeks to the present.
const CLOCK_SLACK_US: u64 = 2_000_000;

pub fn seek(seek: SeekGroup, outline: Outline) -> Outcome {
    let all = 0..outline.route.shards.len() as u16;
    let numbers: Vec<_> = seek.partition.map_or_else(|| all.clone().collect(), |only| vec![only]);
    if !numbers.iter().all(|number| all.contains(number)) {
        return Err(RequestError::UnknownPartition.into());
    }
    let now = Timestamp::now();
    let next = match seek.to {
        Point::Earliest => 0,
        Point::Latest => u64::MAX,
        Point::Sequence(sequence) => return seek_sequence(seek, outline, numbers, sequence),
        Point::UnixUs(time_us) if time_us > now.as_microsecond() as u64 + CLOCK_SLACK_US => {
            let message = format!(
                "that time is in the future, as it is {now:.0} on the broker, and every unread \
                 message would be skipped; to do that, seek to latest"
            );
            return Err(Rejected::invalid(ErrorCode::INVALID_REQUEST, message));
        }
        Point::UnixUs(time_us) => {
            let queries: Vec<_> =
                numbers.iter().map(|number| (*number, Query::Locate(time_us))).collect();
            return query(&outline.clone(), queries, move |answers| {
                let next = |answer| {
                    if let QueryAnswer::Next(next) = answer { Ok(next) } else { Err(mismatch()) }
                };
                let nexts: Vec<_> = answers.into_iter().map(next).collect::<Result<_, _>>()?;
                move_group(seek, &outline, numbers.into_iter().zip(nexts).collect())
            });
        }
    };
    move_group(seek, &outline, numbers.into_iter().map(|number| (number, next)).collect())
}

/// Refuses a sequence past the end. It is probably a mistake, such as a Unix time, and would skip
/// the whole backlog.
fn seek_sequence(seek: SeekGroup, outline: Outline, numbers: Vec<u16>, sequence: u64) -> Outcome {
    let ends: Vec<_> = numbers.iter().map(|number| (*number, Query::Read(u64::MAX))).collect();
    query(&outline.clone(), ends, move |answers| {
        let last = |answer: &QueryAnswer| {
            if let QueryAnswer::Page(page) = answer { page.last } else { 0 }
        };
        let last = answers.iter().map(last).max().unwrap_or(0);
        if sequence > last + 1 {
            let message =
                format!("the last sequence is {last}; to skip everything, seek to latest");
            return Err(Rejected::invalid(ErrorCode::INVALID_REQUEST, message));
        }
        move_group(seek, &outline, numbers.into_iter().map(|number| (number, sequence)).collect())
    })
}

fn move_group(seek: SeekGroup, outline: &Outline, nexts: Vec<(u16, u64)>) -> Outcome {
    let SeekGroup { topic, group, dry_run, .. } = seek;
    let moved = move |again: u64, skipped: u64| {
        replies::reply(&json!({ "again": again, "skipped": skipped, "dry_run": dry_run }))
    };
    if !dry_run {
        let request = AdminRequest::Seek(topic, group, Seek(nexts));
        return ask!(request, AdminAnswer::Moved(again, skipped) => moved(again, skipped));
    }
    let known =
        outline.groups.iter().find(|(_, of, name)| *of == outline.route.topic && *name == group);
    let &(id, ..) = known.ok_or(RequestError::UnknownGroup)?;
    query(
        outline,
        nexts.into_iter().map(|(number, next)| (number, Query::SeekEffect(id, next))),
        move |answers| {
            let add = |sum: (u64, u64), answer| match answer {
                QueryAnswer::Effect(again, skipped) => Ok((sum.0 + again, sum.1 + skipped)),
                _ => Err(mismatch()),
            };
            answers
                .into_iter()
                .try_fold((0, 0), add)
                .and_then(|(again, skipped)| moved(again, skipped))
        },
    )
}

pub fn redrive(redrive: Redrive, dlq: &Outline) -> Outcome {
    let asked = redrive.sequences.len() as u64;
    query(dlq, [(redrive.partition, Query::Redrive(redrive.sequences))], move |answers| {
        match answers[..] {
            [QueryAnswer::Redriven(redriven, already)] => replies::reply(&json!({
                "redriven": redriven,
                "already": already,
                "skipped": asked - redriven - already,
            })),
            _ => Err(mismatch()),
        }
    })
}

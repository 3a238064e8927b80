//! `groups seek` and `dlq redrive`: the commands that make messages come again.

use mortarmq::protocol::ErrorCode;
use mortarmq_shards::mail::{AdminAnswer, AdminRequest, Outline, Query, QueryAnswer};
use mortarmq_shards::model::{Refusal, Route, Seek};
use serde_json::json;

use super::grammar::{Point, Redrive, SeekGroup};
use super::{Outcome, Pending, Rejected, Step, ask, mismatch, query, replies};

pub fn seek(seek: SeekGroup, outline: Outline) -> Outcome {
    let all = 0..outline.route.shards.len() as u16;
    let numbers: Vec<_> = seek.partition.map_or_else(|| all.clone().collect(), |only| vec![only]);
    if !numbers.iter().all(|number| all.contains(number)) {
        return Err(Refusal::UnknownPartition.into());
    }
    let next = match seek.to {
        Point::Earliest => 0,
        Point::Latest => u64::MAX,
        Point::Sequence(sequence) => return seek_sequence(seek, outline, numbers, sequence),
        Point::UnixUs(time_us) => {
            let queries: Vec<_> =
                numbers.iter().map(|number| (*number, Query::Locate(time_us))).collect();
            return query(&outline.clone(), queries, move |findings| {
                let next = |finding| {
                    if let QueryAnswer::Next(next) = finding { Ok(next) } else { Err(mismatch()) }
                };
                let nexts: Vec<_> = findings.into_iter().map(next).collect::<Result<_, _>>()?;
                go_on_from(seek, &outline, numbers.into_iter().zip(nexts).collect())
            });
        }
    };
    go_on_from(seek, &outline, numbers.into_iter().map(|number| (number, next)).collect())
}

/// A number past the end is a slip, such as a Unix time, and would skip the whole backlog.
fn seek_sequence(seek: SeekGroup, outline: Outline, numbers: Vec<u16>, sequence: u64) -> Outcome {
    let ends: Vec<_> = numbers.iter().map(|number| (*number, Query::Read(u64::MAX))).collect();
    query(&outline.clone(), ends, move |findings| {
        let last = |finding: &QueryAnswer| {
            if let QueryAnswer::Page(page) = finding { page.last } else { 0 }
        };
        let last = findings.iter().map(last).max().unwrap_or(0);
        if sequence > last + 1 {
            let message =
                format!("the last sequence is {last}; to skip everything, seek to latest");
            return Err(Rejected::invalid(ErrorCode::INVALID_REQUEST, message));
        }
        go_on_from(seek, &outline, numbers.into_iter().map(|number| (number, sequence)).collect())
    })
}

fn go_on_from(seek: SeekGroup, outline: &Outline, nexts: Vec<(u16, u64)>) -> Outcome {
    let SeekGroup { topic, group, dry_run, .. } = seek;
    let moved = move |again: u64, skipped: u64| {
        replies::reply(&json!({ "again": again, "skipped": skipped, "dry_run": dry_run }))
    };
    if !dry_run {
        let request = AdminRequest::Seek(topic, group, Seek(nexts));
        return ask!(request, AdminAnswer::Moved(again, skipped) => moved(again, skipped));
    }
    let found =
        outline.groups.iter().find(|(_, of, name)| *of == outline.route.topic && *name == group);
    let &(id, ..) = found.ok_or(Refusal::UnknownGroup)?;
    query(
        outline,
        nexts.into_iter().map(|(number, next)| (number, Query::SeekEffect(id, next))),
        move |findings| {
            let add = |sum: (u64, u64), finding| match finding {
                QueryAnswer::Effect(again, skipped) => Ok((sum.0 + again, sum.1 + skipped)),
                _ => Err(mismatch()),
            };
            findings
                .into_iter()
                .try_fold((0, 0), add)
                .and_then(|(again, skipped)| moved(again, skipped))
        },
    )
}

pub fn redrive(redrive: Redrive, outline: &Outline) -> Outcome {
    let route = Route { topic: outline.route.topic.dlq(), ..outline.route.clone() };
    let (twin, asked) = (Outline { route, groups: Vec::new() }, redrive.sequences.len() as u64);
    query(&twin, [(redrive.partition, Query::Redrive(redrive.sequences))], move |findings| {
        match findings[..] {
            [QueryAnswer::Redriven(redriven, already)] => replies::reply(&json!({
                "redriven": redriven,
                "already": already,
                "skipped": asked - redriven - already,
            })),
            _ => Err(mismatch()),
        }
    })
}

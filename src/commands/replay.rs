//! `groups seek` and `dlq redrive`: the commands that deliver messages again.

use mortarmq_shards::catalog::{AdminAnswer, AdminRequest, Topic};
use mortarmq_shards::model::names::DLQ_SUFFIX;
use mortarmq_shards::model::{RequestError, Route};
use mortarmq_shards::partition::deliver::{RulesChange, Seek};
use mortarmq_shards::partition::query::{Query, QueryAnswer};
use serde_json::json;

use super::grammar::{Point, SeekGroup};
use super::query::{ask, mismatch, query, query_each};
use super::rejected::{Outcome, Rejected};
use super::replies;
use crate::listener::{Port, stored_keys};

/// How far a client's clock may be ahead when it seeks to the present.
const CLOCK_SLACK_US: u64 = 2_000_000;

pub async fn seek(port: &Port, seek: SeekGroup) -> Outcome {
    let SeekGroup { topic, group, partition, to, dry_run } = seek;
    // A dry run asks only the shards, which know no owners.
    port.ask(AdminRequest::ConfigureGroup(topic.clone(), group.clone(), RulesChange::default()))
        .await?;
    let Topic { route, groups, .. } = port.topic(&topic).await?;
    let numbers: Vec<_> = match partition {
        Some(only) if usize::from(only) < route.shards.len() => vec![only],
        Some(_) => return Err(RequestError::UnknownPartition.into()),
        None => (0..route.shards.len() as u16).collect(),
    };
    let sequences = locate(port, &route, &numbers, to).await?;
    let nexts = numbers.into_iter().zip(sequences);
    let (again, skipped) = if dry_run {
        let id = groups.get(&group).ok_or(RequestError::UnknownGroup)?.id;
        let queries = nexts.map(|(number, next)| (number, Query::SeekEffect(id, next)));
        let mut sum = (0, 0);
        for answer in query_each(port, &route, queries).await? {
            let QueryAnswer::Effect(again, skipped) = answer else { return Err(mismatch()) };
            sum = (sum.0 + again, sum.1 + skipped);
        }
        sum
    } else {
        let request = AdminRequest::Seek(topic, group, Seek(nexts.collect()));
        ask!(port, request, AdminAnswer::Moved(again, skipped) => (again, skipped))
    };
    replies::reply(&json!({ "again": again, "skipped": skipped, "dry_run": dry_run }))
}

/// The sequence that a point is in each of these partitions. A point past the end is refused: it
/// is probably a mistake, such as a Unix time for a sequence, and would skip the whole backlog.
async fn locate(port: &Port, route: &Route, numbers: &[u16], point: Point) -> Outcome<Vec<u64>> {
    let each = |query: Query| numbers.iter().map(move |number| (*number, query.clone()));
    let now = port.timestamp();
    let next = match point {
        Point::Earliest => 0,
        Point::Latest => u64::MAX,
        Point::Sequence(sequence) => {
            let ends = query_each(port, route, each(Query::Read(u64::MAX))).await?;
            let last = stored_keys::pages(&ends).map(|page| page.last).max().unwrap_or(0);
            if sequence > last + 1 {
                let message =
                    format!("the last sequence is {last}; to skip everything, seek to latest");
                return Err(Rejected::bad_request(message));
            }
            sequence
        }
        Point::UnixUs(time_us) if time_us > now.as_microsecond() as u64 + CLOCK_SLACK_US => {
            let message = format!(
                "that time is in the future, as it is {now:.0} on the broker, and every unread \
                 message would be skipped; to do that, seek to latest"
            );
            return Err(Rejected::bad_request(message));
        }
        Point::UnixUs(time_us) => {
            let answers = query_each(port, route, each(Query::Locate(time_us))).await?;
            let next = |answer| match answer {
                QueryAnswer::Next(next) => Ok(next),
                _ => Err(mismatch()),
            };
            return answers.into_iter().map(next).collect();
        }
    };
    Ok(vec![next; numbers.len()])
}

pub async fn redrive(port: &Port, topic: &str, partition: u16, sequences: Vec<u64>) -> Outcome {
    let dlq = port.topic(&format!("{topic}{DLQ_SUFFIX}")).await?.route;
    let asked = sequences.len() as u64;
    let answer = query(port, &dlq, partition, Query::Redrive(sequences)).await?;
    let QueryAnswer::Redriven(redriven, already) = answer else { return Err(mismatch()) };
    let skipped = asked - redriven - already;
    replies::reply(&json!({ "redriven": redriven, "already": already, "skipped": skipped }))
}

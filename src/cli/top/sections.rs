//! The tables of `top`, and the figures that it works out for them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use mortarmq_shards::model::names::DLQ_SUFFIX;
use serde_json::{Value, json};

use crate::cli::admin::{items, number};

pub const SUMMARY: &[&str] = &["node_id", "state", "reason", "leader_epoch", "connections"];

/// One table of the screen.
pub struct Section {
    /// The field of the answer that holds the rows.
    pub list: &'static str,
    /// The fields that identify a row from one answer to the next.
    names: &'static [&'static str],
    /// The counters that are shown as rates.
    counters: &'static [&'static str],
    /// The field to sort by, highest first.
    pub order: &'static str,
    pub columns: &'static [&'static str],
}

/// A pipe keeps the tables that it was released with, which are the first so many.
pub const PIPED_SECTIONS: usize = 3;

pub const SECTIONS: [Section; 6] = [
    Section {
        list: "topics",
        names: &["name"],
        counters: &["produced", "delivered", "dlq"],
        order: "produced/s",
        columns: &["name", "produced/s", "delivered/s", "dlq/s", "depth", "disk_bytes"],
    },
    Section {
        list: "groups",
        names: &["topic", "name"],
        counters: &["retries"],
        order: "lag",
        columns: &["topic", "name", "state", "lag", "in_flight", "waiting_retries", "retries/s"],
    },
    Section {
        list: "shards",
        names: &["shard"],
        counters: &["produced", "commit_index"],
        order: "",
        columns: &[
            "shard",
            "core",
            "role",
            "produced/s",
            "commit_index/s",
            "sync_p99_us",
            "disk_bytes",
        ],
    },
    Section {
        list: "members",
        names: &["member_id"],
        counters: &[],
        order: "in_flight",
        columns: &["topic", "group", "member_id", "address", "in_flight", "window"],
    },
    Section {
        list: "followers",
        names: &["node_id"],
        counters: &[],
        order: "lag_ms",
        columns: &["node_id", "lag_ms", "lag_entries"],
    },
    Section {
        list: "leaders",
        names: &["node_id"],
        counters: &[],
        order: "produced/s",
        columns: &["node_id", "leads", "produced/s", "sync_p99_us"],
    },
];

/// Adds the members of all groups as one list.
pub fn add_members(now: &mut Value) {
    let rows = items(&now["groups"]).iter().flat_map(|group| {
        items(&group["members"]).iter().map(move |member| {
            json!({
                "topic": group["topic"],
                "group": group["name"],
                "member_id": member["member_id"],
                "address": member["address"],
                "in_flight": member["credit"]["in_flight_count"],
                "window": member["credit"]["count"],
            })
        })
    });
    now["members"] = rows.collect();
}

/// Adds each follower's longest lag over the shards, and the entries that it lacks in all.
pub fn add_followers(now: &mut Value) {
    let mut lags = BTreeMap::<u64, (u64, u64)>::new();
    for follower in items(&now["shards"]).iter().flat_map(|shard| items(&shard["followers"])) {
        let (ms, entries) = lags.entry(number(&follower["node_id"])).or_default();
        *ms = number(&follower["lag_ms"]).max(*ms);
        *entries += number(&follower["lag_entries"]);
    }
    let row = |(id, (ms, entries))| json!({ "node_id": id, "lag_ms": ms, "lag_entries": entries });
    now["followers"] = lags.into_iter().map(row).collect();
}

/// Adds how much each node leads. The shards must have their rates.
pub fn add_leaders(now: &mut Value) {
    let mut nodes = BTreeMap::<u64, (u64, u64, u64)>::new();
    for shard in items(&now["shards"]).iter().filter(|shard| shard["role"] == "leader") {
        let (leads, rate, p99_us) = nodes.entry(number(&shard["node_id"])).or_default();
        (*leads, *rate) = (*leads + 1, *rate + number(&shard["produced/s"]));
        *p99_us = number(&shard["sync_p99_us"]).max(*p99_us);
    }
    let row = |(id, (leads, rate, p99_us))| json!({ "node_id": id, "leads": leads, "produced/s": rate, "sync_p99_us": p99_us });
    now["leaders"] = nodes.into_iter().map(row).collect();
}

pub fn add_rates(now: &mut Value, before: &Value, elapsed: Duration) {
    for Section { list, names, counters, order, .. } in SECTIONS {
        let name =
            |row: &Value| names.iter().map(|field| row[field].to_string()).collect::<Vec<_>>();
        let earlier: HashMap<_, _> =
            items(&before[list]).iter().map(|row| (name(row), row)).collect();
        let Some(rows) = now[list].as_array_mut() else { continue };
        for row in rows.iter_mut() {
            let old = earlier.get(&name(row));
            for counter in counters {
                let rise = number(&row[counter])
                    .saturating_sub(old.map_or(0, |old| number(&old[counter])));
                row[format!("{counter}/s")] =
                    json!((rise as f64 / elapsed.as_secs_f64()).round() as u64);
            }
            if let Some(p99) = row.pointer("/sync_latency_us/p99").cloned() {
                row["sync_p99_us"] = p99;
            }
        }
        let is_dlq =
            |row: &Value| row["name"].as_str().is_some_and(|name| name.ends_with(DLQ_SUFFIX));
        rows.retain(|row| list != "topics" || row["produced"] != 0 || !is_dlq(row));
        rows.sort_by_key(|row| Reverse(number(&row[order])));
    }
}

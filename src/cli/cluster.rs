//! `mortarmq cluster`. Scripts rely on the columns, so they must not change.

use std::io::Write;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use mortarmq::client::{Client, Error};
use serde_json::{Value, json};

use super::args::{Cluster, Global};
use super::connect::connect;
use super::failure::{Failure, Outcome};
use super::json::{items, number};
use super::output::{Style, printable, progress, tell};

const STATUS: &[&str] =
    &["node_id", "client", "peer", "state", "version", "level", "shards", "leads", "zone"];

const SETTINGS: &[&str] = &["replicas", "leaders", "shards", "move_rate"];
const POLL: Duration = Duration::from_millis(100);
/// Off a terminal, a wait that takes longer than this says once what for.
const QUIET: Duration = Duration::from_secs(5);

pub async fn run(client: &Client, command: Cluster, style: Style) -> Outcome {
    let ask = async |command: Value| client.admin_retrying(&command).await;
    let print =
        |answer: &Value, column| style.print(answer, std::slice::from_ref(answer), &[column]);
    match command {
        Cluster::Upgrade => print(&ask(json!({ "command": "cluster upgrade" })).await?, "level")?,
        Cluster::Status => show(&ask(json!({ "command": "cluster status" })).await?, style)?,
        Cluster::Add { node_id, peer, client, zone } => {
            let add = json!({ "command": "cluster add", "node_id": node_id, "peer": peer, "client": client, "zone": zone });
            texts(&ask(add).await?["warnings"]).for_each(|text| tell(&format!("mortarmq: {text}")));
            print(&json!({ "result": "added" }), "result")?;
        }
        Cluster::SetAddress { node_id, peer, client } => {
            ask(json!({ "command": "cluster set-address", "node_id": node_id, "peer": peer, "client": client })).await?;
            print(&json!({ "result": "set" }), "result")?;
        }
        Cluster::Configure { replicas, leaders, shards, move_rate } => {
            let [replicas, leaders] =
                [replicas, leaders].map(|word| word.map(|word| word.to_lowercase()));
            let mut command = json!({ "command": "cluster configure", "replicas": replicas, "leaders": leaders, "shards": shards });
            if let Some(rate) = move_rate {
                command["move_rate"] = json!(rate.0);
            }
            let answer = ask(command).await?;
            texts(&answer["warnings"]).for_each(|text| tell(&format!("mortarmq: {text}")));
            style.print(&answer, std::slice::from_ref(&answer), SETTINGS)?;
        }
        Cluster::Remove { node_id } => {
            ask(json!({ "command": "cluster remove", "node_id": node_id })).await?;
            let is_gone = |status: &Value| {
                items(&status["members"]).iter().all(|member| member["node_id"] != node_id)
            };
            wait(client, is_gone, None).await?;
            print(&json!({ "result": "removed" }), "result")?;
        }
        Cluster::Wait { timeout } => {
            wait(client, |status| status["waits"] == json!([]), timeout).await?
        }
        Cluster::SafeToStop { node_id } => print(
            &ask(json!({ "command": "cluster safe-to-stop", "node_id": node_id })).await?,
            "safe",
        )?,
    }
    Ok(())
}

/// Connects for `cluster wait`, which may be run before any node listens.
pub async fn await_node(global: &Global, limit: Option<Duration>) -> Outcome<Client> {
    let started = Instant::now();
    loop {
        match connect(&global.server, global).await {
            Err(Failure::Client(Error::Unreachable(_)))
                if started.elapsed() < limit.unwrap_or(global.retry_for) =>
            {
                tokio::time::sleep(POLL).await
            }
            connected => return connected,
        }
    }
}

fn texts(list: &Value) -> impl Iterator<Item = &str> {
    items(list).iter().filter_map(Value::as_str)
}

fn show(status: &Value, style: Style) -> std::io::Result<()> {
    style.print(status, items(&status["members"]), STATUS)?;
    if style == Style::Aligned {
        let mut out = std::io::stdout();
        writeln!(
            out,
            "\nMembers that may fail without stopping writes: {}",
            number(&status["may_fail"])
        )?;
        for line in waits(status).iter().map(String::as_str).chain(texts(&status["warnings"])) {
            writeln!(out, "Note: {}", printable(line.as_bytes()))?;
        }
    }
    Ok(())
}

/// What the cluster waits for, and how far each member is that is catching up.
fn waits(status: &Value) -> Vec<String> {
    let total = number(&status["held_bytes"]);
    let behind =
        items(&status["members"]).iter().filter(|member| member["in_sync"] == false && total > 0);
    let progress = behind.filter_map(|member| {
        let held = member["held_bytes"].as_u64()?.min(total);
        Some(format!("node {} has {} of {}", member["node_id"], ByteSize(held), ByteSize(total)))
    });
    texts(&status["waits"]).map(str::to_owned).chain(progress).collect()
}

/// Asks for the status until it passes a test. Elections and restarts meanwhile are no failure.
async fn wait(
    client: &Client,
    is_done: impl Fn(&Value) -> bool,
    limit: Option<Duration>,
) -> Outcome {
    let (spinner, mut cause) =
        (progress(None, "{spinner} {wide_msg}"), "no broker answers".to_owned());
    let (started, mut has_told) = (Instant::now(), false);
    loop {
        // Even with no time to wait, it asks once.
        let left = limit
            .map_or(Duration::MAX, |limit| limit.saturating_sub(started.elapsed()).max(10 * POLL));
        match tokio::time::timeout(
            left,
            client.admin_retrying(&json!({ "command": "cluster status" })),
        )
        .await
        {
            Ok(Ok(status)) if is_done(&status) => return Ok(()),
            Ok(Ok(status)) => cause = waits(&status).join("; "),
            Ok(Err(error)) if !error.is_in_doubt() => return Err(error.into()),
            Ok(Err(error)) => cause = error.to_string(),
            Err(_) => {}
        }
        if limit.is_some_and(|limit| started.elapsed() >= limit) {
            return Err(Failure::Refused(format!("gave up waiting: {cause}")));
        }
        spinner.set_message(printable(cause.as_bytes()));
        if spinner.is_hidden()
            && started.elapsed() >= QUIET
            && !std::mem::replace(&mut has_told, true)
        {
            tell(&format!("mortarmq: waiting: {cause}"));
        }
        tokio::time::sleep(POLL).await;
    }
}

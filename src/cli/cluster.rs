//! `mortarmq cluster`. Scripts rely on the columns, so they must not change.

use std::io::Write;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use mortarmq::client::{Client, Error};
use serde_json::{Value, json};

use super::admin::{ask, items, number, texts};
use super::args::{ClusterVerb, Global};
use super::connect::connect;
use super::failure::{Failure, Outcome};
use super::output::{Style, printable, progress, tell, tell_warnings};
use crate::commands::grammar::Command;

const STATUS: &[&str] =
    &["node_id", "client", "peer", "state", "version", "level", "shards", "leads", "zone"];
const SETTINGS: &[&str] = &["replicas", "leaders", "shards", "move_rate"];
const POLL: Duration = Duration::from_millis(100);
/// Off a terminal, a wait that takes longer than this says once what for.
const QUIET: Duration = Duration::from_secs(5);

pub async fn run(client: &Client, verb: ClusterVerb, style: Style) -> Outcome {
    let ask = async |command| ask(client, command).await;
    let done = |result: &str| style.print_row(&json!({ "result": result }), &["result"]);
    match verb {
        ClusterVerb::Upgrade => {
            style.print_row(&ask(Command::ClusterUpgrade {}).await?, &["level"])
        }
        ClusterVerb::Status => show(&ask(Command::ClusterStatus {}).await?, style),
        ClusterVerb::Add { node_id, peer, client, zone } => {
            tell_warnings(
                "mortarmq",
                &ask(Command::ClusterAdd { node_id, peer, client, zone }).await?,
            );
            done("added")
        }
        ClusterVerb::SetAddress { node_id, peer, client } => {
            ask(Command::ClusterSetAddress { node_id, peer, client }).await?;
            done("set")
        }
        ClusterVerb::Configure(command) => {
            let reply = ask(Command::ClusterConfigure(command)).await?;
            tell_warnings("mortarmq", &reply);
            style.print_row(&reply, SETTINGS)
        }
        ClusterVerb::Remove { node_id } => {
            ask(Command::ClusterRemove { node_id }).await?;
            let is_gone = |status: &Value| {
                items(&status["members"]).iter().all(|member| member["node_id"] != node_id)
            };
            wait(client, is_gone, None).await?;
            done("removed")
        }
        ClusterVerb::Wait { timeout } => {
            wait(client, |status| status["waits"] == json!([]), timeout).await
        }
        ClusterVerb::SafeToStop { node_id } => {
            style.print_row(&ask(Command::ClusterSafeToStop { node_id }).await?, &["safe"])
        }
    }
}

/// Connects for `cluster wait`, which may be run before any node listens.
pub async fn await_node(global: &Global, limit: Option<Duration>) -> Outcome<Client> {
    let started = Instant::now();
    loop {
        match connect(global).await {
            Err(Failure::Client(Error::Unreachable(_)))
                if started.elapsed() < limit.unwrap_or(global.retry_for) =>
            {
                tokio::time::sleep(POLL).await
            }
            connected => return connected,
        }
    }
}

fn show(status: &Value, style: Style) -> Outcome {
    style.print(status, items(&status["members"]), STATUS)?;
    if style == Style::Aligned {
        let (mut out, may_fail) = (std::io::stdout(), number(&status["may_fail"]));
        writeln!(out, "\nMembers that may fail without stopping writes: {may_fail}")?;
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
    let (spinner, started) = (progress(None, "{spinner} {wide_msg}"), Instant::now());
    let (mut cause, mut has_told) = ("no broker answers".to_owned(), false);
    let limit = limit.unwrap_or(Duration::MAX);
    loop {
        // Even with no time to wait, it asks once.
        let left = limit.saturating_sub(started.elapsed()).max(10 * POLL);
        match tokio::time::timeout(left, ask(client, Command::ClusterStatus {})).await {
            Ok(Ok(status)) if is_done(&status) => return Ok(()),
            Ok(Ok(status)) => cause = waits(&status).join("; "),
            Ok(Err(error)) if !error.is_in_doubt() => return Err(error.into()),
            Ok(Err(error)) => cause = error.to_string(),
            Err(_) => {}
        }
        if started.elapsed() >= limit {
            return Err(Failure::Refused(format!("gave up waiting: {cause}")));
        }
        spinner.set_message(printable(cause.as_bytes()));
        if !has_told && spinner.is_hidden() && started.elapsed() >= QUIET {
            has_told = true;
            tell(&format!("mortarmq: waiting: {cause}"));
        }
        tokio::time::sleep(POLL).await;
    }
}

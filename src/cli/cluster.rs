//! `mortarmq cluster`. Scripts rely on the columns, so they must not change.

use std::io::Write;

use mortarmq::client::Client;
use mortarmq::protocol::ErrorCode;
use serde_json::{Value, json};

use super::args::{Cluster, Global};
use super::connect::connect;
use super::failure::{Failure, Outcome};
use super::json::{items, number};
use super::output::Style;

const STATUS: &[&str] =
    &["node_id", "client", "peer", "state", "version", "level", "shards", "leads", "zone"];

pub async fn run(client: &Client, command: Cluster, global: &Global, style: Style) -> Outcome {
    match command {
        Cluster::Upgrade => {
            let answer = ask(client, "cluster upgrade", global).await?;
            style.print(&answer, std::slice::from_ref(&answer), &["level"])?;
        }
        Cluster::Status => {
            let answer = ask(client, "cluster status", global).await?;
            let (members, may_fail) = (items(&answer["members"]), number(&answer["may_fail"]));
            style.print(&answer, members, STATUS)?;
            if style == Style::Aligned {
                writeln!(
                    std::io::stdout(),
                    "\nMembers that may fail without stopping writes: {may_fail}"
                )?;
            }
        }
    }
    Ok(())
}

/// Runs the command on any server that has it. A node of the first release does not.
async fn ask(client: &Client, command: &str, global: &Global) -> Outcome<Value> {
    let command = json!({ "command": command });
    let try_on = async |client: &Client| match client.admin_retrying(&command).await {
        Err(error)
            if error.code() == Some(ErrorCode::INVALID_REQUEST)
                && !has_cluster_commands(client).await =>
        {
            None
        }
        answer => Some(answer),
    };
    if let Some(answer) = try_on(client).await {
        return Ok(answer?);
    }
    for server in global.server.split(',') {
        if let Ok(other) = connect(server, global).await
            && let Some(answer) = try_on(&other).await
        {
            return Ok(answer?);
        }
    }
    let node_id = &client.admin_retrying(&json!({ "command": "broker status" })).await?["node_id"];
    Err(Failure::Refused(format!(
        "node {node_id} runs a release that lacks this command; give it the new binary first"
    )))
}

/// Whether the node that a client talks to runs anything later than the first release.
async fn has_cluster_commands(client: &Client) -> bool {
    let status = client.admin_retrying(&json!({ "command": "broker status" })).await;
    status.is_ok_and(|status| status["version"] != "0.1.0")
}

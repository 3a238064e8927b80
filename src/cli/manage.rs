//! The verbs that are one ADMIN command and one table. Scripts rely on the columns, so they
//! must not change.

use mortarmq::client::{Client, Error};
use mortarmq::protocol::ErrorCode;
use mortarmq_shards::catalog::settings;
use serde_json::json;

use super::admin::{ask, ask_once, items};
use super::args::{GroupsVerb, LeaderVerb, TopicsVerb};
use super::failure::Outcome;
use super::output::{Style, tell, tell_warnings};
use super::{describe, notices};
use crate::commands::flags::{GroupRef, GroupStart};
use crate::commands::grammar::{Command, SeekGroup};

pub async fn topics(client: &Client, verb: TopicsVerb, style: Style) -> Outcome {
    match verb {
        TopicsVerb::Create { name, partitions } => {
            let create =
                Command::TopicsCreate { topic: name, partitions: partitions.map(u64::from) };
            style.print_row(&ask(client, create).await?, &["result", "topic_id"])
        }
        TopicsVerb::Describe { name } => describe::run(client, name, style).await,
        TopicsVerb::Delete { name, confirm } => {
            let question = format!("Delete {name}, with its messages, dead letters and groups?");
            notices::confirm(confirm, &question)?;
            delete(client, Command::TopicsDelete { topic: name }, style).await
        }
        TopicsVerb::Purge { name, unread, confirm } => {
            let question = match unread {
                true => format!("Give up the messages of {name} that wait for a first reader?"),
                false => format!("Remove every message of {name}?"),
            };
            notices::confirm(confirm, &question)?;
            let reply = ask_once(client, Command::TopicsPurge { topic: name, unread }).await?;
            if let Some(count) = reply.get("cancelled") {
                tell(&format!("scheduled messages that were cancelled too: {count}"));
            }
            style.print_row(&reply, &["purged"])
        }
        TopicsVerb::Salvage { name } => {
            let reply = ask(client, Command::TopicsSalvage { topic: name }).await?;
            style.print_row(&reply, &["given_up"])
        }
        TopicsVerb::Configure(command) => {
            let (known, usual) = describe::LIMITS.split_at(3);
            let is_news = |name: &&str| {
                command.settings.0.contains_key(*name) && !describe::LIMITS.contains(name)
            };
            let given = Vec::from_iter(settings::ALL.iter().map(|row| row.name).filter(is_news));
            let reply = ask(client, Command::TopicsConfigure(command)).await?;
            tell_warnings("warning", &reply);
            style.print_row(&reply, &style.columns(known, &[usual, &given].concat()))
        }
        TopicsVerb::List => {
            let reply = ask(client, Command::TopicsList {}).await?;
            let columns = ["name", "partitions", "state", "created_epoch"];
            style.print(&reply, items(&reply["topics"]), &columns)
        }
    }
}

pub async fn groups(client: &Client, verb: GroupsVerb, style: Style) -> Outcome {
    match verb {
        GroupsVerb::Create(command) => {
            let from = command.from.unwrap_or(GroupStart::Earliest);
            let new = notices::new_group(client, &command.topic, &command.group, from).await;
            style.print_row(&ask(client, Command::GroupsCreate(command)).await?, &["result"])?;
            if let Some(warning) = new.and_then(|new| new.skips) {
                tell(&warning);
            }
            Ok(())
        }
        GroupsVerb::List { topic } => {
            let reply = ask(client, Command::GroupsList { topic }).await?;
            let columns = style.columns(&["group", "topic", "lag", "state"], &["owner"]);
            style.print(&reply, items(&reply["groups"]), &columns)
        }
        GroupsVerb::Describe { group, topic } => {
            let reply = ask(client, Command::GroupsDescribe { group, topic }).await?;
            let known =
                ["member", "assignment_epoch", "ownership_epoch", "lag", "topic", "partition"];
            let columns = style.columns(&known, &["in_flight", "owner"]);
            style.print(&reply, items(&reply["partitions"]), &columns)
        }
        GroupsVerb::Delete { group, confirm } => {
            let question = format!("Delete {}, and its place in {}?", group.group, group.topic);
            notices::confirm(confirm, &question)?;
            delete(client, Command::GroupsDelete(group), style).await
        }
        GroupsVerb::Pause(group) => rules(client, Command::GroupsPause(group), style).await,
        GroupsVerb::Resume(group) => rules(client, Command::GroupsResume(group), style).await,
        GroupsVerb::Configure(command) => {
            rules(client, Command::GroupsConfigure(command), style).await
        }
        GroupsVerb::Seek { group: GroupRef { group, topic }, to, partition, dry_run } => {
            notices::beyond_retention(client, &topic, partition, to).await;
            let seek = SeekGroup { topic: topic.clone(), group, to, partition, dry_run };
            let seek = Command::GroupsSeek(seek);
            let reply =
                if dry_run { ask(client, seek).await } else { ask_once(client, seek).await };
            style.print_row(&reply?, &["again", "skipped"])?;
            notices::now_full(client, &topic).await;
            Ok(())
        }
    }
}

async fn delete(client: &Client, command: Command, style: Style) -> Outcome {
    let reply = ask_once(client, command).await;
    let code = reply.as_ref().err().and_then(Error::code);
    if let Some(ErrorCode::UNKNOWN_TOPIC | ErrorCode::UNKNOWN_GROUP) = code {
        style.print_row(&json!({ "result": "not_found" }), &["result"])?;
    }
    style.print_row(&reply?, &["result"])
}

/// Runs a command that is answered with a group's rules.
async fn rules(client: &Client, command: Command, style: Style) -> Outcome {
    let reply = ask(client, command).await?;
    tell_warnings("warning", &reply);
    let known = ["lease_ms", "max_attempts", "backoff_ms", "ordered", "paused"];
    style.print_row(&reply, &style.columns(&known, &["shared", "max_backoff_ms"]))
}

pub async fn connections(client: &Client, style: Style) -> Outcome {
    let reply = ask(client, Command::ConnectionsList {}).await?;
    let columns = ["address", "protocol", "token", "age_s", "received_bytes", "sent_bytes"];
    style.print(&reply, items(&reply["connections"]), &columns)
}

pub async fn leader(client: &Client, verb: LeaderVerb, style: Style) -> Outcome {
    match verb {
        LeaderVerb::Get => {
            let reply = ask(client, Command::LeaderGet {}).await?;
            style.print_row(&reply, &["leader_id", "leader_epoch", "quorum_state"])
        }
        LeaderVerb::Transfer { node_id } => {
            let reply = ask_once(client, Command::LeaderTransfer { node_id }).await?;
            style.print_row(&reply, &["leader_id"])
        }
    }
}

pub async fn status(client: &Client, style: Style) -> Outcome {
    let reply = ask(client, Command::BrokerStatus {}).await?;
    style.print_row(&reply, &["node_id", "uptime_s", "connections", "version"])
}

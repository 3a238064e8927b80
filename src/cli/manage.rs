//! The verbs that are one ADMIN command and one table. Scripts rely on the columns, so they
//! must not change.

use mortarmq::client::Client;
use mortarmq::protocol::ErrorCode;
use serde_json::{Value, json};

use super::args::{From, GroupRef, Groups, Leader, Topics};
use super::failure::Outcome;
use super::json::items;
use super::output::{Style, tell};
use super::units::Setting;
use super::{describe, notices};

const RULES: &[&str] = &["lease_ms", "max_attempts", "backoff_ms", "ordered", "paused"];

pub struct Call {
    command: Value,
    /// The field of the answer that holds its rows, unless it is one row itself.
    list: Option<&'static str>,
    columns: &'static [&'static str],
    /// Columns that only a terminal shows, after the others.
    extra: Vec<&'static str>,
    /// Whether doing it twice does no harm.
    repeatable: bool,
}

impl Call {
    fn new(command: Value, columns: &'static [&'static str]) -> Self {
        Self { command, list: None, columns, extra: Vec::new(), repeatable: true }
    }

    fn rules(command: Value) -> Self {
        Self { extra: vec!["shared", "max_backoff_ms"], ..Self::new(command, RULES) }
    }

    fn once(self) -> Self {
        Self { repeatable: false, ..self }
    }

    fn listing(self, list: &'static str) -> Self {
        Self { list: Some(list), ..self }
    }

    fn setting<const N: usize>(mut self, settings: [(&str, Option<Setting>); N]) -> Self {
        for (name, setting) in settings {
            if let Some(Setting(value)) = setting {
                self.command[name] = json!(value);
            }
        }
        self
    }

    pub async fn run(self, client: &Client, style: Style) -> Outcome {
        let answer = if self.repeatable {
            client.admin_retrying(&self.command).await
        } else {
            client.admin(&self.command).await
        };
        let deletes = self.command["command"].as_str().is_some_and(|name| name.ends_with("delete"));
        if deletes
            && matches!(
                answer.as_ref().map_err(|e| e.code()),
                Err(Some(ErrorCode::UNKNOWN_TOPIC | ErrorCode::UNKNOWN_GROUP))
            )
        {
            let missing = json!({ "result": "not_found" });
            style.print(&missing, std::slice::from_ref(&missing), self.columns)?;
        }
        let answer = answer?;
        if let Some(count) = answer.get("purged").and(answer.get("cancelled")) {
            super::output::tell(&format!("scheduled messages that were cancelled too: {count}"));
        }
        for warning in items(&answer["warnings"]).iter().filter_map(Value::as_str) {
            tell(&format!("warning: {warning}"));
        }
        let rows = self.list.map_or(std::slice::from_ref(&answer), |list| items(&answer[list]));
        let extra = if style == Style::Aligned { &self.extra[..] } else { &[] };
        Ok(style.print(&answer, rows, &[self.columns, extra].concat())?)
    }
}

/// Fails if the topic has no such group, so that a typo cannot pass for an empty result.
pub async fn check_group(client: &Client, topic: &str, group: &str) -> Outcome {
    let rules = json!({ "command": "groups rules", "topic": topic, "group": group });
    client.admin_retrying(&rules).await?;
    Ok(())
}

pub async fn topics(client: &Client, command: Topics, style: Style) -> Outcome {
    let named = |verb: &str, name| json!({ "command": format!("topics {verb}"), "topic": name });
    let call = match command {
        Topics::Create { name, partitions } => Call::new(
            json!({ "command": "topics create", "topic": name, "partitions": partitions }),
            &["result", "topic_id"],
        ),
        Topics::Describe { name } => return describe::run(client, &name, style).await,
        Topics::Delete { name, confirm } => {
            let question = format!("Delete {name}, with its messages, dead letters and groups?");
            notices::confirm(confirm, &question)?;
            Call::new(named("delete", name), &["result"]).once()
        }
        Topics::Purge { name, unread: true, confirm } => {
            notices::confirm(
                confirm,
                &format!("Give up the messages of {name} that wait for a first reader?"),
            )?;
            let mut command = named("purge", name);
            command["unread"] = json!(true);
            Call::new(command, &["purged"]).once()
        }
        Topics::Purge { name, unread: false, confirm } => {
            notices::confirm(confirm, &format!("Remove every message of {name}?"))?;
            Call::new(named("purge", name), &["purged"]).once()
        }
        Topics::Salvage { name } => Call::new(named("salvage", name), &["given_up"]),
        Topics::Configure { name, settings, compact, key_hash } => {
            let mut command = named("configure", name);
            if let Some(word) = key_hash {
                command["key_hash"] = json!(word.to_lowercase());
            }
            if let Some(is_on) = compact {
                command["compact"] = json!(is_on);
            }
            let columns = &["retention_ms", "max_age_ms", "max_bytes"];
            let mut extra = vec!["when_full", "dedup_window_ms", "cleanup"];
            for (name, value) in settings.0 {
                command[name] = value;
                extra.extend((!columns.contains(&name) && !extra.contains(&name)).then_some(name));
            }
            Call { extra, ..Call::new(command, columns) }
        }
        Topics::List => Call::new(
            json!({ "command": "topics list" }),
            &["name", "partitions", "state", "created_epoch"],
        )
        .listing("topics"),
    };
    call.run(client, style).await
}

pub async fn groups(client: &Client, command: Groups, style: Style) -> Outcome {
    let named = |verb: &str, GroupRef { group, topic }| {
        json!({
            "command": format!("groups {verb}"),
            "group": group,
            "topic": topic,
        })
    };
    let (mut warning, mut sought) = (None, None);
    let call = match command {
        Groups::Create { group, from, owner, kafka } => {
            let new = notices::new_group(client, &group.topic, &group.group, from).await;
            warning = new.and_then(|new| new.skips);
            let mut command = named("create", group);
            command["from"] =
                json!(if matches!(from, From::Latest) { "latest" } else { "earliest" });
            if let Some(owner) = owner {
                command["owner"] = json!(owner);
            }
            if kafka {
                command["kafka"] = json!(true);
            }
            Call::new(command, &["result"])
        }
        Groups::List { topic } => {
            let command = json!({ "command": "groups list", "topic": topic });
            Call { extra: vec!["owner"], ..Call::new(command, &["group", "topic", "lag", "state"]) }
                .listing("groups")
        }
        Groups::Describe { group, topic } => {
            let columns =
                &["member", "assignment_epoch", "ownership_epoch", "lag", "topic", "partition"];
            Call {
                extra: vec!["in_flight", "owner"],
                ..Call::new(
                    json!({ "command": "groups describe", "group": group, "topic": topic }),
                    columns,
                )
            }
            .listing("partitions")
        }
        Groups::Delete { group, confirm } => {
            let question = format!("Delete {}, and its place in {}?", group.group, group.topic);
            notices::confirm(confirm, &question)?;
            Call::new(named("delete", group), &["result"]).once()
        }
        Groups::Pause(group) => Call::rules(named("pause", group)),
        Groups::Resume(group) => Call::rules(named("resume", group)),
        Groups::Seek { group, to, partition, dry_run } => {
            notices::beyond_retention(client, &group.topic, partition, to).await;
            sought = Some(group.topic.clone());
            let mut command = named("seek", group);
            (command["to"], command["partition"], command["dry_run"]) =
                (to.json(), json!(partition), json!(dry_run));
            Call { repeatable: dry_run, ..Call::new(command, &["again", "skipped"]) }
        }
        Groups::Configure {
            group,
            lease,
            max_attempts,
            backoff,
            ordered,
            shared,
            max_backoff,
            owner,
        } => {
            let mut command = named("configure", group);
            command["ordered"] = json!(ordered);
            if let Some(owner) = owner {
                command["owner"] = json!(owner);
            }
            if let Some(shared) = shared {
                command["shared"] = json!(shared);
            }
            Call::rules(command).setting([
                ("max_backoff_ms", max_backoff),
                ("lease_ms", lease),
                ("max_attempts", max_attempts),
                ("backoff_ms", backoff),
            ])
        }
    };
    call.run(client, style).await?;
    if let Some(warning) = warning.as_deref() {
        tell(warning);
    }
    if let Some(topic) = sought {
        notices::now_full(client, &topic).await;
    }
    Ok(())
}

pub fn connections() -> Call {
    let columns = &["address", "protocol", "token", "age_s", "received_bytes", "sent_bytes"];
    Call::new(json!({ "command": "connections list" }), columns).listing("connections")
}

pub fn leader(command: Leader) -> Call {
    match command {
        Leader::Get => Call::new(
            json!({ "command": "leader get" }),
            &["leader_id", "leader_epoch", "quorum_state"],
        ),
        Leader::Transfer { node_id } => {
            Call::new(json!({ "command": "leader transfer", "node_id": node_id }), &["leader_id"])
                .once()
        }
    }
}

pub fn status() -> Call {
    Call::new(
        json!({ "command": "broker status" }),
        &["node_id", "uptime_s", "connections", "version"],
    )
}

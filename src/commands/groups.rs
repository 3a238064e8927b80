//! `groups create`, and the commands that show or change a group's rules and its owner.

use mortarmq_shards::catalog::{AdminAnswer, AdminRequest, GroupKey, OwnerRequest};
use mortarmq_shards::model::RequestError;
use mortarmq_shards::partition::deliver::{GroupKind, GroupRules, RulesChange, Start};
use serde_json::json;

use super::flags::{ConfigureGroup, CreateGroup, GroupRef, GroupStart};
use super::query::{ask, mismatch};
use super::rejected::{Outcome, Rejected};
use super::setting::bounded;
use super::{keys, replies};
use crate::auth::check_name;
use crate::config::DURATION_MAX_MS;
use crate::listener::Port;
use crate::observe::stats;

/// Checks an owner's name. An empty one means no owner.
fn owner(name: String) -> Outcome<Option<String>> {
    check_name(&name).map_err(|problem| Rejected::bad_request(format!("owner: {problem}")))?;
    Ok(Some(name).filter(|name| !name.is_empty()))
}

pub async fn create(port: &Port, command: CreateGroup) -> Outcome {
    let CreateGroup { topic, group, from, owner: name, kafka } = command;
    let start = match (from, kafka) {
        (Some(GroupStart::Latest), true) => {
            let message = "a Kafka group starts where its clients say; leave out `from`";
            return Err(Rejected::bad_request(message));
        }
        (_, true) => None,
        (Some(GroupStart::Latest), false) => Some(Start::Latest),
        (_, false) => Some(Start::Earliest),
    };
    let owner = owner(name.unwrap_or_default())?;
    let request = AdminRequest::Owner(OwnerRequest::Create { topic, group, start, owner });
    let existed = ask!(port, request, AdminAnswer::Group { existed } => existed);
    replies::reply(&json!({ "result": replies::creation(existed) }))
}

/// Every consumer asks this now and then, ahead of its ACKs. So where it can, it does not queue behind
/// the changes that the catalog's leader has in hand.
pub async fn rules(port: &Port, named: GroupRef) -> Outcome {
    let catalog = port.catalog().await;
    if let Ok(topic) = catalog.named(&named.topic)
        && let Ok(group) = topic.group(&named.group)
        && !group.rules.is_kafka()
    {
        let owner = catalog.owners.get(&GroupKey::native(topic.route.topic, &named.group));
        if port.token().principal.has_group(&named.group, owner.map(String::as_str)) {
            return replies::reply(&stats::rules(&port.shared.policy.rules(group.rules)));
        }
    }
    change_rules(port, named, RulesChange::default()).await
}

pub async fn change_rules(port: &Port, named: GroupRef, change: RulesChange) -> Outcome {
    let request = AdminRequest::ConfigureGroup(named.topic, named.group, change);
    ask!(port, request, AdminAnswer::Rules(rules) => replies::reply(&stats::rules(&rules)))
}

/// The owner changes last, since whoever gives a group away may be unable to change it afterwards.
pub async fn configure(port: &Port, command: ConfigureGroup) -> Outcome {
    let change = rules_change(&command)?;
    let numbers =
        [command.lease_ms, command.max_attempts, command.backoff_ms, command.max_backoff_ms];
    let sets_rules =
        numbers.iter().any(Option::is_some) || command.ordered.or(command.shared).is_some();
    let ConfigureGroup { topic, group, owner: name, .. } = command;
    let new_owner = name.map(owner).transpose()?;
    let inspected = match change.ordered {
        Some(true) => Some(keys::inspect(port, &topic).await?),
        _ => None,
    };
    let request = AdminRequest::ConfigureGroup(topic.clone(), group.clone(), change);
    let mut reply = stats::rules(&match port.ask(request).await {
        Ok(AdminAnswer::Rules(rules)) => rules,
        // A Kafka group that has not committed yet has an owner, though no topic has it.
        Err(RequestError::UnknownGroup) if new_owner.is_some() && !sets_rules => {
            GroupRules::of(GroupKind::Kafka)
        }
        Err(error) => return Err(error.into()),
        Ok(_) => return Err(mismatch()),
    });
    if let Some(name) = new_owner {
        reply["owner"] = name.clone().into();
        port.ask(AdminRequest::Owner(OwnerRequest::Set(topic, group, name))).await?;
    }
    match inspected {
        Some(inspected) => inspected.finish(port, None, reply).await,
        None => replies::reply(&reply),
    }
}

fn rules_change(command: &ConfigureGroup) -> Outcome<RulesChange> {
    let max_attempts = bounded("max_attempts", command.max_attempts, 1, u16::MAX.into())?;
    Ok(RulesChange {
        lease_ms: bounded("lease_ms", command.lease_ms, 1, DURATION_MAX_MS)?,
        max_attempts: max_attempts.map(|set| set.map(|attempts| attempts as u16)),
        backoff_ms: bounded("backoff_ms", command.backoff_ms, 0, DURATION_MAX_MS)?,
        ordered: command.ordered,
        paused: None,
        shared: command.shared,
        max_backoff_ms: bounded("max_backoff_ms", command.max_backoff_ms, 0, DURATION_MAX_MS)?,
    })
}
